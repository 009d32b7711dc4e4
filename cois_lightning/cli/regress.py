"""`cois regress`: regression with sentiment on either side, corrected with a labeled sample."""

import argparse
from pathlib import Path

from cois_lightning.cli.arguments import Subparsers
from cois_lightning.cli.sample_arguments import add_sample_arguments, analyze_sample
from cois_lightning.storage.paths import expand_user


def add_parser(subparsers: Subparsers) -> None:
    """Register `cois regress`.

    Args:
        subparsers: The subcommands of `cois`.
    """
    parser = subparsers.add_parser(
        "regress", help="fit a regression that involves sentiment, corrected with a labelled sample"
    )
    parser.add_argument(
        "--formula",
        required=True,
        help='such as "likes ~ negative + party". A class\'s name is its 0/1 indicator, and may '
        "be on either side",
    )
    parser.add_argument(
        "--family",
        choices=("linear", "logistic"),
        help="the regression model (default: logistic if the outcome is 0 or 1, otherwise linear)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("regression"),
        metavar="DIR",
        help="the output directory (default: regression)",
    )
    add_sample_arguments(parser, requires_labels=True)
    parser.set_defaults(run=_run_regress)


def _run_regress(args: argparse.Namespace) -> None:
    """Write the coefficients and their page, and print them."""
    from cois_lightning.analysis.regression.estimation import RegressionAnalysis
    from cois_lightning.analysis.regression.formula import RegressionFormula
    from cois_lightning.analysis.regression.output_files import (
        FIGURE_PATTERN,
        HTML_FILE,
        build_coefficient_table,
        describe_finding,
        render_regression_files,
    )
    from cois_lightning.evaluation.regression.glm import Family
    from cois_lightning.report.console import print_report_table
    from cois_lightning.report.page_files import write_page_files

    formula = RegressionFormula(args.formula)
    family = Family(args.family) if args.family else None
    prevalence, _ = analyze_sample(args)
    analysis = RegressionAnalysis(prevalence, formula, family)
    output_directory = expand_user(args.out)
    write_page_files(output_directory, render_regression_files(analysis), [FIGURE_PATTERN])
    print_report_table(build_coefficient_table(analysis))
    print(describe_finding(analysis))
    print(output_directory / HTML_FILE)
