"""Temperature scaling."""

import pytest
import torch

from cois_lightning.models.heads.calibration import fit_temperature


def test_temperature_recovers_known_logit_scale():
    torch.manual_seed(0)
    logits = 2 * torch.randn(20_000, 3)
    labels = logits.softmax(1).multinomial(1)[:, 0]
    assert fit_temperature(3 * logits, labels) == pytest.approx(3, rel=0.03)


def test_temperature_is_smoothed_for_few_correct_predictions():
    logits = torch.tensor([[0.0, 1]] * 8)
    temperature = fit_temperature(logits, torch.ones(8).long())
    assert (logits / temperature).softmax(1)[0, 1] == pytest.approx(0.9, abs=1e-3)
