"""Write small datasets of labeled images."""

import csv
import itertools
from hashlib import sha256

from tests.helpers.images import make_photo
from tests.helpers.training import TINY_ENCODER_OVERRIDES

CLASSES = ("negative", "positive")
PROBE_OVERRIDES = ("model=probe", *TINY_ENCODER_OVERRIDES)


def write_dataset(root, **image_counts):
    """Write distinct images to root/SPLIT/CLASS, and return each split's image names."""
    names_by_split = {}
    seeds = itertools.count()
    for split_name, image_count in image_counts.items():
        names = [f"{split_name}/{CLASSES[index % 2]}/{index}.png" for index in range(image_count)]
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            make_photo(next(seeds), 160, 120).save(root / name)
        names_by_split[split_name] = names
    return names_by_split


def write_csv(path, rows):
    """Write `rows` to the CSV file `path`, and return `path`."""
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def hash_files(root, names):
    """Return the set of SHA-256 digests of the files `names` below `root`."""
    return {sha256((root / name).read_bytes()).hexdigest() for name in names}
