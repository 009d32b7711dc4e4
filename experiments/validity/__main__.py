"""Simulate the coverage of intervals: `python -m experiments.validity [NAME...]`.

It needs no dataset and no model. Each simulation writes experiments/results/validity_NAME.csv.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from cois_lightning.storage.csv_writer import write_csv_records
from experiments.validity import runs, small_datasets, summaries
from experiments.validity.designs import Row

_ADVANTAGES = (0, 0.2)  # of the first method's margin; 0 is the null hypothesis


def generate_run_rows(draw_count: int) -> Iterator[Row]:
    """Simulate the intervals of single runs on grouped test sets.

    Args:
        draw_count: The number of simulated datasets per design.

    Yields:
        One row per design and metric.
    """
    for name, design in runs.GROUPED_DESIGNS.items():
        for row in runs.simulate_single_runs(design, draw_count):
            yield {"case": name} | row


def generate_small_dataset_rows(draw_count: int) -> Iterator[Row]:
    """Simulate the intervals of single runs whose folds have few images of each class.

    Args:
        draw_count: The number of simulated datasets per design.

    Yields:
        One row per design and metric.
    """
    for name, design in small_datasets.DESIGNS.items():
        for row in small_datasets.simulate_runs(design, draw_count):
            yield {"case": name} | row


def generate_paired_rows(draw_count: int) -> Iterator[Row]:
    """Simulate paired comparisons of two methods.

    Args:
        draw_count: The number of simulated datasets per design.

    Yields:
        One row per design, advantage and metric.
    """
    for name, design in runs.PAIRED_DESIGNS.items():
        for advantage in _ADVANTAGES:
            for row in runs.simulate_comparisons(design, advantage, draw_count):
                yield {"case": name, "advantage": advantage} | row


def generate_summary_rows(draw_count: int) -> Iterator[Row]:
    """Simulate the intervals of `cois summarize`.

    Args:
        draw_count: The number of simulated datasets per design.

    Yields:
        One row per design, target and measure.
    """
    for name, design in summaries.DESIGNS.items():
        for row in summaries.simulate_summaries(design, draw_count):
            yield {"case": name} | row


# Each simulation's row generator and default number of draws.
_SIMULATIONS = {
    "runs": (generate_run_rows, 1000),
    "small": (generate_small_dataset_rows, 400),
    "paired": (generate_paired_rows, 1000),
    "summaries": (generate_summary_rows, 2000),
}


def main() -> None:
    """Run the simulations that the command line names, by default all of them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("simulations", nargs="*", choices=_SIMULATIONS)
    parser.add_argument(
        "--draws", type=int, help="the number of draws per case; by default 400 to 2,000"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path(__file__).parent.parent / "results",
        help="the directory of the CSV files",
    )
    args = parser.parse_args()
    for name in args.simulations or _SIMULATIONS:
        generate_rows, default_draw_count = _SIMULATIONS[name]
        rows = []
        for row in generate_rows(args.draws or default_draw_count):
            print(*row.values(), sep="\t", flush=True)
            rows.append(row)
        write_csv_records(args.out / f"validity_{name}.csv", list(rows[0]), rows)


if __name__ == "__main__":
    main()
