"""Sampling frames from videos and animations."""

import os
import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from cois_lightning.data import video_io
from cois_lightning.data.video_io import is_video_or_animation, sample_frames
from cois_lightning.errors import UserError
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.videos import (
    make_indexed_frame,
    read_frame_index,
    write_animation,
    write_indexed_animation,
    write_indexed_video,
    write_video,
)

# A (32, 64, 3) frame with a different color in each quadrant.
QUADRANT_FRAME = np.kron(
    np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (255, 255, 255)]], np.uint8),
    np.ones((16, 32, 1), np.uint8),
)
DISCONTINUOUS_FLAGS = "frag_keyframe+empty_moov+frag_discont"
VIDEO_SUFFIXES = (".mp4", ".mkv")


def compute_color_error(image, expected):
    """Return the largest of the channels' median absolute differences from `expected`."""
    differences = np.abs(np.asarray(image, int) - expected)
    return np.median(differences, axis=(0, 1)).max()


def sample_first_frame(path):
    """Return the first image that `sample_frames` yields."""
    _, image = next(sample_frames(path))
    return image


def count_sampled_frames(path):
    """Return the number of frames that `sample_frames` yields."""
    return len(list(sample_frames(path)))


@pytest.mark.parametrize(
    ("file_name", "options"),
    [
        ("a.mp4", {}),
        ("a.mov", {"gop_size": 500}),
        ("fragments.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.webm", {"codec": "libvpx-vp9"}),
        ("no duration.webm", {"codec": "libvpx", "live": "1"}),
        ("longer audio.mkv", {"audio_seconds": 30}),
        ("longer audio.mp4", {"audio_seconds": 30}),
        ("late start.mkv", {"timestamps": range(50, 162)}),
    ],
)
def test_video_is_sampled_at_uniform_intervals(tmp_path, file_name, options):
    path = write_indexed_video(tmp_path / file_name, 112, **options)
    actual = list(sample_frames(path))
    assert is_video_or_animation(path)
    assert {image.mode for _, image in actual} == {"RGB"}
    assert [time for time, _ in actual] == pytest.approx(np.arange(0.35, 11.2, 0.7), abs=0.01)
    assert [read_frame_index(image) for _, image in actual] == list(range(3, 112, 7))


@pytest.mark.parametrize("first_timestamp", [0, 30, 1000])
@pytest.mark.parametrize(
    ("file_name", "options"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"movflags": DISCONTINUOUS_FLAGS, "use_editlist": "0"}),
        ("a.mp4", {"movflags": DISCONTINUOUS_FLAGS, "use_editlist": "0", "gop_size": 500}),
        ("a.mp4", {"movflags": DISCONTINUOUS_FLAGS, "use_editlist": "0", "audio_seconds": 30}),
        ("a.mp4", {"movflags": "frag_keyframe", "use_editlist": "1"}),
        ("a.mp4", {"movflags": "dash+frag_keyframe+global_sidx+frag_discont"}),
        ("a.mov", {"movflags": DISCONTINUOUS_FLAGS}),
        ("a.mkv", {"audio_seconds": 30}),
        ("a.mkv", {"audio_seconds": 30, "live": "1"}),
        ("a.webm", {"codec": "libvpx"}),
        ("a.webm", {"codec": "libvpx", "live": "1"}),
    ],
)
def test_sampling_is_independent_of_start_time(tmp_path, file_name, options, first_timestamp):
    timestamps = range(first_timestamp, first_timestamp + 112)
    path = write_indexed_video(
        tmp_path / file_name, 112, timestamps=timestamps, avoid_negative_ts="disabled", **options
    )
    actual = list(sample_frames(path))
    assert [time for time, _ in actual] == pytest.approx(np.arange(0.35, 11.2, 0.7), abs=0.01)
    assert [read_frame_index(image) for _, image in actual] == list(range(3, 112, 7))


def test_frames_excluded_by_edit_list_are_not_sampled(tmp_path):
    path = write_indexed_video(tmp_path / "a.mp4", 137, timestamps=range(-25, 112), gop_size=50)
    assert [read_frame_index(image) for _, image in sample_frames(path)] == list(range(28, 137, 7))


def test_truncated_dash_segment_is_rejected(tmp_path):
    path = write_indexed_video(tmp_path / "a.mp4", 30, movflags="dash+frag_keyframe+skip_trailer")
    content = path.read_bytes()
    segment_offset = content.index(b"sidx") - 4
    segment_type_box = b"\0\0\0\x10stypmsdh\0\0\0\0"
    path.write_bytes(content[:segment_offset] + segment_type_box + content[segment_offset:-50])
    with pytest.raises(UserError, match="truncated"):
        list(sample_frames(path))


