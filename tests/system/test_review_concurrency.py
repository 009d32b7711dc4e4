"""Several `cois review` processes write to one labels file."""

from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.helpers.review import (
    compute_sample_order,
    make_scored_rows,
    put_answer,
    read_label_rows,
    start_review_server,
    write_scores,
)

ROWS = make_scored_rows(30)
SAMPLE_ORDER = compute_sample_order(ROWS)


def label_items(url, rater, item_count):
    """Label the first `item_count` items, and return (image, rater) for each accepted answer."""
    acknowledged = []
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        for index in range(item_count):
            if put_answer(client, index, "neutral", rater).is_success:
                acknowledged.append((SAMPLE_ORDER[index], rater))
    return acknowledged


def test_acknowledged_answers_survive_concurrent_writes_and_sigkill(tmp_path):
    scores_path = write_scores(tmp_path / "scored.csv", ROWS)
    with (
        start_review_server(scores_path) as (_, first_url),
        start_review_server(scores_path) as (_, second_url),
        start_review_server(scores_path) as (third_process, third_url),
        ThreadPoolExecutor(2) as pool,
    ):
        futures = [pool.submit(label_items, url, "Ana", 30) for url in (first_url, second_url)]
        acknowledged = label_items(third_url, "Bo", 15)
        third_process.kill()
        for future in futures:
            acknowledged += future.result()
    assert len(acknowledged) == 45
    actual = [(row["image"], row["rater"]) for row in read_label_rows(tmp_path)]
    assert sorted(actual) == sorted(acknowledged)
