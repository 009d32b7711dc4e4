"""Evaluate one factor of a formula, such as `log(likes)`, without Python's `eval`."""

import ast
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from cois_lightning.analysis.regression.covariates import Variable, check_category_count
from cois_lightning.errors import UserError, make_unknown_choice_error
from cois_lightning.storage.cell_text import normalize_text

_ELEMENTWISE_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "I": np.asarray,
    "log": np.log,
    "log1p": np.log1p,
    "log2": np.log2,
    "log10": np.log10,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
}
_COLUMN_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "center": lambda values: values - values.mean(),
    "scale": lambda values: (values - values.mean()) / values.std(ddof=1),
}
_OPERATORS: dict[type[ast.AST], np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
_QUOTING_REMEDY = "Put a name with punctuation, or a Python keyword, between backticks."
_QUOTED_NAME = re.compile(r"`([^`]*)`")


class Reference(NamedTuple):
    """A use of a column or a class in a formula.

    Attributes:
        name: The name, as the formula spells it.
        is_categorical: Whether it is the argument of `C`.
    """

    name: str
    is_categorical: bool = False


type Variables = Mapping[Reference, Variable]
type _Evaluator = Callable[[Variables], Variable]


class Expression:
    """A name, or arithmetic, comparisons and a fixed set of functions on names.

    Args:
        text: The factor, as the formula spells it.
        is_name: Whether `text` is a name, whatever characters it has.

    Attributes:
        text: The factor, as the formula spells it.
        references: The columns and classes that it uses.
        is_elementwise: Whether a row's value is independent of the other rows.

    Raises:
        UserError: If `text` has any other syntax.
    """

    def __init__(self, text: str, is_name: bool = False) -> None:
        """Parse `text`."""
        self.text = text
        self.references: list[Reference] = []
        self.is_elementwise = True
        self._names_by_alias: dict[str, str] = {}
        if is_name:
            self._evaluate = self._compile_name(text)
            return
        try:
            tree = ast.parse(_QUOTED_NAME.sub(self._make_alias, text).strip(), mode="eval")
        except SyntaxError as error:
            raise UserError(
                f"Can't parse {text} in --formula: {error.msg}. {_QUOTING_REMEDY}"
            ) from error
        self._evaluate = self._compile(tree.body)
        if not self.references:
            raise UserError(f"{text} in --formula uses no column. Remove it.")

    def evaluate(self, variables: Variables) -> Variable:
        """Compute the factor.

        Args:
            variables: The value of each of `references`, without missing values.

        Returns:
            The factor's value in each row.

        Raises:
            UserError: If a value isn't finite, or a categorical column is used as a number.
        """
        with np.errstate(all="ignore"):
            result = self._evaluate(variables)
        if invalid_count := np.count_nonzero(~np.isfinite(result.values)):
            remedy = "Use log1p if a count can be 0, or empty" if "log" in self.text else "Empty"
            raise UserError(
                f"{self.text} is undefined in {invalid_count:,} rows. {remedy} those rows' cells "
                "to exclude them."
            )
        return result

    def _make_alias(self, match: re.Match[str]) -> str:
        """Return a Python identifier for the name between the backticks of `match`."""
        alias = f"_quoted_{len(self._names_by_alias)}"
        self._names_by_alias[alias] = match[1]
        return alias

    def _compile(self, node: ast.expr) -> _Evaluator:
        """Return the function that evaluates `node`, or raise `UserError` for other syntax."""
        match node:
            case ast.Name(name):
                return self._compile_name(name)
            case ast.Constant(int() | float() as number):
                return lambda _: Variable(np.array(number, float))
            case ast.UnaryOp(ast.USub(), operand):
                return self._compile_numeric(np.negative, operand)
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [ast.Constant(str(category))]):
                return self._compile_category_test(left, _OPERATORS[type(op)], category)
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]) if (
                type(operator) in _OPERATORS
            ):
                return self._compile_numeric(_OPERATORS[type(operator)], left, right)
            case ast.Call(ast.Name("C"), [ast.Name(name)], []):
                return self._compile_categorical(name, None)
            case ast.Call(ast.Name("C"), [ast.Name(name), ast.Constant(reference)], []) | ast.Call(
                ast.Name("C"),
                [ast.Name(name), ast.Call(ast.Name("Treatment"), [ast.Constant(reference)], [])],
                [],
            ):
                return self._compile_categorical(name, str(reference))
            case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("np"), name), [argument], []):
                if function := (_ELEMENTWISE_FUNCTIONS | _COLUMN_FUNCTIONS).get(name):
                    self.is_elementwise &= name in _ELEMENTWISE_FUNCTIONS
                    return self._compile_numeric(function, argument)
        function_names = ", ".join(["C", *_ELEMENTWISE_FUNCTIONS, *_COLUMN_FUNCTIONS])
        raise UserError(
            f"{self.text} isn't supported in --formula. Use names, numbers, + - * / **, "
            f"comparisons and the functions {function_names}. {_QUOTING_REMEDY}"
        )

    def _compile_name(self, name: str, is_categorical: bool = False) -> _Evaluator:
        """Record a reference to `name`, and return the function that looks it up."""
        reference = Reference(self._names_by_alias.get(name, name), is_categorical)
        self.references.append(reference)
        return lambda variables: variables[reference]

    def _compile_numeric(
        self, function: Callable[..., np.ndarray], *operand_nodes: ast.expr
    ) -> _Evaluator:
        """Return the evaluator that applies `function` to numeric operands."""
        evaluators = [self._compile(node) for node in operand_nodes]

        def evaluate(variables: Variables) -> Variable:
            operands = [evaluator(variables) for evaluator in evaluators]
            for operand in operands:
                if operand.categories:
                    raise UserError(
                        f"{self.text} needs numbers, and its column has text such as "
                        f"{operand.categories[0]!r}. Convert the column to numbers."
                    )
            return Variable(function(*(operand.values for operand in operands)).astype(float))

        return evaluate

    def _compile_category_test(
        self, node: ast.expr, compare: np.ufunc, category: str
    ) -> _Evaluator:
        """Return the evaluator of a comparison such as `party == "Green"`."""
        evaluate_operand = self._compile(node)

        def evaluate(variables: Variables) -> Variable:
            operand = evaluate_operand(variables).to_categorical()
            index = self._find_category(operand, category)
            return Variable(compare(operand.values, index).astype(float))

        return evaluate

    def _compile_categorical(self, name: str, reference_category: str | None) -> _Evaluator:
        """Return the evaluator of `C(name)`, with `reference_category` first if it is given."""
        look_up = self._compile_name(name, is_categorical=True)
        self.is_elementwise = False

        def evaluate(variables: Variables) -> Variable:
            variable = look_up(variables).to_categorical()
            categories = variable.categories or []
            check_category_count(len(categories), self.text, categories)
            if reference_category is None:
                return variable
            first = self._find_category(variable, reference_category)
            order = [first, *(index for index in range(len(categories)) if index != first)]
            return Variable(np.argsort(order)[variable.values], [categories[i] for i in order])

        return evaluate

    def _find_category(self, variable: Variable, category: str) -> int:
        """Return the index of `category`, ignoring letter case, or raise `UserError`."""
        categories = variable.categories or []
        check_category_count(len(categories), self.text, categories)
        normalized_categories = list(map(normalize_text, categories))
        if normalize_text(category) not in normalized_categories:
            error = make_unknown_choice_error("category", category, categories)
            raise UserError(f"{self.text}: {error}")
        return normalized_categories.index(normalize_text(category))
