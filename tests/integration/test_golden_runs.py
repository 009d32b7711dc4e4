"""Seven runs reproduce their recorded loss curves, predictions and metrics.

After a change that is meant to alter them, record them again with
`COIS_RECORD=1 pytest tests/integration/test_golden_runs.py`.
"""

import json
import os

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers.images import write_rater_table, write_tinted_images
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.training import (
    CPU_OVERRIDES,
    SMALL_DEMO_OVERRIDES,
    TINY_ENCODER_OVERRIDES,
    train_run,
)

REFERENCE_PATH = FIXTURES_DIRECTORY / "reference.json"
CPU_MODEL = [torch.cpu.get_capabilities().get(key) for key in ("cpu_name", "avx512_vp2intersect")]
PLATFORM = f"torch {torch.__version__}, {CPU_MODEL}"
SIGLIP_OVERRIDES = (
    "data=demo",
    "data.images=60",
    "encoder.weights={siglip_weights}",
    "encoder.size=64",
    *CPU_OVERRIDES,
)
# The keys are those of reference.json.
OVERRIDES_BY_RUN = {
    "demo": ("+experiment=demo", *CPU_OVERRIDES),
    "small demo, two folds": (
        *SMALL_DEMO_OVERRIDES,
        "split=kfold",
        "split.folds=2",
        "augment=paper",
    ),
    "weak regions": (*SMALL_DEMO_OVERRIDES, "detector=weak", "fusion=attention", "calibrate=true"),
    "low-level": (
        "data=demo",
        "data.images=40",
        "model=lowlevel",
        "encoder.size=48",
        *CPU_OVERRIDES,
    ),
    "fast": ("+experiment=fast", *SIGLIP_OVERRIDES, "split.folds=2", "model.network.size=48"),
    "rating by descent": (
        *TINY_ENCODER_OVERRIDES,
        "model=transfer",
        "recipe.epochs=4",
        "data=table",
        "{labels_override}",
    ),
    "rating, solved": (
        *TINY_ENCODER_OVERRIDES,
        "model=probe",
        "calibrate=true",
        "data=table",
        "{labels_override}",
    ),
}
FAST_RUNS = ("weak regions", "rating, solved")


@pytest.fixture
def single_thread():
    """Limit torch to one thread, since the thread count affects rounding."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def labels_override(tmp_path_factory):
    """The override that selects a table of 40 images with a numeric rating each."""
    directory = tmp_path_factory.mktemp("ratings") / "photos"
    orange_fractions = write_tinted_images(directory)
    # The folds depend on the files' bytes, and those of a PNG depend on the version of zlib.
    for path in directory.iterdir():
        Image.open(path).copy().save(path, "BMP")
    ratings = {name: [fraction] for name, fraction in orange_fractions.items()}
    _, override = write_rater_table(directory / "labels.csv", ratings)
    return override


def read_results(run):
    """Return a run's loss curves, predictions and scalar metrics, each as a list, by name."""
    results = {}
    history = run.read_table("history.csv")
    for stage in ("detector", "classifier"):
        stage_rows = [row for row in history if row["stage"] == stage]
        for column in ("train/loss", "val/loss"):
            losses = [float(row[column]) for row in stage_rows if row[column]]
            if losses:
                results[f"{stage} {column}"] = losses
    rows = run.read_table("predictions.csv")
    results["predictions"] = [float(row.get("p_positive") or row["prediction"]) for row in rows]
    metrics_by_split = {"test": run.metrics, "validation": run.metrics["validation"]}
    for split_name, metrics in metrics_by_split.items():
        for name, value in metrics.items():
            if isinstance(value, float):
                results[f"{split_name} {name}"] = [value]
    return results


def record_results(run_name, results):
    """Replace the entry `run_name` of reference.json, and its platform."""
    reference = json.loads(REFERENCE_PATH.read_text())
    reference["platform"] = PLATFORM
    reference[run_name] = {
        name: [round(value, 6) for value in values] for name, values in results.items()
    }
    REFERENCE_PATH.write_text(json.dumps(reference, indent=1) + "\n")


def assert_demo_is_close(actual, expected):
    """Compare loosely, since the demo's many epochs amplify the rounding of other CPU kernels."""
    for name in ("detector train/loss", "classifier train/loss"):
        assert actual[name][0] == pytest.approx(expected[name][0], rel=0.05), name
    actual_probabilities = np.array(actual["predictions"])
    expected_probabilities = np.array(expected["predictions"])
    assert np.mean((actual_probabilities > 0.5) == (expected_probabilities > 0.5)) >= 0.95
    assert np.abs(actual_probabilities - expected_probabilities).mean() < 0.03


@pytest.mark.parametrize(
    "run_name",
    [
        name if name in FAST_RUNS else pytest.param(name, marks=pytest.mark.slow)
        for name in OVERRIDES_BY_RUN
    ],
)
def test_run_matches_recorded_results(run_name, siglip, labels_override, single_thread, tmp_path):
    _, weights_path = siglip
    overrides = [
        override.format(siglip_weights=weights_path, labels_override=labels_override)
        for override in OVERRIDES_BY_RUN[run_name]
    ]
    run = train_run(tmp_path / "run", "cache=false", base=overrides)
    actual = read_results(run)
    if run_name == "demo":
        assert run.metrics["accuracy"] >= 0.95
        assert run.metrics["detector"]["test"]["map_50"] > 0.9
    if os.environ.get("COIS_RECORD"):
        record_results(run_name, actual)

    reference = json.loads(REFERENCE_PATH.read_text())
    expected = reference[run_name]
    assert actual.keys() == expected.keys()
    is_recorded_platform = reference["platform"] == PLATFORM
    if run_name == "demo" and not is_recorded_platform:
        assert_demo_is_close(actual, expected)
        return
    tolerance = 1e-4 if is_recorded_platform else 2e-3
    for name, expected_values in expected.items():
        assert actual[name] == pytest.approx(expected_values, abs=tolerance), name
