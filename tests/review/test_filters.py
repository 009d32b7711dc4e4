"""Filters and sorting compare numbers, dates and ids by their type, or report why they can't."""

import json
import operator
import random
from datetime import UTC, datetime, timedelta, timezone

import polars as pl
import pytest

from cois_lightning.review import scores_table, text_values
from cois_lightning.storage import batches
from tests.helpers.review import create_client, export_rows, write_scores

ORDERINGS = {"≥": operator.ge, ">": operator.gt, "≤": operator.le, "<": operator.lt}
COMPARISONS = {"is": operator.eq, "is not": operator.ne, **ORDERINGS}


@pytest.fixture
def client_factory(tmp_path, monkeypatch):
    """A function that returns a client for a table whose first column has the given cells."""
    monkeypatch.setattr(batches, "_BATCH_SIZE", 20)

    def create_column_client(cells, **settings):
        rows = [{"x": cell, "image": "a.png", "prediction": "yes"} for cell in cells]
        return create_client(write_scores(tmp_path / "scored.csv", rows), **settings)

    return create_column_client


def request_view(client, *filters, **query):
    """Return the view with `filters`, which are (operator, value) pairs on the first column."""
    encoded_filters = json.dumps([[0, *condition] for condition in filters])
    return client.get("rows", params={"filters": encoded_filters, **query}).json()


def select_rows(client, *filters, **query):
    """Return the row indices of the view's first page, and assert that it has no error."""
    view = request_view(client, *filters, **query)
    assert "error" not in view, view["error"]
    return [card["row"] for card in view["cards"]]


def make_times(seed):
    """Return 50 UTC datetimes, including some at the boundaries of a month and a day."""
    rng = random.Random(seed)
    start = datetime(2023, 12, 1, tzinfo=UTC)
    times = [start + timedelta(seconds=rng.randrange(240 * 86400)) for _ in range(45)]
    boundaries = ("2024-05-31 23:59:59", "2024-06-01", "2024-03-01", "2024-03-01 12:30:10")
    times.insert(0, datetime(2024, 3, 1, 18, tzinfo=UTC))
    return times + [datetime.fromisoformat(text).replace(tzinfo=UTC) for text in boundaries]


DATE_FORMATS = {
    "iso": lambda time: time.isoformat(),
    "space_separated": lambda time: f"{time:%Y-%m-%d %H:%M:%S}",
    "german": lambda time: f"{time:%d.%m.%Y %H:%M:%S}",
    "twitter": lambda time: f"{time:%a %b %d %H:%M:%S +0000 %Y}",
    "instaloader": lambda time: f"{time:%Y-%m-%d_%H-%M-%S}_UTC",
    "compact": lambda time: f"{time:%Y%m%dT%H%M%SZ}",
    "exif": lambda time: f"{time:%Y:%m:%d %H:%M:%S}",
    "american": lambda time: f"{time.month}/{time.day}/{time:%Y %I:%M:%S %p}",
    "unix": lambda time: str(int(time.timestamp())),
}


@pytest.mark.parametrize("date_format", DATE_FORMATS)
def test_date_filter_compares_entire_periods(client_factory, date_format):
    times = make_times(0)
    client = client_factory(map(DATE_FORMATS[date_format], times))
    periods = {"2024-05": (2024, 5), "May 2024": (2024, 5), "2024-3-1": (2024, 3, 1)}
    if date_format != "american":
        periods["1.3.2024"] = (2024, 3, 1)
    if date_format != "unix":
        periods |= {"2023": (2023,), "2024-03-01 12:30": (2024, 3, 1, 12, 30)}
    for value, fields in periods.items():
        for operator_name, compare in COMPARISONS.items():
            expected = [
                index
                for index, time in enumerate(times)
                if compare(time.timetuple()[: len(fields)], fields)
            ]
            assert select_rows(client, (operator_name, value)) == expected, (operator_name, value)


