"""Log loss, and the six measures of label-distribution learning."""

import numpy as np

_MIN_PROBABILITY = 1e-15  # keeps a logarithm finite if a softmax underflows


def compute_log_loss(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Compute the mean negative log-likelihood of the labels, in nats.

    Args:
        labels: The true class indices, `(images,)`.
        probabilities: `(images, classes)`. Values below 1e-15 are raised to that.

    Returns:
        The log loss.
    """
    label_probabilities = probabilities[np.arange(len(labels)), labels].astype(float)
    return float(-np.log(label_probabilities.clip(min=_MIN_PROBABILITY)).mean())


def compute_distribution_metrics(votes: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """Compare each image's vote distribution with its predicted one, and average over the images.

    A class without votes adds 0 to the KL divergence, in which probabilities below 1e-15 are raised
    to that. A class with neither votes nor probability adds 0 to Clark and Canberra: 0/0 is 0.

    Args:
        votes: The fraction of the raters who chose each class, `(images, classes)`.
        probabilities: `(images, classes)`.

    Returns:
        The distances "kl_divergence", "chebyshev", "clark" and "canberra", and the similarities
        "cosine" and "intersection". The first is KL(votes || probabilities), in nats.
    """
    votes = votes.astype(float)
    probabilities = probabilities.astype(float)
    differences = abs(votes - probabilities)
    totals = votes + probabilities
    relative_differences = differences / np.where(totals > 0, totals, 1)
    ratios = np.where(votes > 0, votes / probabilities.clip(min=_MIN_PROBABILITY), 1)
    norm_products = np.linalg.norm(votes, axis=1) * np.linalg.norm(probabilities, axis=1)
    values_by_metric = {
        "kl_divergence": (votes * np.log(ratios)).sum(axis=1),
        "chebyshev": differences.max(axis=1),
        "clark": np.linalg.norm(relative_differences, axis=1),
        "canberra": relative_differences.sum(axis=1),
        "cosine": (votes * probabilities).sum(axis=1) / norm_products,
        "intersection": np.minimum(votes, probabilities).sum(axis=1),
    }
    return {name: float(values.mean()) for name, values in values_by_metric.items()}
