"""`cois embed` and `Predictor.embed`, against the image encoder of transformers."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.preprocessing import normalize

from cois_lightning import load
from cois_lightning.cli import main
from cois_lightning.data.image_io import read_image, render_view
from cois_lightning.data.video_io import sample_frames
from cois_lightning.features import Pixels
from tests.helpers.videos import write_indexed_video


@pytest.fixture
def compute_reference(siglip):
    """A function from paths or PIL images to their unit embeddings by transformers."""
    network, _ = siglip

    @torch.no_grad()
    def embed_images(images):
        decoded = [read_image(Path(item)) if isinstance(item, str) else item for item in images]
        pixels = torch.stack([render_view(image, Pixels(64)) for image in decoded])
        return normalize(network.vision_model(pixels / 127.5 - 1).pooler_output.numpy())

    return embed_images


@pytest.fixture
def cois_embed(multitask_model):
    """A function that runs `cois embed` with the small SigLIP, and returns its status."""
    return lambda *args: main(["embed", *args, "--model", str(multitask_model)])


def test_every_format_has_embeddings_of_readable_files(cois_embed, compute_reference, mixed_paths):
    readable_paths = [path for path in mixed_paths if "broken" not in path]
    expected = compute_reference(readable_paths)
    readers = {
        "parquet": pl.read_parquet,
        "jsonl": pl.read_ndjson,
        "csv": lambda path: pd.read_csv(path, converters={"embedding": json.loads}),
    }
    for suffix, read_frame in readers.items():
        assert cois_embed("photos", "--out", f"embeddings.{suffix}") == 0
        frame = read_frame(f"embeddings.{suffix}")
        assert list(frame.columns) == ["image", "embedding"]
        assert frame["image"].to_list() == readable_paths
        assert np.array(frame["embedding"].to_list()) == pytest.approx(expected, abs=1e-4)


def test_embeddings_and_predictions_share_cache(
    cois_embed, multitask_model, photo_paths, encoder_calls
):
    predictor = load(multitask_model)
    predictor.predict(photo_paths[::2])
    assert cois_embed("photos", "--out", "embeddings.parquet") == 0
    predictor.predict(photo_paths)
    assert len(encoder_calls) == len(photo_paths)


def test_post_gets_mean_direction_of_its_images(cois_embed, compute_reference, photo_paths):
    Path("posts.csv").write_text(
        'id,image\n007,photos/00.png\n8,"photos/01.png|photos/02.png"\n9,photos/gone.png\n'
    )
    assert cois_embed("posts.csv", "--out", "embeddings.parquet") == 0
    frame = pl.read_parquet("embeddings.parquet")
    first, second, third = compute_reference(photo_paths[:3])
    expected = normalize([first, second + third])
    assert frame.columns == ["id", "image", "cois_image", "embedding", "error"]
    assert frame["id"].to_list() == ["007", "8", "9"]
    assert np.array(frame["embedding"][:2].to_list()) == pytest.approx(expected, abs=1e-4)
    assert frame["embedding"][2] is None
    assert frame["error"].is_null().to_list() == [True, True, False]


def test_predictor_embeds_images_and_videos_and_gives_nan_for_errors(
    multitask_model, compute_reference, photo_paths
):
    write_indexed_video(Path("clip.mp4"), 20)
    image = read_image(Path(photo_paths[0]))
    actual = load(multitask_model).embed([image, "missing.png", "clip.mp4"])
    frames = [frame for _, frame in sample_frames(Path("clip.mp4"))]
    video_vector = normalize(compute_reference(frames).mean(axis=0, keepdims=True))[0]
    assert actual[0] == pytest.approx(compute_reference([image])[0], abs=1e-4)
    assert np.isnan(actual[1]).all()
    assert actual[2] == pytest.approx(video_vector, abs=1e-4)


def test_trained_encoder_with_regions_has_unit_embeddings(small_run, photo_paths):
    predictor = load(small_run.directory)
    actual = predictor.embed("photos")
    assert actual.shape == (len(photo_paths), predictor.model.encoder.width)
    assert np.linalg.norm(actual, axis=1) == pytest.approx(1, abs=1e-5)


def test_only_unedited_output_is_replaced(cois_embed, photo_paths, capsys):
    assert cois_embed(photo_paths[0], "--out", "embeddings.csv") == 0
    assert cois_embed(photo_paths[1], "--out", "embeddings.csv") == 0
    Path("embeddings.csv").write_text("edited")
    assert cois_embed(photo_paths[0], "--out", "embeddings.csv") == 2
    assert "Name another --out" in capsys.readouterr().err
    assert Path("embeddings.csv").read_text() == "edited"


def test_nothing_is_written_if_no_image_is_readable(cois_embed, mixed_paths, capsys):
    assert cois_embed("photos/broken.jpg", "--out", "embeddings.parquet") == 2
    assert "No image could be read" in capsys.readouterr().err
    assert not Path("embeddings.parquet").exists()
