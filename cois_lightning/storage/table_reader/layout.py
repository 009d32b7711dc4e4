"""Infer a table's delimiter and header row from its first rows."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from cois_lightning.errors import UserError
from cois_lightning.storage.cell_text import normalize_column_name, unescape_formula

SAMPLE_ROW_COUNT = 250
WHITESPACE = " "
DELIMITER_NAMES = {",": "comma", ";": "semicolon", "\t": "tab", "|": "pipe", WHITESPACE: "space"}

_MAX_TITLE_ROWS = 50
_MAX_SCORED_NAME_LENGTH = 200
_MAX_PATTERN_LINE_LENGTH = 1000
# In a list such as `my cat.jpg 1`, the spaces before the suffix belong to the file name.
_FILE_NAME_THEN_FIELDS = re.compile(r"(.+?\.[A-Za-z]{3,4})\s+([^.]*|[\d\s.+-]*)")

Row = list[str]


@dataclass(frozen=True)
class HeaderHints:
    """What a caller knows about the table that it expects.

    Attributes:
        expected: The required columns in words, for the error message.
        score_header: Given a row's normalized names, return how strongly they
            suggest the header, or 0 if they don't. Only multiples of `DECISIVE_SCORE` count in
            choosing among a workbook's sheets.
        is_file_name: Whether a cell is spelled like a file name, which marks a data row. With it,
            the header may have unknown names or be absent. Without it, it needs a score above 0.
        is_file_id: Whether a cell identifies an existing file, which also marks a data row. It
            may list a directory, so it is called only for rows that have no file name.
        min_column_count: With 2, a file without delimiters is split at whitespace.
    """

    DECISIVE_SCORE: ClassVar[int] = 100

    expected: str
    score_header: Callable[[list[str]], int]
    is_file_name: Callable[[str], bool] | None = None
    is_file_id: Callable[[str], bool] | None = None
    min_column_count: int = 2

    def score_row(self, row: Row) -> int:
        """Return the header score of a row of raw cells."""
        return self.score_header(
            [
                normalize_column_name(unescape_formula(cell[:_MAX_SCORED_NAME_LENGTH]))
                for cell in row
            ]
        )

    def has_file_name(self, row: Row) -> bool:
        """Return whether any cell of `row` is spelled like a file name."""
        return self.is_file_name is not None and any(map(self.is_file_name, row))

    def has_file_id(self, row: Row) -> bool:
        """Return whether any cell of `row` identifies an existing file."""
        return self.is_file_id is not None and any(map(self.is_file_id, row))

    def make_error(self, path: Path) -> UserError:
        """Return the error for a file in which no header was found."""
        return UserError(f"{path} needs a header with {self.expected}.")


@dataclass(frozen=True)
class Dialect:
    """How a delimited text file is written.

    Attributes:
        encoding: The name of its codec.
        delimiter: One of `DELIMITER_NAMES`.
        is_quoted: Whether quotation marks enclose fields, or else are ordinary text.
        is_padded: Whether a space follows each delimiter.
        header_lines: The range of line numbers of the header. It is empty if there is none.
            The rows start at `header_lines.stop` either way.
    """

    encoding: str
    delimiter: str
    is_quoted: bool = True
    is_padded: bool = False
    header_lines: range = range(1, 1)

    def split_lines(self, lines: Iterable[str], strict: bool) -> Iterator[tuple[int, Row]]:
        """Split lines into records. A quoted cell may span several lines.

        Args:
            lines: The lines, with their line endings.
            strict: Whether a misplaced quotation mark raises `csv.Error`.

        Yields:
            For each record, the number of lines consumed so far and the record's cells.
        """
        if self.delimiter == WHITESPACE:
            yield from enumerate(map(_split_at_whitespace, lines), start=1)
            return
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            skipinitialspace=self.is_padded,
            strict=strict,
        )
        for row in reader:
            yield reader.line_num, row


class Header(NamedTuple):
    """The position and the column names of a table's header.

    Attributes:
        row_index: The index of the header or, without one, of the first data row.
        names: The column names. Without a header, they are numbers from 1.
        is_present: Whether the table has a header.
        score: The header's score by `HeaderHints.score_row`, or 0.
    """

    row_index: int
    names: Row
    is_present: bool
    score: int

    @property
    def first_data_index(self) -> int:
        """The index of the first row below the header."""
        return self.row_index + 1 if self.is_present else self.row_index


class _HeaderCandidate(NamedTuple):
    """A row that may be the header."""

    row_index: int
    is_wide: bool
    score: int


def find_header(rows: Sequence[Row], hints: HeaderHints) -> Header | None:
    """Find the header among the rows above the first data row.

    A row that fills most of the table's width outranks a title. Among those, the highest score
    wins, and then the first row.

    Args:
        rows: The first rows of a file or sheet.
        hints: How to recognize the header and the data rows.

    Returns:
        The header, or None if `rows` contain no table.
    """
    width = _find_most_common([_count_used_cells(row) for row in rows if _has_text(row)])
    candidates: list[_HeaderCandidate] = []
    data_index = None
    for index, row in enumerate(rows[: _MAX_TITLE_ROWS + 1]):
        if not _has_text(row):
            continue
        filled_count = sum(bool(cell.strip()) for cell in row)
        is_wide = 2 * filled_count > width and not row[0].rstrip().endswith(":")
        score = hints.score_row(row) if filled_count >= min(2, width) else 0
        # A header such as `image,1,2` may happen to name files, so only later rows go by ids.
        is_first_header = score > 0 and not any(candidate.is_wide for candidate in candidates)
        if hints.has_file_name(row) or (not is_first_header and hints.has_file_id(row)):
            data_index = index
            break
        is_index_header = filled_count == width - 1 == len(row) - 1 and not row[0].strip()
        if score or (hints.is_file_name and (is_wide or is_index_header)):
            candidates.append(_HeaderCandidate(index, is_wide, score))
    if candidates:
        best = max(candidates, key=lambda candidate: (candidate.is_wide, candidate.score))
        score = best.score
        has_evidence = score or data_index is not None
        header_index = best.row_index if has_evidence else candidates[0].row_index
        names = rows[header_index]
        if (
            score
            or data_index is None
            or not _is_blank_above_file_name(names, rows[data_index], hints)
        ):
            return Header(header_index, names, True, score)
        data_index = header_index
    if data_index is None:
        return None
    column_count = max(width, len(rows[data_index]))
    return Header(data_index, [str(number + 1) for number in range(column_count)], False, 0)


def _is_blank_above_file_name(row: Row, data_row: Row, hints: HeaderHints) -> bool:
    """Return whether `row` has a blank cell where `data_row` has a file name.

    `row` is then a post without an image, and not a header. The first column is ignored.
    """
    pairs = zip(row[1:], data_row[1:], strict=False)  # pandas leaves the first name blank
    return any(not name.strip() and hints.has_file_name([cell]) for name, cell in pairs)


def infer_delimiter(lines: Sequence[str], hints: HeaderHints) -> str:
    """Infer the delimiter that splits a file into the most regular table.

    Args:
        lines: The first lines of the file.
        hints: How to recognize the header.

    Returns:
        A key of `DELIMITER_NAMES`.
    """
    rankings = {}
    for delimiter in ",;\t|":
        records = Dialect("", delimiter).split_lines(lines, strict=False)
        rankings[delimiter] = _rank_delimiter([row for _, row in records if _has_text(row)], hints)
    best = max(rankings, key=rankings.__getitem__)
    ranking = rankings[best]
    if hints.min_column_count > 1:
        return best if ranking.has_columns or ranking.has_known_header else WHITESPACE
    # The delimiters of a single column under a header separate the items of its cells.
    first_line = next((line for line in lines if line.strip()), "")
    has_known_name = hints.score_row([first_line.strip().strip('"')]) > 0
    is_single_column = has_known_name or (best == "|" and "|" not in first_line)
    if is_single_column and not ranking.has_header:
        return ","
    return best if ranking.has_columns or ranking.has_known_header else ","


class _DelimiterRanking(NamedTuple):
    """The evidence for a delimiter, in order of importance."""

    has_columns: bool
    has_known_header: bool
    has_header: bool
    regular_fraction: float
    column_count: int


def _rank_delimiter(rows: Sequence[Row], hints: HeaderHints) -> _DelimiterRanking:
    """Return the evidence for the delimiter that produced `rows`."""
    lengths = [len(row) for row in rows]
    column_count = _find_most_common(lengths)
    used_count = _find_most_common([_count_used_cells(row) for row in rows])
    header_candidates = []
    for row in rows[:_MAX_TITLE_ROWS]:
        if hints.has_file_name(row):
            break
        if len(row) >= max(2, used_count):
            header_candidates.append(row)
    return _DelimiterRanking(
        has_columns=column_count > 1,
        has_known_header=any(map(hints.score_row, header_candidates)),
        has_header=bool(header_candidates),
        regular_fraction=lengths.count(column_count) / max(1, len(rows)),
        column_count=column_count,
    )


def _split_at_whitespace(line: str) -> Row:
    """Split `line` at whitespace, except within a leading file name."""
    match = (
        _FILE_NAME_THEN_FIELDS.fullmatch(line.strip())
        if len(line) < _MAX_PATTERN_LINE_LENGTH
        else None
    )
    return [match[1], *match[2].split()] if match else line.split()


def _has_text(row: Row) -> bool:
    """Return whether any cell of `row` is not blank."""
    return any(cell.strip() for cell in row)


def _count_used_cells(row: Row) -> int:
    """Return the length of `row` without its trailing blank cells."""
    return next((index + 1 for index in reversed(range(len(row))) if row[index].strip()), 0)


def _find_most_common(counts: Sequence[int]) -> int:
    """Return the most frequent of `counts`, the largest if several tie, or 0 if it is empty."""
    frequencies = Counter(counts)
    return max(frequencies, key=lambda count: (frequencies[count], count), default=0)
