"""Prediction imports only the libraries that it needs."""

import subprocess
import sys

from tests.helpers.images import make_photo
from tests.helpers.predict import write_numbered_photos


def list_imported_modules(code):
    """Run `code` in a new interpreter, and return the names of the modules that it imported."""
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_predict_imports_no_training_library(small_run, tmp_path):
    photo_directory = tmp_path / "photos"
    write_numbered_photos(photo_directory, 1)
    for suffix in ("jpg", "webp"):
        make_photo(0, 60, 40).save(photo_directory / f"photo.{suffix}")
    (photo_directory / "truncated.jpg").write_bytes(
        (photo_directory / "photo.jpg").read_bytes()[:700]
    )
    args = ["predict", str(photo_directory), "--model", str(small_run.directory)]

    modules = list_imported_modules(
        f"from cois_lightning.cli import main\nassert main({args}) == 0"
    )

    assert "torch" in modules
    assert not modules & {"hydra", "wandb", "pytorch_lightning", "transformers"}


def test_builtin_model_modules_import_no_unneeded_library():
    modules = list_imported_modules(
        "import cois_lightning.inference.loading\n"
        "import cois_lightning.inference.predict_job\n"
        "import cois_lightning.models.affect"
    )
    assert not modules & {"timm", "torchvision", "scipy", "wandb", "av"}
