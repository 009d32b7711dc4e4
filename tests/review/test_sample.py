"""The labeling sample depends only on the seed and the image cells."""

import hashlib
import json
import random

import pytest

from cois_lightning.inference.score_files.reader import ScoresReader
from cois_lightning.review.sample import LabelingSample
from cois_lightning.review.scores_table import ScoresTable
from cois_lightning.storage import batches
from tests.helpers.review import (
    BASE_IMAGE_WIDTH,
    compute_sample_order,
    create_client,
    decode_image,
    make_error_row,
    make_scored_rows,
    put_answer,
    read_label_rows,
    write_scores,
)


@pytest.mark.parametrize("seed", range(4))
def test_sample_ignores_row_order_shards_duplicates_and_errors(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(batches, "_BATCH_SIZE", 7)
    rows = make_scored_rows(60)
    reposts = [row | {"id": str(index)} for index, row in enumerate(rows[50:] * 5)]
    rows = [*map(make_error_row, rows[:20]), *rows[20:], *reposts]
    random.Random(seed).shuffle(rows)
    shard_count = seed + 1
    shard_paths = [
        write_scores(tmp_path / f"{index}.csv", rows[index::shard_count])
        for index in range(shard_count)
    ]
    client = create_client(*shard_paths, seed=seed, sample_size=8)

    for index in range(8):
        progress = put_answer(client, index, "neutral").json()
    assert progress["next"] == []
    assert put_answer(client, 8, "neutral").status_code == 400
    expected_images = compute_sample_order(rows, seed)[:8]
    expected_rows = [{"image": image, "label": "neutral"} for image in expected_images]
    assert read_label_rows(tmp_path) == expected_rows


def test_label_screen_reveals_no_prediction_or_file_name(tmp_path):
    rows = make_scored_rows(6)
    other_rows = make_scored_rows(6, seed=1)[::-1]
    client = create_client(write_scores(tmp_path / "a.csv", rows, with_images=True))
    other_client = create_client(write_scores(tmp_path / "b.csv", other_rows))
    sample_order = compute_sample_order(rows)
    (tmp_path / sample_order[5]).unlink()  # its error response must not name it either
    image_routes = [f"sample/{index}/images/0" for index in range(6)]

    for route in ["label", "sample", *image_routes]:
        response = client.get(route)
        other_response = other_client.get(route)
        assert response.content == other_response.content
        assert response.headers == other_response.headers
        assert b"photos" not in response.content
    widths = [decode_image(client.get(route)).width for route in image_routes[:5]]
    assert [f"photos/{width - BASE_IMAGE_WIDTH}.png" for width in widths] == sample_order[:5]


@pytest.mark.parametrize("template", ["caf\udce9/{}.png", "photos\\{}.png"])
def test_sample_hashes_original_bytes_with_forward_slashes(tmp_path, template):
    def compute_hash(image):
        text = f"0:{image}".replace("\\", "/")
        return hashlib.sha256(text.encode(errors="surrogateescape")).digest()

    images = [template.format(index) for index in range(12)]
    lines = [json.dumps({"image": image, "prediction": "yes"}) + "\n" for image in images]
    scores_path = tmp_path / "scored.jsonl"
    scores_path.write_text("".join(lines))

    expected = sorted(images, key=compute_hash)[:5]
    actual = LabelingSample(ScoresTable(ScoresReader([scores_path])), size=5, seed=0).images
    assert actual == [image.encode(errors="backslashreplace").decode() for image in expected]
