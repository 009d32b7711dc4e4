"""An interrupted run resumes unless its computation would differ."""

import ast
import json
import os
import shutil
import sys
from dataclasses import asdict
from functools import partial
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
import yaml

import cois_lightning
from cois_lightning.cache import code_digest
from cois_lightning.cli import main
from cois_lightning.config.registry import get_released_path
from cois_lightning.data.splits import Split
from cois_lightning.runs.provenance import compute_custom_code_digest
from cois_lightning.storage.digests import compute_digest
from cois_lightning.tasks.classifier import ClassifierTask
from cois_lightning.tasks.detector import DetectorTask
from cois_lightning.training import pipeline
from cois_lightning.training.classifier_stage import ClassifierStage
from cois_lightning.training.identity import rename_config_targets, rename_targets
from cois_lightning.training.legacy_identity import RELEASED_PACKAGE_DIGEST
from cois_lightning.training.plan import RunPlan
from tests.helpers.datasets import PROBE_OVERRIDES, write_dataset
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.training import SMALL_DEMO_OVERRIDES, train_run

PACKAGE_DIRECTORY = Path(cois_lightning.__file__).parent
OPTIMIZATION_KEYS = "epochs batch_size optimizer lr head_lr weight_decay schedule train_from"
# The keys of the settings digest of 0.1.0, for the sections that have gained keys since.
RELEASED_KEYS = {
    "": "seed weights int8 shuffle_labels label_budget calibrate refit recipe model detector data "
    "split augment trainer loss encoder regions pooling fusion head",
    "/recipe": f"{OPTIMIZATION_KEYS} name dropout early_stopping detector patience",
    "/recipe/detector": f"{OPTIMIZATION_KEYS} hidden grid sampled_boxes label_size",
    "/model": "name task network pairs wrapper",
}
TWO_FOLD_OVERRIDES = ("model=transfer", "split=kfold", "split.folds=2")
UNCACHED_OVERRIDES = (
    "recipe.epochs=4",
    "recipe.detector.epochs=3",
    "checkpoint_minutes=0",
    "cache=false",
)
PACKAGES_EXCLUDED_FROM_DIGEST = (
    *("review", "report", "storage", "analysis"),
    *("inference", "inference/score_files", "evaluation"),
)
LOSS_SOURCE = """import logging
from torch import nn

log = logging.getLogger(__name__)

class Loss(nn.Module):
    def __init__(self, votes):
        super().__init__()

    def forward(self, logits, batch):
        return nn.functional.cross_entropy(logits, batch["label"])
"""


def train_first_fold(output_directory, *overrides):
    """Run `cois train` with two folds, and interrupt it when the first is complete."""
    run_fold = pipeline.run_fold

    def fail_in_second_fold(plan, tracker, fold, is_main_model):
        if fold.number == 2:
            raise InterruptedError
        return run_fold(plan, tracker, fold, is_main_model)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(pipeline, "run_fold", fail_in_second_fold)
        train_run(output_directory, *TWO_FOLD_OVERRIDES, *overrides)


@pytest.fixture
def trained_folds(monkeypatch):
    """A list that gains the number of each fold whose classifier is trained."""
    fold_numbers = []
    fit_and_score = ClassifierStage.fit_and_score

    def record_fold(stage, task, fold, *arguments):
        fold_numbers.append(fold.number)
        return fit_and_score(stage, task, fold, *arguments)

    monkeypatch.setattr(ClassifierStage, "fit_and_score", record_fold)
    return fold_numbers


@pytest.fixture
def edit_source(monkeypatch):
    """A function that transforms, in memory, the source that code digests read for a glob."""
    edited_sources = {}
    read_bytes = Path.read_bytes

    def clear_caches():
        code_digest._parse_definitions.cache_clear()
        code_digest._find_definition.cache_clear()

    def edit_files(pattern, transform, root=PACKAGE_DIRECTORY):
        paths = list(root.glob(pattern))
        assert paths
        for path in paths:
            edited_sources[path] = transform(path.read_bytes().decode()).encode()
        clear_caches()

    def read_edited_bytes(path):
        return edited_sources.get(path) or read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", read_edited_bytes)
    yield edit_files
    clear_caches()


