"""Heads, which map the fused vector to one logit per class."""

from torch import Tensor, nn

from cois_lightning.models.fit_context import FitContext


class LinearHead(nn.Sequential):
    """Dropout and one fully connected layer, from `(batch, width)` to `(batch, classes)`.

    Its logits are the input of the softmax in COIS, eq. 9.
    """

    def __init__(self, width: int, classes: int, dropout: float = 0.5) -> None:
        """Initialize the layer to zero, so that the first steps don't perturb pretrained layers.

        Args:
            width: Size of the fused vector.
            classes: Number of classes.
            dropout: Dropout probability.
        """
        linear = nn.Linear(width, classes)
        nn.init.zeros_(linear.weight)
        nn.init.zeros_(linear.bias)
        super().__init__(nn.Dropout(dropout), linear)


class SolvedHead(nn.Module):
    """A head that a solver fits on frozen features. It stores the solution in buffers."""

    def fit(self, features: Tensor, context: FitContext) -> Tensor | None:
        """Fit the head.

        Args:
            features: The fused vectors of the training images, `(images, width)`.
            context: The fold's training data.

        Returns:
            Optionally, held-out logits of shape `(images, classes)`, each row from a fit without
            that image's inner fold. With `None`, the model refits the head for each inner fold.
        """
        raise NotImplementedError
