"""Locate the files that a saved model trained on. This module does not import torch.

A model directory has only their SHA-256 digests, so that sharing it reveals no names. The names
are in the run directory around it: split.csv, and the dataset's root under .hydra.
"""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from cois_lightning.errors import UserError, format_count
from cois_lightning.runs.file_digests import FileDigests
from cois_lightning.runs.model_metadata import (
    BUILTIN_MODEL_DIRECTORY,
    WITHHELD_COUNT_KEY,
    read_model_metadata,
    read_training_sha256s,
)
from cois_lightning.storage.json_files import read_json, write_json
from cois_lightning.storage.paths import expand_user, get_cache_root, get_data_root
from cois_lightning.storage.records import read_columns

log = logging.getLogger(__name__)

_SOURCES_FILE = Path(".hydra", "image_sources.json")
_BUILTIN_MODEL_DATASETS = ("you1269", "fi_public", "fi", "mvsa")  # directories in COIS_DATA
_PROBE_COUNT = 64  # image names that are tried in a directory before all are


@dataclass(frozen=True)
class TrainingImagePaths:
    """The training images that are on disk with their original content.

    Attributes:
        by_sha256: The path of each image that was located, by its SHA-256 digest.
        missing_count: The number of training images that were not located.
        withheld_count: The number of further training images, of which the model has no hashes.
        is_builtin: Whether the model is the built-in one, whose images few users have.
    """

    by_sha256: dict[str, Path]
    missing_count: int
    withheld_count: int = 0
    is_builtin: bool = False

    def describe_missing(self) -> str:
        """Return a caveat on the training images that were not found, or "" if all were."""
        if self.withheld_count:
            return (
                "The model was shared without the hashes of its "
                f"{format_count(self.withheld_count, 'training image')}, so overlap with them "
                "can't be detected. If it trained on your images, its accuracy is overestimated."
            )
        if not self.missing_count:
            return ""
        if self.is_builtin:
            return (
                "Your images were compared with its training images by hash, which detects "
                "duplicates but few crops or screenshots. This matters only if they come from its "
                "training datasets, which are not part of COIS."
            )
        total_count = self.missing_count + len(self.by_sha256)
        verb = "was" if self.missing_count == 1 else "were"
        return (
            f"{self.missing_count:,} of the model's {format_count(total_count, 'training image')} "
            f"{verb} not found on disk. Only their hashes were compared, which miss most crops and "
            "screenshots."
        )


def record_image_sources(run_directory: Path, root: Path, earlier_models: Sequence[Path]) -> None:
    """Record where a run's training images are, for `locate_training_images`.

    Args:
        run_directory: The directory of the run.
        root: The directory that the dataset's image names are relative to.
        earlier_models: The directories of the models whose training images the run inherits.
    """
    sources = {
        "root": str(root.resolve()),
        "earlier_models": [str(directory.resolve()) for directory in earlier_models],
    }
    write_json(run_directory / _SOURCES_FILE, sources)


def locate_training_images(model_directory: Path) -> TrainingImagePaths:
    """Find the training images of a model, and verify each by its SHA-256 digest.

    Args:
        model_directory: The directory of a saved model.

    Returns:
        The paths of the images that were found, and the number of the others.
    """
    model_directory = model_directory.resolve()
    directory, metadata = read_model_metadata(model_directory)
    pending = set(read_training_sha256s(directory, metadata))
    located: dict[str, Path] = {}
    with FileDigests(str(model_directory)) as digests:
        candidate_groups = _list_candidate_paths(model_directory, set()) if pending else ()
        for paths in candidate_groups:
            for path, sha256 in digests.compute(paths):
                if sha256 in pending:
                    pending.remove(sha256)
                    located[sha256] = path
            if not pending:
                break
    is_builtin = model_directory == BUILTIN_MODEL_DIRECTORY
    withheld_count = metadata.get(WITHHELD_COUNT_KEY, 0)
    return TrainingImagePaths(located, len(pending), withheld_count, is_builtin)


def log_missing_images(model_name: object, paths: TrainingImagePaths) -> None:
    """Log how many of a model's training images were not located, if any.

    Args:
        model_name: How the message refers to the model.
        paths: The result of `locate_training_images`.
    """
    if message := paths.describe_missing():
        log.info("%s: %s", model_name, message)


