"""Draw an explanation, with the regions on the left and the heatmap on the right."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from cois_lightning.inference.explain.attribution import Explanation, RegionAttribution
from cois_lightning.inference.explain.perturbation import scale_box

# Blue and orange, which remain distinct with any color vision deficiency.
_SUPPORT_COLOR = (0, 114, 178)
_OPPOSE_COLOR = (213, 94, 0)

# Sizes in pixels.
_MAX_PANEL_SIDE = 480
_MIN_PANEL_SIDE = 32
_PANEL_GAP = 8
_OUTLINE_WIDTH = 3
_FONT_SIZE = 15
_LABEL_HEIGHT = 20
_LABEL_PADDING = 4

_MIN_COLOR_SCALE = 0.3  # a lower attribution never gets the full color, so noise stays pale
_MAX_OPACITY = 0.75
# The heatmap's background is the grayscale image, brightened and with less contrast.
_BACKGROUND_OFFSET = 70
_BACKGROUND_CONTRAST = 0.7


def draw_explanation(explanation: Explanation) -> Image.Image:
    """Draw an explanation as two panels.

    Args:
        explanation: The image with its regions and heatmap.

    Returns:
        An RGB image. The longer side of each panel has 480 pixels.
    """
    image_size = explanation.image.size
    width, height = (
        max(_MIN_PANEL_SIDE, round(side * _MAX_PANEL_SIDE / max(image_size))) for side in image_size
    )
    panel = explanation.image.resize((width, height))
    canvas = Image.new("RGB", (2 * width + _PANEL_GAP, height), "white")
    canvas.paste(_draw_regions(panel, explanation.regions))
    canvas.paste(_overlay_heatmap(panel, explanation.heatmap), (width + _PANEL_GAP, 0))
    return canvas


def _draw_regions(image: Image.Image, regions: list[RegionAttribution]) -> Image.Image:
    """Return a copy of `image` with a labeled box for each region."""
    image = image.copy()
    font = ImageFont.load_default(_FONT_SIZE)
    context = ImageDraw.Draw(image)
    for region in regions:
        box = scale_box(region.box, image)
        context.rectangle(box, outline="white", width=_OUTLINE_WIDTH + 1)
        context.rectangle(box, outline=_get_region_color(region), width=_OUTLINE_WIDTH)
    for region in reversed(regions):  # the top region's label is drawn last, over the others
        box_left, box_top, _, _ = scale_box(region.box, image)
        text = f"{region.name} {region.contribution:+.2f}".strip()
        label_width = font.getlength(text) + 2 * _LABEL_PADDING
        left = max(0, min(box_left, image.width - label_width))
        top = max(0, box_top - _LABEL_HEIGHT)
        label_box = (left, top, left + label_width, top + _LABEL_HEIGHT)
        context.rectangle(label_box, fill=_get_region_color(region))
        context.text((left + _LABEL_PADDING, top + 1), text, fill="white", font=font)
    return image


def _get_region_color(region: RegionAttribution) -> tuple[int, int, int]:
    """Return the color for the sign of a region's contribution."""
    return _SUPPORT_COLOR if region.contribution >= 0 else _OPPOSE_COLOR


def _overlay_heatmap(image: Image.Image, heatmap: np.ndarray) -> Image.Image:
    """Return `image` in grayscale, tinted by the upsampled `heatmap`."""
    color_scale = max(np.abs(heatmap).max(), _MIN_COLOR_SCALE)
    normalized = Image.fromarray((heatmap / color_scale).astype(np.float32))
    upsampled = np.asarray(normalized.resize(image.size, Image.Resampling.BICUBIC))
    opacity = _MAX_OPACITY * np.abs(upsampled).clip(0, 1)[..., None]
    grayscale = np.asarray(ImageOps.grayscale(image))[..., None]
    background = _BACKGROUND_OFFSET + _BACKGROUND_CONTRAST * grayscale
    tint = np.where(upsampled[..., None] >= 0, _SUPPORT_COLOR, _OPPOSE_COLOR)
    return Image.fromarray((background * (1 - opacity) + tint * opacity).astype(np.uint8))
