"""The augmentations in conf/augment."""

import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from cois_lightning.config import specs
from cois_lightning.config.config_directory import CONFIG_DIRECTORY
from cois_lightning.config.schema import Config
from cois_lightning.data.augment import Augmentation


def compose_augmentation_spec(name):
    """Return the spec that the override `augment=name` selects."""
    ConfigStore.instance().store("schema", Config)
    with initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        return OmegaConf.to_container(compose("config", [f"augment={name}"]).augment)


def make_rectangle_batch(image_count=16):
    """Return a batch of equal images of a white rectangle on black, with its ground-truth box."""
    images = torch.zeros(image_count, 3, 64, 64, dtype=torch.uint8)
    images[..., 12:40, 8:24] = 255
    boxes = torch.tensor([[8 / 64, 12 / 64, 24 / 64, 40 / 64, 1, 3], [0] * 6])
    return {
        "index": torch.arange(image_count),
        "image": images,
        "truth": boxes.repeat(image_count, 1, 1),
    }


def count_distinct_images(images):
    """Return the number of distinct images in a `(batch, 3, size, size)` tensor."""
    return len({image.numpy().tobytes() for image in images})


@pytest.mark.parametrize(("name", "tolerance_pixels"), [("paper", 0), ("flip", 0), ("strong", 1.5)])
def test_boxes_are_transformed_with_image(name, tolerance_pixels):
    torch.manual_seed(0)
    augmentation = specs.instantiate(compose_augmentation_spec(name))
    batch = augmentation.transform_images(make_rectangle_batch(), seed=0, epoch=0)
    batch = augmentation.pad_and_crop(batch)
    assert len(batch["truth"].unique(dim=0)) > 1
    for image, boxes in zip(batch["image"], batch["truth"], strict=True):
        rows, columns = (image[0] > 127).nonzero().T
        expected = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        assert (boxes[0, :4] * 64 - expected).abs().max() <= tolerance_pixels + 1e-3
        assert boxes[:, 4:].tolist() == [[1, 3], [0, 0]]


def test_paper_crop_samples_all_25_offsets():
    torch.manual_seed(0)
    augmentation = specs.instantiate(compose_augmentation_spec("paper"))
    batch = augmentation.pad_and_crop(make_rectangle_batch(400))
    assert count_distinct_images(batch["image"]) == 25


def test_transforms_depend_on_image_epoch_and_seed_but_not_on_worker():
    spec = compose_augmentation_spec("strong")
    batch = make_rectangle_batch()

    def transform_images(seed, epoch, start_index=0):
        """Transform the batch from `start_index` on with a new instance, as a worker would."""
        inputs = {key: batch[key][start_index:] for key in ("index", "image")}
        return specs.instantiate(spec).transform_images(inputs, seed, epoch)["image"]

    images = transform_images(seed=0, epoch=0)
    assert count_distinct_images(images) > 12
    assert not torch.equal(images, transform_images(seed=0, epoch=1))
    assert not torch.equal(images, transform_images(seed=1, epoch=0))
    assert torch.equal(images[8:], transform_images(seed=0, epoch=0, start_index=8))


def test_random_resized_crop_moves_boxes_with_their_pixels():
    torch.manual_seed(0)
    augmentation = specs.instantiate(compose_augmentation_spec("crop_flip"))
    batch = augmentation.transform_batch(make_rectangle_batch(64))
    assert batch["image"].dtype == torch.uint8
    for image, boxes in zip(batch["image"], batch["truth"], strict=True):
        rows, columns = (image[0] > 127).nonzero().T
        expected = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / 64
        torch.testing.assert_close(boxes[0, :4], expected, atol=1 / 64, rtol=0)
        assert boxes[:, 4].tolist() == [1, 0]
    is_mirrored = batch["truth"][:, 0, 0] > 0.5
    assert 20 < is_mirrored.sum() < 44


def test_flip_alone_keeps_every_pixel_value():
    torch.manual_seed(0)
    images = torch.randint(256, (8, 3, 16, 16), dtype=torch.uint8)
    actual = Augmentation(flip=True).transform_batch({"image": images})["image"]
    is_unchanged = (actual == images).flatten(1).all(dim=1)
    is_mirrored = (actual == images.flip(-1)).flatten(1).all(dim=1)
    assert is_mirrored.any()
    assert (is_unchanged | is_mirrored).all()