def _list_candidate_paths(model_directory: Path, visited: set[Path]) -> Iterator[Iterable[Path]]:
    """Yield groups of paths that may be training images, the likeliest group first.

    The images of the models that this one was initialized from are included. `visited` collects the
    run directories that were searched, so that none is searched twice.
    """
    if model_directory == BUILTIN_MODEL_DIRECTORY:
        yield from (_walk_files(get_data_root() / name) for name in _BUILTIN_MODEL_DATASETS)
        return
    run_directory = model_directory.parent
    if run_directory.parent.name == "other_folds":
        run_directory = run_directory.parent.parent
    if run_directory in visited:
        return
    visited.add(run_directory)
    names = _read_training_names(run_directory)
    config = _read_mapping(run_directory / ".hydra" / "config.yaml")
    sources = _read_mapping(run_directory / _SOURCES_FILE)
    # A relative path in the settings starts from the command's working directory. Earlier
    # versions did not record that, and a project may have been moved with its runs.
    base_directories = [run_directory, *run_directory.parents, Path.cwd()]
    recorded_roots = [Path(sources["root"])] if "root" in sources else []
    probes = names[:: max(1, len(names) // _PROBE_COUNT)]
    roots = []
    candidate_roots = (
        _list_roots(recorded_roots, config.get("data") or {}, base_directories) if names else ()
    )
    for root in candidate_roots:
        if root not in roots and any(os.path.isfile(root / name) for name in probes):  # noqa: PTH113
            roots.append(root)
            yield [root / name for name in names]
    for earlier_model in _list_earlier_models(sources, config, base_directories):
        yield from _list_candidate_paths(earlier_model, visited)
    # An image may have been moved within the dataset, such as to another class's directory.
    file_names = {Path(name).name for name in names}
    for root in dict.fromkeys([*recorded_roots, *roots]):
        yield (path for path in _walk_files(root) if path.name in file_names)


def _list_roots(
    recorded_roots: list[Path], data_spec: dict[str, Any], base_directories: list[Path]
) -> Iterator[Path]:
    """Yield the directories that the image names of a run may be relative to.

    `recorded_roots` come first. The others derive from `data_spec`, the run's `data` section, whose
    relative paths are tried against each of `base_directories`.
    """
    yield from recorded_roots
    if data_spec.get("root"):
        parents = _resolve_path(data_spec["root"], base_directories)
    elif data_spec.get("labels"):
        parents = [path.parent for path in _resolve_path(data_spec["labels"], base_directories)]
    elif data_spec.get("_name_") == "demo":
        parents = [get_cache_root() / "demo"]
    else:
        parents = [get_data_root()]
    yield from parents
    # A published dataset's reader descends from there, as far as voc2007/VOCdevkit/VOC2007.
    if data_spec.get("_name_") not in ("folder", "table"):
        for pattern in ("*/", "*/*/", "*/VOCdevkit/*/"):
            yield from (directory for parent in parents for directory in parent.glob(pattern))


def _list_earlier_models(
    sources: dict[str, Any], config: dict[str, Any], base_directories: list[Path]
) -> Iterator[Path]:
    """Yield the directories of the saved models that a run was initialized from.

    They come from `sources`, the content of `image_sources.json`, and from `detector.init` and
    `encoder.concepts` in `config`, relative to any of `base_directories`. A path without a readable
    model is skipped.
    """
    paths = [Path(directory) for directory in sources.get("earlier_models", ())]
    for section, option in (("detector", "init"), ("encoder", "concepts")):
        if run := (config.get(section) or {}).get(option):
            paths += _resolve_path(run, base_directories)
    for path in paths:
        with suppress(UserError):
            model_directory, _ = read_model_metadata(path)
            yield model_directory.resolve()


def _resolve_path(setting: object, base_directories: list[Path]) -> list[Path]:
    """Return the existing paths that `setting` gives, relative to any of `base_directories`."""
    paths = (base / expand_user(str(setting)) for base in base_directories)
    return list(dict.fromkeys(path.resolve() for path in paths if os.path.exists(path)))  # noqa: PTH110


def _read_training_names(run_directory: Path) -> list[str]:
    """Return the names of the images that some fold in split.csv trains or validates on.

    The list is empty if the file is missing or invalid.
    """
    try:
        rows = read_columns(run_directory / "split.csv", "image", "part").rows.values()
    except UserError:
        return []
    return list(dict.fromkeys(row["image"] for row in rows if row["part"] != "test"))


def _read_mapping(path: Path) -> dict[str, Any]:
    """Read a JSON or YAML mapping. A missing or invalid file gives an empty one."""
    try:
        content = read_json(path) if path.suffix == ".json" else yaml.safe_load(path.read_bytes())
    except OSError, ValueError, yaml.YAMLError:
        return {}
    return content if isinstance(content, dict) else {}


def _walk_files(root: Path) -> Iterator[Path]:
    """Yield every file below `root`."""
    for directory, _, file_names in root.walk():
        yield from (directory / name for name in file_names)
