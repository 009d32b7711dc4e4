"""Adjective-noun pair (ANP) scores from an image-text model: SentiBank without Flickr images."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from cois_lightning.errors import UserError
from cois_lightning.features import Source
from cois_lightning.models.encoder import Encoder
from cois_lightning.models.encoders.siglip import Siglip
from cois_lightning.models.encoders.siglip_text import SiglipTextEncoder
from cois_lightning.models.fit_context import FitContext


class AnpBank(Encoder):
    """An encoder whose features are the image's centered cosines with one prompt per pair.

    Attributes:
        image: The image encoder.
        concepts: The pairs, which name the features.
        texts: The embedding of "a photo of <pair>." for each pair, `(pairs, embedding_width)`.
        usual: Each pair's mean cosine over the training images, `(pairs,)`.
    """

    texts: Tensor
    usual: Tensor

    def __init__(self, image: Siglip, pairs: Sequence[str]) -> None:
        """Initialize an unfitted encoder.

        Args:
            image: The image encoder. Its weights also provide the text encoder.
            pairs: The adjective-noun pairs, such as `happy_dog`.

        Raises:
            UserError: If `image` is not a `Siglip`.
        """
        super().__init__()
        if not isinstance(image, Siglip):
            raise UserError(
                "anp_bank needs a text encoder: use encoder=siglip2_base or siglip2_large."
            )
        self.image = image
        self.concepts = list(pairs)
        self.width = len(pairs)
        self.register_buffer("texts", torch.zeros(len(pairs), image.width))
        self.register_buffer("usual", torch.zeros(len(pairs)))

    def source(self, augmented: bool = False) -> Source:
        """Return the image encoder's source."""
        return self.image.source(augmented)

    def fetch(self) -> None:
        """Download the files of the text encoder."""
        SiglipTextEncoder(self.image.weights)

    def fit(self, context: FitContext) -> None:
        """Embed the prompts, and measure their mean cosines with the training images.

        Args:
            context: The fold's training data.
        """
        prompts = [f"a photo of {pair.replace('_', ' ')}." for pair in self.concepts]
        self.texts = SiglipTextEncoder(self.image.weights).embed(prompts)
        embeddings = normalize(context.read(self.source()).float())
        self.usual = (embeddings @ self.texts.T).mean(dim=0)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map a batch of the values of `source()` to `(batch, pairs)` centered cosines."""
        embeddings = self.image(inputs).float()
        with torch.autocast(embeddings.device.type, enabled=False):
            return normalize(embeddings) @ self.texts.T - self.usual
