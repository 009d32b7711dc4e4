"""The classification losses."""

import numpy as np
import pytest
import torch
from scipy.stats import entropy
from sklearn.metrics import log_loss

from cois_lightning.tasks.losses import KLDivergence, OneVsRestLoss


def test_one_vs_rest_loss_is_mean_of_balanced_binary_losses():
    logits = torch.randn(12, 4)
    labels = torch.arange(12) % 4
    binary_losses = []
    for class_index in range(4):
        is_positive = labels == class_index
        probabilities = logits[:, class_index].double().sigmoid()
        weights = np.where(is_positive, 3, 1)
        binary_losses.append(log_loss(is_positive, probabilities, sample_weight=weights))
    # scikit-learn divides by the sum of the weights, 18, and not by the 12 images.
    expected = np.mean(binary_losses) * 18 / 12
    actual = OneVsRestLoss()(logits, {"label": labels})
    assert float(actual) == pytest.approx(expected, rel=1e-5)


def test_kl_divergence_matches_scipy_for_votes_with_zeros():
    logits = torch.tensor([[2.0, -1.0, 0.5], [0.0, 0.3, -4.0]])
    votes = torch.tensor([[0.6, 0.4, 0.0], [0.0, 0.0, 1.0]])
    expected = entropy(votes.numpy(), logits.softmax(dim=1).numpy(), axis=1).mean()
    actual = KLDivergence()(logits, {"shares": votes})
    assert float(actual) == pytest.approx(expected, rel=1e-5)
