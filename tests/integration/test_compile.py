"""When the training step is compiled, and what compilation preserves."""

import pytest
import torch

from cois_lightning.tasks.base import Task
from cois_lightning.training.compilation import should_compile
from tests.helpers.training import train_run


@pytest.mark.slow
def test_classifier_compiles_once_for_all_folds_and_matches_eager_run(tmp_path, monkeypatch):
    graphs = []
    torch_compile = torch.compile

    def record_graph(graph, _example_inputs):
        graphs.append(graph)
        return graph

    def compile_with_recording_backend(function, mode, **options):
        return torch_compile(function, backend=record_graph, fullgraph=True, **options)

    overrides = ("split=kfold", "split.folds=2", "split.val=0.2", "augment=paper")
    eager_run = train_run(tmp_path / "eager", *overrides)
    monkeypatch.setattr(torch, "compile", compile_with_recording_backend)
    compiled_run = train_run(tmp_path / "compiled", *overrides, "compile=true")
    assert len(graphs) == 1
    assert compiled_run.metrics["compiled"]
    assert not eager_run.metrics["compiled"]
    expected = eager_run.positive_probabilities
    assert compiled_run.positive_probabilities == pytest.approx(expected, abs=1e-5)


def test_only_long_gpu_run_is_compiled(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr("cois_lightning.training.compilation.find_spec", lambda name: name)
    steps_per_fold = 100 * 29
    assert should_compile(5 * steps_per_fold, torch.device("cuda"))
    assert not should_compile(steps_per_fold, torch.device("cuda"))
    assert not should_compile(10**6, torch.device("cpu"))


@pytest.mark.slow
def test_compile_decision_uses_actual_step_count(tmp_path, monkeypatch):
    planned_step_counts = []
    actual_step_count = 0
    training_step = Task.training_step

    def record_planned_steps(step_count, _device):
        planned_step_counts.append(step_count)
        return False

    def count_training_step(*args):
        nonlocal actual_step_count
        actual_step_count += 1
        return training_step(*args)

    monkeypatch.setattr("cois_lightning.training.plan.should_compile", record_planned_steps)
    monkeypatch.setattr(Task, "training_step", count_training_step)
    overrides = ("model=transfer", "split=kfold", "split.folds=2", "recipe.batch_size=7")
    train_run(tmp_path / "fine_tuned", *overrides)
    assert planned_step_counts == [12]
    assert actual_step_count == 12

    train_run(tmp_path / "frozen", *overrides, "recipe.train_from=none")
    assert planned_step_counts[1] == 0
