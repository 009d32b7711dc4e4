"""Convert an image of any mode to 8-bit sRGB, as an image viewer would display it.

`cois export` copies this module beside its script, so it imports only NumPy and Pillow.
"""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_MAX_8_BIT = 255
_MAX_16_BIT = 65535
_FULL_SCALES_BY_MODE = {"F": (1, _MAX_8_BIT, _MAX_16_BIT), "I": (_MAX_8_BIT, _MAX_16_BIT)}
_OVERSHOOT_TOLERANCE = 1.01

_MIN_OPAQUE_ALPHA = 128
_MIN_NEAR_WHITE_LEVEL = 230
# The background is black if few pixels are opaque, and most of those are nearly white.
_MAX_OPAQUE_FRACTION = 0.9
_MIN_NEAR_WHITE_FRACTION = 0.8


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert an image to 8-bit sRGB, applying its ICC profile and flattening its transparency.

    Args:
        image: An image of any mode.

    Returns:
        An image of mode RGB, which is `image` itself if it needs no conversion.
    """
    if image.mode.startswith(("I", "F")):
        image = _convert_to_8_bit(image)
    icc_profile = image.info.get("icc_profile")
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    if isinstance(icc_profile, bytes):
        transform = _build_srgb_transform(icc_profile, image.mode)
        if transform is not None:
            image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is None:
        return image
    background = Image.new("RGB", image.size, _choose_background_color(image, alpha))
    return Image.composite(image, background, alpha)


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Rescale an integer or floating-point image to mode L.

    A 32-bit file does not state its range, so this assumes the smallest usual one that fits.
    """
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0).clip(min=0)
    max_value = values.max()
    full_scale = max_value
    for candidate in _FULL_SCALES_BY_MODE.get(image.mode, (_MAX_16_BIT,)):
        if max_value <= _OVERSHOOT_TOLERANCE * candidate:
            full_scale = candidate
            break
    levels = (values * (_MAX_8_BIT / full_scale)).round().clip(max=_MAX_8_BIT)
    return Image.fromarray(levels.astype(np.uint8))


def _choose_background_color(image: Image.Image, alpha: Image.Image) -> str:
    """Return "white", or "black" if most of the opaque pixels would be invisible on white."""
    opaque_mask = alpha.point(lambda value: _MAX_8_BIT if value >= _MIN_OPAQUE_ALPHA else 0)
    histogram = image.convert("L").histogram(opaque_mask)
    opaque_count = sum(histogram)
    near_white_count = sum(histogram[_MIN_NEAR_WHITE_LEVEL:])
    has_visible_background = opaque_count < _MAX_OPAQUE_FRACTION * image.width * image.height
    is_mostly_white = near_white_count > _MIN_NEAR_WHITE_FRACTION * opaque_count
    return "black" if has_visible_background and is_mostly_white else "white"


@lru_cache(32)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `icc_profile` to sRGB, or None if it is sRGB or unusable."""
    try:
        source_profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if "sRGB" in (source_profile.profile.profile_description or ""):
            return None
        srgb_profile = ImageCms.createProfile("sRGB")
        flags = ImageCms.Flags.NOCACHE  # without its one-pixel cache, threads can share a transform
        return ImageCms.buildTransform(source_profile, srgb_profile, mode, "RGB", flags=flags)
    except Exception:  # viewers also ignore a profile that is invalid, or for another mode
        return None
