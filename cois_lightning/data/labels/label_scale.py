"""Infer the scale of a dataset's labels: nominal classes, ordered levels or a numeric rating."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Self

import numpy as np

from cois_lightning.data.labels.annotations import Annotation
from cois_lightning.data.labels.binary import infer_binary_classes
from cois_lightning.data.labels.numeric_labels import (
    check_no_missing_value_codes,
    strip_number_formatting,
)
from cois_lightning.data.labels.text_labels import (
    EMOTION_POLARITIES,
    LEVELS_BY_SIGN,
    normalize_label,
    parse_intensity,
    sort_levels,
    to_canonical_label,
)
from cois_lightning.errors import UserError, make_unknown_choice_error
from cois_lightning.evaluation.predictions import POLARITIES
from cois_lightning.storage.cell_text import parse_number

_LABEL_KINDS = ("auto", "classes", "levels", "rating")
_MAX_LEVEL_COUNT = 11  # 0 to 10
_MAX_CLASS_COUNT = 100
# A label is a probable typo of a similar label that is this many times as frequent.
_TYPO_FREQUENCY_RATIO = 3
_TYPO_MIN_SIMILARITY = 0.85


@dataclass(frozen=True)
class LabelScale:
    """The mapping from the text of labels to class indices or ratings.

    Attributes:
        classes: The class names. A rating has none.
        ordered: Whether `classes` are in ascending order. True for a rating.
        values: The class index or the rating, by an annotation's text.
    """

    classes: tuple[str, ...]
    ordered: bool
    values: dict[str, float]

    @classmethod
    def infer(
        cls,
        annotations: Sequence[Annotation],
        kind: str = "auto",
        classes: Sequence[object] | None = None,
        polarity: bool = False,
        remedy: str = "add data.kind=classes",
        missing_option: str = "data.missing=",
        decimal: str | None = None,
        column_name: str | None = None,
    ) -> Self:
        """Infer the scale from the annotations, as far as the options leave it open.

        Args:
            annotations: All annotations of the dataset, including repeated texts.
            kind: "auto", "classes", "levels" or "rating". Commands may also pass "steps", for
                numeric levels that the user did not declare: these are checked for missing-value
                codes.
            classes: The user's classes, in ascending order unless `kind` is "classes".
            polarity: Map the labels to negative and positive. A label that is neither gets no
                value.
            remedy: How the user confirms classes that look like errors, for error messages.
            missing_option: The option that declares missing-value codes, with the separator
                before its value, for error messages.
            decimal: The decimal mark, "point" or "comma", or None to infer it.
            column_name: The header of the only label column, or None if there is no such column.
                It names the classes of 0/1 labels, such as "not protest" and "protest".

        Returns:
            The scale, whose `values` are keyed by the unmodified text of the annotations.

        Raises:
            UserError: If the options conflict, or a label does not fit the scale or looks like a
                typo, a list of labels or a missing-value code.
        """
        if kind not in (*_LABEL_KINDS, "steps"):
            raise make_unknown_choice_error("kind of label", kind, _LABEL_KINDS)
        texts = {annotation.text for annotation in annotations}
        replacements = {} if kind == "classes" else strip_number_formatting(annotations, decimal)
        if "+" in texts and texts <= LEVELS_BY_SIGN.keys():
            replacements = {} if classes else LEVELS_BY_SIGN
        if kind == "auto" and not classes and any(re.search(r"\d ?%$", text) for text in texts):
            kind = "rating"
        if [bool(classes), bool(polarity), kind == "rating"].count(True) > 1:
            raise UserError("Use only one of data.classes, data.polarity and data.kind=rating.")

        cleaned = [
            Annotation(replacements.get(text, text), location) for text, location in annotations
        ]
        distinct = _deduplicate_annotations(cleaned)
        if polarity:
            scale = cls._from_polarities(distinct)
        elif classes:
            _check_class_list(classes)
            class_names = list(map(normalize_label, classes))
            scale = cls._from_classes(distinct, class_names, ordered=kind != "classes")
        elif _is_numeric(cleaned, kind):
            if kind in ("auto", "steps"):
                check_no_missing_value_codes(distinct, missing_option)
            if kind == "auto" and _is_binary(distinct):
                scale = cls._from_binary(distinct, column_name)
            else:
                scale = cls._from_numbers(distinct, kind)
        else:
            scale = cls._from_words(cleaned, distinct, kind, remedy)

        values = {}
        for text in texts:
            cleaned_text = replacements.get(text, text)
            if cleaned_text in scale.values:
                values[text] = scale.values[cleaned_text]
        return replace(scale, values=values)

    @property
    def measurement_level(self) -> str:
        """The level of measurement: "nominal", "ordinal" or "interval"."""
        if not self.classes:
            return "interval"
        return "ordinal" if self.ordered else "nominal"

    def __str__(self) -> str:
        """Describe the scale in a phrase for log messages."""
        if not self.classes:
            return f"a rating from {min(self.values.values()):g} to {max(self.values.values()):g}"
        if self.ordered:
            return f"the levels {' < '.join(self.classes)}"
        return f"the classes {', '.join(self.classes)}"

    def encode_annotations(self, annotations: Sequence[Annotation]) -> list[float]:
        """Convert annotations to numbers.

        Args:
            annotations: Some of the annotations from which the scale was inferred.

        Returns:
            The class index or rating of each, omitting those that have no value on the scale.
        """
        return [self.values[text] for text, _ in annotations if text in self.values]

    @classmethod
    def _from_classes(
        cls, annotations: Sequence[Annotation], classes: Sequence[str], ordered: bool
    ) -> Self:
        """Build a scale with the given `classes`. Raise if an annotation is not among them."""
        class_indices = {to_canonical_label(name): index for index, name in enumerate(classes)}
        values: dict[str, float] = {}
        for text, location in annotations:
            label = to_canonical_label(text)
            # On the scale from -2 to 2, a level may also be written as "very negative".
            if label not in class_indices and "-2" in class_indices:
                intensity = parse_intensity(label)
                if intensity is not None:
                    label = str(round(intensity))
            if label not in class_indices:
                raise UserError(f"{location}: {make_unknown_choice_error('label', text, classes)}")
            values[text] = class_indices[label]
        return cls(tuple(classes), ordered, values)

    @classmethod
    def _from_polarities(cls, annotations: Sequence[Annotation]) -> Self:
        """Build the scale negative < positive, on which neutral annotations have no value."""
        if _is_binary(annotations):
            return cls._from_binary(annotations, column_name=None)
        values: dict[str, float] = {}
        for annotation in annotations:
            valence = _get_valence(annotation)
            if valence != 0:
                values[annotation.text] = 1 if valence > 0 else 0
        return cls(POLARITIES, ordered=True, values=values)

    @classmethod
    def _from_binary(cls, annotations: Sequence[Annotation], column_name: str | None) -> Self:
        """Build a two-class scale for 0/1 or -1/1 labels, named after the header `column_name`."""
        classes, true_index = infer_binary_classes(column_name)
        values: dict[str, float] = {
            text: true_index if parse_number(text) == 1 else 1 - true_index
            for text, _ in annotations
        }
        return cls(classes, ordered=True, values=values)

    @classmethod
    def _from_numbers(cls, annotations: Sequence[Annotation], kind: str) -> Self:
        """Build ordered levels or a continuous rating from numeric labels.

        Unless `kind` is "rating", integers that span at most 11 evenly spaced levels become those
        levels, including unused ones. Other numbers become one level each if `kind` is "levels" or
        "steps", and otherwise a rating.
        """
        numbers = {text: parse_number(text) or 0.0 for text, _ in annotations}
        observed = sorted(set(numbers.values()))
        if kind != "rating" and all(number.is_integer() for number in observed):
            # A level that no rater chose is still a class, so that its neighbors stay apart.
            step = math.gcd(*(int(number - observed[0]) for number in observed)) or 1
            if observed[-1] - observed[0] < step * _MAX_LEVEL_COUNT:
                levels = range(int(observed[0]), int(observed[-1]) + 1, step)
                return cls._from_classes(
                    annotations, list(map(to_canonical_label, levels)), ordered=True
                )
        if kind in ("levels", "steps"):
            return cls._from_classes(
                annotations, list(map(to_canonical_label, observed)), ordered=True
            )
        return cls(classes=(), ordered=True, values=numbers)

    @classmethod
    def _from_words(
        cls,
        annotations: Sequence[Annotation],
        distinct: Sequence[Annotation],
        kind: str,
        remedy: str,
    ) -> Self:
        """Build levels from the phrases of a known scale, and nominal classes from other text.

        `distinct` holds the first of `annotations` with each text. A `kind` of "classes" always
        gives nominal classes. `remedy` tells the user how to confirm suspicious labels.

        Raises:
            UserError: If the labels look like errors, or `kind` is "levels" and their order is
                unknown.
        """
        label_counts = Counter(to_canonical_label(annotation.text) for annotation in annotations)
        if len(label_counts) > _MAX_CLASS_COUNT and kind == "auto":
            text, location = annotations[0]
            raise UserError(
                f"{location}: '{text}' is one of {len(label_counts)} labels. "
                f"Is this the right column? If so, {remedy}."
            )
        # If a class has several spellings, the one with spaces sorts first and is stored.
        spellings: dict[str, str] = {}
        for spelling in sorted(normalize_label(annotation.text) for annotation in distinct):
            spellings.setdefault(to_canonical_label(spelling), spelling)
        if kind != "classes":
            if levels := sort_levels(label_counts):
                classes = [spellings[level] for level in levels]
                return cls._from_classes(distinct, classes, ordered=True)
            _check_plausible_classes(distinct, label_counts, remedy)
        if kind == "levels":
            raise UserError(
                f"Give the levels in order, as in data.classes=[{','.join(label_counts)}]."
            )
        return cls._from_classes(distinct, sorted(spellings.values()), ordered=False)


def pad_with_nan(rows: Sequence[Sequence[float]]) -> np.ndarray:
    """Stack rows of different lengths.

    Args:
        rows: For each image, the value from each of its raters.

    Returns:
        A float array `(images, max_raters)`, with NaN at the end of the shorter rows.
    """
    width = max(map(len, rows))
    return np.array([[*row, *[np.nan] * (width - len(row))] for row in rows], float)


def _deduplicate_annotations(annotations: Sequence[Annotation]) -> list[Annotation]:
    """Return the first annotation with each text, in order of appearance."""
    first_by_text: dict[str, Annotation] = {}
    for annotation in annotations:
        first_by_text.setdefault(annotation.text, annotation)
    return list(first_by_text.values())


def _check_class_list(classes: Sequence[object]) -> None:
    """Raise unless `classes` is a list or tuple without duplicates."""
    if not isinstance(classes, list | tuple) or len(set(map(to_canonical_label, classes))) < len(
        classes
    ):
        raise UserError(
            f"data.classes must list each class once, as in [low,mid,high], and is {classes}."
        )


def _is_numeric(annotations: Sequence[Annotation], kind: str) -> bool:
    """Return whether the labels are to be read as numbers. Raise if they mix numbers and words.

    If `kind` is "classes", the result is always False. If it is "rating", any word raises
    `UserError`.
    """
    if kind == "classes":
        return False
    is_number = [parse_number(annotation.text) is not None for annotation in annotations]
    if kind != "rating" and not any(is_number):
        return False
    expects_numbers = kind == "rating" or 2 * is_number.count(True) >= len(is_number)
    for (text, location), is_label_number in zip(annotations, is_number, strict=True):
        if is_label_number != expects_numbers:
            expected = "numbers" if expects_numbers else "words"
            raise UserError(f"{location}: '{text}' is among {expected}. Correct it.")
    return True


def _is_binary(annotations: Sequence[Annotation]) -> bool:
    """Return whether all annotations are 0 or 1, or all are -1 or 1."""
    numbers = {parse_number(annotation.text) for annotation in annotations}
    return numbers <= {0, 1} or numbers <= {-1, 1}


def _check_plausible_classes(
    annotations: Sequence[Annotation], label_counts: Counter[str], remedy: str
) -> None:
    """Raise if an annotation looks like a list of labels, or like a typo of another label."""
    component_counts = Counter(
        component for label in label_counts for component in _split_label_list(label)
    )
    for text, location in annotations:
        label = to_canonical_label(text)
        components = _split_label_list(label)
        if len(components) > 1 and any(component_counts[name] > 1 for name in components):
            raise UserError(
                f"{location}: is '{text}' several labels? Put each in a separate row, as if from "
                f"another rater. If it is one class, {remedy}."
            )
        if correction := _find_typo_correction(label, label_counts):
            raise UserError(
                f"{location}: is '{text}' a typo for '{correction}'? Correct it or, if it is a "
                f"separate class, {remedy}."
            )


def _split_label_list(label: str) -> set[str]:
    """Return the components of a label such as "joy, love" or "['joy', 'love']"."""
    return {component.strip(" []'\"") for component in re.split(r"[,;|/+&]", label)} - {""}


def _find_typo_correction(label: str, label_counts: Counter[str]) -> str | None:
    """Return a much more frequent label that is nearly the same as `label`, if there is one.

    The lengths may differ by at most 1, so "unpleasant" is not a typo of "pleasant".
    """
    min_count = _TYPO_FREQUENCY_RATIO * label_counts[label]
    candidates = [
        candidate
        for candidate, count in label_counts.items()
        if count >= min_count and abs(len(candidate) - len(label)) <= 1 and candidate.isalpha()
    ]
    matches = get_close_matches(label, candidates, n=1, cutoff=_TYPO_MIN_SIMILARITY)
    return matches[0] if matches else None


def _get_valence(annotation: Annotation) -> float:
    """Return a number whose sign is the polarity of an emotion or a level; 0 if it is neutral.

    Raises:
        UserError: If the label is neither a known emotion nor a level such as "very negative".
    """
    label = to_canonical_label(annotation.text)
    valence = EMOTION_POLARITIES.get(label, parse_intensity(label))
    if valence is None:
        raise UserError(
            f"{annotation.location}: data.polarity doesn't know whether '{annotation.text}' is "
            f"positive or negative. It knows {', '.join(EMOTION_POLARITIES)}, and levels such as "
            "'very negative'."
        )
    return valence
