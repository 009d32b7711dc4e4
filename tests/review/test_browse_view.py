"""The browse screen's API: pages of rows, charts and the CSV export."""

import json
import operator
import random

import numpy as np
import pandas as pd
import pytest

from tests.helpers.review import (
    UNSAFE_CELL,
    create_client,
    export_rows,
    make_error_row,
    make_scored_rows,
    write_scores,
)

PAGE_SIZE = 60
ORDERINGS = {"≥": operator.ge, ">": operator.gt, "≤": operator.le, "<": operator.lt}


@pytest.fixture(scope="module")
def scores_path(tmp_path_factory):
    """A scores file of 700 rows, of which every 17th has an error."""
    rows = make_scored_rows(700)
    rows[3::17] = map(make_error_row, rows[3::17])
    return write_scores(tmp_path_factory.mktemp("browse") / "scored.csv", rows)


@pytest.fixture(scope="module")
def client(scores_path):
    """A client of the app that serves `scores_path`."""
    return create_client(scores_path)


@pytest.fixture(scope="module")
def dataframe(scores_path):
    """The content of `scores_path`, as pandas reads it."""
    return pd.read_csv(scores_path, dtype={"id": str})


def apply_random_filters(dataframe, filter_count, rng):
    """Return `filter_count` random filters in the API's format, and the rows that pass them."""
    filters = []
    selection = dataframe
    for name in rng.sample(["account", "date", "score", "cois_score", "arousal"], filter_count):
        value = rng.choice(dataframe[name].dropna().tolist())
        cells = selection[name]
        is_text = isinstance(value, str)
        if is_text:
            value = value.upper()
            cells = cells.str.upper()
        masks = {"is": cells == value, "is not": cells != value}
        if name != "account":
            masks |= {symbol: compare(cells, value) for symbol, compare in ORDERINGS.items()}
        if is_text:
            masks["contains"] = cells.str.contains(value, regex=False, na=False)
        operator_name = rng.choice(list(masks))
        selection = selection[masks[operator_name]]
        filters.append([list(dataframe).index(name), operator_name, str(value)])
    return filters, selection


def assert_charts_match(view, selection):
    """Assert that the charts of `view` count the rows of the dataframe `selection`."""
    scored = selection.dropna(subset="cois_score")
    expected_edges = [tenths / 10 for tenths in range(-10, 11)]

    histogram = view["chart"]
    expected_counts, _ = np.histogram(scored["cois_score"], expected_edges)
    assert histogram["edges"] == expected_edges
    assert histogram["selected"] == expected_counts.tolist()

    plane = view["plane"]
    bins = [plane["y"], plane["x"]]
    expected_grid, _, _ = np.histogram2d(scored["arousal"], scored["cois_score"], bins)
    assert plane["x"] == expected_edges
    assert plane["selected"] == expected_grid.ravel().tolist()

    bars = zip(view["predictions"]["texts"], view["predictions"]["selected"], strict=True)
    class_counts = {prediction: count for prediction, count in bars if count}
    assert class_counts == dict(selection["prediction"].fillna("").value_counts())


@pytest.mark.parametrize("seed", range(40))
def test_random_view_matches_pandas(client, dataframe, seed):
    rng = random.Random(seed)
    filters, expected = apply_random_filters(dataframe, seed % 3, rng)
    column_names = list(dataframe)
    sort_column = rng.choice(column_names[1:])
    order = rng.choice(["ascending", "descending"])
    expected = expected.sort_values(sort_column, ascending=order == "ascending", kind="stable")
    query = {
        "filters": json.dumps(filters),
        "sort": column_names.index(sort_column),
        "order": order,
    }

    view = client.get("rows", params=query | {"page": 1}).json()
    page_start = PAGE_SIZE * view["page"]
    expected_indices = list(expected.index[page_start : page_start + PAGE_SIZE])
    assert view["count"] == len(expected)
    assert [card["row"] for card in view["cards"]] == expected_indices
    assert [row["id"] for row in export_rows(client, **query)] == list(expected["id"])
    assert_charts_match(view, expected)


@pytest.mark.parametrize("seed", range(20))
def test_histogram_covers_values_of_any_magnitude(tmp_path, seed):
    rng = np.random.default_rng(seed)
    spread, magnitude = 10.0 ** rng.integers(-9, 19, 2)
    if seed % 5 == 0:
        spread = 0
    center = magnitude * rng.choice([-1, 1])
    values = (center + spread * rng.normal(size=30)).tolist()
    rows = [row | {"score": value} for row, value in zip(make_scored_rows(30), values, strict=True)]
    client = create_client(write_scores(tmp_path / "scored.csv", rows))

    histogram = client.get("rows?chart=3").json()["chart"]
    expected_counts, _ = np.histogram(values, histogram["edges"])
    assert len(histogram["all"]) <= 22
    assert histogram["all"] == expected_counts.tolist()


def test_equality_filter_matches_long_id(client, dataframe):
    filters = json.dumps([[0, "is", dataframe["id"][5]]])
    assert len(export_rows(client, filters=filters)) == 1


def test_equality_filter_matches_empty_cells(client, dataframe):
    filters = json.dumps([[3, "is", ""]])
    assert len(export_rows(client, filters=filters)) == dataframe["score"].isna().sum()


def test_export_escapes_formulas_and_round_trips(tmp_path):
    rows = make_scored_rows(40)
    # `cois predict` has already escaped this image cell.
    rows[0] |= {"date": 'two\nlines, "quoted"', "image": "'=name.png"}
    client = create_client(write_scores(tmp_path / "scored.csv", rows))
    escaped_cell = {"account": f"'{UNSAFE_CELL}"}
    expected = [row | escaped_cell if row["account"] == UNSAFE_CELL else row for row in rows]
    assert export_rows(client) == expected

    export_path = tmp_path / "selection.csv"
    export_path.write_bytes(client.get("export").content)
    assert export_rows(create_client(export_path)) == expected


@pytest.mark.parametrize("route", ["rows", "export"])
@pytest.mark.parametrize(
    "query",
    [
        "sort=99",
        "sort=-1",
        "chart=x",
        "filters=[",
        "filters=[1]",
        'filters=[[3,"≥","many"]]',
        'filters=[[3,"near","1"]]',
    ],
)
def test_invalid_query_returns_400_with_message(client, route, query):
    response = client.get(f"{route}?{query}")
    assert response.status_code == 400
    assert response.json()["error"]


def test_card_is_blurred_if_score_or_lowest_frame_score_is_strongly_negative(tmp_path):
    score_pairs = [("-0.9", ""), ("-0.5", ""), ("-0.4", ""), ("0.3", "-0.8"), ("0.3", "0.1")]
    rows = [
        {"image": "a", "prediction": "x", "score": score, "score_low": lowest_score}
        for score, lowest_score in score_pairs
    ]
    client = create_client(write_scores(tmp_path / "scored.csv", rows))
    cards = client.get("rows").json()["cards"]
    assert [card["blurred"] for card in cards] == [True, True, False, True, False]


def test_model_with_custom_classes_and_no_score_is_supported(tmp_path):
    row = {"image": "a", "prediction": "cat", "score": "", "p_cat": 0.7, "p_dog": 0.3, "error": ""}
    client = create_client(write_scores(tmp_path / "scored.csv", [row]))
    view = client.get("rows").json()
    assert view["plane"] is None
    assert view["cards"][0]["score"] is None
    assert view["chart"]["column"] == 3
    assert client.get("about").json()["outputs"] == ["p_cat", "p_dog"]
    assert client.get("sample").json()["classes"] == ["cat", "dog"]
