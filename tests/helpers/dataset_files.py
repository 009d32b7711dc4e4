"""Write the files that dataset loaders read, and inspect the loaded datasets."""

import numpy as np
import pytest

from cois_lightning.data.image_io import inspect_image
from cois_lightning.data.splits import Split
from tests.helpers.images import make_photo


def write_file(path, text):
    """Write `text` to `path` as UTF-8 without translating newlines, creating its directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


def touch_files(root, *names):
    """Create the empty files `names` below `root`, and return `root` as a string."""
    for name in names:
        write_file(root / name, "")
    return str(root)


def write_images(root, seeds_by_name):
    """Write a 16 x 16 image for each name below `root`; equal seeds give equal images."""
    for name, seed in seeds_by_name.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        make_photo(seed, 16, 16).save(root / name)


def write_you_dataset(root):
    """Write six images, with 0 to 5 positive votes, in the layout of You et al.'s dataset."""
    entries_by_agreement = {
        "three": "a 0,b 0,c 0,d 1,e 1,f 1",
        "four": "a 0,b 0,e 1,f 1",
        "five": "a 0,f 1",
    }
    for agreement, entries in entries_by_agreement.items():
        text = entries.replace(" ", ".jpg ").replace(",", "\r\n\n")
        write_file(root / f"ground_truth/twitter_{agreement}_agrees.txt", text)
    write_images(root, {f"images/{stem}.jpg": seed for seed, stem in enumerate("abcdef")})


def get_labels_by_image(dataset):
    """Return the formatted label of each image of `dataset`, by image name."""
    return {name: dataset.targets.format_label(index) for index, name in enumerate(dataset.images)}


def split_images(dataset, method="holdout"):
    """Split `dataset` into one fold, and return the image names of train, val and test."""
    (fold,) = Split(method)(dataset, np.arange(len(dataset.images)))
    return {
        split_name: [dataset.images[index] for index in indices]
        for split_name, indices in fold.splits.items()
    }


def inspect_voc100(data_root):
    """Return the voc100 directory, its image names and its `ImageFile`s, or skip the test."""
    directory = data_root / "voc100"
    if not directory.exists():
        pytest.skip("COIS_DATA has no voc100")
    paths = sorted((directory / "images").iterdir())
    return directory, [path.name for path in paths], [inspect_image(path) for path in paths]
