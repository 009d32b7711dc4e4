"""Logistic regression on frozen features, solved to convergence."""

from collections.abc import Sequence

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, normalize

from cois_lightning.errors import UserError
from cois_lightning.models.fit_context import FitContext
from cois_lightning.models.heads import SolvedHead
from cois_lightning.targets import Targets, make_ordinal_levels

DEFAULT_PENALTIES = tuple(10 ** (exponent / 2) for exponent in range(2, -9, -1))
"""The candidate L2 penalties: 10 down to 0.0001, in half decades."""

# The prior scale of differences between ordered classes that are orthogonal to their order,
# relative to the differences along it.
_OFF_AXIS_SCALE = 0.3
_PATIENCE = 2  # number of weaker penalties that are tried after the best one
_MAX_FLOAT64_ROW_COUNT = 5000  # with more rows a step is memory-bound, and float32 halves its time
_MIN_EIGENVALUE = 1e-9  # principal axes with a smaller eigenvalue are dropped
_BIAS_PENALTY = 1e-6  # keeps the bias of a class without examples finite
_CURVATURE_ESTIMATE = 0.1  # of the log loss with respect to a logit, for preconditioning


class LogisticRegression(SolvedHead):
    """Multinomial logistic regression, with the L2 penalty that is best on the inner folds.

    The objective is the summed cross-entropy plus `penalty` times half the squared weights, on
    features scaled to a total variance of 1. The bias is not penalized.

    Attributes:
        weight: `(classes, width)`.
        bias: `(classes,)`.
        penalty: The candidate penalty with the lowest held-out log loss, as a scalar.
    """

    weight: Tensor
    bias: Tensor
    penalty: Tensor

    def __init__(
        self,
        width: int,
        classes: int,
        penalties: Sequence[float] = DEFAULT_PENALTIES,
        votes: bool = False,
        order: bool = False,
    ) -> None:
        """Initialize an unfitted head.

        Args:
            width: Size of the fused vector.
            classes: Number of classes.
            penalties: Candidate L2 penalties. They are tried in descending order, until the
                held-out loss stops improving.
            votes: Whether to fit the raters' vote fractions instead of hard labels.
            order: Whether to regularize ordered classes toward one shared direction.

        Raises:
            UserError: If `penalties` is not a non-empty list of positive numbers.
        """
        super().__init__()
        if not isinstance(penalties, list | tuple) or not penalties or min(penalties) <= 0:
            raise UserError(
                f"head.penalties is {penalties}. Give a list of positive numbers, such as [1,0.1]."
            )
        self.penalties = sorted(penalties, reverse=True)
        self.uses_votes = votes
        self.uses_class_order = order
        self.register_buffer("weight", torch.zeros(classes, width))
        self.register_buffer("bias", torch.zeros(classes))
        self.register_buffer("penalty", torch.zeros(()))

    def forward(self, features: Tensor) -> Tensor:
        """Map `(batch, width)` features to `(batch, classes)` logits."""
        return linear(features, self.weight, self.bias)

    def fit(self, features: Tensor, context: FitContext) -> Tensor:
        """Select the penalty by cross-validation, and fit on all images.

        Args:
            features: The fused vectors of the training images, `(images, width)`.
            context: The fold's training data.

        Returns:
            Held-out logits at the selected penalty, `(images, classes)`.
        """
        zero_offset = features.new_zeros(len(features), len(self.bias))
        self.weight, self.bias, held_out_logits = self._fit_residual(features, context, zero_offset)
        return held_out_logits

    def _get_soft_labels(self, targets: Targets) -> Tensor:
        """Return `(images, classes)` targets: vote fractions if `uses_votes`, else the labels."""
        return targets.shares if self.uses_votes else targets.label_distribution

    def _make_class_mixing(self, targets: Targets) -> Tensor:
        """Return the `(classes, classes)` float64 matrix that multiplies the fitted logits.

        It is the identity unless `uses_class_order` and `targets.ordered` are both true. Then it
        preserves the component of the logits that is linear in the class index, and scales all
        orthogonal components by `_OFF_AXIS_SCALE` (0.3), which regularizes them more strongly.
        """
        class_count = len(self.bias)
        identity = torch.eye(class_count).double()
        if not (self.uses_class_order and targets.ordered):
            return identity
        ordinal_axis = normalize(make_ordinal_levels(class_count), dim=0).double()
        projection = ordinal_axis.outer(ordinal_axis)
        return _OFF_AXIS_SCALE * identity + (1 - _OFF_AXIS_SCALE) * projection

    # NumPy's and torch's thread pools would busy-wait against each other: three times slower.
    @threadpool_limits.wrap(limits=1, user_api="blas")
    def _fit_residual(
        self, features: Tensor, context: FitContext, offset: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Fit a linear term to add to fixed logits, and set `penalty`.

        Args:
            features: `(images, width)`.
            context: The fold's training data.
            offset: The fixed logits, `(images, classes)`.

        Returns:
            The term's weight, `(classes, width)`, its bias, `(classes,)`, and the held-out logits
            including `offset`, `(images, classes)`.
        """
        soft_labels = self._get_soft_labels(context.targets).double()
        mixing = self._make_class_mixing(context.targets)
        offset = offset.double()
        basis = _PrincipalBasis(features)
        design = basis.design

        fold_masks = [context.inner_folds == fold for fold in context.inner_folds.unique()]
        warm_starts: dict[int, Tensor] = {}  # each fold's solution at the previous penalty
        losses = []
        held_out_logits = []
        for penalty in self.penalties:
            logits = offset.clone()
            for fold_index, is_held_out in enumerate(fold_masks):
                is_training = ~is_held_out
                weights = _solve_logistic(
                    design[is_training],
                    soft_labels[is_training],
                    offset[is_training],
                    mixing,
                    penalty,
                    initial_weights=warm_starts.get(fold_index),
                )
                warm_starts[fold_index] = weights
                logits[is_held_out] += design[is_held_out] @ weights @ mixing
            losses.append(float(cross_entropy(logits, soft_labels)))
            held_out_logits.append(logits)
            if len(losses) - np.argmin(losses) > _PATIENCE:
                break

        best_index = int(np.argmin(losses))
        best_penalty = self.penalties[best_index]
        self.penalty = torch.tensor(best_penalty)
        weights = _solve_logistic(design, soft_labels, offset, mixing, best_penalty)
        weight, bias = basis.to_feature_space(weights @ mixing)
        return weight, bias, held_out_logits[best_index].float()


class _PrincipalBasis:
    """Centered and scaled features, rotated onto their principal axes.

    An L2 penalty is invariant to the rotation. The rotation leaves no more columns than rows and
    decorrelates them, so that the solver converges in a few dozen steps.

    Attributes:
        axes: The principal axes, `(width, rank)`.
        design: The rotated features and a last column of ones, `(images, rank + 1)`.
    """

    def __init__(self, features: Tensor) -> None:
        """Decompose `(images, width)` features, through the smaller of their Gram matrices."""
        self.mean = features.double().mean(dim=0)
        centered = features.double() - self.mean
        self.scale = float(centered.square().sum(dim=1).mean().sqrt()) or 1.0
        centered /= self.scale
        is_wide = centered.shape[1] > len(centered)
        gram = centered @ centered.T if is_wide else centered.T @ centered
        eigenvalues, eigenvectors = torch.linalg.eigh(gram)
        del gram
        is_nonzero = eigenvalues > _MIN_EIGENVALUE
        singular_values = eigenvalues[is_nonzero].sqrt()
        eigenvectors = eigenvectors[:, is_nonzero]
        if is_wide:
            self.axes = centered.T @ (eigenvectors / singular_values)
            rotated = eigenvectors * singular_values
        else:
            self.axes = eigenvectors
            rotated = centered @ eigenvectors
        self.design = torch.cat([rotated, torch.ones(len(rotated), 1)], dim=1)

    def to_feature_space(self, solution: Tensor) -> tuple[Tensor, Tensor]:
        """Convert `(rank + 1, classes)` weights on `design` to a weight and bias on features.

        Returns:
            The float32 weight, `(classes, width)`, and bias, `(classes,)`, for raw features.
        """
        weight = (self.axes @ solution[:-1]).T / self.scale
        bias = solution[-1] - weight @ self.mean
        return weight.float().contiguous(), bias.float()


def _solve_logistic(
    design: Tensor,
    soft_labels: Tensor,
    offset: Tensor,
    mixing: Tensor,
    penalty: float,
    initial_weights: Tensor | None = None,
) -> Tensor:
    """Minimize the penalized cross-entropy of `offset + design @ weights @ mixing` by L-BFGS.

    Args:
        design: `(images, columns)`. The last column is the bias's.
        soft_labels: The target distributions, `(images, classes)`.
        offset: Fixed logits, `(images, classes)`.
        mixing: A symmetric matrix, `(classes, classes)`.
        penalty: The L2 penalty.
        initial_weights: A warm start, `(columns, classes)`. The default is zero.

    Returns:
        The weights, `(columns, classes)`.
    """
    from scipy.optimize import minimize  # imported lazily, since prediction doesn't need it
    from scipy.special import log_softmax

    if len(design) > _MAX_FLOAT64_ROW_COUNT:
        inputs = design.float().numpy()
        tolerance = 1e-8
    else:
        inputs = design.numpy()
        tolerance = 1e-13
    targets = soft_labels.numpy()
    base_logits = offset.numpy()
    mixing_matrix = mixing.numpy()
    shape = (inputs.shape[1], targets.shape[1])
    column_penalties = np.r_[np.full(inputs.shape[1] - 1, penalty), _BIAS_PENALTY][:, None]
    # The solver works on weights / preconditioner, in which the Hessian's diagonal is near 1.
    curvatures = _CURVATURE_ESTIMATE * np.square(inputs).sum(axis=0)[:, None] + column_penalties
    preconditioner = curvatures**-0.5

    def compute_loss_and_gradient(variables: np.ndarray) -> tuple[float, np.ndarray]:
        """Evaluate the objective at flattened, preconditioned weights."""
        weights = variables.reshape(shape) * preconditioner
        logits = base_logits + inputs @ (weights @ mixing_matrix).astype(inputs.dtype)
        log_probabilities = log_softmax(logits, axis=1)
        loss = (column_penalties * weights**2).sum() / 2 - (targets * log_probabilities).sum()
        residuals = (np.exp(log_probabilities) - targets).astype(inputs.dtype)
        gradient = (mixing_matrix @ (residuals.T @ inputs)).T + column_penalties * weights
        return loss, (gradient * preconditioner).ravel()

    start = np.zeros(shape) if initial_weights is None else initial_weights.numpy() / preconditioner
    result = minimize(
        compute_loss_and_gradient,
        start.ravel(),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": 5000, "gtol": 1e-6, "ftol": tolerance},
    )
    return torch.from_numpy(result.x.reshape(shape) * preconditioner)
