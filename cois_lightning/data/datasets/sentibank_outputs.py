"""Read the concept scores that the official SentiBank and DeepSentiBank programs write."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.io import loadmat
from torch import Tensor

from cois_lightning.data.file_discovery import find_files
from cois_lightning.data.file_selection import IMAGE_SUFFIXES
from cois_lightning.data.resolver.resolution import match_names
from cois_lightning.errors import UserError, format_truncated_list
from cois_lightning.storage.text import read_text

_SENTIBANK_SUFFIX = "-biconcept.mat"

NamedScoreIterator = Iterator[tuple[str, np.ndarray]]
"""Each image's name, which may lack its extension, with its float32 scores, `(concepts,)`."""


def collect_concept_scores(
    read_scores: Callable[[Path], NamedScoreIterator], outputs_path: Path
) -> dict[str, np.ndarray]:
    """Read all output files of one program.

    Args:
        read_scores: `read_sentibank` or `read_deepsentibank`.
        outputs_path: An output file, or a directory of them.

    Returns:
        The scores, `(concepts,)`, by image name.

    Raises:
        UserError: If `outputs_path` is missing or invalid, or has different scores for one name.
    """
    if not outputs_path.exists():
        raise UserError(
            f"{outputs_path} is missing. Set encoder.outputs to the directory of the output files."
        )
    scores_by_name: dict[str, np.ndarray] = {}
    for name, scores in read_scores(outputs_path):
        first_scores = scores_by_name.setdefault(name, scores)
        if not np.array_equal(first_scores, scores):
            raise UserError(
                f"{outputs_path} scores {name} twice, and differently. Keep one output."
            )
    return scores_by_name


def infer_concept_count(scores_by_name: dict[str, np.ndarray]) -> int:
    """Return the most common length of the vectors in `scores_by_name`, or 0 if it is empty."""
    if not scores_by_name:
        return 0
    length, _ = Counter(map(len, scores_by_name.values())).most_common(1)[0]
    return length


def stack_concept_scores(
    scores_by_name: dict[str, np.ndarray], outputs_path: Path, images: Sequence[str]
) -> Tensor:
    """Match scores to the images of a dataset by file name.

    Args:
        scores_by_name: The result of `collect_concept_scores`.
        outputs_path: The source of the scores, for error messages.
        images: The relative path of each image.

    Returns:
        The scores, `(images, concepts)`.

    Raises:
        UserError: If an image has no scores, an ambiguous name, or another number of scores than
            most images.
    """
    names = list(scores_by_name)
    try:
        indices = match_names(images, names, any_directory=True)
    except UserError as error:
        raise UserError(
            f"{outputs_path} doesn't tell some images apart: {error} Give each a separate output "
            "file, in directories named as the images' are."
        ) from error
    rows = []
    unscored_images = []
    for image, index in zip(images, indices, strict=True):
        if index is None:
            unscored_images.append(image)
        else:
            rows.append(scores_by_name[names[index]])
    if unscored_images:
        raise UserError(
            f"{outputs_path} holds no scores for {format_truncated_list(unscored_images)}. Run "
            "the official program on every image of the dataset, and keep the names that it "
            "gives its files."
        )
    concept_count = infer_concept_count(scores_by_name)
    mismatched_images = [
        image for image, row in zip(images, rows, strict=True) if len(row) != concept_count
    ]
    if mismatched_images:
        raise UserError(
            f"{outputs_path} has {concept_count} scores for most images, but not for "
            f"{format_truncated_list(mismatched_images)}. Score all of them with the same program."
        )
    return torch.from_numpy(np.stack(rows))


