"""A row with several images is one card, and one item of the sample."""

import pytest

from cois_lightning.review.explainer import Explainer
from tests.helpers.review import (
    BASE_IMAGE_WIDTH,
    compute_sample_order,
    create_client,
    decode_image,
    put_answer,
    read_label_rows,
    write_post_scores,
    write_scores,
)


def test_post_is_one_sample_item_with_unchanged_image_cell(tmp_path):
    cells = ["photos/a.png", '["photos/a.png", "photos/é, b.png"]', '["c.png", "d.png"]']
    rows = [{"image": cell, "prediction": "yes"} for cell in cells * 2]
    client = create_client(write_scores(tmp_path / "scored.csv", rows), classes=["yes", "no"])
    for index in range(3):
        progress = put_answer(client, index, "yes").json()
    assert progress["sample"] == 3
    assert progress["labeled"] == 3
    assert [row["image"] for row in read_label_rows(tmp_path)] == compute_sample_order(rows)


@pytest.mark.parametrize("prefix", ["rows/0", "sample/0"])
def test_every_image_of_post_is_served(tmp_path, prefix):
    client = create_client(write_post_scores(tmp_path))
    for index in range(3):
        image = decode_image(client.get(f"{prefix}/images/{index}"))
        assert image.width == BASE_IMAGE_WIDTH + index
    assert client.get(f"{prefix}/images/3").status_code == 404


def test_requested_image_of_post_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(Explainer, "explain", lambda self, path, output_name: path.name)
    client = create_client(write_post_scores(tmp_path))
    assert client.get("rows/0/images/2/explanation").json() == "2.png"


@pytest.mark.parametrize(("scored_count", "expected"), [(2, [1, 2]), (3, [0, 1, 2])])
def test_item_omits_only_images_that_were_unreadable_when_scored(tmp_path, scored_count, expected):
    client = create_client(write_post_scores(tmp_path, scored_count))
    (tmp_path / "photos/0.png").write_text("corrupt")
    assert client.get("sample/0").json()["images"] == expected


def test_cover_is_first_readable_image(tmp_path):
    client = create_client(write_post_scores(tmp_path, scored_count=2))
    (tmp_path / "photos/0.png").write_text("corrupt")
    assert decode_image(client.get("rows/0/cover")).width == BASE_IMAGE_WIDTH + 1
