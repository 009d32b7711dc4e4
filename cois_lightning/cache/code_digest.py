"""Digests of source code that change whenever its results can.

Comments, docstrings, type hints, error messages and the location of a file do not count.
"""

import ast
import sys
import uuid
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, partial
from importlib import metadata, util
from pathlib import Path
from typing import Any, NamedTuple

from cois_lightning.cache.diagnostics import remove_diagnostics
from cois_lightning.storage.digests import compute_digest, compute_file_sha256

# Hard-coded, since finding the distribution of a package reads the files of every installed one.
_DISTRIBUTION_BY_PACKAGE = {
    "PIL": "pillow",
    "cv2": "opencv-python-headless",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
# These modules only download, store and validate. What they load is hashed as tensors or bytes.
_EXCLUDED_PREFIXES = (
    "cois_lightning.errors",
    "cois_lightning.storage",
    "cois_lightning.runtime",
    "cois_lightning.cache",
    "cois_lightning.models.weights",
)
_INSTALLATION_DIRECTORIES = frozenset({"site-packages", "dist-packages"})

_QualifiedName = tuple[str, str]  # a module, and a top-level name in it or "*" for all of them

EXCLUSION_ATTRIBUTE = "cache_key_exclude"
"""The class attribute that lists the instance attributes which a cache key ignores."""


class _Definition(NamedTuple):
    """The normalized statements that define a top-level name, and the names that they use."""

    sources: set[str]
    references: set[_QualifiedName]


def compute_code_digest(
    *definitions: Any, excluded_prefixes: tuple[str, ...] = _EXCLUDED_PREFIXES
) -> str:
    """Compute a digest of classes or functions and of all the code that they use, across modules.

    An installed library contributes only its version.

    Args:
        *definitions: The classes or functions.
        excluded_prefixes: A definition is skipped if `module.name` starts with one of these.

    Returns:
        A hexadecimal digest.
    """
    return hash_definitions(map(get_definition_name, definitions), excluded_prefixes)


def get_definition_name(definition: Any) -> _QualifiedName:
    """Locate the top-level definition whose source contains a class or function.

    Args:
        definition: A class or function, which may be nested.

    Returns:
        The name of its module, and the first component of its qualified name.
    """
    return definition.__module__, definition.__qualname__.partition(".")[0]


def hash_definitions(
    names: Iterable[_QualifiedName],
    excluded_prefixes: tuple[str, ...] = _EXCLUDED_PREFIXES,
    ignore_diagnostics: bool = False,
    ignore_libraries: bool = False,
) -> str:
    """Compute a digest of top-level definitions and of the definitions that they refer to.

    Args:
        names: Pairs of a module and a name in it, or "*" for the entire module.
        excluded_prefixes: A definition is skipped if `module.name` starts with one of these.
        ignore_diagnostics: Whether to skip statements that only log, print or warn.
        ignore_libraries: Whether to skip the versions of installed libraries.

    Returns:
        A hexadecimal digest, which does not depend on the order of `names`.
    """
    find_definition = (
        partial(_find_definition, ignore_diagnostics=True)
        if ignore_diagnostics
        else _find_definition
    )
    pending = set(names)
    visited = set()
    all_sources = set()
    while pending:
        qualified_name = pending.pop()
        visited.add(qualified_name)
        module, name = qualified_name
        if f"{module}.{name}".startswith(excluded_prefixes):
            continue
        if ignore_libraries and is_library_module(module):
            continue
        sources, references = find_definition(module, name)
        all_sources |= sources
        pending |= references - visited
    return compute_digest(sorted(all_sources))


def is_library_module(module: str) -> bool:
    """Check whether a module is identified by its version instead of its source.

    Args:
        module: The dotted name of the module.

    Returns:
        Whether it is in the standard library or in an installed distribution other than COIS.
    """
    return _get_library_version(module.partition(".")[0]) is not None


def has_source(module: str) -> bool:
    """Check whether a module's code can be read.

    Args:
        module: The dotted name of the module.

    Returns:
        Whether it was loaded from a file, unlike a notebook's `__main__`.
    """
    return _parse_definitions(module, False) is not None


@cache
def _find_definition(module: str, name: str, ignore_diagnostics: bool = False) -> _Definition:
    """Return the source of the top-level `name` in `module`, and the names that it refers to.

    A `name` of "*" merges the entire module. With `ignore_diagnostics`, statements that only log or
    raise are omitted. For a library the source is its version, and for a module without a file it
    is a random string, so that no other process gets the same digest.
    """
    library_version = _get_library_version(module.partition(".")[0])
    if library_version is not None:
        return _Definition({library_version}, set())
    definitions = _parse_definitions(module, ignore_diagnostics)
    if definitions is None:  # without source, as in a notebook, no other process may match it
        return _Definition({uuid.uuid4().hex}, set())
    if name == "*":
        merged = _Definition(set(), set())
        for definition in definitions.values():
            merged.sources.update(definition.sources)
            merged.references.update(definition.references)
        return merged
    if name in definitions:
        return definitions[name]

    # The name is a submodule, the result of a star import, a built-in or a local variable.
    if _find_module_spec(module).submodule_search_locations:
        submodule_spec = _find_module_spec(f"{module}.{name}")
        if submodule_spec:
            return _Definition(set(), {(submodule_spec.name, "*")})
    star_imports = definitions["*"].references if "*" in definitions else set()
    return _Definition(set(), star_imports)


@cache
def _get_library_version(package: str) -> str | None:
    """Return the string that represents the top-level `package` in a code digest.

    Returns:
        The name and version of an installed distribution, such as "torch 2.9.0". "" for the
        standard library and for a package that cannot be found. None if the source must be hashed
        instead: for COIS itself, for code outside `site-packages`, and for a package without
        distribution metadata.
    """
    spec = _find_module_spec(package)
    if package in sys.stdlib_module_names or not spec:
        return ""
    is_installed = not _INSTALLATION_DIRECTORIES.isdisjoint(Path(spec.origin or "").parts)
    if not is_installed or package == "cois_lightning":
        return None
    for distribution in metadata.distributions(name=_DISTRIBUTION_BY_PACKAGE.get(package, package)):
        return f"{package} {distribution.version}"
    distribution_names = metadata.packages_distributions().get(package)
    if distribution_names:
        return f"{package} {sorted(map(metadata.version, distribution_names))}"
    return None


def _find_module_spec(module: str) -> Any:
    """Return the `ModuleSpec` of a module, or None if it cannot be found."""
    try:
        return util.find_spec(module)
    except ImportError, ValueError:  # a script, or an optional import that isn't installed
        if module not in sys.modules:
            return None
        return util.spec_from_loader(module, sys.modules[module].__loader__)


@cache
def _parse_definitions(
    module: str, ignore_diagnostics: bool = False
) -> dict[str, _Definition] | None:
    """Parse a module into its top-level definitions by name, or return None if it has no file.

    With `ignore_diagnostics`, statements that only log or raise are omitted. A namespace package
    has no definitions, and a compiled module has one, named "*".
    """
    spec = _find_module_spec(module)
    if not spec:
        return None
    if spec.submodule_search_locations and not spec.origin:  # a namespace package
        return {}
    if not spec.has_location:
        return None
    if not spec.origin.endswith(".py"):  # a compiled module counts as one definition
        return {"*": _Definition({compute_file_sha256(Path(spec.origin))}, {(module, "*")})}

    tree = ast.parse(Path(spec.origin).read_bytes())
    if ignore_diagnostics:
        remove_diagnostics(tree)
    definitions: dict[str, _Definition] = defaultdict(lambda: _Definition(set(), set()))
    for statement in tree.body:
        normalizer = _SourceNormalizer(spec.parent)
        normalized = normalizer.visit(statement)
        name_nodes = [node for node in ast.walk(normalized) if isinstance(node, ast.Name)]
        references = {(module, node.id) for node in name_nodes} | set(normalizer.imports.values())
        if isinstance(normalized, ast.FunctionDef | ast.ClassDef):
            defined_names = {normalized.name}
        else:
            defined_names = _get_modified_names(normalized, name_nodes)
            for alias, origin in normalizer.imports.items():
                definitions[alias].references.add(origin)
        for name in defined_names:
            definitions[name].sources.add(ast.unparse(normalized))
            definitions[name].references.update(references)
    return dict(definitions)


def _get_modified_names(statement: ast.AST, name_nodes: list[ast.Name]) -> set[str]:
    """Return the names that a statement assigns, mutates or defines in a nested block."""
    names = {node.id for node in name_nodes if isinstance(node.ctx, ast.Store)}
    if name_nodes and not names:  # as in TABLE.update(...), it mutates the leftmost name
        names.add(min(name_nodes, key=lambda node: node.col_offset).id)
    for node in ast.walk(statement):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
    return names


class _SourceNormalizer(ast.NodeTransformer):
    """Removes docstrings, type hints, `raise` statements and imports from a syntax tree.

    Args:
        package: The package against which relative imports are resolved.

    Attributes:
        imports: The origin of each name that a removed import bound.
    """

    def __init__(self, package: str) -> None:
        self.package = package
        self.imports: dict[str, _QualifiedName] = {}

    def visit(self, node: Any) -> Any:
        """Return `node` normalized in place, or `pass` for an import or a `raise`."""
        if isinstance(node, ast.Import):
            for alias in node.names:
                self.imports[alias.asname or alias.name.partition(".")[0]] = (alias.name, "*")
            return ast.Pass()
        if isinstance(node, ast.ImportFrom):
            module = util.resolve_name("." * node.level + (node.module or ""), self.package)
            for alias in node.names:
                self.imports[alias.asname or alias.name] = (module, alias.name)
            return ast.Pass()
        if isinstance(node, ast.Raise):
            return ast.Pass()
        body = getattr(node, "body", None)
        if isinstance(body, list):
            node.body = [
                child for child in body if not (_is_docstring(child) or _is_exclusion_list(child))
            ]
        node.returns = None
        node.annotation = ast.Constant(None) if isinstance(node, ast.AnnAssign) else None
        return self.generic_visit(node)


def _is_exclusion_list(node: ast.stmt) -> bool:
    """Return whether `node` assigns `cache_key_exclude`, which affects no computed result."""
    return isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == EXCLUSION_ATTRIBUTE


def _is_docstring(node: ast.stmt) -> bool:
    """Return whether `node` is a bare constant, as a docstring is."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
