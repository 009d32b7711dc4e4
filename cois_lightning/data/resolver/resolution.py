"""Resolve an entire column, so that different references never share a file by coincidence."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

import polars as pl

from cois_lightning.data.resolver.file_index import FileIndex
from cois_lightning.data.resolver.references import split_cell
from cois_lightning.data.resolver.rules import Match, Matcher, Rule
from cois_lightning.errors import UserError
from cois_lightning.storage.cell_text import unescape_formula
from cois_lightning.storage.text import escape_surrogates, restore_surrogates

log = logging.getLogger(__name__)

_NO_REFERENCE_ERROR = "The row names no image."
_MAX_LISTED_COUNT = 3  # of errors or references in one message
_BATCH_SIZE = 20_000
_ROW_BATCH_SIZE = 100_000
_MATCH_SCHEMA: dict[str, pl.DataType | type[pl.DataType]] = {
    "cell": pl.UInt32,
    "reference": pl.String,
    "path": pl.String,
    "rule": pl.Enum(Rule),
    "identity": pl.Int64,  # a hash, which is 0 for a reference that locates its file
    "suffix": pl.Categorical(),
    "error": pl.String,
    "is_ambiguous": pl.Boolean,
    "is_sibling": pl.Boolean,
}


@dataclass(frozen=True)
class Resolution:
    """The files of each row of a table.

    Attributes:
        rows: For each row, `paths` (a list, with surrogates escaped), `rule` (that of its first
            file), `error` (why a reference has no file, or null) and `is_ambiguous`. A row with
            several references may have both paths and an error.
    """

    rows: pl.DataFrame

    @property
    def matched_count(self) -> int:
        """The number of rows that have any file."""
        return self.rows.height - self.rows["rule"].null_count()

    def iter_paths(self) -> Iterator[list[str]]:
        """Iterate over the rows' files.

        Yields:
            The paths of one row, as the file system spells them. The list may be empty.
        """
        for batch in self.rows.select("paths").iter_slices(_BATCH_SIZE):
            for paths in batch["paths"].to_list():
                yield [restore_surrogates(path) for path in paths]

    def find_ambiguity(self) -> tuple[int, str] | None:
        """Find the first row that has an ambiguous reference.

        Returns:
            Its index and its error, or None if there is no such row.
        """
        for row_index in self.rows["is_ambiguous"].arg_true().head(1):
            return row_index, self.rows["error"][row_index]
        return None

    def get_first_error(self) -> str:
        """Select the most informative error, to explain why nothing matched.

        Returns:
            The first ambiguity, else the first other error, else that the row names no image.
        """
        if ambiguity := self.find_ambiguity():
            return ambiguity[1]
        errors = self.rows["error"]
        return next(iter(errors.filter(errors != _NO_REFERENCE_ERROR)), _NO_REFERENCE_ERROR)

    def log_summary(self, source: str, column: str) -> None:
        """Log the image column, and the number of rows that each rule matched.

        Args:
            source: The table's name.
            column: The image column's name.
        """
        counts = self.rows["rule"].drop_nulls().value_counts(sort=True)
        rules = ", ".join(f"{count:,} by {rule}" for rule, count in counts.iter_rows())
        log.info(
            "%s: images from the column %s. Matched %s of %s rows%s.",
            source,
            column,
            f"{self.matched_count:,}",
            f"{self.rows.height:,}",
            f": {rules}" if rules else "",
        )


def resolve_cells(columns: Sequence[pl.Series], matcher: Matcher) -> Resolution:
    """Map each row to its files.

    Args:
        columns: The text of the image column, or of several that each hold some of a row's images.
        matcher: Matches each reference to files.

    Returns:
        The files and the error of each row, in order.
    """
    cells = pl.concat([column.alias("text") for column in columns]).unique(maintain_order=True)
    matches = _match_cells(cells, matcher, may_be_lists=True)
    matches = _reject_collisions(_reject_other_directories(matches))
    cell_indices = cells.to_frame().with_row_index("cell")
    batches = []
    for start in range(0, max(1, len(columns[0])), _ROW_BATCH_SIZE):
        slices = [column.slice(start, _ROW_BATCH_SIZE) for column in columns]
        rows = pl.concat(cell_slice.to_frame("text").with_row_index("row") for cell_slice in slices)
        rows = rows.join(cell_indices, on="text", maintain_order="left").select("row", "cell")
        row_matches = rows.join(matches, on="cell", maintain_order="left_right")
        batches.append(_aggregate_rows(row_matches, len(slices[0])).rows)
    return Resolution(pl.concat(batches))


def match_names(
    names: Sequence[str], paths: Sequence[str], any_directory: bool = False
) -> list[int | None]:
    """Find each of `names` among `paths`, however the two lists spell their files.

    Args:
        names: References to one file each.
        paths: The files, which need not exist.
        any_directory: Let a name match a file in a directory that it doesn't mention.

    Returns:
        For each name, the index of its path, or None if it has none.

    Raises:
        UserError: If a name matches several paths, or two different names match one.
    """
    matcher = Matcher(FileIndex(None, paths), any_directory=any_directory, single_files=True)
    cells = pl.Series([escape_surrogates(name) for name in names], dtype=pl.String)
    matches = _reject_collisions(_match_cells(cells, matcher, may_be_lists=False))
    resolution = _aggregate_rows(matches.rename({"cell": "row"}), len(names))
    if ambiguity := resolution.find_ambiguity():
        raise UserError(ambiguity[1])
    index_by_path = {path: index for index, path in enumerate(paths)}
    return [index_by_path[matched[0]] if matched else None for matched in resolution.iter_paths()]


def _match_cells(cells: pl.Series, matcher: Matcher, may_be_lists: bool) -> pl.DataFrame:
    """Match the references (paths, URLs or ids) in `cells` to files.

    With `may_be_lists`, a cell may hold several references.

    Returns:
        A frame of `_MATCH_SCHEMA`, whose `cell` is an index into `cells`. It has a row for each
        file of each reference, and one with a null `path` for each reference without a file.
    """
    frames = [pl.DataFrame(schema=_MATCH_SCHEMA)]
    for batch in batched(enumerate(cells), _BATCH_SIZE, strict=False):
        rows: list[tuple[object, ...]] = []
        for cell_index, cell in batch:
            for reference, match in _match_cell(restore_surrogates(cell), matcher, may_be_lists):
                details = (
                    match.rule and match.rule.value,
                    hash(match.identity),
                    match.suffix,
                    match.error and escape_surrogates(match.error),
                    match.is_ambiguous,
                )
                text = None if reference == cell else escape_surrogates(reference)
                if not match.paths:
                    rows.append((cell_index, text, None, *details, False))
                for path in match.paths:
                    is_sibling = path in match.siblings
                    rows.append((cell_index, text, escape_surrogates(path), *details, is_sibling))
        frames.append(pl.DataFrame(rows, schema=_MATCH_SCHEMA, orient="row"))
    matches = pl.concat(frames)
    # Most references are their entire cell, whose text can be shared.
    return matches.with_columns(pl.col("reference").fill_null(cells[matches["cell"]]))


def _match_cell(cell: str, matcher: Matcher, may_be_lists: bool) -> list[tuple[str, Match]]:
    """Return each reference in `cell` with its match, trying the entire cell as a path first.

    A reference is a path, a URL or an id. The cell is split into several only if `may_be_lists`. A
    blank cell gives an empty list.
    """
    text = unescape_formula(cell.strip())
    if not text:
        return []
    for spelling in dict.fromkeys([cell, text]):
        if (path := matcher.index.find_exact(spelling)) is not None:
            return [(text, Match([path], Rule.PATH))]
    references = split_cell(text) if may_be_lists else [text]
    if references != [text] and "/" not in text and "\\" not in text:
        cell_match = matcher.match(text)  # a file's own name may contain a delimiter or brackets
        if cell_match.paths or cell_match.is_ambiguous:
            return [(text, cell_match)]
    return [(reference, matcher.match(reference)) for reference in references]


def _reject_other_directories(matches: pl.DataFrame) -> pl.DataFrame:
    """Turn the matches by file name alone into errors, for hosts whose directories were retained.

    This applies to a host if at least as many of its URLs match a file together with its directory.
    `matches` and the result are frames of `_MATCH_SCHEMA`.
    """
    is_nested = pl.col("path").str.contains("/", literal=True)
    by_directory = ((pl.col("rule") == Rule.ENDING) & is_nested).fill_null(False)
    if not matches.select(by_directory.any()).item():
        return matches
    host = pl.col("reference").str.extract(r"^\w+://([^/]*)")
    by_name = ((pl.col("rule") == Rule.NAME) & host.is_not_null()).fill_null(False)
    is_rejected = by_name & (by_directory.sum().over(host) >= by_name.sum().over(host))
    message = pl.format("{} is missing: {} is in another directory.", "reference", "path")
    return _reject_matches(matches, is_rejected, message, is_ambiguous=False)


def _reject_matches(
    matches: pl.DataFrame, is_rejected: pl.Expr, message: pl.Expr, is_ambiguous: bool
) -> pl.DataFrame:
    """Replace the path and the rule with the error `message` wherever `is_rejected` holds."""
    return matches.with_columns(
        path=pl.when(~is_rejected).then("path"),
        rule=pl.when(~is_rejected).then("rule"),
        error=pl.when(is_rejected).then(message).otherwise("error"),
        is_ambiguous=pl.col("is_ambiguous") | (is_rejected & is_ambiguous),
    )


def _reject_collisions(matches: pl.DataFrame) -> pl.DataFrame:
    """Mark as ambiguous each inexact match whose file a different reference also matches.

    A match is exact if its reference states the file's location. A file that was added to a post
    only for its similar name is dropped instead. `matches` and the result are frames of
    `_MATCH_SCHEMA`.
    """
    is_located = (pl.col("identity") == 0) & (pl.col("suffix") == "")
    shared = matches.filter(pl.col("path").is_not_null() & pl.col("path").is_duplicated())
    if shared.is_empty():
        return matches
    # The file ID_2.jpg is not another image of the post ID if it has a row of its own.
    directly_matched_paths = shared.filter(~pl.col("is_sibling"))["path"].implode()
    is_redundant = pl.col("is_sibling") & pl.col("path").is_in(directly_matched_paths)
    matches = matches.filter(~is_redundant)
    shared = shared.filter(~is_redundant)

    stated_suffixes = pl.col("suffix").filter(pl.col("suffix") != "")
    has_other_suffix = (stated_suffixes.len() > 0) & is_located.any()
    collisions = (
        shared.group_by("path", maintain_order=True)
        .agg(
            is_collision=(pl.col("identity").n_unique() > 1)
            | (stated_suffixes.n_unique() > 1)
            | has_other_suffix,
            colliding_references=pl.col("reference")
            .unique(maintain_order=True)
            .head(_MAX_LISTED_COUNT)
            .str.join(" and "),
        )
        .filter("is_collision")
        .select("path", "colliding_references")
    )
    matches = matches.join(collisions, on="path", how="left", maintain_order="left")
    is_rejected = pl.col("colliding_references").is_not_null() & ~is_located
    message = pl.format(
        "{} are different references that all fit the file {}, so {} can't be matched. Check the "
        "root, or give each file's own path.",
        "colliding_references",
        "path",
        "reference",
    )
    return _reject_matches(matches, is_rejected, message, is_ambiguous=True).drop(
        "colliding_references"
    )


def _aggregate_rows(matches: pl.DataFrame, row_count: int) -> Resolution:
    """Combine the matches of each table row. A row without any gets an error."""
    errors = pl.col("error").drop_nulls().unique(maintain_order=True).head(_MAX_LISTED_COUNT)
    by_row = matches.group_by("row").agg(
        paths=pl.col("path").drop_nulls().unique(maintain_order=True),
        rule=pl.col("rule").drop_nulls().first(),
        error=errors,
        is_ambiguous=pl.col("is_ambiguous").any(),
    )
    rows = pl.select(row=pl.int_range(row_count, dtype=pl.UInt32))
    rows = rows.join(by_row, on="row", how="left", maintain_order="left")
    return Resolution(
        rows.select(
            pl.col("paths").fill_null([]),
            "rule",
            pl.col("error").list.join(" ").fill_null(_NO_REFERENCE_ERROR).replace("", None),
            pl.col("is_ambiguous").fill_null(False),
        )
    )
