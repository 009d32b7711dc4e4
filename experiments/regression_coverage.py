"""Measure the coverage and width of the intervals of `cois regress`.

    python -m experiments.regression_coverage                   # MVSA and the built-in model
    python -m experiments.regression_coverage --pool synthetic  # needs no dataset and no model

A pool is a list of images, each with its label and a model's class probabilities. Every draw
simulates a table of posts, takes each post's image from the pool, and reveals a random sample of
the labels. The results are written to experiments/results/regression_coverage_POOL.csv.
"""

import argparse
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, softmax

from cois_lightning.evaluation.regression.estimator import (
    RegressionSample,
    fit_corrected_regression,
)
from cois_lightning.evaluation.regression.glm import Design, Family, fit_glm
from cois_lightning.storage.csv_writer import write_csv_records

_PREVALENCES = np.array([0.25, 0.19, 0.56])  # negative, neutral and positive, as in MVSA
_SYNTHETIC_MARGIN = 1.0  # gives an accuracy of 68%
_SYNTHETIC_IMAGE_COUNT = 20_000
_POST_COUNT = 2000
_CLUSTER_COUNT = 20
_CLUSTER_EFFECT_SD = 0.3
_PLANTED_EFFECT = 0.6
_POPULATION_CLUSTER_COUNT = 200_000
_POPULATION_POST_COUNT = 1_000_000


class Pool(NamedTuple):
    """Images with a label and a model's output.

    Attributes:
        labels: The class indices, `(images,)`. Class 0 is `negative`.
        probabilities: The model's class probabilities, `(images, classes)`.
    """

    labels: np.ndarray
    probabilities: np.ndarray


class Case(NamedTuple):
    """A regression, and how its tables are simulated.

    Attributes:
        family: The regression model.
        role: "predictor" for `y ~ negative + party + x`, or "outcome" for `negative ~ party + x`.
        is_clustered: Whether the posts come from 20 accounts. An account has one party, and random
            effects on its prevalence, on `y` and on the slope of `negative`.
    """

    family: Family
    role: str
    is_clustered: bool

    @property
    def terms(self) -> list[str]:
        """The names of the coefficients."""
        return ["Intercept", "party", "x", *(["negative"] if self.role == "predictor" else [])]


class Posts(NamedTuple):
    """A simulated table. Each attribute has one element per post.

    Attributes:
        covariates: The intercept, `party` and `x`, `(posts, 3)`.
        outcomes: The values of `y`.
        images: The indices into the pool.
        clusters: The account indices.
    """

    covariates: np.ndarray
    outcomes: np.ndarray
    images: np.ndarray
    clusters: np.ndarray


def make_synthetic_pool() -> Pool:
    """Simulate a calibrated model that is 68% accurate on classes with MVSA's prevalences."""
    rng = np.random.default_rng(0)
    labels = rng.choice(len(_PREVALENCES), _SYNTHETIC_IMAGE_COUNT, p=_PREVALENCES)
    one_hot = np.eye(len(_PREVALENCES))[labels]
    features = _SYNTHETIC_MARGIN * one_hot + rng.normal(size=one_hot.shape)
    return Pool(labels, softmax(_SYNTHETIC_MARGIN * features + np.log(_PREVALENCES), axis=1))


def load_mvsa_pool(model: str | None, score_paths: list[str] | None) -> Pool:
    """Score MVSA through the feature cache, and pair the scores with its published labels.

    Args:
        model: The saved model, by default the built-in one.
        score_paths: An existing output of `cois predict` on MVSA, to use instead of scoring.

    Returns:
        The images that the model didn't train on.

    Raises:
        SystemExit: If scoring fails, or the model's classes are not MVSA's.
    """
    from cois_lightning import cli
    from cois_lightning.analysis.model_provenance import find_scoring_model
    from cois_lightning.analysis.scored_images import ScoredImages
    from cois_lightning.analysis.training_overlap import find_training_overlap
    from cois_lightning.data.datasets.mvsa import load_mvsa
    from cois_lightning.inference.score_files.reader import ScoresReader
    from experiments.interval_coverage import load_published_labels

    with TemporaryDirectory() as temp_directory:
        if not score_paths:
            score_paths = [str(Path(temp_directory, "scored.csv"))]
            model_args = ["--model", model] if model else []
            args = ["predict", str(load_mvsa().root), *model_args, "--out", *score_paths]
            if status := cli.main(args):
                sys.exit(status)
        images = ScoredImages(ScoresReader(score_paths))
        image_indices, labels = load_published_labels(images)
        overlap = find_training_overlap(
            find_scoring_model(images.score_table), images.get_image_paths(image_indices)
        )
    return Pool(labels[~overlap.mask], images.probabilities[image_indices[~overlap.mask]])