@pytest.mark.parametrize("seed", range(12))
def test_variable_frame_rate_samples_match_their_timestamps(tmp_path, seed):
    rng = np.random.default_rng(seed)
    frame_count, max_frames, gop_size = map(int, rng.integers(1, (90, 20, 40)))
    frame_durations = rng.choice([1, 1, 2, 15], frame_count - 1)
    timestamps = [0, *np.cumsum(frame_durations).tolist()]
    path = tmp_path / f"a{VIDEO_SUFFIXES[seed % 2]}"
    write_indexed_video(path, frame_count, timestamps=timestamps, gop_size=gop_size)

    actual = list(sample_frames(path, max_frames))
    assert min(max_frames, 4) <= len(actual) <= max_frames
    for time, image in actual:
        # A time on the boundary between two frames may select either.
        bounds = [10 * time - 0.02, 10 * time + 0.02]
        expected_indices = np.searchsorted(timestamps, bounds, "right") - 1
        assert read_frame_index(image) in expected_indices


@pytest.mark.parametrize(("frame_count", "expected"), [(1, 4), (10, 4), (30, 6), (200, 16)])
def test_sample_count_grows_with_duration(tmp_path, frame_count, expected):
    path = write_indexed_video(tmp_path / "a.mp4", frame_count)
    assert count_sampled_frames(path) == expected


@pytest.mark.parametrize(
    ("file_name", "gop_size", "max_decoded_count"),
    [("a.mp4", 10, 200), ("a.mkv", 10, 200), ("a.mp4", 9999, 1500)],
)
def test_long_video_decodes_only_required_frames_once(
    tmp_path, monkeypatch, file_name, gop_size, max_decoded_count
):
    decoded_timestamps = []
    iter_decoded_frames = video_io._iter_decoded_frames

    def record_decoded_frames(stream):
        for frame in iter_decoded_frames(stream):
            decoded_timestamps.append(frame.pts)
            yield frame

    def disable_scene_detection(encoder):
        encoder.options |= {"sc_threshold": "0"}

    monkeypatch.setattr(video_io, "_iter_decoded_frames", record_decoded_frames)
    path = write_indexed_video(
        tmp_path / file_name, 1500, gop_size=gop_size, configure_encoder=disable_scene_detection
    )
    assert count_sampled_frames(path) == 16
    assert len(set(decoded_timestamps)) == len(decoded_timestamps)
    assert len(decoded_timestamps) <= max_decoded_count


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".png"])
@pytest.mark.parametrize("seed", range(4))
def test_animation_is_sampled_by_time(tmp_path, suffix, seed):
    frame_count = 2 + 5 * seed
    durations_ms = np.random.default_rng(seed).choice([20, 70, 300, 1500], frame_count).tolist()
    path = write_indexed_animation(tmp_path / f"a{suffix}", frame_count, durations_ms)
    index_by_millisecond = np.repeat(range(frame_count), durations_ms)

    times, images = zip(*sample_frames(path), strict=True)
    assert is_video_or_animation(path)
    assert 4 <= len(images) <= 16
    assert times[0] + times[-1] == pytest.approx(sum(durations_ms) / 1000)
    expected_indices = [index_by_millisecond[int(1000 * time)] for time in times]
    assert [read_frame_index(image) for image in images] == expected_indices


def test_gif_frame_without_duration_lasts_100_ms(tmp_path):
    path = write_indexed_animation(tmp_path / "a.gif", 4, duration_ms=0)
    actual = [(round(time, 2), read_frame_index(image)) for time, image in sample_frames(path)]
    assert actual == [(0.05, 0), (0.15, 1), (0.25, 2), (0.35, 3)]


