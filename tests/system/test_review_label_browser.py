"""The review app's label screen in a browser, whose paused clock makes timings reproducible."""

import signal
import sys
import threading
import time
from contextlib import ExitStack

import pytest
import uvicorn
from playwright.sync_api import expect

from cois_lightning.review.server import create_listener
from tests.helpers.review import (
    compute_sample_order,
    create_client,
    launch_with_fake_browser,
    make_scored_rows,
    read_label_rows,
    start_review_server,
    write_post_scores,
    write_scores,
)

ROWS = make_scored_rows(8)
SAMPLE_ORDER = compute_sample_order(ROWS)


class LabelScreen:
    """A page object for the label screen."""

    def __init__(self, page):
        self.page = page
        self.message = page.locator("#message")

    def wait_for_item(self, index):
        """Wait until the item's images are painted, without advancing the clock."""
        image = self.page.locator("#stage img").first
        expect(image).to_have_attribute("src", f"sample/{index}/images/0")
        self.wait_for_paint()

    def wait_for_paint(self):
        """Wait for the next rendering step. The paused clock blocks requestAnimationFrame."""
        script = "() => new Promise((done) => new IntersectionObserver(done).observe(workspace))"
        self.page.evaluate(script)

    def view_item(self, index):
        """Wait for the item, and advance the clock past the 300 ms in which input is ignored."""
        self.wait_for_item(index)
        self.page.clock.run_for(310)

    def press_keys(self, index, *keys):
        """View the item, and then press `keys` in order."""
        self.view_item(index)
        for key in keys:
            self.page.keyboard.press(key)

    def set_hidden(self, is_hidden):
        """Simulate a visibility change, since headless Chromium never hides a tab."""
        self.page.evaluate(
            """(value) => {
                Object.defineProperty(document, "hidden", { value, configurable: true });
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            is_hidden,
        )


@pytest.fixture
def screen(page):
    """A `LabelScreen` whose clock advances only when the test advances it."""
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    return LabelScreen(page)


@pytest.fixture
def scores_path(tmp_path):
    """A scores file of `ROWS`, with its images."""
    return write_scores(tmp_path / "scored.csv", ROWS, with_images=True)


@pytest.fixture
def server_factory(scores_path):
    """A function that serves a table from a thread, and returns the label screen's URL."""

    def start_server(path=scores_path, **settings):
        listener = stack.enter_context(create_listener(0))
        app = create_client(path, **settings).app
        config = uvicorn.Config(app, lifespan="off", log_level="error")
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        stack.callback(thread.join, 30)
        stack.callback(setattr, server, "should_exit", True)
        return f"http://127.0.0.1:{listener.getsockname()[1]}/token/label"

    with ExitStack() as stack:
        yield start_server


def read_answers(directory):
    """Return (item index, label) for each row of labels.csv in `directory`."""
    return [(SAMPLE_ORDER.index(row["image"]), row["label"]) for row in read_label_rows(directory)]


@pytest.mark.parametrize("key", ["1", "s", "u"])
def test_key_is_ignored_in_first_300_ms(screen, server_factory, tmp_path, key):
    screen.page.goto(f"{server_factory()}?rater=")
    screen.press_keys(0, "1")
    screen.wait_for_item(1)
    screen.page.clock.run_for(290)
    screen.page.keyboard.press(key)
    screen.press_keys(1, "3")
    screen.wait_for_item(2)
    assert read_answers(tmp_path) == [(0, "negative"), (1, "positive")]


def test_slow_double_click_labels_one_image(screen, server_factory, tmp_path):
    screen.page.goto(f"{server_factory()}?rater=")
    screen.view_item(0)
    screen.page.click("#classes >> text=neutral")
    screen.view_item(1)
    screen.page.mouse.down(click_count=2)
    screen.page.mouse.up(click_count=2)
    screen.press_keys(1, "3")
    screen.wait_for_item(2)
    assert read_answers(tmp_path) == [(0, "neutral"), (1, "positive")]


@pytest.mark.parametrize("key", ["2", "Enter"])
def test_key_repeat_labels_one_image(screen, server_factory, tmp_path, key):
    screen.page.goto(f"{server_factory()}?rater=")
    screen.view_item(0)
    screen.page.focus("#classes button:nth-child(2)")
    screen.page.keyboard.down(key)
    screen.view_item(1)
    screen.page.keyboard.down(key)
    screen.page.keyboard.up(key)
    screen.press_keys(1, "3")
    screen.wait_for_item(2)
    assert read_answers(tmp_path) == [(0, "neutral"), (1, "positive")]


def test_input_delay_excludes_time_in_hidden_tab(screen, server_factory, tmp_path):
    screen.page.goto(f"{server_factory()}?rater=")
    screen.wait_for_item(0)
    screen.set_hidden(True)
    screen.press_keys(0, "1")
    screen.set_hidden(False)
    screen.page.keyboard.press("2")
    screen.press_keys(0, "3")
    screen.wait_for_item(1)
    assert read_answers(tmp_path) == [(0, "positive")]


def test_input_is_ignored_until_all_images_of_post_are_visible(screen, server_factory, tmp_path):
    delayed_routes = []
    screen.page.route("**/sample/0/images/2", lambda route: delayed_routes.append(route))
    screen.page.goto(f"{server_factory(write_post_scores(tmp_path))}?rater=", wait_until="commit")
    deadline = time.monotonic() + 60
    while not delayed_routes and time.monotonic() < deadline:
        screen.page.wait_for_timeout(20)
    screen.wait_for_paint()
    screen.page.clock.run_for(1000)
    screen.page.keyboard.press("1")
    delayed_routes[0].continue_()
    screen.view_item(0)
    for index in range(3):
        expect(screen.page.locator("#stage img").nth(index)).to_be_in_viewport(ratio=1)
    screen.page.keyboard.press("3")
    expect(screen.page.locator("#done")).to_be_visible()
    assert [row["label"] for row in read_label_rows(tmp_path)] == ["positive"]


def test_post_with_missing_image_can_only_be_skipped(screen, server_factory, tmp_path):
    path = write_post_scores(tmp_path)
    (tmp_path / "photos/1.png").unlink()
    screen.page.goto(f"{server_factory(path)}?rater=")
    expect(screen.page.locator("#stage")).to_contain_text("can't be shown")
    screen.wait_for_paint()
    screen.page.clock.run_for(1000)
    screen.page.keyboard.type("1s")
    expect(screen.page.locator("#answer-counts")).to_have_text("0 of 1 labelled, 1 skipped")


def test_correction_keeps_later_answers(screen, server_factory, tmp_path):
    screen.page.goto(f"{server_factory()}?rater=")
    for index in range(6):
        screen.press_keys(index, "1")
    screen.press_keys(6, *["ArrowLeft"] * 6, "ArrowRight")
    expect(screen.page.locator("#position")).to_have_text("No. 2, labelled “negative”")
    screen.press_keys(1, "3")
    screen.wait_for_item(6)
    expected = [(index, "negative") for index in range(6)]
    assert read_answers(tmp_path) == [expected[0], (1, "positive"), *expected[2:]]
    screen.press_keys(6, "u")
    screen.press_keys(1, "s")
    screen.wait_for_item(6)
    assert read_answers(tmp_path) == expected


def test_skipped_images_can_be_labeled_from_last_screen(screen, server_factory, tmp_path):
    screen.page.goto(f"{server_factory(sample_size=4)}?rater=")
    for index, key in enumerate("s1s2"):
        screen.press_keys(index, key)
    expect(screen.page.locator("[data-command=review] pre")).to_contain_text("--sample 8")
    screen.page.click("#show-skipped")
    screen.press_keys(0, "3")
    screen.press_keys(2, "3")
    expect(screen.page.locator("#answer-counts")).to_have_text("4 of 4 labelled")
    assert dict(read_answers(tmp_path)) == {
        0: "positive",
        1: "negative",
        2: "positive",
        3: "neutral",
    }


def test_larger_sample_is_not_offered_if_all_items_are_sampled(screen, server_factory, tmp_path):
    screen.page.goto(f"{server_factory(write_post_scores(tmp_path))}?rater=")
    screen.press_keys(0, "1")
    expect(screen.page.locator("[data-command=summarize]")).to_be_visible()
    expect(screen.page.locator("[data-command=review]")).to_be_hidden()


def test_returning_rater_must_choose_name(screen, server_factory, tmp_path):
    url = server_factory()
    screen.page.goto(url)
    screen.page.fill("#name", "Ana")
    screen.page.keyboard.press("Enter")
    screen.press_keys(0, "1")
    screen.wait_for_item(1)
    screen.page.goto(url)
    screen.page.press("#name", "Enter")
    expect(screen.message).to_contain_text("Choose your name")
    screen.page.click("text=Resume as Ana (1)")
    screen.press_keys(1, "2")
    screen.wait_for_item(2)
    assert [row["rater"] for row in read_label_rows(tmp_path)] == ["Ana", "Ana"]


def test_default_rater_resumes_after_named_rater_starts(screen, server_factory, scores_path):
    screen.page.goto(f"{server_factory()}?rater=")
    screen.press_keys(0, "1")
    screen.wait_for_item(1)
    create_client(scores_path).put("sample/0/answer?rater=Bo&label=neutral")
    screen.page.reload()
    screen.press_keys(1, "1")
    screen.wait_for_item(2)
    assert [row["rater"] for row in read_label_rows(scores_path.parent)] == [
        "rater 1",
        "Bo",
        "rater 1",
    ]


@pytest.mark.parametrize(
    ("classes", "expected_by_keys"),
    [
        ("0,1,2,3,4,5,6,7,8,9,10", {"5": "5", "0": "0", "1": "1", "10": "10", "11": None}),
        ("-2,-1,0,1,2", {"1": "1", "-1": "-1", "2": "2", "3": None}),
        ("3,2,unsure", {"2": "2", "1": None, "a": "unsure"}),
        ("5 stars,1 star,2-4 stars", {"1": "1 star", "2": None, "5": "5 stars"}),
        ("0,0.5,1", {"0.5": "0.5", "0": "0", "5": None}),
        ("calm,<b>tense", {"2": "<b>tense", "3": None}),
    ],
)
def test_digit_key_records_matching_class_or_nothing(
    screen, server_factory, tmp_path, classes, expected_by_keys
):
    screen.page.goto(f"{server_factory(classes=classes.split(','))}?rater=")
    expected = []
    for keys, label in expected_by_keys.items():
        screen.press_keys(len(expected), *keys)
        screen.page.clock.run_for(1000)
        if label:
            expected.append(label)
    screen.wait_for_item(len(expected))
    assert [row["label"] for row in read_label_rows(tmp_path)] == expected


def test_digit_after_ignored_minus_sign_is_ignored(screen, server_factory, tmp_path):
    screen.page.goto(f"{server_factory(classes=['-1', '0', '1'])}?rater=")
    screen.wait_for_item(0)
    screen.page.keyboard.press("-")
    screen.press_keys(0, "1")
    screen.page.clock.run_for(1000)
    screen.press_keys(0, "0")
    screen.wait_for_item(1)
    assert read_answers(tmp_path) == [(0, "0")]


def test_stale_tab_does_not_overwrite_answer(screen, server_factory, scores_path):
    screen.page.goto(f"{server_factory()}?rater=")
    screen.view_item(0)
    create_client(scores_path).put("sample/0/answer?label=neutral")
    screen.page.keyboard.press("1")
    expect(screen.message).to_contain_text("another tab")
    assert read_answers(scores_path.parent) == [(0, "neutral")]


def test_answer_to_terminated_server_is_reported_as_lost(screen, scores_path):
    with start_review_server(scores_path, "--classes", "-1,0,1") as (_, url):
        screen.page.goto(f"{url}label?rater=")
        screen.press_keys(0, "0")
        screen.view_item(1)
    screen.page.keyboard.press("1")
    expect(screen.message).to_contain_text("Your answer “1” was lost. cois review has stopped")
    assert read_answers(scores_path.parent) == [(0, "0")]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGSTOP")
def test_answer_to_unresponsive_server_times_out_and_can_be_retried(screen, scores_path):
    with start_review_server(scores_path) as (process, url):
        screen.page.goto(f"{url}label?rater=")
        screen.view_item(0)
        process.send_signal(signal.SIGSTOP)
        screen.page.keyboard.press("1")
        screen.page.clock.run_for(2000)
        expect(screen.message).to_contain_text("“negative” is not saved yet")
        screen.page.clock.run_for(6500)
        expect(screen.message).to_contain_text("treat it as lost")
        process.send_signal(signal.SIGCONT)
        screen.press_keys(0, "1")
        screen.wait_for_item(1)
        expect(screen.message).to_be_hidden()
    assert read_answers(scores_path.parent) == [(0, "negative")]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no pseudo-terminals")
def test_launched_page_requests_no_predictions(screen, tmp_path):
    urls = []
    screen.page.on("request", lambda request: urls.append(request.url))
    with launch_with_fake_browser(tmp_path) as (_, launch_url):
        screen.page.goto(launch_url)
        expect(screen.page.locator("#start")).to_be_visible()
    assert not [url for url in urls if "/rows" in url]


def test_text_is_requested_and_shown_only_on_demand(screen, server_factory, tmp_path):
    rows = [{"text": f"<b>{row['image']}"} | row for row in ROWS]
    page = screen.page
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(f"{server_factory(write_scores(tmp_path / 'posts.csv', rows))}?rater=")
    screen.wait_for_item(0)
    assert not [url for url in requested_urls if url.endswith("/text")]

    page.check("#show-text")
    expect(page.locator("#post-text")).to_have_text(f"<b>{SAMPLE_ORDER[0]}")
    screen.press_keys(0, "1")
    expect(page.locator("#post-text")).to_have_text(f"<b>{SAMPLE_ORDER[1]}")
