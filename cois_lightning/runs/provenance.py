"""Identify the code and the library versions that produced a run."""

import platform
import shutil
import subprocess
from collections.abc import Iterable
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cois_lightning import __version__
from cois_lightning.cache.code_digest import (
    compute_code_digest,
    get_definition_name,
    hash_definitions,
)
from cois_lightning.config import specs
from cois_lightning.storage.digests import compute_digest

_REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
_PACKAGE_PREFIX = "cois_lightning."
_RECORDED_DISTRIBUTIONS = (
    *("torch", "torchvision", "pytorch-lightning", "torchmetrics", "hydra-core"),
    *("albumentations", "transformers", "timm", "scikit-learn", "pillow", "numpy"),
)
# Code that cannot change a trained model or its predictions, or whose result is compared instead.
_MODULES_EXCLUDED_FROM_RUN_DIGEST = (
    # Infrastructure
    "cois_lightning.errors",
    "cois_lightning.storage",
    "cois_lightning.runtime",
    "cois_lightning.cache",
    "cois_lightning.runs",
    "cois_lightning.config.registry",
    "cois_lightning.config.flatten",
    "cois_lightning.config.trainer_settings",
    "cois_lightning.config.composition",
    "cois_lightning.tasks.model_export",
    "cois_lightning.training.callbacks",
    "cois_lightning.training.loggers",
    "cois_lightning.training.time_estimate",
    "cois_lightning.training.resume",
    "cois_lightning.training.identity",
    # Outputs, which are written from the predictions when the run ends
    "cois_lightning.evaluation",
    "cois_lightning.report",
    "cois_lightning.training.result_writer",
    "cois_lightning.training.exclusions",
    # Inputs, which count by the digests of the weights, images, labels and boxes
    "cois_lightning.models.weights",
    "cois_lightning.data.resolver",
    "cois_lightning.data.image_dataset",
    # The duplicate search, which counts by the folds
    "cois_lightning.data.duplicates",
    "cois_lightning.data.training_overlap",
)
_DEFINITIONS_EXCLUDED_FROM_RUN_DIGEST = (
    "cois_lightning.data.labels.box_annotations.read_boxes",
    "cois_lightning.data.splits.Split",
    "cois_lightning.data.splits.write_split",
)
# An upgrade of these may round differently, as another CPU does, and a run resumes on both.
_DEPENDENCY_PACKAGES = (
    *("torch", "torchvision", "pytorch_lightning", "torchmetrics", "albumentations", "timm"),
    *("transformers", "tokenizers", "sklearn", "scipy", "numpy", "PIL", "cv2", "safetensors"),
)


def compute_run_code_digest(entry_points: Iterable[tuple[str, str]], used_specs: Any) -> str:
    """Compute a digest of the code that a run computes with, including the user's.

    Comments, docstrings, type hints, log statements, error messages and the versions of COIS and
    of its dependencies do not count. Any other installed library counts by its version.

    Args:
        entry_points: Pairs of a module and a name in it. All that they refer to counts too.
        used_specs: A tree of the specs that the run instantiates.

    Returns:
        The `code` entry of the run's identity.
    """
    targets = [specs.resolve_target(spec) for spec in specs.iter_specs(used_specs)]
    names = {*entry_points, *map(get_definition_name, targets)}
    package_names = {(module, name) for module, name in names if module.startswith(_PACKAGE_PREFIX)}
    excluded_modules = (*_MODULES_EXCLUDED_FROM_RUN_DIGEST, *_DEPENDENCY_PACKAGES)
    module_prefixes = tuple(f"{module}." for module in excluded_modules)
    hash_code = partial(
        hash_definitions,
        excluded_prefixes=module_prefixes + _DEFINITIONS_EXCLUDED_FROM_RUN_DIGEST,
        ignore_diagnostics=True,
    )
    package_digest = hash_code(package_names, ignore_libraries=True)
    return compute_digest(package_digest, hash_code(names - package_names))


def compute_custom_code_digest(config: dict[str, Any]) -> str | None:
    """Compute a digest of the user's code that a configuration refers to.

    Args:
        config: The run's configuration, as nested dicts.

    Returns:
        The digest, or None if every target and the task belong to COIS or to its dependencies.
    """
    used_specs = list(specs.iter_specs(config))
    if task_path := config.get("model", {}).get("task"):
        used_specs.append({"_target_": task_path})
    library_prefixes = (
        _PACKAGE_PREFIX,
        "pytorch_lightning.",
        *(f"{name}." for name in _RECORDED_DISTRIBUTIONS),
    )
    custom_targets = [
        specs.resolve_target(spec)
        for spec in used_specs
        if not spec["_target_"].startswith(library_prefixes)
    ]
    if not custom_targets:
        return None
    return compute_code_digest(*custom_targets, excluded_prefixes=(_PACKAGE_PREFIX,))


def get_versions() -> dict[str, str]:
    """Return the versions of COIS, Python and the main dependencies, by name."""
    versions = {"cois": __version__, "python": platform.python_version()}
    return versions | _read_dependency_versions()


@cache
def _read_dependency_versions() -> dict[str, str]:
    """Read the version of each of `_RECORDED_DISTRIBUTIONS` from its metadata, by name."""
    return {name: version(name) for name in _RECORDED_DISTRIBUTIONS}


def get_git_commit() -> str | None:
    """Return the commit of the checkout from which the package runs.

    Returns:
        The full hash, with the suffix `-dirty` if there are uncommitted changes. None if the
        package was installed from a wheel, or git is unavailable.
    """
    if not (_REPOSITORY_ROOT / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    process = subprocess.run(command, cwd=_REPOSITORY_ROOT, capture_output=True, text=True)
    return process.stdout.strip() or None
