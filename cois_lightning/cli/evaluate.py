"""`cois evaluate`: compute a saved model's metrics on a labeled dataset."""

import argparse
from datetime import datetime
from pathlib import Path

from cois_lightning.cli.arguments import (
    Subparsers,
    add_dataset_arguments,
    add_inference_arguments,
    load_predictor,
)
from cois_lightning.errors import UserError
from cois_lightning.report.console import print_results
from cois_lightning.storage.json_files import read_json
from cois_lightning.storage.paths import expand_user


def add_parser(subparsers: Subparsers) -> None:
    """Register `cois evaluate`.

    Args:
        subparsers: The subcommands of `cois`.
    """
    parser = subparsers.add_parser("evaluate", help="evaluate a saved model on a labelled dataset")
    add_dataset_arguments(parser)
    add_inference_arguments(parser)
    parser.add_argument(
        "--out",
        metavar="DIR",
        help="the run directory to write, also as out=DIR (default: a new one under runs/)",
    )
    parser.add_argument(
        "--output",
        metavar="NAME",
        help="the model output to evaluate: prediction, score, arousal or emotion "
        "(default: inferred from the labels)",
    )
    parser.set_defaults(run=_run_evaluate, categories=[], describe=[])


def _run_evaluate(args: argparse.Namespace) -> None:
    """Evaluate the model, write a run directory and print the metrics."""
    output_path, data_overrides = _split_overrides(args)
    if len(args.model) > 1:
        raise UserError(
            f"--model is given {len(args.model)} times. Evaluate one --model at a time, and "
            "compare the runs with `cois report`."
        )

    from cois_lightning.launch.hydra_main import compose_data_spec

    dataset_spec = compose_data_spec(data_overrides)
    predictor = load_predictor(args)

    from cois_lightning.inference.evaluate import evaluate_model
    from cois_lightning.runs.run_directory import RunDirectory

    default_name = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_evaluate_{dataset_spec['_name_']}"
    run_directory = RunDirectory(expand_user(output_path or Path("runs", default_name)))
    evaluate_model(predictor, dataset_spec, run_directory, data_overrides, args.output)
    print_results(read_json(run_directory.metrics_path))


def _split_overrides(args: argparse.Namespace) -> tuple[str | None, list[str]]:
    """Return the output path, from `out=` or else `--out`, and the overrides of `data`.

    The path is None if neither is given. Any other override raises `UserError`.
    """
    output_path = args.out
    data_overrides = []
    for override in args.overrides:
        key, _, value = override.partition("=")
        config_group = key.lstrip("+~").partition(".")[0]
        if key == "out":
            output_path = value
        elif config_group == "data":
            data_overrides.append(override)
        else:
            raise UserError(
                f"`cois evaluate` takes only data options and out=, and not {override}. "
                "Select the model with --model RUN."
            )
    return output_path, data_overrides
