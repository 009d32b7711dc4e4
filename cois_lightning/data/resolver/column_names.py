"""The names that tables give to their columns of images, ids and avatars."""

import re

from cois_lightning.storage.cell_text import is_column_named, normalize_column_name

IMAGE_COLUMN_NAMES = (
    *(
        f"{subject}{attribute}"
        for subject in ("image", "img", "file", "photo", "picture")
        for attribute in ("", "s", "name", "path", "file", "filename")
    ),
    "path",
)
"""The conventional names of an image column, without separators."""

_ID_COLUMN_NAMES = (
    *("name", "stimulus", "item", "post", "shortcode", "code"),
    *(
        f"{subject}id{ending}"
        for subject in ("", "image", "img", "photo", "media", "post", "tweet", "status", "message")
        for ending in ("", "s", "str")
    ),
)
_ACCOUNT_WORDS = {
    *("avatar", "pfp", "profile", "author", "user", "owner", "account", "sender", "from"),
    *("channel", "chat", "banner", "icon", "logo", "emoji", "emojis"),
}
_PREVIEW_WORDS = frozenset({"thumb", "thumbnail", "thumbnails", "preview", "cover", "poster"})


def is_image_column_name(name: str) -> bool:
    """Check by its name whether a column holds images.

    Args:
        name: The column name, in any letter case.

    Returns:
        Whether it is a conventional name for images, such as `file_name`.
    """
    return is_column_named(normalize_column_name(name), IMAGE_COLUMN_NAMES)


def is_id_column_name(name: str) -> bool:
    """Check by its name whether a column holds ids.

    Args:
        name: The column name, in any letter case.

    Returns:
        Whether it is a conventional name for the id of a post or an image.
    """
    return is_column_named(normalize_column_name(name), _ID_COLUMN_NAMES)


def is_account_column_name(name: str) -> bool:
    """Check by its name whether a column describes the account instead of the post.

    Args:
        name: The column name, in any letter case.

    Returns:
        Whether it has a word such as those of `author.profile_image_url`.
    """
    return not _ACCOUNT_WORDS.isdisjoint(_split_words(name))


def is_preview_column_name(name: str) -> bool:
    """Check by its name whether a column holds thumbnails.

    Args:
        name: The column name, in any letter case.

    Returns:
        Whether it has a word such as `thumb` or `cover`.
    """
    return not _PREVIEW_WORDS.isdisjoint(_split_words(name))


def _split_words(name: str) -> list[str]:
    """Split a name in snake case or camel case into lowercase words."""
    return [word.casefold() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
