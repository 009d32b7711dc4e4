"""PerceptSent: the images of Lopes et al., with five votes on five levels and object boxes."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from cois_lightning.data.datasets import download
from cois_lightning.data.datasets.common import check_sample_size
from cois_lightning.data.image_dataset import ImageDataset
from cois_lightning.data.labels.aggregation import aggregate_labels
from cois_lightning.data.labels.annotations import AnnotatedImage, Annotation
from cois_lightning.errors import UserError
from cois_lightning.storage.digests import compute_file_sha256
from cois_lightning.storage.json_files import read_json

_RATER_COUNT = 5
_MAJORITY_COUNT = 3
_VOTES_PATH = "Dataset/dataset.json"
_BOXES_PATH = "PerceptSent/data/object_detection"
# The class name of each `sentiment` in the votes file, in ascending order.
_LEVELS = {
    "Negative": "negative",
    "SlightlyNegative": "slightly negative",
    "Neutral": "neutral",
    "SlightlyPositive": "slightly positive",
    "Positive": "positive",
}


def load_perceptsent(
    root: str | None = None,
    agree: int = _MAJORITY_COUNT,
    polarity: bool = False,
    sample: int | None = None,
) -> ImageDataset:
    """Load PerceptSent, labeled by five raters on five levels from negative to positive.

    Args:
        root: A local copy with the images in `images/`, by default the public mirror. The votes
            and boxes are downloaded unless it has `Dataset/dataset.json`.
        agree: Use only the images on which at least this many raters chose the same class, from
            1 to 5. With 1, all images are used.
        polarity: Merge the levels into negative and positive. Neutral votes count for neither.
        sample: Use only this many of those images: the ones with the lowest SHA-256.

    Returns:
        The dataset, with the raters' votes, its own boxes, and a subset for each higher level of
        agreement that is a majority.

    Raises:
        UserError: If an option is invalid, a download fails, the votes file is malformed, or no
            image has enough agreement.
    """
    if agree not in range(1, _RATER_COUNT + 1):
        raise UserError(f"data.agree is {agree}, and must be from 1 to {_RATER_COUNT} raters.")
    check_sample_size(sample)
    directory = download.PERCEPTSENT.fetch_directory(root)
    labels_directory = directory
    if not (directory / _VOTES_PATH).exists():
        labels_directory = download.PERCEPTSENT_LABELS.fetch_directory()

    annotated_images = _read_votes(labels_directory / _VOTES_PATH)
    agreement = {
        image: _count_agreeing_raters(annotated, polarity)
        for image, annotated in annotated_images.items()
    }
    images = [image for image in annotated_images if agreement[image] >= agree]
    if not images:
        raise UserError(f"No image has data.agree={agree} agreeing raters. Lower data.agree.")
    for image in images:
        if not (directory / image).is_file():
            raise UserError(f"{directory} lacks the image {image}. Check data.root.")
    if sample:
        images = sorted(images, key=lambda image: compute_file_sha256(directory / image))[:sample]

    dataset = aggregate_labels(
        directory,
        {image: annotated_images[image] for image in images},
        exclusion_reasons={},
        polarity=polarity,
        classes=None if polarity else list(_LEVELS.values()),
    )
    subsets = {
        f"{level}_agree": {image for image in images if agreement[image] >= level}
        for level in range(max(agree + 1, _MAJORITY_COUNT), _RATER_COUNT + 1)
    }
    boxes_path = labels_directory / _BOXES_PATH
    return replace(dataset, boxes=boxes_path, subsets=subsets, user_supplied=False)


def _read_votes(path: Path) -> dict[str, AnnotatedImage]:
    """Return each image's votes by rater, from a file that lists the votes of each rating task.

    Raises:
        UserError: If the file is not in the published format.
    """
    annotated_images: dict[str, AnnotatedImage] = {}
    location = str(path)
    try:
        for task in read_json(path)["tasks"]:
            for vote in task["images"]:
                image = f"images/{vote['id']}.jpg"
                annotated = annotated_images.setdefault(image, AnnotatedImage(image))
                level = _LEVELS[vote["sentiment"]]
                annotated.annotations[task["worker_id"]] = Annotation(level, location)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is not a valid votes file ({error!r}). Each of its `tasks` needs a "
            f"`worker_id`, and `images` with an `id` and a `sentiment` of {', '.join(_LEVELS)}."
        ) from error
    return annotated_images


def _count_agreeing_raters(annotated: AnnotatedImage, polarity: bool) -> int:
    """Return the vote count of an image's most frequent level or, with `polarity`, polarity."""
    votes = [annotation.text for annotation in annotated.all_annotations]
    if polarity:
        votes = [vote.removeprefix("slightly ") for vote in votes if vote != "neutral"]
    return max(Counter(votes).values(), default=0)
