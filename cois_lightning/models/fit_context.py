"""The optional `fit` step of a model's components, instead of or in addition to gradient descent.

A component's `fit` method receives the inputs of its `forward` for all of a fold's training images,
followed by a `FitContext`. An encoder and a detector declare their sources, so they receive only
the `FitContext`. A component can also define `fetch`, which downloads what `fit` needs before any
long computation starts.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from cois_lightning.features import Column
from cois_lightning.targets import Targets


@dataclass(frozen=True)
class FitContext:
    """The training data of one fold. It gives no access to the test images.

    Attributes:
        read: Returns a source's values, with one row for each training image.
        targets: The images' labels and soft labels.
        inner_folds: Each image's fold number for inner cross-validation, `(images,)`. The folds
            are stratified, and duplicates share a fold.
        seed: The seed for any random draws.
    """

    read: Callable[[Column], Tensor]
    targets: Targets
    inner_folds: Tensor
    seed: int

    def select_rows(self, rows: Tensor) -> FitContext:
        """Restrict the context to a subset of its images.

        Args:
            rows: Indices of the images, or a boolean mask of shape `(images,)`.

        Returns:
            A context for those images, with the same seed.
        """
        return FitContext(
            lambda source: self.read(source)[rows],
            self.targets.select_rows(rows),
            self.inner_folds[rows],
            self.seed,
        )


def has_fit(component: object) -> bool:
    """Check whether a component takes part in the `fit` step.

    Args:
        component: A model's component, or its class.

    Returns:
        Whether it has a `fit` method.
    """
    return hasattr(component, "fit")
