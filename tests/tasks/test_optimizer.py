"""The fused optimizers under float16 gradient scaling."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from cois_lightning.tasks.base import Task


def train_with_overflow(optimizer_name, fused):
    """Take three steps, of which the first has an infinite loss, and return the weight."""
    torch.manual_seed(0)
    task = Task(
        nn.Linear(40, 40),
        optimizer=optimizer_name,
        lr=0.1,
        head_lr=0.1,
        weight_decay=0,
        schedule="constant",
    )
    # Gradient clipping disables the fused optimizer.
    task.trainer = SimpleNamespace(gradient_clip_val=not fused, precision="16-mixed")
    optimizer = task.configure_optimizers()
    assert optimizer.defaults["fused"] == fused

    scaler = torch.amp.GradScaler("cpu")
    for loss_factor in (torch.inf, 1, 1):
        optimizer.zero_grad()
        loss = task.model(torch.randn(4, 40)).square().mean()
        scaler.scale(loss * loss_factor).backward()
        scaler.step(optimizer)
        scaler.update()
    return task.model.weight


@pytest.mark.parametrize("optimizer_name", ["sgd", "adamw"])
def test_fused_optimizer_matches_unfused_after_first_step_overflows(optimizer_name):
    torch.use_deterministic_algorithms(True)  # fills uninitialized memory with NaN
    try:
        actual = train_with_overflow(optimizer_name, fused=True)
        expected = train_with_overflow(optimizer_name, fused=False)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(actual, expected)
