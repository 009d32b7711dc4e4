"""An image that fails to decode gets an error, and prediction and training continue."""

import csv

import pytest
from PIL import Image, ImageFile

from cois_lightning import load
from cois_lightning.cli import main
from tests.helpers.exif import SIGNED_GPS_EXIF
from tests.helpers.images import make_photo
from tests.helpers.training import train_run


@pytest.fixture
def failing_bmp_decoder(monkeypatch):
    """Pillow raises `KeyError` when it decodes the pixels of a BMP file."""
    load_pixels = ImageFile.ImageFile.load

    def load_unless_bmp(image):
        if image.format == "BMP":
            raise KeyError
        return load_pixels(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", load_unless_bmp)


def test_predict_reports_decoder_exception_in_error_column(
    small_run, tmp_path, capsys, failing_bmp_decoder
):
    make_photo(0).save(tmp_path / "a.bmp")
    make_photo(0).save(tmp_path / "b.png")
    capsys.readouterr()
    assert main(["predict", str(tmp_path), "--model", str(small_run.directory)]) == 0
    errors = [row["error"] for row in csv.DictReader(capsys.readouterr().out.splitlines())]
    assert errors == [f"{tmp_path / 'a.bmp'} can't be read as an image: KeyError", ""]


def test_undecodable_pil_image_gets_error_prediction(small_run, tmp_path, failing_bmp_decoder):
    make_photo(0).save(tmp_path / "a.bmp")
    with Image.open(tmp_path / "a.bmp") as image:
        predictions = load(small_run.directory).predict([image, make_photo(0)])
    assert [bool(prediction.error) for prediction in predictions] == [True, False]


@pytest.mark.slow
def test_training_excludes_undecodable_image(tmp_path, failing_bmp_decoder):
    root = tmp_path / "images"
    for index in range(20):
        directory = root / ("negative", "positive")[index % 2]
        directory.mkdir(parents=True, exist_ok=True)
        make_photo(index).save(directory / f"{index}.jpg", exif=SIGNED_GPS_EXIF)
    make_photo(20).save(root / "positive/a.bmp")
    overrides = ("model=probe", "encoder=tiny", "data=folder", f"data.root={root}", "logger=none")
    run = train_run(tmp_path / "run", base=overrides)
    assert [row["image"] for row in run.read_table("left_out.csv")] == ["positive/a.bmp"]


def test_leading_tilde_in_file_name_is_not_expanded(small_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_photo(0).save("~1.jpg")
    prediction = next(load(small_run.directory).iter_predictions(["~1.jpg"]))
    assert prediction.error is None
