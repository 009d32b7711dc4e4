"""Normalize the spelling of text labels, and order those that form a scale."""

import re
from collections.abc import Collection, Iterable
from itertools import permutations

from cois_lightning.evaluation.predictions import POLARITIES
from cois_lightning.storage.cell_text import normalize_column_name, parse_number

LEVELS_BY_SIGN = {
    **{"--": "very negative", "-": "negative", "+": "positive", "++": "very positive"},
    **dict.fromkeys(("o", "0", "=", "±", "+/-", "+-", "~"), "neutral"),
}
"""The level that each label such as "++" denotes."""

POLARITY_ABBREVIATIONS = {"neg": "negative", "neu": "neutral", "pos": "positive"}
"""The full name of each abbreviated polarity."""

# The intensity of each degree modifier. The values round to the levels of Xu et al.
_INTENSITIES = {
    **dict.fromkeys(("weakly", "weak", "slightly", "mildly", "a little", "a bit"), 1.0),
    **dict.fromkeys(("somewhat", "rather", "fairly", "moderately", "quite", "mostly"), 1.2),
    "": 1.4,
    **dict.fromkeys(("very", "strongly", "strong", "highly"), 2.0),
    **dict.fromkeys(("extremely", "completely", "totally"), 2.4),
}
SCALE_POLES = (
    POLARITIES,
    ("unpleasant", "pleasant"),
    ("bad", "good"),
    ("sad", "happy"),
    ("unhappy", "happy"),
    ("disagree", "agree"),
    ("dissatisfied", "satisfied"),
)
"""The low and the high end of each recognized bipolar scale."""

EMOTION_POLARITIES = {
    **dict.fromkeys(("amusement", "awe", "contentment", "excitement"), 1),
    **dict.fromkeys(("joy", "happiness", "happy", "love"), 1),
    **dict.fromkeys(("anger", "angry", "disgust", "fear", "sadness", "sad"), -1),
    "surprise": 0,
}
"""The sign of Mikels's eight and Ekman's six emotions, and of their common synonyms."""

_POLE_NAMES = (*(pole for poles in SCALE_POLES for pole in poles), "neg", "pos")
_LEVEL_NAMES = (
    *(f"{degree} {pole}" for degree in _INTENSITIES if degree for pole in _POLE_NAMES),
    *(
        f"neither {first} {conjunction} {second}"
        for poles in SCALE_POLES
        for first, second in permutations(poles)
        for conjunction in ("nor", "or")
    ),
)
# "verynegative" and "veryneg" both map to "very negative".
_LEVELS_BY_COMPACT_NAME = {
    name.replace(" ", ""): " ".join(POLARITY_ABBREVIATIONS.get(word, word) for word in name.split())
    for name in _LEVEL_NAMES
}
_UNLABELED_NAME = re.compile(
    r"""(?x) \d* (
        (un | non | not(yet)? | tobe)
            (labell?ed | sorted | classified | categori[sz]ed | annotated | rated | coded | tagged
             | assigned)
        | (no | without | missing | needs?) (label(s | l?ing)? | annotations?)
        | to (label | sort | classify | categori[sz]e | annotate | rate | code | tag | do)
    ) (yet | images? | imgs? | photos? | pictures? | files? | data(set)? | set)? \d*"""
)


def normalize_label(label: object) -> str:
    """Return the spelling under which a label is stored as a class.

    Saved models are matched to datasets by this spelling, so it must not change.

    Args:
        label: A label as the user wrote it.

    Returns:
        A number in its shortest form, or case-folded words with abbreviations expanded.
    """
    number = parse_number(str(label))
    if number is not None:
        return f"{number + 0:.12g}"  # the sum turns -0 into 0
    name = normalize_column_name(str(label)).replace("_", " ").removesuffix(".")
    return POLARITY_ABBREVIATIONS.get(name, name)


def to_canonical_label(label: object) -> str:
    """Return the form in which labels are compared.

    Args:
        label: A label as the user wrote it.

    Returns:
        The result of `normalize_label`, with the spellings of a known level unified: "very good"
        for VeryGood or very-good.
    """
    name = normalize_label(label)
    compact_name = re.sub(r"(?<=\w)[ .-]+(?=\w)", "", name)
    return _LEVELS_BY_COMPACT_NAME.get(compact_name, name)


def is_unlabeled_name(name: str, classes: Iterable[object] | None = None) -> bool:
    """Return whether a directory's name, such as no_label or unsorted, says it has no labels.

    Args:
        name: The directory's name.
        classes: The classes that the user listed. A name among them is a class.
    """
    if not _UNLABELED_NAME.fullmatch(re.sub(r"[\W_]", "", name.casefold())):
        return False
    return to_canonical_label(name) not in map(to_canonical_label, classes or ())


def parse_intensity(name: str, poles: tuple[str, str] = POLARITIES) -> float | None:
    """Locate a label such as "very negative" on a bipolar scale.

    Args:
        name: A label from `to_canonical_label`.
        poles: The words for the low and the high end of the scale.

    Returns:
        The signed intensity, from -2.4 to 2.4, or None if `name` is not on the scale.
    """
    if re.fullmatch(r"neutral|neither( \w+ n?or \w+)?", name):
        return 0
    degree, _, word = name.rpartition(" ")
    if word not in poles or degree not in _INTENSITIES:
        return None
    return -_INTENSITIES[degree] if word == poles[0] else _INTENSITIES[degree]


def sort_levels(names: Collection[str]) -> list[str] | None:
    """Order labels that are the levels of one bipolar scale.

    Args:
        names: Distinct labels from `to_canonical_label`.

    Returns:
        The labels in ascending order, or None if no scale of `SCALE_POLES` has them all.
    """
    # Without a modifier such as "very", labels such as "sad" and "happy" are nominal classes.
    has_modifiers = any(" " in name for name in names)
    candidate_poles = SCALE_POLES if has_modifiers else (POLARITIES,)
    for poles in candidate_poles:
        intensities = {name: parse_intensity(name, poles) for name in names}
        if None not in intensities.values():
            return sorted(names, key=lambda name: (intensities[name], name))
    return None
