"""The metadata of a saved model, `model.json`. It is read and validated without torch."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from cois_lightning.config import specs
from cois_lightning.config.registry import get_stable_name
from cois_lightning.errors import UserError, format_truncated_list
from cois_lightning.runs.hub import HubReference, download_snapshot, is_hub_reference
from cois_lightning.storage.digests import compute_digest, get_cached_file_sha256
from cois_lightning.storage.json_files import read_json
from cois_lightning.storage.paths import expand_user

FORMAT_VERSION = 2
METADATA_FILE = "model.json"
HASHES_FILE = "hashes.safetensors"
WEIGHTS_FILE = "weights.safetensors"

MODEL_FILES = (METADATA_FILE, WEIGHTS_FILE, HASHES_FILE)
"""The files of a model that are uploaded to the Hugging Face Hub, and downloaded from it."""

WITHHELD_COUNT_KEY = "withheld_training_images"
"""The key of `model.json` for the number of training images whose hashes were not uploaded."""

BUILTIN_MODEL_DIRECTORY = Path(__file__).resolve().parent / "builtin_model"
"""The directory of the model that ships with the package."""

BUILTIN_MODEL_NAME = "builtin"
"""The name that selects the built-in model wherever a run directory is expected."""


def read_model_metadata(run: str | Path) -> tuple[Path, dict[str, Any]]:
    """Locate a saved model, and read its metadata.

    Args:
        run: A run directory, a model directory, `builtin`, or `hf://OWNER/NAME[@REVISION]`, which
            is downloaded unless it is cached.

    Returns:
        The model directory, and the content of its `model.json`, which is not migrated.

    Raises:
        UserError: If the model is missing, is damaged, or has a newer format.
    """
    if is_hub_reference(run):
        path = download_snapshot(HubReference.parse(run), MODEL_FILES)
    elif run == BUILTIN_MODEL_NAME and not Path(run).exists():
        path = BUILTIN_MODEL_DIRECTORY
    else:
        path = expand_user(run)
    directory = path if (path / METADATA_FILE).exists() else path / "model"
    try:
        metadata = read_json(directory / METADATA_FILE)
        format_version = int(metadata["format_version"])
    except OSError as error:
        message = f"{path} holds no saved model. Name the directory of a finished run"
        run_paths = sorted(str(file.parents[1]) for file in path.glob(f"*/model/{METADATA_FILE}"))
        choices = f", such as {format_truncated_list(run_paths)}" if run_paths else ""
        raise UserError(f"{message}{choices}.") from error
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{directory / METADATA_FILE} is damaged.") from error
    if format_version > FORMAT_VERSION:
        raise UserError(f"{path} was saved by a newer COIS. Upgrade to open it.")
    return directory, metadata


def compute_model_digest(directory: Path, metadata: dict[str, Any]) -> str:
    """Compute the digest that identifies a saved model.

    Args:
        directory: The model directory.
        metadata: The content of its `model.json`, before any migration.

    Returns:
        A digest of the metadata and of the weights file.

    Raises:
        UserError: If the weights file cannot be read.
    """
    try:
        return compute_digest(metadata, get_cached_file_sha256(directory / WEIGHTS_FILE))
    except OSError as error:
        raise UserError(f"{directory / WEIGHTS_FILE} is missing or damaged.") from error


def read_training_sha256s(directory: Path, metadata: dict[str, Any]) -> list[str]:
    """Read the SHA-256 digests of a model's training images.

    Args:
        directory: The model directory.
        metadata: The content of its `model.json`.

    Returns:
        Hexadecimal digests, in the order of the model's perceptual hashes.
    """
    if "training_images" in metadata:
        return metadata["training_images"]
    from safetensors.numpy import load_file

    sha256_rows = load_file(directory / HASHES_FILE)["fingerprints"]
    return [row.tobytes().hex() for row in sha256_rows]


def migrate_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Convert a model's metadata to the current format.

    Args:
        metadata: The content of a `model.json` of the current or any earlier format.

    Returns:
        A converted copy.
    """
    metadata = deepcopy(metadata)
    if metadata["format_version"] == 1:  # which stores import paths in place of stable names
        for spec in specs.iter_specs(metadata["spec"]):
            spec["_target_"] = get_stable_name(spec["_target_"])
    return metadata | {"format_version": FORMAT_VERSION}