@pytest.mark.parametrize("date_format", DATE_FORMATS)
def test_dates_sort_chronologically(client_factory, date_format):
    times = make_times(1)
    client = client_factory(["", *map(DATE_FORMATS[date_format], times)])
    expected = sorted(range(1, len(times) + 1), key=lambda index: times[index - 1])
    assert select_rows(client, sort=0) == [*expected, 0]
    assert select_rows(client, sort=0, order="descending") == [*expected[::-1], 0]


def test_utc_offsets_apply_to_sorting_and_to_values_with_offset(client_factory):
    instant = datetime(2024, 3, 1, 12, tzinfo=UTC)
    times = [
        (instant + timedelta(minutes=index)).astimezone(timezone(timedelta(hours=hours)))
        for index, hours in enumerate([13, -8, 5.5, 0])
    ]
    client = client_factory(time.isoformat() for time in times)
    assert select_rows(client, sort=0) == [0, 1, 2, 3]
    assert select_rows(client, ("≥", "2024-03-01T12:02Z")) == [2, 3]
    assert select_rows(client, ("is", "2024-03-02")) == [0]


NUMBER_FORMATS = {
    "plain": str,
    "float": lambda number: f"{number}.0",
    "commas": lambda number: f"{number:,}",
    "points": lambda number: f"{number:,}".replace(",", "."),
    "spaces": lambda number: f"{number:,}".replace(",", "\N{NARROW NO-BREAK SPACE}"),
    "german": lambda number: f"{number:,}".replace(",", ".") + ",00",
}


@pytest.mark.parametrize("number_format", NUMBER_FORMATS)
def test_thousands_separators_are_parsed_in_cells_and_values(client_factory, number_format):
    numbers = [1000, 2, 999, 1_250_000, 1001, 0, -4000, 45_678, 1]
    client = client_factory([*map(NUMBER_FORMATS[number_format], numbers), "", "unknown"])
    for value in ("1,000", "1000", "1 000", "1e3", "1,000.0"):
        for operator_name, compare in ORDERINGS.items():
            expected = [index for index, number in enumerate(numbers) if compare(number, 1000)]
            assert select_rows(client, (operator_name, value)) == expected, (operator_name, value)
    assert select_rows(client, sort=0) == [*sorted(range(9), key=numbers.__getitem__), 9, 10]


@pytest.mark.parametrize("first_id", [1_700_000_000_000_000_000, 2**64 - 20, 10**30])
def test_long_ids_are_compared_exactly(client_factory, first_id):
    ids = random.Random(0).sample(range(first_id, first_id + 40), 40)
    client = client_factory([*ids, ""])
    assert select_rows(client, sort=0) == [*sorted(range(40), key=ids.__getitem__), 40]
    for operator_name, compare in {"is": operator.eq, **ORDERINGS}.items():
        expected = [index for index, number in enumerate(ids) if compare(number, first_id + 17)]
        assert select_rows(client, (operator_name, str(first_id + 17))) == expected


@pytest.mark.parametrize(
    ("cells", "operator_name", "value", "expected"),
    [
        (["12", "1,234", "567"], ">", "1,000", [1]),
        (["0,5", "1,234", "2"], "<", "1.5", [0, 1]),
        (["0,5", "1,234", "2"], "is", "1,234", [1]),
        (["0.5", "1.234", "2"], "≥", "1.234", [1, 2]),
        (["0.5", "1.234", "2"], ">", "0,75", [1, 2]),
        (["9", "10", "NA", "NA", "NA", "NA"], ">", "9.5", [1]),
        (["12", "1.234"], "is", "1.234", [1]),
        (["25/03/2024", "02/03/2024", "03/02/2024"], "≥", "01/03/2024", [0, 1]),
        (["03/25/2024", "02/03/2024", "03/02/2024"], "≥", "03/01/2024", [0, 2]),
        (["20240229", "20240301"], "≥", "2024-03", [1]),
        (["2024-04", "2024-05", "2024-06", "n/a"], "≤", "2024-05", [0, 1]),
        (["10:20:30", "09:15:22"], "<", "10:00", [1]),
        (["Straße", "STRASSE", "Weg"], "is", "strasse", [0, 1]),
        (["'@news24", "news24"], "is", "@news24", [0]),
        (["a.c", "abc"], "contains", ".", [0]),
        (["Bo", "ana", ""], "<", "b", [1]),
    ],
)
def test_filter_selects_expected_rows(client_factory, cells, operator_name, value, expected):
    assert select_rows(client_factory(cells), (operator_name, value)) == expected


