"""Decoding still images: formats, orientation, bit depth, transparency and color profiles."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageCms

from cois_lightning.data import decoding, image_io
from cois_lightning.data.image_io import inspect_image, read_image, render_view
from cois_lightning.errors import UserError
from cois_lightning.features import Pixels
from tests.helpers.exif import make_orientation_exif
from tests.helpers.images import make_photo
from tests.helpers.paths import FIXTURES_DIRECTORY

LOSSY_FORMATS = ("JPEG", "WEBP", "AVIF")


def compute_mean_error(actual, expected):
    """Return the mean absolute difference between two images or colors."""
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float)).mean()


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [
        ("JPEG", "CMYK"),
        ("PNG", "RGBA"),
        ("PNG", "P"),
        ("GIF", "P"),
        ("WEBP", "RGB"),
        ("AVIF", "RGB"),
        ("BMP", "RGB"),
        ("TIFF", "RGB"),
    ],
)
def test_format_is_detected_from_content(tmp_path, image_format, mode):
    if mode == "P":
        image = make_photo(0).quantize()
        # The quantization error depends on Pillow's version, so the reference is quantized too.
        palette = np.reshape(image.getpalette(), (-1, 3))
        expected = palette[np.asarray(image)]
    else:
        expected = make_photo(0)
        image = expected.convert(mode)
    image.save(tmp_path / "a.JPG", image_format)

    error = compute_mean_error(read_image(tmp_path / "a.JPG"), expected)
    if image_format in LOSSY_FORMATS:
        assert error < 6
    else:
        assert error == 0


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied(tmp_path, image_format):
    path = tmp_path / "a"
    expected = make_photo(0)
    expected.rotate(90, expand=True).save(path, image_format, exif=make_orientation_exif(6))
    assert compute_mean_error(read_image(path), expected) < 6
    image_info = inspect_image(path)
    assert (image_info.width, image_info.height) == (320, 240)


def test_heic_is_decoded():
    """pillow-heif wrote the fixture, which is red on the left and blue on the right."""
    image = read_image(FIXTURES_DIRECTORY / "halves.heic")
    assert image.size == (64, 32)
    assert compute_mean_error(image.getpixel((8, 16)), (255, 0, 0)) < 6
    assert compute_mean_error(image.getpixel((56, 16)), (0, 0, 255)) < 6


def test_16_bit_image_is_scaled_to_8_bits(tmp_path):
    grayscale = np.asarray(make_photo(0).convert("L"))
    Image.fromarray(grayscale.astype(np.uint16) * 257).save(tmp_path / "a.png")
    actual = np.asarray(read_image(tmp_path / "a.png"))
    assert np.array_equal(actual[..., 0], grayscale)


@pytest.mark.parametrize(
    ("dtype", "scale"), [("f4", 1 / 255), ("f4", 1), ("f4", 257), ("i4", 1), ("i4", 257)]
)
def test_value_range_of_32_bit_image_is_inferred(tmp_path, dtype, scale):
    grayscale = np.asarray(make_photo(0).convert("L"))
    scaled = grayscale.astype(float) * scale
    Image.fromarray(scaled.astype(dtype)).save(tmp_path / "a.tif")
    actual = np.asarray(read_image(tmp_path / "a.tif"))
    assert np.array_equal(actual[..., 0], grayscale)


def test_transparent_pixel_becomes_white(tmp_path):
    Image.new("RGBA", (1, 1), (0, 0, 0, 0)).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("foreground", "expected_background"), [("white", "black"), ("black", "white")]
)
def test_transparent_background_contrasts_with_foreground(
    tmp_path, foreground, expected_background
):
    for stem, background in (("transparent", (0, 0, 0, 0)), ("opaque", expected_background)):
        image = Image.new("RGBA", (40, 40), background)
        image.paste(foreground, (5, 5, 30, 12))
        image.save(tmp_path / f"{stem}.png")
    actual = read_image(tmp_path / "transparent.png")
    expected = read_image(tmp_path / "opaque.png")
    assert compute_mean_error(actual, expected) == 0


def test_letterbox_mask_covers_image_region():
    mask = render_view(make_photo(0, 400, 100), Pixels(64, letterbox=True))[3]
    assert (mask[:16] == 255).all()
    assert (mask[16:] == 0).all()


def test_letterbox_keeps_one_row_of_very_wide_image():
    mask = render_view(make_photo(0, 4000, 1), Pixels(64, letterbox=True))[3]
    assert mask.sum() == 255 * 64


@pytest.mark.parametrize(
    ("file_name", "cause"),
    [
        ("truncated.jpg", "can't be read"),
        ("html.jpg", "can't be read"),
        ("missing.jpg", "is missing"),
    ],
)
def test_error_names_unreadable_file(tmp_path, file_name, cause):
    make_photo(0).save(tmp_path / "valid.jpg")
    content = (tmp_path / "valid.jpg").read_bytes()
    (tmp_path / "truncated.jpg").write_bytes(content[:2000])
    (tmp_path / "html.jpg").write_text("<html>")
    with pytest.raises(UserError, match=f"{file_name} {cause}"):
        read_image(tmp_path / file_name)


def test_image_above_pixel_limit_is_rejected(tmp_path, monkeypatch):
    make_photo(0).save(tmp_path / "a.jpg")
    monkeypatch.setattr(image_io, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(UserError, match="more than 1,000 pixels"):
        inspect_image(tmp_path / "a.jpg")


def test_jpeg_without_end_marker_is_decoded(tmp_path):
    make_photo(0).save(tmp_path / "a.jpg")
    content = (tmp_path / "a.jpg").read_bytes()
    assert compute_mean_error(read_image(content[:-2]), read_image(content)) == 0


def test_jpeg_with_truncated_scan_is_rejected(tmp_path):
    make_photo(0).save(tmp_path / "a.jpg")
    content = (tmp_path / "a.jpg").read_bytes()
    with pytest.raises(UserError, match="can't be read"):
        read_image(content[:-300])


def test_icc_profile_is_applied(tmp_path):
    """The profile is sRGB with its red and blue primaries swapped."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    Image.new("RGB", (4, 4), (200, 90, 10)).save(tmp_path / "a.png", icc_profile=swapped)
    actual = read_image(tmp_path / "a.png").getpixel((0, 0))
    assert compute_mean_error(actual, (10, 90, 200)) < 2


def test_large_images_are_decoded_serially_and_downscaled(tmp_path, monkeypatch):
    reserved_totals = []
    to_rgb = image_io.to_rgb

    def record_reserved_pixels(image):
        time.sleep(0.02)  # lets the other threads try to reserve pixels
        reserved_totals.append(sum(image_io._reserved_pixel_counts))
        return to_rgb(image)

    make_photo(0).save(tmp_path / "a.png")
    monkeypatch.setattr(image_io, "MAX_IMAGE_PIXELS", 100_000)
    monkeypatch.setattr(decoding, "_MIN_REDUCED_PIXELS", 4000)
    monkeypatch.setattr(image_io, "to_rgb", record_reserved_pixels)
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(read_image, [tmp_path / "a.png"] * 4))
    assert {image.size for image in images} == {(80, 60)}
    assert reserved_totals == [320 * 240] * 4
