"""The model behind explanations and search, which is loaded at its first use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import cois_lightning
from cois_lightning.errors import UserError
from cois_lightning.runs.model_metadata import BUILTIN_MODEL_NAME
from cois_lightning.storage.paths import expand_user

if TYPE_CHECKING:
    from cois_lightning.inference.predictor import Predictor


class ModelLoader:
    """Loads the model that produced a scores file, and gives it to one thread at a time.

    Args:
        sidecar_metadata: The metadata of the scores file. Its key `load` has the arguments of
            `cois_lightning.load`, and `model` has the model's digest.
        model_path: A run directory to load instead of the recorded one, from `--model`.
        trust: Whether the model may import custom code, from `--trust`.

    Attributes:
        expected_digest: The digest of the model that produced the scores, if it is recorded.

    Raises:
        UserError: If `model_path` is neither a directory nor the built-in model's name.
    """

    def __init__(
        self, sidecar_metadata: dict[str, Any], model_path: str | None, trust: bool
    ) -> None:
        if model_path and model_path != BUILTIN_MODEL_NAME and not expand_user(model_path).is_dir():
            raise UserError(
                f"--model is {model_path}, which is not a directory. Name a run directory."
            )
        # The sidecar file may be untrusted, so its own value of `trust` is overridden.
        self._load_options = sidecar_metadata.get("load", {}) | {"trust": trust}
        if model_path:
            self._load_options["run"] = model_path
        self.expected_digest = sidecar_metadata.get("model")
        self._predictor: Predictor | None = None
        self._lock = threading.Lock()

    @contextmanager
    def acquire_predictor(self) -> Iterator[Predictor]:
        """Hold the lock of the predictor, which is not thread-safe. The first call imports torch.

        Yields:
            The predictor.

        Raises:
            UserError: If the model can't be loaded.
        """
        with self._lock:
            if self._predictor is None:
                self._predictor = cois_lightning.load(**self._load_options)
            yield self._predictor
