"""The delete-one jackknife of a run's metrics, over groups of images or over single images."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cois_lightning.evaluation.metrics import ResampledMetrics
from cois_lightning.evaluation.predictions import AnyPredictions

_MAX_REPLICATES = 2000
_MAX_WEIGHTS_PER_BATCH = 2_000_000


class Jackknife:
    """A jackknife that deletes the same independent units from several runs.

    A unit is a group, or an image that is in no group. With more than 2,000 units, each replicate
    deletes a random block of them.

    Args:
        runs: The predictions whose images and groups define the units.
    """

    def __init__(self, runs: Sequence[AnyPredictions]) -> None:
        """Assign the images to units, and the units to replicates."""
        self._images = np.unique(np.concatenate([run.images for run in runs]))
        self._image_units = _assign_units(self._images, runs)
        self._unit_count = int(self._image_units.max()) + 1
        self._replicate_count = min(self._unit_count, _MAX_REPLICATES)
        permutation = np.random.default_rng(0).permutation(self._unit_count)
        self._unit_replicates = permutation % self._replicate_count

    @property
    def has_groups(self) -> bool:
        """Whether any unit contains several images."""
        return self._unit_count < len(self._images)

    def sum_by_image(self, run: AnyPredictions, values: np.ndarray) -> np.ndarray:
        """Sum a run's rows by distinct image.

        Args:
            run: One of the jackknife's runs.
            values: One value per row of `run`, `(rows,)`.

        Returns:
            The sums, `(images,)`.
        """
        return np.bincount(np.searchsorted(self._images, run.images), values, len(self._images))

    def sum_by_unit(self, run: AnyPredictions, values: np.ndarray) -> np.ndarray:
        """Sum a run's rows by unit.

        Args:
            run: One of the jackknife's runs.
            values: One value per row of `run`, `(rows,)`.

        Returns:
            The sums, `(units,)`.
        """
        return np.bincount(self._get_units(run), values, self._unit_count)

    def compute_replicates(self, run: AnyPredictions) -> ResampledMetrics:
        """Compute each metric's mean over folds, with each unit deleted in turn.

        A fold is weighted by the fraction of its rows that remain, so it may hold a single group.

        Args:
            run: One of the jackknife's runs.

        Returns:
            Each metric's values, `(replicates,)`, with NaN where it is undefined.
        """
        totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(1))
        total_weights: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(1))
        for fold in run.split_by_fold().values():
            row_replicates = self._unit_replicates[self._get_units(fold)]
            deleted_counts = np.bincount(row_replicates, minlength=self._replicate_count)
            fold_weights = 1 - deleted_counts / len(row_replicates)
            for metric, values in self._compute_fold_replicates(fold, row_replicates).items():
                is_defined = np.isfinite(values)
                totals[metric] = totals[metric] + np.where(is_defined, values, 0) * fold_weights
                total_weights[metric] = total_weights[metric] + is_defined * fold_weights
        return {
            metric: _average_classes(totals[metric], total_weights[metric]) for metric in totals
        }

    def compute_variance(self, replicates: np.ndarray) -> float:
        """Compute the jackknife variance of an estimate.

        Args:
            replicates: The estimate in each replicate, `(replicates,)`.

        Returns:
            The variance, or NaN if a deletion leaves the estimate undefined.
        """
        return float((self._replicate_count - 1) * replicates.var())

    def _get_units(self, run: AnyPredictions) -> np.ndarray:
        """Return the unit index of each row of `run`."""
        return self._image_units[np.searchsorted(self._images, run.images)]

    def _compute_fold_replicates(
        self, fold: AnyPredictions, row_replicates: np.ndarray
    ) -> ResampledMetrics:
        """Return one fold's metrics in every replicate, `(classes or 1, replicates)`.

        `row_replicates` has the index of the replicate that deletes each row of `fold`. A replicate
        that deletes none of them has the full fold's value.
        """
        row_count = len(row_replicates)
        replicates = {
            metric: np.repeat(np.atleast_2d(values), self._replicate_count, axis=1)
            for metric, values in fold.compute_weighted_metrics(np.ones((row_count, 1))).items()
        }
        affected = np.unique(row_replicates)
        batch_size = max(1, _MAX_WEIGHTS_PER_BATCH // row_count)
        for start in range(0, len(affected), batch_size):
            batch = affected[start : start + batch_size]
            weights = (row_replicates[:, None] != batch).astype(float)
            with np.errstate(invalid="ignore", divide="ignore"):
                for metric, values in fold.compute_weighted_metrics(weights).items():
                    replicates[metric][:, batch] = values
        return replicates


def compute_row_weights(run: AnyPredictions) -> np.ndarray:
    """Compute each row's weight in a mean over folds.

    Args:
        run: The predictions of all folds.

    Returns:
        The weights, `(rows,)`. They sum to 1, and each fold has the same total.
    """
    _, fold_indices, fold_sizes = np.unique(run.folds, return_inverse=True, return_counts=True)
    return 1 / (len(fold_sizes) * fold_sizes[fold_indices])


def _assign_units(images: np.ndarray, runs: Sequence[AnyPredictions]) -> np.ndarray:
    """Return the index of the jackknife unit of each of the sorted `images`.

    Images are in one unit if a group in any run connects them, directly or transitively. Every
    other image is a unit of its own.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = [np.zeros((2, 0), int)]
    for run in runs:
        if run.groups is not None:
            is_grouped = run.groups != ""
            members = np.searchsorted(images, run.images[is_grouped])
            _, first_rows, group_indices = np.unique(
                run.groups[is_grouped], return_index=True, return_inverse=True
            )
            edges.append(np.stack([members, members[first_rows][group_indices]]))
    sources, targets = np.hstack(edges)
    graph = coo_array((np.ones(len(sources)), (sources, targets)), shape=(len(images),) * 2)
    return connected_components(graph, directed=False)[1]


def _average_classes(totals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the mean of `totals / weights` over the classes whose weight is positive.

    Both are `(classes, replicates)`. The result is `(replicates,)`, with NaN where no class has
    weight.
    """
    is_defined = weights > 0
    class_means = totals / np.where(is_defined, weights, 1)
    with np.errstate(invalid="ignore"):
        return class_means.sum(axis=0) / is_defined.sum(axis=0)
