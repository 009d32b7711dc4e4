"""Logistic regression with a zero-shot classifier as its prior."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from cois_lightning.errors import UserError, make_unknown_choice_error
from cois_lightning.models.encoders.siglip_text import SiglipTextEncoder
from cois_lightning.models.fit_context import FitContext
from cois_lightning.models.heads import prompts
from cois_lightning.models.heads.logistic import DEFAULT_PENALTIES, LogisticRegression
from cois_lightning.models.weights import Weights
from cois_lightning.targets import Targets, make_ordinal_levels

_PRIOR_LOGIT_RMS = 1.0  # the root mean square of the zero-shot classifier's logits
# The prior scale of the weights along the prompts' directions, relative to all others together.
_PROMPT_DIRECTION_SCALE = 0.5
_MIN_STANDARD_DEVIATION = 1e-6


class PromptPriorLogistic(LogisticRegression):
    """Logistic regression whose prior is the zero-shot classifier, so that few labels suffice.

    The weights shrink toward that classifier's, and are penalized less along its directions than
    along any other. The fused vector must start with a SigLIP2 image embedding.
    """

    def __init__(
        self,
        width: int,
        classes: int,
        weights: str,
        descriptions: Mapping[str, Sequence[str] | str] | None = None,
        penalties: Sequence[float] = DEFAULT_PENALTIES,
        votes: bool = True,
        order: bool = True,
    ) -> None:
        """Initialize an unfitted head.

        Args:
            width: Size of the fused vector.
            classes: Number of classes.
            weights: Source of the SigLIP2 weights that contain the text encoder.
            descriptions: Prompts by class name, in place of the default ones. Names are matched
                case-insensitively.
            penalties: Candidate L2 penalties.
            votes: Whether to fit the raters' vote fractions instead of hard labels.
            order: Whether to regularize ordered classes toward one shared direction.
        """
        super().__init__(width, classes, penalties, votes, order)
        self.text_weights = weights
        self.descriptions = dict(descriptions or {})

    def fetch(self) -> None:
        """Download the files of the text encoder."""
        SiglipTextEncoder(Weights(self.text_weights))

    def fit(self, features: Tensor, context: FitContext) -> Tensor:
        """Fit a correction to the zero-shot classifier.

        Args:
            features: The fused vectors of the training images, `(images, width)`.
            context: The fold's training data.

        Returns:
            Held-out logits, `(images, classes)`.

        Raises:
            UserError: If `descriptions` names an unknown class, or has no prompt for a class.
        """
        prior_weight, prior_bias = self._make_prior(features, context.targets)
        prior_logits = features @ prior_weight.T + prior_bias

        # Appending the prior's logits as features weakens the penalty along their directions.
        feature_std = features.var(dim=0).sum().sqrt()
        logit_std = prior_logits.var(dim=0).sum().sqrt().clamp(min=_MIN_STANDARD_DEVIATION)
        logit_scale = _PROMPT_DIRECTION_SCALE * feature_std / logit_std
        extended_features = torch.cat([features, logit_scale * prior_logits], dim=1)
        weight, bias, held_out_logits = self._fit_residual(extended_features, context, prior_logits)

        feature_weight, logit_weight = weight.split([features.shape[1], len(prior_bias)], dim=1)
        self.weight = prior_weight + feature_weight + logit_scale * logit_weight @ prior_weight
        self.bias = prior_bias + bias + logit_scale * logit_weight @ prior_bias
        return held_out_logits

    def _make_prior(self, features: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Return a zero-shot weight and bias, which use the training images but not their labels.

        All images are closer to some prompts than to others, which makes the raw threshold poor.
        Each class's score is therefore centered on its mean over the training images.

        Returns:
            The weight, `(classes, width)`, and the bias, `(classes,)`, scaled so that the logits of
            `features` have a root mean square of `_PRIOR_LOGIT_RMS`.
        """
        class_embeddings = self._embed_classes(targets)
        padding = features.shape[1] - class_embeddings.shape[1]
        weight = pad(class_embeddings - class_embeddings.mean(dim=0), (0, padding))
        scores = features @ weight.T
        score_std = scores.var(dim=0).mean().sqrt().clamp(min=_MIN_STANDARD_DEVIATION)
        scale = _PRIOR_LOGIT_RMS / score_std
        return scale * weight, -scale * scores.mean(dim=0)

    def _embed_classes(self, targets: Targets) -> Tensor:
        """Return a text embedding for each class, `(classes, embedding_width)`.

        Ordered classes are spaced along the difference between the embeddings of the last and the
        first class, unless `descriptions` covers every class.
        """
        text_encoder = SiglipTextEncoder(Weights(self.text_weights))

        def embed_mean(texts: Sequence[str] | str) -> Tensor:
            """Return the mean embedding of one or several prompts."""
            return text_encoder.embed([texts] if isinstance(texts, str) else texts).mean(dim=0)

        names = [name.casefold() for name in targets.classes]
        custom_prompts = {str(name).casefold(): texts for name, texts in self.descriptions.items()}
        for name in custom_prompts:
            if name not in names:
                raise make_unknown_choice_error("class in head.descriptions", name, targets.classes)
        for name, texts in custom_prompts.items():
            if not texts:
                raise UserError(f"head.descriptions.{name} is empty. Give at least one text.")

        if not targets.ordered or len(custom_prompts) == len(names):
            class_prompts = [
                custom_prompts.get(name) or prompts.make_class_name_prompts(name) for name in names
            ]
            return torch.stack([embed_mean(texts) for texts in class_prompts])
        lowest = embed_mean(
            custom_prompts.get(names[0]) or prompts.make_polarity_prompts("negative")
        )
        highest = embed_mean(
            custom_prompts.get(names[-1]) or prompts.make_polarity_prompts("positive")
        )
        return make_ordinal_levels(len(names))[:, None] * (highest - lowest)
