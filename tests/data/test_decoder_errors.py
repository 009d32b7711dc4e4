"""Decoders raise only `UserError` for a malformed file, and accept unusual metadata."""

import io
import random
from contextlib import suppress

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from cois_lightning.data import video_io
from cois_lightning.data.image_io import inspect_image, read_image
from cois_lightning.data.video_io import is_video_or_animation, sample_frames
from cois_lightning.errors import UserError
from cois_lightning.inference.inputs import snapshot_input
from cois_lightning.review.previews import encode_jpeg, render_preview
from cois_lightning.runs.thumbnails import encode_jpeg_base64
from tests.helpers.exif import SIGNED_GPS_EXIF, make_orientation_exif
from tests.helpers.images import make_photo
from tests.helpers.videos import write_indexed_video

STILL_NAMES = [
    f"still.{suffix}"
    for suffix in "jpg png gif webp avif heic bmp tif jp2 ppm ico tga pcx qoi dds".split()  # noqa: SIM905
]
ANIMATION_NAMES = [f"animation.{suffix}" for suffix in ("gif", "png", "webp", "avif", "mpo", "tif")]
VIDEO_OPTIONS = {
    "video.mp4": {},
    "fragmented.mp4": {"movflags": "frag_keyframe+empty_moov"},
    "video.mkv": {},
    "video.webm": {"codec": "libvpx"},
}
SAMPLE_NAMES = [*STILL_NAMES, *ANIMATION_NAMES, *VIDEO_OPTIONS]


def write_sample(path):
    """Write a small valid file, with EXIF and a color profile if its format stores them."""
    if path.name in VIDEO_OPTIONS:
        write_indexed_video(path, 20, **VIDEO_OPTIONS[path.name])
        return
    exif = make_orientation_exif(6)
    exif[ExifTags.Base.Make] = "camera"
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace("sRGB".encode("utf-16-be"), "wide".encode("utf-16-be"))
    options = {"exif": exif.tobytes(), "icc_profile": profile}
    if path.name in ANIMATION_NAMES:
        options |= {"save_all": True, "append_images": [make_photo(1, 24, 16)], "duration": 100}
    make_photo(0, 24, 16).save(path, **options)


def make_mutated_bytes(content, rng):
    """Return `content` with a few random bytes replaced, and sometimes truncated."""
    mutated = bytearray(content)
    for _ in range(rng.choice([1, 2, 8])):
        prefix_length = rng.choice([64, 400, len(mutated)])  # favors the header
        index = rng.randrange(min(len(mutated), prefix_length))
        mutated[index] = rng.choice([0, 1, 255, rng.randrange(256)])
    if rng.random() < 0.2:
        del mutated[rng.randrange(len(mutated)) :]
    return bytes(mutated)


def decode_with_every_reader(path):
    """Call each function that decodes a file, and suppress only `UserError`."""
    if is_video_or_animation(path):
        with suppress(UserError):
            list(sample_frames(path))
    with suppress(UserError):
        inspect_image(path)
    with suppress(UserError):
        encode_jpeg_base64(read_image(path.read_bytes()).resize((8, 8)))
    with suppress(UserError):
        encode_jpeg(render_preview(path, 200))
    try:
        image = Image.open(path)
    except Exception:  # the caller would have no image to pass
        return
    with image, suppress(UserError):
        snapshot_input(image)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file_name", SAMPLE_NAMES)
def test_mutated_file_is_decoded_or_raises_user_error(tmp_path, monkeypatch, file_name):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100_000)  # mutated sizes are slow to allocate
    path = tmp_path / file_name
    write_sample(path)
    content = path.read_bytes()
    rng = random.Random(file_name)
    for _ in range(25):
        path.write_bytes(make_mutated_bytes(content, rng))
        decode_with_every_reader(path)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_orientation_matches_exif_transpose(tmp_path, image_format, orientation):
    path = tmp_path / "image"
    exif = make_orientation_exif(orientation)
    make_photo(0, 48, 32).save(path, image_format, exif=exif.tobytes())
    with Image.open(path) as image:
        expected = ImageOps.exif_transpose(image)
    assert np.array_equal(read_image(path), expected)
    image_info = inspect_image(path)
    assert (image_info.width, image_info.height) == expected.size
    with Image.open(path) as image:
        assert np.array_equal(snapshot_input(image), expected)


@pytest.mark.parametrize("file_name", ["a.jpg", "a.png", "a.webp"])
def test_image_with_mistyped_exif_tag_is_rotated(tmp_path, file_name):
    path = tmp_path / file_name
    make_photo(0).save(path, exif=SIGNED_GPS_EXIF)
    with Image.open(path) as image:
        expected = np.rot90(image, -1)
        assert np.array_equal(snapshot_input(image), expected)
    assert np.array_equal(read_image(path), expected)
    assert np.array_equal(snapshot_input(read_image(path)), expected)  # not rotated twice


def test_animation_with_mistyped_exif_tag_is_rotated(tmp_path):
    path = tmp_path / "a.webp"
    make_photo(0).save(path, save_all=True, append_images=[make_photo(1)], exif=SIGNED_GPS_EXIF)
    assert {image.size for _, image in sample_frames(path)} == {(240, 320)}


@pytest.mark.parametrize("exif", [b"Exif\0\0not a TIFF header", b"Exif\0\0II*\0"])
@pytest.mark.parametrize("file_name", ["a.jpg", "a.png", "a.webp"])
def test_invalid_exif_is_ignored(tmp_path, file_name, exif):
    make_photo(0).save(tmp_path / file_name, exif=exif)
    assert inspect_image(tmp_path / file_name).width == 320
    assert read_image(tmp_path / file_name).size == (320, 240)


@pytest.mark.parametrize("key", ["icc_profile", "exif", "xmp", "comment", "Raw profile type exif"])
def test_png_text_chunk_with_reserved_key_is_ignored(tmp_path, key):
    text_chunks = PngImagePlugin.PngInfo()
    text_chunks.add_text(key, "\n\n\ntext")
    make_photo(0).save(tmp_path / "a.png", pnginfo=text_chunks)
    image = read_image(tmp_path / "a.png")
    assert np.array_equal(image, make_photo(0))
    assert encode_jpeg_base64(image)


@pytest.mark.slow
def test_heic_is_not_replaced_by_embedded_thumbnail():
    content = io.BytesIO()
    Image.new("RGB", (1400, 1400)).save(content, "HEIF", thumbnails=[700])
    assert read_image(content.getvalue()).size == (1400, 1400)


def test_empty_pil_image_is_rejected():
    with pytest.raises(UserError, match=r"its size is \(0, 5\)"):
        snapshot_input(Image.new("RGB", (0, 5)))


def test_video_decoder_exception_becomes_user_error(tmp_path, monkeypatch):
    monkeypatch.setattr(video_io, "_convert_video_frame", lambda *_: 1 / 0)
    with pytest.raises(UserError, match=r"a\.mp4 can't be read as a video: division by zero"):
        list(sample_frames(write_indexed_video(tmp_path / "a.mp4", 3)))
