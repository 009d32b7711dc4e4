"""`cois push`: upload a saved model and its model card to the Hugging Face Hub."""

import argparse
import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from cois_lightning.cli.arguments import Subparsers
from cois_lightning.errors import UserError
from cois_lightning.runs.hub import HubReference, upload_snapshot
from cois_lightning.runs.model_metadata import MODEL_FILES, read_model_metadata

log = logging.getLogger(__name__)


def add_parser(subparsers: Subparsers) -> None:
    """Register `cois push`.

    Args:
        subparsers: The subcommands of `cois`.
    """
    parser = subparsers.add_parser(
        "push", help="upload a model and its model card to the Hugging Face Hub"
    )
    parser.add_argument("model", metavar="RUN", help="a run directory, or its model directory")
    parser.add_argument("repository", metavar="OWNER/NAME", help="the repository to upload to")
    parser.add_argument(
        "--public", action="store_true", help="let anyone download the model (default: private)"
    )
    parser.add_argument(
        "--hashes",
        action=argparse.BooleanOptionalAction,
        help="include the hashes of the training images, which keep them out of evaluations but "
        "let others test whether an image is one of them (default: only without --public)",
    )
    parser.add_argument(
        "--dataset-name",
        metavar="TEXT",
        help="the name of the training data (default: only a published dataset is named)",
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace the model and the README.md that the repository already has",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="list the files and print the model card, without uploading anything",
    )
    parser.set_defaults(run=_run_push)


def _run_push(args: argparse.Namespace) -> None:
    """Upload the model and print its pinned reference, or with `--dry-run` print its card."""
    reference = HubReference.parse(args.repository)
    if reference.revision:
        raise UserError(
            f"{args.repository} has a revision, but `cois push` writes to the default branch. "
            f"Name the repository as {reference.repository}."
        )
    model_directory, _ = read_model_metadata(args.model)  # before the slow import of torch

    from cois_lightning.report.model_card import (
        CARD_FILE,
        describe_training_hashes,
        render_model_card,
    )
    from cois_lightning.runs.saved_model import SavedModel
    from cois_lightning.runs.shared_model import read_run_metrics, write_shared_model

    include_hashes = not args.public if args.hashes is None else args.hashes
    with TemporaryDirectory() as temp_name:
        staging_directory = Path(temp_name)
        metadata = write_shared_model(
            SavedModel(model_directory), staging_directory, args.dataset_name, include_hashes
        )
        metrics = read_run_metrics(model_directory)
        trial_count = _count_search_trials(model_directory.resolve().parent) if metrics else 0
        card = render_model_card(reference, metadata, metrics, trial_count)
        (staging_directory / CARD_FILE).write_bytes(card.encode(errors="backslashreplace"))
        paths = [staging_directory / name for name in (*MODEL_FILES, CARD_FILE)]

        visibility = "public" if args.public else "private"
        log.info("Files for the %s repository %s:", visibility, reference.repository)
        for path in paths:
            log.info("  %s, %s bytes", path.name, f"{path.stat().st_size:,}")
        log.info("%s --hashes and --no-hashes select this.", describe_training_hashes(metadata))
        if args.dry_run:
            print(card, end="")
            log.info("Nothing was uploaded, because of --dry-run.")
            return
        print(upload_snapshot(reference.repository, paths, args.public, args.overwrite))


def _count_search_trials(run_directory: Path) -> int:
    """Count the trials of the search that a finished run belongs to or reruns, or return 0."""
    from cois_lightning.report.run_discovery import find_runs

    runs, _ = find_runs([run_directory])
    counts = [run.search.trial_count if run.search else run.search_trials for run in runs]
    return max(counts, default=0)
