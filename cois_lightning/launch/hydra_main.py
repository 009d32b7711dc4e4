"""The Hydra entry point of `cois train`: compose the configuration, and dispatch each job."""

import logging
import os
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
from hydra._internal.core_plugins.basic_sweeper import BasicSweeperConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import TaskFunction
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cois_lightning.config import specs
from cois_lightning.config.composition import HYDRA_VERSION_BASE, parse_config
from cois_lightning.config.config_directory import CONFIG_DIRECTORY
from cois_lightning.config.schema import Config, check_data_paths
from cois_lightning.errors import UserError
from cois_lightning.evaluation.objective import LOSS, Objective, check_objective_name
from cois_lightning.launch.gpu_allocation import list_visible_gpus
from cois_lightning.launch.hydra_app import MULTIRUN_OVERRIDE, use_hydra_app
from cois_lightning.launch.overrides import (
    SWEEP_FLAGS,
    format_config_error,
    get_override_key,
    normalize_override,
    quote_override_value,
)
from cois_lightning.launch.search import Search, has_optuna_sweeper
from cois_lightning.launch.sweep import Sweep
from cois_lightning.report.console import format_objective, print_results
from cois_lightning.report.metric_specs import check_custom_metric_names
from cois_lightning.runs.run_directory import RunDirectory
from cois_lightning.storage.digests import compute_digest
from cois_lightning.storage.json_files import read_json
from cois_lightning.storage.paths import expand_user

log = logging.getLogger(__name__)

_SLURM_LAUNCHER_OVERRIDES = {"hydra/launcher=slurm", "hydra/launcher=submitit_slurm"}


def run_train_command(arguments: Sequence[str]) -> None:
    """Execute `cois train`: a single run, a sweep or a search. This overwrites `sys.argv`.

    Args:
        arguments: The command-line arguments after `train`: overrides and Hydra's flags.

    Raises:
        UserError: If the configuration is invalid, or a job fails.
    """
    is_sweep = any(flag in arguments for flag in SWEEP_FLAGS)
    normalized_arguments = [normalize_override(argument, is_sweep) for argument in arguments]
    overrides, flags = _partition_arguments(normalized_arguments)
    user_errors: list[UserError] = []

    def run_hydra_job(composed_config: DictConfig) -> None:
        """Run the only job, and defer a `UserError`, above which Hydra would print its own line."""
        try:
            _run_single_job(composed_config)
        except UserError as error:
            user_errors.append(error)
        except OmegaConfBaseException as error:
            user_errors.append(UserError(format_config_error(error)))

    try:
        sweep = _make_sweep(overrides)  # even without -m, since a config file can set hydra.mode
        if is_sweep:
            overrides.append(MULTIRUN_OVERRIDE)
        overrides.append(f"hydra.sweep.dir={quote_override_value(str(sweep.directory))}")
        overrides.append("hydra.sweep.subdir=.")
        if "hydra/launcher=gpus" in overrides and "--cfg" not in flags:
            overrides.append(f"hydra.launcher.n_jobs={len(list_visible_gpus())}")
        with use_hydra_app(partial(_open_sweep, sweep=sweep, arguments=arguments)):
            _call_hydra_main(run_hydra_job, [*overrides, *flags])
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(format_config_error(error)) from error
    except RuntimeError as error:
        if _SLURM_LAUNCHER_OVERRIDES.isdisjoint(overrides):
            raise
        raise UserError(
            f"From SLURM's launcher: {str(error).strip()}\n"
            "Queued jobs continue. When they have ended, the same command runs the missing ones."
        ) from error
    if user_errors:
        raise user_errors[0]


def compose_data_spec(overrides: Sequence[str]) -> specs.Spec:
    """Compose the spec of the dataset that `cois train` would read.

    Args:
        overrides: Hydra overrides, which must include `data=` or `+experiment=`.

    Returns:
        The resolved `data` section of the configuration.

    Raises:
        UserError: If the overrides are invalid, select no dataset, or name a missing path.
    """
    if not any(override.startswith(("data=", "+experiment=")) for override in overrides):
        raise UserError("Name the dataset as for training, such as data=folder data.root=photos.")
    overrides = [normalize_override(override, is_sweep=False) for override in overrides]
    try:
        with hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base=HYDRA_VERSION_BASE):
            config = hydra.compose("config", overrides)
        spec: Any = OmegaConf.to_container(config.data, resolve=True)
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(format_config_error(error)) from error
    check_data_paths(spec)
    return spec


