"""FI: the Flickr and Instagram images of You et al., in eight emotions."""

from pathlib import Path
from typing import Any

from cois_lightning.data.datasets import download
from cois_lightning.data.datasets.common import build_public_dataset, check_sample_size
from cois_lightning.data.datasets.image_folder import load_image_folder
from cois_lightning.data.image_dataset import ImageDataset
from cois_lightning.errors import UserError
from cois_lightning.storage.digests import compute_file_sha256
from cois_lightning.storage.paths import get_data_root

# Flickr's "no longer available" placeholder, which replaces 1,356 of the images in the mirror.
_PLACEHOLDER_SHA256 = "aea1699b454aafb0169cbd7bf0e71f90d5f02c7f9743ba7da404ff7f7a414248"


def load_fi(
    root: str | None = None,
    polarity: bool = False,
    home: str = "fi",
    sample: int | None = None,
    **scale_options: Any,
) -> ImageDataset:
    """Load FI from the user's copy if there is one, and otherwise from the public mirror.

    The user's copy is read by `load_image_folder`. From the mirror, Flickr's placeholder image is
    excluded, and so are all but the first of identical files.

    Args:
        root: The user's copy, with a subdirectory per emotion.
        polarity: Map the eight emotions to negative and positive.
        home: The subdirectory of `COIS_DATA` that is the user's copy if `root` is not given.
        sample: Use only this many images of the mirror: those with the lowest SHA-256. The
            selection is pseudorandom, and is a subset of every larger sample.
        **scale_options: `kind` and `classes`, as for `load_image_folder`.

    Returns:
        The dataset.

    Raises:
        UserError: If `sample` is invalid or is given for the user's copy, or the download fails.
    """
    if root or (get_data_root() / home).is_dir():
        if sample is not None:
            raise UserError(
                f"data.sample={sample} applies only to FI's public mirror. For a local copy, use "
                "label_budget."
            )
        return load_image_folder(root, polarity=polarity, home=home, **scale_options)
    check_sample_size(sample)
    directory = download.FI.fetch_directory()
    paths_by_sha256: dict[str, Path] = {}
    for path in sorted(directory.glob("*/[!.]*.jpg")):
        paths_by_sha256.setdefault(compute_file_sha256(path), path)
    paths_by_sha256.pop(_PLACEHOLDER_SHA256, None)
    paths = [paths_by_sha256[sha256] for sha256 in sorted(paths_by_sha256)[:sample]]
    emotions = {path: path.parent.name for path in paths}
    return build_public_dataset(directory, emotions, polarity=polarity, **scale_options)
