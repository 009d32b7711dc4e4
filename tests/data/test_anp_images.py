"""The dataset with one directory for each adjective-noun pair."""

import pytest

from cois_lightning.data.datasets.anp_images import load_anp_images
from cois_lightning.errors import UserError
from tests.helpers.concept_images import CONCEPT_TINTS, write_concept_directories


def test_loader_searches_nested_directories_and_applies_per_concept_limit(tmp_path):
    write_concept_directories(tmp_path / "Images_with_CC/bi_concepts1553")
    dataset = load_anp_images(tmp_path, per_concept=3)
    class_names = [dataset.targets.classes[label] for label in dataset.targets.labels]
    assert class_names == sorted(3 * list(CONCEPT_TINTS))
    assert class_names == [image.split("/")[2] for image in dataset.images]


def test_root_without_concept_directories_is_rejected(tmp_path):
    write_concept_directories(tmp_path)
    for root in (None, tmp_path / "absent", tmp_path / "dark_sea"):
        with pytest.raises(UserError, match=r"Set data\.root"):
            load_anp_images(root)
