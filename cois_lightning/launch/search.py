"""Run a hyperparameter search with Hydra's Optuna sweeper, and report its best trial."""

import math
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from omegaconf import DictConfig, OmegaConf

from cois_lightning.errors import UserError
from cois_lightning.evaluation.objective import (
    HIGHER_IS_BETTER,
    LOSS,
    Objective,
    check_objective_name,
)
from cois_lightning.launch.overrides import SWEEP_FLAGS, get_override_key, normalize_override
from cois_lightning.launch.sweep import Sweep
from cois_lightning.report.console import format_objective
from cois_lightning.runs.search_record import SearchRecord
from cois_lightning.storage.json_files import read_json

_OPTUNA_PLUGIN = "hydra_plugins.hydra_optuna_sweeper."
_DEFAULT_SAMPLER_SEED = 0
_RERUN_SEED_COUNT = 3
# Trials that differ in these have other validation images or metrics, and can't be compared.
_UNSEARCHABLE_SECTIONS = ("data", "split", "objective", "metrics")
_KEYS_REPLACED_IN_RERUN = ("out", "seed", "search_trials")
_SWEEPER_KEY_PREFIXES = ("hydra/sweeper", "hydra.sweeper")

type Overrides = tuple[str, ...]


def has_optuna_sweeper(config: DictConfig) -> bool:
    """Return whether `config`, which includes its `hydra` section, selects the Optuna sweeper."""
    return config.hydra.sweeper._target_.startswith(_OPTUNA_PLUGIN)


class Search:
    """One invocation of `cois train` with the Optuna sweeper.

    Args:
        config: The configuration of the sweep, including `hydra`. The sweeper's direction is set
            to that of the objective, and an unseeded sampler is seeded, so that repeating the
            command proposes the same trials and resumes them.
        sweep: Runs the trials.

    Attributes:
        objective: What the search optimizes.
        fixed_keys: The options that the command line sets to one value.

    Raises:
        UserError: If the objective is invalid, or contradicts `hydra.sweeper.direction`.
    """

    def __init__(self, config: DictConfig, sweep: Sweep) -> None:
        """Configure the sweeper."""
        self.objective = _make_objective(config)
        task_keys = set(map(get_override_key, config.hydra.overrides.task))
        self.fixed_keys = task_keys - set(sweep.swept_keys)
        self._sweep = sweep
        self._seed: int = config.seed
        self._record = SearchRecord.read(sweep.directory)
        self._record.objective = self.objective
        self._overrides_by_trial: dict[str, list[str]] = {}

        sweeper = config.hydra.sweeper
        sweeper.direction = _format_direction(self.objective.maximize)
        if "seed" in sweeper.sampler and sweeper.sampler.seed is None:
            sweeper.sampler.seed = _DEFAULT_SAMPLER_SEED

    @contextmanager
    def track_trials(self) -> Iterator[None]:
        """Record the trials that the sweeper launches within the block, and launch each once."""
        import optuna  # an optional dependency

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        instantiate_launcher = Plugins.instantiate_launcher

        def instantiate_trial_launcher(*args: Any, **kwargs: Any) -> _TrialLauncher:
            """Wrap the configured launcher."""
            return _TrialLauncher(instantiate_launcher(*args, **kwargs), self)

        with patch.object(Plugins, "instantiate_launcher", instantiate_trial_launcher):
            yield

    def record_trial(self, overrides: Sequence[str], is_finished: bool) -> None:
        """Add a trial to the search's record.

        Args:
            overrides: All overrides of the trial.
            is_finished: Whether it has a value of the objective.

        Raises:
            UserError: If the search varies the dataset, the split or the metrics.
        """
        searched_overrides = [
            override for override in overrides if get_override_key(override) not in self.fixed_keys
        ]
        for key in map(get_override_key, searched_overrides):
            if key.partition(".")[0] in _UNSEARCHABLE_SECTIONS:
                raise UserError(
                    f"The search varies {key}, so its trials' validation scores can't be "
                    f"compared. Give {key} one value, and run a separate search for each other."
                )
        name = self._sweep.make_job_name(overrides, searched_overrides)
        self._overrides_by_trial[name] = searched_overrides
        self._record.trials[name] = is_finished or self._record.trials.get(name, False)
        self._record.write()

    def report_outcomes(self, arguments: Sequence[str]) -> None:
        """Print the trials from worst to best, and the command that reruns the best one.

        Args:
            arguments: The command-line arguments after `train`, as the user gave them.

        Raises:
            UserError: If every trial failed.
        """
        directory = self._sweep.directory
        errors = self._sweep.collect_errors()
        metrics_by_trial = {}
        for name, error in sorted(errors.items()):
            metrics_path = directory / name / "metrics.json"
            if error is not None:
                print(f"FAILED  {name}: {error}")
            elif metrics_path.exists():
                metrics_by_trial[name] = read_json(metrics_path)
        if not metrics_by_trial:
            (directory / "optimization_results.yaml").unlink(missing_ok=True)
            if any(error is not None for error in errors.values()):
                raise UserError(
                    f"All {len(errors)} trials failed. Fix the errors above, and repeat the search."
                )
            return  # fetch_only=true

        # The sort is stable, so a tie goes to the first name, as it does in a report.
        ranking = sorted(
            metrics_by_trial,
            key=lambda name: self.objective.compute_sort_key(metrics_by_trial[name]),
            reverse=True,
        )
        for name in reversed(ranking):
            print(f"done    {name}: {format_objective(self.objective, metrics_by_trial[name])}")
        self._print_best_trial(ranking[0], metrics_by_trial[ranking[0]], arguments)

    def _print_best_trial(
        self, name: str, metrics: dict[str, Any], arguments: Sequence[str]
    ) -> None:
        """Print the trial's options and objective, and the commands that rerun and report it."""
        directory = self._sweep.directory
        trial_count = self._record.trial_count
        searched_overrides = self._overrides_by_trial[name]
        print(f"\nBest of {trial_count} trials: {' '.join(searched_overrides)}")
        print(f"  {format_objective(self.objective, metrics)}, in {directory / name}")
        if metrics["fold_count"] > 1:
            print(
                "  Each fold's validation images are test images of other folds, so its test "
                "scores may be optimistic. split=holdout avoids that."
            )
        named_directory = directory.resolve() if directory.name in ("", "..") else directory
        rerun_directory = Path(f"{named_directory}_best_of_{trial_count}")
        seeds = range(self._seed, self._seed + _RERUN_SEED_COUNT)
        rerun_arguments = [
            *self._select_fixed_arguments(arguments),
            *(override for override in searched_overrides if get_override_key(override) != "seed"),
            f"seed={','.join(map(str, seeds))}",
            f"search_trials={trial_count}",
            f"out={rerun_directory}",
        ]
        print(f"Train it with {_RERUN_SEED_COUNT} seeds, and report it:")
        print(f"  cois train -m {shlex.join(rerun_arguments)}")
        print(f"  cois report {shlex.join([str(directory), str(rerun_directory)])}")

    def _select_fixed_arguments(self, arguments: Sequence[str]) -> Iterator[str]:
        """Yield the arguments that a rerun shares with the search."""
        for argument in arguments:
            key = get_override_key(normalize_override(argument, is_sweep=True))
            is_replaced = key in _KEYS_REPLACED_IN_RERUN or key in self._sweep.swept_keys
            if not (
                is_replaced or argument in SWEEP_FLAGS or key.startswith(_SWEEPER_KEY_PREFIXES)
            ):
                yield argument


