"""The encoders of SentiBank and DeepSentiBank: one score for each adjective-noun pair."""

from typing import Any

from torch import Tensor, nn

from cois_lightning.errors import UserError
from cois_lightning.features import Feature, Lookup, Source
from cois_lightning.models.encoder import Encoder
from cois_lightning.models.sentiment import SentimentModel


class DetectedConcepts(Encoder):
    """An encoder whose features are the probabilities from a frozen concept classifier.

    Attributes:
        scorer: Wraps the classifier, which it holds as `detectors`.
    """

    def __init__(self, detectors: SentimentModel, exclusive: bool) -> None:
        """Freeze the classifier.

        Args:
            detectors: A model whose classes are the concepts.
            exclusive: Whether the probabilities come from a softmax over the concepts, rather than
                from an independent sigmoid for each.
        """
        super().__init__()
        self.scorer = _ConceptScorer(detectors.requires_grad_(False), exclusive)
        self.width = len(detectors.classes)

    def source(self, augmented: bool = False) -> Source:
        """Declare the concept probabilities as the input of `forward`.

        Args:
            augmented: Must be `False`.

        Returns:
            A feature with values of shape `(batch, concepts)`.

        Raises:
            UserError: If `augmented` is set.
        """
        _check_not_augmented(augmented)
        inputs: Any = self.scorer.detectors.get_sources().values()
        return Feature("concepts", self.scorer, tuple(inputs))

    def forward(self, scores: Tensor) -> Tensor:
        """Return the `(batch, concepts)` probabilities unchanged."""
        return scores


class PrecomputedConcepts(Encoder):
    """An encoder whose features are concept scores that an external program computed."""

    def __init__(self, width: int, scores: Lookup | None = None) -> None:
        """Initialize the encoder.

        Args:
            width: Number of concepts.
            scores: Looks up the scores by image name. A loaded model has `None`.
        """
        super().__init__()
        self.width = width
        self.scores = scores

    def source(self, augmented: bool = False) -> Lookup:
        """Declare the precomputed scores as the input of `forward`.

        Args:
            augmented: Must be `False`.

        Returns:
            The lookup, with values of shape `(batch, concepts)`.

        Raises:
            UserError: If `augmented` is set, or if there are no scores.
        """
        _check_not_augmented(augmented)
        if self.scores is None:
            raise UserError(
                "This model was trained on official output files (encoder.outputs) and contains no "
                "concept detectors, so it can't score new images. Train it with "
                "encoder.concepts=RUN to get a model that can."
            )
        return self.scores

    def forward(self, scores: Tensor) -> Tensor:
        """Return the `(batch, concepts)` scores unchanged."""
        return scores


class _ConceptScorer(nn.Module):
    """An adapter that gives a classifier positional inputs, as the module of a `Feature` needs."""

    def __init__(self, detectors: SentimentModel, exclusive: bool) -> None:
        """Wrap `detectors`. With `exclusive` a softmax follows it, and otherwise a sigmoid."""
        super().__init__()
        self.detectors = detectors
        self.exclusive = exclusive
        self.input_names = list(detectors.get_sources())

    def forward(self, *inputs: Tensor) -> Tensor:
        """Map the values of the classifier's sources to `(batch, concepts)` probabilities."""
        batch = dict(zip(self.input_names, inputs, strict=True))
        logits = self.detectors(batch).logits
        return logits.softmax(dim=1) if self.exclusive else logits.sigmoid()


def _check_not_augmented(augmented: bool) -> None:
    """Raise `UserError` if augmentation is requested, which cached scores can't have."""
    if augmented:
        raise UserError("Concept scores are computed once. Use augment=none.")
