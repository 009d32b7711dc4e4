"""Locate, download and load pretrained weights."""

import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from pickle import PickleError
from urllib.error import HTTPError

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from cois_lightning.errors import UserError
from cois_lightning.storage.digests import get_cached_file_sha256
from cois_lightning.storage.paths import expand_user

log = logging.getLogger(__name__)

RANDOM_WEIGHTS = "random"
"""The value of `weights` that selects random initialization."""

_METADATA_TIMEOUT_SECONDS = 10
_TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)
_RETRY_DELAYS_SECONDS = (1, 2, 4, 8)
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
# The commits that the results and the built-in model come from. A saved model records its own.
_REVISIONS = {
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "google/siglip2-large-patch16-256": "787800c8990e6f058423089178e718139608408c",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    "timm/vit_base_patch16_clip_224.openai": "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d",
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
}
_TRAINING_REMEDY = (
    "Run this command with fetch_only=true where there is a network, and copy the directories "
    "HF_HOME and TORCH_HOME. Or name a file, as in encoder.weights=FILE."
)


class MissingWeightsError(UserError):
    """Pretrained weights can be neither found locally nor downloaded.

    Attributes:
        cause: The message without the remedy, so that a caller can substitute another remedy.
    """

    def __init__(self, cause: str, remedy: str = _TRAINING_REMEDY) -> None:
        """Compose the message.

        Args:
            cause: Which weights are missing, and why.
            remedy: How the user can obtain them.
        """
        super().__init__(f"{cause}\n{remedy}")
        self.cause = cause


class Weights:
    """A reference to pretrained weights, which are downloaded when first needed.

    Attributes:
        source: The string that names the weights.
        is_random: Whether there are no weights to load.
        is_url: Whether `source` is an HTTP or HTTPS URL.
        is_published: Whether `source` is a URL or a Hugging Face id, so that a saved model can
            refer to the weights instead of containing them.
    """

    def __init__(self, source: str) -> None:
        """Classify `source`, without accessing the network or the disk.

        Args:
            source: A Hugging Face `id[@revision][:file]`, a URL, a file path, or `random`.
        """
        self.source = source
        self.is_random = source == RANDOM_WEIGHTS
        self.is_url = source.startswith(("https://", "http://"))
        is_hub_file = re.fullmatch(r"[\w.-]+/[\w.@-]+:.+", source)
        is_local = self.is_random or (source.endswith(_FILE_SUFFIXES) and not is_hub_file)
        self.is_published = self.is_url or not is_local

    @cached_property
    def path(self) -> Path:
        """The local weights file, downloaded if necessary.

        Raises:
            MissingWeightsError: If the file doesn't exist or the server can't be reached.
            UserError: If the Hugging Face hub responds with an HTTP error.
        """
        try:
            if not self.is_published:
                return expand_user(self.source).resolve(strict=True)
            if self.is_url:
                return _fetch_url(self.source)
            return _fetch_hub_file(*self.source.split(":"))
        except UserError:
            raise
        except Exception as error:  # each HTTP client has a different exception hierarchy
            cause = str(error).strip().partition("\n")[0]
            raise MissingWeightsError(f"Can't get the weights {self.source}: {cause}") from error

    @property
    def requires_trust(self) -> bool:
        """Whether the source is a local file or a URL that is not yet downloaded."""
        if self.is_url:
            return not _get_download_path(self.source).exists()
        return not self.is_published

    @property
    def revision(self) -> str | None:
        """The commit that a Hugging Face file comes from, or `None` for any other source."""
        match = re.search(r"/snapshots/([0-9a-f]{40})/", self.path.as_posix())
        return match[1] if match and self.is_published else None

    def fetch_sibling(self, filename: str) -> Path:
        """Locate another file of the same repository and commit, or of the same directory.

        Args:
            filename: The file's name, such as `config.json`.

        Returns:
            Its local path. A Hugging Face file is downloaded; any other may not exist.
        """
        revision = self.revision
        if not revision:
            return self.path.with_name(filename)
        repository = self.source.partition(":")[0]
        return Weights(pin_revision(f"{repository}:{filename}", revision)).path

    @property
    def digest(self) -> str:
        """The digest of the weights file's content."""
        return get_cached_file_sha256(self.path)

    def load_tensors(self) -> dict[str, Tensor]:
        """Load the weights file on the CPU.

        Returns:
            The tensors, under their names in the file.

        Raises:
            UserError: If the file is corrupt or is not a weights file.
        """
        try:
            if self.source.endswith(_FILE_SUFFIXES) and not self.source.endswith(".safetensors"):
                return torch.load(self.path, map_location="cpu", weights_only=True)
            return load_file(self.path)
        except (SafetensorError, RuntimeError, EOFError, PickleError) as error:
            raise UserError(f"{self.path} is damaged or holds no weights. Get it again.") from error


