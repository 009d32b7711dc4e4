"""Write videos and animations whose frames show their own index."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image

_BIT_COUNT = 12
_BAR_WIDTH = 8
_FRAME_HEIGHT = 32
_FRAME_RATE = 10
_SAMPLE_RATE = 8000
_PIXEL_FORMATS_BY_CHANNEL_COUNT = {3: "rgb24", 4: "rgba"}


def make_indexed_frame(index):
    """Return a (32, 96, 3) array with a black or white bar for each of the 12 bits of `index`."""
    bar_values = np.array([255 * (index >> bit & 1) for bit in range(_BIT_COUNT)], np.uint8)
    pixel_row = bar_values.repeat(_BAR_WIDTH)
    return np.tile(pixel_row[None, :, None], (_FRAME_HEIGHT, 1, 3))


def read_frame_index(image):
    """Return the index that `make_indexed_frame` encoded in a PIL image."""
    index = 0
    for bit in range(_BIT_COUNT):
        bar_center = (_BAR_WIDTH * bit + _BAR_WIDTH // 2, _FRAME_HEIGHT // 2)
        if image.getpixel(bar_center)[0] > 127:
            index |= 1 << bit
    return index


def write_video(
    path,
    frames,
    codec="libx264",
    timestamps=None,
    gop_size=10,
    audio_seconds=0,
    configure_encoder=None,
    **muxer_options,
):
    """Write a video of ten frames per second, and return `path`.

    Args:
        path: The output file, whose suffix selects the container.
        frames: RGB or RGBA arrays. If it is empty, the file has no video stream.
        codec: The name of FFmpeg's encoder.
        timestamps: Each frame's presentation time in tenths of a second. Defaults to its index.
        gop_size: The maximum distance between keyframes.
        audio_seconds: The duration of a silent audio stream, or 0 for none.
        configure_encoder: Called with the codec context before the first frame is encoded.
        **muxer_options: Options of FFmpeg's muxer.
    """
    with av.open(str(path), "w", options=muxer_options) as container:
        if frames:
            encoder_options = {"g": str(gop_size), "threads": "1"}
            stream = container.add_stream(codec, _FRAME_RATE, options=encoder_options)
            stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
            if configure_encoder:
                configure_encoder(stream.codec_context)
        if audio_seconds:
            _add_silent_audio(container, audio_seconds)
        for timestamp, pixels in zip(timestamps or range(len(frames)), frames, strict=True):
            pixel_format = _PIXEL_FORMATS_BY_CHANNEL_COUNT[pixels.shape[2]]
            frame = av.VideoFrame.from_ndarray(pixels, pixel_format)
            frame.pts = timestamp
            frame.time_base = Fraction(1, _FRAME_RATE)
            container.mux(stream.encode(frame))
        if frames:
            container.mux(stream.encode())
    return path


def _add_silent_audio(container, seconds):
    """Add an AAC stream of `seconds` of silence to `container`."""
    stream = container.add_stream("aac", _SAMPLE_RATE, layout="mono")
    samples = np.zeros((1, _SAMPLE_RATE * seconds), np.float32)
    frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
    frame.sample_rate = _SAMPLE_RATE
    frame.pts = 0
    container.mux([*stream.encode(frame), *stream.encode()])


def write_indexed_video(path, frame_count, **options):
    """Write a video whose frames show their index, with the `options` of `write_video`."""
    frames = [make_indexed_frame(index) for index in range(frame_count)]
    return write_video(path, frames, **options)


def write_animation(path, frames, duration_ms, **save_options):
    """Write a lossless animation, with one `duration_ms` for all frames or a list of them."""
    first_image, *other_images = map(Image.fromarray, frames)
    first_image.save(
        path,
        save_all=True,
        append_images=other_images,
        duration=duration_ms,
        lossless=True,
        **save_options,
    )
    return path


def write_indexed_animation(path, frame_count, duration_ms=100):
    """Write an animation whose frames show their index, and return `path`."""
    return write_animation(path, map(make_indexed_frame, range(frame_count)), duration_ms)
