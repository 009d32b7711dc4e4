"""Evaluate a scores file of `cois predict` on the test images of runs, for `cois report`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from cois_lightning.analysis.model_provenance import (
    describe_model_mismatch,
    find_exact_overlap,
    find_scoring_model,
)
from cois_lightning.analysis.scored_images import ScoredImages
from cois_lightning.analysis.training_overlap import add_near_duplicates
from cois_lightning.data.labels.class_mapping import (
    get_one_to_one_mapping,
    map_labels_to_classes,
    renormalize_probabilities,
)
from cois_lightning.errors import format_truncated_list
from cois_lightning.evaluation.predictions import AnyPredictions, Predictions, RatingPredictions
from cois_lightning.inference.score_files.reader import ScoresReader
from cois_lightning.report.external_predictions import (
    BUILTIN_MODEL_TITLE,
    RunMismatchError,
    build_external_runs,
    read_builtin_predictions,
)
from cois_lightning.report.run_discovery import Run
from cois_lightning.runs.model_metadata import BUILTIN_MODEL_DIRECTORY

log = logging.getLogger(__name__)

_MAX_LISTED_CLASSES = 10


def build_runs_from_scores(score_table: ScoresReader, runs: Sequence[Run]) -> list[Run]:
    """Build the report rows that compare a scores file with trained runs.

    Test images that the scoring model trained on are excluded, as far as that can be checked.

    Args:
        score_table: The output of `cois predict`. It must include all of a run's test images.
        runs: The runs whose test images and labels are used.

    Returns:
        The rows to add to the report, as runs.

    Raises:
        UserError: If the scores can't be compared with any of `runs`.
    """
    path = score_table.paths[0]
    name = (
        BUILTIN_MODEL_TITLE
        if find_scoring_model(score_table) == BUILTIN_MODEL_DIRECTORY
        else path.stem
    )
    if mismatch := _describe_mismatch(score_table):
        log.warning("%s: %s Score the images again.", path, mismatch)
        name += " (training overlap unknown)"
    return build_external_runs(
        path, name, runs, partial(_build_predictions, ScoredImages(score_table))
    )


def _build_predictions(images: ScoredImages, run: Run) -> AnyPredictions:
    """Return the scores as predictions for the test images of `run` that the model didn't train on.

    Raises `RunMismatchError` if a test image has no scores, the classes don't match the run's, or
    the model trained on every test image.
    """
    path = images.score_table.paths[0]
    reference = run.predictions
    test_names = reference.images.tolist()
    matches = images.lookup.find_by_cells(test_names)
    missing_names = [name for name, match in zip(test_names, matches, strict=True) if match is None]
    if missing_names:
        raise RunMismatchError(
            f"{path} must score all of a run's test images. It lacks "
            f"{format_truncated_list(missing_names)}."
        )
    image_indices = np.array(matches)
    candidate = _replace_outputs(reference, images, image_indices)
    if candidate is None:
        classes = format_truncated_list(images.classes, _MAX_LISTED_CLASSES)
        raise RunMismatchError(f"{path} has the classes {classes}, which aren't the run's.")
    is_overlapping = _find_test_overlap(images, image_indices, run)
    if is_overlapping.all():
        raise RunMismatchError(
            f"{path} comes from a model that trained on all of the run's test images."
        )
    return candidate.select_rows(~is_overlapping)


def _replace_outputs(
    reference: AnyPredictions, images: ScoredImages, image_indices: np.ndarray
) -> AnyPredictions | None:
    """Return a copy of `reference` with the outputs that `images` has at `image_indices`.

    Classes get the matching probabilities, renormalized, and ratings get the score. Returns None if
    the classes don't match one-to-one, or if ratings need a score and the file has none.
    """
    if isinstance(reference, RatingPredictions) and images.has_score:
        return replace(reference, predicted=images.score[image_indices], same_scale=False)
    if isinstance(reference, Predictions):
        class_indices = get_one_to_one_mapping(
            map_labels_to_classes(reference.classes, images.classes)
        )
        if class_indices:
            probabilities = renormalize_probabilities(
                images.probabilities[image_indices], class_indices
            )
            return replace(reference, probabilities=probabilities)
    return None


def _find_test_overlap(images: ScoredImages, image_indices: np.ndarray, run: Run) -> np.ndarray:
    """Return whether the scoring model is known to have trained on each test image of `run`.

    The mask is aligned with `image_indices`, the test images' indices in `images`. It includes
    near-duplicates, and is all False if the model is unknown, missing or has been replaced.
    """
    model_directory = find_scoring_model(images.score_table)
    path = images.score_table.paths[0]
    no_overlap = np.zeros(len(image_indices), bool)
    if _describe_mismatch(images.score_table):
        return no_overlap
    if model_directory == BUILTIN_MODEL_DIRECTORY:
        # The run's own predictions of the built-in model already exclude near-duplicates.
        builtin_predictions = read_builtin_predictions(run)
        if builtin_predictions:
            return ~np.isin(run.predictions.images, builtin_predictions.images)
    posts = images.get_image_paths(image_indices)
    has_model = model_directory is not None and model_directory.exists()
    if not has_model or not all(file.exists() for files in posts for file in files):
        log.warning(
            "The model or the images of %s were not found, so it may have trained on test images.",
            path,
        )
    if model_directory is None or not has_model:
        return no_overlap
    is_exact_match = find_exact_overlap(model_directory, posts)
    is_overlapping, limitation = add_near_duplicates(model_directory, posts, is_exact_match)
    if limitation:
        log.warning("%s: %s", path, limitation)
    return is_overlapping


def _describe_mismatch(score_table: ScoresReader) -> str:
    """Return why the recorded directory may not hold the model that made the scores.

    Returns "" if there is no sign of that, or if the directory is unknown or doesn't exist.
    """
    model_directory = find_scoring_model(score_table)
    if model_directory is None or not model_directory.exists():
        return ""
    return describe_model_mismatch(model_directory, score_table.metadata)
