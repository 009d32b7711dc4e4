"""Locate the Hydra configuration files, without importing Hydra."""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent.parent
_WHEEL_CONFIG_DIRECTORY = _PACKAGE_DIRECTORY / "conf"
_CHECKOUT_CONFIG_DIRECTORY = _PACKAGE_DIRECTORY.parent / "conf"

CONFIG_DIRECTORY = (
    _WHEEL_CONFIG_DIRECTORY if _WHEEL_CONFIG_DIRECTORY.is_dir() else _CHECKOUT_CONFIG_DIRECTORY
)
"""The `conf/` directory: inside the package in a wheel, and next to it in a checkout."""
