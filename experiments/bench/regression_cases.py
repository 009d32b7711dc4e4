"""The benchmark of `cois regress`.

`python -m experiments.bench.regression_cases DIR ROW_COUNT` writes its input files.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from experiments.bench.timing import BenchmarkRow, BenchmarkRunner, make_row

_LABEL_COUNT = 400
_ACCOUNT_COUNT = 200
_REGRESSIONS = {
    "Linear": ("--formula", "log1p(likes) ~ negative * party + log(followers) + verified"),
    "Logistic, clustered": (
        *("--formula", "negative ~ party + log(followers) + verified"),
        *("--cluster", "account"),
    ),
}


def measure_regression(
    runner: BenchmarkRunner, row_counts: tuple[int, ...] = (1_000, 1_000_000)
) -> Iterator[BenchmarkRow]:
    """Time `cois regress` on simulated scores, in which every row has a different image.

    Args:
        runner: The runner of the commands.
        row_counts: The sizes of the tables.

    Yields:
        One row per table size and regression.
    """
    for row_count in row_counts:
        directory = runner.directory / str(row_count)
        runner.run_module("experiments.bench.regression_cases", directory, row_count)
        inputs = (directory / "scores.csv", "--labels", directory / "labels.csv")
        for title, args in _REGRESSIONS.items():
            measurement = runner.run_cois("regress", *inputs, *args, "--out", directory)
            yield make_row(f"{title}: {row_count:,} rows", measurement)


def write_regression_inputs(directory: Path, row_count: int) -> None:
    """Write `scores.csv`, and `labels.csv` for a random sample of 400 of its rows.

    A negative image raises the logarithm of a post's likes by 0.6.

    Args:
        directory: The directory to create.
        row_count: The number of posts.
    """
    # Imported here, since the parent's memory would count toward the peak of every command.
    import numpy as np
    import polars as pl

    from experiments.regression_coverage import make_synthetic_pool

    rng = np.random.default_rng(0)
    pool = make_synthetic_pool()
    images = rng.integers(len(pool.labels), size=row_count)
    labels = pool.labels[images]
    probabilities = pool.probabilities[images].round(6)
    classes = pl.Series(["negative", "neutral", "positive"])
    accounts = rng.integers(_ACCOUNT_COUNT, size=row_count)
    followers = rng.lognormal(8, 1, _ACCOUNT_COUNT).astype(int)[accounts]
    log_likes = 0.6 * (labels == 0) + 0.5 * np.log(followers) + rng.normal(size=row_count)
    scores = pl.DataFrame(
        {
            "account": accounts,
            "party": pl.Series(["Blue", "Green", "Red"])[accounts % 3],
            "verified": pl.Series(["no", "yes"])[accounts % 2],
            "followers": followers,
            "likes": np.exp(log_likes).astype(int),
            "image": pl.int_range(row_count, eager=True).cast(pl.String) + ".jpg",
            "prediction": classes[probabilities.argmax(axis=1)],
            "score": (probabilities @ [-1, 0, 1]).round(6),
            **{f"p_{name}": probabilities[:, index] for index, name in enumerate(classes)},
        }
    )
    directory.mkdir(parents=True)
    scores.write_csv(directory / "scores.csv")
    rows = rng.choice(row_count, _LABEL_COUNT, replace=False)
    sample = pl.DataFrame({"image": scores["image"][rows], "label": classes[labels[rows]]})
    sample.write_csv(directory / "labels.csv")


if __name__ == "__main__":
    write_regression_inputs(Path(sys.argv[1]), int(sys.argv[2]))
