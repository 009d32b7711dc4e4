"""Parse a text column as dates with times of day, and compare them with a filter's value.

A filter's value is a period: a year, month, day, minute or second. Dates are compared as they are
written, in their own time zone, unless the value has a UTC offset.
"""

import re
from calendar import monthrange
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import ClassVar

import polars as pl

from cois_lightning.analysis.date_parsing import DATE_ORDERS, parse_dates, strip_time_of_day
from cois_lightning.errors import UserError
from cois_lightning.storage.batches import iter_batches, map_batches

_SECOND = 10**6  # all times are in microseconds
_MINUTE = 60 * _SECOND
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR
_MICROSECOND_DIGITS = 6
_CLOCK_PATTERN = r"([T\s,])[0-9]{1,2}:[0-9]{2}(:[0-9]{2}([.,][0-9]+)?)?"
# A time as file names have it: T101500 or _10-15-00.
_COMPACT_CLOCK_PATTERN = r"([0-9])[T_]([0-9]{2})-?([0-9]{2})-?([0-9]{2})"
_TIME_PATTERN = (
    r"(?i)(?:^|[T\s,])(?<hour>[0-9]{1,2}):(?<minute>[0-9]{2})"
    r"(?::(?<second>[0-9]{2}(?:[.,][0-9]+)?))?(?: ?(?<meridiem>[ap])\.?m\.?)?"
    r"(?: ?(?<utc>Z|UTC|GMT)\b)?"
    r"(?: ?(?<sign>[+-])(?<offset_hour>[0-9]{2}):?(?<offset_minute>[0-9]{2})?)?"
)
# These would parse as dates: a time of day as 10/20/30, and a long id as a Unix time.
_NOT_A_DATE_PATTERN = re.compile(r"\d\d?:\d\d(:\d\d)?|\d{16,}")
_DOTTED_DATE_PATTERN = re.compile(r"\d\d?\. ?\d\d?\. ?\d+")


@dataclass(frozen=True)
class DateValues:
    """The dates of a column.

    Attributes:
        local_times: Microseconds since the year 1, as written. Null where a cell has no date.
        utc_times: The same after subtracting each cell's UTC offset, if it has one.
        has_times: Whether any cell has a time of day.
        order: One of `DATE_ORDERS`, if the cells or the user determine it.
    """

    type_name: ClassVar[str] = "date"

    local_times: pl.Series
    utc_times: pl.Series
    has_times: bool
    order: str | None

    @property
    def sort_keys(self) -> list[pl.Series]:
        """The series to sort by, the most significant first."""
        return [self.utc_times]

    def compare(self, value: str) -> pl.Series:
        """Compare each date with a period.

        Args:
            value: A year, month, day, minute or second, such as "2024-05".

        Returns:
            -1, 0 or 1 for each date that is before, within or after the period, and null for a
            cell without a date.

        Raises:
            UserError: If `value` is not a date, is ambiguous, or has a time although no cell has.
        """
        first_day, day_count = _parse_period(strip_time_of_day(value), self.order, value)
        start = first_day.toordinal() * _DAY
        duration = day_count * _DAY
        times = self.local_times
        time_of_day, offset, precision = _parse_times(pl.Series([value])).row(0)
        if time_of_day is not None:
            if not self.has_times:
                raise UserError(f"'{value}' has a time of day, unlike the column. Type a date.")
            start += time_of_day
            duration = precision
        if offset is not None:
            start -= offset
            times = self.utc_times
        is_before = times < start
        is_after = times >= start + duration
        return is_after.cast(pl.Int8) - is_before.cast(pl.Int8)


def is_date(text: str) -> bool:
    """Return whether a text is a day or a month, in any order of day, month and year.

    Args:
        text: A cell or a filter's value, with or without a time of day.
    """
    if _NOT_A_DATE_PATTERN.fullmatch(text):
        return False
    return bool(_parse_in_all_orders(strip_time_of_day(text)))


def parse_date_column(cells: pl.Series, column_name: str, order: str | None) -> DateValues:
    """Parse a column's cells as dates.

    Args:
        cells: The column's text.
        column_name: The column's name, for error messages.
        order: The order of day, month and year, if the user has given it.

    Returns:
        The date and time of each cell.

    Raises:
        UserError: If the order of day, month and year is ambiguous or inconsistent.
    """
    day_texts = map_batches(_remove_times, cells)
    distinct_texts = day_texts.unique(maintain_order=True)
    candidates = distinct_texts.filter(distinct_texts.str.contains("[0-9]")).to_list()
    try:
        dates = parse_dates(candidates, column_name, "month", order)
    except UserError:
        dates = parse_dates(list(filter(is_date, candidates)), column_name, "month", order)
    midnights = {text: day.toordinal() * _DAY for text, day in dates.items()}
    local_batches = []
    utc_batches = []
    has_times = False
    for batch, day_batch in zip(iter_batches(cells), iter_batches(day_texts), strict=True):
        times = _parse_times(batch)
        days = day_batch.replace_strict(midnights, default=None, return_dtype=pl.Int64)
        local_times = days + times["time_of_day"].fill_null(0)
        offsets = times["offset"].fill_null(0)
        local_batches.append(local_times)
        utc_batches.append(local_times - offsets if (offsets != 0).any() else local_times)
        if times["time_of_day"].count() > 0:
            has_times = True
    return DateValues(
        local_times=pl.concat(local_batches, rechunk=False),
        utc_times=pl.concat(utc_batches, rechunk=False),
        has_times=has_times,
        order=order or _infer_order(dates),
    )


