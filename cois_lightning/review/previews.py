"""Render any image or video as a small JPEG that a browser can display, without its metadata."""

import io
import math
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from cois_lightning.data.image_io import downscale_to_fit, read_image
from cois_lightning.data.video_io import is_video_or_animation, sample_frames

_JPEG_QUALITY = 88

# The layout of a video's contact sheet. Lengths are in pixels.
_SMALL_SHEET_FRAME_COUNT = 4
_LARGE_SHEET_FRAME_COUNT = 12
_MIN_LARGE_SHEET_SIZE = 800
_FRAME_GAP = 4
_BACKGROUND_COLOR = "#1c2330"
_MIN_FONT_SIZE = 18
_SHEET_TO_FONT_RATIO = 50
_TIMESTAMP_OFFSET_X = 6
_TIMESTAMP_OFFSET_Y = 4


def render_preview(path: Path, max_size: int) -> Image.Image:
    """Decode and downscale an image, or render a contact sheet of a video or an animation.

    Args:
        path: The image or video file.
        max_size: The maximum width and height, in pixels.

    Returns:
        An upright RGB image.

    Raises:
        UserError: If the file can't be decoded.
    """
    if is_video_or_animation(path):
        return _render_contact_sheet(path, max_size)
    return downscale_to_fit(read_image(path), max_size)


def encode_jpeg(image: Image.Image) -> bytes:
    """Encode an image as a JPEG without EXIF data or a comment.

    Args:
        image: An RGB image.

    Returns:
        The content of the JPEG file.
    """
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY, comment=b"")
    return buffer.getvalue()


def _render_contact_sheet(path: Path, max_size: int) -> Image.Image:
    """Arrange evenly spaced frames of a video in a grid, and label them with their timestamps.

    The grid fits in `max_size` pixels. It has up to 4 frames, or 12 from `_MIN_LARGE_SHEET_SIZE`
    on.
    """
    is_large = max_size >= _MIN_LARGE_SHEET_SIZE
    max_frame_count = _LARGE_SHEET_FRAME_COUNT if is_large else _SMALL_SHEET_FRAME_COUNT
    timestamps = []
    thumbnails = []
    for timestamp, frame in sample_frames(path, max_frame_count):
        timestamps.append(timestamp)
        thumbnails.append(downscale_to_fit(frame, max_size // 2))

    column_count = math.ceil(math.sqrt(len(thumbnails)))
    row_count = math.ceil(len(thumbnails) / column_count)
    frame_width, frame_height = thumbnails[0].size
    scale = max_size / max(column_count * frame_width, row_count * frame_height)
    # A cell includes the gap to its right and below it.
    cell_width = max(int(frame_width * scale), _FRAME_GAP + 1)
    cell_height = max(int(frame_height * scale), _FRAME_GAP + 1)
    tile_size = (cell_width - _FRAME_GAP, cell_height - _FRAME_GAP)
    sheet_size = (column_count * cell_width - _FRAME_GAP, row_count * cell_height - _FRAME_GAP)

    contact_sheet = Image.new("RGB", sheet_size, _BACKGROUND_COLOR)
    canvas = ImageDraw.Draw(contact_sheet)
    font = ImageFont.load_default(max(_MIN_FONT_SIZE, max_size // _SHEET_TO_FONT_RATIO))
    for frame_index, thumbnail in enumerate(thumbnails):
        row_index, column_index = divmod(frame_index, column_count)
        left = column_index * cell_width
        top = row_index * cell_height
        contact_sheet.paste(thumbnail.resize(tile_size), (left, top))
        canvas.text(
            (left + _TIMESTAMP_OFFSET_X, top + _TIMESTAMP_OFFSET_Y),
            f"{timestamps[frame_index]:.1f} s",
            fill="white",
            font=font,
            stroke_width=2,
            stroke_fill="black",
        )
    return contact_sheet