class PretrainedModule(nn.Module):
    """A module that is initialized from pretrained weights.

    A saved model omits the published tensors that training left unchanged, and names their source.

    Attributes:
        weights: The reference to the pretrained weights.
    """

    def __init__(self, weights: str) -> None:
        """Record the source of the weights. A subclass loads them.

        Args:
            weights: A source, as for `Weights`.
        """
        super().__init__()
        self.weights = Weights(weights)

    def load_published_state(self) -> dict[str, Tensor]:
        """Load the pretrained tensors.

        Returns:
            The tensors, under their keys in this module's `state_dict`.
        """
        raise NotImplementedError

    def _make_weights_mismatch_error(self) -> UserError:
        """Build the error for a weights file that doesn't match this module's architecture."""
        return UserError(
            f"{self.weights.source} doesn't hold weights for {type(self).__name__}. "
            "Set `weights` to a file or repository of that architecture."
        )


def pin_revision(source: str, revision: str | None) -> str:
    """Pin a Hugging Face source to one commit.

    Args:
        source: A source of the form `id[@revision][:file]`.
        revision: The commit, or `None` to leave `source` unchanged.

    Returns:
        `source`, with `revision` in place of any revision that it had.
    """
    if not revision:
        return source
    return re.sub(r"(@[^:]*)?(?=:|$)", f"@{revision}", source, count=1)


def _fetch_hub_file(source: str, name: str = "model.safetensors") -> Path:
    """Return the local path of the file `name` of a Hugging Face repository.

    The file is downloaded unless it is cached. `source` is `id[@revision]`, and the revision
    defaults to the commit in `_REVISIONS`, if there is one.

    Raises:
        UserError: If the hub responds with an HTTP error.
    """
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    repository, _, requested_revision = source.partition("@")
    revision = requested_revision or _REVISIONS.get(repository)
    cached_path = hub.try_to_load_from_cache(repository, name, revision=revision)
    if isinstance(cached_path, str):
        return Path(cached_path)
    # Without a network this fails at once, where the download would try for half a minute.
    with suppress(HfHubHTTPError):  # the hub is reachable, and the download retries or reports it
        url = hub.hf_hub_url(repository, name, revision=revision)
        hub.get_hf_file_metadata(url, timeout=_METADATA_TIMEOUT_SECONDS)
    download = partial(hub.hf_hub_download, repository, name, revision=revision)
    try:
        return Path(_download_with_retries(download))
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        # The client wraps most failures of its HEAD request in advice to check the connection.
        http_error = error if isinstance(error, HfHubHTTPError) else error.__cause__
        if not isinstance(http_error, HfHubHTTPError):
            raise
        lines = [f"Can't get {name} from {source} on the Hugging Face hub."]
        lines += filter(None, str(http_error).splitlines())
        if http_error.response.status_code in _TRANSIENT_STATUS_CODES:
            lines.append("The retries failed too. Run the command again later.")
        elif http_error.response.status_code in (401, 403):
            lines.append("To authenticate, run `hf auth login` or set HF_TOKEN.")
        raise UserError("\n".join(lines)) from error


def _download_with_retries[T](download: Callable[[], T]) -> T:
    """Call `download`, retrying the transient HTTP errors that its client doesn't retry."""
    for delay_seconds in _RETRY_DELAYS_SECONDS:
        try:
            return download()
        except Exception as error:
            if not _should_retry(error):
                raise
        log.warning("The download server is unavailable. Retrying in %d s.", delay_seconds)
        time.sleep(delay_seconds)
    return download()


def _should_retry(error: Exception) -> bool:
    """Return whether a download failed with a transient error that its client hasn't retried."""
    from huggingface_hub.errors import HfHubHTTPError

    if isinstance(error, HfHubHTTPError):
        # The hub's client retries its HEAD request, and a GET that gets 408 or 429.
        status_code = error.response.status_code
        return status_code >= 500 and status_code in _TRANSIENT_STATUS_CODES
    return isinstance(error, HTTPError) and error.code in _TRANSIENT_STATUS_CODES


def _get_download_path(url: str) -> Path:
    """Return the path for a URL's file in the directory that torchvision downloads to."""
    filename = re.split(r"[/\\]", url)[-1]
    return Path(torch.hub.get_dir(), "checkpoints", filename)


def _fetch_url(url: str) -> Path:
    """Return the local path of a URL's file, after downloading it if it is missing.

    A download is verified against the SHA-256 prefix in its file name, if there is one.
    """
    path = _get_download_path(url)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        match = torch.hub.HASH_REGEX.search(path.name)
        hash_prefix = match[1] if match else None
        _download_with_retries(partial(torch.hub.download_url_to_file, url, str(path), hash_prefix))
    return path
