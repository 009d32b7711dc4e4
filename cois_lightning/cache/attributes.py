"""Hash a module with all of its attributes, identically in every process."""

import copyreg
import dis
import logging
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from cois_lightning.cache.code_digest import (
    EXCLUSION_ATTRIBUTE,
    compute_code_digest,
    has_source,
    hash_definitions,
    is_library_module,
)
from cois_lightning.errors import UserError
from cois_lightning.storage.digests import get_cached_file_sha256

_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, type(...))
_STATELESS_TYPES = (logging.Logger, type(threading.Lock()), type(threading.RLock()))
_IMMUTABLE_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, of built-in and extension types
_PICKLE_PROTOCOL = 4
_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
# The rest of nn.Module's own state is the train/eval mode, and hooks that inference never calls.
_IGNORED_MODULE_STATE = {*vars(nn.Module()), "_compiled_call_impl"}
_IGNORED_MODULE_STATE -= {"_parameters", "_buffers", "_modules"}


def hash_module(module: nn.Module) -> str:
    """Compute a digest of a module's tensors, attributes, submodules and code.

    The train/eval mode, the device and the memory layout do not count. Neither do values of a
    `cached_property`, nor the attributes that a class lists in `cache_key_exclude`.

    Args:
        module: A module on any device.

    Returns:
        A hexadecimal digest.

    Raises:
        UserError: If an attribute's state cannot be read, as with an open file or a generator.
    """
    return _Hasher().hash_value(module, type(module).__name__)