def _partition_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split command-line arguments into overrides and everything else.

    Returns:
        The overrides, with `key=value` before `~key`; and Hydra's flags with their values.
    """
    assignments = []
    deletions = []
    flags = []
    for argument in arguments:
        if "=" in argument and not argument.startswith("-"):
            assignments.append(argument)
        elif argument.startswith("~"):
            deletions.append(argument)
        else:
            flags.append(argument)
    return assignments + deletions, flags


def _call_hydra_main(task_function: Callable[[DictConfig], None], arguments: list[str]) -> None:
    """Have Hydra parse `arguments`, and call `task_function` for each job."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors instead of exiting
    sys.argv[1:] = arguments
    # argparse rejects an option whose help is not a string, and Hydra 1.3 has one.
    with patch.object(ArgumentParser, "_check_help"):
        decorate = hydra.main(str(CONFIG_DIRECTORY), "config", version_base=HYDRA_VERSION_BASE)
        decorate(task_function)()


def _make_sweep(overrides: Sequence[str]) -> Sweep:
    """Determine the sweep's directory and swept keys from the overrides.

    The directory is the value of `out=` or, by default, `runs/sweep_<digest of the overrides>`.
    """
    # The default directory depends only on the overrides, so repeating a command resumes it.
    # A search with more trials continues in the same directory.
    identifying_overrides = [
        override for override in overrides if get_override_key(override) != "hydra.sweeper.n_trials"
    ]
    directory = f"runs/sweep_{compute_digest(sorted(identifying_overrides))[:8]}"
    swept_keys = []
    parsed_overrides = OverridesParser.create().parse_overrides(list(overrides))
    for override, parsed_override in zip(overrides, parsed_overrides, strict=True):
        if parsed_override.key_or_group == "out":
            directory = str(parsed_override.value())
        if parsed_override.is_sweep_override():
            swept_keys.append(get_override_key(override))
    return Sweep(expand_user(directory), swept_keys)


def _check_sweep_directory(directory: Path) -> None:
    """Raise if Hydra would overwrite the multirun.yaml of another program in `directory`."""
    path = directory / "multirun.yaml"
    if path.exists() and b"cois_lightning" not in path.read_bytes():
        raise UserError(f"{path} is another program's. Choose another out=.")


def _run_single_job(composed_config: DictConfig) -> None:
    """Run the only job in this process, by default in a new directory under runs/."""
    config = _parse_job_config(composed_config)
    timestamp = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    default_path = Path("runs", f"{timestamp}_{config.model.name}_{config.data['_name_']}")
    run_path = expand_user(config.out or default_path)
    _run_and_print_results(config, run_path, _format_hydra_files(composed_config))


@contextmanager
def _open_sweep(
    config: DictConfig, sweep: Sweep, arguments: Sequence[str]
) -> Iterator[TaskFunction]:
    """Yield the function of the jobs of a sweep or a search, and then report their outcomes."""
    _check_sweep_directory(sweep.directory)
    if has_optuna_sweeper(config):
        if config.search_trials is None:
            search = Search(config, sweep)
            with search.track_trials():
                yield partial(
                    _run_trial,
                    sweep=sweep,
                    objective=search.objective,
                    fixed_keys=search.fixed_keys,
                )
            search.report_outcomes(arguments)
            return
        # This reruns a search's result, and still needs the other settings of its config file.
        config.hydra.sweeper = OmegaConf.structured(BasicSweeperConf)
    config_keys = map(get_override_key, config.hydra.sweeper.get("params") or ())
    sweep = replace(sweep, swept_keys=[*sweep.swept_keys, *config_keys])
    yield partial(_run_sweep_job, sweep=sweep)
    sweep.report_outcomes()


def _run_sweep_job(composed_config: DictConfig, sweep: Sweep) -> float | None:
    """Run one job of `sweep`, and return its validation objective, or None if it has none."""
    job_name = sweep.make_job_name(HydraConfig.get().overrides.task)
    metrics = _run_in_child_process(composed_config, sweep, job_name, _run_and_print_results)
    return Objective(composed_config.objective or LOSS).get_value(metrics)


