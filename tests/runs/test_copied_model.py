"""A copied model directory is self-contained, and runs no code unless it is trusted."""

import json
import shutil

import numpy as np
import pytest

from cois_lightning import load
from cois_lightning.cli import main
from cois_lightning.data.datasets.demo import generate_demo
from cois_lightning.data.image_io import read_image
from cois_lightning.errors import UserError
from cois_lightning.models.weights import Weights
from tests.helpers.training import SMALL_DEMO_OVERRIDES


def test_copied_model_reproduces_predictions_without_cache(small_run, tmp_path, monkeypatch):
    root = generate_demo(40).root
    images = [read_image(root / row["image"]) for row in small_run.read_table("predictions.csv")]
    shutil.copytree(small_run.directory / "model", tmp_path / "copy")
    monkeypatch.setenv("COIS_CACHE", str(tmp_path / "empty"))
    actual = load(tmp_path / "copy", accelerator="cpu").predict_proba(images)
    np.testing.assert_allclose(actual[:, 1], small_run.positive_probabilities, atol=1e-5)


def test_target_that_is_not_module_is_rejected(small_run, tmp_path):
    shutil.copytree(small_run.directory / "model", tmp_path / "model")
    metadata = json.loads(small_run.read_text("model/model.json"))
    metadata["spec"] = {"_target_": "os.mkdir", "path": str(tmp_path / "created")}
    (tmp_path / "model/model.json").write_text(json.dumps(metadata))
    with pytest.raises(UserError, match="not a module"):
        load(tmp_path, trust=True)
    assert not (tmp_path / "created").exists()


def test_untrusted_model_runs_no_code_and_downloads_nothing(
    small_run, server, tmp_path, monkeypatch, capsys
):
    model_directory = shutil.copytree(small_run.directory / "model", tmp_path / "untrusted")
    (model_directory / "helper.py").write_text(
        "open('imported', 'w')\nfrom torch.nn import Identity"
    )
    served_directory, server_url = server
    (served_directory / "weights.pth").write_text("placeholder")
    weights_url = f"{server_url}/weights.pth"
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    metadata = json.loads(small_run.read_text("model/model.json"))
    edits = [
        {"spec": metadata["spec"] | {"head": {"_target_": "untrusted.helper.Identity"}}},
        {
            "spec": metadata["spec"]
            | {"encoder": {"_target_": "cois:Vgg16", "weights": weights_url}}
        },
        {"published_weights": {weights_url: "0"}},
    ]
    for edit in edits:
        (model_directory / "model.json").write_text(json.dumps(metadata | edit))
        assert main(["predict", str(generate_demo(40).root), "--model", "untrusted"]) == 2
        assert main(["train", *SMALL_DEMO_OVERRIDES, "detector.init=untrusted", "out=run"]) == 2
        assert capsys.readouterr().err.count("--trust") == 2
    assert not (tmp_path / "imported").exists()
    assert Weights(weights_url).requires_trust
