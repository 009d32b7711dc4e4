"""Decode an opened image, correct its orientation and limit its size.

`cois export` copies this module beside its script, so it imports only Pillow.
"""

import io
import math
from pathlib import Path

from PIL import ExifTags, Image

_DRAFT_SIZE = (640, 640)  # a much larger JPEG is decoded at 1/2, 1/4 or 1/8 of its size
_MIN_REDUCED_PIXELS = 4_000_000
_END_OF_IMAGE_MARKER = b"\xff\xd9"
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ORIENTATION_INFO_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")


def request_draft(image: Image.Image) -> None:
    """Let the decoder downscale a large JPEG. Other formats are unaffected.

    For HEIF, `draft` would select an embedded thumbnail, which can differ from the image.

    Args:
        image: The result of `Image.open`, before its pixels are loaded. It is modified in place.
    """
    if image.format in ("JPEG", "MPO"):
        image.draft(None, _DRAFT_SIZE)


def load_pixels(image: Image.Image, source: Path | bytes) -> Image.Image:
    """Decode an image, accepting a JPEG that lacks only its end marker.

    Args:
        image: The result of `Image.open`.
        source: The path or content that `image` was opened from.

    Returns:
        `image` with its pixels loaded, or a new image for a JPEG without an end marker.

    Raises:
        OSError: If pixel data is missing or corrupt.
    """
    try:
        image.load()
    except OSError:
        if image.format not in ("JPEG", "MPO"):
            raise
        content = source.read_bytes() if isinstance(source, Path) else source
        terminated = _open_terminated_jpeg(content, padding=b"")
        padded = _open_terminated_jpeg(content, padding=bytes(range(200)))
        if terminated.tobytes() != padded.tobytes():  # the padding replaced missing scan data
            raise
        return terminated
    return image


def _open_terminated_jpeg(content: bytes, padding: bytes) -> Image.Image:
    """Open a JPEG after appending `padding` and the end-of-image marker to its `content`."""
    image = Image.open(io.BytesIO(content.removesuffix(b"\xff") + padding + _END_OF_IMAGE_MARKER))
    request_draft(image)
    return image


def read_orientation(image: Image.Image) -> int:
    """Read the EXIF orientation without decoding any pixels.

    Args:
        image: An opened image.

    Returns:
        The value of the orientation tag, or 1 (upright) if it is absent or unreadable.
    """
    try:
        # PngImageFile's override of getexif would decode the pixels.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's EXIF parser raises many types, and viewers ignore invalid EXIF
        return 1


def apply_orientation(image: Image.Image) -> Image.Image:
    """Rotate or flip an image as its EXIF orientation specifies.

    `ImageOps.exif_transpose` serializes every tag again, and raises on one of an unexpected type.

    Args:
        image: An opened image.

    Returns:
        The upright image, which is `image` itself if it needs no transposition.
    """
    image.load()  # Pillow transposes a TIFF here, and reads a PNG's trailing EXIF chunk
    method = _TRANSPOSE_BY_ORIENTATION.get(read_orientation(image))
    if method is None:
        return image
    upright = image.transpose(method)
    for key in _ORIENTATION_INFO_KEYS:
        upright.info.pop(key, None)
    return upright


def describe_decoder_error(error: Exception) -> str:
    """Format a decoder's exception for an error message.

    Args:
        error: The exception.

    Returns:
        Its message on one line, or the name of its type if it has no message.
    """
    return " ".join(str(error).split()) or type(error).__name__


def reduce_large_image(image: Image.Image) -> Image.Image:
    """Downscale a very large image by an integer factor, since later steps each hold a copy.

    Args:
        image: An image of any mode.

    Returns:
        `image` itself below 16 million pixels, and otherwise a copy of about 4 to 9 million.
    """
    factor = math.isqrt(image.width * image.height // _MIN_REDUCED_PIXELS)
    if factor < 2:
        return image
    if image.mode in ("L", "RGB", "CMYK") and not image.has_transparency_data:
        return image.reduce(factor)
    size = [max(1, side // factor) for side in image.size]
    return image.resize(size, Image.Resampling.NEAREST)
