"""Generate scores files, serve them with the review app, and record labels through its API."""

import csv
import hashlib
import io
import json
import os
import random
import shlex
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import polars as pl
from PIL import Image
from starlette.testclient import TestClient

from cois_lightning.cli import main
from cois_lightning.inference.embeddings_file import EmbeddingsReader
from cois_lightning.inference.score_files.reader import ScoresReader
from cois_lightning.review import server
from cois_lightning.review.app import create_app
from cois_lightning.review.explainer import Explainer
from cois_lightning.review.labeling_session import LabelingSession
from cois_lightning.review.model_loader import ModelLoader
from cois_lightning.review.next_commands import Invocation
from cois_lightning.review.post_columns import find_post_columns
from cois_lightning.review.scores_table import ScoresTable
from cois_lightning.review.search import ImageSearch
from cois_lightning.review.server import TokenAuthMiddleware
from tests.helpers.images import make_photo
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.processes import start_cli, wait_until

CLASSES = ["negative", "neutral", "positive"]
# A spreadsheet formula and an HTML tag, which exports and pages must escape.
UNSAFE_CELL = "=1+1<img src=x onerror=\"document.title='run'\">"
# The generated image photos/N.png is N pixels wider than this, so its width identifies it.
BASE_IMAGE_WIDTH = 64
# The labels file, its history and its lock.
LABEL_FILE_NAMES = ("labels.csv", ".labels.csv.review", ".labels.csv.lock")


def make_scored_rows(row_count, seed=0):
    """Return the rows of a scored table of posts.

    The input table has a column `score`, so the model's score is in `cois_score`.
    """
    rng = random.Random(seed)
    rows = []
    for index in range(row_count):
        score = round(rng.uniform(-1, 1), rng.choice([1, 4]))
        user_columns = {
            "id": str(10**18 + index),
            "account": rng.choice(["Ana", "bo", "Émile", "", UNSAFE_CELL]),
            "date": f"2024-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
            "score": rng.choice([str(rng.randint(-5, 3000))] * 9 + [""]),
        }
        output_columns = {
            "image": f"photos/{index}.png",
            "prediction": _classify_score(score),
            "cois_score": str(score),
            "p_negative": "0.25",
            "p_neutral": "0.25",
            "p_positive": "0.5",
            "arousal": str(round(rng.random(), 2)),
            "error": "",
        }
        rows.append(user_columns | output_columns)
    return rows


def _classify_score(score):
    """Return the class of a score in [-1, 1]."""
    if score > 0.3:
        return "positive"
    return "neutral" if score > -0.3 else "negative"


def make_error_row(row):
    """Return a copy of `row` that has an error instead of the model's outputs."""
    column_names = list(row)
    output_names = column_names[column_names.index("prediction") :]
    return row | dict.fromkeys(output_names, "") | {"error": "It is missing."}


