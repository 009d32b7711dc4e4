"""`cois dashboard`: create a Weights & Biases workspace for COIS runs."""

import argparse

from cois_lightning.cli.arguments import Subparsers


def add_parser(subparsers: Subparsers) -> None:
    """Register `cois dashboard`.

    Args:
        subparsers: The subcommands of `cois`.
    """
    parser = subparsers.add_parser("dashboard", help="create a W&B workspace for COIS runs")
    parser.add_argument(
        "--project", default="cois", help="the W&B project, as in logger.project (default: cois)"
    )
    parser.add_argument(
        "--entity", help="the W&B user or team, as in logger.entity (default: that of your login)"
    )
    parser.add_argument("--name", default="COIS", help="the name of the saved view (default: COIS)")
    parser.set_defaults(run=_run_dashboard)


def _run_dashboard(args: argparse.Namespace) -> None:
    """Create the workspace and print its URL."""
    from cois_lightning.runs.wandb_dashboard import create_dashboard

    url = create_dashboard(args.entity, args.project, args.name)
    print(url)
