"""A cache key depends on all code that can change a feature's values, and on no other code."""

import importlib
import uuid
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from cois_lightning.cache import code_digest
from cois_lightning.cache.feature_graph import compute_cache_key
from cois_lightning.features import Feature, Pixels
from cois_lightning.models.detectors.coco import Detr
from cois_lightning.storage.digests import compute_file_sha256

HELPER_IMPORT = "from PACKAGE.helpers import scale"
LAYER_SOURCE = f"""import torch
{HELPER_IMPORT}

class Layer(torch.nn.Module):
    def forward(self, x):
        from .constants import SHIFT
        return scale(x) + SHIFT
"""
HELPERS_SOURCE = "TABLE = {'a': 2}\ndef scale(x):\n    return x * TABLE['a']\n"
ANNOTATED_SIGNATURE = '(self, x: int) -> int:  # Comment.\n        "Docstring."'

SIGNIFICANT_EDITS = {
    "layer": {"layer": LAYER_SOURCE.replace("+ SHIFT", "- SHIFT")},
    "imported function": {"helpers": HELPERS_SOURCE.replace("x *", "x /")},
    "global": {"helpers": HELPERS_SOURCE.replace("2", "3")},
    "item assignment": {"helpers": HELPERS_SOURCE + "TABLE['a'] = 3"},
    "mutating call": {"helpers": HELPERS_SOURCE + "TABLE.update(a=3)"},
    "local import": {"constants": "SHIFT = 2"},
}
INSIGNIFICANT_EDITS = {
    "package name": {},
    "comments and hints": {"layer": LAYER_SOURCE.replace("(self, x):", ANNOTATED_SIGNATURE)},
    "unused function": {"helpers": HELPERS_SOURCE + "def unused():\n    return 1"},
    "moved function": {"layer": LAYER_SOURCE.replace(HELPER_IMPORT, HELPERS_SOURCE)},
}


@pytest.fixture
def import_root(tmp_path, monkeypatch):
    """An empty directory on `sys.path`."""
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def compute_layer_key(root, layer=LAYER_SOURCE, helpers=HELPERS_SOURCE, constants="SHIFT = 1"):
    """Write the sources to a new package in `root`, and return the cache key of its `Layer`."""
    package_name = f"custom_{uuid.uuid4().hex}"
    (root / package_name).mkdir()
    sources = {"layer": layer, "helpers": helpers, "constants": constants, "__init__": ""}
    for module_name, source in sources.items():
        path = root / package_name / f"{module_name}.py"
        path.write_text(source.replace("PACKAGE", package_name))
    importlib.invalidate_caches()
    module = importlib.import_module(f"{package_name}.layer").Layer()
    return compute_cache_key(Feature("custom", module, (Pixels(8),)))


@pytest.mark.parametrize("edit", SIGNIFICANT_EDITS)
def test_edit_that_can_change_values_changes_key(import_root, edit):
    edited_key = compute_layer_key(import_root, **SIGNIFICANT_EDITS[edit])
    assert edited_key != compute_layer_key(import_root)


@pytest.mark.parametrize("edit", INSIGNIFICANT_EDITS)
def test_edit_that_cannot_change_values_keeps_key(import_root, edit):
    edited_key = compute_layer_key(import_root, **INSIGNIFICANT_EDITS[edit])
    assert edited_key == compute_layer_key(import_root)


def test_digest_covers_referenced_libraries_and_helpers(monkeypatch):
    visited_modules = set()
    visited_names = set()
    find_definition = code_digest._find_definition

    def record_lookup(module, name):
        visited_modules.add(module)
        visited_names.add(name)
        return find_definition(module, name)

    monkeypatch.setattr(code_digest, "_find_definition", record_lookup)
    code_digest.compute_code_digest(Detr)
    assert {"transformers", "timm", "torch"} <= visited_modules
    assert {"Normalize", "IMAGENET_MEAN"} <= visited_names


@pytest.mark.parametrize(
    ("package", "name", "distribution"),
    [("transformers", "*", "transformers"), ("PIL", "Image", "pillow")],
)
def test_library_is_identified_by_version(package, name, distribution):
    definition = code_digest._find_definition(package, name)
    assert definition.sources == {f"{package} {version(distribution)}"}


def test_version_is_resolved_for_unlisted_distribution_name():
    definition = code_digest._find_definition("skimage", "*")
    assert definition.sources == {f"skimage {[version('scikit-image')]}"}


def test_compiled_module_is_identified_by_sha256():
    definition = code_digest._parse_definitions("yaml._yaml")["*"]
    assert definition.sources == {compute_file_sha256(Path(yaml._yaml.__file__))}


@pytest.mark.parametrize("module_name", code_digest._EXCLUDED_PREFIXES)
def test_excluded_module_exists(module_name):
    assert find_spec(module_name) is not None


@pytest.mark.parametrize(("package", "distribution"), code_digest._DISTRIBUTION_BY_PACKAGE.items())
def test_listed_distribution_is_installed(package, distribution):
    assert find_spec(package) is not None
    assert version(distribution)
