"""Measure the coverage and width of the intervals of `cois summarize` on MVSA's published labels.

    cois predict $COIS_DATA/mvsa/data --out scored.csv
    python -m experiments.interval_coverage scored.csv

It draws random samples of the labels, among the images that the model was not trained on, and
writes coverage.csv. It also measures how often each sampling strategy is rejected as non-random,
and writes coverage_alarms.csv.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cois_lightning.analysis.labeled_sample import LabeledSample
from cois_lightning.analysis.model_provenance import find_scoring_model
from cois_lightning.analysis.sampling_tests import (
    detect_selection_bias,
    estimate_inclusion_probabilities,
)
from cois_lightning.analysis.scored_images import ScoredImages
from cois_lightning.analysis.training_overlap import find_training_overlap
from cois_lightning.data.datasets.mvsa import load_mvsa
from cois_lightning.data.labels.label_scale import LabelScale
from cois_lightning.evaluation.ppi import MIN_LABEL_COUNT, Estimate, PPISample
from cois_lightning.inference.score_files.reader import ScoresReader
from cois_lightning.storage.csv_writer import write_csv_records

Row = dict[str, Any]

_SAMPLE_SIZES = (50, 100, 200, 400)
_CLASS_VALUES = np.array([-1.0, 0.0, 1.0])
_CLASS_COUNT = len(_CLASS_VALUES)
_NEGATIVE = 0  # the class index
_MEASURES = ("negative", "neutral", "positive", "mean")
_NORMAL_CRITICAL_VALUE = 1.96
_COVERAGE_COLUMNS = (
    "case",
    "labels",
    "measure",
    "pictures",
    "truth",
    "model",
    "intervals",
    "coverage",
    "width",
    "alone_coverage",
    "alone_width",
    "narrower",
    "normal_coverage",
)


class CoverageCase:
    """A fully labeled population, and the group or the difference of groups that is estimated.

    The measures are the prevalences of the three classes and the mean sentiment.

    Attributes:
        probabilities: The model's class probabilities, `(images, 3)`.
        labels: The one-hot labels, `(images, 3)`.
        groups: The sorted image indices of one group, or of two groups that are subtracted.
    """

    def __init__(self, probabilities: np.ndarray, labels: np.ndarray, *groups: np.ndarray) -> None:
        """Define the population and its groups.

        Args:
            probabilities: The model's class probabilities, `(images, 3)`.
            labels: The class indices, `(images,)`.
            *groups: Up to two arrays of sorted image indices. By default, one group of all images.
        """
        self.probabilities = probabilities
        self.labels = _encode_one_hot(labels)
        self.groups = list(groups) or [np.arange(len(labels))]

    def compute_population_values(self, one_hot_classes: np.ndarray) -> np.ndarray:
        """Compute the measures from the classes of all images, without sampling.

        Args:
            one_hot_classes: The labels or the predicted classes, `(images, 3)`.

        Returns:
            The group's measures, or the first group's minus the second's, `(measures,)`.
        """
        prevalence = one_hot_classes[self.groups[0]].mean(axis=0)
        if len(self.groups) > 1:
            prevalence -= one_hot_classes[self.groups[1]].mean(axis=0)
        return np.append(prevalence, prevalence @ _CLASS_VALUES)

    def estimate_bounds(self, labeled_indices: np.ndarray) -> dict[str, np.ndarray]:
        """Compute each method's confidence intervals from one sample of labels.

        Args:
            labeled_indices: The sampled images, `(labeled,)`.

        Returns:
            The lower and upper bounds, `(2, measures)`, by the prefix of the method's columns: none
            for `cois summarize`, `alone_` for the labels without predictions, and `normal_` for
            PPI++ as published. Empty if a group has fewer than `MIN_LABEL_COUNT` labels.
        """
        sample = PPISample.from_simple_random_sample(
            self.probabilities, labeled_indices, self.labels[labeled_indices]
        )
        group_samples = [sample.select_group(group, np.ones(len(group))) for group in self.groups]
        if any(len(group.labeled_indices) < MIN_LABEL_COUNT for group in group_samples):
            return {}
        mean_lambda = sample.to_ratings(_CLASS_VALUES).estimate_lambda()
        tuned_lambda = np.append(sample.estimate_lambda(), mean_lambda)
        methods = {
            "": (_estimate_as_summarize, tuned_lambda),
            "alone_": (_estimate_as_summarize, np.zeros_like(tuned_lambda)),
            "normal_": (_estimate_with_normal_interval, tuned_lambda),
        }
        bounds = {}
        for prefix, (estimate_measures, ppi_lambda) in methods.items():
            estimate = estimate_measures(group_samples[0], ppi_lambda)
            if len(group_samples) > 1:
                estimate = estimate.subtract(estimate_measures(group_samples[1], ppi_lambda))
            bounds[prefix] = np.array([estimate.low, estimate.high])
        return bounds


def build_cases(probabilities: np.ndarray, labels: np.ndarray) -> dict[str, CoverageCase]:
    """Derive populations with a rare class and with groups from MVSA, which has neither.

    Args:
        probabilities: The model's class probabilities, `(images, 3)`.
        labels: The class indices, `(images,)`.

    Returns:
        The cases, by title.
    """
    rng = np.random.default_rng(0)
    cases = {"all images": CoverageCase(probabilities, labels)}

    # Make the negative class rare by subsampling it.
    other_indices = np.flatnonzero(labels != _NEGATIVE)
    negative_indices = rng.permutation(np.flatnonzero(labels == _NEGATIVE))
    for percent in (5, 1):
        negative_count = round(len(other_indices) * percent / (100 - percent))
        indices = np.concatenate([other_indices, negative_indices[:negative_count]])
        cases[f"{percent}% negative"] = CoverageCase(probabilities[indices], labels[indices])

    # Sample groups without replacement, with three times the weight on negative images.
    sampling_weights = np.where(labels == _NEGATIVE, 3, 1)
    order = (rng.exponential(size=len(labels)) / sampling_weights).argsort()
    tenth, tenth_complement = map(np.sort, np.split(order, [len(labels) // 10]))
    fifth, fifth_complement = map(np.sort, np.split(order, [len(labels) // 5]))
    predicted_negative = np.flatnonzero(probabilities.argmax(axis=1) == _NEGATIVE)
    return cases | {
        "a gloomy fifth": CoverageCase(probabilities, labels, fifth),
        "a gloomy tenth": CoverageCase(probabilities, labels, tenth),
        "those predicted negative": CoverageCase(probabilities, labels, predicted_negative),
        "the fifth minus the rest": CoverageCase(probabilities, labels, fifth, fifth_complement),
        "the tenth minus the rest": CoverageCase(probabilities, labels, tenth, tenth_complement),
    }


def simulate_coverage(case: CoverageCase, sample_size: int, draw_count: int) -> Iterator[Row]:
    """Measure each method's coverage and mean width over random samples of the labels.

    Args:
        case: The population and its groups.
        sample_size: The number of labels per sample, which is also the random seed.
        draw_count: The number of samples.

    Yields:
        One row per measure. None if fewer than a quarter of the samples have enough labels, since
        `cois summarize` rarely reports an interval for such a group.
    """
    rng = np.random.default_rng(sample_size)
    bounds_by_prefix = defaultdict(list)
    for _ in range(draw_count):
        labeled_indices = rng.choice(len(case.labels), sample_size, replace=False)
        for prefix, bounds in case.estimate_bounds(labeled_indices).items():
            bounds_by_prefix[prefix].append(bounds)
    interval_count = len(bounds_by_prefix[""])
    if interval_count < draw_count / 4:
        return

    true_values = case.compute_population_values(case.labels)
    predicted_classes = _encode_one_hot(case.probabilities.argmax(axis=1))
    columns = {"truth": true_values, "model": case.compute_population_values(predicted_classes)}
    for prefix, method_bounds in bounds_by_prefix.items():
        low, high = np.transpose(method_bounds, (1, 0, 2))
        is_covered = (low <= true_values) & (true_values <= high)
        columns[f"{prefix}coverage"] = is_covered.mean(axis=0)
        columns[f"{prefix}width"] = (high - low).mean(axis=0)
    columns["narrower"] = 1 - columns["width"] / columns["alone_width"]
    for measure_index, measure in enumerate(_MEASURES):
        yield {
            "labels": sample_size,
            "pictures": len(case.groups[0]),
            "intervals": interval_count,
            "measure": measure,
            **{name: round(values[measure_index], 4) for name, values in columns.items()},
        }


def simulate_selection_tests(
    images: ScoredImages,
    image_indices: np.ndarray,
    labels: np.ndarray,
    sample_size: int,
    draw_count: int,
) -> Iterator[Row]:
    """Measure how often `detect_selection_bias` rejects the samples of each sampling strategy.

    Args:
        images: The scored images.
        image_indices: The images that have a label, as indices into `images`, `(labeled,)`.
        labels: Their class indices, `(labeled,)`.
        sample_size: The number of labels per sample, which is also the random seed.
        draw_count: The number of simple random samples. Quota sampling has a fifth as many, and
            each deterministic strategy has one.

    Yields:
        One row per strategy, with its rejection rate.
    """
    rng = np.random.default_rng(sample_size)
    scale = LabelScale(classes=tuple(images.classes), ordered=True, values={})
    predicted_classes = images.predicted[image_indices]
    confidences = images.probabilities[image_indices].max(axis=1)

    def sample_by_quota(classes: np.ndarray) -> np.ndarray:
        """Sample equally many positions of each class index in `classes`."""
        quota = sample_size // _CLASS_COUNT
        class_samples = [
            rng.choice(np.flatnonzero(classes == class_index), quota, replace=False)
            for class_index in range(_CLASS_COUNT)
        ]
        return np.hstack(class_samples)

    def is_rejected(positions: np.ndarray) -> bool:
        """Return whether the sample at these positions of `image_indices` counts as biased."""
        sample = LabeledSample(
            scale=scale,
            image_indices=image_indices[positions],
            values=_encode_one_hot(labels[positions]),
            annotations=labels[positions, None],
            columns=[],
            unmatched_names=[],
        )
        probabilities = estimate_inclusion_probabilities(images.row_counts, sample.image_indices)
        bias = detect_selection_bias(images, sample, probabilities, has_training_overlap=False)
        return bias is not None

    strategies: dict[str, tuple[int, Callable[[], np.ndarray]]] = {
        "at random": (draw_count, lambda: rng.choice(len(labels), sample_size, replace=False)),
        "the most negative": (1, lambda: images.score[image_indices].argsort()[:sample_size]),
        "the least sure": (1, lambda: confidences.argsort()[:sample_size]),
        "the first rows": (1, lambda: image_indices.argsort()[:sample_size]),
        "as many of each prediction": (draw_count // 5, lambda: sample_by_quota(predicted_classes)),
        "as many of each label": (draw_count // 5, lambda: sample_by_quota(labels)),
    }
    for title, (sample_count, draw_sample) in strategies.items():
        rejections = [is_rejected(draw_sample()) for _ in range(sample_count)]
        rejection_rate = sum(rejections) / sample_count
        yield {
            "chosen": title,
            "labels": sample_size,
            "draws": sample_count,
            "refused": rejection_rate,
        }


def load_published_labels(images: ScoredImages) -> tuple[np.ndarray, np.ndarray]:
    """Match MVSA's labels with the scored images.

    Args:
        images: The scores of all of MVSA's images.

    Returns:
        The index in `images` of each of MVSA's images, and its class index, `(labeled,)` each.

    Raises:
        SystemExit: If the classes differ from MVSA's, or an image has no score.
    """
    dataset = load_mvsa()
    assert dataset.targets is not None
    expected_classes = list(dataset.targets.classes)
    if images.classes != expected_classes:
        sys.exit(f"The scores have the classes {images.classes}, expected {expected_classes}.")
    image_indices = images.lookup.find_by_cells(dataset.images)
    if None in image_indices:
        sys.exit(
            f"{image_indices.count(None)} of MVSA's {len(image_indices)} images have no score. "
            f"Run `cois predict` on all of {dataset.root}."
        )
    return np.array(image_indices), dataset.targets.labels.numpy()


def _encode_one_hot(class_indices: np.ndarray) -> np.ndarray:
    """Convert `(images,)` class indices to `(images, 3)` indicators."""
    return np.eye(_CLASS_COUNT)[class_indices]


def _estimate_as_summarize(sample: PPISample, ppi_lambda: np.ndarray) -> Estimate:
    """Estimate the measures with the intervals of `cois summarize`, given a lambda for each."""
    prevalence = sample.estimate_prevalence(ppi_lambda[:_CLASS_COUNT])
    mean = sample.to_ratings(_CLASS_VALUES).estimate_mean(ppi_lambda[_CLASS_COUNT:], -1, 1)
    return Estimate(*np.hstack([prevalence, mean]))


def _estimate_with_normal_interval(sample: PPISample, ppi_lambda: np.ndarray) -> Estimate:
    """Estimate the measures with the normal intervals of PPI++ as published."""
    predictions = np.column_stack([sample.predictions, sample.predictions @ _CLASS_VALUES])
    labels = np.column_stack([sample.labels, sample.labels @ _CLASS_VALUES])
    published_lambda = ppi_lambda * (1 - len(labels) / len(predictions))
    residuals = labels - published_lambda * predictions[sample.labeled_indices]
    unlabeled = published_lambda * np.delete(predictions, sample.labeled_indices, axis=0)
    value = unlabeled.mean(axis=0) + residuals.mean(axis=0)
    variance = residuals.var(axis=0) / len(residuals) + unlabeled.var(axis=0) / len(unlabeled)
    half_width = _NORMAL_CRITICAL_VALUE * np.sqrt(variance)
    return Estimate(value, value - half_width, value + half_width)


def main() -> None:
    """Run both simulations on the scores that the command line names, and write their tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scores", nargs="+", help="the output of `cois predict` on MVSA")
    parser.add_argument("--draws", type=int, default=4000, help="the number of samples per case")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path(__file__).parent / "results",
        help="the directory of the CSV files",
    )
    args = parser.parse_args()
    images = ScoredImages(ScoresReader(args.scores))
    image_indices, labels = load_published_labels(images)
    model = find_scoring_model(images.score_table)
    is_held_out = ~find_training_overlap(model, images.get_image_paths(image_indices)).mask

    coverage_rows = []
    cases = build_cases(images.probabilities[image_indices[is_held_out]], labels[is_held_out])
    for title, case in cases.items():
        for sample_size in _SAMPLE_SIZES:
            for row in simulate_coverage(case, sample_size, args.draws):
                coverage_rows.append({"case": title} | row)
    write_csv_records(args.out / "coverage.csv", _COVERAGE_COLUMNS, coverage_rows)

    rejection_rows: list[Row] = []
    for sample_size in _SAMPLE_SIZES:
        rejection_rows += simulate_selection_tests(
            images, image_indices, labels, sample_size, args.draws // 4
        )
    write_csv_records(args.out / "coverage_alarms.csv", list(rejection_rows[0]), rejection_rows)
    print(f"The lowest coverage is {min(row['coverage'] for row in coverage_rows):.1%}.")


if __name__ == "__main__":
    main()
