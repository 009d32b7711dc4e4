"""The browse screen's search by phrase and by image."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics.pairwise import cosine_similarity

import cois_lightning
from cois_lightning.cli import main
from cois_lightning.models.weights import Weights
from cois_lightning.review.background_task import BackgroundTask, Progress, TaskPendingError
from tests.helpers.models import SIGLIP_VOCABULARY
from tests.helpers.predict import enter_photo_project
from tests.helpers.review import (
    create_client,
    export_rows,
    fetch_view,
    make_scored_rows,
    write_embeddings,
    write_post_scores,
    write_scores,
)


@pytest.fixture
def photo_paths(multitask_model, tmp_path, monkeypatch):
    """The paths of 12 images, which the small SigLIP has scored into scored.csv."""
    paths = enter_photo_project(tmp_path, monkeypatch)
    assert main(["predict", "photos", "--model", str(multitask_model), "--out", "scored.csv"]) == 0
    return paths


@pytest.fixture
def text_predictor(multitask_model, siglip, monkeypatch):
    """The predictor that review loads, whose weights count as published and have a text encoder."""
    predictor = cois_lightning.load(multitask_model)
    predictor.model.encoder.weights = Weights(siglip[1])
    monkeypatch.setattr(cois_lightning, "load", lambda **_: predictor, raising=False)
    return predictor


def get_row_indices(view):
    """Return the row index of each card of `view`."""
    return [card["row"] for card in view["cards"]]


def test_similar_rows_are_ranked_among_filtered_rows(tmp_path):
    rows = make_scored_rows(90)
    embeddings_path = tmp_path / "embeddings.parquet"
    # The file has another order than the table, and lacks the last row.
    vectors = write_embeddings(embeddings_path, [row["image"] for row in rows[88::-1]])[::-1]
    client = create_client(
        write_scores(tmp_path / "scored.csv", rows), embeddings_path=embeddings_path
    )
    similarities = cosine_similarity(vectors)[5]
    expected = [index for index in np.argsort(-similarities) if rows[index]["account"] == "Ana"]
    query = {"similar": 5, "filters": json.dumps([[1, "is", "Ana"]])}

    view = fetch_view(client, **query)
    assert get_row_indices(view) == expected
    actual_similarities = [card["similarity"] for card in view["cards"]]
    assert actual_similarities == pytest.approx(similarities[expected], abs=1e-5)
    assert "without an embedding: 1." in view["search_caveat"]
    assert [row["id"] for row in export_rows(client, **query)] == [rows[i]["id"] for i in expected]
    assert "Row 90 has no embedding" in fetch_view(client, similar=89)["error"]


def test_post_matches_embeddings_of_its_files_by_absolute_path(tmp_path):
    embeddings_path = tmp_path / "embeddings.parquet"
    write_embeddings(embeddings_path, [str(tmp_path / f"photos/{index}.png") for index in range(3)])
    client = create_client(write_post_scores(tmp_path), embeddings_path=embeddings_path)
    assert fetch_view(client, similar=0)["cards"][0]["similarity"] == pytest.approx(1)


def test_embeddings_of_other_images_are_rejected(tmp_path):
    embeddings_path = tmp_path / "embeddings.parquet"
    write_embeddings(embeddings_path, [f"other/{index}.png" for index in range(3)])
    client = create_client(write_post_scores(tmp_path), embeddings_path=embeddings_path)
    assert "none of this table's images" in fetch_view(client, similar=0)["error"]


def test_phrase_ranks_cached_embeddings_as_transformers_does(
    photo_paths, text_predictor, siglip, encoder_calls
):
    token_ids = torch.zeros(1, 64, dtype=torch.long)
    token_ids[0, :2] = torch.tensor([SIGLIP_VOCABULARY.index(word) for word in ("sad", "storm")])
    text_vector = siglip[0].text_model(token_ids).pooler_output.detach()
    expected = cosine_similarity(text_vector, text_predictor.embed(photo_paths))[0]

    view = fetch_view(create_client(Path("scored.csv")), search="Sad  storm")
    assert get_row_indices(view) == np.argsort(-expected).tolist()
    assert view["cards"][0]["similarity"] == pytest.approx(expected.max(), abs=1e-4)
    assert not encoder_calls


def test_model_without_text_encoder_searches_only_by_image(photo_paths):
    client = create_client(Path("scored.csv"))
    assert "has no text encoder" in fetch_view(client, search="storm")["error"]
    assert get_row_indices(fetch_view(client, similar=3))[0] == 3


def test_missing_embeddings_are_reported_until_cached(photo_paths, multitask_model, monkeypatch):
    monkeypatch.setenv("COIS_CACHE", str(Path("empty_cache").absolute()))
    client = create_client(Path("scored.csv"))
    assert "cois embed" in fetch_view(client, similar=0)["error"]
    cois_lightning.load(multitask_model).embed(photo_paths[:5])
    view = fetch_view(client, similar=0)
    assert view["count"] == 5
    assert "without an embedding: 7." in view["search_caveat"]


def test_phrase_is_rejected_for_file_of_another_encoder(photo_paths, multitask_model, request):
    assert main(["embed", "photos", "--model", str(multitask_model), "--out", "e.parquet"]) == 0
    request.getfixturevalue("text_predictor")
    client = create_client(Path("scored.csv"), embeddings_path=Path("e.parquet"))
    assert fetch_view(client, similar=0)["count"] == 12
    assert "another encoder" in fetch_view(client, search="storm")["error"]


def test_pending_task_reports_its_progress():
    has_reported = threading.Event()
    may_finish = threading.Event()

    def compute_result(report_progress):
        report_progress(Progress("Reading", 1, 2))
        has_reported.set()
        return may_finish.wait(30)

    task = BackgroundTask(compute_result)
    with pytest.raises(TaskPendingError):
        task.get_result()
    assert has_reported.wait(30)
    with pytest.raises(TaskPendingError) as exception_info:
        task.get_result()
    may_finish.set()
    assert exception_info.value.progress == ("Reading", 1, 2)
