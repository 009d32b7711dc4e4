"""The `image` column of a scores file: one path, or a JSON list for a post with several images."""

import json
from collections.abc import Sequence
from contextlib import suppress


def format_image_cell(paths: Sequence[str]) -> str:
    """Format the `image` cell of a post.

    Args:
        paths: The post's image paths, at least one.

    Returns:
        The path itself if there is one, and otherwise a JSON list.
    """
    return paths[0] if len(paths) == 1 else json.dumps(list(paths), ensure_ascii=False)


def parse_image_cell(cell: str) -> list[str]:
    """Parse the `image` cell of a post.

    Args:
        cell: A result of `format_image_cell`.

    Returns:
        The post's image paths. Text that is not a JSON list counts as one path.
    """
    if cell.startswith('["'):
        with suppress(ValueError):
            return [str(path) for path in json.loads(cell)]
    return [cell]