def insert_statement(statement, source):
    """Insert `statement` at the start of every function."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.body[:0] = ast.parse(statement).body
    return ast.unparse(tree)


def edit_computation(source):
    """Add an assignment to every function."""
    return insert_statement("offset = 1", source)


def insert_comment(source):
    """Add a comment as the first line."""
    return f"# Comment.\n{source}"


@pytest.fixture
def custom_loss(tmp_path, monkeypatch):
    """The override that selects the loss in tmp_path/custom_loss.py."""
    (tmp_path / "custom_loss.py").write_text(LOSS_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield "loss._target_=custom_loss.Loss"
    sys.modules.pop("custom_loss", None)


@pytest.fixture(scope="module")
def uncached_run(tmp_path_factory):
    """An uninterrupted run with `UNCACHED_OVERRIDES`."""
    return train_run(tmp_path_factory.mktemp("uncached_run"), *UNCACHED_OVERRIDES)


def read_training_losses(run):
    """Return the column train/loss of a run's history.csv."""
    return [row["train/loss"] for row in run.read_table("history.csv")]


@pytest.mark.slow
@pytest.mark.parametrize(("task_class", "worker_count"), [(DetectorTask, 0), (ClassifierTask, 1)])
def test_resume_matches_uninterrupted_run(
    uncached_run, tmp_path, monkeypatch, task_class, worker_count
):
    overrides = (*UNCACHED_OVERRIDES, f"loader.workers={worker_count}")
    training_step = task_class.training_step

    def interrupt_third_epoch(self, batch, batch_index):
        if self.current_epoch == 2:
            raise KeyboardInterrupt
        return training_step(self, batch, batch_index)

    with monkeypatch.context() as patch:
        patch.setattr(task_class, "training_step", interrupt_third_epoch)
        assert main(["train", *SMALL_DEMO_OVERRIDES, *overrides, f"out={tmp_path}"]) == 130
    assert list(tmp_path.glob("checkpoints/*.ckpt"))

    resumed_run = train_run(tmp_path, *overrides)
    assert resumed_run.read_text("predictions.csv") == uncached_run.read_text("predictions.csv")
    assert read_training_losses(resumed_run) == read_training_losses(uncached_run)


@pytest.mark.slow
def test_run_resumes_after_edits_that_cannot_affect_it(
    trained_folds, edit_source, custom_loss, tmp_path
):
    expected = train_run(tmp_path / "uninterrupted", *TWO_FOLD_OVERRIDES, custom_loss)
    trained_folds.clear()
    train_first_fold(tmp_path / "run", custom_loss)
    diagnostics = '"Docstring."\nif bad: raise ValueError("Message.")\nlog.info("Message.")'
    for pattern, root in (("**/*.py", PACKAGE_DIRECTORY), ("custom_loss.py", tmp_path)):
        edit_source(pattern, partial(insert_statement, diagnostics), root)
        edit_source(pattern, insert_comment, root)
    edit_source("__init__.py", lambda source: f"{source}\n__version__ = '99'")
    for package in PACKAGES_EXCLUDED_FROM_DIGEST:
        edit_source(f"{package}/*.py", edit_computation)
    actual = train_run(tmp_path / "run", *TWO_FOLD_OVERRIDES, custom_loss)
    assert trained_folds == [1, 2]
    assert actual.read_text("predictions.csv") == expected.read_text("predictions.csv")


def test_finished_run_is_skipped_after_comment_edit(small_run, trained_folds, edit_source):
    edit_source("training/*.py", insert_comment)
    train_run(small_run.directory)
    assert trained_folds == []


