"""Generate images, and tables of their labels."""

import csv

import cv2
import numpy as np
from PIL import Image


def make_photo(seed, width=320, height=240):
    """Return a random image with structure at every scale, as a photograph has."""
    rng = np.random.default_rng(seed)
    layers = []
    for grid_size in (3, 6, 12, 24, 48):
        color_noise = rng.normal(size=(grid_size, grid_size, 3))
        brightness_noise = rng.normal(size=(grid_size, grid_size, 1))
        layers.append(cv2.resize(color_noise + 2 * brightness_noise, (width, height)))
    pixels = 128 + 14 * sum(layers) + rng.normal(0, 25, 3)
    return Image.fromarray(pixels.clip(0, 255).astype("uint8"))


def write_tinted_images(directory, count=40, first=0):
    """Write `count` images, numbered from `first`, that are orange on the left and else blue.

    Returns:
        The orange fraction of each image, by file name.
    """
    directory.mkdir(exist_ok=True)
    fractions = {f"{first + index}.png": 7 * index % count / (count - 1) for index in range(count)}
    for seed, (file_name, orange_fraction) in enumerate(fractions.items(), first):
        grayscale = np.asarray(make_photo(seed, 64, 48).convert("L"), float)[..., None]
        tint_signs = np.where(np.arange(64) < 64 * orange_fraction, 1, -1)[:, None]
        pixels = grayscale / 3 + 85 + tint_signs * np.array([80, 0, -80])
        Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(directory / file_name)
    return fractions


def write_rater_table(path, labels_by_image):
    """Write a CSV file with a column for each rater, and return the overrides that read it."""
    rater_count = len(next(iter(labels_by_image.values())))
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", *(f"rater_{index}" for index in range(rater_count))])
        writer.writerows([image, *labels] for image, labels in labels_by_image.items())
    return "data=table", f"data.labels={path}"
