"""Inputs for models: image batches, a run's test images, and overrides of the demo."""

import numpy as np
import torch
from torchvision.transforms.functional import normalize

from cois_lightning.data.datasets.demo import generate_demo
from cois_lightning.data.image_io import render_view
from cois_lightning.features import Pixels
from tests.helpers.images import make_photo

# The demo dataset, without the model and the recipe that `+experiment=demo` selects.
DEMO_DATA_OVERRIDES = ("data=demo", "data.images=20", "logger=none", "trainer.precision=32")


def make_pixel_batch(size):
    """Return one generated image as a uint8 batch, `(1, 3, size, size)`."""
    return render_view(make_photo(0), Pixels(size))[None]


def stack_images(*images):
    """Stack RGB images of one size into a uint8 batch, `(images, 3, height, width)`."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def normalize_imagenet(pixels):
    """Standardize uint8 `pixels` by ImageNet's channel means and standard deviations."""
    return normalize(pixels / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def list_demo_test_images(run, image_count):
    """Return the paths in the predictions.csv of a run on a demo of `image_count` images."""
    image_root = generate_demo(image_count).root
    return [image_root / row["image"] for row in run.read_table("predictions.csv")]


def make_siglip_overrides(siglip):
    """Return the overrides that select the weights and input size of the `siglip` fixture."""
    _, weights_path = siglip
    return f"encoder.weights={weights_path}", "encoder.size=64"