def test_apng_default_image_is_not_sampled(tmp_path):
    frames = map(make_indexed_frame, (9, 1, 2))
    path = write_animation(tmp_path / "a.png", frames, 100, default_image=True)
    assert [read_frame_index(image) for _, image in sample_frames(path)] == [1, 1, 2, 2]


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_display_matrix_is_applied(tmp_path, quarter_turns, is_mirrored):
    path = write_video(tmp_path / "a.mp4", [QUADRANT_FRAME] * 3)
    # The QuickTime track header's matrix: a clockwise rotation, then a horizontal flip.
    cos, sin = [(1, 0), (0, 1), (-1, 0), (0, -1)][quarter_turns]
    x_sign = -1 if is_mirrored else 1
    matrix = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 2**14]]) * [x_sign, 1, 1]
    content = bytearray(path.read_bytes())
    matrix_offset = content.index(b"tkhd") + 44
    content[matrix_offset : matrix_offset + 36] = (matrix * 2**16).astype(">i4").tobytes()
    path.write_bytes(content)

    expected = np.rot90(QUADRANT_FRAME, -quarter_turns)[:, ::x_sign]
    actual = sample_first_frame(path)
    assert np.abs(np.asarray(actual, int) - expected).mean() < 12
    if not is_mirrored:
        _, opencv_frame = cv2.VideoCapture(str(path)).read()
        assert compute_color_error(actual, opencv_frame[..., ::-1]) <= 12


def test_sample_aspect_ratio_is_applied(tmp_path):
    def set_aspect_ratio(encoder):
        encoder.sample_aspect_ratio = Fraction(3, 2)

    path = write_video(tmp_path / "a.mp4", [QUADRANT_FRAME], configure_encoder=set_aspect_ratio)
    assert sample_first_frame(path).size == (96, 32)


def convert_to_yuv(color, red_weight, blue_weight, is_full_range):
    """Return the Y, U and V of an RGB `color`, given the luma weights of the color space."""
    red, green, blue = color
    y = red_weight * red + (1 - red_weight - blue_weight) * green + blue_weight * blue
    u = (blue - y) / (2 - 2 * blue_weight)
    v = (red - y) / (2 - 2 * red_weight)
    if is_full_range:
        return [y, 128 + u, 128 + v]
    return [16 + y * 219 / 255, 128 + u * 224 / 255, 128 + v * 224 / 255]


@pytest.mark.parametrize("codec", ["libx264", "libvpx-vp9"])
@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize(
    ("color_space", "red_weight", "blue_weight"),
    [
        pytest.param(1, 0.2126, 0.0722, id="bt709"),
        pytest.param(6, 0.299, 0.114, id="bt601"),
        pytest.param(9, 0.2627, 0.0593, id="bt2020"),
    ],
)
def test_color_range_and_color_space_are_applied(
    tmp_path, codec, is_full_range, color_space, red_weight, blue_weight
):
    expected = np.array([220, 40, 20])
    yuv = convert_to_yuv(expected, red_weight, blue_weight, is_full_range)
    planes = np.repeat(np.round(yuv), [1024, 256, 256]).astype(np.uint8).reshape(48, 32)
    path = tmp_path / "a.mkv"
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 10, width=32, height=32)
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        for target in (stream.codec_context, frame):
            target.color_range = 2 if is_full_range else 1
            target.colorspace = color_space
        if color_space == 9:  # BT.2020 primaries and HLG transfer, as in a phone's HDR video
            stream.codec_context.color_primaries = 9
            stream.codec_context.color_trc = 18
        container.mux([*stream.encode(frame), *stream.encode()])
    assert compute_color_error(sample_first_frame(path), expected) <= 4


@pytest.mark.parametrize(
    ("file_name", "codec", "pixel_format"),
    [
        ("a.gif", None, None),
        ("a.webp", None, None),
        ("a.png", None, None),
        ("a.mov", "qtrle", "argb"),
        ("a.webm", "libvpx-vp9", "yuva420p"),
    ],
)
def test_transparent_pixels_become_white(tmp_path, file_name, codec, pixel_format):
    def set_pixel_format(encoder):
        encoder.pix_fmt = pixel_format

    frames = [np.zeros((32, 64, 4), np.uint8) for _ in range(2)]
    frames[0][:, :16] = (200, 0, 0, 255)
    frames[1][:, :16] = (0, 0, 200, 255)
    path = tmp_path / file_name
    if codec:
        write_video(path, frames, codec, configure_encoder=set_pixel_format)
    else:
        write_animation(path, frames, 100)

    images = [image for _, image in sample_frames(path)]
    for image, opaque_color in ((images[0], (200, 0, 0)), (images[-1], (0, 0, 200))):
        assert compute_color_error(image.crop((0, 0, 16, 32)), opaque_color) <= 12
        assert compute_color_error(image, 255) <= 12


