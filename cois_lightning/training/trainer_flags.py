"""Validate the sections of the configuration that are passed to Lightning's Trainer."""

import inspect
from collections.abc import Mapping
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from cois_lightning.config import specs
from cois_lightning.config.schema import Config
from cois_lightning.errors import UserError, make_unknown_choice_error

_ALL_IMAGES_REASON = "a run scores every test image. For a short run, use debug=limit"
_REASON_BY_RESERVED_FLAG = {
    "callbacks": "the group `callbacks` sets it. Use +callbacks.NAME._target_=CLASS",
    "logger": "the group `logger` sets it. Use logger=csv, or +logger.extra.NAME._target_=CLASS",
    "max_epochs": "each stage has its own. Use recipe.epochs or recipe.detector.epochs",
    "limit_test_batches": _ALL_IMAGES_REASON,
    "limit_predict_batches": _ALL_IMAGES_REASON,
    "barebones": "it disables the logging by which the best epoch is chosen. Use logger=none",
}
_STRATEGY_NAMES = (
    "auto",
    "ddp",
    "ddp_find_unused_parameters_true",
    "ddp_find_unused_parameters_false",
)


def check_trainer_config(config: Config) -> None:
    """Validate the Trainer's flags, callbacks and loggers, before any slow work starts.

    Args:
        config: The run's configuration.

    Raises:
        UserError: If a flag is unknown or can't be set, or a spec is not of the expected class.
    """
    trainer_parameters = inspect.signature(Trainer).parameters
    allowed_names = [name for name in trainer_parameters if name not in _REASON_BY_RESERVED_FLAG]
    for name in config.trainer:
        if name in _REASON_BY_RESERVED_FLAG:
            raise UserError(
                f"trainer.{name} can't be changed, because {_REASON_BY_RESERVED_FLAG[name]}."
            )
        if name not in allowed_names:
            raise make_unknown_choice_error("trainer option", name, allowed_names)
    _check_strategy(config.trainer.get("strategy", "auto"))
    _check_specs("callbacks", config.callbacks, Callback)
    _check_specs("logger.extra", config.logger.extra, Logger)


def _check_strategy(strategy: Any) -> None:
    """Raise a `UserError` for a strategy that starts processes or shards the model."""
    if isinstance(strategy, dict) and "_target_" in strategy:
        strategy_class: Any = specs.resolve_target(strategy)
        is_supported = (
            isinstance(strategy_class, type)
            and issubclass(strategy_class, DDPStrategy | SingleDeviceStrategy)
            and not issubclass(strategy_class, DeepSpeedStrategy)
            and strategy.get("start_method", "popen") == "popen"
        )
    else:
        is_supported = strategy in _STRATEGY_NAMES
    if not is_supported:
        raise UserError(
            f"trainer.strategy is {strategy}. `cois train` starts the processes itself, and each "
            f"needs the full model to score images. Use {', '.join(_STRATEGY_NAMES)} or a "
            "DDPStrategy, or run the task under your own Trainer."
        )


def _check_specs(section_name: str, section: Mapping[str, Any], base_class: type) -> None:
    """Raise a `UserError` for an entry that is neither None nor the spec of a `base_class`."""
    for name, spec in section.items():
        key = f"{section_name}.{name}"
        if spec is None:
            continue
        if not (isinstance(spec, dict) and "_target_" in spec):
            raise UserError(f"{key} is {spec}, and names no class. Add +{key}._target_=CLASS.")
        target = specs.resolve_target(spec)
        if isinstance(target, type) and not issubclass(target, base_class):
            raise UserError(
                f"{key} is {spec['_target_']}, which is not a subclass of pytorch_lightning's "
                f"{base_class.__name__}."
            )
        arguments = {option: value for option, value in spec.items() if not option.startswith("_")}
        if base_class is Callback and "_args_" not in spec:
            try:
                inspect.signature(target).bind(**arguments)
            except TypeError as error:
                raise UserError(f"{key} is {error}. Add it with +{key}.OPTION=VALUE.") from error
