"""Find the posts whose tags are strongly polar (Xu et al., section 4.2)."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from cois_lightning.errors import UserError
from cois_lightning.evaluation.predictions import POLARITIES
from cois_lightning.storage.cell_text import is_column_named, normalize_column_name, parse_number
from cois_lightning.storage.records import Records, read_records
from cois_lightning.storage.table_suffixes import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES
from cois_lightning.storage.text import read_text

Lexicon = dict[str, set[str]]
"""The polarities of each strong word. A word may have both, as different parts of speech."""

_WORD_COLUMN_NAMES = ("word", "words", "term", "token", "tag")
_SCORE_COLUMN_NAMES = ("score", "sentiment", "polarity", "valence", "value")
_TAGS_COLUMN_NAMES = ("tags", "tag", "hashtags", "hashtag", "keywords")
_WORD_PATTERN = re.compile(r"[^\W_]+(?:['-][^\W_]+)*")
_SCORE_DECIMALS = 9  # Rounding keeps floating-point error out of comparisons with the threshold.


def read_lexicon(
    path: Path, strong_threshold: float | None = None, neutral_score: float | None = None
) -> Lexicon:
    """Read the strongly positive and strongly negative words of a sentiment lexicon.

    Args:
        path: MPQA's subjectivity clues, or a table of words and scores.
        strong_threshold: The minimum distance from `neutral_score` of a strong word. By default, a
            word is strong beyond half the largest distance.
        neutral_score: The middle of the scale. The default, 0, requires some negative scores.

    Returns:
        The polarities of each strong word or phrase, in normalized spelling.

    Raises:
        UserError: If the file is invalid or has no strong word, or if a threshold or a neutral
            score is given for MPQA's clues.
    """
    is_binary_format = path.suffix.lower() in (*WORKBOOK_SUFFIXES, *PARQUET_SUFFIXES)
    text = "" if is_binary_format else read_text(path)
    if "priorpolarity=" in text.casefold():
        if strong_threshold is not None or neutral_score is not None:
            raise UserError(f"{path} marks its strong words itself. Omit --strong and --neutral.")
        entries = _parse_mpqa_clues(path, text)
    else:
        scores = list(_parse_word_scores(path, text))
        entries = _select_strong_words(path, scores, strong_threshold, neutral_score)
    lexicon = defaultdict(set)
    for word, polarity in entries:
        lexicon[_normalize_phrase(word)].add(polarity)
    lexicon.pop("", None)
    if not lexicon:
        raise UserError(f"{path} has no strongly positive or negative word.")
    return dict(lexicon)


def read_posts(
    path: Path, tags_column: str | None = None, encoding: str | None = None
) -> tuple[Records, str]:
    """Read a table of posts that has a column of tags.

    Args:
        path: The table's file.
        tags_column: The column of tags, by default one with a conventional name.
        encoding: The encoding of a text file that is not Unicode.

    Returns:
        The table, and the normalized name of its column of tags.

    Raises:
        UserError: If the table cannot be read, or has no single column of tags.
    """

    def is_header(columns: list[str]) -> bool:
        """Return whether `columns` has a column of tags and at least one other."""
        if len(list(filter(None, columns))) < 2:
            return False
        if tags_column:
            return normalize_column_name(tags_column) in columns
        return _has_column(columns, _TAGS_COLUMN_NAMES)

    expected = f"the columns image and {tags_column or 'tags, or else --tags-column'}"
    posts = read_records(path, expected, is_header, encoding, "--encoding ")
    selected_column = tags_column or posts.find_column(_TAGS_COLUMN_NAMES, "--tags-column")
    return posts, posts.get_column(selected_column or "")


def find_polar_words(tags: str, lexicon: Lexicon) -> list[str]:
    """Look up a post's tags, and the words within them, in a lexicon.

    Args:
        tags: The tags, separated by commas, semicolons, pipes, hash signs or line breaks.
        lexicon: The result of `read_lexicon`.

    Returns:
        The matching keys of `lexicon`, in order of appearance and without duplicates.
    """
    candidates = []
    for tag in re.split(r"[,;|#\n]", tags):
        phrase = _normalize_phrase(tag)
        candidates += [phrase, *phrase.split()]
    return [candidate for candidate in dict.fromkeys(candidates) if candidate in lexicon]


def _normalize_phrase(text: str) -> str:
    """Return the case-folded words of `text`, joined by single spaces."""
    normalized = normalize_column_name(text).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return " ".join(_WORD_PATTERN.findall(normalized))


def _parse_mpqa_clues(path: Path, text: str) -> Iterator[tuple[str, str]]:
    """Yield each strong word of an MPQA lexicon's `text`, with "negative" or "positive".

    Raises:
        UserError: If a line lacks a required field. The message names `path`.
    """
    for line_number, line in enumerate(text.casefold().splitlines(), start=1):
        clue = dict(re.findall(r"(\w+)=(\S+)", line))
        if not clue:
            continue
        if not clue.keys() >= {"type", "word1", "priorpolarity"}:
            raise UserError(
                f"{path}, line {line_number}: expected type=, word1= and priorpolarity=."
            )
        if clue["type"] == "strongsubj" and clue["priorpolarity"] in POLARITIES:
            yield clue["word1"], clue["priorpolarity"]


def _parse_word_scores(path: Path, text: str) -> Iterator[tuple[str, float]]:
    """Yield each word and its score. `text` is the content of `path`, or "" if that is binary."""
    entries = _split_headerless_lexicon(text) or _read_lexicon_table(path)
    for line_number, (word, score_text) in entries.items():
        score = parse_number(score_text.strip())
        if score is None:
            raise UserError(
                f"{path}, line {line_number}: the score of '{word}' is '{score_text}', "
                "not a number."
            )
        yield word, score


def _split_headerless_lexicon(text: str) -> dict[int, tuple[str, str]]:
    """Return each line's word and score if `text` is tab-separated and has no header, else {}.

    AFINN and VADER are distributed in this format.
    """
    entries: dict[int, tuple[str, str]] = {}
    for line_number, line in enumerate(text.splitlines(), start=1):
        if not line.strip():
            continue
        word, _, remainder = line.partition("\t")
        score_text = remainder.partition("\t")[0]
        if not entries and parse_number(score_text.strip()) is None:
            return {}
        entries[line_number] = (word, score_text)
    return entries


def _read_lexicon_table(path: Path) -> dict[int, tuple[str, str]]:
    """Return the word and the score's text by line number, for a table that has a header."""
    records = read_records(path, "the columns word and score", _is_lexicon_header)
    word_column = _get_preferred_column(records.columns, _WORD_COLUMN_NAMES)
    score_column = _get_preferred_column(records.columns, _SCORE_COLUMN_NAMES)
    return {
        line_number: (row[word_column], row[score_column])
        for line_number, row in records.rows.items()
    }


