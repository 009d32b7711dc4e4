"""A subclass of Hydra's application that composes the configuration once, and has a sweep hook.

Hydra 1.3 has no public interface for either: it composes once to read `hydra.mode` and again to
run, and it turns the exceptions of its callbacks into warnings.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar
from unittest.mock import patch

from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import configure_log
from hydra.types import RunMode, TaskFunction
from omegaconf import DictConfig

MULTIRUN_OVERRIDE = "hydra.mode=MULTIRUN"

type SweepHook = Callable[[DictConfig], AbstractContextManager[TaskFunction]]
"""Takes a sweep's configuration, which it may modify, and provides the function of its jobs."""


@contextmanager
def use_hydra_app(open_sweep: SweepHook) -> Iterator[None]:
    """Make `hydra.main` use the subclass within the block.

    Args:
        open_sweep: Returns the context in which a sweep runs.
    """
    with (
        patch("hydra._internal.hydra.Hydra", _HydraApp),
        patch.object(_HydraApp, "open_sweep", staticmethod(open_sweep), create=True),
    ):
        yield


class _HydraApp(Hydra):
    """Passes the configuration that it has inspected on to Hydra's `run` or `multirun`."""

    open_sweep: ClassVar[SweepHook]
    _pending_config: DictConfig | None = None

    def get_mode(self, config_name: str | None, overrides: list[str]) -> Any:
        """Return `hydra.mode`, and retain the configuration if it is that of a single run."""
        if MULTIRUN_OVERRIDE in overrides:
            return RunMode.MULTIRUN
        parsed_overrides = OverridesParser.create().parse_overrides(overrides)
        if any(override.is_sweep_override() for override in parsed_overrides):
            # Swept values are valid if a config file sets hydra.mode.
            return super().get_mode(config_name, overrides)
        config = self.compose_config(config_name, overrides, RunMode.RUN)
        if config.hydra.mode == RunMode.MULTIRUN:
            return RunMode.MULTIRUN
        self._pending_config = config
        return RunMode.RUN

    def multirun(
        self,
        config_name: str | None,
        task_function: TaskFunction,
        overrides: list[str],
        with_log_configuration: bool = True,
    ) -> Any:
        """Run a sweep inside `open_sweep`, whose job function replaces `task_function`."""
        config = super().compose_config(config_name, overrides, RunMode.MULTIRUN)
        with type(self).open_sweep(config) as job_function:
            self._pending_config = config
            return super().multirun(config_name, job_function, overrides, with_log_configuration)

    def compose_config(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        with_log_configuration: bool = False,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        """Return the retained configuration, once, or else compose one."""
        config = self._pending_config
        if config is None:
            return super().compose_config(
                config_name,
                overrides,
                run_mode,
                with_log_configuration,
                from_shell,
                validate_sweep_overrides,
            )
        self._pending_config = None
        if with_log_configuration:
            configure_log(config.hydra.hydra_logging, config.hydra.verbose)
        return config