@pytest.mark.parametrize(
    "path",
    [
        "training/classifier_stage.py",
        pytest.param("training/trainer.py", marks=pytest.mark.slow),
        pytest.param("training/detector_stage.py", marks=pytest.mark.slow),
        pytest.param("tasks/base.py", marks=pytest.mark.slow),
        pytest.param("tasks/losses.py", marks=pytest.mark.slow),
        pytest.param("tasks/detector.py", marks=pytest.mark.slow),
        pytest.param("targets.py", marks=pytest.mark.slow),
        pytest.param("data/samplers.py", marks=pytest.mark.slow),
        pytest.param("data/augment.py", marks=pytest.mark.slow),
        pytest.param("data/color_conversion.py", marks=pytest.mark.slow),
        pytest.param("data/splits.py", marks=pytest.mark.slow),
        pytest.param("models/fusion.py", marks=pytest.mark.slow),
        pytest.param("models/encoders/tiny.py", marks=pytest.mark.slow),
        pytest.param("models/detectors/losses.py", marks=pytest.mark.slow),
    ],
)
def test_edit_to_training_code_is_rejected(path, small_run, edit_source, train_expecting_error):
    edit_source(path, edit_computation)
    assert "with different code." in train_expecting_error(f"out={small_run.directory}")


@pytest.mark.slow
def test_edit_to_custom_code_is_rejected(edit_source, custom_loss, train_expecting_error, tmp_path):
    train_first_fold(tmp_path / "run", custom_loss)
    edit_source("custom_loss.py", edit_computation, tmp_path)
    message = train_expecting_error(*TWO_FOLD_OVERRIDES, custom_loss, f"out={tmp_path / 'run'}")
    assert "interrupted run with different code." in message


@pytest.mark.slow
def test_run_resumes_after_torch_upgrade(trained_folds, custom_loss, tmp_path, monkeypatch):
    train_first_fold(tmp_path / "run", custom_loss)
    find_definition = code_digest._find_definition

    def find_upgraded_definition(module, name, **options):
        if module.partition(".")[0] == "torch":
            return {"torch 99"}, set()
        return find_definition(module, name, **options)

    monkeypatch.setattr(code_digest, "_find_definition", find_upgraded_definition)
    train_run(tmp_path / "run", *TWO_FOLD_OVERRIDES, custom_loss)
    assert trained_folds == [1, 2]


def test_checkpoints_of_other_folds_are_rejected(train_expecting_error, tmp_path, monkeypatch):
    train_first_fold(tmp_path / "run")
    monkeypatch.setattr(
        "cois_lightning.data.cached_dataset.CachedDataset.duplicate_groups",
        np.array([0, *range(39)]),
    )
    message = train_expecting_error(*TWO_FOLD_OVERRIDES, f"out={tmp_path / 'run'}")
    assert "different folds" in message


def select_released_keys(settings, section_name=""):
    """Return a section of the settings with only the keys that 0.1.0 has, recursively."""
    if section_name not in RELEASED_KEYS:
        return settings
    names = RELEASED_KEYS[section_name].split()
    return {name: select_released_keys(settings[name], f"{section_name}/{name}") for name in names}


def compute_released_identity(plan):
    """Return the identity as 0.1.0 wrote it, for a run without prebuilt components."""
    settings = select_released_keys(asdict(plan.context.config))
    settings = rename_config_targets(settings, get_released_path)
    model_spec = rename_targets(plan.classifier.make_model_spec(None), get_released_path)
    indices = [
        [split.tolist() for split in fold.splits.values()] for fold in plan.provisional_folds
    ]
    return {
        "settings": compute_digest(settings, model_spec, plan.weight_digests, []),
        "data": compute_digest(plan.context.dataset.digest, indices, None),
        "code": "c84d13e0974011436dc6d477ad8b379dc7593f141c2883b1f6c5e91f7de43fcf",
    }


