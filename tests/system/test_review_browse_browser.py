"""The review app's browse screen in a browser."""

import csv
import json
import re
from urllib.parse import urlencode

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.helpers.review import (
    BASE_IMAGE_WIDTH,
    UNSAFE_CELL,
    make_error_row,
    make_scored_rows,
    start_review_server,
    write_embeddings,
    write_post_scores,
    write_scores,
)

ROWS = make_scored_rows(70)
ROWS[1] = make_error_row(ROWS[1])
SCORED_ROWS = [row for row in ROWS if row["prediction"]]
EXPLANATION_URL_PATTERN = "**/explanation?*"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """The URL of a `cois review` process that serves `ROWS`."""
    scores_path = tmp_path_factory.mktemp("browser") / "scored.csv"
    write_scores(scores_path, ROWS, with_images=True)
    embeddings_path = scores_path.with_name("embeddings.parquet")
    write_embeddings(embeddings_path, [row["image"] for row in ROWS])
    with start_review_server(scores_path, "--embeddings", embeddings_path) as (_, url):
        yield url


def get_score(row):
    """Return the model's score in `row`."""
    return float(row["cois_score"])


def make_explanation(concept):
    """Return the body of a mocked explanation, whose only concept is `concept`."""
    return {"visualization": "data:,", "time": None, "concepts": [[concept, 1]], "same_model": True}


def assert_selected_count(page, expected_rows):
    """Assert that the page reports as many selected rows as `expected_rows` has."""
    expect(page.locator("#count")).to_have_text(f"{len(expected_rows)} of 70 rows")


def apply_filter(page, column_name, operator_name, value):
    """Fill in and submit the filter form."""
    page.select_option("#filter-column", label=column_name)
    page.select_option("#filter-operator", operator_name)
    page.fill("#filter-value", value)
    page.keyboard.press("Enter")


def test_export_reflects_sort_order_and_filters(page, url):
    page.goto(url)
    expect(page.locator("figure")).to_have_count(60)
    page.click("#next-page")
    expect(page.locator("figure")).to_have_count(10)
    page.select_option("#sort", label="cois_score")
    lowest_row = min(SCORED_ROWS, key=get_score)
    expect(page.locator("figure small").first).to_have_text(lowest_row["image"])

    page.click("#predictions button[title=positive]")
    assert_selected_count(page, [row for row in ROWS if row["prediction"] == "positive"])
    page.click(".chip")
    expect(page.locator("#count")).to_have_text("70 rows")

    # Drag from the center of the score-arousal plane past its top right corner.
    box = page.locator("#plane .surface").bounding_box()
    page.mouse.move(box["x"] + 0.52 * box["width"], box["y"] + 0.48 * box["height"])
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] + 30, box["y"] - 10)
    page.mouse.up()
    quadrant_rows = [
        row for row in SCORED_ROWS if get_score(row) >= 0 and float(row["arousal"]) >= 0.5
    ]
    assert_selected_count(page, quadrant_rows)

    page.select_option("#filter-column", label="account")
    page.fill("#filter-value", "ana")
    page.keyboard.press("Enter")
    account_rows = [row for row in quadrant_rows if row["account"] == "Ana"]
    assert_selected_count(page, account_rows)

    page.reload()
    with page.expect_download() as download:
        page.click("#export[href]")
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.DictReader(file)) == sorted(account_rows, key=get_score)
    page.go_back()
    assert_selected_count(page, quadrant_rows)


def test_negative_image_is_blurred_and_unexplained_until_clicked(page, url):
    requested_urls = []

    def fulfill_explanation(route):
        requested_urls.append(route.request.url)
        route.fulfill(json=make_explanation("dog"))

    page.route(EXPLANATION_URL_PATTERN, fulfill_explanation)
    page.goto(f"{url}?sort=6")
    first_frame = page.locator("figure .frame").first
    blurred_frames = page.locator("figure .blurred")
    negative_count = sum(get_score(row) <= -0.5 for row in SCORED_ROWS)
    expect(blurred_frames).to_have_count(negative_count)
    assert "blur" in first_frame.locator("img").evaluate("img => getComputedStyle(img).filter")

    first_frame.click()
    expect(blurred_frames).to_have_count(negative_count - 1)
    expect(page.locator("#detail")).to_be_hidden()

    first_frame.click()
    expect(page.locator("#visualization")).to_contain_text("dog")
    with page.expect_response("**/explanation?output=arousal"):
        page.select_option("#output", "arousal")

    page.click("#detail-next")
    expect(page.locator("#detail-image.blurred")).to_be_visible()
    expect(page.locator("#explanation")).to_be_hidden()
    assert len(requested_urls) == 2


def test_user_text_is_escaped_and_fits_narrow_viewport(page, url):
    page.set_viewport_size({"width": 400, "height": 800})
    page.route(
        EXPLANATION_URL_PATTERN,
        lambda route: route.fulfill(status=400, json={"error": UNSAFE_CELL}),
    )
    page.goto(f"{url}?chart=1&sort=1")
    page.click("summary")
    page.uncheck("#blur")
    page.locator("#distribution button", has_text="onerror").click()
    expect(page.locator(".chip")).to_have_text(f"account is {UNSAFE_CELL}")
    page.locator("figure .frame:has(img)").first.click()
    expect(page.locator("#cells")).to_contain_text(UNSAFE_CELL)
    expect(page.locator("#visualization")).to_have_text(UNSAFE_CELL)
    assert page.locator("img[src=x]").count() == 0
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 400


