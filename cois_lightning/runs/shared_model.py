"""Copy a saved model for other people, without what identifies the user's files or labels."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from cois_lightning.errors import UserError
from cois_lightning.runs.model_metadata import (
    HASHES_FILE,
    METADATA_FILE,
    WEIGHTS_FILE,
    WITHHELD_COUNT_KEY,
)
from cois_lightning.runs.run_directory import RunDirectory
from cois_lightning.runs.saved_model import SavedModel
from cois_lightning.storage.json_files import read_json, write_json

_UNNAMED_DATASET = "an unpublished dataset"
# The title of these is the name of the user's file or directory.
_USER_DATASETS = ("table", "folder")
_FREE_TEXT_KEYS = ("classes", "descriptions", "objects", "trained_on")
_LOCAL_PATH_PATTERN = re.compile(r"(~|\.\.?|[A-Za-z]:)?[/\\]")
_PRIVATE_URL_PATTERN = re.compile(r"\w+://([^/]*@|.*\?)")  # with credentials or a query string


def read_run_metrics(model_directory: Path) -> dict[str, Any]:
    """Read the results of the run that trained a model.

    Args:
        model_directory: The directory of a saved model.

    Returns:
        The content of `metrics.json`, which is empty unless this is a finished run's `model/`.
    """
    model_directory = model_directory.resolve()
    run_directory = RunDirectory(model_directory.parent)
    if model_directory.name != "model" or not run_directory.is_finished:
        return {}
    metrics = read_json(run_directory.metrics_path)
    return {} if "saved_model" in metrics else metrics  # `cois evaluate` tested another model


def write_shared_model(
    saved_model: SavedModel, output_directory: Path, dataset_name: str | None, include_hashes: bool
) -> dict[str, Any]:
    """Write a copy of a model that gives the same predictions, in the current format.

    The training images' hashes are sorted by digest, because the dataset's order may reveal their
    labels. The spectra of format 1, which are low-resolution images, are converted to hashes.

    Args:
        saved_model: The model.
        output_directory: An existing directory, which receives the files.
        dataset_name: The name of the training data. By default only a published dataset is named.
        include_hashes: Whether to write the hashes of the training images, or only their number.

    Returns:
        The content of the new `model.json`.

    Raises:
        UserError: If a file of the model is damaged, or an option is a local path or a private URL.
    """
    metadata = dict(saved_model.metadata)
    for key, location in _iter_private_locations(metadata):
        raise UserError(
            f"The model's option {key} is {location}, a local path or a private URL, which the "
            "upload would disclose. Store that file's content in the module's state instead."
        )
    metadata["trained_on"] = dataset_name or _get_public_dataset_name(saved_model)

    training_hashes = saved_model.load_training_hashes()
    sha256s = sorted(training_hashes) if include_hashes else []
    metadata["training_images"] = sha256s
    if training_hashes and not include_hashes:
        metadata[WITHHELD_COUNT_KEY] = len(training_hashes)
    hashes = [training_hashes[sha256] for sha256 in sha256s]

    weights_path = saved_model.directory / WEIGHTS_FILE
    if not weights_path.is_file():
        raise UserError(f"{weights_path} is missing or damaged.")
    shutil.copyfile(weights_path, output_directory / WEIGHTS_FILE)
    hash_tensor = torch.stack(hashes) if hashes else torch.empty(0)
    save_file({"hashes": hash_tensor}, output_directory / HASHES_FILE)
    write_json(output_directory / METADATA_FILE, metadata)
    return metadata


def _get_public_dataset_name(saved_model: SavedModel) -> str:
    """Return the `data=` choice of a published dataset, and otherwise a placeholder."""
    data_choice = read_run_metrics(saved_model.directory).get("data")
    return data_choice if data_choice and data_choice not in _USER_DATASETS else _UNNAMED_DATASET


def _iter_private_locations(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the text of each string in `value` that is a private location."""
    if isinstance(value, dict):
        for name, child in value.items():
            if name not in _FREE_TEXT_KEYS:
                yield from _iter_private_locations(child, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for child in value:
            yield from _iter_private_locations(child, key)
    elif isinstance(value, str):
        # A bare word, such as the name of a method, may equal a file's name by coincidence.
        is_relative_path = re.search(r"[./\\]", value) and os.path.exists(value)  # noqa: PTH110
        if (
            is_relative_path
            or _LOCAL_PATH_PATTERN.match(value)
            or _PRIVATE_URL_PATTERN.match(value)
        ):
            yield key, value
