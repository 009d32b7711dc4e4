"""The main configurations on a simulated GPU, against the same runs on the CPU."""

import json

import numpy as np
import pytest
import torch

from cois_lightning import load
from cois_lightning.cache.store import FeatureDirectory
from cois_lightning.cli import main
from cois_lightning.data.datasets.demo import generate_demo
from cois_lightning.inference.explain import sliding_windows
from cois_lightning.models.fusion import Concatenation
from tests.helpers.simulated_device import DEVICE, simulate_device
from tests.helpers.training import SMALL_DEMO_OVERRIDES, RunFiles, train_run

SHORT_RUN_OVERRIDES = ("data.images=16", "split.val=0.2", "recipe.epochs=1", "cache=false")
DATA_OVERRIDES = ("data=demo", "logger=none", "trainer.precision=32", "loader.workers=0")
CONFIGURATIONS = {
    "both_stages": (*SMALL_DEMO_OVERRIDES, "augment=paper"),
    "streamed_albumentations": (*SMALL_DEMO_OVERRIDES, "model=transfer", "loader.resident_gb=0"),
    "weak_detector": (
        *SMALL_DEMO_OVERRIDES,
        "detector=weak",
        "fusion=attention",
        "recipe.train_from=none",
        "augment=none",
    ),
    "lowlevel": (*DATA_OVERRIDES, "model=lowlevel", "encoder.size=48", "encoder.words=8"),
    "caffenet": (
        *DATA_OVERRIDES,
        "model=transfer",
        "encoder=caffenet",
        "encoder.size=72",
        "encoder.crop=67",
        "encoder.hidden=8",
    ),
    "cascade": (
        *DATA_OVERRIDES,
        "+experiment=fast",
        "split=holdout",
        "encoder.weights={siglip}",
        "encoder.size=64",
        "model.network.size=48",
    ),
}


class MisplacedTensorFusion(Concatenation):
    """A fusion that creates a tensor on the host, regardless of its inputs' device."""

    def forward(self, global_features, region_features, present):
        return super().forward(global_features, region_features, present) * torch.ones(self.width)


def run_inference_commands(model_directory, output_directory):
    """Run `predict`, `explain` and `evaluate`, and return their numeric results in one array."""
    image_root = generate_demo(12, seed=1).root
    image_path = image_root / "scene_00000.jpg"
    scores_path = output_directory / "scores.csv"
    evaluation_directory = output_directory / "evaluation"
    model_args = ("--model", str(model_directory))
    data_overrides = ("data=demo", "data.images=12", "data.seed=1")
    assert main(["predict", str(image_root), *model_args, "--out", str(scores_path)]) == 0
    assert main(["explain", str(image_path), *model_args, "--out", str(output_directory)]) == 0
    assert main(["evaluate", *data_overrides, *model_args, f"out={evaluation_directory}"]) == 0

    outputs = RunFiles(output_directory)
    scores = [float(row["score"]) for row in outputs.read_table("scores.csv")]
    probabilities = RunFiles(evaluation_directory).positive_probabilities
    (explanation,) = json.loads(outputs.read_text("explanations.json"))
    return np.r_[scores, probabilities, explanation["parts"][0]["contribution"]]


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_training_and_inference_on_device_match_cpu(name, siglip, tmp_path, monkeypatch):
    # Otherwise a barely trained model's explanation has no region.
    monkeypatch.setattr(sliding_windows, "_MIN_ATTRIBUTION", 0)
    _, weights_path = siglip
    base = [template.format(siglip=weights_path) for template in CONFIGURATIONS[name]]
    with simulate_device() as memory:
        device_run = train_run(tmp_path / "device_run", *SHORT_RUN_OVERRIDES, base=base)
        actual = run_inference_commands(device_run.directory, tmp_path / "device_outputs")
    assert memory.peak_bytes > 0
    expected = run_inference_commands(device_run.directory, tmp_path / "cpu_outputs")
    assert actual == pytest.approx(expected, abs=1e-3)

    cpu_run = train_run(tmp_path / "cpu_run", *SHORT_RUN_OVERRIDES, base=base)
    expected = cpu_run.positive_probabilities
    assert device_run.positive_probabilities == pytest.approx(expected, abs=1e-3)


def test_simulated_device_detects_tensor_on_host(tmp_path):
    overrides = (
        *SHORT_RUN_OVERRIDES,
        "model=transfer",
        f"fusion._target_={__name__}.MisplacedTensorFusion",
    )
    train_run(tmp_path / "cpu_run", *overrides)
    with simulate_device(), pytest.raises(RuntimeError, match="mul got tensors on two devices"):
        train_run(tmp_path / "device_run", *overrides)


@pytest.mark.slow
def test_out_of_memory_halves_batch_size_without_changing_results(tmp_path, monkeypatch):
    overrides = ("model=probe", "data.images=30", "encoder.size=128", "loader.resident_gb=0")
    cpu_run = train_run(tmp_path / "cpu_run", *overrides)
    expected = run_inference_commands(cpu_run.directory, tmp_path / "cpu_outputs")

    monkeypatch.setenv("COIS_CACHE", str(tmp_path / "cache"))
    with simulate_device(capacity_bytes=2_000_000) as memory:  # enough for three images
        device_run = train_run(tmp_path / "device_run", *overrides)
        training_failure_count = memory.out_of_memory_count
        actual = run_inference_commands(cpu_run.directory, tmp_path / "device_outputs")
    inference_failure_count = memory.out_of_memory_count - training_failure_count
    assert training_failure_count > 0
    assert inference_failure_count >= 3
    assert actual == pytest.approx(expected, abs=1e-4)
    expected = cpu_run.positive_probabilities
    assert device_run.positive_probabilities == pytest.approx(expected, abs=1e-4)


def test_out_of_memory_for_one_image_suggests_cpu(small_run, capsys):
    with simulate_device() as memory:
        predictor = load(small_run.directory)
        assert predictor.hardware.device == DEVICE
        memory.capacity_bytes = memory.used_bytes + 20_000
        image_root = generate_demo(40).root
        assert main(["predict", str(image_root), "--model", str(small_run.directory)]) == 2
    assert "--device cpu" in capsys.readouterr().err


@pytest.mark.slow
def test_dataset_over_host_budget_is_read_in_full_only_onto_device(tmp_path, monkeypatch):
    full_read_devices = []
    read = FeatureDirectory.read

    def record_full_read(feature_directory, files, *device):
        values = read(feature_directory, files, *device)
        if len(files) == 70 and feature_directory.path.name.startswith("pixels64"):
            full_read_devices.append(values.device)
        return values

    monkeypatch.setattr(FeatureDirectory, "read", record_full_read)
    monkeypatch.setattr("cois_lightning.data.datamodule.HOST_MEMORY_BUDGET_BYTES", 100_000)
    overrides = ("model=transfer", "data.images=70", "recipe.epochs=1", "loader.resident_gb=50")
    with simulate_device():
        train_run(tmp_path / "device_augmentation", *overrides, "augment=paper")
        train_run(tmp_path / "host_augmentation", *overrides, "augment=flip")
    assert full_read_devices == [DEVICE]
