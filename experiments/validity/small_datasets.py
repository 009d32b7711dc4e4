"""Coverage of a run's intervals when a fold has only a few images of each class."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from cois_lightning.evaluation.confidence_intervals import compute_confidence_intervals
from cois_lightning.evaluation.predictions import Predictions
from experiments.validity.designs import Row, measure_coverage

_POPULATION_SCALE = 5000


@dataclass(frozen=True)
class Design:
    """A simulated dataset in stratified folds. The logits are standard normal, plus a margin.

    Attributes:
        class_sizes: The number of images of each class.
        margin: The amount that is added to the logit of the true class. 0 is a random classifier.
        fold_count: The number of folds.
    """

    class_sizes: tuple[int, ...]
    margin: float
    fold_count: int = 5

    def draw_run(self, rng: np.random.Generator) -> Predictions:
        """Draw the test predictions of all folds.

        Args:
            rng: The random number generator.

        Returns:
            One row per image.
        """
        class_count = len(self.class_sizes)
        labels = np.repeat(np.arange(class_count), self.class_sizes)
        rows = np.arange(len(labels))
        logits = rng.normal(size=(len(labels), class_count))
        logits[rows, labels] += self.margin
        classes = [str(index) for index in range(class_count)]
        folds = rows % self.fold_count
        return Predictions(classes, rows.astype(str), folds, labels, softmax(logits, axis=1))


DESIGNS = {
    "15 images, 3 classes, random": Design((5, 5, 5), margin=0),
    "30 images, 3 classes, random": Design((10, 10, 10), margin=0),
    "30 images, 3 classes": Design((10, 10, 10), margin=1.2),
    "60 images, 3 classes": Design((20, 20, 20), margin=1.2),
    "100 images, 10 of one of 2 classes": Design((90, 10), margin=1.2),
    "20 images, 2 classes, one fold": Design((10, 10), margin=1.2, fold_count=1),
    "200 images, 2 classes": Design((100, 100), margin=1.2),
}


def simulate_runs(design: Design, draw_count: int) -> Iterator[Row]:
    """Measure the coverage of a single run's confidence intervals.

    Args:
        design: The distribution of the datasets.
        draw_count: The number of datasets.

    Yields:
        One row per metric, with its coverage over the draws in which it has an interval.
    """
    rng = np.random.default_rng(1)
    bounds = defaultdict(list)
    for _ in range(draw_count):
        for metric, interval in compute_confidence_intervals(design.draw_run(rng)).items():
            if interval:
                bounds[metric].append(interval)
    population_sizes = tuple(_POPULATION_SCALE * size for size in design.class_sizes)
    population = replace(design, class_sizes=population_sizes, fold_count=1)
    true_scores = population.draw_run(rng).compute_metrics()
    for metric, metric_bounds in bounds.items():
        yield {"measure": metric} | measure_coverage(np.array(metric_bounds), true_scores[metric])
