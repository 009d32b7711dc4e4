"""`cois report`: compare runs, sweeps and external models on one page."""

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cois_lightning.errors import UserError
from cois_lightning.storage.paths import expand_user

if TYPE_CHECKING:  # the other imports are lazy too, so that `cois --help` starts quickly
    from cois_lightning.report.run_discovery import Run

log = logging.getLogger(__name__)


def add_parser(subparsers: Any) -> None:
    """Add the `report` command.

    Args:
        subparsers: The result of `ArgumentParser.add_subparsers`.
    """
    parser = subparsers.add_parser("report", help="compare runs and sweeps on one page")
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="a run, a sweep, a file of `cois predict`, or any table of image and prediction",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("report"),
        metavar="DIR",
        help="the output directory for the page, the tables and the figures (default: report)",
    )
    parser.add_argument(
        "--baseline",
        metavar="NAME",
        help="what the others are tested against: a method, a setting such as pooling=1x1, "
        "or a run directory (default: the first method)",
    )
    parser.set_defaults(run=_run_report)


def _run_report(args: argparse.Namespace) -> None:
    """Write the report, and print the path of its page."""
    from cois_lightning.report.run_discovery import find_runs

    paths = [expand_user(path) for path in args.paths]
    runs, failed_runs = find_runs([path for path in paths if not path.is_file()])
    for failed_run in failed_runs:
        log.warning("%s: %s", failed_run.name, failed_run.cause)
    if not runs:
        raise UserError("None of these runs has results. Finish one with `cois train` first.")

    from cois_lightning.report.external_predictions import build_builtin_runs
    from cois_lightning.report.writer import REPORT_FILE, write_report

    external_runs = []
    for path in filter(Path.is_file, paths):
        new_runs = _build_file_runs(path, runs)
        if not new_runs:
            raise UserError(f"{path} needs a run to compare with.")
        external_runs += new_runs
    runs += external_runs
    runs += build_builtin_runs(runs)
    output_directory = expand_user(args.out)
    write_report(output_directory, runs, failed_runs, args.baseline)
    print(output_directory / REPORT_FILE)


def _build_file_runs(path: Path, runs: list[Run]) -> list[Run]:
    """Return the report runs that compare an external model's file at `path` with `runs`.

    It is read as a scores file of `cois predict` if it has the score and error columns, and
    otherwise as a table of images and predictions.
    """
    from cois_lightning.analysis.score_comparison import build_runs_from_scores
    from cois_lightning.inference.score_files.reader import ScoresReader
    from cois_lightning.report.external_predictions import build_table_runs

    try:
        scores = ScoresReader([path])
    except UserError:  # if the file is no valid table either, that reader reports why
        return build_table_runs(path, runs)
    if scores.find_output_column("score") and scores.find_output_column("error"):
        return build_runs_from_scores(scores, runs)
    return build_table_runs(path, runs)