def simulate_posts(
    pool: Pool, case: Case, post_count: int, cluster_count: int, rng: np.random.Generator
) -> Posts:
    """Simulate a table whose covariates affect the label, and whose label affects `y`.

    Args:
        pool: The images. Each post gets a random one that is, or is not, negative.
        case: The regression.
        post_count: The number of rows.
        cluster_count: The number of accounts, half of which are in each party.
        rng: The source of randomness.

    Returns:
        The table.
    """
    clusters = rng.integers(cluster_count, size=post_count)
    effect_sd = _CLUSTER_EFFECT_SD if case.is_clustered else 0
    label_effects, intercepts, slopes = rng.normal(0, effect_sd, (3, cluster_count))[:, clusters]
    party = clusters % 2
    x = rng.normal(size=post_count)
    is_negative = rng.random(post_count) < expit(-1.45 + 0.6 * party + 0.3 * x + label_effects)
    images = np.where(
        is_negative,
        rng.choice(np.flatnonzero(pool.labels == 0), post_count),
        rng.choice(np.flatnonzero(pool.labels != 0), post_count),
    )
    means = -0.5 + (_PLANTED_EFFECT + slopes) * is_negative + 0.4 * party + 0.3 * x + intercepts
    if case.family is Family.LINEAR:
        outcomes = means + rng.normal(size=post_count)
    else:
        outcomes = (rng.random(post_count) < expit(means)).astype(float)
    return Posts(np.column_stack([np.ones(post_count), party, x]), outcomes, images, clusters)


def build_design(
    posts: Posts, case: Case, rows: np.ndarray, is_negative: np.ndarray, weights: np.ndarray
) -> Design:
    """Build a record for each of `rows`, with the given indicator and weight, all `(records,)`."""
    if case.role == "outcome":
        return Design(posts.covariates[rows], is_negative.astype(float), weights, rows)
    predictors = np.column_stack([posts.covariates[rows], is_negative])
    return Design(predictors, posts.outcomes[rows], weights, rows)


def compute_population_coefficients(pool: Pool, case: Case) -> tuple[np.ndarray, np.ndarray]:
    """Fit a million posts on their labels, and on the model's predicted classes.

    Args:
        pool: The images.
        case: The regression.

    Returns:
        The true coefficients and the uncorrected ones, `(terms,)` each.
    """
    rng = np.random.default_rng(0)
    posts = simulate_posts(pool, case, _POPULATION_POST_COUNT, _POPULATION_CLUSTER_COUNT, rng)
    rows = np.arange(_POPULATION_POST_COUNT)
    truth, uncorrected = (
        fit_glm(
            build_design(posts, case, rows, classes[posts.images] == 0, np.ones(len(rows))),
            case.family,
        )
        for classes in (pool.labels, pool.probabilities.argmax(axis=1))
    )
    return truth, uncorrected


