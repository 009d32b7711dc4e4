"""Decode text files, and represent bytes that are not valid text."""

import codecs
import json
import re
from pathlib import Path

from cois_lightning.errors import UserError

MAX_FILE_BYTES = 1024**3
"""The size limit of a file that is loaded into memory in full."""

_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")


def get_encoding(path: Path, requested_encoding: str | None) -> str:
    """Determine the encoding of a text file.

    The default is UTF-8, unless the file starts as UTF-16 or UTF-32 does. A legacy code page
    cannot be inferred from bytes, so it must be requested.

    Args:
        path: The file.
        requested_encoding: The user's encoding, if any. A UTF-8 byte order mark overrides it.

    Returns:
        The name of a codec that skips any byte order mark.

    Raises:
        UserError: If `requested_encoding` is not a text encoding.
    """
    with path.open("rb") as file:
        first_bytes = file.read(4)
    if not requested_encoding or first_bytes.startswith(codecs.BOM_UTF8):
        return json.detect_encoding(first_bytes)
    try:
        "".encode(requested_encoding)
        codec_name = codecs.lookup(requested_encoding).name
    except LookupError as error:
        raise UserError(
            f"Unknown encoding '{requested_encoding}'. "
            "Use a name such as utf-8, cp1252 or shift_jis."
        ) from error
    return "utf-8-sig" if codec_name == "utf-8" else codec_name


def read_text(path: Path, encoding: str | None = None) -> str:
    """Read a text file.

    Args:
        path: The file.
        encoding: The encoding of a file that is not Unicode.

    Returns:
        The content, without a byte order mark.

    Raises:
        UserError: If the file is unreadable, larger than `MAX_FILE_BYTES` or not valid text.
    """
    try:
        check_file_size(path)
        return path.read_bytes().decode(get_encoding(path, encoding))
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line_number}: the text is not valid {error.encoding}. "
            "Save the file as UTF-8."
        ) from error


def check_file_size(path: Path) -> None:
    """Raise unless `path` is a regular file of at most `MAX_FILE_BYTES`."""
    if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
        raise UserError(f"{path} must be a file of at most 1 GiB.")


def escape_surrogates(text: str) -> str:
    r"""Replace lone surrogates, which stand for undecodable bytes, with escapes such as `\udce9`.

    A file name need not be valid text, but a Polars string must be.
    """
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def restore_surrogates(text: str) -> str:
    """Return the file name that `escape_surrogates` turned into `text`."""
    if "\\u" not in text:
        return text
    return _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), text)
