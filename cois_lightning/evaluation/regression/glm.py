"""Weighted linear and logistic regression: the derivatives of the loss, and Newton's method."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit

_MAX_ITERATION_COUNT = 30  # under separation, the Hessian reaches rounding error after about 35
_MAX_HALVING_COUNT = 10
_STEP_TOLERANCE = 1e-6  # of whitened coefficients
_RANK_TOLERANCE = 1e-7


class Family(StrEnum):
    """The regression model, which determines the loss."""

    LINEAR = "linear"
    LOGISTIC = "logistic"


class Derivatives(NamedTuple):
    """The derivatives of a loss by the coefficients. Both may have a leading batch dimension.

    Attributes:
        gradient: `(terms,)`.
        hessian: `(terms, terms)`.
    """

    gradient: np.ndarray
    hessian: np.ndarray

    def add(self, other: Derivatives, factor: float) -> Derivatives:
        """Return the derivatives of this loss plus `factor` times the loss of `other`."""
        return Derivatives(
            self.gradient + factor * other.gradient, self.hessian + factor * other.hessian
        )


@dataclass(frozen=True)
class Design:
    """A weighted design matrix with its outcomes.

    A table row whose label is uncertain has one record for each possible label, weighted by that
    label's probability. The weighted loss is then the row's expected loss.

    Attributes:
        predictors: `(records, terms)`.
        outcomes: `(records,)`.
        weights: `(records,)`.
        rows: Each record's index in the table, `(records,)`.
    """

    predictors: np.ndarray
    outcomes: np.ndarray
    weights: np.ndarray
    rows: np.ndarray

    def select_records(self, selection: np.ndarray) -> Self:
        """Return the records that `selection`, a mask or an array of indices, selects."""
        return type(self)(
            self.predictors[selection],
            self.outcomes[selection],
            self.weights[selection],
            self.rows[selection],
        )

    def concatenate(self, other: Design) -> Self:
        """Return these records, followed by those of `other`."""
        return type(self)(
            np.concatenate([self.predictors, other.predictors]),
            np.concatenate([self.outcomes, other.outcomes]),
            np.concatenate([self.weights, other.weights]),
            np.concatenate([self.rows, other.rows]),
        )

    def normalize_weights(self, row_weights: np.ndarray | None = None) -> Self:
        """Return a copy whose weights, times `row_weights` of shape `(rows,)`, sum to 1."""
        weights = self.weights if row_weights is None else self.weights * row_weights[self.rows]
        return replace(self, weights=weights / weights.sum())

    def transform_predictors(self, matrix: np.ndarray) -> Self:
        """Return a copy whose predictors are multiplied by `matrix`, `(terms, terms)`."""
        return replace(self, predictors=self.predictors @ matrix)

    def compute_record_derivatives(
        self, coefficients: np.ndarray, family: Family
    ) -> tuple[np.ndarray, np.ndarray]:
        """Differentiate each record's weighted loss by its linear predictor.

        Args:
            coefficients: `(terms,)`.
            family: The regression model.

        Returns:
            The first and the second derivative, `(records,)` each.
        """
        fitted = self.predictors @ coefficients
        if family is Family.LINEAR:
            return self.weights * (fitted - self.outcomes), self.weights
        fitted = expit(fitted)
        return self.weights * (fitted - self.outcomes), self.weights * fitted * (1 - fitted)

    def compute_derivatives(self, coefficients: np.ndarray, family: Family) -> Derivatives:
        """Differentiate the total loss of `family` at `coefficients`, `(terms,)`."""
        slopes, curvatures = self.compute_record_derivatives(coefficients, family)
        hessian = (self.predictors.T * curvatures) @ self.predictors
        return Derivatives(slopes @ self.predictors, hessian)


class CollinearityError(ArithmeticError):
    """A column of a design matrix is a linear combination of earlier ones.

    Attributes:
        term_indices: Those earlier columns, followed by the dependent one. A column of zeros is
            listed alone.
    """

    def __init__(self, term_indices: list[int]) -> None:
        super().__init__(f"The columns {term_indices} are collinear.")
        self.term_indices = term_indices


class ConvergenceError(ArithmeticError):
    """Newton's method found no minimum.

    Attributes:
        direction: Its last step, `(terms,)`. Under separation, the coefficients diverge along it.
    """

    def __init__(self, direction: np.ndarray) -> None:
        super().__init__("The loss has no minimum at finite coefficients.")
        self.direction = direction


def compute_whitening(design: Design) -> np.ndarray:
    """Find the change of basis that makes the weighted predictors orthonormal.

    Fitting in that basis is accurate whatever the units and the offsets of the predictors.

    Args:
        design: The records, whose weights sum to 1.

    Returns:
        The matrix for `Design.transform_predictors`, `(terms, terms)`. It also maps the whitened
        coefficients to the original ones.

    Raises:
        CollinearityError: If the predictors don't have full rank.
    """
    term_count = design.predictors.shape[1]
    triangular = np.linalg.qr(design.predictors * np.sqrt(design.weights)[:, None], mode="r")
    triangular = np.pad(triangular, [(0, term_count - len(triangular)), (0, 0)])
    norms = np.linalg.norm(triangular, axis=0)
    is_dependent = np.abs(triangular.diagonal()) <= _RANK_TOLERANCE * norms
    if is_dependent.any():
        index = int(is_dependent.argmax())
        combination = np.linalg.solve(triangular[:index, :index], triangular[:index, index])
        is_involved = np.abs(combination) * norms[:index] > _RANK_TOLERANCE * norms[index]
        raise CollinearityError([*np.flatnonzero(is_involved).tolist(), index])
    return np.linalg.inv(triangular)


def minimize_loss(
    compute_derivatives: Callable[[np.ndarray], Derivatives], start: np.ndarray, family: Family
) -> np.ndarray:
    """Minimize a loss by Newton's method, halving each step until the gradient shrinks.

    Args:
        compute_derivatives: Maps whitened coefficients to the derivatives of the loss.
        start: The initial coefficients, `(terms,)`.
        family: The regression model. The linear model's loss is quadratic, and takes one step.

    Returns:
        The coefficients at the minimum, `(terms,)`.

    Raises:
        ConvergenceError: If the steps don't shrink, or the Hessian isn't positive definite.
    """
    coefficients = start
    step = np.zeros_like(start)
    derivatives = compute_derivatives(coefficients)
    for _ in range(_MAX_ITERATION_COUNT):
        if np.linalg.eigvalsh(derivatives.hessian)[0] <= np.finfo(float).eps:
            break
        inverse_hessian = np.linalg.inv(derivatives.hessian)
        step = -inverse_hessian @ derivatives.gradient
        if family is Family.LINEAR or np.abs(step).max() < _STEP_TOLERANCE:
            return coefficients + step
        decrement = -step @ derivatives.gradient
        for _ in range(_MAX_HALVING_COUNT):
            derivatives = compute_derivatives(coefficients + step)
            if derivatives.gradient @ inverse_hessian @ derivatives.gradient < decrement:
                break
            step = step / 2
        else:
            break
        coefficients = coefficients + step
    raise ConvergenceError(step)


def fit_glm(design: Design, family: Family) -> np.ndarray:
    """Fit an ordinary weighted regression.

    Args:
        design: The records.
        family: The regression model.

    Returns:
        The coefficients, `(terms,)`.

    Raises:
        CollinearityError: If the predictors don't have full rank.
        ConvergenceError: If the predictors separate a logistic model's outcomes.
    """
    design = design.normalize_weights()
    whitening = compute_whitening(design)
    whitened = design.transform_predictors(whitening)
    try:
        return whitening @ minimize_loss(
            lambda coefficients: whitened.compute_derivatives(coefficients, family),
            np.zeros(len(whitening)),
            family,
        )
    except ConvergenceError as error:
        raise ConvergenceError(whitening @ error.direction) from None