def draw_sample(
    pool: Pool, case: Case, label_count: int, rng: np.random.Generator
) -> RegressionSample:
    """Simulate a table of 2,000 posts, of which a random `label_count` are labeled."""
    posts = simulate_posts(pool, case, _POST_COUNT, _CLUSTER_COUNT, rng)
    rows = np.arange(_POST_COUNT)
    probabilities = pool.probabilities[posts.images, 0]
    imputed = build_design(
        posts,
        case,
        np.tile(rows, 2),
        np.repeat([True, False], _POST_COUNT),
        np.r_[probabilities, 1 - probabilities],
    )
    # The posts are in random order, so the first ones are a random sample.
    is_negative = pool.labels[posts.images[:label_count]] == 0
    observed = build_design(posts, case, rows[:label_count], is_negative, np.ones(label_count))
    clusters = posts.clusters if case.is_clustered else None
    return RegressionSample(imputed, observed, rows, np.ones(_POST_COUNT), clusters)


def simulate_coverage(
    pool: Pool, case: Case, label_count: int, draw_count: int, truth: np.ndarray
) -> Iterator[dict[str, Any]]:
    """Measure the intervals of one case and sample size.

    Args:
        pool: The images.
        case: The regression.
        label_count: The size of the labeled sample.
        draw_count: The number of simulated tables.
        truth: The true coefficients, `(terms,)`.

    Yields:
        A row per coefficient. `intervals` counts the draws that gave one, and so excludes those
        that `cois regress` rejects, as for separation.
    """
    rng = np.random.default_rng(label_count)
    estimates = []
    for _ in range(draw_count):
        try:
            fit = fit_corrected_regression(draw_sample(pool, case, label_count, rng), case.family)
        except ArithmeticError:
            continue
        estimates.append([fit.corrected, fit.labels_only])
    values, lows, highs = np.array(estimates).transpose(2, 1, 0, 3)  # (2, draws, terms) each
    coverage, alone_coverage = ((lows <= truth) & (truth <= highs)).mean(axis=1)
    width, alone_width = (highs - lows).mean(axis=1)
    measures = {
        "truth": truth,
        "estimate": values[0].mean(axis=0),
        "coverage": coverage,
        "width": width,
        "alone_coverage": alone_coverage,
        "alone_width": alone_width,
        "narrower": 1 - width / alone_width,
    }
    for index, term in enumerate(case.terms):
        row = {"labels": label_count, "term": term, "intervals": len(estimates)}
        yield row | {name: round(float(column[index]), 4) for name, column in measures.items()}


def main() -> None:
    """Simulate every case on the pool that the command line names, and write the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pool", choices=("mvsa", "synthetic"), default="mvsa")
    parser.add_argument("--model", metavar="RUN", help="the model that scores MVSA")
    parser.add_argument("--scores", nargs="+", help="an output of `cois predict` on MVSA")
    parser.add_argument("--labels", type=int, nargs="+", default=[100, 400])
    parser.add_argument("--draws", type=int, default=1000, help="the number of tables per case")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path(__file__).parent / "results",
        help="the directory of the CSV file",
    )
    args = parser.parse_args()
    is_synthetic = args.pool == "synthetic"
    pool = make_synthetic_pool() if is_synthetic else load_mvsa_pool(args.model, args.scores)
    accuracy = (pool.probabilities.argmax(axis=1) == pool.labels).mean()
    print(f"The pool has {len(pool.labels):,} images, and an accuracy of {accuracy:.1%}.")

    rows = []
    for settings in product(Family, ("predictor", "outcome"), (False, True)):
        case = Case(*settings)
        truth, uncorrected = compute_population_coefficients(pool, case)
        uncorrected_by_term = dict(zip(case.terms, uncorrected.round(4).tolist(), strict=True))
        description = {
            "family": case.family.value,
            "sentiment": case.role,
            "clusters": _CLUSTER_COUNT if case.is_clustered else 0,
        }
        for label_count in args.labels:
            for row in simulate_coverage(pool, case, label_count, args.draws, truth):
                rows.append(description | row | {"uncorrected": uncorrected_by_term[row["term"]]})
                print(*rows[-1].values(), sep="\t", flush=True)
    write_csv_records(args.out / f"regression_coverage_{args.pool}.csv", list(rows[0]), rows)
    print(f"The lowest coverage is {min(row['coverage'] for row in rows):.1%}.")


if __name__ == "__main__":
    main()
