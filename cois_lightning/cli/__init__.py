"""The `cois` command line: argument parsing and output, with one module for each command.

A command imports its heavy dependencies only when it runs, so `cois --help` doesn't import torch.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from cois_lightning import __version__
from cois_lightning.cli import (
    cache,
    dashboard,
    data,
    evaluate,
    explain,
    export,
    fetch,
    predict,
    push,
    report,
    review,
    summarize,
)
from cois_lightning.cli.train_help import format_train_help
from cois_lightning.errors import UserError, translate_disk_full_error
from cois_lightning.launch.process_setup import (
    configure_logging,
    configure_memory_management,
    skip_gc_at_exit,
    use_utf8_in_pipes,
)
from cois_lightning.launch.signals import exit_on_sigterm

_EXIT_SUCCESS = 0
_EXIT_BROKEN_PIPE = 1
_EXIT_USER_ERROR = 2
_EXIT_INTERRUPTED = 130  # 128 + SIGINT, as in a shell


def main(argv: Sequence[str] | None = None) -> int:
    """Configure the process and run one `cois` command.

    Args:
        argv: The command-line arguments without the program name. Defaults to `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 1 if the reader of standard output has closed the pipe,
        2 after a `UserError`, whose message is printed, and 130 after Ctrl-C.

    Raises:
        SystemExit: After `--help`, `--version`, a usage error or SIGTERM.
    """
    argv = sys.argv[1:] if argv is None else list(argv)
    configure_memory_management()
    skip_gc_at_exit()
    configure_logging()
    use_utf8_in_pipes()
    _extend_import_path(argv)
    exit_on_sigterm()
    try:
        with translate_disk_full_error():
            _run_command(argv)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return _EXIT_USER_ERROR
    except BrokenPipeError:  # as in `cois predict photos | head`
        # Python flushes standard output at exit, which would raise the error again.
        null_descriptor = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null_descriptor, sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    except (KeyboardInterrupt, SystemExit) as error:
        if not _is_keyboard_interrupt(error):
            raise
        print("Interrupted.", file=sys.stderr)
        return _EXIT_INTERRUPTED
    return _EXIT_SUCCESS


def _extend_import_path(argv: Sequence[str]) -> None:
    """Add the working directory to `sys.path` if the command may import the user's modules.

    It comes last, so that it shadows nothing. Other commands may run in an untrusted directory,
    whose files could pose as a library's optional imports.
    """
    command = argv[0] if argv else None
    if command not in ("train", "data") and "--trust" not in argv:
        return
    working_directory = str(Path.cwd())
    if working_directory not in sys.path:
        sys.path.append(working_directory)


def _run_command(argv: list[str]) -> None:
    """Dispatch `cois train` to Hydra, and every other command to argparse."""
    if argv[:1] != ["train"]:
        args = _parse_args(argv)
        args.run(args)
    elif "-h" in argv or "--help" in argv:
        print(format_train_help(argv), end="")
    else:
        from cois_lightning.launch.hydra_main import run_train_command

        run_train_command(argv[1:])


def _is_keyboard_interrupt(error: BaseException) -> bool:
    """Return whether Ctrl-C caused `error`. Lightning converts Ctrl-C to `SystemExit`."""
    return isinstance(error, KeyboardInterrupt) or isinstance(error.__context__, KeyboardInterrupt)


def _build_parser() -> argparse.ArgumentParser:
    """Build the parser of all commands. Each sets `run` to the function that executes it."""
    parser = argparse.ArgumentParser("cois", description="Visual sentiment analysis.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    # Registered only for the list in `cois --help`: Hydra parses its arguments.
    subparsers.add_parser("train", help="train and evaluate a method: cois train +experiment=demo")
    predict.add_parser(subparsers)
    explain.add_parser(subparsers)
    review.add_parser(subparsers)
    summarize.add_parser(subparsers)
    evaluate.add_parser(subparsers)
    export.add_parser(subparsers)
    fetch.add_parser(subparsers)
    push.add_parser(subparsers)
    report.add_parser(subparsers)
    dashboard.add_parser(subparsers)
    data.add_parser(subparsers)
    cache.add_parser(subparsers)
    return parser


def _parse_args(argv: Sequence[str]) -> argparse.Namespace:
    """Parse `argv`, and accept further paths or overrides after an option.

    argparse ends a list of positional arguments at the first option, so it leaves `b.jpg`
    unparsed in `cois predict a.jpg --out scores.csv b.jpg`.
    """
    parser = _build_parser()
    args, unparsed_args = parser.parse_known_args(argv)
    if not unparsed_args:
        return args
    positional_values = getattr(args, "paths", None) or getattr(args, "overrides", None)
    has_unknown_option = any(arg.startswith("-") for arg in unparsed_args)
    if not positional_values or has_unknown_option:
        parser.error(f"unrecognized arguments: {' '.join(unparsed_args)}")
    value_type = type(positional_values[0])  # str or Path
    positional_values.extend(value_type(arg) for arg in unparsed_args)
    return args
