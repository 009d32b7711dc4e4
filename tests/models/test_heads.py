"""The logistic, prompt-initialized and zero-shot heads."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn import linear_model
from sklearn.metrics import log_loss
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from torch.nn.functional import cross_entropy, normalize, one_hot

from cois_lightning.models.fit_context import FitContext
from cois_lightning.models.heads import prompt_logistic, zero_shot
from cois_lightning.models.heads.logistic import LogisticRegression
from cois_lightning.models.heads.prompt_logistic import PromptPriorLogistic
from cois_lightning.targets import Targets


def make_fit_context(labels, classes="ab", **target_options):
    """Return a `FitContext` for `labels`, with five inner folds."""
    inner_folds = torch.arange(len(labels)) // 2 % 5
    return FitContext(None, Targets(tuple(classes), labels, **target_options), inner_folds, 0)


def compute_accuracy(head, features, labels):
    """Return the fraction of `labels` that `head` predicts from `features`."""
    return (head(features).argmax(1) == labels).float().mean()


def make_sklearn_logistic(penalty, class_count):
    """Return the scikit-learn estimator that is equivalent to the head with `penalty`."""
    # For two classes, scikit-learn has one weight vector and the head has two.
    alpha = penalty / 2 if class_count == 2 else penalty
    return linear_model.LogisticRegression(alpha=alpha, tol=1e-10, max_iter=9999)


@pytest.mark.parametrize(
    ("row_count", "width", "class_count"), [(150, 8, 2), (60, 200, 2), (120, 30, 4)]
)
def test_logistic_regression_and_penalty_selection_match_sklearn(row_count, width, class_count):
    torch.manual_seed(0)
    labels = torch.arange(row_count) % class_count
    folds = torch.arange(row_count) // class_count % 5
    noise = torch.randn(row_count, width)
    class_means = 0.5 * torch.randn(class_count, width)
    features = (noise + class_means[labels]) * 7 + 3
    head = LogisticRegression(width, class_count, penalties=[3, 0.3, 0.03])
    targets = Targets(tuple("abcd"[:class_count]), labels)
    held_out_logits = head.fit(features, FitContext(None, targets, folds, 0))

    total_deviation = features.var(dim=0, correction=0).sum().sqrt().item()
    scaled_features = features.double().numpy() / total_deviation
    expected_held_out = {
        penalty: cross_val_predict(
            make_sklearn_logistic(penalty, class_count),
            scaled_features,
            labels,
            cv=PredefinedSplit(folds.tolist()),
            method="predict_proba",
        )
        for penalty in head.penalties
    }
    best_penalty = min(head.penalties, key=lambda key: log_loss(labels, expected_held_out[key]))
    assert head.penalty == pytest.approx(best_penalty)
    np.testing.assert_allclose(
        held_out_logits.softmax(dim=1), expected_held_out[best_penalty], atol=1e-4
    )
    reference = make_sklearn_logistic(best_penalty, class_count).fit(scaled_features, labels)
    expected = reference.predict_proba(scaled_features)
    np.testing.assert_allclose(head(features).softmax(dim=1), expected, atol=1e-4)


def test_logistic_regression_recovers_soft_labels():
    features = torch.tensor([[0.0], [0], [1], [1]]).repeat(10, 1)
    votes = torch.tensor([[0.8, 0.2]] * 2 + [[0.4, 0.6]] * 2).repeat(10, 1)
    head = LogisticRegression(1, 2, [1e-4], votes=True)
    head.fit(features, make_fit_context(votes.argmax(1), votes=votes))
    torch.testing.assert_close(head(features).softmax(1), votes, atol=1e-3, rtol=0)


def test_ordinal_prior_lowers_test_loss_on_ordered_classes():
    torch.manual_seed(0)
    labels = torch.arange(2100) % 5
    features = torch.randn(2100, 40) + labels[:, None] * normalize(torch.randn(1, 40))
    test_losses = {}
    for order in (False, True):
        head = LogisticRegression(40, 5, order=order)
        head.fit(features[:100], make_fit_context(labels[:100], "abcde", ordered=True))
        test_losses[order] = cross_entropy(head(features[100:]), labels[100:])
    assert test_losses[True] < test_losses[False] - 0.02


@pytest.fixture
def prompted_dataset(monkeypatch):
    """Features and labels, with mocked prompt embeddings that approximate the class direction.

    Images of both classes are closer to the positive prompt.
    """
    torch.manual_seed(0)
    labels = torch.arange(1000) % 2
    direction = one_hot(torch.tensor(0), 200).float()
    embeddings = torch.stack([-direction, direction]) + 0.03 * torch.randn(2, 200)
    monkeypatch.setattr(PromptPriorLogistic, "_embed_classes", lambda self, targets: embeddings)
    features = torch.randn(1000, 200) + (3 * labels[:, None] + 4) * direction
    return features, labels


def test_prompt_prior_improves_few_shot_accuracy(prompted_dataset):
    features, labels = prompted_dataset
    prompt_head = PromptPriorLogistic(200, 2, "")
    plain_head = LogisticRegression(200, 2)
    for head in (prompt_head, plain_head):
        head.fit(features[:20], make_fit_context(labels[:20]))
    assert compute_accuracy(prompt_head, features, labels) > 0.88
    assert compute_accuracy(plain_head, features, labels) < 0.8


def test_labels_override_wrong_prompts(prompted_dataset):
    features, labels = prompted_dataset
    flipped_labels = 1 - labels
    head = PromptPriorLogistic(200, 2, "")
    head.fit(features[:200], make_fit_context(flipped_labels[:200]))
    assert compute_accuracy(head, features, flipped_labels) > 0.88


@pytest.mark.parametrize(
    "training_rows", [slice(2, None), slice(2)], ids=["no_marches", "only_marches"]
)
def test_zero_shot_head_is_independent_of_class_prevalence(monkeypatch, training_rows):
    basis = torch.eye(8)
    text_encoder = SimpleNamespace(
        load_logit_scale_and_bias=lambda: (100, -15),
        embed=lambda texts: basis[[1 if "march" in texts[0] else 0]],
    )
    for module in (prompt_logistic, zero_shot):
        monkeypatch.setattr(module, "SiglipTextEncoder", lambda weights: text_encoder)
    torch.manual_seed(0)
    is_march = torch.arange(100) < 2
    noise = 0.01 * torch.randn(100, 8)
    features = 16 * normalize(basis[2] + noise + 0.15 * is_march[:, None] * basis[1])

    training_features = features[training_rows]
    labels = torch.zeros(len(training_features)).long()
    head = zero_shot.ZeroShotHead(8, 2, "")
    head.fit(training_features, make_fit_context(labels, ("other", "march")))
    assert head(features).argmax(1).tolist() == is_march.tolist()
