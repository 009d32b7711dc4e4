"""Name the two classes of a 0/1 label column after its header."""

import re
from unicodedata import normalize

from cois_lightning.data.labels.column_detection import RATER_WORDS
from cois_lightning.data.labels.text_labels import POLARITY_ABBREVIATIONS
from cois_lightning.evaluation.predictions import POLARITIES

_SENTIMENT_WORDS = {"sentiment", "sentiments", "polarity", "valence"}
# These say that a column holds labels, or who assigned them, but not what a 1 means.
_GENERIC_WORDS = {
    *RATER_WORDS,
    *("label", "labels", "labeled", "labelled", "class", "classes", "category", "target"),
    *("annotation", "answer", "response", "choice", "vote", "rating", "score", "level", "code"),
    *("tag", "value", "result", "outcome", "decision", "judgment", "judgement", "emotion", "mood"),
    *("gold", "ground", "truth", "groundtruth", "gt", "true", "actual", "final", "majority"),
    *("consensus", "agreed", "mean", "median", "mode", "manual", "human", "expert", "crowd", "my"),
    *("mturk", "amt", "binary", "bin", "flag", "dummy", "id", "index", "idx", "int", "num"),
    *("image", "img", "photo", "picture", "visual", "train", "test", "new", "old", "original"),
    *("column", "col", "field", "var", "unnamed", "is", "has", "contains"),
}
_NEGATIONS = ("not", "no", "non")


def infer_binary_classes(column_name: str | None) -> tuple[tuple[str, str], int]:
    """Derive the class names of a 0/1 column from its header.

    A header that names no concept, such as `label`, gives negative and positive. `protest` gives
    "not protest" and "protest". `negative` gives "negative" and "not negative", so that a higher
    score is still more positive.

    Args:
        column_name: The column's header, or None if it has none.

    Returns:
        The two classes in ascending order, and the index of the class that 1 denotes.
    """
    words = _split_words(column_name or "")
    if words and words[0] in RATER_WORDS:  # the rest identifies the rater
        return POLARITIES, 1
    concept_words = [word for word in words if word not in _GENERIC_WORDS]
    if _SENTIMENT_WORDS.intersection(words):  # only a class can qualify it: sentiment_negative
        qualifiers = (*_NEGATIONS, *POLARITIES, "neutral")
        concept_words = [word for word in concept_words if word in qualifiers]
    is_negated = len(concept_words) > 1 and concept_words[0] in _NEGATIONS
    if is_negated:
        concept_words = concept_words[1:]
    concept = " ".join(concept_words)
    if not concept or "positive" in concept_words:
        classes = POLARITIES
        true_index = 1
    elif "negative" in concept_words:
        classes = (concept, f"not {concept}")
        true_index = 0
    else:
        classes = (f"not {concept}", concept)
        true_index = 1
    if is_negated:
        true_index = 1 - true_index
    return classes, true_index


def _split_words(header: str) -> list[str]:
    """Split a header in any naming convention into case-folded words.

    Numbers and single ASCII letters are dropped, and neg, neu and pos are expanded.
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", normalize("NFKC", header)).casefold()
    words = re.findall(r"[^\W\d_]+", spaced)
    words = [word for word in words if len(word) > 1 or not word.isascii()]
    return [POLARITY_ABBREVIATIONS.get(word, word) for word in words]
