"""Generated images without content: solid colors, gradients, noise and placeholder cards."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageFont

BLANK_KINDS = ("blank", "gradient", "noise", "card")
_PLACEHOLDER_TEXTS = (
    "Image not available",
    "This photo is no longer available",
    "No image",
    "404 Not Found",
    "Picture unavailable",
    "This media has been removed",
    "Loading...",
    "Image coming soon",
    "The image you are requesting\ndoes not exist",
    "No preview",
    "Content not found",
    "Sorry, this picture\ncould not be loaded",
    "600 x 400",
    "Photo deleted",
    "Placeholder",
)
_MESSAGE_TEXTS = (
    "I hate my life",
    "Best day ever!",
    "Rest in peace",
    "We won!",
    "I love you so much",
    "Nobody cares about me",
    "Happy birthday!",
    "Stop the killing",
    "Thank you all",
    "Everything hurts\nand I feel so alone",
    "You make me smile\nevery single day",
    "Twelve dead in attack",
    "Dreams come true",
    "You are a liar",
    "Have a lovely weekend",
    "I am so angry",
    "Life is beautiful",
    "I miss you",
    "Never give up",
    "This is disgusting",
)
_MID_GRAY = 128
_LIGHT_TEXT_OFFSET = 165  # added to the text's gray level on a dark background


def generate_message_cards(count: int, seed: int) -> Iterator[Image.Image]:
    """Generate cards that look like placeholders, but whose text expresses a sentiment.

    Args:
        count: The number of cards.
        seed: The random seed.

    Yields:
        RGB images.
    """
    for _, image in generate_blank_images(count, seed, ("card",), _MESSAGE_TEXTS):
        yield image


def generate_blank_images(
    count: int,
    seed: int,
    kinds: tuple[str, ...] = BLANK_KINDS,
    texts: tuple[str, ...] = _PLACEHOLDER_TEXTS,
) -> Iterator[tuple[str, Image.Image]]:
    """Generate images without content, in random sizes and colors.

    Args:
        count: The number of images of each kind.
        seed: The random seed.
        kinds: The members of `BLANK_KINDS` to cycle through.
        texts: The texts from which each card's text is sampled.

    Yields:
        The kind and the RGB image.
    """
    rng = np.random.default_rng(seed)
    for kind in kinds * count:
        width, height = rng.integers(200, 640, 2).tolist()
        background = _sample_color(rng)
        pixels = np.zeros((height, width, 3)) + background
        if kind == "gradient":
            ramp = np.linspace(0, 1, height)[:, None, None] * (_sample_color(rng) - background)
            pixels = np.rot90(pixels + ramp, int(rng.integers(4)))
        elif kind == "noise":
            channel_count = rng.choice([1, 3])
            noise = rng.normal(size=(height, width, channel_count))
            pixels = (pixels + _MID_GRAY) / 2 + rng.uniform(5, 110) * noise
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        if kind == "card":
            _draw_card(image, background, texts, rng)
        yield kind, image


def _sample_color(rng: np.random.Generator) -> np.ndarray:
    """Return an RGB color, `(3,)`, which is black, white or gray with probability 0.5."""
    gray_level = rng.choice([0, 255, rng.integers(256)])
    if rng.random() < 0.5:
        return np.full(3, gray_level)
    return rng.integers(256, size=3)


def _draw_card(
    image: Image.Image, background: np.ndarray, texts: tuple[str, ...], rng: np.random.Generator
) -> None:
    """Draw one of `texts` on `image`, and with probability 0.5 a crossed-out icon above it."""
    width, height = image.size
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(width / rng.uniform(17, 26))
    gray_level = int(rng.integers(90))
    if background.mean() < _MID_GRAY:
        gray_level += _LIGHT_TEXT_OFFSET
    color = (gray_level,) * 3
    center_x = width / 2
    draw.text((center_x, height * 0.55), rng.choice(texts), color, font, "mm", align="center")

    if rng.random() < 0.5:
        center_y = height * 0.3
        radius = min(width, height) / 8
        left = center_x - radius
        right = center_x + radius
        top = center_y - radius
        bottom = center_y + radius
        draw_shape = draw.ellipse if rng.integers(2) else draw.rectangle
        draw_shape((left, top, right, bottom), outline=color, width=3)
        draw.line((left, bottom, right, top), color, width=3)
