"""Explanations for the browse screen, of which the most recent ones are cached in memory."""

from base64 import b64encode
from functools import lru_cache
from pathlib import Path
from typing import Any

from cois_lightning.data.image_io import read_image
from cois_lightning.data.video_io import is_video_or_animation, sample_frames
from cois_lightning.review.model_loader import ModelLoader
from cois_lightning.review.previews import encode_jpeg

_MAX_CACHED_EXPLANATIONS = 256


class Explainer:
    """Explain images with the model that produced a scores file.

    Args:
        model: Provides the model.
    """

    def __init__(self, model: ModelLoader) -> None:
        self._model = model
        self._get_explanation = lru_cache(_MAX_CACHED_EXPLANATIONS)(self._compute_explanation)

    def explain(self, path: Path, output_name: str | None) -> dict[str, Any]:
        """Explain one image, or the middle frame of a video or an animation.

        A cached result is reused while the file keeps its size and modification time.

        Args:
            path: The image or video file.
            output_name: The model output to explain, or None for the score.

        Returns:
            A JSON object with the `visualization` as a data URL, the frame's `time` in
            seconds (None for an image), the strongest `concepts`, and `same_model`, which is
            whether the loaded model is the one that produced the scores.

        Raises:
            UserError: If the file or the model can't be read, or the model has no such output.
        """
        return self._get_explanation(path, output_name or None, _get_file_version(path))

    def _compute_explanation(
        self, path: Path, output_name: str | None, file_version: tuple[int, int] | None
    ) -> dict[str, Any]:
        """Compute the result of `explain`. `file_version` serves only as part of the cache key."""
        timestamp: float | None = None
        if is_video_or_animation(path):
            timestamp, image = next(sample_frames(path, 1))
        else:
            image = read_image(path)
        with self._model.acquire_predictor() as predictor:
            from cois_lightning.inference.explain.attribution import explain_image
            from cois_lightning.inference.explain.visualization import draw_explanation

            explanation = explain_image(predictor, image, str(path), output_name)
        jpeg_base64 = b64encode(encode_jpeg(draw_explanation(explanation))).decode()
        return {
            "visualization": f"data:image/jpeg;base64,{jpeg_base64}",
            "time": timestamp,
            "concepts": explanation.concepts,
            "same_model": predictor.digest == self._model.expected_digest,
        }


def _get_file_version(path: Path) -> tuple[int, int] | None:
    """Return a file's size and modification time, or None if it can't be accessed."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