@pytest.mark.parametrize(
    ("column_name", "operator_name", "value", "predicate"),
    [
        ("date", "≤", "2024-05", lambda cell: int(cell[5:7]) <= 5),
        ("date", "≥", "1.3.2024", lambda cell: int(cell[5:7]) >= 3),
        ("score", ">", "1,000", lambda cell: int(cell or 0) > 1000),
        ("id", ">", str(10**18 + 60), lambda cell: int(cell) > 10**18 + 60),
    ],
)
def test_filter_compares_by_column_type(page, url, column_name, operator_name, value, predicate):
    page.goto(url)
    apply_filter(page, column_name, operator_name, value)
    assert_selected_count(page, [row for row in ROWS if predicate(row[column_name])])


def test_ambiguous_filter_is_rejected_with_message(page, url):
    page.goto(url)
    apply_filter(page, "date", "≥", "1/3/2024")
    expect(page.locator("#message")).to_contain_text("2024-01-03 or 2024-03-01")
    expect(page.locator(".chip")).to_have_count(0)


def test_long_ids_are_sorted_exactly(page, url):
    page.goto(f"{url}?sort=0&order=descending")
    expected = [f"id: {row['id']}" for row in reversed(ROWS[10:])]
    expect(page.locator("figure small[title]")).to_have_text(expected)


def test_every_image_of_post_is_displayed_and_explained(page, tmp_path):
    def fulfill_explanation(route):
        route.fulfill(json=make_explanation(route.request.url))

    page.route(EXPLANATION_URL_PATTERN, fulfill_explanation)
    with start_review_server(write_post_scores(tmp_path)) as (_, url):
        page.goto(url)
        expect(page.locator(".image-count")).to_have_text("3 images")
        page.click("figure .frame")
        detail_image = page.locator("#detail-image img")
        for index in (2, 0, 1):
            page.locator("#detail-images button").nth(index).click()
            expect(detail_image).to_have_js_property("naturalWidth", BASE_IMAGE_WIDTH + index)
            expect(page.locator("#visualization")).to_contain_text(f"/images/{index}/explanation")
        page.reload()
        expect(detail_image).to_have_js_property("naturalWidth", BASE_IMAGE_WIDTH + 1)


def test_url_holds_open_row_across_pages_reload_and_back(page, url):
    page.route(EXPLANATION_URL_PATTERN, lambda route: route.fulfill(json=make_explanation("dog")))
    page.goto(f"{url}?{urlencode({'filters': json.dumps([[0, '>', ROWS[1]['id']]])})}")
    page.uncheck("#blur")
    page.locator("figure .frame").last.click()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#detail-position")).to_have_text("61 of 68")
    page.reload()
    expect(page.locator("#detail-name")).to_have_text(ROWS[62]["image"])

    page.keyboard.press("Escape")
    expect(page.locator("#card-62")).to_be_focused()
    page.go_back()
    expect(page.locator("#detail")).to_be_visible()
    page.go_back()
    expect(page.locator("#detail")).to_be_hidden()
    expect(page.locator("#count")).to_have_text("68 of 70 rows")


def test_narrow_window_starts_with_images_and_paging_focuses_first_card(page, url):
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(url)
    expect(page.locator("#card-0")).to_be_in_viewport(ratio=1)
    page.press("#next-page", "Enter")
    expect(page.locator("#card-60")).to_be_focused()
    expect(page.locator("#card-60")).to_be_in_viewport(ratio=1)


def test_checked_rows_of_similarity_search_are_exported(page, url, tmp_path):
    vectors = write_embeddings(tmp_path / "copy.parquet", [row["image"] for row in ROWS])
    expected_indices = [index for index in np.argsort(-vectors @ vectors[0]) if index != 1]
    page.goto(url)
    page.get_by_role("button", name="Similar images").first.click()
    expect(page).to_have_url(re.compile("similar=0"))
    checkboxes = page.locator("figure input")
    checkboxes.nth(1).click()
    checkboxes.nth(3).click(modifiers=["Shift"])
    page.reload()
    with page.expect_download() as download:
        page.click("#export-json[href]")
    actual = list(map(json.loads, download.value.path().read_text("utf-8").splitlines()))
    assert actual == [ROWS[index] for index in expected_indices[1:4]]


def test_search_shows_progress_and_then_its_error(page, url):
    pending_routes = []
    progress = {"message": "Reading embeddings", "completed_count": 10, "total_count": 70}

    def respond_to_search(route):
        pending_routes.append(route)
        if len(pending_routes) == 1:
            route.fulfill(status=202, json={"loading": progress})

    page.route("**/rows?search=*", respond_to_search)
    page.goto(f"{url}?search=dog")
    expect(page.locator("#loading")).to_have_text("Reading embeddings: 10 of 70")
    while len(pending_routes) < 2:
        page.wait_for_timeout(20)
    pending_routes[1].fulfill(status=400, json={"error": "No text encoder."})
    expect(page.locator("#message")).to_have_text("No text encoder.")
    expect(page.locator("#count")).to_have_text("70 rows")
