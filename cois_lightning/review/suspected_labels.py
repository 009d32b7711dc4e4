"""Open a run's list of suspected label errors as a scores file."""

from collections.abc import Sequence
from pathlib import Path

from cois_lightning.errors import UserError
from cois_lightning.evaluation.suspected_labels import SUSPECTED_LABELS_FILE
from cois_lightning.inference.score_files.reader import ScoresReader
from cois_lightning.runs.image_paths import list_image_roots
from cois_lightning.storage.paths import expand_user

SECOND_LABELS_FILE = "second_labels.csv"
"""The default labels file for a list of suspected labels, in the run directory."""

_CAVEAT = (
    "These are the labels that the run's out-of-fold predictions dispute, the most doubtful first. "
    "The model can be the one that is wrong. Correcting only these labels inflates its test score."
)


class SuspectedLabelsReader(ScoresReader):
    """The rows of `suspected_labels.csv`, whose image names start from the dataset's root.

    Args:
        path: The file, in its run directory.
        encoding: Its encoding, if a spreadsheet has saved it in one that is not Unicode.

    Raises:
        UserError: If the file is missing or has no rows.
    """

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        if not path.is_file():
            raise UserError(
                f"{path.parent} has no {SUSPECTED_LABELS_FILE}. Name the --out file of "
                "`cois predict`, or the directory of a run that trained a classifier."
            )
        super().__init__([path], encoding)
        if not self.row_count:
            raise UserError(f"{path} has no rows, since the run's model disputes no label.")
        run_directory = path.resolve().parent
        classes = [name.removeprefix("p_") for name in self.columns if name.startswith("p_")]
        self.metadata = {"about": {"classes": classes}, "load": {"run": str(run_directory)}}
        self.caveats = [_CAVEAT]
        self._image_roots = [*list_image_roots(run_directory), Path()]


def find_suspected_labels(paths: Sequence[str]) -> Path | None:
    """Recognize a request for a run's suspected labels.

    Args:
        paths: The positional arguments of `cois review`.

    Returns:
        The list's path if the only argument is that file or a directory, and otherwise None.
    """
    if len(paths) > 1:
        return None
    path = expand_user(paths[0])
    if path.is_dir():
        return path / SUSPECTED_LABELS_FILE
    return path if path.name == SUSPECTED_LABELS_FILE else None
