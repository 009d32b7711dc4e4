"""Read and write the thumbnails that a run stores, so that a report needs no dataset."""

import base64
import io
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from PIL import Image

from cois_lightning.errors import UserError
from cois_lightning.storage.json_files import read_json, write_json

_THUMBNAILS_FILE = "thumbnails.json"
_JPEG_QUALITY = 85


@dataclass(frozen=True)
class Thumbnail:
    """An entry of `thumbnails.json`. The field names are its keys, and must not change.

    Attributes:
        image: The image's name in the dataset.
        verdict: A caption with the label and the prediction, or "" for a detector alone.
        size: The thumbnail's width and height in pixels.
        boxes: For each box: its class, its score, and `[x1, y1, x2, y2]` as fractions of `size`.
        jpeg: The thumbnail as a base64-encoded JPEG file.
        is_sample: Whether it was selected to show regions, regardless of its prediction. Earlier
            versions don't store this key.
    """

    image: str
    verdict: str
    size: tuple[int, int]
    boxes: list[tuple[str, float, list[float]]]
    jpeg: str
    is_sample: bool = False


def encode_jpeg_base64(image: Image.Image) -> str:
    """Encode an image for a data URL.

    Args:
        image: An image in a mode that JPEG supports.

    Returns:
        The JPEG file in base64.
    """
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return base64.b64encode(buffer.getvalue()).decode()


def write_thumbnails(directory: Path, thumbnails: Iterable[Thumbnail]) -> None:
    """Write `thumbnails.json`.

    Args:
        directory: The directory of the run's results.
        thumbnails: The entries, in the order in which a report shows them.
    """
    write_json(directory / _THUMBNAILS_FILE, [asdict(thumbnail) for thumbnail in thumbnails])


def read_thumbnails(directory: Path) -> list[Thumbnail]:
    """Read `thumbnails.json`.

    Args:
        directory: The directory of the run's results.

    Returns:
        The entries, or an empty list if the file does not exist.

    Raises:
        UserError: If the file is damaged.
    """
    path = directory / _THUMBNAILS_FILE
    if not path.exists():
        return []
    try:
        return [Thumbnail(**entry) for entry in read_json(path)]
    except (TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged. Delete it, or restore it.") from error
