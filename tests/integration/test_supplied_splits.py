"""Training respects a user-supplied split, and excludes duplicates of held-out images."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from PIL import ImageOps

import cois_lightning
from cois_lightning.cli import main
from cois_lightning.data.datasets.demo import generate_demo
from cois_lightning.runs.saved_model import SavedModel
from cois_lightning.training import detector_stage
from tests.helpers.datasets import CLASSES, PROBE_OVERRIDES, hash_files, write_csv, write_dataset
from tests.helpers.images import make_photo
from tests.helpers.training import CPU_OVERRIDES, SMALL_DEMO_OVERRIDES, RunFiles, train_run


def read_training_sha256s(run):
    """Return the set of SHA-256 digests of the images that the run's saved model trained on."""
    return set(json.loads(run.read_text("model/model.json"))["training_images"])


def read_config(run):
    """Return the run's recorded config, without its output directory."""
    return yaml.safe_load(run.read_text(".hydra/config.yaml")) | {"out": None}


def make_data_overrides(root):
    """Return the overrides that select the image directory `root` as the dataset."""
    return "data=folder", f"data.root={root}"


@pytest.fixture
def root(tmp_path):
    """The path of the dataset's root directory, which does not exist yet."""
    return tmp_path / "images"


@pytest.fixture
def siglip_overrides(siglip):
    """The overrides that run the small SigLIP on the CPU."""
    _, weights_path = siglip
    return f"encoder.weights={weights_path}", "encoder.size=64", *CPU_OVERRIDES


@pytest.mark.parametrize(
    "experiment_overrides",
    [
        pytest.param(("+experiment=best",), id="best"),
        pytest.param(
            ("+experiment=fast", "model.network.size=48"), id="fast", marks=pytest.mark.slow
        ),
    ],
)
def test_experiment_tests_on_supplied_test_directory(
    experiment_overrides, siglip_overrides, root, tmp_path
):
    names = write_dataset(root, train=30, test=10)
    overrides = (*experiment_overrides, *make_data_overrides(root))
    run = train_run(tmp_path / "run", *overrides, base=siglip_overrides)
    predicted_names = [row["image"] for row in run.read_table("predictions.csv")]
    assert sorted(predicted_names) == sorted(names["test"])
    assert read_training_sha256s(run) == hash_files(root, names["train"])


