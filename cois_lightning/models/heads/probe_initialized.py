"""A linear head for fine-tuning, which starts as the linear probe of the pretrained features."""

import torch
from torch import Tensor

from cois_lightning.models.fit_context import FitContext
from cois_lightning.models.heads import LinearHead
from cois_lightning.models.heads.logistic import LogisticRegression


class ProbeInitializedHead(LinearHead):
    """A `LinearHead` whose initial weights are a logistic regression on the untuned features.

    Fine-tuning then starts from the probe's accuracy, and an untrained head's gradients don't
    distort the pretrained features (linear probing, then fine-tuning; Kumar et al., 2022).
    """

    def initialize(self, features: Tensor, context: FitContext) -> None:
        """Fit the probe, and copy its weights.

        Args:
            features: The fused vectors of the training images, `(images, width)`.
            context: The fold's training data.
        """
        _, linear = self
        probe = LogisticRegression(linear.in_features, linear.out_features)
        probe.fit(features, context)
        with torch.no_grad():
            linear.weight.copy_(probe.weight)
            linear.bias.copy_(probe.bias)
