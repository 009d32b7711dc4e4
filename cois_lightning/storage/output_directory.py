"""An output directory in which commands replace only the files that COIS wrote."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from cois_lightning.errors import UserError
from cois_lightning.storage.atomic import write_atomically
from cois_lightning.storage.digests import compute_file_sha256

RUN_OUTPUT_NAMES = (
    "split.csv",
    "predictions.csv",
    "suspected_labels.csv",
    "regions.csv",
    "history.csv",
    "metrics.json",
    "report.html",
    "thumbnails.json",
    "left_out.csv",
    "built_in.csv",
    "model",
    "other_folds",
)
"""The files and subdirectories that a finished run writes to its run directory."""

_MANIFEST_NAME = ".cois-outputs"
_SHA256_LENGTH = 64  # hexadecimal digits


class OutputDirectory:
    """A directory that a command writes to without replacing any file of the user.

    A hidden manifest has a line with the SHA-256 and the name of each file that COIS wrote. A file
    is replaced or removed only if the manifest lists it with its current content. All file names
    are relative to the directory.

    Args:
        directory: The output directory. It is created by the first write.

    Attributes:
        path: The output directory.
    """

    def __init__(self, directory: Path) -> None:
        self.path = directory
        self._manifest_path = directory / _MANIFEST_NAME
        self._hashes_by_name: dict[str, set[str]] = defaultdict(set)
        with suppress(OSError):
            for line in self._manifest_path.read_text("utf-8", "replace").splitlines():
                name = line[_SHA256_LENGTH + 1 :]
                self._hashes_by_name[name].add(line[:_SHA256_LENGTH])

    def check_writable(self, names: Iterable[str]) -> None:
        """Check that writing some files would replace nothing of the user's.

        Args:
            names: The files that the command will write.

        Raises:
            UserError: If one exists and was not written by COIS, or was modified afterwards.
        """
        for name in names:
            path = self.path / name
            if path.exists() and not self._is_unmodified_output(name):
                raise UserError(
                    f"{path} was not written by COIS, or has been modified. Choose another --out."
                )

    def write_file(self, name: str, content: bytes) -> None:
        """Write a file atomically, and record it in the manifest.

        Args:
            name: The file's name, which may include subdirectories.
            content: The file's content.

        Raises:
            UserError: If this would replace a file of the user.
        """
        self.check_writable([name])
        self.path.mkdir(parents=True, exist_ok=True)
        content_sha256 = sha256(content).hexdigest()
        self._hashes_by_name[name].add(content_sha256)
        # The manifest is written first, so that a killed process leaves no unlisted file.
        with self._manifest_path.open("a", encoding="utf-8") as manifest:
            manifest.write(f"{content_sha256} {name}\n")
        with write_atomically(self.path / name) as temp_path:
            temp_path.write_bytes(content)

    def remove_stale_files(self, current_names: Iterable[str], subdirectory: str) -> None:
        """Remove the unmodified files that earlier commands wrote to a subdirectory.

        Args:
            current_names: The files to retain.
            subdirectory: The subdirectory to clean, not recursively.
        """
        for name in self._hashes_by_name.keys() - set(current_names):
            if Path(name).parent == Path(subdirectory) and self._is_unmodified_output(name):
                (self.path / name).unlink()

    def get_managed_names(self) -> set[str]:
        """Return the names of the files and subdirectories that any COIS command wrote here."""
        managed_names = set(self._hashes_by_name)
        is_run_directory = (self.path / ".hydra" / "run.json").exists()
        if is_run_directory:
            managed_names |= {*RUN_OUTPUT_NAMES, "wandb", "logs", "checkpoints"}
        return managed_names

    def _is_unmodified_output(self, name: str) -> bool:
        """Return whether the manifest lists the file with its current content."""
        path = self.path / name
        if name not in self._hashes_by_name or not path.is_file():
            return False
        return compute_file_sha256(path) in self._hashes_by_name[name]
