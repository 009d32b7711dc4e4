"""`cois data check`: print a dataset's class counts, excluded files and duplicates."""

import argparse

from cois_lightning.cli.arguments import Subparsers, add_dataset_arguments
from cois_lightning.config import specs


def add_parser(subparsers: Subparsers) -> None:
    """Register `cois data check`.

    Args:
        subparsers: The subcommands of `cois data`.
    """
    parser = subparsers.add_parser(
        "check", help="count a dataset's classes, unreadable files and duplicates"
    )
    add_dataset_arguments(parser)
    parser.set_defaults(run=_run_check)


def _run_check(args: argparse.Namespace) -> None:
    """Load the dataset that the overrides select, and print its audit."""
    from cois_lightning.launch.hydra_main import compose_data_spec

    dataset_spec = compose_data_spec(args.overrides)

    # This imports torch, so the overrides are validated first.
    from cois_lightning.cli.data.audit import audit_dataset

    dataset = specs.instantiate(dataset_spec)
    print(*audit_dataset(dataset), sep="\n")
