"""Parse dates in the formats that exports and spreadsheets use, and name their periods."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from unicodedata import normalize

from cois_lightning.errors import UserError

DATE_ORDERS = ("dmy", "mdy", "ymd")
"""The orders of day, month and year that `--dates` accepts."""

PERIOD_FORMATTERS: dict[str, Callable[[date], str]] = {
    "year": lambda day: f"{day:%Y}",
    "quarter": lambda day: f"{day:%Y}-Q{(day.month + 2) // 3}",
    "month": lambda day: f"{day:%Y-%m}",
    "week": lambda day: f"{day:%G-W%V}",
    "day": date.isoformat,
}
"""For each period, the function that names the one that contains a date."""

_ISO_DATE = re.compile(r"[1-9]\d{3}([-:])\d\d\1\d\d(?![^ T_])")
_ZERO_DATE = re.compile(r"0000[-:]00[-:]00([ T]00:00:00.*)?")  # MySQL's and EXIF's missing value
_DIRECTION_MARKS = re.compile("[\u200e\u200f\u202a-\u202e\ufeff]")
_COMPACT_TIMESTAMP = re.compile(
    r"(?P<year>(19|20)\d\d)(?P<month>0[1-9]|1[0-2])(?P<day>0[1-9]|[12]\d|3[01])"
    r"[T_ -]?([01]\d|2[0-3]):?[0-5]\d(:?[0-5]\d(\d{3}|[.,]\d+)?)?"
    r"([ _]?(Z|UTC))?([+-]\d\d(:?\d\d)?)?"
)
_UNIX_TIME = re.compile(r"(?:/Date\()?(\d{9,10})(\d{3}|\d{6}|\d{9})?([.,]\d*|([+-]\d{4})?\)/)?")
_SCIENTIFIC_NUMBER = re.compile(r"(?i)[1-9][.,]\d+e\+?\d\d?")
_LEADING_NUMERIC_DATE = re.compile(
    r"""(?x)
    \[? (?P<date>
        \d{4} [年년] \ ?\d\d? [月월] \ ?\d\d? [日일]
        | \d{1,4} (?P<separator>[./-]) \ ?\d\d? (?P=separator) \ ?\d{1,4} (?!\d)
    ) (?P<suffix>.*)
    """
)
# What can follow a numeric date: a time of day in any language, a weekday, or a time zone.
_DATE_SUFFIX = re.compile(
    r"\D*\d\d?([:.h時时시_-] ?\d\d| ?(?i:[ap]\.?m)).*|[\W_]*(\(\D+\)|Z|UTC)?\]?"
)
_NUMERIC_DATE = re.compile(r"\d\d?([./-])\d\d?\1\d{4}(?!\d)|\d{4}([./-])\d\d?\2\d")
_TIME = re.compile(
    r"""(?x)
    (?i: [T\s,]* (at\ )? (?<!\d) (
        \d\d? : \d\d (:\d\d ([.,:]\d+)?)? (\ ?[ap]\.?\ ?m\b\.?)?  # 15:01:02, 3:01 p.m.
        | (?<=\s) \d\d? (\.\d\d (\.\d\d (\.\d+)?)?)? \ ?[ap]\.?m\b\.?  # 3 PM, 03.01.02 PM
    ))
    (
        \ [A-Z][a-z]+ (/[A-Z][A-Za-z_-]+)+  # Europe/Berlin
        | \ ? (?!(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))
            (?i:z|utc|gmt|[a-z]{1,3}[sde]t|(?-i:[A-Z]{2,5})) \b  # CEST, MSK
    )?
    (\ ?[+-]\d\d? (:?\d\d)?)?  # +01:00
    (\ ?\(\D+\) | \ UTC)?  # (Central European Standard Time)
    """
)
_WEEKDAY = re.compile(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b")
# The following match the output of `_normalize_date_text`.
_AMBIGUOUS_DATE = re.compile(r"(\d\d?) (\d\d?) (\d\d|\d{4})")
_DAY_FORMATS = (
    "%Y %m %d",
    *("%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y"),
    *("%d %B %Y", "%B %d %Y", "%Y %B %d", "%d %B %y"),
)
_MONTH_FORMATS = ("%Y %m", "%m %Y", "%b %Y", "%B %Y")
_COMPACT_DATE = re.compile(r"^(\d{4})(\d\d)(\d\d)$")
_EXCEL_EPOCH = date(1899, 12, 30)


def strip_time_of_day(cell: str) -> str:
    """Remove the time of day and the time zone from a timestamp.

    Args:
        cell: A date or a timestamp, a Unix time, or a spreadsheet's serial number.

    Returns:
        The date as it is written, in its own time zone, for `parse_dates`. A Unix time is converted
        in UTC. A placeholder such as 0000-00-00 gives "".
    """
    if _ISO_DATE.match(cell):  # the common case
        return cell[:10]
    text = normalize("NFKC", _DIRECTION_MARKS.sub("", cell))
    text = " ".join(text.split())
    if _ZERO_DATE.fullmatch(text):
        return ""
    if compact := _COMPACT_TIMESTAMP.fullmatch(text):
        return "-".join(compact.group("year", "month", "day"))
    if day := _parse_numeric_timestamp(text):
        return day.isoformat()
    if leading := _LEADING_NUMERIC_DATE.fullmatch(text):
        suffix = leading["suffix"]
        if _DATE_SUFFIX.fullmatch(suffix) and not _NUMERIC_DATE.search(suffix):
            return re.sub("[年년月월] ?", "-", leading["date"]).rstrip("日일")
    text = re.sub(r"(?i)([a-z]/?\d{4}):", r"\1 ", text)  # 25/Mar/2023:15:01:02
    return _TIME.sub(" ", text).strip() or text


def _parse_numeric_timestamp(text: str) -> date | None:
    """Return the date of a Unix time (in UTC) or a spreadsheet's serial number, or else None.

    A number in scientific notation also gives None if its rounding could have changed the day.
    """
    if unix_time := _UNIX_TIME.fullmatch(text):
        return datetime.fromtimestamp(int(unix_time[1]), UTC).date()
    if serial := re.fullmatch(r"([2-6]\d{4})([.,]\d*)?", text):
        return _EXCEL_EPOCH + timedelta(int(serial[1]))
    if _SCIENTIFIC_NUMBER.fullmatch(text):
        # It may have been rounded, so it has a date only if rounding can't have changed the day.
        number = Decimal(text.replace(",", "."))
        max_error = Decimal("0.5").scaleb(int(number.as_tuple().exponent))
        earliest = _parse_numeric_timestamp(str(int(number - max_error)))
        latest = _parse_numeric_timestamp(str(int(number + max_error)))
        return earliest if earliest == latest else None
    return None


def parse_dates(
    texts: Collection[str], column: str, period: str, order: str | None = None
) -> dict[str, date]:
    """Parse the dates of one column.

    Args:
        texts: Results of `strip_time_of_day`.
        column: The column's name, for error messages.
        period: The required resolution, as a key of `PERIOD_FORMATTERS`. A text may omit the day or
            the month if the period doesn't need it.
        order: One of `DATE_ORDERS`, for dates such as 03/04/2024. By default it is inferred from
            the orders that fit all such dates.

    Returns:
        The date of each text.

    Raises:
        UserError: If a text is not a date, is ambiguous, or doesn't fit the order of the others.
    """
    formats: tuple[str, ...] = _DAY_FORMATS
    if period not in ("week", "day"):
        formats += _MONTH_FORMATS
    if period == "year":
        formats += ("%Y",)
    dates = {}
    ambiguous_texts = {}
    for text in dict.fromkeys(texts):
        normalized = _normalize_date_text(text)
        if _AMBIGUOUS_DATE.fullmatch(normalized):
            ambiguous_texts[text] = normalized
            continue
        parsed = _parse_with_formats(_COMPACT_DATE.sub(r"\1 \2 \3", normalized), *formats)
        if parsed is None:
            raise UserError(
                f"'{text}' in the column {column} is not a date with a {period}. Write it as "
                "2024-03-31, or leave it blank."
            )
        dates[text] = parsed
    return dates | _parse_ambiguous_dates(ambiguous_texts, column, order)


def _parse_ambiguous_dates(
    normalized_texts: Mapping[str, str], column: str, order: str | None
) -> dict[str, date]:
    """Parse dates of three numbers, such as 03/04/2024, and return them by original text.

    `normalized_texts` maps each original text to its `_normalize_date_text` form. Without `order`,
    every order of `DATE_ORDERS` is tried. Raises `UserError`, naming `column`, if no order fits all
    texts, or if those that fit give different dates.
    """
    texts = list(normalized_texts)
    dates_by_order = {
        candidate: [_parse_in_order(text, candidate) for text in normalized_texts.values()]
        for candidate in ([order] if order else DATE_ORDERS)
    }
    valid_orders = {candidate: dates for candidate, dates in dates_by_order.items() if all(dates)}
    if not valid_orders:
        best_fit = min(dates_by_order.values(), key=lambda dates: dates.count(None))
        expected = f"--dates {order}" if order else "the other dates"
        raise UserError(
            f"'{texts[best_fit.index(None)]}' in the column {column} doesn't fit {expected}. "
            "Write all dates in one order."
        )
    parsed_dates = {}
    for text, *dates in zip(texts, *valid_orders.values(), strict=True):
        if len(set(dates)) > 1:
            options = " or ".join(f"--dates {candidate}" for candidate in valid_orders)
            raise UserError(
                f"'{text}' in the column {column} could be {' or '.join(map(str, dates))}. "
                f"Give the order of day, month and year with {options}."
            )
        parsed_dates[text] = dates[0]
    return parsed_dates


def _normalize_date_text(text: str) -> str:
    """Reduce a date to its numbers and lowercase words, without weekday or ordinal suffix.

    They stay in their order, separated by spaces: "Sat 25mar2023" gives "25 mar 2023".
    """
    tokens = re.findall(r"\d+|[^\W\d_]+", _WEEKDAY.sub("", text).casefold())
    return " ".join("sep" if token == "sept" else token for token in tokens if token != "of")


def _parse_in_order(text: str, order: str) -> date | None:
    """Parse three numbers in `order`, with a year of two or four digits, or return None."""
    fields = " ".join(f"%{letter}" for letter in order)
    return _parse_with_formats(text, fields, fields.replace("y", "Y"))


def _parse_with_formats(text: str, *formats: str) -> date | None:
    """Parse `text` with the first `strptime` format that fits, or return None."""
    for date_format in formats:
        with suppress(ValueError):
            return datetime.strptime(text, date_format).date()
    return None