def read_sentibank(outputs_path: Path) -> NamedScoreIterator:
    """Read SentiBank's `<stem>-biconcept.mat` files.

    Args:
        outputs_path: One such file, or a directory that is searched recursively.

    Yields:
        Each image's relative path without its extension, and its scores, `(concepts,)`.

    Raises:
        UserError: If there is no such file, or one is invalid.
    """
    for path, image_name in _iter_output_files(outputs_path, _SENTIBANK_SUFFIX):
        try:
            vector = loadmat(path)["biconceptVector"]
        except Exception as error:  # SciPy raises many types of error for a corrupt file.
            raise UserError(
                f"Can't read biconceptVector from {path}. Run SentiBank on that image again, or "
                "save the file in MATLAB's format 7 or earlier."
            ) from error
        yield image_name, _to_score_vector(vector, path)


def read_deepsentibank(outputs_path: Path) -> NamedScoreIterator:
    """Read DeepSentiBank's `<stem>.json` files.

    A file holds the scores of one image, or of the images that `<stem>.txt` lists.

    Args:
        outputs_path: One such file, or a directory that is searched recursively.

    Yields:
        Each image's name, and its scores, `(concepts,)`, with the concepts in alphabetical order.

    Raises:
        UserError: If there is no such file, one is invalid, or the images' concepts differ.
    """
    concepts = None
    for path, default_name in _iter_output_files(outputs_path, ".json"):
        try:
            entries = json.loads(read_text(path))["images"]
            image_scores = [dict(entry["bi-concepts"]) for entry in entries]
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(
                f"{path} isn't DeepSentiBank's output, which has `images`, each with its "
                "`bi-concepts`. Write it again, or move it out of encoder.outputs."
            ) from error
        image_names = _read_image_names(path, default_name, len(image_scores))
        for image_name, scores in zip(image_names, image_scores, strict=True):
            # The file ranks each image's concepts by score, so their order differs.
            concepts = concepts or sorted(scores)
            if sorted(scores) != concepts:
                raise UserError(
                    f"{path} has other concepts for {image_name} than earlier images have. "
                    "Keep every concept's score, not only the best ones."
                )
            yield image_name, _to_score_vector([scores[concept] for concept in concepts], path)


def _read_image_names(path: Path, default_name: str, image_count: int) -> list[str]:
    """Return the names of the `image_count` images that the DeepSentiBank output `path` scores.

    They come from the `.txt` file beside `path`. If that is missing or lists another number of
    images, a single image is named `default_name`, and several raise `UserError`.
    """
    list_path = path.with_suffix(".txt")
    lines = map(str.strip, read_text(list_path).splitlines()) if list_path.exists() else []
    image_names = [line for line in lines if Path(line).suffix.lower() in IMAGE_SUFFIXES]
    if len(image_names) == image_count:
        return image_names
    if image_count == 1:
        return [default_name]
    raise UserError(
        f"{path} scores {image_count} images without naming them. Save DeepSentiBank's input list "
        f"beside it as {list_path.name}, with those {image_count} paths in their order."
    )


def _iter_output_files(outputs_path: Path, suffix: str) -> Iterator[tuple[Path, str]]:
    """Yield each file that ends in `suffix`, and its relative path without `suffix`.

    `outputs_path` is one file, or a directory that is searched recursively.

    Raises:
        UserError: If no file matches.
    """
    directory = outputs_path if outputs_path.is_dir() else outputs_path.parent
    candidates = find_files(outputs_path) if outputs_path.is_dir() else [outputs_path]
    paths = [path for path in candidates if path.name.endswith(suffix)]
    if not paths:
        raise UserError(
            f"{outputs_path} holds no *{suffix} files. Set encoder.outputs to their directory."
        )
    for path in paths:
        yield path, path.relative_to(directory).as_posix().removesuffix(suffix)


def _to_score_vector(values: Any, path: Path) -> np.ndarray:
    """Flatten `values`, read from `path`, to float32. Raise unless they are finite numbers."""
    scores = np.ravel(values)
    if not (scores.size and scores.dtype.kind in "fiu" and np.isfinite(scores).all()):
        raise UserError(f"{path} has scores that are missing or not numbers. Write it again.")
    return scores.astype(np.float32)
