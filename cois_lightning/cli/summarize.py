"""`cois summarize`: estimate class prevalence from a scores file and a labeled sample."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from cois_lightning.analysis.date_parsing import DATE_ORDERS, PERIOD_FORMATTERS
from cois_lightning.cli.arguments import Subparsers, parse_comma_separated
from cois_lightning.errors import UserError
from cois_lightning.storage.paths import expand_user, suggest_similar_path

if TYPE_CHECKING:
    from cois_lightning.analysis.labeled_sample import LabeledSample
    from cois_lightning.analysis.scored_images import ScoredImages

_HTML_FILE = "summary.html"


def add_parser(subparsers: Subparsers) -> None:
    """Register `cois summarize`.

    Args:
        subparsers: The subcommands of `cois`.
    """
    parser = subparsers.add_parser(
        "summarize", help="estimate class prevalence by group, corrected with a labelled sample"
    )
    parser.add_argument(
        "paths", nargs="+", metavar="SCORES", help="the --out file of cois predict, or its shards"
    )
    parser.add_argument(
        "--labels", type=Path, metavar="FILE", help="the labels of a random sample of the images"
    )
    parser.add_argument(
        "--by",
        action="append",
        default=[],
        metavar="COLUMN",
        help=f"the column to group by, or COLUMN:PERIOD for dates "
        f"({', '.join(PERIOD_FORMATTERS)}); repeat it to cross two columns",
    )
    parser.add_argument(
        "--cluster",
        metavar="COLUMN",
        help="the column that identifies clusters of dependent rows, such as the account; "
        "confidence intervals are adjusted for it",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("summary"),
        metavar="DIR",
        help="the output directory (default: summary)",
    )
    parser.add_argument(
        "--dates", choices=DATE_ORDERS, help="the order of day, month and year in 03/04/2024"
    )
    parser.add_argument(
        "--image-column", metavar="NAME", help="the image column of the labels file"
    )
    parser.add_argument(
        "--label-column", metavar="NAMES", help="the label column, or one for each rater: a,b,c"
    )
    parser.add_argument(
        "--classes", metavar="NAMES", help="the possible labels, in order: low,mid,high"
    )
    parser.add_argument(
        "--missing", metavar="CODES", help="the codes of a missing label: 99,unclear"
    )
    parser.add_argument(
        "--encoding",
        metavar="NAME",
        help="the encoding of labels or scores that are not Unicode, such as cp1252",
    )
    parser.add_argument(
        "--model",
        metavar="RUN",
        help="the model that produced the scores, if it or the scores file has been moved",
    )
    parser.add_argument(
        "--random-sample",
        action="store_true",
        help="declare that the labels are a random sample, even if they fail the sampling tests",
    )
    parser.set_defaults(run=_run_summarize)


def _run_summarize(args: argparse.Namespace) -> None:
    """Write the prevalence tables and their HTML page, and print the overall estimates."""
    from cois_lightning.analysis.csv_export import CSV_TABLES, render_csv_files
    from cois_lightning.analysis.estimation import EstimationMode, PrevalenceAnalysis
    from cois_lightning.analysis.grouping import Grouping
    from cois_lightning.analysis.html_page import build_prevalence_table, render_summary_page
    from cois_lightning.analysis.model_provenance import find_scoring_model
    from cois_lightning.analysis.scored_images import ScoredImages
    from cois_lightning.inference.score_files.reader import ScoresReader
    from cois_lightning.report.console import print_report_table
    from cois_lightning.runs.model_metadata import read_model_metadata
    from cois_lightning.storage.output_directory import OutputDirectory

    if args.labels and not (labels_path := expand_user(args.labels)).exists():
        raise UserError(
            f"--labels is {args.labels}, which doesn't exist.{suggest_similar_path(labels_path)} "
            "Name a table of images and labels, such as the one that `cois review` writes."
        )
    output_path = expand_user(args.out)
    output_directory = OutputDirectory(output_path)
    output_directory.check_writable([*CSV_TABLES, _HTML_FILE])

    scores = ScoresReader(args.paths, args.encoding)
    model_directory = (
        read_model_metadata(args.model)[0] if args.model else find_scoring_model(scores)
    )
    groupings = [Grouping.from_option(column, scores, args.dates) for column in args.by]
    clusters = (
        Grouping.from_option(args.cluster, scores, args.dates, "--cluster")
        if args.cluster
        else None
    )
    scored_images = ScoredImages(scores, groupings, clusters)
    labeled_sample = _load_sample_labels(args, scored_images) if args.labels else None
    analysis = PrevalenceAnalysis(
        scored_images, labeled_sample, model_directory, args.random_sample
    )

    grouping_title = " and ".join(map(str, groupings))
    text_by_file_name = render_csv_files(analysis) | {
        _HTML_FILE: render_summary_page(analysis, grouping_title)
    }
    try:
        for file_name, text in text_by_file_name.items():
            output_directory.write_file(file_name, text.encode(errors="backslashreplace"))
    except OSError as error:
        raise UserError(
            f"Can't write to {output_path}: {error.strerror}. Choose another --out."
        ) from error

    overall_table = build_prevalence_table(analysis)
    if overall_table.rows:
        print_report_table(overall_table)
    if analysis.mode is EstimationMode.MODEL_ONLY:
        print("These figures are the model's alone. Labels of a random sample would correct them.")
    print(output_path / _HTML_FILE)


def _load_sample_labels(args: argparse.Namespace, scored_images: ScoredImages) -> LabeledSample:
    """Read the file in `--labels`, and match its rows to `scored_images`."""
    from cois_lightning.analysis.labeled_sample import LabelFileOptions, read_labeled_sample

    label_file = LabelFileOptions(
        expand_user(args.labels),
        args.image_column,
        args.label_column,
        parse_comma_separated(args.classes),
        parse_comma_separated(args.missing),
        args.encoding,
    )
    return read_labeled_sample(label_file, scored_images)
