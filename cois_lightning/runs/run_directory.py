"""The directory of a run: its identity, its lock, and the staging of its results."""

import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cois_lightning.errors import UserError
from cois_lightning.storage.atomic import remove_partial_writes, remove_path
from cois_lightning.storage.json_files import read_json, write_json
from cois_lightning.storage.output_directory import RUN_OUTPUT_NAMES

_CHECKPOINT_NAME = re.compile(r"(detector|classifier)\d+\.ckpt|fold\d+\.pt")
_RUN_ID_LENGTH = 12


class RunDirectory:
    """The output directory of one run.

    Results stay in a staging directory until the run finishes. Any file with the name of a result
    in an unfinished run's directory therefore belongs to the user, and is never overwritten.

    Args:
        path: The directory, which need not exist yet.

    Attributes:
        path: The directory.
        metrics_path: Its `metrics.json`, which is written last and marks the run as finished.
        staging_directory: Where results are written until `finish_run` is called.
        checkpoint_directory: Where an unfinished run keeps its checkpoints.
    """

    def __init__(self, path: Path) -> None:
        """Derive the paths, without accessing the disk."""
        self.path = path
        self.metrics_path = path / "metrics.json"
        self.staging_directory = path / ".unfinished"
        self.checkpoint_directory = path / "checkpoints"
        self._staged_metrics_path = self.staging_directory / self.metrics_path.name
        self._hydra_directory = path / ".hydra"
        self._identity_path = self._hydra_directory / "run.json"
        self._lock_path = self._hydra_directory / "lock"

    @property
    def is_finished(self) -> bool:
        """Whether the directory has a `metrics.json` that a COIS run wrote."""
        return self.metrics_path.is_file() and b'"data_digest"' in self.metrics_path.read_bytes()

    @property
    def has_checkpoints(self) -> bool:
        """Whether an interrupted run has left checkpoints to resume from."""
        return bool(self._list_checkpoints())

    @property
    def run_id(self) -> str:
        """The random identifier that the run keeps when it resumes. W&B uses it too."""
        return read_json(self._identity_path)["id"]

    def get_model_directory(self, other_fold: int | None = None) -> Path:
        """Return the staged directory in which a model is saved.

        Args:
            other_fold: The number of a fold, or None for the run's main model.

        Returns:
            A path in the staging directory.
        """
        if other_fold is None:
            return self.staging_directory / "model"
        return self.staging_directory / "other_folds" / str(other_fold) / "model"

    @contextmanager
    def acquire_lock(
        self,
        identity: Mapping[str, str],
        config_files: Mapping[str, str],
        is_owner: bool = True,
        migrate_identity: Callable[[dict[str, str]], dict[str, str]] = dict,
    ) -> Iterator[None]:
        """Lock the directory for a run, and prepare it to start or to resume.

        Args:
            identity: The digests of the run's settings, data and code.
            config_files: The text of the files to write into `.hydra` for a new run, by name.
            is_owner: Whether this process takes the lock. The first node holds it for all nodes,
                and the others only check the directory.
            migrate_identity: Translates a stored identity that an earlier version may have written.

        Yields:
            None, while the lock is held.

        Raises:
            UserError: If the directory is locked or not writable, has the results or checkpoints
                of another run, or has a user's file with the name of a result.
        """
        stored_identity = self._read_identity()
        migrated_identity = stored_identity
        if stored_identity and stored_identity != identity:
            migrated_identity = migrate_identity(stored_identity)
        self._check_usable(identity, migrated_identity)
        if not is_owner:
            yield
            return
        with self._hold_file_lock():
            # The identity is read again, since another process may have written it meanwhile.
            was_migrated = stored_identity != identity and migrated_identity == identity
            if was_migrated and self._read_identity() == stored_identity:
                self._write_identity(self.run_id, identity)
            self._recover_from_interruption(identity)
            if self._read_identity() != identity:
                self._start_new_run(identity, config_files)
            yield

    def finish_run(self, metrics: Mapping[str, Any]) -> None:
        """Write `metrics.json`, move the staged results into place, and delete the checkpoints.

        Args:
            metrics: The content of `metrics.json`.

        Raises:
            UserError: If a user's file has the name of a result.
        """
        write_json(self._staged_metrics_path, metrics)
        self._commit_staged_results()

    @contextmanager
    def _hold_file_lock(self) -> Iterator[None]:
        """Hold the lock file, or raise a `UserError` without waiting for it."""
        try:
            self._hydra_directory.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self._lock_path)
            lock.acquire(blocking=False)
        except Timeout as error:
            raise UserError(
                f"Another run is writing to {self.path}. Choose another out=."
            ) from error
        except OSError as error:
            raise UserError(f"Can't write to {self.path}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def _recover_from_interruption(self, identity: Mapping[str, str]) -> None:
        """Complete an interrupted `finish_run`, and delete partially written files.

        Staged results are committed only if the stored identity equals `identity`.
        """
        if self._read_identity() == identity and self._staged_metrics_path.exists():
            self._commit_staged_results()
        for directory in (
            self.staging_directory,
            self.checkpoint_directory,
            *self.staging_directory.glob("other_folds/*"),
        ):
            remove_partial_writes(directory)

    def _start_new_run(self, identity: Mapping[str, str], config_files: Mapping[str, str]) -> None:
        """Discard any staged results, and record the configuration and identity of a new run."""
        remove_path(self.staging_directory)
        for name, text in config_files.items():
            (self._hydra_directory / name).write_text(text, encoding="utf-8")
        self._write_identity(uuid.uuid4().hex[:_RUN_ID_LENGTH], identity)

    def _commit_staged_results(self) -> None:
        """Move the staged results into place, `metrics.json` last, and delete the checkpoints."""
        staged_names = [
            name for name in RUN_OUTPUT_NAMES if (self.staging_directory / name).exists()
        ]
        self._check_names_unused(staged_names)
        for name in sorted(staged_names, key=lambda name: name == self.metrics_path.name):
            (self.staging_directory / name).rename(self.path / name)
        for path in (self.staging_directory, *self._list_checkpoints()):
            remove_path(path)
        with suppress(OSError):  # the directory does not exist, or has files of the user
            self.checkpoint_directory.rmdir()

    def _list_checkpoints(self) -> list[Path]:
        """Return the files in the checkpoint directory that a run wrote."""
        paths = self.checkpoint_directory.glob("*")
        return [path for path in paths if _CHECKPOINT_NAME.fullmatch(path.name)]

    def _read_identity(self) -> dict[str, str] | None:
        """Return the stored digests of settings, data and code, or None if there are none."""
        if not self._identity_path.exists():
            return None
        return read_json(self._identity_path)["identity"]

    def _write_identity(self, run_id: str, identity: Mapping[str, str]) -> None:
        """Write the run's id and its digests of settings, data and code to `.hydra/run.json`."""
        write_json(self._identity_path, {"id": run_id, "identity": identity})

    def _check_names_unused(self, names: Iterable[str]) -> None:
        """Raise a `UserError` if the directory has an entry with one of `names`."""
        for name in names:
            if os.path.lexists(self.path / name):
                raise UserError(
                    f"{self.path} already holds a {name}. Move it, or choose another out=."
                )

    def _check_usable(
        self, identity: Mapping[str, str], stored_identity: Mapping[str, str] | None
    ) -> None:
        """Raise a `UserError` if the run would overwrite another run's or the user's files.

        An identity has the digests of a run's settings, data and code. `stored_identity` is the
        directory's, or None if no run has used it. Another run blocks the directory only if it has
        finished or has checkpoints.
        """
        if stored_identity is None:
            self._check_names_unused([*RUN_OUTPUT_NAMES, "checkpoints"])
            if not self._lock_path.exists():  # so a config.yaml belongs to another program
                self._check_names_unused([".hydra/config.yaml"])
        elif stored_identity != identity and (self.is_finished or self.has_checkpoints):
            changed = [name for name in identity if identity[name] != stored_identity.get(name)]
            state = "a finished" if self.is_finished else "an interrupted"
            raise UserError(
                f"{self.path} holds {state} run with different {' and '.join(changed)}. "
                "Choose another out=, or delete the directory."
            )
        elif not self.is_finished and not self._staged_metrics_path.exists():
            self._check_names_unused(RUN_OUTPUT_NAMES)
