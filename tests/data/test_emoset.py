"""The loader of EmoSet."""

import json

import pytest

from cois_lightning.data.datasets.emoset import load_emoset
from tests.helpers.dataset_files import get_labels_by_image, split_images, write_file


@pytest.mark.parametrize("id_cells", [[], ["id"]], ids=["without_id", "with_id"])
def test_emoset_loads_official_split(tmp_path, id_cells):
    root = tmp_path / "EmoSet-118K"
    names_by_split = {}
    for split_name in ("train", "val", "test"):
        names = {emotion: f"image/{emotion}/{split_name}.jpg" for emotion in ("awe", "fear")}
        rows = [[emotion, *id_cells, name, "annotation/x.json"] for emotion, name in names.items()]
        write_file(root / f"{split_name}.json", json.dumps(rows))
        names_by_split[split_name] = list(names.values())
    dataset = load_emoset(str(tmp_path), polarity=True)
    assert dataset.root == root
    assert split_images(dataset, "official") == names_by_split
    labels_by_image = get_labels_by_image(dataset)
    assert [labels_by_image[name] for name in names_by_split["val"]] == ["positive", "negative"]
