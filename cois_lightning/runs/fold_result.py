"""The result of training and testing on one fold."""

from dataclasses import dataclass, field
from typing import Any

from cois_lightning.structures import Batch

History = list[dict[str, Any]]
"""The rows of `history.csv`: one for each epoch of each stage."""


@dataclass(frozen=True)
class FoldResult:
    """The outputs of one fold. Checkpoints store the field names, so these must not change.

    Attributes:
        number: The number of the fold, from 1.
        test: For each test image, its `index` in the dataset, and its `logits` and `regions` if
            the model has such outputs.
        validation: The same for the validation images.
        epoch: The epoch whose weights the classifier kept, if it was trained by gradient descent.
        history: The losses and the accuracy after each epoch.
        objects: The names of the regions' classes.
        detector_scores: The detector's metrics, by split.
    """

    number: int
    test: Batch
    validation: Batch = field(default_factory=dict)
    epoch: int | None = None
    history: History = field(default_factory=list)
    objects: list[str] = field(default_factory=list)
    detector_scores: dict[str, Any] = field(default_factory=dict)
