"""Name the jobs of a sweep, isolate each in a process, and report their outcomes."""

import multiprocessing
import os
import re
import sys
import traceback
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cois_lightning.errors import UserError, translate_disk_full_error
from cois_lightning.launch.gpu_allocation import reserve_gpus
from cois_lightning.launch.overrides import get_override_key
from cois_lightning.launch.signals import (
    exit_with_parent,
    terminate_processes,
    wait_for_requeue_on_sigterm,
)
from cois_lightning.storage.digests import compute_digest
from cois_lightning.storage.json_files import read_json, write_json

# W&B adds 130 characters below a job's directory, and Windows limits a path to 260.
_MAX_JOB_NAME_LENGTH = 50
_JOB_NAME_DIGEST_LENGTH = 6
_UNSAFE_CHARACTER_PATTERN = re.compile(r"[^\w=,.+\[\]-]|\.$")
_ERROR_FILE_NAME = "error.txt"
_INTERRUPTED_EXIT_STATUS = 130


@dataclass(frozen=True)
class Sweep:
    """One invocation of `cois train -m`.

    Hydra's launchers may run the jobs on other machines, so outcomes are passed as files: each job
    leaves a marker file in `directory`, and a failed one also an `error.txt` in its subdirectory.

    Attributes:
        directory: The sweep directory, with one subdirectory per job.
        swept_keys: The options that differ between jobs.
        id: Distinguishes the marker files of this invocation from those of others.
    """

    directory: Path
    swept_keys: Sequence[str]
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:8])

    def make_job_name(self, overrides: Sequence[str], extra_keys: Iterable[str] = ()) -> str:
        """Make the name of a job's directory from its swept overrides.

        Args:
            overrides: All overrides of the job.
            extra_keys: Further keys or overrides that a config file or a search varies.

        Returns:
            A name such as `pooling=1x1,seed=0`. One that is too long, or invalid as a file name,
            is sanitized and ends in a digest.
        """
        keys = {*self.swept_keys, *map(get_override_key, extra_keys)}
        swept_overrides = [
            override.lstrip("+") for override in overrides if get_override_key(override) in keys
        ]
        name = ",".join(sorted(swept_overrides)) or "run"
        sanitized_name = _UNSAFE_CHARACTER_PATTERN.sub("_", name)
        if sanitized_name == name and len(name) <= _MAX_JOB_NAME_LENGTH:
            return name
        suffix = f"-{compute_digest(name)[:_JOB_NAME_DIGEST_LENGTH]}"
        return sanitized_name[: _MAX_JOB_NAME_LENGTH - len(suffix)] + suffix

    def run_job(self, job_name: str, function: Callable[[], None], gpu_count: int = 0) -> None:
        """Run a job in a new process, so that even a crash does not stop the other jobs.

        Args:
            job_name: The name of the job's directory.
            function: A picklable function that runs the job.
            gpu_count: The number of GPUs to reserve first, exclusively within this sweep.

        Raises:
            UserError: If the machine has fewer than `gpu_count` GPUs.
        """
        error_path = self._get_error_path(job_name)
        error_path.unlink(missing_ok=True)
        with (
            reserve_gpus(gpu_count, self.directory / ".gpus") as gpu_environment,
            wait_for_requeue_on_sigterm(),
        ):
            arguments = (function, error_path, dict(os.environ) | gpu_environment)
            process = _get_process_context().Process(target=_run_job_process, args=arguments)
            process.start()
            try:
                process.join()
            finally:
                terminate_processes([process])
        if process.exitcode and not error_path.exists():
            message = f"The process ended with status {process.exitcode}. Out of memory?"
            _report_error(error_path, message)
        self._write_marker(job_name)

    def record_failure(self, job_name: str, message: str) -> None:
        """Record that a job could not be started.

        Args:
            job_name: The name of the job's directory.
            message: The text of its `error.txt`.
        """
        _report_error(self._get_error_path(job_name), message)
        self._write_marker(job_name)

    def read_error(self, job_name: str) -> str | None:
        """Return the first line of the error of the job `job_name`, or None if it has none."""
        error_path = self._get_error_path(job_name)
        if not error_path.exists():
            return None
        return error_path.read_text(encoding="utf-8").partition("\n")[0]

    def collect_errors(self) -> dict[str, str | None]:
        """Read the outcomes of the jobs that have ended, and delete their marker files.

        Returns:
            The result of `read_error` for each job, by its name, in order of completion.
        """
        marker_paths = list(self.directory.glob(f".job-{self.id}-*"))
        marker_paths.sort(key=lambda path: path.stat().st_mtime)
        errors = {}
        for marker_path in marker_paths:
            job_name = read_json(marker_path)
            marker_path.unlink()
            errors[job_name] = self.read_error(job_name)
        return errors

    def report_outcomes(self) -> None:
        """Print each job's outcome, in order of completion, and delete the marker files.

        Raises:
            UserError: If any job failed.
        """
        errors = self.collect_errors()
        failure_count = 0
        for job_name, error in errors.items():
            if error is not None:
                failure_count += 1
                print(f"FAILED  {job_name}: {error}")
            else:
                print(f"done    {job_name}")
        if failure_count:
            raise UserError(
                f"{failure_count} of {len(errors)} jobs failed. "
                "The same command runs only those again."
            )
        if errors and any(self.directory.glob("*/metrics.json")):
            print(f"Compare them with: cois report {self.directory}")

    def _get_error_path(self, job_name: str) -> Path:
        """Return the path of the file that exists if the job failed."""
        return self.directory / job_name / _ERROR_FILE_NAME

    def _write_marker(self, job_name: str) -> None:
        """Record that the job has ended, for `collect_errors`."""
        write_json(self.directory / f".job-{self.id}-{compute_digest(job_name)[:12]}", job_name)


def _get_process_context() -> multiprocessing.context.SpawnContext:
    """Return a forkserver context on Linux, and a spawn context elsewhere."""
    # In a joblib worker the default start method is loky, which a new process can't find.
    multiprocessing.set_start_method("spawn", force=True)
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["cois_lightning.launch.job", "wandb"])  # saves seconds per job
    return context  # type: ignore[return-value]


def _run_job_process(
    function: Callable[[], None], error_path: Path, environment: dict[str, str]
) -> None:
    """Call `function` in a job's process, and write any exception to `error_path`."""
    os.environ.update(environment)
    exit_with_parent()
    try:
        with translate_disk_full_error():
            function()
    except UserError as error:
        _report_error(error_path, str(error))
    except KeyboardInterrupt:  # the sweep's process also receives it, and reports it
        sys.exit(_INTERRUPTED_EXIT_STATUS)
    except Exception as error:
        _report_error(error_path, f"{error!r}\n\n{traceback.format_exc()}")


def _report_error(error_path: Path, message: str) -> None:
    """Print `message` to standard error, and write it to `error_path`."""
    print(f"Error: {message}", file=sys.stderr)
    error_path.parent.mkdir(parents=True, exist_ok=True)
    error_path.write_text(message + "\n", encoding="utf-8")
