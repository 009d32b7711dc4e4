"""Inferring classes from the spelling of labels and from the header of a binary column."""

import pytest

from cois_lightning.data.labels.annotations import Annotation
from cois_lightning.data.labels.class_mapping import map_labels_to_classes
from cois_lightning.data.labels.label_scale import LabelScale

SENTIMENT_LEVELS = ("very negative", "slightly negative", "neutral", "positive", "very positive")
AGREEMENT_LEVELS = ("strongly disagree", "neither agree nor disagree", "agree", "strongly agree")
NAMING_CONVENTIONS = {
    "pascal": lambda name: name.title().replace(" ", ""),
    "camel": lambda name: name[0] + name.title().replace(" ", "")[1:],
    "snake": lambda name: name.replace(" ", "_"),
    "kebab": lambda name: name.replace(" ", "-"),
    "dotted": lambda name: name.replace(" ", "."),
    "upper_snake": lambda name: name.upper().replace(" ", "_"),
    "upper": lambda name: name.upper().replace(" ", ""),
}


def infer_scale(labels, **options):
    """Return the `LabelScale` of the label strings `labels`."""
    return LabelScale.infer([Annotation(label, "labels.csv") for label in labels], **options)


def infer_class_names(labels, **options):
    """Return the name of the class that `infer_scale` assigns to each of `labels`."""
    scale = infer_scale(labels, **options)
    return [scale.classes[int(scale.values[label])] for label in labels]


@pytest.mark.parametrize("convention", NAMING_CONVENTIONS)
@pytest.mark.parametrize("levels", [SENTIMENT_LEVELS, AGREEMENT_LEVELS])
def test_levels_are_ordered_in_any_naming_convention(levels, convention):
    labels = list(map(NAMING_CONVENTIONS[convention], levels))
    scale = infer_scale(sorted(labels))
    assert scale.ordered
    assert [scale.values[label] for label in labels] == list(range(len(levels)))
    assert map_labels_to_classes(labels, levels) == list(range(len(levels)))


def test_spellings_of_one_level_are_one_class():
    scale = infer_scale(["VeryNegative", "very-negative", "very negative", "very_neg", "Positive"])
    assert list(scale.values.values()).count(0) == 4
    assert len(scale.classes) == 2


def test_stored_class_names_match_those_of_released_models():
    scale = infer_scale(["VeryNegative", "very-positive"])
    assert scale.classes == ("verynegative", "very-positive")
    assert infer_scale(["DogPark", "sci-fi"]).classes == ("dogpark", "sci-fi")


def test_listed_classes_match_labels_in_another_convention():
    scale = infer_scale(["VeryGood", "VeryBad"], classes=["very bad", "very good"])
    assert scale.values == {"VeryBad": 0, "VeryGood": 1}


@pytest.mark.parametrize("labels", [["0", "1"], ["-1", "1"], ["0.0", "1.0"]])
@pytest.mark.parametrize(
    ("column_name", "expected"),
    [
        ("protest", ["not protest", "protest"]),
        ("isProtest", ["not protest", "protest"]),
        ("protest_label", ["not protest", "protest"]),
        ("Hate Speech", ["not hate speech", "hate speech"]),
        ("no_protest", ["protest", "not protest"]),
        ("neutral", ["not neutral", "neutral"]),
        ("negative", ["not negative", "negative"]),
        ("sentiment_neg", ["not negative", "negative"]),
        ("not_positive", ["positive", "negative"]),
    ],
)
def test_binary_classes_are_named_after_header(labels, column_name, expected):
    assert infer_class_names(labels, column_name=column_name) == expected


@pytest.mark.parametrize(
    "column_name",
    [
        *(None, "", "2", "column_2", "Unnamed: 1", "V2", "y", "label", "final_label", "class"),
        *("sentiment", "twitter_sentiment", "positive", "is_pos", "rater_1", "r2", "coder_alice"),
    ],
)
def test_generic_header_gives_negative_and_positive(column_name):
    assert infer_class_names(["0", "1"], column_name=column_name) == ["negative", "positive"]


def test_negative_is_lower_level_of_column_named_negative():
    assert infer_scale(["0", "1"], column_name="negative").classes == ("negative", "not negative")


def test_polarity_overrides_header():
    actual = infer_class_names(["0", "1"], column_name="alice", polarity=True)
    assert actual == ["negative", "positive"]


def test_header_does_not_rename_non_binary_classes():
    assert infer_scale(["0", "1", "2"], column_name="protest").classes == ("0", "1", "2")
