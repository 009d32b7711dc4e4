"""Map the names of a user's labels to the classes of a model, by name or by sentiment."""

from collections.abc import Sequence

import numpy as np

from cois_lightning.data.labels.text_labels import SCALE_POLES, parse_intensity, to_canonical_label
from cois_lightning.storage.cell_text import parse_number

_NEUTRAL_SYNONYMS = frozenset({"meh", "ok", "okay", "so-so", "so so", "indifferent"})
_EPSILON = 1e-9


def map_labels_to_classes(labels: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """Find the class of a model that each label stands for.

    Args:
        labels: The distinct labels of a dataset, such as `bad` and `good`.
        classes: The model's class names.

    Returns:
        For each label, the index of the class with the same name, or else of the only class with
        the same polarity, or else None.
    """
    class_names = [to_canonical_label(name) for name in classes]
    class_polarities = _infer_polarities(class_names)
    class_indices: list[int | None] = []
    for label, polarity in zip(labels, _infer_polarities(labels), strict=True):
        label_name = to_canonical_label(label)
        if label_name in class_names:
            class_indices.append(class_names.index(label_name))
        elif polarity is not None and class_polarities.count(polarity) == 1:
            class_indices.append(class_polarities.index(polarity))
        else:
            class_indices.append(None)
    return class_indices


def get_one_to_one_mapping(class_indices: Sequence[int | None]) -> list[int]:
    """Accept a mapping of labels to classes only if it is complete and one-to-one.

    Args:
        class_indices: The result of `map_labels_to_classes`.

    Returns:
        The indices, or an empty list if a label has no class or two labels have the same.
    """
    mapped_indices = [index for index in class_indices if index is not None]
    return mapped_indices if len(set(mapped_indices)) == len(class_indices) else []


def renormalize_probabilities(
    probabilities: np.ndarray, class_indices: Sequence[int]
) -> np.ndarray:
    """Condition a model's probabilities on a subset of its classes.

    Args:
        probabilities: An array of shape `(images, classes)`.
        class_indices: The classes to keep, in the order of the result's columns.

    Returns:
        An array of shape `(images, len(class_indices))` whose rows sum to 1.
    """
    selected = probabilities[:, class_indices] + _EPSILON  # all may have been rounded to 0
    return selected / selected.sum(axis=1, keepdims=True)


def infer_valences(labels: Sequence[str]) -> list[float | None]:
    """Infer from their names how positive the labels are.

    Args:
        labels: The distinct labels of a dataset.

    Returns:
        For each label its valence, such as 1 for `good` and -2 for `very negative`, or None if its
        name does not tell. Numeric labels are their own valences only if one of them is negative,
        since otherwise the neutral point is unknown.
    """
    names = [to_canonical_label(label) for label in labels]
    parsed_names = [parse_number(name) for name in names]
    numbers = [number for number in parsed_names if number is not None]
    if len(numbers) < len(names):
        return [_infer_valence(name) for name in names]
    is_signed_scale = any(number < 0 for number in numbers)
    return [number if is_signed_scale else None for number in numbers]


def _infer_valence(name: str) -> float | None:
    """Return how positive a normalized label is, from -2 to 2, or None if it is unknown."""
    if name in _NEUTRAL_SYNONYMS:
        return 0
    for poles in SCALE_POLES:
        valence = parse_intensity(name, poles)
        if valence is not None:
            return round(valence)
    return None


def _infer_polarities(labels: Sequence[str]) -> list[float | None]:
    """Return the sign of each label's valence, or None where that is unknown."""
    return [None if valence is None else np.sign(valence) for valence in infer_valences(labels)]