@pytest.mark.parametrize(
    ("cells", "value", "cause"),
    [
        (["2024-01-15", "2024-04-02"], "1/3/2024", "2024-01-03 or 2024-03-01"),
        (["03/25/2024"], "1.3.2024", "2024-01-03 or 2024-03-01"),
        (["2024-01-15"], "2024-13", "not a date"),
        (["2024-01-15"], "2024-01-15 10:00", "time of day"),
        (["01/02/2024", "03/04/2024"], "2024-03", "--dates dmy"),
        ([*["2024-01-15"] * 9, "2024-02-31"], "2024", "'2024-02-31' in the column x"),
        (["12", "5000"], "1.000", "Type 1000 or 1.0000"),
        (["0.5", "1200.5"], "1,000", "ambiguous"),
        (["12", "1.234"], "100", "'1.234' in the column x is ambiguous"),
        (["52,520", "13,405"], "50", "ambiguous"),
        (["950", "1.2K"], "1000", "'1.2K' in the column x"),
        (["12", "5000"], "2024-05", "not a number"),
        (["1700000000000000001"], "2024-05", "not a number"),
        (["gestern", "vor 2 Tagen"], "1.3.2024", "has text"),
        (["few", "many"], "100", "has text"),
    ],
)
def test_undefined_comparison_reports_cause(client_factory, cells, value, cause):
    assert cause in request_view(client_factory(cells), ("≥", value))["error"]


def test_date_order_resolves_ambiguous_dates(client_factory):
    client = client_factory(["01/02/2024", "03/04/2024"], date_order="dmy")
    assert select_rows(client, ("is", "2024-04")) == [1]


def test_invalid_cell_prevents_sorting_until_filtered_out(client_factory):
    client = client_factory(["950", "1.2K", "20", "3000"])
    assert "'1.2K'" in request_view(client, sort=0)["error"]
    assert select_rows(client, ("is not", "1.2K"), (">", "100"), sort=0) == [0, 3]


@pytest.mark.parametrize("cells", [[""], ["12", "1.234"], ["01/02/2024"], ["1e999"], ["5%"]])
def test_chart_counts_every_cell_of_any_column(client_factory, cells):
    chart = request_view(client_factory(cells), chart=0)["chart"]
    assert sum(chart["all"]) == len(cells)


def test_export_is_sorted_across_batches(client_factory, monkeypatch):
    monkeypatch.setattr(scores_table, "_CELLS_PER_SCAN", 1500)
    numbers = random.Random(0).sample(range(10**6), 2100)
    rows = export_rows(client_factory(numbers), sort=0)
    assert [int(row["x"]) for row in rows] == sorted(numbers)


@pytest.mark.parametrize("key_budget", [1, 500, 10**6])
def test_text_ranks_match_full_sort(monkeypatch, key_budget):
    monkeypatch.setattr(text_values, "_KEY_BUDGET", key_budget)
    monkeypatch.setattr(batches, "_BATCH_SIZE", 64)
    rng = random.Random(0)
    texts = ["".join(rng.choices("aAbÉß ", k=rng.randrange(9))) for _ in range(200)]
    keys = [text.strip().casefold() for text in texts]
    distinct_keys = sorted(set(keys) - {""})
    expected = [distinct_keys.index(key) + 1 if key else None for key in keys]
    assert text_values.rank_texts(pl.Series(texts)).to_list() == expected
