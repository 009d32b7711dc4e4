"""`cois push` and `hf://` models, with a hub on loopback."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from huggingface_hub import constants
from markdown_it import MarkdownIt
from safetensors.torch import load as load_tensors

from cois_lightning import UserError, load
from cois_lightning.cli import main
from cois_lightning.data.datasets.demo import generate_demo
from cois_lightning.report.model_card import render_model_card
from cois_lightning.runs.hub import HubReference
from cois_lightning.runs.saved_model import SavedModel
from tests.helpers.hub_server import Repository, serve_hub
from tests.helpers.images import make_photo
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.predict import read_csv_rows, write_numbered_photos
from tests.helpers.summaries import write_csv
from tests.helpers.training import RunFiles, train_run

NAME = "lab/mood"
REFERENCE = f"hf://{NAME}"
MODEL_FILES = {"model.json", "weights.safetensors", "hashes.safetensors"}
FORMAT_1_RUN = REPOSITORY_ROOT / "tests/fixtures/released/format1"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub. The working directory is a temporary one."""
    monkeypatch.chdir(tmp_path)
    with serve_hub(monkeypatch, tmp_path / "hub_cache") as server:
        yield server


@pytest.fixture
def run_directory(tmp_path):
    """A copy of a finished run of format 1."""
    return shutil.copytree(FORMAT_1_RUN, tmp_path / "study")


@pytest.fixture
def repository(hub, run_directory):
    """The repository after a push with the default options."""
    assert main(["push", "study", NAME]) == 0
    return hub.repositories[NAME]


def update_json(path, **entries):
    """Add or replace top-level entries of a JSON file."""
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def capture_error(capsys, *args):
    """Run a command, assert exit status 2, and return the error message."""
    capsys.readouterr()
    assert main(list(args)) == 2
    return capsys.readouterr().err.partition("Error: ")[2]


def run_summarize(*args):
    """Summarize scores.csv with a label for each image, and return the page."""
    images = [row["image"] for row in read_csv_rows("scores.csv")]
    labels = [(image, ("negative", "positive")[index % 2]) for index, image in enumerate(images)]
    write_csv("labels.csv", [("image", "label"), *labels])
    assert main(["summarize", "scores.csv", "--labels", "labels.csv", *args]) == 0
    return RunFiles("summary").read_text("summary.html")


def test_push_uploads_only_model_and_card_to_private_repository(hub, run_directory, capsys):
    (run_directory / "model/notes.txt").write_text("private")
    assert main(["push", "study", NAME]) == 0
    repository = hub.repositories[NAME]
    assert repository.private
    assert set(repository.files) == MODEL_FILES | {"README.md", ".gitattributes"}
    assert capsys.readouterr().out == f"{REFERENCE}@{repository.head}\n"


def test_hashes_are_sorted_and_replace_format_1_spectra(repository, run_directory):
    expected = SavedModel(run_directory).load_training_hashes()
    assert list(expected) != sorted(expected)
    sha256s = json.loads(repository.files["model.json"])["training_images"]
    assert sha256s == sorted(expected)
    tensors = load_tensors(repository.files["hashes.safetensors"])
    assert list(tensors) == ["hashes"]
    assert torch.equal(tensors["hashes"], torch.stack([expected[sha256] for sha256 in sha256s]))


@pytest.mark.parametrize(
    ("options", "is_private", "hash_count"),
    [("--public", False, 0), ("--public --hashes", False, 32), ("--no-hashes", True, 0)],
)
def test_options_select_visibility_and_hashes(hub, run_directory, options, is_private, hash_count):
    assert main(["push", "study", NAME, *options.split()]) == 0
    repository = hub.repositories[NAME]
    assert repository.private == is_private
    assert len(json.loads(repository.files["model.json"])["training_images"]) == hash_count
    assert len(load_tensors(repository.files["hashes.safetensors"])["hashes"]) == hash_count


def test_name_of_user_dataset_is_not_uploaded(hub, run_directory, tmp_path):
    update_json(run_directory / "model/model.json", trained_on="patients.csv")
    update_json(run_directory / "metrics.json", data="table", data_title="patients.csv")
    assert main(["push", str(run_directory), NAME]) == 0
    content = b"".join(hub.repositories[NAME].files.values())
    assert b"patients" not in content
    assert tmp_path.name.encode() not in content


