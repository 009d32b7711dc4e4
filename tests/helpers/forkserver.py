"""Start child processes from a fork server, which imports torch and Lightning only once."""

import multiprocessing
import os
import sys
from contextlib import contextmanager

from cois_lightning.cli import main

EXIT_TIMEOUT_SECONDS = 240


def get_forkserver_context():
    """Start the fork server and return its context, or the spawn context on Windows.

    A process has one fork server, so the jobs of a later sweep in this process also use it.
    """
    if sys.platform == "win32":
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.helpers.forkserver_preload"])
    forkserver.ensure_running()
    return context


@contextmanager
def share_forkserver_with_sweeps():
    """Start the fork server for the sweeps in this process, and restore the start method."""
    start_method = multiprocessing.get_start_method(allow_none=True)
    get_forkserver_context()
    try:
        yield
    finally:
        multiprocessing.set_start_method(start_method, force=True)


def fork_cli(args, output_path, set_up=None, **environment):
    """Start `cois` in a child of the fork server, and return the process.

    Args:
        args: The command-line arguments.
        output_path: The file that receives standard output and standard error.
        set_up: A picklable function that the child calls first.
        **environment: Variables that the child has in addition to those of this process.
    """
    arguments = (args, output_path, set_up, dict(os.environ) | environment)
    process = get_forkserver_context().Process(target=_run_cli, args=arguments)
    process.start()
    return process


def join_process(process):
    """Return the exit status of a process from `fork_cli`, or kill it and fail on timeout."""
    try:
        process.join(EXIT_TIMEOUT_SECONDS)
        assert process.exitcode is not None, f"No exit within {EXIT_TIMEOUT_SECONDS} seconds."
        return process.exitcode
    finally:
        process.kill()


def _run_cli(args, output_path, set_up, environment):
    """Run `cois` with `environment` in place of the fork server's, and exit with its status."""
    os.environ.clear()
    os.environ.update(environment)
    with output_path.open("w") as output_file:
        os.dup2(output_file.fileno(), 1)
        os.dup2(output_file.fileno(), 2)
    if set_up:
        set_up()
    sys.exit(main(args))
