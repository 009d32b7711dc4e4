"""The base class of a model's global branch."""

from torch import nn

from cois_lightning.errors import UserError
from cois_lightning.features import Column
from cois_lightning.models.fit_context import FitContext


class Encoder(nn.Module):
    """A module that describes an entire image by one vector.

    A subclass sets `width` and implements `source` and `forward`. `forward` maps a batch of the
    source's values to `(batch, width)`.

    Attributes:
        width: Size of the output vector.
    """

    width: int

    @property
    def trained_layers(self) -> list[str]:
        """The names of the layers that gradient descent trains."""
        return []

    def source(self, augmented: bool = False) -> Column:
        """Declare the input of `forward`.

        Args:
            augmented: Whether the input will be augmented, which only `Pixels` can be.

        Returns:
            The source whose values `forward` receives.
        """
        raise NotImplementedError

    def get_shared_sources(self, augmented: bool = False) -> list[Column]:
        """List the sources that don't depend on `fit`, and so can be cached once for all folds.

        Args:
            augmented: Whether the input will be augmented.

        Returns:
            The sources to cache before training.
        """
        return [self.source(augmented)]

    def add_lora(self, rank: int) -> None:
        """Train low-rank adapters instead of the pretrained weights. Only a `Backbone` can.

        Args:
            rank: The inner dimension of each adapter.

        Raises:
            UserError: Unless a subclass overrides this method.
        """
        raise UserError(
            f"lora_rank={rank} needs a vision transformer, such as encoder=siglip2_base, and the "
            f"encoder is {type(self).__name__}."
        )

    def fit(self, context: FitContext) -> None:
        """Fit the state that gradient descent doesn't train, such as a codebook.

        An override stores its result in buffers, so that it is saved.

        Args:
            context: The fold's training data.
        """
