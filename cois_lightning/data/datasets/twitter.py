"""The two public datasets of Twitter images: that of You et al. and that of Borth et al."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from cois_lightning.data.datasets import download
from cois_lightning.data.image_dataset import ImageDataset, PublishedFold
from cois_lightning.errors import UserError, make_unknown_choice_error
from cois_lightning.evaluation.predictions import POLARITIES
from cois_lightning.storage.cell_text import parse_number
from cois_lightning.storage.records import read_columns, read_records
from cois_lightning.storage.text import read_text
from cois_lightning.targets import Targets

_RATER_COUNT = 5
# The name of the files and directories for each minimum number of agreeing raters.
_AGREEMENT_NAMES = {3: "three_agrees", 4: "four_agrees", 5: "five_agrees"}
_VOTE_TABLE_NAME = "amt_result.csv"  # in the authors' archive, but not in the mirror


def load_you(root: str | None = None, agree: int = 3) -> ImageDataset:
    """Load the images of You et al., labeled negative or positive by five raters.

    Args:
        root: A local copy of the mirror or of the authors' archive, by default the public mirror.
        agree: Use only the images on which at least this many raters agree: 3, 4 or 5.

    Returns:
        The dataset, with the raters' votes, the folds of Campos et al., and a subset for each
        higher level of agreement.

    Raises:
        UserError: If `agree` is invalid, the download fails, or a label file is malformed.
    """
    if agree not in _AGREEMENT_NAMES:
        raise make_unknown_choice_error(
            "number of agreeing raters", agree, map(str, _AGREEMENT_NAMES)
        )
    directory = download.YOU1269.fetch_directory(root)
    if (directory / _VOTE_TABLE_NAME).exists():
        positive_votes = _read_vote_table(directory)
    else:
        positive_votes = _infer_votes_from_agreement_lists(directory)
    agreement = {image: max(count, _RATER_COUNT - count) for image, count in positive_votes.items()}
    images = sorted(image for image in positive_votes if agreement[image] >= agree)

    positive_counts = torch.tensor([positive_votes[image] for image in images])
    positive_fractions = positive_counts / _RATER_COUNT
    targets = Targets(
        POLARITIES,
        (positive_fractions > 0.5).long(),
        ordered=True,
        votes=torch.stack([1 - positive_fractions, positive_fractions], dim=1),
        annotations=(torch.arange(_RATER_COUNT) < positive_counts[:, None]).float(),
    )
    subsets = {
        f"{level}_agree": {image for image in images if agreement[image] >= level}
        for level in _AGREEMENT_NAMES
        if level > agree
    }
    load_folds = partial(_load_campos_folds, agree, images)
    return ImageDataset(directory, images, targets, published_folds=load_folds, subsets=subsets)


def load_you_graded(root: str | None = None) -> ImageDataset:
    """Load the images of You et al. on six ordered levels.

    Args:
        root: A local copy, as for `load_you`.

    Returns:
        The dataset. An image's level, from 0 to 5, is the number of raters who voted positive.
    """
    dataset = load_you(root)
    assert dataset.targets and dataset.targets.annotations is not None
    level_names = tuple(map(str, range(_RATER_COUNT + 1)))
    positive_counts = dataset.targets.annotations.sum(dim=1).long()
    targets = Targets(level_names, positive_counts, ordered=True)
    return replace(dataset, targets=targets, subsets={})


def load_borth(root: str | None = None) -> ImageDataset:
    """Load the images of Borth et al., labeled negative or positive.

    Their label file also lists retweets, which have no image and are ignored.

    Args:
        root: A local copy, by default the public mirror.

    Returns:
        The dataset, with one published fold per `partition` directory.

    Raises:
        UserError: If the download fails, there are no images, or an image has no valid label.
    """
    directory = download.BORTH603.fetch_directory(root)
    records = read_columns(directory / "groundTruthLabel.txt", "image", "sentiment")
    sentiments = {row["image"]: row["sentiment"].lower() for row in records.rows.values()}
    paths = sorted(directory.glob("partition?/[!.]*.jpg"))
    if not paths:
        raise UserError(f"{directory} has no images in directories partition1 to partition5.")
    for path in paths:
        if sentiments.get(path.name) not in POLARITIES:
            raise UserError(f"{records.path} doesn't label {path.name} positive or negative.")
    images = [path.relative_to(directory).as_posix() for path in paths]
    labels = torch.tensor([POLARITIES.index(sentiments[path.name]) for path in paths])
    targets = Targets(POLARITIES, labels, ordered=True)
    make_folds = partial(_make_partition_folds, images)
    return ImageDataset(directory, images, targets, published_folds=make_folds)


def _make_partition_folds(images: list[str]) -> list[PublishedFold]:
    """Return one (training, test) pair per top-level directory, which holds the test images."""
    folds = []
    for partition in sorted({image.partition("/")[0] for image in images}):
        train_images = [image for image in images if not image.startswith(partition)]
        test_images = [image for image in images if image.startswith(partition)]
        folds.append((train_images, test_images))
    return folds


def _load_campos_folds(agree: int, images: list[str]) -> list[PublishedFold]:
    """Return the training and test images of each fold of Campos et al., downloaded if necessary.

    `agree` is the minimum number of agreeing raters. The paths get the directory of `images[0]`.
    """
    folds_directory = download.CAMPOS_FOLDS.fetch_directory() / _AGREEMENT_NAMES[agree]
    image_directory = images[0].partition("/")[0]

    def read_images(path: Path) -> list[str]:
        """Return the relative path of each image in a label list."""
        return [f"{image_directory}/{name}" for name in _read_label_list(path)]

    return [
        (read_images(directory / "train.txt"), read_images(directory / "test.txt"))
        for directory in sorted(folds_directory.glob("test?"))
    ]


def _infer_votes_from_agreement_lists(directory: Path) -> dict[str, int]:
    """Return each image's number of positive votes, from the mirror's three label lists.

    The lists are nested, so the strictest one that contains an image gives its agreement.
    """
    positive_votes = {}
    for agreement, list_name in _AGREEMENT_NAMES.items():
        labels = _read_label_list(directory / "ground_truth" / f"twitter_{list_name}.txt")
        for name, label in labels.items():
            positive_votes[f"images/{name}"] = agreement if label else _RATER_COUNT - agreement
    return positive_votes


def _read_vote_table(directory: Path) -> dict[str, int]:
    """Return each image's number of positive votes, from the table in the authors' archive."""
    records = read_records(
        directory / _VOTE_TABLE_NAME,
        "four columns: the image, then its total, negative and positive votes",
        _is_vote_table_header,
    )
    # The number of positive votes for each valid (total, negative, positive).
    valid_tallies: dict[object, int] = {
        (_RATER_COUNT, _RATER_COUNT - count, count): count for count in range(_RATER_COUNT + 1)
    }
    positive_votes = {}
    for line_number, row in records.rows.items():
        name, *cells = row.values()
        tally = tuple(map(parse_number, cells))
        if tally not in valid_tallies:
            cause = "expected a total of 5, then the negative and positive votes."
            raise records.make_error(line_number, cause)
        positive_votes[f"Agg_AMT_Candidates/{name}"] = valid_tallies[tally]
    if not positive_votes:
        raise UserError(f"{records.path} has no rows.")
    return positive_votes


def _is_vote_table_header(columns: list[str]) -> bool:
    """Return whether a row has four names, and does not end in a count as a data row does."""
    return len(list(filter(None, columns))) == 4 and not columns[-1].isdecimal()


def _read_label_list(path: Path) -> dict[str, int]:
    """Return the label of each image in a file that has a name, then 0 or 1, on each line."""
    labels = {}
    for line_number, line in enumerate(read_text(path).splitlines(), start=1):
        match line.split():
            case [name, "0" | "1" as label]:
                labels[name] = int(label)
            case [_, *_]:
                raise UserError(
                    f"{path}, line {line_number}: expected an image's name, then 0 or 1."
                )
    return labels
