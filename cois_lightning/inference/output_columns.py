"""The output columns of a predictor, and how each is computed from a model's logits."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from cois_lightning.errors import make_unknown_choice_error
from cois_lightning.inference.score_files.columns import VIDEO_COLUMNS
from cois_lightning.targets import OutputSpace

_ABSENT_LOG_ODDS = -3.0  # a class with lower log odds counts as absent
_COLUMN_ALIASES = {"sentiment": "prediction", "valence": "score"}


class LogitsKey(NamedTuple):
    """Identifies one logits tensor among those of a predictor's models.

    Attributes:
        model_index: The index into `Predictor.models`.
        name: The tensor's key in that model's output batch. The main task's is "logits".
    """

    model_index: int
    name: str


@dataclass(frozen=True)
class OutputColumn:
    """One output column, such as `prediction`, `score` or `p_fear`.

    Attributes:
        logits_key: The logits from which the column is computed.
        output_space: The classes, or the rating range, that those logits represent.
        kind: "prediction" for the most probable class or the rating, "score" for the expected
            level from -1 to 1, or "probability" for the probability of one class.
        class_index: The class of a "probability" column. Other kinds ignore it.
    """

    logits_key: LogitsKey
    output_space: OutputSpace
    kind: Literal["prediction", "score", "probability"]
    class_index: int = 0

    def compute_values(self, logits: Tensor) -> list[Any]:
        """Compute the column for a batch of images.

        Args:
            logits: Shape `(batch, classes)`.

        Returns:
            A class name or a number for each image. A score is None for unordered classes.
        """
        if self.kind == "prediction":
            return self.output_space.decode_predictions(logits)
        if self.kind == "probability":
            return logits.softmax(dim=1)[:, self.class_index].tolist()
        if not self.output_space.ordered:
            return [None] * len(logits)
        return self.output_space.compute_score(logits).tolist()

    def compute_attributions(self, logits: Tensor, image_logits: Tensor) -> Tensor:
        """Compute the log odds with which each crop or variant of an image supports this column.

        A class's log odds are measured from `_ABSENT_LOG_ODDS` and clipped at 0, since a crop that
        lacks the class does not oppose it.

        Args:
            logits: The logits of the crops, of shape `(crops, classes)`.
            image_logits: The logits of the full image, of shape `(classes,)`.

        Returns:
            Shape `(crops,)`.
        """
        if self.kind != "probability":
            return logits @ self.compute_attribution_weights(image_logits)
        other_indices = [index for index in range(len(image_logits)) if index != self.class_index]
        log_odds = logits[:, self.class_index] - logits[:, other_indices].logsumexp(dim=1)
        return (log_odds - _ABSENT_LOG_ODDS).relu()

    def compute_attribution_weights(self, image_logits: Tensor) -> Tensor:
        """Compute the weights that map a change of logits to a change of attribution.

        Args:
            image_logits: The logits of the full image, of shape `(classes,)`.

        Returns:
            Shape `(classes,)`.
        """
        if self.kind != "probability":
            return self.output_space.compute_attribution_weights(image_logits)
        one_hot_class = torch.eye(len(image_logits))[self.class_index]
        return OutputSpace(self.output_space.outputs, ordered=False).compute_attribution_weights(
            one_hot_class
        )


def make_output_columns(
    model_index: int, model_metadata: Mapping[str, Any]
) -> dict[str, OutputColumn]:
    """Create the output columns of one saved model.

    Args:
        model_index: The model's index among the predictor's models.
        model_metadata: The content of its `model.json`.

    Returns:
        The columns by name, in output order. If the model predicts valence, that is its `score`.
    """
    task_metadata = {"logits": model_metadata} | model_metadata.get("other_outputs", {})
    output_spaces = {
        name: OutputSpace.from_metadata(metadata) for name, metadata in task_metadata.items()
    }
    columns = {}
    for name, output_space in output_spaces.items():
        if name == "valence":
            continue
        logits_key = LogitsKey(model_index, name)
        if name == "logits":
            columns["prediction"] = OutputColumn(logits_key, output_space, "prediction")
            score_name = "valence" if "valence" in output_spaces else name
            score_key = LogitsKey(model_index, score_name)
            columns["score"] = OutputColumn(score_key, output_spaces[score_name], "score")
        else:
            columns[name] = OutputColumn(logits_key, output_space, "prediction")
        for class_index, class_name in enumerate(output_space.classes):
            column = OutputColumn(logits_key, output_space, "probability", class_index)
            columns[f"p_{class_name}"] = column
    return columns


def list_row_columns(output_names: Iterable[str], has_videos: bool) -> list[str]:
    """List all columns of a scores file.

    Args:
        output_names: The names of the predictor's output columns.
        has_videos: Whether any input is a video or an animation.

    Returns:
        The column names in order, from `image` to `error`.
    """
    video_columns = VIDEO_COLUMNS if has_videos else ()
    return ["image", *output_names, *video_columns, "error"]


def resolve_output_name(outputs: Mapping[str, OutputColumn], name: str | None) -> str:
    """Resolve the value of `--output` to a column name, ignoring letter case.

    Args:
        outputs: The predictor's output columns.
        name: A column, a class (`fear` means `p_fear`), `sentiment`, `valence`, or None for
            `score`.

    Returns:
        A key of `outputs`.

    Raises:
        UserError: If no column matches `name`.
    """
    column_names = {column_name.casefold(): column_name for column_name in outputs}
    requested = (name or "score").strip().casefold()
    requested = _COLUMN_ALIASES.get(requested, requested)
    match = column_names.get(requested) or column_names.get(f"p_{requested}")
    if not match:
        raise make_unknown_choice_error("output", name, outputs)
    return match
