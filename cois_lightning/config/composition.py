"""Compose a configuration from the choices in `conf/`, the one source of all defaults."""

from collections.abc import Iterable, Mapping
from typing import cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cois_lightning.config import specs
from cois_lightning.config.config_directory import CONFIG_DIRECTORY
from cois_lightning.config.schema import Config, check_data_paths, check_keys
from cois_lightning.errors import UserError, make_unknown_choice_error

HYDRA_VERSION_BASE = "1.3"
_WEIGHTS_CHOICES = ("pretrained", "random")

ConfigStore.instance().store("schema", Config)


def compose_config(choices: Mapping[str, object], overrides: Iterable[str] = ()) -> Config:
    """Compose the configuration that `cois train` would. It also works inside another Hydra app.

    Args:
        choices: A choice's name by config group. An entry that is not a string is skipped, so its
            group keeps the default.
        overrides: Further overrides, as on the command line.

    Returns:
        The validated configuration.

    Raises:
        UserError: If a choice or an override is unknown or invalid.
    """
    choice_overrides = []
    for group, choice in choices.items():
        if not isinstance(choice, str):
            continue
        names = sorted(path.stem for path in (CONFIG_DIRECTORY / group).glob("*.yaml"))
        if choice not in names:
            raise make_unknown_choice_error(group, choice, names)
        choice_overrides.append(f"{group}={choice}")

    outer_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base=HYDRA_VERSION_BASE):
            return parse_config(hydra.compose("config", [*choice_overrides, *overrides]))
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(str(error).partition("Config search path")[0].strip()) from error
    finally:
        GlobalHydra.instance().hydra = outer_hydra


def parse_config(composed_config: DictConfig) -> Config:
    """Convert Hydra's configuration to a validated `Config`, and apply `weights=random`."""
    config = cast(Config, OmegaConf.to_object(composed_config))
    check_keys(config)
    check_data_paths(config.data)
    if config.weights not in _WEIGHTS_CHOICES:
        raise make_unknown_choice_error("weights", config.weights, _WEIGHTS_CHOICES)
    if config.weights == "random":
        for spec in specs.iter_specs([config.model.network, vars(config.detector)]):
            if "weights" in spec:
                spec["weights"] = "random"
    return config
