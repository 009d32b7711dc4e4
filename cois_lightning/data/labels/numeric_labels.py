"""Clean and check numeric labels, as spreadsheets and surveys write them."""

import re
from collections.abc import Sequence

import numpy as np

from cois_lightning.data.labels.annotations import Annotation
from cois_lightning.errors import UserError, make_unknown_choice_error
from cois_lightning.storage.cell_text import parse_number

_THOUSANDS_SEPARATORS = {"point": ",", "comma": "."}  # by the value of data.decimal
_PERCENT_SUFFIX = re.compile(r"(?<=\d)\s*%$")
_NUMBER_WITH_COMMA = re.compile(r"[+-]?\d+,\d+")
# The codes that surveys conventionally use for a missing value.
_MISSING_VALUE_CODE = re.compile(r"-?(9+[789]?|888*|777*)|-1")
_MAX_LEVEL_SPAN = 10  # as on a scale from 0 to 10


def strip_number_formatting(
    annotations: Sequence[Annotation], decimal: str | None
) -> dict[str, str]:
    """Remove percent signs and thousands separators from numeric labels.

    Args:
        annotations: The labels. Those that are not numbers remain unchanged.
        decimal: The decimal mark, "point" or "comma", or None to infer it.

    Returns:
        The stripped text for the original text of each annotation.

    Raises:
        UserError: If `decimal` is invalid, or is None while a number such as 1,250 is ambiguous.
    """
    if decimal not in (None, *_THOUSANDS_SEPARATORS):
        raise make_unknown_choice_error("data.decimal", decimal, _THOUSANDS_SEPARATORS)
    stripped_texts = {text: _PERCENT_SUFFIX.sub("", text) for text, _ in annotations}
    separator = _THOUSANDS_SEPARATORS[decimal or "point"]
    grouped_number = re.compile(rf"[+-]?[1-9]\d{{0,2}}({re.escape(separator)}\d{{3}})+([.,]\d+)?")
    grouped_annotations = [
        annotation
        for annotation in annotations
        if grouped_number.fullmatch(stripped_texts[annotation.text])
    ]
    if grouped_annotations and not decimal:
        has_decimal_comma = any(  # as in 0,5
            _NUMBER_WITH_COMMA.fullmatch(text) and not grouped_number.fullmatch(text)
            for text in stripped_texts.values()
        )
        if has_decimal_comma:
            return stripped_texts
        text, location = grouped_annotations[0]
        raise UserError(
            f"{location}: does the comma in '{text}' mark thousands or decimals? Set the decimal "
            "mark with data.decimal=point or data.decimal=comma."
        )
    for text, _ in grouped_annotations:
        stripped_texts[text] = stripped_texts[text].replace(separator, "")
    return stripped_texts


def check_no_missing_value_codes(annotations: Sequence[Annotation], missing_option: str) -> None:
    """Reject an outlier such as 99 that is probably a code for a missing value.

    Args:
        annotations: Numeric labels.
        missing_option: The option that declares such codes, with the separator before its value.

    Raises:
        UserError: If a conventional code lies far outside the range of the other labels.
    """
    first_by_number = {
        parse_number(annotation.text) or 0.0: annotation for annotation in reversed(annotations)
    }
    regular_numbers = np.sort(
        [number for number in first_by_number if not _MISSING_VALUE_CODE.fullmatch(f"{number:g}")]
    )
    if len(regular_numbers) < 2:
        return
    minimum = regular_numbers[0]
    maximum = regular_numbers[-1]
    span = maximum - minimum
    largest_step = np.diff(regular_numbers).max()
    is_level_scale = span <= _MAX_LEVEL_SPAN and not (regular_numbers % 1).any()
    for number, (text, location) in first_by_number.items():
        if number == -1 and maximum <= 2:  # a level of the scale from -2 to 2
            continue
        gap = max(minimum - number, number - maximum)
        if gap > largest_step and (is_level_scale or gap > span):
            raise UserError(
                f"{location}: is {text} a code for a missing value? The other labels range from "
                f"{minimum:g} to {maximum:g}. If so, add {missing_option}{number:g}. If not, name "
                "the kind of label or its classes, as in data.kind=rating."
            )
