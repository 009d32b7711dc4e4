"""Normalize the inputs of `Predictor.predict`: paths, images, arrays, bytes and open files."""

import os
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import torch
from PIL import Image

from cois_lightning.data.color_conversion import to_rgb
from cois_lightning.data.decoding import apply_orientation
from cois_lightning.data.image_io import translate_decoder_errors
from cois_lightning.errors import UserError
from cois_lightning.inference.score_files.input_paths import expand_path

type ImageInput = (
    str
    | os.PathLike[str]
    | Image.Image
    | np.ndarray
    | torch.Tensor
    | bytes
    | bytearray
    | memoryview
    | IO[bytes]
)
"""A path, a PIL image, an array, a tensor, a file's bytes, or a file open in binary mode."""

_CHANNEL_COUNTS = (1, 3, 4)  # grayscale, RGB and RGBA
_UINT8_MAX = 255
_UINT16_MAX = 65535
# The accepted range of pixel values, relative to the nominal maximum. It allows for rounding.
_MIN_VALUE = -0.001
_MAX_RELATIVE_VALUE = 1.001


def iter_inputs(
    images: Any, expand_directories: bool = False, root: str | os.PathLike[str] | None = None
) -> Iterator[Any]:
    """Iterate lazily over one input or a collection of inputs.

    Args:
        images: One `ImageInput`, an iterable of them, or a four-dimensional array or tensor.
        expand_directories: Whether to replace a directory by its images. If `images` is the
            single path of a list file such as `paths.txt`, that is expanded too.
        root: The directory from which relative paths start, or None for the current one.

    Yields:
        Each input. An invalid one such as None is passed on, so that it gets an error row.

    Raises:
        UserError: If `images` is a data frame.
    """
    is_single = _is_single_input(images)
    if not is_single and hasattr(images, "columns"):
        raise UserError("images is a table. Pass its image column, or pass the table to predict().")
    for image in [images] if is_single else images:
        path = os.fspath(image) if isinstance(image, str | os.PathLike) else ""
        if root is not None and path.strip():
            path = os.path.join(root, os.path.expanduser(path))  # noqa: PTH111, PTH118
            image = path
        is_directory = os.path.isdir(os.path.expanduser(path))  # noqa: PTH111, PTH112
        may_be_list_file = is_single and path != "-"
        if expand_directories and path and (is_directory or may_be_list_file):
            yield from list(expand_path(path)) or [path]
        else:
            yield image


def get_input_name(image: object) -> str | None:
    """Return the value of the `image` column for an input.

    Args:
        image: An `ImageInput`.

    Returns:
        Its path, or the path from which it was opened, or None if it has neither.
    """
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    attribute = "filename" if isinstance(image, Image.Image) else "name"
    name = getattr(image, attribute, None)
    return name if name and isinstance(name, str) else None


def snapshot_input(image: Any) -> str | bytes | Image.Image:
    """Copy an input's current content, so that the caller may then modify or close the input.

    Args:
        image: An `ImageInput`.

    Returns:
        A path, the bytes of an encoded file, or a new upright RGB image.

    Raises:
        UserError: If `image` has an unsupported type, shape or value range, or can't be read.
    """
    with translate_decoder_errors("It"):
        if isinstance(image, str | os.PathLike) and os.fspath(image).strip():
            return os.fspath(image)
        if isinstance(image, Image.Image):
            if 0 in image.size:
                raise ValueError(f"its size is {image.size}")
            return to_rgb(apply_orientation(image).copy())
        if isinstance(image, np.ndarray | torch.Tensor):
            return to_rgb(_convert_array_to_image(image))
        if hasattr(image, "read"):
            if hasattr(image, "seekable") and image.seekable():
                image.seek(0)
            image = image.read()
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    raise UserError(f"{image!r:.60} is not an image, nor the path of one.")


def _is_single_input(images: object) -> bool:
    """Return whether `images` is one input, as opposed to a collection of inputs."""
    if isinstance(images, np.ndarray | torch.Tensor):
        # Object, bytes and Unicode arrays hold paths or images, and not pixels.
        is_collection = isinstance(images, np.ndarray) and images.dtype.kind in "OSU"
        is_batch = images.ndim == 4
        return not (is_collection or is_batch)
    if isinstance(images, str | bytes | bytearray | memoryview | Image.Image):
        return True
    return hasattr(images, "read") or not isinstance(images, Iterable)


def _convert_array_to_image(array: np.ndarray | torch.Tensor) -> Image.Image:
    """Convert grayscale, RGB or RGBA pixels, with channels first or last, to an 8-bit image.

    The value range is 0 to 65535 for uint16, 0 to 1 for floats that don't exceed 1, and otherwise 0
    to 255.

    Raises:
        ValueError: If the shape, the dtype or a value is invalid.
    """
    pixels = _convert_to_channels_last(array)
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)) or not pixels.size:
        raise ValueError(f"its shape is {pixels.shape}, and should be (height, width, 3)")
    if pixels.dtype.kind not in "buif":
        raise ValueError(f"it holds {pixels.dtype}, and not numbers")
    if pixels.dtype == np.uint16:
        max_value = _UINT16_MAX
    elif pixels.dtype.kind in "ui" or pixels.max() > _MAX_RELATIVE_VALUE:
        max_value = _UINT8_MAX
    else:
        max_value = 1
    # Written as a negation, so that NaN is rejected too.
    if not (pixels.min() >= _MIN_VALUE and pixels.max() <= _MAX_RELATIVE_VALUE * max_value):
        raise ValueError("its values should run from 0 to 1, or from 0 to 255")
    scaled = pixels * (_UINT8_MAX / max_value)
    return Image.fromarray(scaled.round().clip(0, _UINT8_MAX).astype(np.uint8))


def _convert_to_channels_last(array: np.ndarray | torch.Tensor) -> np.ndarray:
    """Return pixels as a NumPy array with channels last, and no channel axis for grayscale.

    If the shape allows both layouts, a tensor is read as channels first and an array as last.
    """
    if isinstance(array, torch.Tensor):
        tensor = array.detach().cpu()
        pixels = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    else:
        pixels = array
    if pixels.ndim != 3:
        return pixels
    fits_channels_first = pixels.shape[0] in _CHANNEL_COUNTS
    fits_channels_last = pixels.shape[2] in _CHANNEL_COUNTS
    if fits_channels_first and (isinstance(array, torch.Tensor) or not fits_channels_last):
        pixels = pixels.transpose(1, 2, 0)
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels
