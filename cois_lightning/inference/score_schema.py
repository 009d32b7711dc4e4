"""Derive the table schema of the scores from a predictor's output columns."""

from collections.abc import Mapping, Sequence

from cois_lightning.inference.output_columns import OutputColumn
from cois_lightning.inference.score_files.post_scores import ScoreSchema


def make_score_schema(
    outputs: Mapping[str, OutputColumn], columns: Sequence[str], decimals: int | None = None
) -> ScoreSchema:
    """Create the schema by which image scores are collected and averaged over posts.

    Args:
        outputs: The predictor's output columns.
        columns: All column names from `image` to `error`, with or without the video columns.
        decimals: The number of decimals to which means are rounded, or None for no rounding.

    Returns:
        A schema that links each predicted-class column to its probability columns.
    """
    class_columns: dict[str, dict[str, str]] = {}
    for name, output in outputs.items():
        classes = output.output_space.classes
        if output.kind == "prediction" and classes:
            class_columns[name] = {
                classes[candidate.class_index]: candidate_name
                for candidate_name, candidate in outputs.items()
                if candidate.logits_key == output.logits_key and candidate.kind == "probability"
            }
    return ScoreSchema(columns, class_columns, decimals)
