"""Training on several devices and nodes, simulated by CPU processes on loopback."""

from functools import partial

import pytest
import torch

from cois_lightning.data.datasets.demo import generate_demo
from tests.helpers.forkserver import fork_cli, get_forkserver_context, join_process
from tests.helpers.ports import find_free_port
from tests.helpers.training import SMALL_DEMO_OVERRIDES, RunFiles, train_run

TWO_FOLD_OVERRIDES = ("split=kfold", "split.folds=2", "checkpoint_minutes=0")


@pytest.fixture(scope="module")
def two_device_run(tmp_path_factory):
    """A run of both stages and two folds, in two spawned processes and from a cold cache."""
    directory = tmp_path_factory.mktemp("two_device_run")
    return train_run(directory, *TWO_FOLD_OVERRIDES, "trainer.devices=2", "cache=false")


@pytest.fixture
def forked_ranks(monkeypatch):
    """Start the ranks from the fork server, which saves each the import of torch."""
    start_method = get_forkserver_context().get_start_method()
    start_ranks = partial(torch.multiprocessing.start_processes, start_method=start_method)
    monkeypatch.setattr(torch.multiprocessing, "spawn", start_ranks)


def train_on_two_nodes(directory, *overrides, cache_roots):
    """Train into `directory`/run, and return the exit status and the output of each node."""
    args = ["train", *SMALL_DEMO_OVERRIDES, *overrides, "trainer.num_nodes=2"]
    args.append(f"out={directory / 'run'}")
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    processes_by_log = {}
    for rank, cache_root in enumerate(cache_roots):
        log_path = directory / f"node{rank}.log"
        environment = rendezvous | {"NODE_RANK": str(rank), "COIS_CACHE": str(cache_root)}
        processes_by_log[log_path] = fork_cli(args, log_path, **environment)
    try:
        return [
            (join_process(process), log_path.read_text(encoding="utf-8"))
            for log_path, process in processes_by_log.items()
        ]
    finally:
        for process in processes_by_log.values():
            process.kill()


def test_two_devices_predict_every_image_once_from_cold_cache(two_device_run):
    images = [row["image"] for row in two_device_run.read_table("predictions.csv")]
    assert sorted(images) == generate_demo(40).images


def test_two_devices_match_one_device_for_fixed_model(tmp_path, forked_ranks):
    overrides = (
        "data.images=54",
        "recipe.lr=0",
        "recipe.head_lr=0",
        "head._target_=tests.helpers.models.RandomHead",
        "~head.dropout",
    )
    expected = train_run(tmp_path / "one", *overrides)
    actual = train_run(tmp_path / "two", *overrides, "trainer.devices=2")
    assert len(expected.positive_probabilities) == 10
    assert len(set(expected.positive_probabilities)) == 10
    assert actual.read_text("predictions.csv") == expected.read_text("predictions.csv")
    assert actual.metrics["processes"] == 2


def test_two_nodes_with_shared_cold_cache_match_two_devices(two_device_run, tmp_path):
    cache_roots = [tmp_path / "cache"] * 2
    outcomes = train_on_two_nodes(tmp_path, *TWO_FOLD_OVERRIDES, cache_roots=cache_roots)
    for status, output in outcomes:
        assert status == 0, output
    run = RunFiles(tmp_path / "run")
    assert run.metrics["processes"] == 2
    expected = two_device_run.positive_probabilities
    assert run.positive_probabilities == pytest.approx(expected, abs=1e-4)


def test_nodes_without_shared_cache_are_rejected(tmp_path):
    cache_roots = [tmp_path / "first_cache", tmp_path / "second_cache"]
    outcomes = train_on_two_nodes(tmp_path, "model=transfer", cache_roots=cache_roots)
    for status, output in outcomes:
        assert status == 2, output
        assert "must be on a shared disk" in output
