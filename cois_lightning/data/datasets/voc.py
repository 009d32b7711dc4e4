"""PASCAL VOC 2007, on which the detector is pre-trained."""

from pathlib import Path

from cois_lightning.data.image_dataset import ImageDataset
from cois_lightning.errors import UserError
from cois_lightning.storage.paths import get_data_root, validate_data_root
from cois_lightning.storage.text import read_text

_SPLITS = ("trainval", "test")
_DATASET_SUBDIRECTORY = Path("VOCdevkit", "VOC2007")


def load_voc2007(root: str | None = None) -> ImageDataset:
    """Load PASCAL VOC 2007, which has boxes and no image labels.

    Args:
        root: `VOCdevkit`, its parent, or the `VOC2007` inside it. By default the dataset is
            downloaded to `COIS_DATA`.

    Returns:
        The dataset. If it has a test list, trainval and test are its published fold.

    Raises:
        UserError: If the download fails, or `root` lacks the images or the trainval list.
    """
    root_directory = _download_if_missing() if root is None else validate_data_root(root)
    candidates = (
        root_directory / _DATASET_SUBDIRECTORY,
        root_directory / "VOC2007",
        root_directory,
    )
    directory = next((path for path in candidates if (path / "JPEGImages").is_dir()), None)
    if directory is None:
        raise UserError(
            f"{root_directory} holds no {_DATASET_SUBDIRECTORY / 'JPEGImages'}. Check data.root."
        )
    train_images = _read_split(directory, "trainval")
    test_images = []
    if _get_split_path(directory, "test").exists():
        test_images = _read_split(directory, "test")
    return ImageDataset(
        directory,
        sorted({*train_images, *test_images}),
        boxes=directory / "Annotations",
        published_folds=(lambda: [(train_images, test_images)]) if test_images else None,
    )


def _get_split_path(directory: Path, split: str) -> Path:
    """Return the file that lists the image IDs of `split`."""
    return directory / "ImageSets" / "Main" / f"{split}.txt"


def _read_split(directory: Path, split: str) -> list[str]:
    """Return the paths, relative to `directory`, of the images of `split`."""
    image_ids = read_text(_get_split_path(directory, split)).split()
    return [f"JPEGImages/{image_id}.jpg" for image_id in image_ids]


def _download_if_missing() -> Path:
    """Return the parent of `VOCdevkit` in `COIS_DATA`, after downloading VOC 2007 if it is missing.

    An interrupted download is repeated.

    Raises:
        UserError: If the download fails.
    """
    from torchvision.datasets import VOCDetection

    root_directory = get_data_root()
    if not (root_directory / _DATASET_SUBDIRECTORY).is_dir():
        root_directory /= "voc2007"
    dataset_directory = root_directory / _DATASET_SUBDIRECTORY
    # The marker distinguishes an interrupted extraction from a complete dataset.
    marker_path = root_directory / "unfinished_download"
    if dataset_directory.is_dir() and not marker_path.exists():
        return root_directory
    try:
        root_directory.mkdir(parents=True, exist_ok=True)
        marker_path.touch()
        for split in _SPLITS:
            VOCDetection(root_directory, "2007", split, download=True)
        marker_path.unlink()
    except (OSError, RuntimeError) as error:
        if marker_path.exists() and not dataset_directory.is_dir():
            marker_path.unlink()
        raise UserError(
            f"Can't download voc2007: {error}\nExtract its trainval and test archives so that "
            f"{dataset_directory} exists, or set data.root to your VOCdevkit."
        ) from error
    return root_directory