def _get_preferred_column(columns: Sequence[str], names: Sequence[str]) -> str:
    """Return the column that has the earliest of `names`. One of them must be present."""
    return next(column for name in names for column in columns if is_column_named(column, [name]))


def _has_column(columns: Sequence[str], names: Sequence[str]) -> bool:
    """Return whether any of `columns` has one of `names`."""
    return any(is_column_named(column, names) for column in columns)


def _is_lexicon_header(columns: list[str]) -> bool:
    """Return whether `columns` has a column of words and a column of scores."""
    return _has_column(columns, _WORD_COLUMN_NAMES) and _has_column(columns, _SCORE_COLUMN_NAMES)


def _select_strong_words(
    path: Path,
    scores: list[tuple[str, float]],
    strong_threshold: float | None,
    neutral_score: float | None,
) -> Iterator[tuple[str, str]]:
    """Yield each word of `scores` that is strongly polar, with "negative" or "positive".

    A strong score is at least `strong_threshold` from `neutral_score` (0 for None). Without a
    threshold, it is further away than half the largest distance.

    Raises:
        UserError: If `neutral_score` is None and no score is negative.
    """
    if neutral_score is None and scores and min(score for _, score in scores) >= 0:
        raise UserError(f"{path} has no negative score. Give the middle of its scale in --neutral.")
    center = neutral_score or 0
    offsets = [(word, round(score - center, _SCORE_DECIMALS)) for word, score in scores]
    half_range = max((abs(offset) for _, offset in offsets), default=0) / 2
    negative, positive = POLARITIES
    for word, offset in offsets:
        if strong_threshold is None:
            is_strong = abs(offset) > half_range
        else:
            is_strong = abs(offset) >= strong_threshold
        if is_strong and offset != 0:
            yield word, positive if offset > 0 else negative
