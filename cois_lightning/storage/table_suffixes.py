"""The suffixes of table files. Recognizing a table by its name imports no table library."""

from pathlib import Path

DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
JSON_SUFFIXES = (*JSON_LINES_SUFFIXES, ".json")
PARQUET_SUFFIXES = (".parquet", ".pq")

_ARCHIVES = {
    ".zip": "a ZIP archive",
    ".tar": "a tar archive",
    ".tgz": "a tar archive",
    ".7z": "a 7-Zip archive",
    ".rar": "a RAR archive",
    ".gz": "a gzip archive",
    ".bz2": "a bzip2 archive",
    ".xz": "an xz archive",
    ".zst": "a Zstandard archive",
}
_OTHER_TABLES = {
    ".sav": "an SPSS file",
    ".dta": "a Stata file",
    ".sas7bdat": "a SAS file",
    ".rds": "an R data file",
    ".rdata": "an R data file",
    ".feather": "a Feather file",
    ".arrow": "an Arrow file",
    ".pkl": "a Python pickle",
    ".h5": "an HDF5 file",
    ".db": "a database",
    ".sqlite": "an SQLite database",
    ".sqlite3": "an SQLite database",
    ".numbers": "an Apple Numbers file",
    ".xml": "an XML file",
    ".html": "an HTML page",
    ".docx": "a Word document",
    ".pdf": "a PDF document",
}
UNSUPPORTED_FORMATS = {
    **{suffix: (name, "Extract it first.") for suffix, name in _ARCHIVES.items()},
    **{
        suffix: (name, "Export the table as CSV, JSON Lines or Parquet.")
        for suffix, name in _OTHER_TABLES.items()
    },
}
"""The description of each format that users may pass as a table, and the remedy."""


def has_table_suffix(path: Path) -> bool:
    """Return whether `path` is meant as a table, even in a format that is not supported."""
    supported_suffixes = (
        *DELIMITED_SUFFIXES,
        *WORKBOOK_SUFFIXES,
        *JSON_SUFFIXES,
        *PARQUET_SUFFIXES,
    )
    return path.suffix.lower() in (*supported_suffixes, *UNSUPPORTED_FORMATS)
