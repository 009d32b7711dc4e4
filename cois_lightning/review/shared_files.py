"""Lock and write files that several processes, and several Unix accounts, edit concurrently.

In a shared directory, an account that may create files there and may read one of these files is
also given write permission on it. Read permission is left to the umask.
"""

import os
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cois_lightning.errors import UserError
from cois_lightning.storage.atomic import write_atomically

_LOCK_TIMEOUT_SECONDS = 5  # below the page's timeout, so that the page gets the cause
_LOCK_POLL_SECONDS = 0.02
# Another account can create a symbolic link in a shared directory.
_OPEN_FLAGS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)


@contextmanager
def lock_file(path: Path, template_path: Path) -> Iterator[None]:
    """Hold an exclusive lock across processes while the context is active.

    Args:
        path: The lock file, which is created if necessary.
        template_path: The file whose permissions the lock file gets.

    Raises:
        TimeoutError: If another process keeps the lock.
    """
    from filelock import FileLock, lock_descriptor

    with ExitStack() as stack:
        try:
            lock = FileLock(path, _LOCK_TIMEOUT_SECONDS)
            stack.enter_context(lock.acquire(poll_interval=_LOCK_POLL_SECONDS))
        except PermissionError:
            if not path.exists():
                raise
            # Another account owns the lock file. Except on NFS, flock needs only read access.
            access_mode = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY
            descriptor = os.open(path, access_mode | _OPEN_FLAGS)
            stack.callback(os.close, descriptor)
            deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
            while not lock_descriptor(descriptor, blocking=False):
                if time.monotonic() > deadline:
                    raise TimeoutError from None
                time.sleep(_LOCK_POLL_SECONDS)
        with suppress(OSError):  # only its owner can change a file's permissions
            descriptor = os.open(path, os.O_RDONLY | _OPEN_FLAGS)
            stack.callback(os.close, descriptor)
            _share_file(descriptor, template_path)
        yield


def check_writable(path: Path) -> None:
    """Check that `write_durably` has permission to change a file.

    Args:
        path: The file, which need not exist.

    Raises:
        UserError: If it is read-only, or belongs to another account and can't be replaced.
    """
    if not path.exists() or os.access(path, os.W_OK):
        return
    if not path.stat().st_mode & stat.S_IWUSR:
        raise UserError(f"{path} is read-only. Allow writing, or name another file in --labels.")
    if not _can_replace(path):
        raise UserError(
            f"{path} belongs to another account, which has to give you write permission on it. "
            "Or name another file in --labels."
        )


def write_durably(path: Path, content: bytes, template_path: Path | None = None) -> None:
    """Write `content` to `path` and flush it to disk, atomically if the directory allows that.

    Args:
        path: The file to write.
        content: Its new bytes.
        template_path: The file whose permissions it gets, by default its own earlier version.

    Raises:
        UserError: If `check_writable` rejects `path`.
    """
    check_writable(path)
    if path.exists() and not _can_replace(path):
        _overwrite_in_place(path, content)
        return
    with write_atomically(path) as temp_path, temp_path.open("xb") as file:
        _share_file(file.fileno(), template_path or path)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def is_owned_by_other_account(path: Path) -> bool:
    """Return whether a file exists and belongs to another Unix account.

    Args:
        path: The file.
    """
    return sys.platform != "win32" and path.exists() and path.stat().st_uid != os.geteuid()


def _can_replace(path: Path) -> bool:
    """Return whether this account may rename another file over `path`."""
    if not os.access(path.parent, os.W_OK):
        return False
    # In a sticky directory, only a file's owner may rename over it.
    is_sticky = path.parent.stat().st_mode & stat.S_ISVTX
    return not (is_sticky and is_owned_by_other_account(path))


def _overwrite_in_place(path: Path, content: bytes) -> None:
    """Change `path` in place, by appending if possible, and restore it if that fails."""
    with os.fdopen(os.open(path, os.O_RDWR | _OPEN_FLAGS), "r+b", buffering=0) as file:
        original_content = file.readall()
        offset = len(original_content) if content.startswith(original_content) else 0

        def write_suffix(data: bytes) -> None:
            """Write `data` from `offset` on, truncate the file after it, and flush to disk."""
            file.seek(offset)
            while file.tell() < len(data):
                file.write(data[file.tell() :])
            file.truncate()
            os.fsync(file.fileno())

        try:
            write_suffix(content)
        except OSError:
            with suppress(OSError):
                write_suffix(original_content)
            raise


def _share_file(descriptor: int, template_path: Path) -> None:
    """Give an open file the group and mode of `template_path`, if that exists.

    If the directory is writable by its group or by everyone, those of them who can read the file
    also get write permission, except in a directory such as /tmp. It does nothing on Windows, and
    ignores a failure to change the group or mode.
    """
    if sys.platform == "win32":
        return
    directory_stat = template_path.parent.stat()
    is_group_directory = directory_stat.st_mode & stat.S_IWGRP
    mode = stat.S_IMODE(os.fstat(descriptor).st_mode)
    group_ids = [directory_stat.st_gid] if is_group_directory else []
    if template_path.exists():
        template_stat = template_path.stat()
        mode = stat.S_IMODE(template_stat.st_mode) | stat.S_IWUSR
        group_ids.insert(0, template_stat.st_gid)
    for group_id in group_ids:
        with suppress(OSError):  # this account isn't in that group
            os.fchown(descriptor, -1, group_id)
            break
    if not _is_system_temp_directory(template_path.parent):
        has_directory_group = os.fstat(descriptor).st_gid == directory_stat.st_gid
        if is_group_directory and has_directory_group and mode & stat.S_IRGRP:
            mode |= stat.S_IWGRP
        if directory_stat.st_mode & stat.S_IWOTH and mode & stat.S_IROTH:
            mode |= stat.S_IWGRP | stat.S_IWOTH
    with suppress(OSError):  # some file systems have no modes
        os.fchmod(descriptor, mode)


def _is_system_temp_directory(directory: Path) -> bool:
    """Return whether `directory` is one such as /tmp, whose users don't share a project."""
    if not directory.stat().st_mode & stat.S_ISVTX:
        return False
    temp_directories = (Path(tempfile.gettempdir()).resolve(), Path("/var/tmp").resolve())
    return directory in temp_directories or directory.is_mount() or len(directory.parts) <= 2
