"""Remove the statements of Python source that only produce messages."""

import ast
import re

_LOGGING_CALL = re.compile(
    r"print|warnings\.warn|_?(log|logger|logging)\.(debug|info|warning|error|exception|critical)",
    re.IGNORECASE,
)


def remove_diagnostics(tree: ast.Module) -> None:
    """Remove logging calls, `raise` and `pass`, and the `if` statements with nothing else.

    Args:
        tree: The syntax tree, which is modified in place.
    """
    # In reverse breadth-first order, an inner block is pruned before the block around it.
    for node in reversed(list(ast.walk(tree))):
        for field in ("body", "orelse", "finalbody"):
            block = getattr(node, field, None)
            if isinstance(block, list):
                setattr(node, field, [child for child in block if not _is_diagnostic(child)])


def _is_diagnostic(statement: ast.stmt) -> bool:
    """Return whether `statement` can be removed without changing any computed value."""
    match statement:
        case ast.Pass() | ast.Raise():
            return True
        case ast.Expr(value=ast.Call(func=function)):
            is_logging = bool(_LOGGING_CALL.fullmatch(ast.unparse(function)))
            return is_logging and not _has_assignment(statement)
        case ast.If(body=[], orelse=[]):
            return not _has_assignment(statement)
    return False


def _has_assignment(statement: ast.stmt) -> bool:
    """Return whether `statement` contains a `:=` expression."""
    return any(isinstance(node, ast.NamedExpr) for node in ast.walk(statement))
