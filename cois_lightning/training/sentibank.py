"""Build the encoders of SentiBank and DeepSentiBank, whose features are concept scores.

A concept is an adjective-noun pair. The scores come from the concept detectors of an earlier run,
or from the output files of the official program.
"""

from collections.abc import Callable
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from cois_lightning.config.specs import make_spec
from cois_lightning.data.datasets.sentibank_outputs import (
    NamedScoreIterator,
    collect_concept_scores,
    infer_concept_count,
    read_deepsentibank,
    read_sentibank,
    stack_concept_scores,
)
from cois_lightning.errors import UserError
from cois_lightning.features import Lookup
from cois_lightning.models.encoders.sentibank import DetectedConcepts, PrecomputedConcepts
from cois_lightning.runs.saved_model import SavedModel
from cois_lightning.storage.digests import compute_digest
from cois_lightning.storage.paths import expand_user
from cois_lightning.training.prebuilt import PrebuiltComponent, UpstreamRun


class _ConceptMethod(NamedTuple):
    """What differs between SentiBank and DeepSentiBank."""

    experiment: str  # the preset that trains the concept detectors
    read_outputs: Callable[[Path], NamedScoreIterator]  # parses the official program's output
    exclusive: bool  # whether the concepts are mutually exclusive classes


def build_sentibank_encoder(
    concepts: str | None = None, outputs: str | None = None, trust: bool = False
) -> PrebuiltComponent:
    """Build the encoder of `encoder=sentibank`, from either `concepts` or `outputs`.

    Args:
        concepts: The directory of a run of `+experiment=sentibank_concepts`.
        outputs: A directory of the official program's `<stem>-biconcept.mat` files.
        trust: Whether the run in `concepts` may import custom code and use its own URLs.

    Returns:
        The encoder.

    Raises:
        UserError: If neither or both are given, or `concepts` is a run of another method.
    """
    method = _ConceptMethod("sentibank_concepts", read_sentibank, exclusive=False)
    return _build_encoder(method, concepts, outputs, trust)


def build_deepsentibank_encoder(
    concepts: str | None = None, outputs: str | None = None, trust: bool = False
) -> PrebuiltComponent:
    """Build the encoder of `encoder=deepsentibank`, from either `concepts` or `outputs`.

    Args:
        concepts: The directory of a run of `+experiment=deepsentibank_concepts`.
        outputs: A JSON file of the official program, or a directory of them.
        trust: Whether the run in `concepts` may import custom code and use its own URLs.

    Returns:
        The encoder.

    Raises:
        UserError: If neither or both are given, or `concepts` is a run of another method.
    """
    method = _ConceptMethod("deepsentibank_concepts", read_deepsentibank, exclusive=True)
    return _build_encoder(method, concepts, outputs, trust)


def _build_encoder(
    method: _ConceptMethod, concepts: str | None, outputs: str | None, trust: bool
) -> PrebuiltComponent:
    """Build an encoder of concept scores from a run directory or from precomputed output files.

    `concepts` is a run that trained concept detectors, and `outputs` the official program's files.

    Raises:
        UserError: If neither or both are given.
    """
    if concepts and outputs:
        raise UserError("Give encoder.concepts or encoder.outputs, not both.")
    if concepts:
        return _build_from_run(method, str(concepts), trust)
    if outputs:
        return _build_from_output_files(method, expand_user(str(outputs)))
    raise UserError(
        "This method needs concept scores, and COIS ships no concept detectors. Either train them "
        "on one directory of images per adjective-noun pair,\n"
        f"  cois train +experiment={method.experiment} data.root=DIR out=RUN\n"
        "and add encoder.concepts=RUN, or run the official program on this dataset's images and "
        "add encoder.outputs=DIR."
    )


def _build_from_run(method: _ConceptMethod, run_path: str, trust: bool) -> PrebuiltComponent:
    """Build an encoder that runs the concept detectors saved in `run_path`."""
    saved_model = SavedModel(run_path, trust)
    saved_method = saved_model.metadata.get("method")
    if saved_method != method.experiment:
        raise UserError(
            f"encoder.concepts={run_path} holds the model {saved_method}, not this method's "
            f"concept detectors. Name a run of +experiment={method.experiment}."
        )
    encoder = DetectedConcepts(saved_model.build_model(), method.exclusive)
    upstream_run = UpstreamRun(
        override=f"encoder.concepts={run_path}",
        training_hashes=saved_model.load_training_hashes(),
        remedy="Remove those images from the concept directories, and train the detectors again.",
        model_directory=saved_model.directory,
    )
    spec = make_spec(DetectedConcepts, detectors=saved_model.spec, exclusive=method.exclusive)
    return PrebuiltComponent(encoder, spec, saved_model.digest, upstream_run)


def _build_from_output_files(method: _ConceptMethod, path: Path) -> PrebuiltComponent:
    """Build an encoder that looks up each image's scores in the official program's output."""
    scores_by_image = collect_concept_scores(method.read_outputs, path)
    make_table = cache(partial(stack_concept_scores, scores_by_image, path))
    width = infer_concept_count(scores_by_image)
    encoder = PrecomputedConcepts(width, Lookup(lambda images: make_table(tuple(images))))
    sha256_by_image = {
        image: sha256(scores.data).hexdigest() for image, scores in scores_by_image.items()
    }
    return PrebuiltComponent(
        encoder, make_spec(PrecomputedConcepts, width=width), compute_digest(sha256_by_image)
    )