def write_scores(path, rows, with_images=False):
    """Write `rows` as CSV, and their images if `with_images` is true. Return `path`."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    (path.parent / "photos").mkdir(exist_ok=True)
    if with_images:
        _write_images(path.parent, [row["image"] for row in rows])
    return path


def write_post_scores(directory, scored_count=3):
    """Write a scores file of one post with three images, of which `scored_count` were scored."""
    image_names = [f"photos/{index}.png" for index in range(3)]
    row = {
        "image": json.dumps(image_names),
        "prediction": "positive",
        "score": "0.5",
        "p_negative": 0,
        "p_neutral": 0,
        "p_positive": 1,
        "image_count": scored_count,
        "error": "" if scored_count == len(image_names) else "Damaged.",
    }
    path = write_scores(directory / "scored.csv", [row])
    _write_images(directory, image_names)
    return path


def _write_images(directory, image_names):
    """Write an image for each name, whose width is `BASE_IMAGE_WIDTH` plus its index."""
    for index, image_name in enumerate(image_names):
        make_photo(index, BASE_IMAGE_WIDTH + index, 48).save(directory / image_name)


def create_client(*scores_paths, date_order=None, embeddings_path=None, **settings):
    """Return an in-process client of the review app, whose labels.csv is beside the scores.

    Args:
        *scores_paths: The scores file, or its shards.
        date_order: The value of `--dates`.
        embeddings_path: The value of `--embeddings`.
        **settings: Keyword arguments of `LabelingSession`.
    """
    reader = ScoresReader(scores_paths)
    table = ScoresTable(reader, date_order)
    labels_path = scores_paths[0].with_name("labels.csv")
    session = LabelingSession(table, labels_path, **settings)
    model = ModelLoader(reader.metadata, model_path=None, trust=False)
    search = ImageSearch(table, model, embeddings_path and EmbeddingsReader(embeddings_path))
    invocation = Invocation(scores_paths, labels_path)
    app = create_app(table, session, Explainer(model), search, invocation, find_post_columns(table))
    return _wrap_app(app)


def create_cli_client(monkeypatch, *args):
    """Return an in-process client of the app that `cois review` creates from `args`."""
    apps = []
    monkeypatch.setattr(server, "serve_app", lambda app, *_, **__: apps.append(app))
    assert main(["review", *map(str, args)]) == 0
    return _wrap_app(apps[0])


def _wrap_app(app):
    """Return a client of `app`, behind the token middleware."""
    return TestClient(TokenAuthMiddleware(app, "token"), base_url="http://127.0.0.1:8000/token/")


def fetch_view(client, **query):
    """Return the body of /rows, repeating the request while a search is loading."""
    while (response := client.get("rows", params=query)).status_code == 202:
        pass
    return response.json()


def write_embeddings(path, images, width=8):
    """Write a random unit vector for each of `images`, and return them as `(images, width)`."""
    vectors = np.random.default_rng(0).normal(size=(len(images), width))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    pl.DataFrame({"image": images, "embedding": vectors.tolist()}).write_parquet(path)
    return vectors


@contextmanager
def start_review_server(*args):
    """Run `cois review` in a child process. Yield the process and the browse screen's URL."""
    with start_cli("review", *map(str, args)) as process:
        try:
            assert "encoding utf-8" in process.stdout.readline()
            line = process.stdout.readline()
            assert line.startswith("Browse: "), line
            yield process, line.split()[1]
        finally:
            process.kill()


@contextmanager
def launch_with_fake_browser(directory):
    """Run `cois review` on a pseudo-terminal. Yield the printed URL and the browser's URL."""
    import pty

    args_path = directory / "args.txt"
    browser_path = directory / "browser"
    browser_path.write_text(f'#!/bin/sh\necho "$@" > {shlex.quote(str(args_path))}\n')
    browser_path.chmod(0o755)
    scores_path = write_scores(directory / "scored.csv", make_scored_rows(3), with_images=True)
    controller, terminal = pty.openpty()
    command = [sys.executable, "-m", "cois_lightning", "review", scores_path]
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT), "BROWSER": str(browser_path)}
    with (
        subprocess.Popen(command, stdout=terminal, env=environment) as process,
        os.fdopen(controller) as output,
        os.fdopen(terminal),
    ):
        try:
            args = wait_until(lambda: args_path.exists() and args_path.read_text(), process)
            yield output.readline().split()[1], args.strip()
        finally:
            process.kill()


def export_rows(client, **query):
    """Return the rows of the browse screen's CSV export, as dictionaries."""
    text = client.get("export", params=query).content.decode("utf-8-sig")
    return list(csv.DictReader(io.StringIO(text, newline="")))


def decode_image(response):
    """Return the body of `response` as a PIL image."""
    return Image.open(io.BytesIO(response.content))


def compute_sample_order(rows, seed=0):
    """Return the distinct scored image cells in the sampling order that the manual defines."""
    images = {row["image"] for row in rows if row["prediction"]}
    return sorted(images, key=lambda image: hashlib.sha256(f"{seed}:{image}".encode()).hexdigest())


def put_answer(client, item_index, label, rater="", previous_label=None):
    """Record `label` for an item of the sample, or a skip if it is None. Return the response."""
    query = {"rater": rater}
    if label:
        query["label"] = label
    if previous_label:
        query["previous"] = previous_label
    return client.put(f"sample/{item_index}/answer", params=query)


def undo_answer(client, item_index, rater=""):
    """Undo the answer for an item of the sample, and return the response."""
    return client.delete(f"sample/{item_index}/answer", params={"rater": rater})


def read_label_rows(directory):
    """Return the rows of labels.csv in `directory`, as dictionaries."""
    with (directory / "labels.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