def hash_tensor(tensor: Tensor) -> str:
    """Compute a digest of a tensor's dtype, shape and values.

    Args:
        tensor: A dense, sparse or quantized tensor on any device.

    Returns:
        A hexadecimal digest.
    """
    hasher = xxhash.xxh3_128(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    values = tensor.detach().cpu()
    values = values.dequantize() if values.is_quantized else values.to_dense()
    if values.numel():
        hasher.update(values.contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


class _Hasher:
    """Hashes one object graph. Each `path` is an attribute path, for error messages."""

    def __init__(self) -> None:
        self._ancestor_depths: dict[int, int] = {}
        # Each object is stored with its digest, so that its id cannot be reused.
        self._memo: dict[int, tuple[object, str]] = {}

    def hash_value(self, value: Any, path: str) -> str:
        """Return a digest of `value`, or its `repr` if it is a scalar. Cycles are allowed."""
        if type(value) in _SCALAR_TYPES:
            return repr(value)
        if id(value) in self._memo:
            return self._memo[id(value)][1]
        if id(value) in self._ancestor_depths:
            return f"cycle {len(self._ancestor_depths) - self._ancestor_depths[id(value)]}"
        self._ancestor_depths[id(value)] = len(self._ancestor_depths)
        try:
            components = self._get_components(value, path)
        except UserError:
            raise
        except Exception as error:  # a class's __reduce__ or __getstate__ may raise anything
            raise UserError(
                f"The cache key cannot include {path}, of type {type(value).__name__}: {error}. "
                "Store a value that can be pickled or, if it does not affect the output, list the "
                f"attribute's name in the class attribute {EXCLUSION_ATTRIBUTE}."
            ) from error
        finally:
            del self._ancestor_depths[id(value)]
        result = xxhash.xxh3_128_hexdigest(repr(components).encode())
        if isinstance(value, Tensor | type):
            self._memo[id(value)] = (value, result)
        return result

    def _get_components(self, value: Any, path: str) -> list[Any]:
        """Return the nested lists of strings from which the digest of a non-scalar is computed."""
        if isinstance(value, type):
            return ["class", *self._get_class_components(value)]
        if isinstance(value, ModuleType):
            return ["import", value.__name__, hash_definitions([(value.__name__, "*")])]
        if isinstance(value, FunctionType):
            return ["function", *self._get_function_components(value, path)]
        if isinstance(value, Tensor):
            return ["tensor", hash_tensor(value)]
        if isinstance(value, _STATELESS_TYPES):
            return ["stateless"]
        return [self.hash_value(type(value), path), *self._get_instance_components(value, path)]

    def _get_instance_components(self, value: Any, path: str) -> list[Any]:
        """Return the strings and digests that describe an instance's state, to be hashed.

        Common types have their own rule: a `Path` to a file, for example, includes the digest of
        its content. Any other type is read by the pickle protocol.
        """
        if isinstance(value, nn.Module):
            return self._get_module_components(value, path)
        if isinstance(value, Enum):
            return [value.name, self.hash_value(value.value, path)]
        if isinstance(value, PurePath):
            is_file = isinstance(value, Path) and os.path.isfile(value)  # noqa: PTH113
            return [str(value), get_cached_file_sha256(Path(value)) if is_file else None]
        if isinstance(value, set | frozenset):
            elements = sorted(self._hash_elements(value, path))
            return [elements, self._hash_attributes(_get_attributes(value), path)]
        if type(value) in (list, tuple):
            return self._hash_elements(value, path)
        if type(value) in (dict, MappingProxyType):
            return self._hash_items(value.items(), path)
        if type(value) is np.ndarray and not value.dtype.hasobject:
            content = xxhash.xxh3_128_hexdigest(value.tobytes())
            return [str(value.dtype), str(value.shape), content]
        if isinstance(value, weakref.ref):
            return [self.hash_value(value(), path)]
        if isinstance(value, MethodType):
            return self._hash_elements([value.__func__, value.__self__], path)
        if isinstance(value, staticmethod | classmethod):
            return [self.hash_value(value.__func__, path)]
        if isinstance(value, property):
            return self._hash_elements([value.fget, value.fset], path)
        if isinstance(value, cached_property):
            return [self.hash_value(value.func, path)]
        return self._get_pickled_components(value, path)

    def _get_module_components(self, module: nn.Module, path: str) -> list[Any]:
        """Return the digests of a module's tensors, submodules, attributes and hooks."""
        if "_orig_mod" in module._modules:  # the wrapper of torch.compile, with compiler state
            return [self.hash_value(module._modules["_orig_mod"], path)]
        attributes = _get_attributes(module)
        excluded = _get_excluded_names(type(module))
        registered: dict[str, Any] = {}
        for registry in ("_parameters", "_buffers", "_modules"):
            registered |= dict(attributes.pop(registry).items())
        # The order of registration counts, since containers iterate in it.
        children = [
            (name, self.hash_value(child, f"{path}.{name}"))
            for name, child in registered.items()
            if name not in excluded
        ]
        hooks = {name: list(attributes[name].values()) for name in _FORWARD_HOOKS}
        custom_attributes = {
            name: value for name, value in attributes.items() if name not in _IGNORED_MODULE_STATE
        }
        return [children, self._hash_attributes(custom_attributes | hooks, path)]

    def _get_pickled_components(self, value: Any, path: str) -> list[Any]:
        """Return the digests of an object's state, as the pickle protocol reports it.

        This covers slots and extension types. An object that pickles by name, such as a built-in
        function, gives its module, name and code digest.
        """
        attributes = _get_attributes(value)  # first, since it may create a lazy __dict__
        reducer = copyreg.dispatch_table.get(type(value))
        reduction: Any = reducer(value) if reducer else value.__reduce_ex__(_PICKLE_PROTOCOL)
        if isinstance(reduction, str):  # a global, such as a built-in function or a dtype
            module = getattr(value, "__module__", None) or type(value).__module__
            wrapped = self.hash_value(getattr(value, "__wrapped__", None), path)
            return [module, reduction, hash_definitions([(module, reduction)]), wrapped]
        constructor, arguments, state, elements, items = (*reduction, None, None, None)[:5]
        if type(value).__getstate__ is object.__getstate__ and _is_default_state(value, state):
            excluded = _get_excluded_names(type(value))
            slots = state[1] if isinstance(state, tuple) else {}
            attributes |= {name: slot for name, slot in slots.items() if name not in excluded}
            state = None
        return [
            self._hash_attributes(attributes, path),
            self._hash_elements([constructor, arguments, state], path),
            self._hash_elements(elements or (), path),
            self._hash_items(items or (), path),
        ]

    def _get_class_components(self, cls: type) -> list[Any]:
        """Return a class's code digest, and its bases and members if it is not importable."""
        if _is_importable(cls):
            return _identify_definition(cls)
        # A class that a function or a notebook defines depends on values outside its source.
        members = {name: value for name, value in vars(cls).items() if _is_class_state(name, value)}
        bases = self._hash_elements(cls.__bases__, cls.__name__)
        return [*_identify_definition(cls), bases, self._hash_attributes(members, cls.__name__)]

    def _get_function_components(self, function: FunctionType, path: str) -> list[Any]:
        """Return a function's source digests, its bytecode and the variables that it captures.

        An importable library function gives only the result of `_identify_definition`.
        """
        module = function.__globals__.get("__name__") or function.__module__ or "builtins"
        if _is_importable(function) and is_library_module(function.__module__):
            return _identify_definition(function)
        code = function.__code__
        variables = {
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
        }
        variables |= {name: value for name, value in vars(function).items() if name[:2] != "__"}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable is not assigned yet
                variables[name] = cell.cell_contents
        global_names = _get_global_names(code) & function.__globals__.keys()
        if is_library_module(module) or has_source(module):
            source = [hash_definitions((module, name) for name in global_names)]
            source += _identify_definition(function) if function.__module__ else []
        else:
            source = []
            variables |= {name: function.__globals__[name] for name in global_names}
        return [source, _get_instructions(code), self._hash_attributes(variables, path)]

    def _hash_attributes(self, attributes: Mapping[str, Any], path: str) -> list[Any]:
        """Return pairs of a name and the digest of its value, sorted by name."""
        names = sorted(attributes)
        return [(name, self.hash_value(attributes[name], f"{path}.{name}")) for name in names]

    def _hash_elements(self, elements: Iterable[Any], path: str) -> list[str]:
        """Return the digest of each element, in order."""
        return [self.hash_value(element, path) for element in elements]

    def _hash_items(self, items: Iterable[tuple[Any, Any]], path: str) -> list[Any]:
        """Return the digests of each key and value, in order."""
        return [self._hash_elements(item, path) for item in items]


def _get_attributes(instance: object) -> dict[str, Any]:
    """Return the instance's `__dict__` without excluded attributes and cached properties."""
    cls = type(instance)
    excluded = _get_excluded_names(cls)
    return {
        name: value
        for name, value in getattr(instance, "__dict__", {}).items()
        if name not in excluded and not isinstance(getattr(cls, name, None), cached_property)
    }


def _get_excluded_names(cls: type) -> set[str]:
    """Return the union of `cache_key_exclude` over `cls` and its base classes."""
    excluded: set[str] = set()
    for base in cls.__mro__:
        names = vars(base).get(EXCLUSION_ATTRIBUTE, ())
        excluded.update([names] if isinstance(names, str) else names)
    return excluded


def _is_default_state(instance: object, state: Any) -> bool:
    """Return whether a pickled `state` is the instance's `__dict__`, or that and its slots."""
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):
        state = state[0] or {}
    attributes = getattr(instance, "__dict__", {})
    return isinstance(state, dict) and all(
        name in attributes and attributes[name] is value for name, value in state.items()
    )


def _is_class_state(name: str, member: object) -> bool:
    """Return whether a class member is a method or a value, and not Python's own bookkeeping."""
    if isinstance(member, FunctionType):
        return name != "__annotate_func__"
    is_field = type(member).__name__ in ("member_descriptor", "getset_descriptor", "_tuplegetter")
    return not (is_field or name.startswith(("__", "_abc_")))


def _is_importable(definition: Any) -> bool:
    """Return whether a class or function is determined by its name in a source file."""
    if isinstance(definition, type) and definition.__flags__ & _IMMUTABLE_TYPE_FLAG:
        return True
    module = definition.__module__ or ""
    target: Any = sys.modules.get(module)
    for name in definition.__qualname__.split("."):
        target = getattr(target, name, None)
    return target is definition and (is_library_module(module) or has_source(module))


def _identify_definition(definition: Any) -> list[str]:
    """Return the module name, qualified name and code digest of a class or function.

    Outside installed libraries the module name is "", so that moving a definition does not change
    the result. A Cython runtime type has no code digest.
    """
    module = definition.__module__
    if module.startswith("_cython_"):  # a runtime type, whose module has no file
        return [module, definition.__qualname__]
    library_module = module if is_library_module(module) else ""
    return [library_module, definition.__qualname__, compute_code_digest(definition)]


def _get_instructions(code: CodeType) -> list[Any]:
    """Return the bytecode of `code` as pairs of an operation name and its argument's `repr`.

    It distinguishes the lambdas within one top-level definition, which share a source digest.
    """
    instructions = []
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        if isinstance(argument, CodeType):
            argument = _get_instructions(argument)
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        if instruction.opname not in ("NOP", "EXTENDED_ARG"):
            instructions.append((instruction.opname, repr(argument)))
    return instructions


def _get_global_names(code: CodeType) -> set[str]:
    """Return the global names that `code` or any nested function reads."""
    return {
        instruction.argval
        for block in _iter_code_objects(code)
        for instruction in dis.get_instructions(block)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and, recursively, the code objects nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)
