"""`cois export`: write a model as an ONNX bundle that runs without torch."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from cois_lightning.cli.arguments import (
    Subparsers,
    add_category_arguments,
    add_model_arguments,
    load_predictor,
)
from cois_lightning.errors import UserError
from cois_lightning.storage.output_directory import OutputDirectory
from cois_lightning.storage.paths import expand_user

_REQUIRED_PACKAGES = ("onnx", "onnxruntime", "onnxscript")


def add_parser(subparsers: Subparsers) -> None:
    """Register `cois export`.

    Args:
        subparsers: The subcommands of `cois`.
    """
    parser = subparsers.add_parser(
        "export", help="export a model for ONNX Runtime, to run it without torch"
    )
    add_model_arguments(parser)
    add_category_arguments(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the output directory"
    )
    parser.add_argument(
        "--exact",
        action="store_true",
        help="keep float32 weights instead of quantizing them to int8: four times the size",
    )
    parser.set_defaults(run=_run_export, device="cpu", precision="fp32", full_look=True)


def _run_export(args: argparse.Namespace) -> None:
    """Export the model, and print the path of the bundle's prediction script."""
    missing_packages = [name for name in _REQUIRED_PACKAGES if not find_spec(name)]
    if missing_packages:
        raise UserError(
            f"`cois export` requires {', '.join(missing_packages)}. In the repository, run: "
            'pip install ".[export]"'
        )

    from cois_lightning.inference.onnx_export.bundle import EXPORT_FILE_NAMES, write_export

    output_path = expand_user(args.out)
    output_directory = OutputDirectory(output_path)
    output_directory.check_writable(EXPORT_FILE_NAMES)
    try:
        predictor = load_predictor(args, cache=False)
        write_export(predictor, output_directory, quantized=not args.exact)
    except OSError as error:
        raise UserError(f"Can't write to {output_path}: {error.strerror}.") from error
    print(output_path / "predict.py")
