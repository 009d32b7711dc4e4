"""`cois data fetch`: download public datasets and verify them."""

import argparse
from collections.abc import Callable
from pathlib import Path

from cois_lightning.cli.arguments import Subparsers
from cois_lightning.errors import make_unknown_choice_error

# These are subsets or relabelings of one download.
_YOU_DATASETS = ("you1269", "you1269_graded", "you882", "twitter1", "twitter2")
_DATASET_NAMES = (
    *_YOU_DATASETS,
    "borth603",
    "campos_folds",
    "fi",
    "mvsa",
    "perceptsent",
    "gaped",
    "artphoto",
    "fairface",
    "anp",
    "voc2007",
)
_DEFAULT_DATASETS = ("you1269", "borth603", "campos_folds")


def add_parser(subparsers: Subparsers) -> None:
    """Register `cois data fetch`.

    Args:
        subparsers: The subcommands of `cois data`.
    """
    parser = subparsers.add_parser("fetch", help="download and verify public datasets")
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"{', '.join(_DATASET_NAMES)} (default: the Twitter datasets and their folds)",
    )
    parser.set_defaults(run=_run_fetch)


def _run_fetch(args: argparse.Namespace) -> None:
    """Download each named dataset, and print its local paths."""
    dataset_names = [name.removeprefix("data=") for name in args.names]
    for name in dataset_names:
        if name not in _DATASET_NAMES:
            raise make_unknown_choice_error("dataset", name, _DATASET_NAMES)
    downloaders = _get_downloaders()
    for name in dataset_names or _DEFAULT_DATASETS:
        paths = [downloader() for downloader in downloaders[name]]
        print(f"{name}:", *paths)


def _get_downloaders() -> dict[str, list[Callable[[], Path]]]:
    """Map each dataset's name to the functions that download its files and return their paths."""
    from cois_lightning.data.datasets import download, voc

    return {
        **{name: [download.YOU1269.fetch_directory] for name in _YOU_DATASETS},
        "borth603": [download.BORTH603.fetch_directory],
        "campos_folds": [download.CAMPOS_FOLDS.fetch_directory],
        "fi": [download.FI.fetch_directory],
        "mvsa": [download.MVSA.fetch_directory, download.MVSA_LABELS.fetch_file],
        "perceptsent": [
            download.PERCEPTSENT.fetch_directory,
            download.PERCEPTSENT_LABELS.fetch_directory,
        ],
        "gaped": [download.GAPED.fetch_directory],
        "artphoto": [download.ARTPHOTO.fetch_directory],
        "fairface": [download.FAIRFACE.fetch_directory],
        "anp": [anp_list.fetch_file for anp_list in download.PAIR_LISTS.values()],
        "voc2007": [lambda: voc.load_voc2007().root],
    }