def test_best_large_uses_auto_split(capsys):
    assert main(["train", "+experiment=best_large", "--cfg", "job"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["split"]["method"] == "auto"


@pytest.mark.slow
def test_python_api_respects_split_column(siglip_overrides, root, tmp_path):
    names = write_dataset(root, train=30, test=10)
    rows = [("image", "label", "split")]
    for split_name, split_images in names.items():
        rows += [(name, Path(name).parent.name, split_name) for name in split_images]
    labels_path = write_csv(root / "labels.csv", rows)
    predictor = cois_lightning.train(labels_path, *siglip_overrides, out=tmp_path / "run")
    assert set(predictor.saved_model.load_training_hashes()) == hash_files(root, names["train"])


@pytest.mark.slow
@pytest.mark.parametrize("split_override", ["split=kfold", "split.method=kfold"])
def test_explicit_split_overrides_supplied_split(split_override, siglip_overrides, root, tmp_path):
    write_dataset(root, train=30, test=10)
    overrides = ("+experiment=best", *make_data_overrides(root), split_override, "split.folds=2")
    run = train_run(tmp_path / "run", *overrides, base=siglip_overrides)
    assert run.metrics["test_images"] == 40
    assert len(read_training_sha256s(run)) == 40


@pytest.mark.slow
@pytest.mark.parametrize(("subdirectory", "method"), [("", "holdout"), ("train", "kfold")])
def test_auto_split_records_config_of_resolved_method(subdirectory, method, root, tmp_path):
    write_dataset(root, train=30, test=10)
    base = (*PROBE_OVERRIDES, *make_data_overrides(root / subdirectory))
    actual = train_run(tmp_path / "auto", "split=auto", base=base)
    expected = train_run(tmp_path / method, f"split={method}", base=base)
    assert actual.read_text("predictions.csv") == expected.read_text("predictions.csv")
    assert read_config(actual) == read_config(expected)


@pytest.mark.parametrize(
    ("test_ranges", "expected_indices"),
    [
        pytest.param(
            [range(34, 40), range(34, 40)], range(34), id="shared_test_set", marks=pytest.mark.slow
        ),
        pytest.param([range(36, 40), range(32, 36)], range(32), id="disjoint_test_sets"),
        # Every image is a test image, so the first fold's model is saved.
        pytest.param(
            [range(20, 40), range(20)], range(20), id="cross_validation", marks=pytest.mark.slow
        ),
    ],
)
def test_refit_excludes_test_images_of_split_file(test_ranges, expected_indices, root, tmp_path):
    names = write_dataset(root, all=40)["all"]
    rows = [("image", "fold", "part")]
    for fold_number, test_indices in enumerate(test_ranges, 1):
        for index, name in enumerate(names):
            if index in test_indices:
                split_name = "test"
            elif index % 10 in (fold_number, fold_number + 3):
                split_name = "val"
            else:
                split_name = "train"
            rows.append((name, fold_number, split_name))
    split_path = write_csv(tmp_path / "split.csv", rows)
    overrides = (*make_data_overrides(root), f"split.file={split_path}", "refit=true", "split=auto")
    run = train_run(tmp_path / "run", *overrides, base=PROBE_OVERRIDES)
    expected_names = [names[index] for index in expected_indices]
    assert read_training_sha256s(run) == hash_files(root, expected_names)


def test_duplicates_of_held_out_images_are_excluded_and_reported(root, tmp_path, capsys):
    names = write_dataset(root, train=20, val=6, test=6)
    # The validation images have seeds 20 to 25, and the test images 26 to 31.
    shutil.copy(root / names["test"][0], root / "train/negative/exact.png")
    make_photo(27, 160, 120).crop((12, 8, 150, 112)).save(root / "train/positive/crop.png")
    ImageOps.mirror(make_photo(28, 160, 120)).save(root / "val/negative/mirror.jpg")
    make_photo(20, 160, 120).save(root / "train/negative/recompressed.jpg", quality=50)
    shutil.copy(root / names["train"][0], root / "train/negative/within_train.png")

    run = train_run(tmp_path / "run", *make_data_overrides(root), base=PROBE_OVERRIDES)
    assert {row["image"]: row["reason"] for row in run.read_table("left_out.csv")} == {
        "train/negative/exact.png": f"duplicates the test image {names['test'][0]}",
        "train/positive/crop.png": f"duplicates the test image {names['test'][1]}",
        "val/negative/mirror.jpg": f"duplicates the test image {names['test'][2]}",
        "train/negative/recompressed.jpg": f"duplicates the validation image {names['val'][0]}",
    }
    test_names = {row["image"] for row in run.read_table("split.csv") if row["part"] == "test"}
    assert test_names == set(names["test"])
    assert read_training_sha256s(run) == hash_files(root, names["train"] + names["val"])
    assert run.metrics["excluded_duplicates"] == 4
    assert run.metrics["leaked_test_images"] == 0
    captured = capsys.readouterr()
    assert "Excluded 4 duplicates" in captured.out + captured.err


@pytest.mark.slow
def test_detector_does_not_train_on_duplicates_of_test_images(root, tmp_path, monkeypatch):
    demo = generate_demo(40)
    for index, name in enumerate(demo.images):
        directory = root / ("train" if index < 30 else "test") / CLASSES[index % 2]
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(demo.root / name, directory)
    shutil.copy(demo.root / demo.images[0], root / "test/negative/duplicate.jpg")
    training_names = []
    fit_task = detector_stage.fit_task

    def record_fit_task(context, tracker, stage, task, fold, columns):
        image_names = context.dataset.data.images
        training_names.extend(image_names[index] for index in [*fold.train, *fold.val])
        return fit_task(context, tracker, stage, task, fold, columns)

    monkeypatch.setattr(detector_stage, "fit_task", record_fit_task)
    base = [override for override in SMALL_DEMO_OVERRIDES if "data.images" not in override]
    overrides = (*make_data_overrides(root), f"detector.boxes={demo.boxes}")
    run = train_run(tmp_path / "run", *overrides, base=base)
    assert sorted(Path(name).name for name in training_names) == demo.images[1:30]
    assert len(SavedModel(run.directory).load_training_hashes()) == 29


@pytest.mark.slow
def test_sweep_respects_supplied_split(root, tmp_path):
    names = write_dataset(root, train=20, test=6)
    overrides = (*PROBE_OVERRIDES, "split=auto", "refit=true", *make_data_overrides(root))
    assert main(["train", "-m", *overrides, f"out={tmp_path / 'sweep'}"]) == 0
    run = RunFiles(tmp_path / "sweep/run")
    assert read_training_sha256s(run) == hash_files(root, names["train"])
