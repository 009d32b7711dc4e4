"""Write inputs for `cois predict`, and read its output."""

import csv
from pathlib import Path

from cois_lightning.cli import main
from tests.helpers.images import make_photo


def write_numbered_photos(directory, count):
    """Create `directory` with the small images `1.png` to `{count}.png`."""
    Path(directory).mkdir(parents=True)
    for number in range(1, count + 1):
        make_photo(number, 60, 40).save(Path(directory, f"{number}.png"))


def enter_photo_project(directory, monkeypatch):
    """Make `directory` the working directory, with an empty cache and 12 images in `photos/`.

    Returns:
        The relative paths of the images, sorted.
    """
    monkeypatch.chdir(directory)
    monkeypatch.setenv("COIS_CACHE", str(directory / "cache"))
    Path("photos").mkdir()
    for seed in range(12):
        make_photo(seed, 80, 60).save(f"photos/{seed:02}.png")
    return sorted(map(str, Path("photos").iterdir()))


def read_csv_rows(path):
    """Return the rows of a CSV file, as dictionaries."""
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def capture_predict_rows(capsys, *args):
    """Run `cois predict`, assert that it succeeds, and return the CSV rows that it prints."""
    capsys.readouterr()
    assert main(["predict", *map(str, args)]) == 0
    return list(csv.DictReader(capsys.readouterr().out.splitlines()))
