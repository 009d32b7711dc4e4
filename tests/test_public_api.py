"""The public API is visible to `help` and to type checkers."""

import os
import pydoc
import re
import subprocess
import sys
from importlib.resources import files

import pytest

import cois_lightning
from tests.helpers.paths import REPOSITORY_ROOT

VALID_SCRIPT = """\
from pathlib import Path
from typing import assert_type

import numpy as np
import polars as pl
from PIL import Image

import cois_lightning
from cois_lightning import Prediction, Predictor, load, train

predictor = load(categories=["protest"])
assert_type(predictor, Predictor)
assert_type(cois_lightning.load("study"), Predictor)
assert_type(train("labels.csv", out="study"), Predictor)
assert_type(predictor.predict("a.jpg"), list[Prediction])
assert_type(predictor.predict(np.zeros((8, 8, 3))), list[Prediction])
assert_type(predictor.predict([Path("a.jpg"), Image.new("RGB", (8, 8)), None]), list[Prediction])
assert_type(predictor.predict(pl.Series(["a.jpg"])), list[Prediction])
assert_type(predictor.predict(pl.DataFrame(), root="photos", image_column="media"), pl.DataFrame)
assert_type(predictor.predict("a.jpg")[0].score, float | None)
"""
# Each comment is the error code that mypy must report for its line.
INVALID_SCRIPT = """\
import cois_lightning
from cois_lightning import load

cois_lightning.laod()  # attr-defined
load().predcit("a.jpg")  # attr-defined
load().predict("a.jpg")[0].scoer  # attr-defined
load().predict("a.jpg").score  # attr-defined
load(catgories="dog")  # call-arg
load().predict(3)  # call-overload
"""
# Following every import takes minutes, so mypy reads only the modules that define the API's types.
# It always reads stub files, such as NumPy's.
MYPY_CONFIG = """\
[mypy]
mypy_path = stubs,{repository_root}
ignore_missing_imports = True
follow_imports = skip

[mypy-cois_lightning.*,polars,polars.dataframe.*,polars.series.*,PIL.Image]
follow_imports = normal
ignore_errors = True
"""
# Without this stub `Tensor` would be `Any`, and `predict` would accept every argument.
TORCH_STUB = """\
from typing import Any

class Tensor: ...

def __getattr__(name: str) -> Any: ...
"""


@pytest.mark.parametrize(
    "heading", ["class Prediction(", "class Predictor(", "load(", "train("], ids=str
)
def test_help_documents_public_name(heading):
    help_text = pydoc.render_doc(cois_lightning, renderer=pydoc.plaintext)
    # The package's docstring mentions the names too, so search only the generated sections.
    generated_sections = help_text.partition("\nCLASSES\n")[2]
    assert f"\n    {heading}" in generated_sections


def test_package_has_py_typed_marker():
    assert (files(cois_lightning) / "py.typed").is_file()


@pytest.mark.slow
def test_mypy_reports_exactly_the_invalid_calls(tmp_path):
    (tmp_path / "valid.py").write_text(VALID_SCRIPT)
    (tmp_path / "invalid.py").write_text(INVALID_SCRIPT)
    config = MYPY_CONFIG.format(repository_root=REPOSITORY_ROOT)
    (tmp_path / "mypy.ini").write_text(config, encoding="utf-8")
    (tmp_path / "stubs/torch").mkdir(parents=True)
    (tmp_path / "stubs/torch/__init__.pyi").write_text(TORCH_STUB)
    expected = [
        ("invalid.py", str(line_number), line.partition("# ")[2])
        for line_number, line in enumerate(INVALID_SCRIPT.splitlines(), start=1)
        if "# " in line
    ]

    process = subprocess.run(
        [sys.executable, "-m", "mypy", f"--cache-dir={os.devnull}", "valid.py", "invalid.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    actual = re.findall(r"^(.+?):(\d+): error: .*\[([\w-]+)\]$", process.stdout, re.MULTILINE)
    assert actual == expected, process.stdout + process.stderr
