"""The built-in model, which predicts sentiment, valence, arousal and emotion from one embedding."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from cois_lightning.models.sentiment import SentimentModel
from cois_lightning.structures import Batch

_SCALAR_AXIS_COUNT = 3  # valence, arousal and neutrality


class AffectAxes(NamedTuple):
    """The coordinates of a batch of images on the affective axes.

    Attributes:
        valence: Log odds of the upper end of the valence scale, `(batch,)`.
        arousal: Log odds of the upper end of the arousal scale, `(batch,)`.
        neutrality: Similarity to everyday scenes that evoke no emotion, `(batch,)`.
        emotions: Emotion logits, `(batch, emotions)`.
    """

    valence: Tensor
    arousal: Tensor
    neutrality: Tensor
    emotions: Tensor


class AffectHead(nn.Module):
    """A head that predicts each axis as a linear term plus the mean rating of the nearest scenes.

    A *scene* is the embedding of a text. There are `3 + emotions` axes, in the order of the fields
    of `AffectAxes`.

    Attributes:
        scenes: Scene embeddings in float16, `(scenes, width)`.
        ratings: Each scene's value on each axis, `(scenes, axes)`.
        weight: The linear term, `(axes + 1, width)`. The last row gives the logit that an image
            has no content, such as a blank or a placeholder.
        bias: The bias of the linear term, `(axes + 1,)`.
        resting: The axis values of an image without content, `(axes,)`.
        calibration: The slopes of the negative, positive and neutral logits, and the bias of the
            neutral logit, `(4,)`.
    """

    scenes: Tensor
    ratings: Tensor
    weight: Tensor
    bias: Tensor
    resting: Tensor
    calibration: Tensor

    def __init__(
        self, width: int, classes: int, scenes: int, emotions: int, sharpness: float
    ) -> None:
        """Allocate the buffers, which a saved model's state then fills.

        Args:
            width: Size of the embedding.
            classes: Unused: the classes are always negative, neutral and positive.
            scenes: Number of scenes.
            emotions: Number of emotions.
            sharpness: Inverse temperature of the softmax over the scenes.
        """
        super().__init__()
        self.sharpness = sharpness
        axis_count = _SCALAR_AXIS_COUNT + emotions
        self.register_buffer("scenes", torch.zeros(scenes, width, dtype=torch.float16))
        self.register_buffer("ratings", torch.zeros(scenes, axis_count))
        self.register_buffer("weight", torch.zeros(axis_count + 1, width))
        self.register_buffer("bias", torch.zeros(axis_count + 1))
        self.register_buffer("resting", torch.zeros(axis_count))
        self.register_buffer("calibration", torch.ones(4))

    def forward(self, features: Tensor) -> Tensor:
        """Map `(batch, width)` embeddings to `(batch, 3)` sentiment logits."""
        return self.compute_sentiment_logits(self.compute_axes(features))

    def compute_scene_weights(self, features: Tensor) -> Tensor:
        """Weight the scenes by their similarity to each image.

        Args:
            features: Image embeddings, `(batch, width)`.

        Returns:
            Weights of shape `(batch, scenes)`. Each row sums to 1.
        """
        similarities = linear(features, self.scenes.float())
        return (self.sharpness * similarities).softmax(dim=1)

    def compute_axes(self, features: Tensor) -> AffectAxes:
        """Compute the images' coordinates on the affective axes.

        Args:
            features: Image embeddings, `(batch, width)`.

        Returns:
            The coordinates, interpolated toward `resting` by the probability of having no content.
        """
        projections = linear(features, self.weight, self.bias)
        content_axes = projections[:, :-1] + self.compute_scene_weights(features) @ self.ratings
        blank_probability = projections[:, -1:].sigmoid()
        values = (1 - blank_probability) * content_axes + blank_probability * self.resting
        return AffectAxes(values[:, 0], values[:, 1], values[:, 2], values[:, _SCALAR_AXIS_COUNT:])

    def compute_sentiment_logits(self, axes: AffectAxes) -> Tensor:
        """Convert valence and neutrality to sentiment logits.

        Args:
            axes: The result of `compute_axes`.

        Returns:
            Negative, neutral and positive logits, `(batch, 3)`. The positive logit exceeds the
            negative one exactly where valence exceeds 0.
        """
        negative_slope, positive_slope, neutral_slope, neutral_bias = self.calibration
        negative = -negative_slope * axes.valence
        neutral = neutral_slope * axes.neutrality + neutral_bias
        positive = positive_slope * axes.valence
        return torch.stack([negative, neutral, positive], dim=1)


class AffectModel(SentimentModel):
    """A `SentimentModel` with an `AffectHead`, which also predicts valence, arousal and emotion."""

    def predict_batch(self, batch: Batch, with_fused: bool = False) -> Batch:
        """Predict sentiment, valence, arousal and emotion for one batch.

        Args:
            batch: The values of `get_sources()`, by name.
            with_fused: Whether to include the fused vectors.

        Returns:
            The base class's outputs, and the logits `valence` and `arousal`, `(batch, 2)` each,
            and `emotion`, `(batch, emotions)`.
        """
        outputs = super().predict_batch(batch, with_fused=True)
        fused = outputs["fused"] if with_fused else outputs.pop("fused")
        with torch.autocast(fused.device.type, enabled=False):
            axes = self.head.compute_axes(fused)
        return outputs | {
            "valence": _make_binary_logits(axes.valence),
            "arousal": _make_binary_logits(axes.arousal),
            "emotion": axes.emotions,
        }


def _make_binary_logits(log_odds: Tensor) -> Tensor:
    """Convert `(batch,)` log odds to `(batch, 2)` logits of a scale's lower and upper end."""
    return torch.stack([-log_odds, log_odds], dim=1) / 2