@pytest.mark.parametrize(
    "location",
    ["/home/ann/words.txt", "C:\\words.txt", "study/split.csv", "http://127.0.0.1/w?key=1"],
)
def test_model_with_private_location_is_rejected(hub, run_directory, capsys, location):
    update_json(run_directory / "model/model.json", spec={"_target_": "my.Model", "file": location})
    assert "spec.file" in capture_error(capsys, "push", "study", NAME)
    assert not hub.requests


def test_dry_run_prints_card_without_requests(hub, run_directory, capsys):
    assert main(["push", "study", NAME, "--dry-run"]) == 0
    card, log_text = capsys.readouterr()
    assert not hub.requests
    assert "perceptual hash of 32 training images" in log_text
    assert "Training data: `demo`" in card
    assert "| accuracy (%) | 87.5 | 52.9 to 97.8 |" in card
    assert "| majority-class accuracy (%) | 50.0 |  |" in card


def test_card_of_model_without_its_run_has_no_metrics(hub, run_directory, capsys):
    shutil.copytree(run_directory / "model", run_directory / "other")
    assert main(["push", "study/other", NAME, "--dry-run"]) == 0
    assert "No test results" in capsys.readouterr().out


def test_user_text_stays_text_in_card():
    text = "`a`` <b>x</b> | [link](http://127.0.0.1) *y*\n---\nlicense: mit\n# z`"
    metadata = SavedModel(FORMAT_1_RUN).metadata
    metadata |= {"method": text, "trained_on": text, "classes": [text, "b"]}
    card = render_model_card(HubReference(NAME), metadata, {})
    _, front_matter, body = card.split("---\n")
    assert set(yaml.safe_load(front_matter)) == {"library_name", "pipeline_tag", "tags"}
    tokens = [child for token in MarkdownIt().parse(body) for child in token.children or ()]
    assert {token.type for token in tokens} == {"text", "code_inline"}
    assert [token.content for token in tokens].count(" ".join(text.split())) == 3


@pytest.mark.parametrize(
    ("is_private", "files", "options", "remedy"),
    [
        (False, {}, [], "Add --public"),
        (True, {}, ["--public"], "omit --public"),
        (True, {"README.md": b"text"}, [], "--overwrite"),
    ],
)
def test_conflicting_repository_is_unchanged(
    hub, run_directory, capsys, is_private, files, options, remedy
):
    repository = hub.repositories[NAME] = Repository(is_private).add_commit(files)
    assert remedy in capture_error(capsys, "push", "study", NAME, *options)
    assert len(repository.commits) == 1


def test_overwrite_retains_unrelated_files(hub, run_directory):
    files = {"README.md": b"text", "LICENSE": b"terms"}
    repository = hub.repositories[NAME] = Repository(True).add_commit(files)
    assert main(["push", "study", NAME, "--overwrite"]) == 0
    assert repository.files["README.md"].startswith(b"---")
    assert repository.files["LICENSE"] == b"terms"


