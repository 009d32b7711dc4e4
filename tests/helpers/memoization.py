"""Memoize the deterministic steps that hundreds of training runs repeat with equal inputs.

Each key is the complete content of the input, so a run computes the same results as without this.
Only the references that training uses are patched, and the unit tests call the originals.
"""

import hashlib
import io
import pickle
from functools import cache, wraps

from lightning_fabric.utilities import registry
from omegaconf import OmegaConf

from cois_lightning.data import cached_dataset


def install_memoization(patch):
    """Replace the repeated steps with memoized ones, through the `pytest.MonkeyPatch` `patch`."""
    patch.setattr(OmegaConf, "load", staticmethod(_memoize_yaml_parsing(OmegaConf.load)))
    # For each Trainer, Lightning reads the entry points of every installed distribution.
    patch.setattr(registry, "entry_points", cache(registry.entry_points), raising=False)
    group_duplicates = _memoize_duplicate_search(cached_dataset.group_duplicates)
    patch.setattr(cached_dataset, "group_duplicates", group_duplicates)
    compute_hashes = _memoize_perceptual_hashes(cached_dataset.compute_perceptual_hashes)
    patch.setattr(cached_dataset, "compute_perceptual_hashes", compute_hashes)


def _memoize_yaml_parsing(load_yaml):
    """Memoize `OmegaConf.load` for open files. Hydra parses about 25 for every command."""

    @cache
    def parse_and_pickle(text):
        return pickle.dumps(load_yaml(io.StringIO(text)))

    def load_memoized(file):
        if not isinstance(file, io.TextIOBase):
            return load_yaml(file)
        text = file.read()
        try:
            return pickle.loads(parse_and_pickle(text))  # Hydra modifies it; deepcopy is slower
        except Exception:  # raise it again with the file's name in the message
            file.seek(0)
            return load_yaml(file)

    return load_memoized


def _memoize_duplicate_search(group_duplicates):
    """Memoize `group_duplicates` by the pixels of all thumbnails."""
    group_ids_by_digest = {}

    @wraps(group_duplicates)  # the code digest finds the source by the function's name
    def group_memoized(image_count, read_thumbnails, *args, **kwargs):
        digest = _hash_pixels(read_thumbnails(range(image_count)))
        if digest not in group_ids_by_digest:
            group_ids = group_duplicates(image_count, read_thumbnails, *args, **kwargs)
            group_ids_by_digest[digest] = group_ids
        return group_ids_by_digest[digest].copy()

    return group_memoized


def _memoize_perceptual_hashes(compute_hashes):
    """Memoize `compute_perceptual_hashes` by the pixels of a batch of thumbnails."""
    hashes_by_digest = {}

    @wraps(compute_hashes)
    def compute_memoized(thumbnails):
        digest = _hash_pixels(thumbnails)
        if digest not in hashes_by_digest:
            hashes_by_digest[digest] = compute_hashes(thumbnails)
        return hashes_by_digest[digest].clone()

    return compute_memoized


def _hash_pixels(thumbnails):
    """Return a digest of a uint8 tensor of thumbnails."""
    return hashlib.blake2b(thumbnails.contiguous().numpy()).digest()
