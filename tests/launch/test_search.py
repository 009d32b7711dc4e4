"""An Optuna search optimizes a validation metric, resumes, and prints how to rerun its result."""

import json
import shlex
from types import SimpleNamespace

import pytest
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins

from cois_lightning.cli import main
from cois_lightning.errors import UserError
from tests.helpers.training import SMALL_DEMO_OVERRIDES, RunFiles

pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")

OPTUNA_OVERRIDES = ("-m", "hydra/sweeper=optuna")
FAILING_LR = 9.0


class InlineProcess:
    """A `multiprocessing.Process` that calls its target in this process."""

    exitcode = 0

    def __init__(self, target, args):
        self.start = lambda: target(*args)

    def join(self):
        """Return at once, since `start` has run the target."""


@pytest.fixture(autouse=True)
def run_jobs_inline(monkeypatch):
    """Run the jobs of a sweep in this process, which has imported torch already."""
    module = "cois_lightning.launch.sweep"
    context = SimpleNamespace(Process=InlineProcess)
    monkeypatch.setattr(f"{module}._get_process_context", lambda: context)
    monkeypatch.setattr(f"{module}.exit_with_parent", lambda: None)
    monkeypatch.setattr(f"{module}.terminate_processes", lambda processes: None)


@pytest.fixture
def trained_configs(monkeypatch):
    """The configurations of the mocked runs, whose validation metrics all equal `recipe.lr`."""
    configs = []

    def run_mock_job(config, run_directory, hydra_files):
        if run_directory.is_finished:
            return
        configs.append(config)
        lr = config.recipe.lr
        if lr == FAILING_LR:
            raise UserError("Training diverged.")
        validation = {"log_loss": lr, "accuracy": lr}
        metrics = {"data_digest": "", "fold_count": 1, "log_loss": -lr, "validation": validation}
        run_directory.path.mkdir(parents=True, exist_ok=True)
        run_directory.metrics_path.write_text(json.dumps(metrics))

    monkeypatch.setattr("cois_lightning.launch.job.run_job", run_mock_job)
    monkeypatch.setattr("cois_lightning.launch.hydra_main.print_results", lambda metrics: None)
    return configs


def run_search(directory, trial_count, *overrides):
    """Run a search into `directory`, and return its exit status."""
    trials_override = f"hydra.sweeper.n_trials={trial_count}"
    return main(["train", *OPTUNA_OVERRIDES, trials_override, *overrides, f"out={directory}"])


def parse_printed_commands(output):
    """Return the arguments after `cois` of each command in `output`."""
    return [shlex.split(line)[1:] for line in output.splitlines() if line.startswith("  cois ")]


@pytest.mark.slow
def test_shipped_search_and_its_rerun_are_reported_with_trial_count(tmp_path, capsys):
    overrides = (*SMALL_DEMO_OVERRIDES, "model=transfer", "recipe.epochs=1")
    search_overrides = ("search=optimizer", "hydra.sweeper.n_trials=2")
    assert main(["train", *overrides, *search_overrides, f"out={tmp_path / 'a search'}"]) == 0
    output = capsys.readouterr().out
    assert "accuracy" not in output
    trials = [RunFiles(path.parent) for path in tmp_path.glob("a search/*/metrics.json")]
    best_trial = min(trials, key=lambda trial: trial.metrics["validation"]["log_loss"])
    assert f"in {best_trial.directory}\n" in output

    train_arguments, report_arguments = parse_printed_commands(output)
    assert main(train_arguments) == 0
    assert main([*report_arguments, "--out", str(tmp_path / "report")]) == 0
    (row,) = RunFiles(tmp_path / "report").read_table("table.csv")
    best_config = yaml.safe_load(best_trial.read_text(".hydra/config.yaml"))
    assert f"recipe.lr={best_config['recipe']['lr']}" in row["settings"].split()
    assert (row["seeds"], row["search_trials"]) == ("3", "2")


@pytest.mark.slow
def test_repeated_search_runs_only_new_trials(trained_configs, tmp_path, capsys):
    assert run_search(tmp_path, 2, "recipe.lr=interval(0.1,0.9)") == 0
    assert run_search(tmp_path, 3, "recipe.lr=interval(0.1,0.9)") == 0
    assert len(trained_configs) == 3
    lowest_lr = min(config.recipe.lr for config in trained_configs)
    assert f"Best of 3 trials: recipe.lr={lowest_lr}\n" in capsys.readouterr().out


def test_search_maximizes_accuracy_despite_failed_and_repeated_trials(
    trained_configs, tmp_path, capsys
):
    assert run_search(tmp_path, 12, f"recipe.lr=0.1,0.2,{FAILING_LR}", "objective=accuracy") == 0
    assert sorted(config.recipe.lr for config in trained_configs) == [0.1, 0.2, FAILING_LR]
    output = capsys.readouterr().out
    assert "FAILED  recipe.lr=9.0: Training diverged." in output
    assert "Best of 2 trials: recipe.lr=0.2\n" in output
    assert yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())["best_value"] == 0.2


def test_search_without_finished_trial_fails(trained_configs, tmp_path, capsys):
    assert run_search(tmp_path, 1, f"recipe.lr=choice({FAILING_LR})") == 2
    assert "All 1 trials failed" in capsys.readouterr().err
    assert not (tmp_path / "optimization_results.yaml").exists()


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (["objective=test/accuracy"], "is a test metric"),
        (["objective=auc", "hydra.sweeper.direction=minimize"], "better when higher"),
        (
            [
                "+metrics.kappa._target_=torchmetrics.CohenKappa",
                "objective=kappa",
                "hydra.sweeper.direction=minimize",
            ],
            "better when higher",
        ),
        (["split.seed=0,1"], "varies split.seed"),
    ],
    ids=["test_metric", "direction", "custom_direction", "split"],
)
def test_invalid_search_is_rejected_before_any_trial(
    train_expecting_error, tmp_path, overrides, expected_message
):
    assert expected_message in train_expecting_error(*OPTUNA_OVERRIDES, *overrides, base=[])
    assert not (tmp_path / "rejected").exists()


def test_missing_sweeper_names_extra(train_expecting_error, monkeypatch):
    Plugins.instance()  # registers the plugins' configs
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["sweeper"], "optuna.yaml")
    assert ".[search]" in train_expecting_error("search=optimizer", base=[])


def test_interval_without_sweeper_names_remedy(train_expecting_error):
    message = train_expecting_error("-m", "recipe.lr=interval(0.1,0.9)", base=[])
    assert "hydra/sweeper=optuna" in message


def test_single_run_composes_configuration_once(trained_configs, tmp_path, monkeypatch):
    load_configuration = ConfigLoaderImpl.load_configuration
    calls = []

    def record_call(*args, **kwargs):
        calls.append(args)
        return load_configuration(*args, **kwargs)

    monkeypatch.setattr(ConfigLoaderImpl, "load_configuration", record_call)
    assert main(["train", "seed=5", f"out={tmp_path}"]) == 0
    assert len(calls) == 1
    assert trained_configs[0].seed == 5
