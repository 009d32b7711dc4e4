"""`cois data`: the commands that download, check and prepare datasets."""

from cois_lightning.cli.arguments import Subparsers
from cois_lightning.cli.data import check, fetch, select, votes


def add_parser(subparsers: Subparsers) -> None:
    """Register `cois data`.

    Args:
        subparsers: The subcommands of `cois`.
    """
    parser = subparsers.add_parser("data", help="download, check and prepare datasets")
    data_subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    fetch.add_parser(data_subparsers)
    check.add_parser(data_subparsers)
    select.add_parser(data_subparsers)
    votes.add_parser(data_subparsers)
