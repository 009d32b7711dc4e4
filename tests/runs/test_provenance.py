"""The names that delimit a run's code digest exist; the digest would ignore a stale one."""

import pkgutil
from importlib import import_module
from importlib.util import find_spec

import pytest

from cois_lightning.runs import provenance
from cois_lightning.training.identity import CODE_DIGEST_ROOTS


@pytest.mark.parametrize(("module_name", "name"), CODE_DIGEST_ROOTS)
def test_digest_root_is_defined_in_its_module(module_name, name):
    module = import_module(module_name)
    if name != "*":
        assert getattr(module, name).__module__ == module_name


@pytest.mark.parametrize(
    "module_name", provenance._MODULES_EXCLUDED_FROM_RUN_DIGEST + provenance._DEPENDENCY_PACKAGES
)
def test_excluded_module_exists(module_name):
    assert find_spec(module_name) is not None


@pytest.mark.parametrize("path", provenance._DEFINITIONS_EXCLUDED_FROM_RUN_DIGEST)
def test_excluded_definition_is_defined_at_its_path(path):
    definition = pkgutil.resolve_name(path)
    assert f"{definition.__module__}.{definition.__qualname__}" == path


def test_recorded_distributions_are_installed():
    assert provenance.get_versions().keys() >= set(provenance._RECORDED_DISTRIBUTIONS)
