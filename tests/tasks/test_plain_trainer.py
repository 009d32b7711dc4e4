"""The tasks and the DataModule under a Trainer that the user builds."""

import re
from contextlib import chdir
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_lightning import Trainer
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from cois_lightning import CoisTask, DetectorTask, ImageDataModule, TransferTask, load
from cois_lightning.errors import UserError
from cois_lightning.models.encoders.tiny import Tiny
from cois_lightning.runs.saved_model import SavedModel
from cois_lightning.tasks.losses import CrossEntropy
from tests.helpers.paths import REPOSITORY_ROOT

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning_fabric.utilities.warnings.PossibleUserWarning"
)
SMALL_ENCODER = ("encoder.size=32", "encoder.channels=16")
THREE_CLASSES = ["calm", "sad", "joyful"]


class ColorEncoder(nn.Sequential):
    """An encoder whose class takes no arguments."""

    def __init__(self):
        super().__init__(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 4))


def make_trainer(**flags):
    """Return a Trainer of one epoch on the CPU that writes and prints nothing."""
    outputs = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return Trainer(**dict.fromkeys(outputs, False) | {"max_epochs": 1} | flags, accelerator="cpu")


def make_loader(labels):
    """Return a loader of random uint8 images with `labels`, in batches of unequal size."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (len(labels), 3, 1, 1), generator=generator).byte()
    return DataLoader(TensorDataset(images.expand(-1, -1, 20, 24), labels), batch_size=5)


def predict_probabilities(task, data):
    """Return the probabilities that `Trainer.predict` gives for a loader or a DataModule."""
    return torch.cat([batch["probabilities"] for batch in make_trainer().predict(task, data)])


def list_test_paths(datamodule):
    """Return the paths of the test images, in order."""
    return [datamodule.dataset.files[index].path for index in datamodule.fold.test]


@pytest.fixture(scope="module")
def datamodule():
    """The small demo."""
    return ImageDataModule("demo", images=40, batch_size=16)


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The variables of docs/lightning.md after it has run, and its working `directory`."""
    page = (REPOSITORY_ROOT / "docs/lightning.md").read_text(encoding="utf-8")
    variables = {"directory": tmp_path_factory.mktemp("tutorial")}
    with chdir(variables["directory"]):
        for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
            exec(block, variables)
    return SimpleNamespace(**variables)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "task_name"), [("my_model", "task"), ("cois_model", "cois_task")])
def test_saved_model_predicts_as_its_task(tutorial, name, task_name):
    expected = predict_probabilities(getattr(tutorial, task_name), tutorial.datamodule)
    predictor = load(tutorial.directory / name, "cpu")
    actual = predictor.predict_proba(list_test_paths(tutorial.datamodule))
    np.testing.assert_allclose(actual, expected, atol=0.02)  # prediction may use bf16
    assert len(SavedModel(tutorial.directory / name).load_training_hashes()) == 32


@pytest.mark.slow
def test_cois_checkpoint_restores_trained_detector(tutorial):
    (path,) = tutorial.directory.glob("cois/**/*.ckpt")
    restored_task = CoisTask.load_from_checkpoint(path, "cpu", weights_only=True)
    torch.testing.assert_close(restored_task.state_dict(), tutorial.cois_task.state_dict())
    assert len(restored_task.training_record.hashes) == 32


