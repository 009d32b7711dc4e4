"""Parsing the timestamp formats of exported tables, and naming their periods."""

import random
from datetime import UTC, date, datetime, timedelta

import pytest

from cois_lightning.analysis.date_parsing import PERIOD_FORMATTERS, parse_dates, strip_time_of_day
from cois_lightning.errors import UserError


def parse_date(cell, period="day", order=None):
    """Return the date of a column that has only `cell`."""
    text = strip_time_of_day(cell)
    return parse_dates([text], "posted", period, order)[text]


def parse_periods(*cells, order=None, period="day"):
    """Parse `cells` as one column, and return the name of the period of each."""
    texts = [strip_time_of_day(cell) for cell in cells]
    dates = parse_dates(texts, "posted", period, order)
    return [PERIOD_FORMATTERS[period](dates[text]) for text in texts]


@pytest.mark.parametrize(
    "cell",
    [
        "2024-03-25",
        "2024-03-25T23:59:59.123-05:00",
        "2024-03-25 08:00:00",
        "2024/3/25 8:00",
        "20240325",
        "25.03.2024",
        "3/25/2024 8:05 PM",
        "25 March 2024",
        "Mar 25th, 2024 at 8:05",
        "Mon Mar 25 20:19:24 +0000 2024",
        "Mon, 25 Mar 2024 20:19:24 GMT",
        "25-Mar-24",
        "1711368000",
        "1711368000123",
        "45376",
        "45376,5",
        " 2024-03-25 ",
        "2024:03:25 10:00:00",
    ],
)
def test_common_date_formats_are_parsed(cell):
    assert parse_periods(cell) == ["2024-03-25"]


@pytest.mark.parametrize(
    "cell",
    [
        "2023-03-25_15-01-02_UTC",
        "2023-03-25 23:01:02 EDT",
        "2023-03-25 15:01:02.123 +0000 UTC",
        "2023-03-25Z",
        "2023-03-25-05:00",
        "3/25/2023 3:01\N{NARROW NO-BREAK SPACE}PM",
        "3/25/2023,\N{NO-BREAK SPACE}3:01:02\N{NO-BREAK SPACE}p.\N{NO-BREAK SPACE}m.",
        "3/25/2023 3pm",
        "Sat Mar 25 2023 15:01:02 GMT+0100 (Central European Standard Time)",
        "Sat Mar 25 2023 23:01:02 GMT-0700 (heure d'été du Pacifique)",
        "Sat Mar 25 15:01:02 MSK 2023",
        "Sat, 25 Mar 2023 15:01:02 +0000 (UTC)",
        "Saturday, March 25, 2023 at 3:01:02\N{NARROW NO-BREAK SPACE}PM GMT+5:30",
        "Saturday 25th of March 2023 03:01:02 PM",
        "3:01 PM · Mar 25, 2023",
        "3:01 PM - 25 Mar 2023",
        "15:01 MAR 25 2023",
        "15:01:02 25/03/2023",
        "Mar 25, 2023 3:01:02pm",
        "Mar 25 2023  3:01:02:123PM",
        "March 25, 2023 at 3 PM",
        "25 Mar 2023 15:01 Europe/Berlin",
        "25.03.2023 15:01:02 UTC+01:00",
        "25-03-2023_15-01-02",
        "25.3.2023 klo 15.01",
        "25. 3. 2023 15:01",
        "25/03/2023 à 15h01",
        "[25/03/2023, 15:01:02]",
        "\u200e25/\u200e03/\u200e2023 \u200f\u200e15:01",
        "2023/03/25 3:01:02 PM GMT+1",
        "2023/03/25(土)",
        "2023年3月25日 15時01分",
        "2023. 3. 25. 오후 3:01:02",
        "25/Mar/2023:15:01:02 +0000",
        "25mar2023 15:01:02",
        "25MAR2023:15:01:02",
        "25-MAR-23 03.01.02.000000 PM",
        "2023-Mar-25",
        "20230325T150102Z",
        "20230325_150102",
        "20230325150102",
        "202303251501",
        "/Date(1679756462000)/",
        "1.679756462e+18",
        "1.67976E+12",
    ],
)
def test_exported_timestamps_are_parsed_to_their_day(cell):
    assert parse_date(cell) == date(2023, 3, 25)