def test_still_images_are_detected_by_content_without_importing_av(tmp_path):
    image = Image.fromarray(QUADRANT_FRAME)
    for image_format in ("JPEG", "PNG", "GIF", "WEBP", "AVIF"):
        image.save(tmp_path / f"{image_format}.mp4", image_format)
    for image_format in ("TIFF", "MPO"):
        path = tmp_path / image_format
        image.save(path, image_format, save_all=True, append_images=[image.rotate(180)])
    shutil.copy(FIXTURES_DIRECTORY / "halves.heic", tmp_path)
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "directory.mp4").mkdir()
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe.mp4")
    script = """
import sys
from pathlib import Path
from cois_lightning.data.video_io import is_video_or_animation

for path in [*Path(sys.argv[1]).iterdir(), Path("missing.mp4")]:
    assert not is_video_or_animation(path), path
assert "av" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=60)


def test_video_with_image_suffix_is_detected(tmp_path):
    path = write_indexed_video(tmp_path / "a.mp4", 3).rename(tmp_path / "video.jpg")
    assert is_video_or_animation(path)


@pytest.mark.parametrize("retained_fraction", [0.12, 0.63, 0.98])
@pytest.mark.parametrize(
    "file_name", ["a.mp4", "faststart.mp4", "a.mkv", "a.gif", "a.webp", "a.png"]
)
def test_truncated_file_is_rejected(tmp_path, file_name, retained_fraction):
    frames = list(np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), np.uint8))
    path = tmp_path / file_name
    if path.suffix in VIDEO_SUFFIXES:
        muxer_options = {"movflags": "faststart"} if path.stem == "faststart" else {}
        write_video(path, frames, **muxer_options)
        expected_message = "truncated"
    else:
        write_animation(path, frames, 100)
        expected_message = file_name
    content = path.read_bytes()
    path.write_bytes(content[: int(retained_fraction * len(content))])
    with pytest.raises(UserError, match=expected_message):
        list(sample_frames(path))


@pytest.mark.parametrize("file_name", ["a.mp4", "a.mkv", "a.gif", "a.webp", "a.png"])
def test_corrupt_file_yields_frames_or_raises_user_error(tmp_path, file_name):
    path = tmp_path / file_name
    if path.suffix in VIDEO_SUFFIXES:
        write_indexed_video(path, 30)
    else:
        write_indexed_animation(path, 9)
    original = np.frombuffer(path.read_bytes(), np.uint8)
    rng = np.random.default_rng(0)
    for _ in range(60):
        new_values = rng.integers(256, size=4)
        offsets = rng.integers(len(original), size=4)
        corrupt = original.copy()
        corrupt[offsets] = new_values
        path.write_bytes(corrupt.tobytes())
        try:
            if is_video_or_animation(path):
                assert 4 <= count_sampled_frames(path) <= 16
        except UserError as error:
            assert file_name in str(error)


def test_audio_only_file_is_rejected(tmp_path):
    path = write_video(tmp_path / "a.mp4", [], audio_seconds=1)
    with pytest.raises(UserError, match="no video stream"):
        list(sample_frames(path))


def test_non_utf8_metadata_and_trailing_bytes_are_ignored(tmp_path):
    path = write_indexed_video(tmp_path / "a.mp4", 20)
    content = path.read_bytes().replace(b"Lavf", b"\xe9t\xe9 ")
    path.write_bytes(content + b"a phone's own data")
    assert count_sampled_frames(path) == 4


def test_files_above_pixel_limit_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(video_io, "_MAX_VIDEO_PIXELS", 3000)
    monkeypatch.setattr(video_io, "_MAX_ANIMATION_PIXELS", 9000)
    for path in (
        write_indexed_video(tmp_path / "a.mp4", 3),
        write_indexed_video(tmp_path / "a.webm", 3, codec="libvpx-vp9"),
        write_indexed_animation(tmp_path / "a.gif", 3),
    ):
        with pytest.raises(UserError, match="Scale it down"):
            list(sample_frames(path))


@pytest.mark.parametrize("prefix", [b"", b"\0\0\0\x08free"])
@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.mp4\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.mp4\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlist_is_rejected(tmp_path, monkeypatch, prefix, playlist):
    monkeypatch.chdir(tmp_path)
    write_indexed_video(tmp_path / "other.mp4", 10)
    path = tmp_path / "list.mp4"
    path.write_bytes(prefix + playlist.encode())
    with pytest.raises(UserError):
        list(sample_frames(path))


def test_file_name_is_not_parsed_as_ffmpeg_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file_name = "%d.mp4" if os.name == "nt" else "concat:other.mp4"
    write_indexed_video(tmp_path / "a.mp4", 10).rename(file_name)
    assert count_sampled_frames(Path(file_name)) == 4
