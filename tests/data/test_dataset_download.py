"""Downloading and verifying datasets, against a loopback server."""

import hashlib
import shutil
from dataclasses import replace

import pytest

from cois_lightning.cli import main
from cois_lightning.data.datasets import download, twitter, voc
from cois_lightning.errors import UserError
from tests.helpers.dataset_files import write_file, write_images, write_you_dataset

EXTRA_FILE_TEXT = "not part of the dataset"


@pytest.fixture
def data_root(tmp_path, monkeypatch):
    """The directory that COIS_DATA names, which does not exist yet."""
    monkeypatch.setenv("COIS_DATA", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def served_archive(tmp_path, server, data_root, monkeypatch):
    """The ZIP file of a mock you1269 mirror, which has the extra file notes.md."""
    served_directory, url = server
    source_directory = tmp_path / "archive" / "repository-abc"
    write_you_dataset(source_directory)
    write_file(source_directory / "notes.md", EXTRA_FILE_TEXT)
    shutil.make_archive(served_directory / "data", "zip", source_directory.parent)
    digest = download.YOU1269.hash_directory(source_directory)
    mirror = replace(download.YOU1269, url=f"{url}/data.zip", digest=digest)
    monkeypatch.setattr(download, "YOU1269", mirror)
    return served_directory / "data.zip"


def test_missing_dataset_is_downloaded_once(served_archive, data_root, capsys):
    assert len(twitter.load_you().images) == 6
    assert "100%" in capsys.readouterr().err
    entry_names = sorted(path.name for path in (data_root / "you1269").iterdir())
    assert entry_names == ["ground_truth", "images"]
    served_archive.unlink()
    assert main(["data", "fetch", "twitter2"]) == 0


@pytest.mark.parametrize("failure", ["missing", "truncated", "digest_mismatch"])
def test_failed_download_reports_destination_and_leaves_no_files(
    served_archive, data_root, monkeypatch, capsys, failure
):
    if failure == "missing":
        served_archive.unlink()
    elif failure == "truncated":
        served_archive.write_bytes(served_archive.read_bytes()[:900])
    else:
        monkeypatch.setattr(download, "YOU1269", replace(download.YOU1269, digest="0"))
    assert main(["data", "fetch", "you1269"]) == 2
    assert f"in {data_root / 'you1269'}" in capsys.readouterr().err
    assert list(data_root.glob("*")) == []


@pytest.mark.usefixtures("served_archive")
def test_modified_dataset_is_rejected_unless_root_is_explicit():
    root = twitter.load_you().root
    write_file(root / "images/.DS_Store", "")
    assert twitter.load_you().root == root
    write_images(root, {"images/a.jpg": 9})
    with pytest.raises(UserError, match="differ from the published"):
        twitter.load_you()
    assert len(twitter.load_you(str(root)).images) == 6


@pytest.mark.usefixtures("served_archive")
def test_anp_list_is_located_in_archive_by_sha256(data_root, monkeypatch):
    sha256 = hashlib.sha256(EXTRA_FILE_TEXT.encode()).hexdigest()
    mirror = download.FileMirror("anp/notes.md", download.YOU1269.url, sha256)
    monkeypatch.setattr(download, "PAIR_LISTS", {"sentibank": mirror})
    with pytest.raises(UserError, match="lacks the published file"):
        replace(mirror, digest="0").fetch_file()
    assert main(["data", "fetch", "anp"]) == 0
    assert (data_root / "anp/notes.md").read_text() == EXTRA_FILE_TEXT


@pytest.mark.usefixtures("data_root")
def test_voc_is_downloaded_through_torchvision(tmp_path, server, monkeypatch):
    from torchvision.datasets.utils import calculate_md5
    from torchvision.datasets.voc import DATASET_YEAR_DICT

    served_directory, url = server
    for year_key, split_name in (("2007", "trainval"), ("2007-test", "test")):
        voc_directory = tmp_path / split_name / "VOCdevkit" / "VOC2007"
        write_file(voc_directory / f"ImageSets/Main/{split_name}.txt", f"{split_name}\n")
        write_file(voc_directory / f"JPEGImages/{split_name}.jpg", "")
        archive_path = shutil.make_archive(tmp_path / split_name, "tar", tmp_path / split_name)
        entry = {
            "url": f"{url}/{split_name}.tar",
            "filename": f"{split_name}.tar",
            "md5": calculate_md5(archive_path),
        }
        monkeypatch.setitem(DATASET_YEAR_DICT, year_key, DATASET_YEAR_DICT[year_key] | entry)

    shutil.copy(tmp_path / "trainval.tar", served_directory)
    for _ in range(2):  # the second call must not accept the first one's partial download
        with pytest.raises(UserError, match="Can't download voc2007"):
            voc.load_voc2007()

    shutil.copy(tmp_path / "test.tar", served_directory)
    dataset = voc.load_voc2007()
    assert dataset.published_folds() == [(["JPEGImages/trainval.jpg"], ["JPEGImages/test.jpg"])]
    assert voc.load_voc2007(str(dataset.root.parent)).images == dataset.images