@pytest.mark.parametrize(
    ("pattern", "order"),
    [
        ("%Y-%m-%d_%H-%M-%S_UTC", None),
        ("%Y%m%d%H%M%S", None),
        ("%Y%m%d%H%M", None),
        ("%a %b %d %Y %H:%M:%S GMT+0100 (Central European Standard Time)", None),
        ("%a %b %d %H:%M:%S +0000 %Y", None),
        ("%I:%M %p · %b %d, %Y", None),
        ("%H:%M %d %B %Y", None),
        ("%H:%M %B %d %Y", None),
        ("%d/%b/%Y:%H:%M:%S -0500", None),
        ("%m/%d/%y %I:%M\N{NARROW NO-BREAK SPACE}%p", "mdy"),
        ("%d.%m.%y %H.%M.%S", "dmy"),
    ],
)
def test_random_timestamps_round_trip_through_strftime(pattern, order):
    rng = random.Random(0)
    for _ in range(300):
        timestamp = datetime(2005, 1, 1) + timedelta(seconds=rng.randrange(800_000_000))
        assert parse_date(timestamp.strftime(pattern), order=order) == timestamp.date()


@pytest.mark.parametrize("units_per_second", [1, 10**3, 10**6, 10**9])
def test_unix_times_are_read_in_any_unit(units_per_second):
    rng = random.Random(0)
    for _ in range(300):
        seconds = rng.randrange(1_000_000_000, 1_890_000_000)
        expected = datetime.fromtimestamp(seconds, UTC).date()
        assert parse_date(str(seconds * units_per_second)) == expected


@pytest.mark.parametrize(
    "cell",
    [
        "1.68E+12",
        "15:01",
        "25/03/2023 - 28/03/2023",
        "15.01.02 25.03.2023",
        "10.1.12.4",
        "2023-02-30_15-01-02_UTC",
        "2 days ago",
        "2023",
    ],
)
def test_ambiguous_or_invalid_date_is_rejected(cell):
    with pytest.raises(UserError, match="posted"):
        parse_date(cell, order="dmy")


def test_sept_is_parsed_as_september():
    assert parse_date("25 Sept 2023, 15:01") == date(2023, 9, 25)


def test_year_without_day_is_accepted_for_yearly_period():
    assert parse_date("2023", period="year").year == 2023


@pytest.mark.parametrize("cell", ["0000-00-00", "0000-00-00 00:00:00", "0000:00:00 00:00:00"])
def test_zero_date_is_treated_as_blank(cell):
    assert strip_time_of_day(cell) == ""


def test_periods_have_conventional_names():
    actual = [parse_periods("2024-12-30", period=period)[0] for period in PERIOD_FORMATTERS]
    assert actual == ["2024", "2024-Q4", "2024-12", "2025-W01", "2024-12-30"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("03/04/2024", "05/04/2024"), "--dates dmy or --dates mdy"),
        (("13/04/2024", "04/13/2024"), "Write all dates in one order"),
        (("13/04/24",), "--dates dmy or --dates ymd"),
    ],
)
def test_ambiguous_or_inconsistent_field_order_is_rejected(cells, message):
    with pytest.raises(UserError, match=message):
        parse_periods(*cells)


def test_explicit_field_order_resolves_ambiguous_date():
    assert parse_periods("03/04/2024", order="mdy") == ["2024-03-04"]


def test_field_order_is_inferred_from_unambiguous_date():
    assert parse_periods("03/04/2024", "13/04/2024")[0] == "2024-04-03"
