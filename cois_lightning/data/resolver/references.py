"""Split a table cell into references, and parse each one: a path, a URL or an id."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple
from unicodedata import normalize
from urllib.parse import parse_qsl, unquote

from cois_lightning.data.file_selection import IMAGE_SUFFIXES, VIDEO_SUFFIXES

_EXTENSIONS = "|".join(sorted(suffix[1:] for suffix in (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)))
# Twitter appends a size, as in `.jpg:large`, which a browser saves as `.jpg_large`.
_SUFFIX = rf"\.(?:{_EXTENSIONS})(?:[:_](?:large|orig|medium|small|thumb))?"
_FINAL_SUFFIX = re.compile(_SUFFIX)
_FILE_NAME = re.compile(rf"""(?i){_SUFFIX}(?=$|[?#&"'\s,;|\])}}])|[?&]format=(?:{_EXTENSIONS})\b""")
_URL_START = re.compile(r"(?i)[a-z][a-z0-9]{1,9}://")
_URL = re.compile(r"(?is)(?:(?:[a-z][a-z0-9]{1,9}:)?//([^/?#]*))?([^?#]*)(?:\?([^#]*))?.*")
_ADJACENT_URL = re.compile(rf"(?i)({_SUFFIX})[^\w=/?]{{0,3}}(?=https?://)")
_DELIMITERS = re.compile(r"([,;|\s]+)")
_BRACKETED = re.compile(r"(?s)(?:c?\(|\[|\{)(.*)[)\]}]")
_QUOTED_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_INTEGRAL_FLOAT = re.compile(r"(\d+)[.,]0+")
_LOCATION_KEYS = (
    *("media_url_https", "media_url", "url", "image_url", "display_url", "fullsize", "src", "uri"),
    *("path", "file_name", "filename", "file", "image", "preview_image_url"),
)
# Query parameters that select a size or carry a signature, and so don't identify the image.
_PRESENTATION_PARAMETER = re.compile(
    r"name|format|size|width|height|w|h|quality|q|auto|crop|fit|s|stp|oh|oe|ccb|efg|edm|_nc_.*"
    r"|expires|signature|token|x-.*|utm_.*"
)


class Reference(NamedTuple):
    """A reference or a file's path, normalized to lower case and Unicode's form NFC.

    Attributes:
        directories: The directory names, from the outermost.
        stem: The name without its image or video suffix.
        suffix: That suffix with its dot, or "" if the name has none.
        origin: A URL's host and identifying query. It is None for a path or an id.
    """

    directories: tuple[str, ...]
    stem: str
    suffix: str
    origin: str | None = None


def is_file_name(cell: str) -> bool:
    """Check by its spelling whether text contains the name or URL of an image or a video.

    Args:
        cell: A table cell, or part of one.

    Returns:
        Whether it has a known suffix, or a query such as `?format=jpg`.
    """
    return _FILE_NAME.search(cell) is not None


@lru_cache(maxsize=64)  # the rules look at each candidate several times in a row
def parse_path(path: str) -> Reference:
    """Normalize a path and split it into its components.

    Args:
        path: A path with forward slashes or backslashes.

    Returns:
        A reference whose `origin` is None.
    """
    if not path.isascii():
        path = re.sub(r"\s", " ", normalize("NFC", path))  # such as a no-break space
    components = path.casefold().replace("\\", "/").split("/")
    components = [component for component in components if component not in ("", ".")]
    *directories, name = components or [""]
    dot_index = name.rfind(".")
    if dot_index > 0 and _FINAL_SUFFIX.fullmatch(name, dot_index):
        return Reference(tuple(directories), name[:dot_index], name[dot_index:])
    return Reference(tuple(directories), name, "")


def parse_reference(text: str) -> Reference:
    """Normalize a reference and split it into its components.

    Args:
        text: A path, a URL or an id. An id such as `12.0`, from a numeric column, becomes `12`.

    Returns:
        The reference, with an `origin` if it is a URL.
    """
    if number := _INTEGRAL_FLOAT.fullmatch(text):
        return Reference((), number[1], "")
    is_url = _URL_START.match(text) or text.startswith("//") or "=" in text.partition("?")[2]
    if not is_url:
        return parse_path(text)
    url = _URL.fullmatch(text)
    assert url
    host, encoded_path, query = url.groups(default="")
    path = unquote(encoded_path)
    queried_path, identifying_query = _parse_query(query)
    if queried_path and not is_file_name(path):
        path = queried_path
    directories, stem, suffix, _ = parse_path(path)
    return Reference(directories, stem, suffix, f"{host.lower()}?{identifying_query}")


@lru_cache(maxsize=64)
def _parse_query(query: str) -> tuple[str | None, str]:
    """Parse the query string of a URL.

    Returns:
        The first value that is a file name, as in `d=photos/a.jpg`, or None; and the sorted query
        without the parameters that only select a size or carry a signature.
    """
    parameters = sorted(parse_qsl(query))
    identifying = [
        f"{key}={value}"
        for key, value in parameters
        if is_file_name(value) or not _PRESENTATION_PARAMETER.fullmatch(key.lower())
    ]
    paths = (value for _, value in parameters if is_file_name(value))
    return next(paths, None), "&".join(identifying)


def split_cell(text: str) -> list[str]:
    """Split a table cell into the references that it lists.

    Args:
        text: One reference, a JSON, Python or R list, or delimited text.

    Returns:
        The paths, URLs or ids, in order.
    """
    bracketed = _BRACKETED.fullmatch(text)
    if bracketed is None:
        return _split_delimited(text)
    with suppress(ValueError, RecursionError):
        return list(_iter_locations(json.loads(text)))
    with (
        warnings.catch_warnings(action="ignore"),  # of unknown escapes, as in a Windows path
        suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
    ):
        if re.search(r"""['"]\s*:""", text):
            return list(_iter_locations(ast.literal_eval(text)))
        # Item by item, because Python would concatenate those of NumPy's ['a' 'b'].
        if items := _QUOTED_ITEM.findall(text):
            return list(_iter_locations([ast.literal_eval(item) for item in items]))
    return _split_delimited(bracketed[1].strip())


def _iter_locations(value: Any) -> Iterator[str]:
    """Yield the paths, URLs or ids in a parsed JSON or Python value, flattening nested lists.

    A dictionary, as in a tweet's media, yields one: its file name or URL or, if it has neither, a
    description that matches no file. None, NaN and blank items are skipped.
    """
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iter_locations(item)
    elif isinstance(value, dict):
        locations = [value[key] for key in _LOCATION_KEYS if isinstance(value.get(key), str)]
        texts = [item for item in value.values() if isinstance(item, str)]
        file_names = filter(is_file_name, [*locations, *texts])
        # An object without a location is reported as missing, and never dropped.
        yield next(chain(file_names, locations), f"The file of {value!r:.80}")
    elif value is not None and value == value and str(value).strip():  # NaN != NaN
        yield str(value).strip()


def _split_delimited(text: str) -> list[str]:
    """Split text at the commas, semicolons, bars and whitespace that lie between references."""
    if text and text.count("://") < 2 and not _DELIMITERS.search(text):
        return [text.strip('"')]
    if not is_file_name(text) and "://" not in text:
        return _split_ids(text)
    tokens = _DELIMITERS.split(_ADJACENT_URL.sub(r"\1 ", text))
    pieces = [[tokens[0]]]
    has_query = "?" in tokens[0]
    # A name or a URL may contain a delimiter, so one counts only where a reference can end.
    for previous, delimiter, token in zip(tokens[::2], tokens[1::2], tokens[2::2], strict=False):
        is_boundary = not token or _URL_START.match(token) or "|" in delimiter or "\n" in delimiter
        if has_query:
            is_boundary = is_boundary or " " in delimiter or is_file_name(token)
        else:
            is_boundary = is_boundary or is_file_name(previous)
        if is_boundary:
            pieces.append([token])
            has_query = False
        else:
            pieces[-1] += [delimiter, token]
        has_query = has_query or ("?" in token and "=" in token)
    references = ["".join(piece).strip('"') for piece in pieces]
    return list(filter(None, references))


def _split_ids(text: str) -> list[str]:
    """Split a list of ids. Spaces separate them only if every word contains a digit."""
    if _INTEGRAL_FLOAT.fullmatch(text):
        return [text]
    ids = [piece.strip() for piece in re.split(r"[,;|\n]", text)]
    if len(ids) == 1 and ":" not in text and all(re.search(r"\d", word) for word in text.split()):
        ids = text.split()
    return list(filter(None, ids))
