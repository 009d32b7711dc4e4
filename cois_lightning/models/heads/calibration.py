"""Temperature scaling (Guo et al., 2017)."""

import math

from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn.functional import cross_entropy

_LOG_TEMPERATURE_BOUNDS = (-3, 3)


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Find the divisor of the logits that minimizes the log loss.

    Args:
        logits: Held-out logits, `(images, classes)`.
        labels: Class indices, `(images,)`.

    Returns:
        The temperature, between `exp(-3)` and `exp(3)`.
    """
    # Smooth as if each class had one more image that contradicts the model. Otherwise a few
    # held-out images that are all classified correctly would drive the temperature to 0.
    class_count = logits.shape[1]
    smoothing = class_count / (len(labels) + class_count)

    def compute_loss(log_temperature: float) -> float:
        """Return the smoothed log loss at one temperature."""
        scaled_logits = logits.double() / math.exp(log_temperature)
        return float(cross_entropy(scaled_logits, labels, label_smoothing=smoothing))

    result = minimize_scalar(compute_loss, bounds=_LOG_TEMPERATURE_BOUNDS, method="bounded")
    return math.exp(result.x)
