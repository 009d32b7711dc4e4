"""Detect which columns of a table hold the labels and the raters' annotations.

All column names here are normalized, as in `Records.columns`.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from cois_lightning.errors import UserError
from cois_lightning.storage.cell_text import normalize_column_name, parse_number
from cois_lightning.storage.records import Records

SPLIT_COLUMN_NAMES = ("split", "part", "partition", "set", "subset")
"""The conventional names of a column that assigns rows to train, val or test."""

RATER_WORDS = ("rater", "annotator", "worker", "coder", "judge", "participant", "voter")
"""The words for a person who assigns labels."""

RATER_COLUMN_NAMES = tuple(
    f"{word}{suffix}" for word in RATER_WORDS for suffix in ("", "id", "name")
)
"""The conventional names, without separators, of a column that identifies each row's rater."""

# One of these words marks a label column.
_LABEL_WORDS = {"label", "labels", "sentiment", "polarity", "emotion", "mood", "valence", "arousal"}
# A column with one of these could also be metadata, such as a count of upvotes.
_AMBIGUOUS_WORDS = {"class", "category", "rating", "score", "level", "answer", "vote", "choice"}
_METADATA_WORDS = {
    *("id", "user", "username", "author", "account", "group", "theme", "source", "date", "time"),
    *("text", "title", "caption", "note", "notes", "comment", "url", "tags", "width", "height"),
    *("assignmentstatus", "agreeing", "created", "updated"),
}
_NUMBERED_LABEL = re.compile(rf"({'|'.join((*_LABEL_WORDS, *_AMBIGUOUS_WORDS))})[\W_]*\d+")
_NUMBERED_RATER = re.compile(rf"({'|'.join(RATER_WORDS)})[\W_]*(\d+|[a-z])|r[\W_]*\d+")
_MODEL_OUTPUT = re.compile("prediction|score|error|p_.+")
_HEADER_NAME_LENGTH_LIMIT = 40


class OptionNames(NamedTuple):
    """The spelling of a label table's options, for error messages. The defaults are Hydra keys.

    Attributes:
        image: The option that selects the image column.
        label: The option that selects the label columns.
        votes: The option that selects columns of vote counts, or "" if there is none.
        encoding: The option that sets the encoding, with the separator before its value.
    """

    image: str = "data.image_column"
    label: str = "data.label_column"
    votes: str = "data.vote_columns"
    encoding: str = "data.encoding="


CLI_OPTION_NAMES = OptionNames("--image-column", "--label-column", "", "--encoding ")
"""The option names of the commands that take flags instead of Hydra overrides."""


def is_single_rater_column(name: str, strict: bool = False) -> bool:
    """Return whether a column is named as the annotations of one rater are.

    Args:
        name: The column's name.
        strict: Accept only a name such as `rater_1`, `coder_a` or `r2`, and not `label_1`.
    """
    if _NUMBERED_RATER.fullmatch(name):
        return True
    return not strict and bool(_NUMBERED_LABEL.fullmatch(name))


def is_common_column_name(name: str) -> bool:
    """Return whether `name` is conventional for labels or metadata, and so suggests a header."""
    if len(name) >= _HEADER_NAME_LENGTH_LIMIT:
        return False
    return (
        _is_label_name(name)
        or name in _METADATA_WORDS
        or name in SPLIT_COLUMN_NAMES + RATER_COLUMN_NAMES
    )


def has_different_attributes(names: Sequence[str]) -> bool:
    """Return whether the columns `names` measure different attributes, like valence and arousal."""
    label_word_sets = {frozenset(_extract_words(name) & _LABEL_WORDS) for name in names}
    return len(label_word_sets - {frozenset()}) > 1


def parse_column_option(records: Records, value: object) -> list[str]:
    """Look up the columns that an option lists.

    Args:
        records: The table.
        value: A list of names, one name, or names separated by commas.

    Returns:
        The normalized names, in order and without duplicates.

    Raises:
        UserError: If the table lacks one of the columns.
    """
    names: Sequence[object]
    if isinstance(value, list | tuple):
        names = value
    elif normalize_column_name(str(value)) in records.columns:
        names = [value]
    else:
        names = str(value).strip("[]").split(",")
    return list(dict.fromkeys(records.get_column(str(name)) for name in names))


def detect_label_columns(
    records: Records, reserved_columns: set[object], option_names: OptionNames
) -> tuple[list[str], str | None]:
    """Infer which columns hold the labels.

    Args:
        records: The table.
        reserved_columns: The columns that have another role, such as the image column.
        option_names: The spelling of the options, for the error message.

    Returns:
        The label column, or one column per rater; and the consensus column, if the table has one
        in addition to the raters' columns.

    Raises:
        UserError: If no choice, or more than one, is plausible.
    """
    free_columns = [name for name in records.columns if name not in reserved_columns]
    if "prediction" in free_columns:  # A model's predictions are not labels.
        free_columns = [name for name in free_columns if not _MODEL_OUTPUT.fullmatch(name)]
    rater_columns = list(filter(is_single_rater_column, free_columns))
    explicit_columns = [
        name
        for name in free_columns
        if _extract_words(name) & _LABEL_WORDS and name not in rater_columns
    ]
    has_several_raters = len(rater_columns) > 1
    if has_several_raters and not explicit_columns:
        return rater_columns, None
    if has_several_raters and "label" in explicit_columns:
        return rater_columns, "label"

    # In a Label Studio export with one question, all other columns are task data.
    question_columns = [name for name in free_columns if not name.startswith("data.")]
    if len(free_columns) == 1:
        return free_columns, None
    if len(question_columns) == 1:
        return question_columns, None

    if explicit_columns == ["label"]:
        candidates = explicit_columns
    elif explicit_columns:
        candidates = list(filter(_is_label_name, free_columns))
    else:
        candidates = [name for name in free_columns if _can_hold_labels(records, name)]
    if len(candidates) == 1 and not has_several_raters and _is_label_name(candidates[0]):
        return candidates, None

    message = (
        f"Which columns of {records.path} hold the labels? It has {', '.join(records.columns)}. "
        f"Choose with {option_names.label}, or list each rater's, with commas."
    )
    if option_names.votes:
        message += f" If each counts the votes for one class, list them in {option_names.votes}."
    raise UserError(message)


def _extract_words(name: str) -> set[str]:
    """Return the runs of letters in `name`."""
    return set(re.findall(r"[^\W\d_]+", name))


def _is_label_name(name: str) -> bool:
    """Return whether `name` has a word such as `label` or `score`, or is one such as `rater_1`."""
    return bool(_extract_words(name) & (_LABEL_WORDS | _AMBIGUOUS_WORDS)) or is_single_rater_column(
        name
    )


def _can_hold_labels(records: Records, name: str) -> bool:
    """Return whether the column `name` could hold labels, by its name or else by its cells.

    A name such as `label` qualifies, and one such as `user` does not. Any other column needs a
    number among its cells, or several values of which one repeats.
    """
    if _is_label_name(name):
        return True
    if _extract_words(name) & _METADATA_WORDS:
        return False
    cells = [row[name] for row in records.rows.values() if row[name]]
    is_categorical = 1 < len(set(cells)) < len(cells)
    return is_categorical or any(parse_number(cell) is not None for cell in cells)
