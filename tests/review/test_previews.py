"""Every scored file is served as a size-limited, upright JPEG without metadata."""

import io
import shutil

import pytest
from PIL import ExifTags, Image

from cois_lightning.review.previews import encode_jpeg, render_preview
from tests.helpers.exif import make_orientation_exif
from tests.helpers.images import make_photo
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.review import (
    create_client,
    decode_image,
    make_error_row,
    make_scored_rows,
    write_scores,
)
from tests.helpers.videos import write_indexed_video

READABLE_NAMES = ["halves.heic", "large.png", "rotated.jpg", "video.mp4"]
UNAVAILABLE_NAMES = ["missing.jpg", "text.jpg", "unscored.png"]
FILE_NAMES = [*READABLE_NAMES, *UNAVAILABLE_NAMES]
PRIVATE_TEXT = "private"


@pytest.fixture(scope="module")
def responses(tmp_path_factory):
    """The response to a request for each file's image, by file name, and for an invalid row."""
    directory = tmp_path_factory.mktemp("previews")
    rows = make_scored_rows(len(FILE_NAMES))
    for row, file_name in zip(rows, FILE_NAMES, strict=True):
        row["image"] = file_name
    rows[-1] = make_error_row(rows[-1])
    client = create_client(write_scores(directory / "scored.csv", rows))

    shutil.copy(FIXTURES_DIRECTORY / "halves.heic", directory)
    Image.new("1", (6000, 3000)).save(directory / "large.png")
    exif = make_orientation_exif(6)
    exif[ExifTags.Base.Artist] = PRIVATE_TEXT
    make_photo(0, 80, 40).save(directory / "rotated.jpg", exif=exif, comment=PRIVATE_TEXT)
    write_indexed_video(directory / "video.mp4", 100)
    (directory / "text.jpg").write_text(PRIVATE_TEXT)
    make_photo(0).save(directory / "unscored.png")
    keys = [*FILE_NAMES, "out of range"]
    return {key: client.get(f"rows/{index}/images/0") for index, key in enumerate(keys)}


@pytest.mark.parametrize("file_name", READABLE_NAMES)
def test_readable_file_is_served_as_jpeg(responses, file_name):
    assert responses[file_name].status_code == 200
    assert decode_image(responses[file_name]).format == "JPEG"


@pytest.mark.parametrize("file_name", UNAVAILABLE_NAMES)
def test_unreadable_or_unscored_file_returns_400(responses, file_name):
    assert responses[file_name].status_code == 400


def test_row_index_out_of_range_returns_404(responses):
    assert responses["out of range"].status_code == 404


def test_responses_contain_no_metadata_or_raw_content(responses):
    for key, response in responses.items():
        assert PRIVATE_TEXT.encode() not in response.content, key


def test_large_image_is_downscaled(responses):
    assert decode_image(responses["large.png"]).size == (1400, 700)


def test_exif_orientation_is_applied(responses):
    assert decode_image(responses["rotated.jpg"]).size == (40, 80)


def test_video_preview_is_grid_of_frames(responses):
    image = decode_image(responses["video.mp4"])
    assert image.width / image.height == pytest.approx(4 * 96 / (3 * 32), rel=0.05)


@pytest.mark.parametrize(("size", "expected"), [((5000, 1), (200, 1)), ((1, 5000), (1, 200))])
def test_preview_of_very_narrow_image_is_at_least_one_pixel_wide(tmp_path, size, expected):
    Image.new("RGB", size).save(tmp_path / "a.png")
    content = encode_jpeg(render_preview(tmp_path / "a.png", 200))
    assert Image.open(io.BytesIO(content)).size == expected