def _expand_compact_times(cells: pl.Series) -> pl.Series:
    """Rewrite times such as "T101500" as " 10:15:00"."""
    return cells.str.replace(_COMPACT_CLOCK_PATTERN, "${1} ${2}:${3}:${4}")


def _remove_times(cells: pl.Series) -> pl.Series:
    """Return each cell's date as text, without its time of day."""
    # Setting every time to 00:00 leaves one distinct text to process for each day, not each row.
    texts = _expand_compact_times(cells).str.strip_chars().str.replace(_CLOCK_PATTERN, "${1}00:00")
    day_texts = {text: strip_time_of_day(text) for text in texts.unique().to_list()}
    return texts.replace_strict(day_texts, return_dtype=pl.String)


def _parse_times(cells: pl.Series) -> pl.DataFrame:
    """Return each cell's `time_of_day`, UTC `offset` and `precision`, in microseconds.

    `time_of_day` and `offset` are null where a cell has none. `precision` is the length of the
    smallest unit that is written, and a minute for a cell without seconds.
    """

    def get_integer(name: str) -> pl.Expr:
        """Return the regex group `name` as an integer."""
        return pl.col(name).cast(pl.Int64)

    meridiem = pl.col("meridiem").str.to_lowercase()
    hour = get_integer("hour")
    hour = (
        pl.when(meridiem == "p")
        .then(hour % 12 + 12)
        .when(meridiem == "a")
        .then(hour % 12)
        .otherwise(hour)
    )
    seconds = pl.col("second").str.replace(",", ".").cast(pl.Float64).fill_null(0)
    microseconds = (seconds * _SECOND).round().cast(pl.Int64)
    offset = (
        get_integer("offset_hour") * _HOUR + get_integer("offset_minute").fill_null(0) * _MINUTE
    )
    signed_offset = pl.when(pl.col("sign") == "-").then(-offset).otherwise(offset)
    seconds_length = pl.col("second").str.len_chars().cast(pl.Int64)
    fraction_digits = (seconds_length - len("00.")).clip(0, _MICROSECOND_DIGITS)
    seconds_precision = pl.lit(10, pl.Int64).pow(_MICROSECOND_DIGITS - fraction_digits)
    fields = _expand_compact_times(cells).str.extract_groups(_TIME_PATTERN).struct.unnest()
    return fields.select(
        time_of_day=hour * _HOUR + get_integer("minute") * _MINUTE + microseconds,
        offset=pl.coalesce(signed_offset, pl.when(pl.col("utc").is_not_null()).then(0)),
        precision=seconds_precision.fill_null(_MINUTE),
    )


def _parse_in_all_orders(text: str, period: str = "month") -> dict[str, date]:
    """Map each of `DATE_ORDERS` in which `text` is a valid date to that date.

    `period` is the required resolution: with "month", `text` may omit the day.
    """
    dates = {}
    for order in DATE_ORDERS:
        with suppress(UserError):
            dates[order] = parse_dates([text], "", period, order)[text]
    return dates


def _infer_order(dates: dict[str, date]) -> str | None:
    """Return the one of `DATE_ORDERS` in which `dates`, a map of text to date, was parsed.

    The first date whose day and month differ decides. Returns None if there is none, or if several
    orders give that date.
    """
    for text, day in dates.items():
        if day.day != day.month:
            dates_by_order = _parse_in_all_orders(text)
            orders = [order for order in dates_by_order if dates_by_order[order] == day]
            return orders[0] if len(orders) == 1 else None
    return None


def _parse_period(text: str, column_order: str | None, value: str) -> tuple[date, int]:
    """Return the first day and the length in days of the year, month or day that `text` names.

    An ambiguous day is read in `column_order`, or day first if it has dots. Raises `UserError`,
    quoting the filter's full `value`, if `text` is not a date or is still ambiguous.
    """
    if re.fullmatch(r"[1-9][0-9]{3}", text):
        first_day = date(int(text), 1, 1)
        last_day = first_day.replace(month=12, day=31)
        return first_day, last_day.timetuple().tm_yday
    if not is_date(text):
        raise UserError(
            f"'{value}' is not a date, and the column has dates. Type one such as 2024, 2024-05 "
            "or 2024-05-31."
        )
    dates = _parse_in_all_orders(text, "day")
    if not dates:
        first_day = _parse_in_all_orders(text)["ymd"]
        _, day_count = monthrange(first_day.year, first_day.month)
        return first_day, day_count
    likely_orders = {column_order, "dmy" if _DOTTED_DATE_PATTERN.fullmatch(text) else None}
    candidates = {day for order, day in dates.items() if order in likely_orders}
    candidates = candidates or set(dates.values())
    if len(candidates) > 1:
        choices = " or ".join(map(str, sorted(candidates)))
        raise UserError(f"'{value}' is ambiguous. Type {choices}.")
    return candidates.pop(), 1
