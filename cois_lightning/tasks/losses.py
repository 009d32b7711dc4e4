"""Classification losses. Each takes logits and a batch, which has two columns of targets.

- `shares`: soft labels of shape `(batch, classes)`, such as the fraction of raters' votes.
- `label`: class indices of shape `(batch,)` or, for ratings, the same soft labels.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, kl_div, one_hot

from cois_lightning.structures import Batch


class CrossEntropy(nn.Module):
    """The cross-entropy loss, eq. 10 of the COIS paper."""

    def __init__(self, votes: bool = False) -> None:
        """Create the loss.

        Args:
            votes: Whether the target is the fraction of raters who chose each class, instead of
                the label.
        """
        super().__init__()
        self.votes = votes

    def forward(self, logits: Tensor, batch: Batch) -> Tensor:
        """Compute the mean loss.

        Args:
            logits: Shape `(batch, classes)`.
            batch: Has the targets in `label` and `shares`.

        Returns:
            A scalar.
        """
        return cross_entropy(logits, batch["shares" if self.votes else "label"])


class KLDivergence(nn.Module):
    """The loss of label-distribution learning: KL(votes ‖ prediction), in nats.

    It is `CrossEntropy(votes=True)` minus the entropy of the votes. The gradients are equal, and
    this loss is 0 for a perfect prediction. Without votes, it equals the cross-entropy.
    """

    def forward(self, logits: Tensor, batch: Batch) -> Tensor:
        """Compute the mean loss.

        Args:
            logits: Shape `(batch, classes)`.
            batch: Has the vote fractions, of shape `(batch, classes)`, in `shares`.

        Returns:
            A scalar.
        """
        return kl_div(logits.log_softmax(dim=1), batch["shares"], reduction="batchmean")


class OneVsRestLoss(nn.Module):
    """A binary cross-entropy per class, in which positives have a weight of `classes - 1`.

    In a balanced dataset, a class's images then weigh as much as all the other images.

    Attributes:
        needs_classes: Makes the classifier stage reject a dataset of ratings.
    """

    needs_classes = True

    def forward(self, logits: Tensor, batch: Batch) -> Tensor:
        """Compute the mean loss.

        Args:
            logits: Shape `(batch, classes)`.
            batch: Has class indices of shape `(batch,)` in `label`.

        Returns:
            A scalar.
        """
        class_count = logits.shape[1]
        targets = one_hot(batch["label"], class_count).to(logits.dtype)
        positive_weight = torch.full_like(logits[0], class_count - 1)
        return binary_cross_entropy_with_logits(logits, targets, pos_weight=positive_weight)
