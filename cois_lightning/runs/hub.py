"""Download and upload the files of a model repository on the Hugging Face Hub.

This module does not import torch, and imports `huggingface_hub` only when it is needed.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cois_lightning.errors import UserError, translate_disk_full_error

_TIMEOUT_SECONDS = 10
# `Path("hf://a/b")` has one separator after the colon, which is a backslash on Windows.
_SCHEME_PATTERN = re.compile(r"hf:[/\\]+")
_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_REFERENCE_PATTERN = re.compile(rf"({_NAME}/{_NAME})(?:@(\w[\w./-]*))?", re.ASCII)
_SNAPSHOT_PATTERN = re.compile(rf"models--({_NAME})--({_NAME})/snapshots/([0-9a-f]{{40}})")
_DOWNLOAD_REMEDY = (
    "Run `cois fetch`, with the same --model, where there is a network. If that is another "
    "machine, copy its Hugging Face cache here: the directory HF_HOME, or ~/.cache/huggingface."
)
_UPLOAD_REMEDY = "Check the network connection, unset HF_HUB_OFFLINE, and run the command again."


def is_hub_reference(run: str | os.PathLike[str]) -> bool:
    """Return whether `run` starts with `hf://`, also after a conversion to `Path`."""
    return bool(_SCHEME_PATTERN.match(os.fspath(run)))


@dataclass(frozen=True)
class HubReference:
    """A model repository, written as `hf://OWNER/NAME[@REVISION]`.

    Attributes:
        repository: `OWNER/NAME`.
        revision: A branch, a tag or a commit hash. None is the default branch.
    """

    repository: str
    revision: str | None = None

    @classmethod
    def parse(cls, text: str | os.PathLike[str]) -> Self:
        """Parse a reference.

        Args:
            text: `OWNER/NAME[@REVISION]`, with or without `hf://`.

        Returns:
            The reference.

        Raises:
            UserError: If `text` has another form.
        """
        text = os.fspath(text)
        scheme = _SCHEME_PATTERN.match(text)
        body = text[scheme.end() if scheme else 0 :].replace("\\", "/").rstrip("/")
        match = _REFERENCE_PATTERN.fullmatch(body)
        if not match or ".." in body or "--" in match[1]:
            expected_form = "hf://OWNER/NAME[@REVISION]" if scheme else "OWNER/NAME"
            raise UserError(
                f"{text} is not the name of a Hugging Face repository. Write it as {expected_form}."
            )
        return cls(match[1], match[2])

    @classmethod
    def from_snapshot_directory(cls, directory: Path) -> Self | None:
        """Identify a directory of the Hugging Face cache.

        Args:
            directory: Any directory.

        Returns:
            The reference, pinned to a commit, or None if `directory` is not a cached snapshot.
        """
        directory = directory.resolve()
        match = _SNAPSHOT_PATTERN.fullmatch("/".join(directory.parts[-3:]))
        if not match:
            return None
        reference = cls(f"{match[1]}/{match[2]}", match[3])
        return reference if reference.get_snapshot_directory().resolve() == directory else None

    @property
    def name(self) -> str:
        """The repository's name without its owner."""
        return self.repository.partition("/")[2]

    def __str__(self) -> str:
        """Return the reference as `--model` takes it."""
        suffix = f"@{self.revision}" if self.revision else ""
        return f"hf://{self.repository}{suffix}"

    def get_snapshot_directory(self) -> Path:
        """Return the cache directory of a pinned reference, which may not exist."""
        from huggingface_hub import constants

        repository_directory = f"models--{self.repository.replace('/', '--')}"
        revision = self.revision or constants.DEFAULT_REVISION
        return Path(constants.HF_HUB_CACHE, repository_directory, "snapshots", revision)