def test_invalid_token_error_names_login(hub, run_directory, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert "hf auth login" in capture_error(capsys, "push", "study", NAME)


@pytest.mark.parametrize(
    ("reference", "expected_message"),
    [
        ("hf://mood", "hf://OWNER/NAME[@REVISION]"),
        ("hf://lab/mood@a/../b", "hf://OWNER/NAME[@REVISION]"),
        ("hf://lab/absent", "Check the name"),
        ("hf://lab/mood@v9", "revision doesn't exist"),
        ("hf://lab/mood", "has no model.json"),
    ],
)
def test_invalid_reference_is_rejected(hub, capsys, reference, expected_message):
    hub.repositories[NAME] = Repository(True).add_commit({"config.json": b"{}"})
    assert expected_message in capture_error(capsys, "fetch", "--model", reference)


def test_uncached_model_offline_names_fetch(hub, monkeypatch, capsys):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "cois fetch" in capture_error(capsys, "fetch", "--model", REFERENCE)


def test_fetched_model_predicts_offline_like_original(hub, repository, monkeypatch):
    repository.add_commit({"modeling.py": b""})
    assert main(["fetch", "--model", REFERENCE]) == 0
    downloaded_names = {Path(path).name for _, path in hub.requests if "/resolve/" in path}
    assert downloaded_names == MODEL_FILES
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    image = make_photo(0, 60, 40)
    (prediction,) = load(["study", Path(REFERENCE)], accelerator="cpu").predict(image)
    assert prediction.columns["mood_score"] == prediction.score


def test_branch_follows_new_commit_and_cached_commit_needs_no_request(hub, repository):
    first_commit = repository.head
    assert SavedModel(REFERENCE).metadata["trained_on"] == "demo"
    assert main(["push", "study", NAME, "--overwrite", "--dataset-name", "renamed"]) == 0
    assert SavedModel(REFERENCE).metadata["trained_on"] == "renamed"
    hub.requests.clear()
    assert SavedModel(f"{REFERENCE}@{first_commit}").metadata["trained_on"] == "demo"
    assert not hub.requests


def test_custom_code_requires_trust(repository):
    metadata = json.loads(repository.files["model.json"])
    metadata["spec"]["head"] = {"_target_": "my_module.Head"}
    repository.add_commit({"model.json": json.dumps(metadata).encode()})
    with pytest.raises(UserError, match="--trust"):
        load(REFERENCE)


@pytest.mark.slow
def test_scores_record_commit_that_summarize_does_not_download(hub, repository):
    write_numbered_photos("photos", 12)
    assert main(["predict", "photos", "--model", REFERENCE, "--out", "scores.csv"]) == 0
    pinned_reference = f"{REFERENCE}@{repository.head}"
    assert json.loads(Path(".scores.csv.cois").read_text())["load"]["run"] == [pinned_reference]
    hub.requests.clear()
    page = run_summarize()
    assert pinned_reference in page
    assert "may have trained" not in page

    shutil.rmtree("hub_cache")
    assert f"Add --model {pinned_reference}" in run_summarize()
    assert not hub.requests
    assert "may have trained" not in run_summarize("--model", pinned_reference)


def test_review_explains_with_downloaded_model(repository, monkeypatch):
    write_numbered_photos("photos", 1)
    assert main(["predict", "photos", "--model", REFERENCE, "--out", "scores.csv"]) == 0
    explainers = []
    monkeypatch.setattr(
        "cois_lightning.review.app.create_app",
        lambda _table, _session, explainer, *_: explainers.append(explainer),
    )
    monkeypatch.setattr("cois_lightning.review.server.serve_app", lambda *_, **__: None)
    assert main(["review", "scores.csv", "--model", REFERENCE]) == 0
    assert explainers[0].explain(Path("photos/1.png"), None)["same_model"]


@pytest.mark.slow
def test_detector_is_initialized_from_hub_model(hub, small_run):
    assert main(["push", str(small_run.directory), NAME]) == 0
    run = train_run("run", f"detector.init={REFERENCE}@main")
    assert REFERENCE in run.metrics["detector"]["start"]


def test_summarize_warns_about_withheld_hashes(hub, run_directory):
    assert main(["push", "study", NAME, "--no-hashes"]) == 0
    write_numbered_photos("photos", 12)
    assert main(["predict", "photos", "--model", REFERENCE, "--out", "scores.csv"]) == 0
    assert "without the hashes of its 32 training images" in run_summarize()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "excluded_count", "unchecked_count"), [("--hashes", 32, 0), ("--no-hashes", 0, 32)]
)
def test_evaluate_excludes_or_reports_training_images(
    hub, small_run, option, excluded_count, unchecked_count
):
    assert main(["push", str(small_run.directory), NAME, option]) == 0
    assert main(["evaluate", "--model", REFERENCE, "data=demo", "data.images=40", "out=run"]) == 0
    metrics = RunFiles("run").metrics
    assert metrics["seen_images"] == excluded_count
    assert metrics["unchecked_training_images"] == unchecked_count
    assert metrics["saved_model"]["source"] == f"{REFERENCE}@{hub.repositories[NAME].head}"


@pytest.mark.slow
def test_hub_model_reproduces_test_predictions(hub, small_run):
    assert main(["push", str(small_run.directory), NAME]) == 0
    root = generate_demo(40).root
    images = [root / row["image"] for row in small_run.read_table("predictions.csv")]
    actual = load(REFERENCE, accelerator="cpu").predict_proba(images)
    np.testing.assert_allclose(actual[:, 1], small_run.positive_probabilities, atol=1e-5)


def test_card_states_the_trials_of_a_search(run_directory, capsys):
    config_path = run_directory / ".hydra/config.yaml"
    config_path.write_text(config_path.read_text() + "search_trials: 7\n")
    assert main(["push", str(run_directory), NAME, "--dry-run"]) == 0
    assert "a search of 7 trials" in capsys.readouterr().out


def test_sweep_directory_is_rejected_with_its_runs(run_directory, tmp_path, capsys):
    message = capture_error(capsys, "push", str(tmp_path), NAME, "--dry-run")
    assert f"such as {run_directory}" in message