@pytest.mark.slow
def test_detector_task_tests_predicts_and_restores(tutorial):
    (path,) = tutorial.directory.glob("detector/**/*.ckpt")
    task = DetectorTask.load_from_checkpoint(path, "cpu", weights_only=True)
    (results,) = make_trainer().test(task, tutorial.datamodule, verbose=False)
    assert results.keys() == {"test/loss", "test/map", "test/map_50", "test/recall"}

    (batch,) = make_trainer().predict(task, tutorial.datamodule)
    frozen_detector = tutorial.cois_task.model.regions.detector
    detections = frozen_detector.detections()
    dataset = tutorial.datamodule.dataset
    dataset.populate_cache([detections], batch["index"])
    expected = dataset.read_column(detections, batch["index"])
    torch.testing.assert_close(batch["regions"], expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_forward_on_pixels_matches_cached_features(tutorial):
    paths = list_test_paths(tutorial.datamodule)
    images = torch.stack([torch.from_numpy(np.array(Image.open(path))) for path in paths])
    actual = predict_probabilities(tutorial.cois_task, DataLoader(images.permute(0, 3, 1, 2), 8))
    expected = predict_probabilities(tutorial.cois_task, tutorial.datamodule)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("class_count", [3, 2], ids=["all_classes", "absent_class"])
def test_logged_metrics_match_scikit_learn(class_count):
    labels = torch.arange(13) % class_count
    loader = make_loader(labels)
    task = TransferTask(ColorEncoder(), THREE_CLASSES, seed=0)
    (actual,) = make_trainer().test(task, loader, verbose=False)

    probabilities = predict_probabilities(task, loader).numpy()
    predictions = probabilities.argmax(axis=1)
    present = {"labels": list(range(class_count)), "average": "macro"}
    aucs = [metrics.roc_auc_score(labels == c, probabilities[:, c]) for c in present["labels"]]
    expected = {
        "test/loss": metrics.log_loss(labels, probabilities, labels=[0, 1, 2]),
        "test/accuracy": metrics.accuracy_score(labels, predictions),
        "test/balanced_accuracy": metrics.recall_score(labels, predictions, **present),
        "test/macro_f1": metrics.f1_score(labels, predictions, **present),
        "test/auc": np.mean(aucs),
    }
    assert actual == pytest.approx(expected, abs=1e-5)


def test_validation_loss_is_the_criterion_on_soft_labels():
    shares = torch.tensor([[0.6, 0.3, 0.1]]).repeat(7, 1)
    loader = make_loader(shares)
    task = TransferTask(ColorEncoder(), THREE_CLASSES, loss=CrossEntropy(votes=True))
    (results,) = make_trainer().validate(task, loader, verbose=False)
    expected = -(shares * predict_probabilities(task, loader).log()).sum(dim=1).mean()
    assert results["val/loss"] == pytest.approx(float(expected), abs=1e-5)


def test_second_fit_continues_training_and_model_is_saved(tmp_path):
    loader = make_loader(torch.arange(9) % 3)
    task = TransferTask(ColorEncoder(), THREE_CLASSES, schedule="cosine", lr=0.1)
    make_trainer(fast_dev_run=True).fit(task, loader, loader)
    first_weight = task.model.encoder.network[2].weight.clone()
    trainer = make_trainer()
    trainer.fit(task, loader, loader)
    assert not torch.equal(task.model.encoder.network[2].weight, first_weight)

    trainer.save_checkpoint(tmp_path / "task.ckpt")
    with pytest.raises(UserError, match=r"load_from_checkpoint\(path, encoder="):
        TransferTask.load_from_checkpoint(tmp_path / "task.ckpt")
    restored_task = TransferTask.load_from_checkpoint(
        tmp_path / "task.ckpt", encoder=ColorEncoder()
    )
    assert restored_task.lr == 0.1

    with pytest.raises(UserError, match="is not a saved model"):
        restored_task.save_model(tmp_path)
    restored_task.save_model(tmp_path / "model")
    saved_model = SavedModel(tmp_path / "model", trust=True).build_model()
    torch.testing.assert_close(saved_model.state_dict(), task.model.state_dict())


def test_components_are_fitted_before_training(datamodule):
    task = CoisTask(
        "tiny",
        datamodule.classes,
        detector="weak",
        head="probe_initialized",
        recipe="quick",
        head_lr=0,
        overrides=SMALL_ENCODER,
    )
    initial_state = {name: tensor.clone() for name, tensor in task.model.state_dict().items()}
    make_trainer().fit(task, datamodule)
    changed_components = {
        name.split(".")[0]
        for name, tensor in task.model.state_dict().items()
        if not torch.equal(tensor, initial_state[name])
    }
    assert changed_components == {"regions", "head"}


def test_class_weights_match_scikit_learn(datamodule):
    from sklearn.utils.class_weight import compute_class_weight

    labels = datamodule.get_targets().labels[datamodule.fold.train].numpy()
    expected = compute_class_weight("balanced", classes=np.arange(2), y=labels)
    np.testing.assert_allclose(datamodule.class_weights, expected, rtol=1e-6)


@pytest.mark.slow
def test_lora_rank_keyword_trains_adapters_only(siglip):
    overrides = [f"encoder.weights={siglip[1]}", "encoder.size=64"]
    task = TransferTask("siglip2_base", THREE_CLASSES, lora_rank=2, overrides=overrides)
    encoder_parameters = task.model.encoder.named_parameters()
    names = [name for name, parameter in encoder_parameters if parameter.requires_grad]
    assert names
    assert all("lora_" in name for name in names)


@pytest.mark.parametrize(
    ("make_object", "expected_message"),
    [
        (lambda: TransferTask("tinny", THREE_CLASSES), "Did you mean 'tiny'"),
        (lambda: TransferTask("tiny", THREE_CLASSES, head_rl=1), "Did you mean 'head_lr'"),
        (lambda: TransferTask("tiny"), "classes=datamodule.classes"),
        (lambda: CoisTask("tiny", THREE_CLASSES), "must be trained on boxes first"),
        (lambda: ImageDataModule("folder", rot="photos"), "Did you mean 'root'"),
        (lambda: TransferTask(Tiny(), THREE_CLASSES)(torch.zeros(1, 3, 8, 8)), "torch.uint8"),
    ],
)
def test_invalid_argument_is_a_user_error(make_object, expected_message):
    with pytest.raises(UserError, match=expected_message):
        make_object()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0.002),
        ({"lr": 0.1}, 0.1),
        ({"lr": 0.1, "head_lr": 0.3}, 0.3),
        ({"lr": 0.1, "overrides": ["recipe.head_lr=0.3"]}, 0.3),
    ],
)
def test_head_uses_lr_unless_it_has_its_own(options, expected, tmp_path):
    task = TransferTask("tiny", THREE_CLASSES, recipe="quick", schedule="constant", **options)
    trainer = make_trainer()
    trainer.fit(task, make_loader(torch.arange(3)))
    assert trainer.optimizers[0].param_groups[-1]["lr"] == expected
    trainer.save_checkpoint(tmp_path / "task.ckpt")
    assert TransferTask.load_from_checkpoint(tmp_path / "task.ckpt").head_lr == task.head_lr
