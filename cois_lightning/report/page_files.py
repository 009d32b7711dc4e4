"""Write a page with its tables and figures, without replacing any file of the user."""

from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from cois_lightning.errors import UserError
from cois_lightning.storage.output_directory import OutputDirectory


def write_page_files(
    output_directory: Path, files: Mapping[str, str | bytes], stale_patterns: Iterable[str]
) -> None:
    """Write a command's files, and remove those of its earlier output that are now stale.

    Args:
        output_directory: The value of `--out`.
        files: The content of each file, by its relative path.
        stale_patterns: Globs such as `figures/summary-*`. A matching file that is not in `files` is
            removed, if COIS wrote it and it is unmodified.

    Raises:
        UserError: If a user's file would be replaced, in which case nothing is written, or if the
            directory is not writable.
    """
    outputs = OutputDirectory(output_directory)
    try:
        outputs.check_writable(files)
        for name, content in files.items():
            if isinstance(content, str):
                content = content.encode(errors="backslashreplace")
            outputs.write_file(name, content)
        for pattern in stale_patterns:
            other_names = [
                name
                for name in outputs.get_managed_names()
                if not PurePosixPath(name).full_match(pattern)
            ]
            outputs.remove_stale_files([*files, *other_names], PurePosixPath(pattern).parent.name)
    except OSError as error:
        raise UserError(
            f"Can't write to {output_directory}: {error.strerror}. Choose another --out."
        ) from error
