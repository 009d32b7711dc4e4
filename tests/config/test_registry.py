"""Every entry of the registry names a definition at its current import path."""

import pkgutil

import pytest

from cois_lightning.config.registry import (
    REGISTRY,
    get_current_path,
    get_released_path,
    get_stable_name,
)


@pytest.mark.parametrize("stable_name", REGISTRY)
def test_entry_is_defined_at_its_path(stable_name):
    path = REGISTRY[stable_name].path
    definition = pkgutil.resolve_name(path)
    assert f"{definition.__module__}.{definition.__qualname__}" == path


@pytest.mark.parametrize("stable_name", REGISTRY)
def test_current_and_released_paths_resolve_to_stable_name(stable_name):
    assert get_stable_name(get_current_path(stable_name)) == stable_name
    assert get_stable_name(get_released_path(stable_name)) == stable_name
