"""The record of a hyperparameter search, from which a report recognizes and counts its trials."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from cois_lightning.errors import UserError
from cois_lightning.evaluation.objective import Objective
from cois_lightning.storage.json_files import read_json, write_json

_FILE_NAME = ".search.json"


@dataclass
class SearchRecord:
    """The content of `.search.json` in the directory of a search.

    Attributes:
        directory: The search directory, with one run directory per trial.
        objective: The objective of the latest search in the directory.
        trials: Whether each trial has finished, by the name of its directory. It includes those
            of earlier invocations.
    """

    directory: Path
    objective: Objective = field(default_factory=Objective)
    trials: dict[str, bool] = field(default_factory=dict)

    @property
    def trial_count(self) -> int:
        """The number of distinct trials that have finished."""
        return sum(self.trials.values())

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read the record of a search.

        Args:
            directory: The search directory.

        Returns:
            The record, which has no trials if the directory has no such file.

        Raises:
            UserError: If the file is damaged.
        """
        path = directory / _FILE_NAME
        if not path.exists():
            return cls(directory)
        try:
            content = read_json(path)
            return cls(directory, Objective(**content["objective"]), dict(content["trials"]))
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"{path} is damaged. Delete it, and repeat the search.") from error

    def write(self) -> None:
        """Write the record atomically."""
        self.directory.mkdir(parents=True, exist_ok=True)
        content = {"objective": asdict(self.objective), "trials": self.trials}
        write_json(self.directory / _FILE_NAME, content)
