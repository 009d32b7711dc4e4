"""Parse a formula, and expand its terms into a design matrix, with formulaic."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
from formulaic import Formula, SimpleFormula, StructuredFormula
from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import Factor, Term, Token

from cois_lightning.analysis.regression.covariates import Variable
from cois_lightning.analysis.regression.expressions import Expression, Reference
from cois_lightning.errors import UserError

INTERCEPT = "Intercept"
"""The name of the constant term."""

_EXAMPLE = 'as in "likes ~ negative + party". Write a space in a column\'s name as an underscore.'
_ALIASED_FACTOR = re.compile(r"factor_(?P<index>\d+)(\[(?P<prefix>T\.)?(?P<code>\d+)\])?")


class RegressionFormula:
    """A formula with one outcome, such as `likes ~ negative * party`.

    formulaic gets only generated names and category codes, so that it evaluates no text from the
    command line or from a table.

    Args:
        text: The value of `--formula`.

    Attributes:
        text: The formula, with single spaces.
        outcome: The left side.
        factors: The distinct factors of the right side.

    Raises:
        UserError: If `text` isn't such a formula.
    """

    def __init__(self, text: str) -> None:
        """Parse `text`."""
        self.text = " ".join(text.split())
        outcome, terms = _parse_sides(self.text)
        self.outcome = _make_expression(outcome)
        factors = list(
            dict.fromkeys(factor for term in terms if term.degree for factor in term.factors)
        )
        self.factors = [_make_expression(factor) for factor in factors]
        aliases = {
            factor: Factor(f"factor_{index}", eval_method="lookup")
            for index, factor in enumerate(factors)
        }
        self._aliased_formula = SimpleFormula(
            [Term(aliases.get(factor, factor) for factor in term.factors) for term in terms]
        )

    @property
    def references(self) -> list[Reference]:
        """The distinct columns and classes that either side uses."""
        expressions = [self.outcome, *self.factors]
        return list(dict.fromkeys(name for factor in expressions for name in factor.references))

    def build_matrix(
        self, values: Mapping[Expression, Variable], record_count: int
    ) -> tuple[np.ndarray, dict[str, list[Expression]]]:
        """Expand the right side into columns, with treatment coding for categories.

        Args:
            values: The value of each of `factors`, `(records,)`.
            record_count: The number of records.

        Returns:
            The matrix, `(records, terms)`, and each column's factors by the column's name.
        """
        columns = {}
        for index, factor in enumerate(self.factors):
            variable = values[factor]
            column = variable.values
            if variable.categories:
                column = pd.Categorical.from_codes(column, range(len(variable.categories)))
            columns[f"factor_{index}"] = column
        frame = pd.DataFrame(columns, index=range(record_count), copy=False)
        matrix = self._aliased_formula.get_model_matrix(frame, output="numpy", na_action="ignore")

        def restore_name(match: re.Match[str]) -> str:
            factor = self.factors[int(match["index"])]
            if categories := values[factor].categories:
                return f"{factor.text}[{match['prefix'] or ''}{categories[int(match['code'])]}]"
            return factor.text

        factors_by_term = {
            _ALIASED_FACTOR.sub(restore_name, name): [
                self.factors[int(match["index"])] for match in _ALIASED_FACTOR.finditer(name)
            ]
            for name in matrix.model_spec.column_names
        }
        if len(factors_by_term) < matrix.shape[1]:
            raise UserError(f"Two terms of {self.text} have the same name. Rename a column.")
        return np.asarray(matrix, float), factors_by_term


def _parse_sides(text: str) -> tuple[Factor, list[Term]]:
    """Return the outcome and the right side's terms, or raise `UserError`."""
    try:
        for token in tokenize(text):
            if token.kind is Token.Kind.PYTHON:
                Expression(token.token)  # rejects other Python code before formulaic inspects it
        formula = Formula(text)
    except (FormulaicError, StopIteration) as error:  # the second is from an exponent of (0)
        cause = str(error).partition("\n")[0] or "An exponent is invalid."
        raise UserError(f"Can't parse --formula {text!r}: {cause} Write it {_EXAMPLE}") from error
    has_sides = isinstance(formula, StructuredFormula) and hasattr(formula, "lhs")
    sides = (formula.lhs, formula.rhs) if has_sides else (None, None)
    left, right = sides
    if isinstance(left, SimpleFormula) and isinstance(right, SimpleFormula):
        outcomes = [factor for term in left for factor in term.factors]
        if len(outcomes) == 1 and len(right):
            return outcomes[0], list(right)
    raise UserError(
        f"--formula {text!r} needs one outcome, a ~ and the predictors, without |, {_EXAMPLE}"
    )


def _make_expression(factor: Factor) -> Expression:
    """Parse a factor of formulaic. A literal raises `UserError`."""
    return Expression(factor.expr, is_name=factor.eval_method is Factor.EvalMethod.LOOKUP)
