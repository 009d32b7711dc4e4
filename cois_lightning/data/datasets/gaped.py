"""GAPED: the images of Dan-Glauser and Scherer, rated for valence and arousal from 0 to 100."""

from pathlib import Path

from cois_lightning.data.datasets import download
from cois_lightning.data.datasets.common import SENTIMENT_CLASSES, build_public_dataset
from cois_lightning.data.image_dataset import ImageDataset
from cois_lightning.errors import UserError, make_unknown_choice_error
from cois_lightning.storage.cell_text import parse_number
from cois_lightning.storage.text import read_text

_TARGETS = ("valence", "arousal", "classes")
_CATEGORIES = ("A", "H", "N", "P", "Sn", "Sp")
_VALENCE_COLUMN = 1
_AROUSAL_COLUMN = 2
_MIN_NEUTRAL_VALENCE = 40
_MAX_NEUTRAL_VALENCE = 65


def load_gaped(root: str | None = None, target: str = "valence") -> ImageDataset:
    """Load GAPED.

    Args:
        root: A local copy, by default the public mirror.
        target: "valence" or "arousal" for that rating, or "classes" for three sentiment classes,
            of which neutral is a valence from 40 to 65.

    Returns:
        The dataset.

    Raises:
        UserError: If `target` is invalid, the download fails, or a rating file is malformed.
    """
    if target not in _TARGETS:
        raise make_unknown_choice_error("data.target", target, _TARGETS)
    directory = download.GAPED.fetch_directory(root)
    ratings = _read_ratings(directory, _AROUSAL_COLUMN if target == "arousal" else _VALENCE_COLUMN)
    if target != "classes":
        return build_public_dataset(directory, ratings, kind="rating", decimal="point")
    labels = {path: _classify_valence(valence) for path, valence in ratings.items()}
    return build_public_dataset(directory, labels, classes=SENTIMENT_CLASSES)


def _read_ratings(directory: Path, column_index: int) -> dict[Path, float]:
    """Return each image file's value in one column of the categories' rating files."""
    ratings = {}
    for category in _CATEGORIES:
        path = directory / f"{category}.txt"
        data_lines = read_text(path).splitlines()[1:]
        for line_number, line in enumerate(data_lines, start=2):
            cells = line.split()
            if not cells:
                continue
            rating = parse_number(cells[column_index]) if len(cells) > _AROUSAL_COLUMN else None
            if rating is None:
                raise UserError(
                    f"{path}, line {line_number}: expected a name, valence and arousal."
                )
            # The rating files list the bitmaps with the suffix .jpg.
            image_path = (directory / category / cells[0]).with_suffix(".bmp")
            ratings[image_path] = rating
    return ratings


def _classify_valence(valence: float) -> str:
    """Return "negative" for a `valence` below 40, "positive" above 65, and otherwise "neutral"."""
    if valence < _MIN_NEUTRAL_VALENCE:
        return "negative"
    return "positive" if valence > _MAX_NEUTRAL_VALENCE else "neutral"
