"""Images in one directory per adjective-noun pair (ANP), as in the Visual Sentiment Ontology."""

from collections import defaultdict

import torch
from torch import Tensor

from cois_lightning.data.file_discovery import ImageListing
from cois_lightning.data.image_dataset import ImageDataset
from cois_lightning.errors import UserError
from cois_lightning.storage.paths import expand_user
from cois_lightning.targets import Targets

_ROOT_REMEDY = (
    "Set data.root to a directory that has a subdirectory of images for each adjective-noun pair."
)


class _HardTargets(Targets):
    """Targets without soft labels, which for thousands of classes would take gigabytes."""

    @property
    def shares(self) -> Tensor:
        """An empty tensor, `(images, 0)`."""
        return torch.empty(len(self.labels), 0)


def load_anp_images(root: str | None, per_concept: int | None = None) -> ImageDataset:
    """Load images that are labeled by the name of their parent directory, at any depth.

    Args:
        root: The directory below which the concept directories are.
        per_concept: Use only the first this many images of each concept, or None for all.

    Returns:
        The dataset, with the concepts in alphabetical order as its classes.

    Raises:
        UserError: If `root` has fewer than two concepts, or `per_concept` is invalid.
    """
    if not root:
        raise UserError(f"The concept images aren't specified. {_ROOT_REMEDY}")
    directory = expand_user(root)
    if not directory.is_dir():
        raise UserError(f"{root} is not a directory. {_ROOT_REMEDY}")
    if per_concept is not None and not (isinstance(per_concept, int) and per_concept > 0):
        raise UserError(
            f"data.per_concept must be a positive integer, or null for all, and is {per_concept}."
        )
    images_by_concept = defaultdict(list)
    for path in ImageListing(directory).image_paths:
        if path.parent != directory:
            images_by_concept[path.parent.name].append(path.relative_to(directory).as_posix())
    if len(images_by_concept) < 2:
        raise UserError(f"{directory} holds fewer than two concepts. {_ROOT_REMEDY}")

    concepts = tuple(sorted(images_by_concept))
    images = []
    labels = []
    for label, concept in enumerate(concepts):
        concept_images = images_by_concept[concept][:per_concept]
        images += concept_images
        labels += [label] * len(concept_images)
    targets = _HardTargets(concepts, torch.tensor(labels))
    return ImageDataset(directory, images, targets, user_supplied=True)
