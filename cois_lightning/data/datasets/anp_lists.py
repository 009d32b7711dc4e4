"""Read vocabularies of adjective-noun pairs (ANPs)."""

import json
import re

from cois_lightning.data.datasets import download
from cois_lightning.errors import UserError
from cois_lightning.storage.paths import expand_user
from cois_lightning.storage.text import read_text

_MAX_PAIR_COUNT = 100_000


def read_pairs(pairs: str) -> list[str]:
    """Read a list of adjective-noun pairs.

    Args:
        pairs: "sentibank" or "deepsentibank" for that published list, which is downloaded if
            necessary; or the path of a file that has one pair per line, or a JSON list.

    Returns:
        The distinct pairs in order, spelled as "happy_dog".

    Raises:
        UserError: If the file is invalid, or lists no pairs or more than 100,000.
    """
    path = (
        download.PAIR_LISTS[pairs].fetch_file()
        if pairs in download.PAIR_LISTS
        else expand_user(pairs)
    )
    text = read_text(path)
    try:
        entries = json.loads(text) if text.lstrip().startswith("[") else text.splitlines()
    except ValueError as error:
        raise UserError(f"{path} is not a valid JSON list: {error}.") from error
    normalized_pairs = (_normalize_pair(str(entry)) for entry in entries)
    distinct_pairs = list(dict.fromkeys(filter(None, normalized_pairs)))
    if not 0 < len(distinct_pairs) <= _MAX_PAIR_COUNT:
        raise UserError(
            f"{path} must list from 1 to {_MAX_PAIR_COUNT:,} pairs, and lists "
            f"{len(distinct_pairs):,}."
        )
    return distinct_pairs


def _normalize_pair(text: str) -> str:
    """Return the lowercase words of `text`, joined by underscores."""
    return "_".join(re.findall(r"[^\s,;_\"]+", text.lower()))
