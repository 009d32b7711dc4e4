"""Generate image directories whose tint identifies an adjective-noun pair."""

import numpy as np
from PIL import Image

from tests.helpers.images import make_photo

CONCEPT_TINTS = {
    "dark_sea": (0, 0, 90),
    "dead_leaves": (90, 0, 0),
    "fresh_grass": (0, 90, 0),
    "warm_sun": (90, 90, 0),
}
IMAGES_PER_CLASS = 16


def write_class_directories(root, concepts_by_class, seed):
    """Write a directory for each class, whose images cycle through its concepts' tints."""
    for class_index, (class_name, concepts) in enumerate(concepts_by_class.items()):
        (root / class_name).mkdir(parents=True)
        for image_index in range(IMAGES_PER_CLASS):
            tint = np.uint8(CONCEPT_TINTS[concepts[image_index % len(concepts)]])
            pixels = np.asarray(make_photo([seed, class_index, image_index], 72, 72)) // 2 + tint
            Image.fromarray(pixels).save(root / class_name / f"{class_name}{image_index}.png")
    return root


def write_concept_directories(root):
    """Write a directory for each concept in `CONCEPT_TINTS`, and return `root`."""
    return write_class_directories(root, {name: [name] for name in CONCEPT_TINTS}, seed=1)
