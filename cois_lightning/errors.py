"""The exception that is reported to users without a traceback, and helpers for its messages."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(Exception):
    """An error that the user can fix. Its message states the cause and the remedy."""


def make_unknown_choice_error(kind: str, name: object, choices: Iterable[str]) -> UserError:
    """Create the error for a name that is not a valid choice.

    Args:
        kind: What `name` is meant to be, such as "column" or "split method".
        name: The invalid value.
        choices: The valid values.

    Returns:
        An error that lists `choices` and suggests the closest one, for the caller to raise.
    """
    choices = list(choices)
    close_matches = get_close_matches(str(name), choices, n=1)
    suggestion = f" Did you mean '{close_matches[0]}'?" if close_matches else ""
    return UserError(f"Unknown {kind} '{name}'.{suggestion} Choose from: {', '.join(choices)}.")


@contextmanager
def translate_disk_full_error() -> Iterator[None]:
    """Translate an `OSError` for a full disk or an exceeded quota. Other errors propagate.

    Raises:
        UserError: If the block fails with `ENOSPC` or `EDQUOT`.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        location = f", at {error.filename}" if error.filename else ""
        raise UserError(
            f"The disk is full{location}. Free some space, and run the same command to resume. "
            "`cois cache` shows the size of the cache."
        ) from error


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Format a count with the words that agree with it, as in "1 row" or "1,200 rows have".

    Args:
        count: The number.
        singular: The words that follow 1.
        plural: The words that follow any other number, by default `singular` with an "s".

    Returns:
        The text, for use in a message.
    """
    words = singular if count == 1 else plural or f"{singular}s"
    return f"{count:,} {words}"


def format_truncated_list(names: Iterable[object], max_count: int = 3) -> str:
    """Join the first few names with commas and count the rest, as in "a, b, c and 4 more".

    Args:
        names: The items, which are converted with `str`.
        max_count: The maximum number of items to spell out.

    Returns:
        The text, for use in a message.
    """
    names = list(names)
    text = ", ".join(map(str, names[:max_count]))
    omitted_count = len(names) - max_count
    if omitted_count > 0:
        text += f" and {omitted_count} more"
    return text
