"""Read and write JSON files."""

import json
from pathlib import Path
from typing import Any

from cois_lightning.storage.atomic import write_atomically


def write_json(path: Path, content: Any) -> None:
    """Write indented JSON atomically.

    Args:
        path: The destination.
        content: A JSON-serializable value.

    Raises:
        ValueError: If `content` contains NaN or an infinity, which JSON cannot represent.
    """
    with write_atomically(path) as temp_path:
        text = json.dumps(content, indent=2, allow_nan=False)
        temp_path.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    """Return the parsed content of the JSON file at `path`, in any Unicode encoding."""
    return json.loads(path.read_bytes())
