"""The operators in a training step that would make the host wait for a GPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cois_lightning.tasks.base import Task
from tests.helpers.training import train_run

SYNCHRONIZING_OPERATORS = ("nonzero", "_local_scalar_dense", "nms", "masked_select")


def is_boolean_indexing(operator_name, args):
    """Check whether a call indexes by a mask, so that its output shape depends on the data."""
    if not operator_name.startswith("index") or not isinstance(args[1], list | tuple):
        return False
    return any(index is not None and index.dtype == torch.bool for index in args[1])


class SynchronizationRecorder(TorchDispatchMode):
    """Record the names of the operators that synchronize the host with the device."""

    def __init__(self):
        super().__init__()
        self.operator_names = []

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        name = operator.__name__.partition(".")[0]
        if name in SYNCHRONIZING_OPERATORS or is_boolean_indexing(name, args):
            self.operator_names.append(name)
        return operator(*args, **(kwargs or {}))


def test_training_step_synchronizes_only_for_one_nms(tmp_path, monkeypatch):
    operators_by_task = {}
    training_step = Task.training_step

    def record_training_step(task, batch, batch_index):
        with SynchronizationRecorder() as recorder:
            loss = training_step(task, batch, batch_index)
        operators_by_task[type(task).__name__] = recorder.operator_names
        return loss

    monkeypatch.setattr(Task, "training_step", record_training_step)
    # With this few boxes the CPU runs NMS in one call, as a GPU does for any number.
    train_run(tmp_path, "cache=false", "recipe.detector.sampled_boxes=8")
    assert operators_by_task == {"DetectorTask": ["nms"], "CoisTask": []}