class _TrialLauncher:
    """Wraps a launcher for the Optuna sweeper, which may propose the same options repeatedly.

    Two concurrent trials with the same options would compete for one run directory.
    """

    def __init__(self, launcher: Launcher, search: Search) -> None:
        """Store the launcher that runs the trials, and the search that records them."""
        self._launcher = launcher
        self._search = search
        self._results: dict[Overrides, JobReturn] = {}

    def launch(self, job_overrides: Sequence[Overrides], initial_job_idx: int) -> list[JobReturn]:
        """Run the trials that are new, and return a result for each of `job_overrides`."""
        pending = [trial for trial in dict.fromkeys(job_overrides) if trial not in self._results]
        if pending:
            for overrides in pending:
                self._search.record_trial(overrides, is_finished=False)
            results = self._launcher.launch(pending, initial_job_idx)
            for overrides, result in zip(pending, results, strict=True):
                self._results[overrides] = result
                self._search.record_trial(overrides, math.isfinite(result.return_value))
        return [self._results[overrides] for overrides in job_overrides]


def _make_objective(config: DictConfig) -> Objective:
    """Return the objective of a search, with the direction of its metric.

    Raises `UserError` if that is unknown, or the user's `hydra.sweeper.direction` contradicts it.
    """
    name = config.objective or LOSS
    check_objective_name(name, list(config.metrics))
    if name == LOSS and not config.model.task:
        raise UserError("model=detector has no validation loss. Set objective=detector_map.")
    maximize = HIGHER_IS_BETTER.get(name)
    if maximize is None:
        from cois_lightning.runs.custom_metrics import get_metric_direction  # imports torch

        metric_specs = cast(dict[str, Any], OmegaConf.to_container(config.metrics, resolve=True))
        maximize = get_metric_direction(name, metric_specs[name])

    direction = config.hydra.sweeper.direction
    if OmegaConf.is_list(direction):
        raise UserError(
            f"hydra.sweeper.direction is {direction}, and a search has one objective. Remove it."
        )
    is_explicit = isinstance(direction, str)  # the plugin's default is an enum
    if maximize is None:
        if direction not in ("minimize", "maximize"):
            raise UserError(
                f"metrics.{name} does not declare higher_is_better. "
                "Set hydra.sweeper.direction=minimize or maximize."
            )
        maximize = direction == "maximize"
    if is_explicit and direction != _format_direction(maximize):
        raise UserError(
            f"hydra.sweeper.direction is {direction}, and objective={name} is better when "
            f"{'higher' if maximize else 'lower'}. Remove the direction, or set another objective."
        )
    return Objective(name, maximize)


def _format_direction(maximize: bool) -> str:
    """Return the value of `hydra.sweeper.direction`."""
    return "maximize" if maximize else "minimize"