def download_snapshot(reference: HubReference, file_names: Sequence[str]) -> Path:
    """Download files of one commit to the Hugging Face cache, unless they are there.

    A branch or a tag is resolved by the Hub or, if that is unreachable, from the cache. A cached
    commit hash needs no request.

    Args:
        reference: The repository and revision.
        file_names: The files to download, at the top level of the repository.

    Returns:
        The directory that has the files.

    Raises:
        UserError: If a file is not cached and can't be downloaded.
    """
    import huggingface_hub as hub

    revision = reference.revision
    with _translate_hub_errors(f"Can't download {reference}", _DOWNLOAD_REMEDY):
        for name in file_names:
            cached_path = hub.try_to_load_from_cache(reference.repository, name, revision=revision)
            if not isinstance(cached_path, str):
                # Without a network this fails at once, where the download would keep retrying.
                url = hub.hf_hub_url(reference.repository, name, revision=revision)
                hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
            path = Path(hub.hf_hub_download(reference.repository, name, revision=revision))
            revision = path.parent.name  # the commit hash, in case the branch moves meanwhile
    return path.parent


def upload_snapshot(
    repository: str, paths: Sequence[Path], public: bool, overwrite: bool
) -> HubReference:
    """Upload files in one commit, to a repository that is created if necessary.

    The visibility and the other files of an existing repository are never changed.

    Args:
        repository: `OWNER/NAME`.
        paths: The files, which are stored at the top level of the repository.
        public: Whether the repository is public.
        overwrite: Whether files of the same names may be replaced.

    Returns:
        The reference to the commit.

    Raises:
        UserError: If an existing repository has the other visibility, a file would be replaced
            without `overwrite`, or a request fails.
    """
    from huggingface_hub import CommitOperationAdd, HfApi

    api = HfApi()
    with _translate_hub_errors(f"Can't upload to {repository}", _UPLOAD_REMEDY):
        api.create_repo(repository, private=not public, exist_ok=True)
        repository_info = api.model_info(repository, timeout=_TIMEOUT_SECONDS)
        _check_visibility(repository, not repository_info.private, public)
        existing_names = {file.rfilename for file in repository_info.siblings or ()}
        conflicting_names = [path.name for path in paths if path.name in existing_names]
        if conflicting_names and not overwrite:
            raise UserError(
                f"{repository} already has {', '.join(conflicting_names)}. Add --overwrite to "
                "replace those files, or name another repository."
            )
        commit = api.create_commit(
            repository,
            [CommitOperationAdd(path.name, path) for path in paths],
            commit_message="Upload a COIS model",
            parent_commit=repository_info.sha,  # fails if there was a commit since the check
        )
    return HubReference(repository, commit.oid)


def _check_visibility(repository: str, is_public: bool, requested_public: bool) -> None:
    """Raise a `UserError` if the visibility of `repository` is not the requested one."""
    if is_public and not requested_public:
        raise UserError(
            f"{repository} exists and is public, so nothing was uploaded. Add --public to publish "
            "the model, or name another repository."
        )
    if requested_public and not is_public:
        raise UserError(
            f"{repository} exists and is private, and --public doesn't change that. Make it "
            "public in its settings on the Hub, or omit --public."
        )


@contextmanager
def _translate_hub_errors(action: str, network_remedy: str) -> Iterator[None]:
    """Convert an error of the Hub's client to a `UserError` that starts with `action`."""
    from huggingface_hub import errors

    try:
        with translate_disk_full_error():
            yield
    except UserError:
        raise
    except errors.RevisionNotFoundError as error:
        raise UserError(
            f"{action}: the revision doesn't exist. After @, name a branch, a tag or a commit."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        file_name = error.response.url.path.rpartition("/")[2]
        raise UserError(
            f"{action}: it has no {file_name}. Name a repository that `cois push` wrote."
        ) from error
    except errors.HfHubHTTPError as error:
        status_code = error.response.status_code
        cause = f"{action}: HTTP {status_code}, {error.server_message or 'without a reason'}"
        remedy = "Run the command again later."
        if status_code in (401, 403, 404):
            remedy = (
                "Check the name, and that your token has access to it: run `hf auth login`, or "
                "set HF_TOKEN."
            )
        raise UserError(f"{cause.rstrip('.')}. {remedy}") from error
    except Exception as error:  # the HTTP and Xet clients have no common exception class
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{action}: {cause}\n{network_remedy}") from error