def compute_released_identity_with_custom_code(plan):
    """Return the identity as 0.1.0 wrote it, for a run with a `_target_` outside the package."""
    custom_code_digest = compute_custom_code_digest(asdict(plan.context.config))
    code = compute_digest(RELEASED_PACKAGE_DIGEST, custom_code_digest)
    return compute_released_identity(plan) | {"code": code}


def restore_released_paths(run_directory):
    """Rewrite a run's config.yaml with the import paths that 0.1.0 recorded."""
    path = run_directory / ".hydra/config.yaml"
    config = rename_config_targets(yaml.safe_load(path.read_text()), get_released_path)
    path.write_text(yaml.safe_dump(config, sort_keys=False))


@pytest.mark.slow
def test_run_of_0_1_0_resumes_only_with_same_settings(
    trained_folds, train_expecting_error, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(RunPlan, "compute_identity", compute_released_identity)
        train_first_fold(tmp_path)
    restore_released_paths(tmp_path)
    message = train_expecting_error(*TWO_FOLD_OVERRIDES, "seed=1", f"out={tmp_path}")
    assert "with different settings." in message
    train_run(tmp_path, *TWO_FOLD_OVERRIDES)
    assert trained_folds == [1, 2]


@pytest.mark.slow
def test_run_of_0_1_0_with_labeler_resumes_only_with_same_images(
    train_expecting_error, tmp_path, monkeypatch
):
    """Its stored digest covers the labeler's old source code, so the input files are compared."""
    root = tmp_path / "images"
    names = write_dataset(root, train=14, test=4)
    overrides = (
        *(override for override in SMALL_DEMO_OVERRIDES if not override.startswith("data.")),
        "data=folder",
        f"data.root={root}",
        "detector.labeller._target_=tests.helpers.models.FixedBoxDetector",
        "detector.labeller.weights=random",
    )

    def interrupt_training(*arguments):
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(RunPlan, "compute_identity", compute_released_identity_with_custom_code)
        patch.setattr(pipeline, "write_results", interrupt_training)
        train_run(tmp_path / "run", base=overrides)
    restore_released_paths(tmp_path / "run")

    image_path = root / names["train"][0]
    status = image_path.stat()
    os.utime(image_path, (status.st_atime, status.st_mtime + 3600))
    message = train_expecting_error(f"out={tmp_path / 'run'}", base=overrides)
    assert "with different data." in message

    os.utime(image_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert train_run(tmp_path / "run", base=overrides).metrics["test_images"] == 4


@pytest.mark.slow
def test_run_of_0_1_0_that_trained_on_duplicates_is_rejected(
    train_expecting_error, tmp_path, monkeypatch
):
    root = tmp_path / "images"
    names = write_dataset(root, train=20, test=6)
    shutil.copy(root / names["test"][0], root / "train/negative/duplicate.png")
    overrides = (*PROBE_OVERRIDES, "data=folder", f"data.root={root}")
    with monkeypatch.context() as patch:
        patch.setattr(RunPlan, "compute_identity", compute_released_identity)
        patch.setattr(Split, "is_supplied", lambda *_: False)
        train_run(tmp_path / "run", base=overrides)
    restore_released_paths(tmp_path / "run")
    message = train_expecting_error(f"out={tmp_path / 'run'}", base=overrides)
    assert "with different data." in message


def test_reference_curves_are_unchanged_since_0_1_0():
    """If a change to training alters the curves, delete training/legacy_identity.py and this test.

    If they are only recorded on another platform, update the digest.
    """
    curves = json.loads((FIXTURES_DIRECTORY / "reference.json").read_text())
    for run_name in curves.keys() - {"platform"}:
        for metric_name in ("test log_loss", "validation log_loss"):  # which 0.1.0 did not record
            curves[run_name].pop(metric_name, None)
    assert sha256(json.dumps(curves).encode()).hexdigest().startswith("8fc99d6840381874")
