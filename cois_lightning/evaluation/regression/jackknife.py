"""The delete-one-unit jackknife of a regression, where a unit is an image or a cluster.

Each replicate is one Newton step from the full fit, which is exact for a linear model. Without
predictions, the variance is the one known as HC3 for images, and as CR3 for clusters.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array

from cois_lightning.evaluation.regression.glm import Derivatives, Design, Family

# A unit without labels and with a smaller fraction of the rows hardly changes the Hessian.
_MIN_REFITTED_ROW_FRACTION = 0.01
_RIDGE = 1e-10  # makes the Hessian invertible after deleting a unit that has its own coefficient
_MAX_VARIANCE_INFLATION = 1e4


class DeletedDerivatives(NamedTuple):
    """The derivatives of a mean loss, with all units and without each one.

    Attributes:
        full: With all units.
        deleted: Without each refitted unit, with the leading dimension `(refitted,)`.
        remainder: The sum, over the other units, of the outer product of the change in the
            gradient, `(terms, terms)`.
    """

    full: Derivatives
    deleted: Derivatives
    remainder: np.ndarray

    def add(self, other: DeletedDerivatives, factor: float) -> DeletedDerivatives:
        """Return the derivatives of this loss plus `factor` times the loss of `other`.

        At most one of the two losses may include rows without labels.
        """
        return DeletedDerivatives(
            self.full.add(other.full, factor),
            self.deleted.add(other.deleted, factor),
            self.remainder + factor**2 * other.remainder,
        )


class Jackknife:
    """A partition of the rows into the units that are deleted in turn.

    Args:
        row_units: Each row's unit, as a small non-negative integer, `(rows,)`.
        labeled_rows: The indices of the rows that have labels.
    """

    def __init__(self, row_units: np.ndarray, labeled_rows: np.ndarray) -> None:
        """Select the units whose replicates get a Hessian of their own."""
        unit_sizes = np.bincount(row_units)
        is_refitted = unit_sizes >= _MIN_REFITTED_ROW_FRACTION * len(row_units)
        is_refitted[row_units[labeled_rows]] = True
        self._unit_count = np.count_nonzero(unit_sizes)
        self._refitted_count = int(is_refitted.sum())
        # The units are renumbered, so that the refitted ones come first.
        order = np.r_[np.flatnonzero(is_refitted), np.flatnonzero(~is_refitted)]
        new_indices = np.empty_like(order)
        new_indices[order] = np.arange(len(order))
        self._row_units = new_indices[row_units]

    def delete_units(
        self, design: Design, coefficients: np.ndarray, family: Family
    ) -> DeletedDerivatives:
        """Differentiate a mean loss without each unit.

        Args:
            design: The records, whose weights sum to 1.
            coefficients: The point of differentiation, `(terms,)`.
            family: The regression model.

        Returns:
            The derivatives. After each deletion, the remaining weights are scaled to a sum of 1.
        """
        count = self._refitted_count
        units = self._row_units[design.rows]
        slopes, curvatures = design.compute_record_derivatives(coefficients, family)
        full = design.compute_derivatives(coefficients, family)
        masses = np.bincount(units, design.weights, minlength=count)
        gradients = _make_unit_sum(units, slopes, len(masses)) @ design.predictors
        changes = gradients[count:] - masses[count:, None] * full.gradient

        selection = slice(None) if len(masses) == count else np.flatnonzero(units < count)
        predictors = design.predictors[selection]
        curvatures = curvatures[selection]
        unit_sum = _make_unit_sum(units[selection], curvatures, count)
        hessians = np.empty((count, *full.hessian.shape))
        for term_index, column in enumerate(predictors.T):
            unit_sum.data = curvatures * column
            hessians[:, term_index] = unit_sum @ predictors

        remaining_masses = 1 - masses[:count, None]
        deleted = Derivatives(
            (full.gradient - gradients[:count]) / remaining_masses,
            (full.hessian - hessians) / remaining_masses[..., None],
        )
        return DeletedDerivatives(full, deleted, changes.T @ changes)

    def compute_variances(self, loss: DeletedDerivatives, contrasts: np.ndarray) -> np.ndarray:
        """Compute the jackknife variances of linear combinations of the coefficients.

        Args:
            loss: The result of `delete_units` near the minimum.
            contrasts: The weights of each combination, `(contrasts, terms)`.

        Returns:
            The variances, `(contrasts,)`.
        """
        inverse_hessian = np.linalg.inv(loss.full.hessian)
        hessians = loss.deleted.hessian + _RIDGE * loss.full.hessian
        steps = np.linalg.solve(hessians, loss.deleted.gradient[..., None])[..., 0]
        deviations = (steps - inverse_hessian @ loss.full.gradient) @ contrasts.T
        sensitivities = contrasts @ inverse_hessian
        remainder = (sensitivities @ loss.remainder * sensitivities).sum(axis=1)
        return ((deviations**2).sum(axis=0) + remainder) * (1 - 1 / self._unit_count)

    def find_unidentified(self, loss: DeletedDerivatives, contrasts: np.ndarray) -> np.ndarray:
        """Find the combinations that can't be estimated after some unit is deleted.

        Args:
            loss: The result of `delete_units` for the labeled records.
            contrasts: The weights of each combination, `(contrasts, terms)`.

        Returns:
            A mask, `(contrasts,)`.
        """
        hessians = loss.deleted.hessian + _RIDGE * loss.full.hessian
        deleted_variances = (contrasts @ np.linalg.inv(hessians) * contrasts).sum(axis=-1)
        variances = (contrasts @ np.linalg.inv(loss.full.hessian) * contrasts).sum(axis=-1)
        return deleted_variances.max(axis=0) > _MAX_VARIANCE_INFLATION * variances

    def sum_by_unit(self, design: Design, values: np.ndarray) -> np.ndarray:
        """Sum `(records, columns)` values of a design of labeled rows to `(refitted, columns)`."""
        units = self._row_units[design.rows]
        return _make_unit_sum(units, np.ones(len(units)), self._refitted_count) @ values


def _make_unit_sum(units: np.ndarray, weights: np.ndarray, unit_count: int) -> csc_array:
    """Return the `(unit_count, records)` matrix that sums weighted records by their `units`."""
    return csc_array((weights, units, np.arange(len(units) + 1)), (unit_count, len(units)))
