"""Instantiate objects from plain dicts, in the same way for training and for loading."""

import inspect
import pkgutil
from annotationlib import Format
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from cois_lightning.config.registry import get_current_path
from cois_lightning.errors import UserError, make_unknown_choice_error

Spec = dict[str, Any]
"""A dict whose `_target_` names a class or function, and whose other keys are its arguments.

Specs can be nested. `_args_` lists positional arguments. With `_partial_`, the receiver of the
object supplies the remaining arguments.
"""

# For each annotation that is checked: the accepted types, and their description in an error.
_SCALAR_TYPES: dict[object, tuple[Any, str]] = {
    bool: (bool, "true or false"),
    int: (int, "an integer"),
    float: (int | float, "a number"),
    str: (str, "a string"),
}


def instantiate(spec: Any, **kwargs: Any) -> Any:
    """Call the target of a spec, after instantiating its arguments recursively.

    Args:
        spec: A spec, a list or dict that may contain specs, or any other value.
        **kwargs: Additional keyword arguments for the outermost target.

    Returns:
        The target's result, or a `functools.partial` if `_partial_` is set. A list or a dict
        without `_target_` has its items instantiated. Any other value is returned unchanged.

    Raises:
        UserError: If a target cannot be imported, or does not accept its arguments.
    """
    if isinstance(spec, list):
        return [instantiate(item) for item in spec]
    if not isinstance(spec, dict):
        return spec
    spec_kwargs = {
        name: instantiate(value) for name, value in spec.items() if not name.startswith("_")
    }
    if "_target_" not in spec:
        return spec_kwargs
    factory = resolve_target(spec)
    args = instantiate(spec.get("_args_", []))
    bound_factory = partial(factory, *args, **spec_kwargs, **kwargs)
    return bound_factory if spec.get("_partial_") else bound_factory()


def resolve_target(spec: Spec) -> Callable[..., Any]:
    """Import the target of a spec, and check the spec's arguments against its signature.

    Args:
        spec: A dict with the key `_target_`.

    Returns:
        The class or function that `_target_` names.

    Raises:
        UserError: If the import fails, an argument is unknown, or a scalar has the wrong type.
    """
    factory = _import_target(spec["_target_"])
    _check_arguments(factory, spec)
    return factory


def evaluate_function_specs(spec: Any) -> Any:
    """Replace each spec of a function, such as a file reader, by the data that it returns.

    Args:
        spec: A tree of dicts that may contain specs.

    Returns:
        A copy of the tree. The spec of a function that returns a callable is kept.
    """
    if not isinstance(spec, dict):
        return spec
    if "_target_" in spec and inspect.isfunction(resolve_target(spec)):
        result = instantiate(spec)
        return spec if callable(result) else result
    return {name: evaluate_function_specs(value) for name, value in spec.items()}


def iter_specs(tree: Any) -> Iterator[Spec]:
    """Iterate over the specs in a tree, each before those that it contains.

    Args:
        tree: Nested dicts and lists.

    Yields:
        Each dict that has a `_target_`. It is not a copy, so the caller can modify it in place.
    """
    if isinstance(tree, dict):
        if "_target_" in tree:
            yield tree
        children = list(tree.values())
    elif isinstance(tree, list):
        children = tree
    else:
        return
    for child in children:
        yield from iter_specs(child)


def make_spec(target_class: type, **kwargs: object) -> Spec:
    """Create the spec that instantiates a class.

    Args:
        target_class: A class that is defined at the top level of its module.
        **kwargs: The arguments of its constructor.

    Returns:
        `kwargs`, with the class's import path as `_target_`.
    """
    return {"_target_": f"{target_class.__module__}.{target_class.__name__}", **kwargs}


def _import_target(path: str) -> Callable[..., Any]:
    """Import `path`, or raise a `UserError` that gives the new path of a moved target."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        current_path = get_current_path(path)
        if current_path != path:
            raise UserError(
                f"Can't import {path}. In this version its path is {current_path}. "
                "Use that in your YAML file or override."
            ) from error
        raise UserError(f"Can't import {path}: {error}.") from error


def _check_arguments(factory: Callable[..., Any], spec: Spec) -> None:
    """Raise a `UserError` for a key of `spec` that is unknown to `factory` or has a wrong type."""
    try:
        # An annotation may name a class that is imported for type checkers only.
        parameters = inspect.signature(factory, annotation_format=Format.FORWARDREF).parameters
    except ValueError:  # a function written in C, which checks its own arguments
        return
    has_var_keyword = any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    target_name = spec["_target_"].rpartition(".")[2]
    for key, value in spec.items():
        if key in parameters:
            accepted_types, expected = _SCALAR_TYPES.get(parameters[key].annotation, (object, ""))
            if not isinstance(value, accepted_types):
                raise UserError(
                    f"{target_name}'s option {key} is {value!r}, and must be {expected}."
                )
        elif not (key.startswith("_") or has_var_keyword):
            raise make_unknown_choice_error(f"{target_name} option", key, parameters)
