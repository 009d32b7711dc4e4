"""Coverage of the intervals of `cois summarize`, on simulated tables of posts."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri, softmax

from cois_lightning.evaluation.clustered import make_cells
from cois_lightning.evaluation.estimator import GroupEstimator, SkippedImages
from cois_lightning.evaluation.ppi import MIN_LABEL_COUNT, Estimate, PPISample
from experiments.validity.designs import Row, make_equal_sizes, make_zipf_sizes, measure_coverage

_CLASS_VALUES = np.array([-1.0, 0.0, 1.0])
_MEASURES = ("negative", "neutral", "positive", "mean")
_GROUP_SHIFT = 0.3  # of the second `--by` group's latent sentiment


class Posts(NamedTuple):
    """A simulated table of posts, in which several rows can show one image.

    Attributes:
        probabilities: The model's class probabilities, `(images, classes)`.
        labels: The true class indices, `(images,)`.
        row_images: Each row's image index, `(rows,)`.
        row_clusters: Each row's cluster index, `(rows,)`.
        row_groups: Each row's `--by` group, 0 or 1, `(rows,)`.
    """

    probabilities: np.ndarray
    labels: np.ndarray
    row_images: np.ndarray
    row_clusters: np.ndarray
    row_groups: np.ndarray


@dataclass(frozen=True)
class Design:
    """A population of posts whose three classes are thresholds on a standard normal sentiment.

    Attributes:
        sizes: The number of original images that each cluster posts, `(clusters,)`.
        label_count: The number of images that are sampled for labeling.
        prevalences: The prevalences of negative and neutral in the first group.
        cluster_sd: The standard deviation (SD) of a cluster's sentiment.
        interaction_sd: The SD of the interaction between cluster and group.
        model_bias_sd: The SD of the model's error in a cluster.
        is_nested: Whether each cluster lies within one group.
        max_reposts: The limit on an image's row count, which follows Zipf's law with exponent 2.
        cross_cluster_fraction: The fraction of reposts that are assigned to a random cluster.
        skip_rates: The probability that a rater skips an image, by group and then by class.
    """

    sizes: np.ndarray
    label_count: int = 200
    prevalences: tuple[float, float] = (0.25, 0.2)
    cluster_sd: float = 0.0
    interaction_sd: float = 0.0
    model_bias_sd: float = 0.0
    is_nested: bool = False
    max_reposts: int = 1
    cross_cluster_fraction: float = 0.0
    skip_rates: tuple[tuple[float, ...], ...] = ((0, 0, 0), (0, 0, 0))

    def compute_true_prevalence(self, group: int) -> np.ndarray:
        """Compute the class prevalences in the population.

        Args:
            group: The `--by` group, 0 or 1.

        Returns:
            The prevalences of negative, neutral and positive, `(3,)`.
        """
        cumulative = ndtr(self._compute_thresholds() - _GROUP_SHIFT * group)
        return np.diff([0, *cumulative, 1])

    def draw_posts(self, rng: np.random.Generator) -> Posts:
        """Draw a table from the population.

        Args:
            rng: The random number generator.

        Returns:
            The table, with the true label and the model's prediction for every image.
        """
        cluster_count = len(self.sizes)
        clusters = np.repeat(np.arange(cluster_count), self.sizes)
        groups = clusters % 2 if self.is_nested else rng.integers(2, size=len(clusters))
        image_sd = np.sqrt(1 - self.cluster_sd**2 - self.interaction_sd**2)
        latent = _GROUP_SHIFT * groups + rng.normal(0, image_sd, len(clusters))
        latent += rng.normal(0, self.cluster_sd, cluster_count)[clusters]
        latent += rng.normal(0, self.interaction_sd, cluster_count)[clusters] * (2 * groups - 1)
        labels = np.searchsorted(self._compute_thresholds(), latent)
        logits = 1.2 * np.eye(3)[labels] + rng.normal(size=(len(labels), 3))
        logits += rng.normal(0, self.model_bias_sd, (cluster_count, 3))[clusters]

        row_counts = rng.zipf(2, len(labels)).clip(max=self.max_reposts)
        row_images = np.repeat(np.arange(len(labels)), row_counts)
        is_repost = np.diff(row_images, prepend=-1) == 0
        is_reassigned = is_repost & (rng.random(len(row_images)) < self.cross_cluster_fraction)
        random_clusters = rng.choice(clusters, len(row_images))
        row_clusters = np.where(is_reassigned, random_clusters, clusters[row_images])
        probabilities = softmax(1.5 * logits, axis=1)
        return Posts(probabilities, labels, row_images, row_clusters, groups[row_images])

    def _compute_thresholds(self) -> np.ndarray:
        """Return the two class boundaries on the latent sentiment."""
        return ndtri(np.cumsum(self.prevalences))


_REPOSTS = Design(make_equal_sizes(400, 1), max_reposts=400)
_SKIPS = Design(make_equal_sizes(2000, 1), skip_rates=((0.5, 0, 0), (0.5, 0, 0)))
_CLUSTERS = Design(make_equal_sizes(20, 100), cluster_sd=0.4, model_bias_sd=0.4)
_ZIPF_CLUSTERS = replace(_CLUSTERS, sizes=make_zipf_sizes(20, 2000))
DESIGNS = {
    "Reposts, 200 of 400 images labelled": _REPOSTS,
    "Reposts, 380 of 400 images labelled": replace(_REPOSTS, label_count=380),
    "Reposts, 200 of 4,000 images labelled": replace(_REPOSTS, sizes=make_equal_sizes(4000, 1)),
    "Half of the negative images skipped": _SKIPS,
    "Opposite classes skipped in two groups": replace(
        _SKIPS, skip_rates=((0.5, 0, 0), (0, 0.2, 0.2))
    ),
    "20 clusters across groups": _CLUSTERS,
    "20 clusters with opposite effects in two groups": replace(
        _CLUSTERS, cluster_sd=0, interaction_sd=0.4
    ),
    "20 clusters within groups": replace(_CLUSTERS, is_nested=True),
    "20 clusters, 1,000 labels": replace(_CLUSTERS, label_count=1000, interaction_sd=0.2),
    "20 clusters, 3% negative": replace(_CLUSTERS, prevalences=(0.03, 0.2), cluster_sd=0.6),
    "20 clusters, no cluster effect": replace(_CLUSTERS, cluster_sd=0, model_bias_sd=0),
    "20 Zipf-sized clusters": replace(_ZIPF_CLUSTERS, interaction_sd=0.2),
    "20 Zipf-sized clusters, reposts across them": replace(
        _ZIPF_CLUSTERS, max_reposts=100, cross_cluster_fraction=0.5
    ),
    "20 Zipf-sized clusters, reposts and skips": replace(
        _ZIPF_CLUSTERS, max_reposts=100, cross_cluster_fraction=0.5, skip_rates=_SKIPS.skip_rates
    ),
}


def simulate_summaries(design: Design, draw_count: int) -> Iterator[Row]:
    """Measure how often the intervals contain the population's prevalences and mean.

    Args:
        design: The population.
        draw_count: The number of tables.

    Yields:
        One row per target and measure. The targets are all rows, the first group, and the second
        group minus the first.
    """
    rng = np.random.default_rng(3)
    first_prevalence = design.compute_true_prevalence(0)
    second_prevalence = design.compute_true_prevalence(1)
    true_prevalences = {
        "all": (first_prevalence + second_prevalence) / 2,
        "group": first_prevalence,
        "difference": second_prevalence - first_prevalence,
    }
    bounds = defaultdict(list)
    for _ in range(draw_count):
        for target, estimate in _estimate_targets(design, rng).items():
            bounds[target].append(estimate[1:])
    for target, prevalence in true_prevalences.items():
        true_values = [*prevalence, prevalence @ _CLASS_VALUES]
        target_bounds = np.array(bounds[target])
        for index, measure in enumerate(_MEASURES):
            coverage = measure_coverage(target_bounds[:, :, index], true_values[index])
            yield {"target": target, "measure": measure} | coverage


def _estimate_targets(design: Design, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Draw a table and its labels, and return each target's value and bounds, `(3, measures)`.

    The result is empty if a group has fewer than `MIN_LABEL_COUNT` labels.
    """
    posts = design.draw_posts(rng)
    _, first_rows, row_counts = np.unique(posts.row_images, return_index=True, return_counts=True)
    sampled = rng.choice(len(posts.labels), design.label_count, replace=False)
    image_groups = posts.row_groups[first_rows]
    skip_rates = np.array(design.skip_rates)[image_groups[sampled], posts.labels[sampled]]
    is_skipped = rng.random(len(sampled)) < skip_rates
    labeled = sampled[~is_skipped]
    if np.bincount(image_groups[labeled], minlength=2).min() < MIN_LABEL_COUNT:
        return {}
    labels = np.eye(3)[posts.labels[labeled]]
    sample = PPISample(posts.probabilities, row_counts, labeled, labels, np.ones(len(labeled)))
    skipped = SkippedImages(sampled[is_skipped], np.ones(is_skipped.sum()))
    estimators = [
        GroupEstimator(sample, skipped=skipped),
        GroupEstimator(sample.to_ratings(_CLASS_VALUES), skipped=skipped, value_range=(-1, 1)),
    ]
    estimates = []
    for rows in (slice(None), posts.row_groups == 0, posts.row_groups == 1):
        images, counts = np.unique(posts.row_images[rows], return_counts=True)
        cells = None
        if design.sizes.max() > 1:
            cells = make_cells(posts.row_clusters[rows], posts.row_images[rows])
        estimates.append(
            [estimator.estimate_group(images, counts, cells) for estimator in estimators]
        )
    overall, first, second = estimates
    targets: dict[str, list[Estimate]] = {
        "all": [estimate.get_estimate() for estimate in overall],
        "group": [estimate.get_estimate() for estimate in first],
        "difference": [
            minuend.subtract(subtrahend) for minuend, subtrahend in zip(second, first, strict=True)
        ],
    }
    return {target: np.hstack(measures) for target, measures in targets.items()}
