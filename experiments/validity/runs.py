"""Coverage of a run's intervals and of paired comparisons, on simulated test sets."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from cois_lightning.evaluation.confidence_intervals import compute_confidence_intervals
from cois_lightning.evaluation.paired import compare_over_seeds
from cois_lightning.evaluation.predictions import (
    POLARITIES,
    AnyPredictions,
    Predictions,
    RatingPredictions,
)
from experiments.validity.designs import Row, make_equal_sizes, make_zipf_sizes, measure_coverage

_POPULATION_SIZE = 400_000
_SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class Design:
    """A simulated test set. Each image has a normal margin, and is correct if that is positive.

    Attributes:
        sizes: The number of images in each group, `(groups,)`.
        margin: The mean margin.
        group_sd: The standard deviation (SD) of a group's margin, which both methods share. With
            the defaults, the groups' accuracies have an SD of 0.11.
        image_sd: The SD of an image's margin, which both methods share.
        method_group_sd: The SD of one method's advantage in a group.
        method_image_sd: The SD of one run's advantage on an image.
        prevalence_sd: The SD of a group's log odds of the positive class.
        fold_fractions: The fraction of the groups in each fold.
        seed_counts: The number of runs of each of the two methods.
        is_rating: Whether the target is a rating instead of a binary class.
    """

    sizes: np.ndarray
    margin: float = 0.9
    group_sd: float = 0.38
    image_sd: float = 1.0
    method_group_sd: float = 0.25
    method_image_sd: float = 0.5
    prevalence_sd: float = 0.5
    fold_fractions: tuple[float, ...] = (1.0,)
    seed_counts: tuple[int, int] = (1, 1)
    is_rating: bool = False

    def draw_runs(self, rng: np.random.Generator, advantage: float) -> list[list[AnyPredictions]]:
        """Draw a test set, and the predictions of two methods on it.

        Args:
            rng: The random number generator.
            advantage: The amount by which the first method's mean margin is larger.

        Returns:
            For each method, the predictions of each of its runs.
        """
        group_count = len(self.sizes)
        groups = np.repeat(np.arange(group_count), self.sizes)

        def draw_noise(group_sd: float, image_sd: float) -> np.ndarray:
            """Return the sum of a normal group effect and a normal image effect, `(images,)`."""
            group_noise = rng.normal(0, group_sd, group_count)[groups]
            return group_noise + rng.normal(0, image_sd, len(groups))

        boundaries = np.cumsum(self.fold_fractions) * group_count
        folds = np.searchsorted(boundaries, rng.permutation(group_count) + 0.5)[groups]
        images = np.arange(len(groups)).astype(str)
        group_names = groups.astype(str) if self.sizes.max() > 1 else None
        ratings = draw_noise(self.prevalence_sd, 1)
        uniform_draws = rng.random(len(groups))
        positive_rates = expit(draw_noise(self.prevalence_sd, 0))
        labels = (uniform_draws < positive_rates).astype(int)
        shared_noise = draw_noise(self.group_sd, self.image_sd)

        def make_run(margin: float, noise: np.ndarray) -> AnyPredictions:
            """Return the predictions of a run whose images have the margins `margin + noise`."""
            if self.is_rating:
                return RatingPredictions(
                    images, folds, ratings, margin * ratings + noise, groups=group_names
                )
            positive = expit((2 * labels - 1) * (margin + noise))
            probabilities = np.column_stack([1 - positive, positive])
            return Predictions(POLARITIES, images, folds, labels, probabilities, groups=group_names)

        methods = []
        for shift, seed_count in zip((advantage, 0), self.seed_counts, strict=True):
            noise = shared_noise + draw_noise(self.method_group_sd, 0)
            seed_noises = [draw_noise(0, self.method_image_sd) for _ in range(seed_count)]
            margin = self.margin + shift
            methods.append([make_run(margin, noise + seed_noise) for seed_noise in seed_noises])
        return methods

    def compute_true_scores(self, advantage: float) -> dict[str, float]:
        """Approximate a method's true metrics on a very large sample of independent images.

        Args:
            advantage: The amount that is added to the mean margin.

        Returns:
            The metrics, by name.
        """
        population = replace(
            self, sizes=np.ones(_POPULATION_SIZE, int), fold_fractions=(1.0,), seed_counts=(1, 1)
        )
        runs, _ = population.draw_runs(np.random.default_rng(0), advantage)
        return runs[0].compute_metrics()


_EQUAL_GROUPS = Design(make_equal_sizes(20, 25))
_ZIPF_GROUPS = Design(make_zipf_sizes(20, 500))
_INDEPENDENT_IMAGES = Design(make_equal_sizes(100, 1))
GROUPED_DESIGNS = {
    "20 groups of 25": _EQUAL_GROUPS,
    "20 Zipf-sized groups": _ZIPF_GROUPS,
    "20 Zipf-sized groups in 5 folds": replace(_ZIPF_GROUPS, fold_fractions=(0.2,) * 5),
    "20 groups of 25, accuracy 95%": replace(_EQUAL_GROUPS, margin=2.4, group_sd=0.9),
    "20 groups of 25, no group effect": replace(
        _EQUAL_GROUPS, group_sd=0, method_group_sd=0, prevalence_sd=0
    ),
    "20 groups of 10 near-duplicates": Design(
        make_equal_sizes(20, 10),
        group_sd=1,
        image_sd=0.1,
        method_group_sd=0.5,
        method_image_sd=0.05,
    ),
    "200 posts of 1 to 4 images": Design(np.tile([1, 1, 1, 2, 4], 40), group_sd=0.8, image_sd=0.6),
    "20 Zipf-sized groups, ratings": replace(_ZIPF_GROUPS, is_rating=True),
}
PAIRED_DESIGNS = {
    "100 images": _INDEPENDENT_IMAGES,
    "100 images, 3 discordant": replace(
        _INDEPENDENT_IMAGES, method_group_sd=0, method_image_sd=0.09
    ),
    "300 images in unequal folds": Design(make_equal_sizes(300, 1), fold_fractions=(0.1, 0.3, 0.6)),
    "100 images, 3 seeds against 1": replace(_INDEPENDENT_IMAGES, seed_counts=(3, 1)),
    "100 images, ratings": replace(_INDEPENDENT_IMAGES, is_rating=True),
    **GROUPED_DESIGNS,
}


def simulate_single_runs(design: Design, draw_count: int) -> Iterator[Row]:
    """Measure the coverage of a single run's confidence intervals.

    Args:
        design: The distribution of the test sets.
        draw_count: The number of test sets.

    Yields:
        One row per metric, with its coverage over the draws in which it has an interval.
    """
    rng = np.random.default_rng(1)
    bounds = defaultdict(list)
    for _ in range(draw_count):
        runs, _ = design.draw_runs(rng, advantage=0)
        for metric, interval in compute_confidence_intervals(runs[0]).items():
            if interval:
                bounds[metric].append(interval)
    true_scores = design.compute_true_scores(0)
    for metric, metric_bounds in bounds.items():
        yield {"measure": metric} | measure_coverage(np.array(metric_bounds), true_scores[metric])


def simulate_comparisons(design: Design, advantage: float, draw_count: int) -> Iterator[Row]:
    """Measure the coverage of the intervals of paired differences.

    Args:
        design: The distribution of the test sets.
        advantage: The amount by which the first method's mean margin is larger.
        draw_count: The number of test sets.

    Yields:
        One row per metric. The row of accuracy also has the test's rejection rate, and the number
        of draws in which the p-value and the interval disagree.
    """
    rng = np.random.default_rng(2)
    results = [compare_over_seeds(*design.draw_runs(rng, advantage)) for _ in range(draw_count)]
    first_scores = design.compute_true_scores(advantage)
    second_scores = design.compute_true_scores(0)
    for metric in results[0]:
        if metric == "p_value":
            continue
        intervals = [result[metric]["interval"] for result in results]
        bounds = np.array([interval for interval in intervals if interval])
        true_difference = first_scores[metric] - second_scores[metric]
        row = {"measure": metric} | measure_coverage(bounds, true_difference)
        if metric == "accuracy":
            is_rejected = np.array([result["p_value"] < _SIGNIFICANCE_LEVEL for result in results])
            excludes_zero = (bounds[:, 0] > 0) | (bounds[:, 1] < 0)
            row["rejected"] = round(float(is_rejected.mean()), 4)
            row["disagreements"] = int((is_rejected != excludes_zero).sum())
        yield row
