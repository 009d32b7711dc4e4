"""Provide the training data for the `fit` methods of a model's components."""

import numpy as np
import torch
from torch import Tensor, nn

from cois_lightning.data.cached_dataset import CachedDataset
from cois_lightning.data.splits import draw_stratified_positions
from cois_lightning.features import Column
from cois_lightning.models.encoder import Encoder
from cois_lightning.models.fit_context import FitContext, has_fit
from cois_lightning.models.regions import DetectedRegions
from cois_lightning.targets import OutputSpace, Targets

_INNER_FOLD_COUNT = 5


def make_fit_context(
    dataset: CachedDataset,
    targets: Targets,
    output_space: OutputSpace,
    indices: np.ndarray,
    seed: int,
    fold_number: int,
) -> FitContext:
    """Collect the data of some images, in five stratified inner folds that separate no duplicates.

    Args:
        dataset: The images and their feature cache.
        targets: The labels of all images of `dataset`.
        output_space: Determines how the labels are encoded.
        indices: The dataset indices of the images to fit on.
        seed: The seed of the inner folds, and of the components' random draws.
        fold_number: The number of the outer fold.

    Returns:
        The context for the images at `indices`.
    """
    fit_targets = output_space.make_training_targets(targets).select_rows(torch.from_numpy(indices))
    labels = targets.labels.numpy()[indices]
    positions = draw_stratified_positions(
        labels, dataset.split_groups[indices], (seed, fold_number)
    )
    inner_folds = torch.from_numpy(positions * _INNER_FOLD_COUNT).long()

    def read_column(column: Column) -> Tensor:
        """Return the values of `column` at `indices`, computing those that aren't cached."""
        dataset.populate_cache([column], indices)
        return dataset.read_column(column, indices)

    return FitContext(read_column, fit_targets, inner_folds, seed)


def needs_fit_step(model: nn.Module) -> bool:
    """Return whether a component has a `fit` or `initialize` step with state of its own."""
    if hasattr(model.head, "initialize"):
        return True
    delegating_methods = (Encoder.fit, DetectedRegions.fit)
    return any(
        has_fit(module) and getattr(type(module), "fit", None) not in delegating_methods
        for module in model.modules()
    )