def _run_trial(
    composed_config: DictConfig, sweep: Sweep, objective: Objective, fixed_keys: Collection[str]
) -> float:
    """Run one trial of a search, and return its validation objective.

    A failed trial returns the worst possible value, so that the sampler avoids similar options.
    """
    overrides = HydraConfig.get().overrides.task
    searched_keys = set(map(get_override_key, overrides)).difference(fixed_keys)
    job_name = sweep.make_job_name(overrides, searched_keys)
    function = partial(_run_and_print_objective, objective=objective)
    value = objective.get_value(_run_in_child_process(composed_config, sweep, job_name, function))
    return objective.worst_value if value is None else value


def _run_in_child_process(
    composed_config: DictConfig,
    sweep: Sweep,
    job_name: str,
    function: Callable[[Config, Path, dict[str, str]], None],
) -> dict[str, Any]:
    """Call `function` for one job of `sweep`, or record why it can't start.

    Returns the content of the job's `metrics.json`, or an empty dict if it failed or is unfinished.
    """
    run_directory = RunDirectory(sweep.directory / job_name)
    try:
        config = _parse_job_config(composed_config)
        config.logger.group = config.logger.group or sweep.directory.resolve().name
        gpu_count = 0
        if HydraConfig.get().runtime.choices["hydra/launcher"] == "gpus":
            devices = config.trainer["devices"]
            gpu_count = max(devices, 1) if isinstance(devices, int) else 1
        hydra_files = _format_hydra_files(composed_config)
        job_function = partial(function, config, run_directory.path, hydra_files)
        sweep.run_job(job_name, job_function, gpu_count)
    except (UserError, OmegaConfBaseException) as error:  # this process may have no terminal
        sweep.record_failure(job_name, format_config_error(error))
    if sweep.read_error(job_name) is not None or not run_directory.is_finished:
        return {}
    return read_json(run_directory.metrics_path)


def _parse_job_config(composed_config: DictConfig) -> Config:
    """Convert Hydra's configuration to a validated `Config`, with its metrics and objective."""
    config = parse_config(composed_config)
    check_custom_metric_names(config.metrics)
    check_objective_name(config.objective, config.metrics)
    if config.search_trials is not None and config.search_trials < 1:
        raise UserError(f"search_trials is {config.search_trials}, and must be at least 1.")
    return config


def _format_hydra_files(composed_config: DictConfig) -> dict[str, str]:
    """Return the text of each file in the current job's `.hydra` directory, by file name."""
    overrides = list(HydraConfig.get().overrides.task)
    return {
        "config.yaml": OmegaConf.to_yaml(composed_config, resolve=True),
        "overrides.yaml": OmegaConf.to_yaml(overrides),
    }


def _run_and_print_results(config: Config, run_path: Path, hydra_files: dict[str, str]) -> None:
    """Run a job in `run_path`, and print its metrics if it is finished."""
    if metrics := _run_and_read_metrics(config, run_path, hydra_files):
        print_results(metrics)


def _run_and_print_objective(
    config: Config, run_path: Path, hydra_files: dict[str, str], objective: Objective
) -> None:
    """Run a trial in `run_path`, and print its validation objective, but no test score.

    Raises `UserError` if the finished run has no value for `objective`.
    """
    metrics = _run_and_read_metrics(config, run_path, hydra_files)
    if not metrics:
        return
    if objective.get_value(metrics) is None:
        raise UserError(
            f"objective={objective.name} has no value on this run's validation images. "
            "Choose another objective, or a larger split.val with another out=."
        )
    print(f"{run_path.name}: {format_objective(objective, metrics)}", flush=True)


def _run_and_read_metrics(
    config: Config, run_path: Path, hydra_files: dict[str, str]
) -> dict[str, Any] | None:
    """Run a job in `run_path`, and return its `metrics.json`, or None if it is not finished."""
    # Imported here, so that an invalid command is rejected before torch loads.
    from cois_lightning.launch.job import run_job

    run_directory = RunDirectory(run_path)
    run_job(config, run_directory, hydra_files)
    if not run_directory.is_finished:
        return None
    metrics = read_json(run_directory.metrics_path)
    for name, spec in config.metrics.items():
        if metrics.get("custom_metrics", {}).get(name, {}).get("spec") != spec:
            message = (
                f"{run_path} finished without this definition of metrics.{name}. "
                "To compute it, choose another out=."
            )
            if name == config.objective:
                raise UserError(message)
            log.warning("%s", message)
    return metrics
