"""Draws data/shapes, the sample set of the vision job: `python data/draw_shapes.py`."""

import colorsys
import random
from pathlib import Path

from PIL import Image, ImageDraw

SIZE = 64
PICTURES_A_CLASS = {"train": 16, "validation": 6}
CORNERS = {"circle": 64, "square": 4, "triangle": 3}


def colour(rng: random.Random, lightness: float) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hls_to_rgb(rng.random(), lightness, 0.8))


def draw(corners: int, rng: random.Random) -> Image.Image:
    """A dark shape on a light ground. Its place, size, turn and colours say nothing of its class."""
    picture = Image.new("RGB", (SIZE, SIZE), colour(rng, 0.85))
    x, y = (SIZE * rng.uniform(0.44, 0.56) for _ in range(2))
    circle = (x, y, SIZE * rng.uniform(0.24, 0.34))
    ImageDraw.Draw(picture).regular_polygon(circle, corners, rng.uniform(0, 360), colour(rng, 0.35))
    return picture


def main() -> None:
    rng = random.Random(0)
    for split, count in PICTURES_A_CLASS.items():
        for name, corners in CORNERS.items():
            folder = Path(__file__).with_name("shapes") / split / name
            folder.mkdir(parents=True, exist_ok=True)
            for number in range(count):
                draw(corners, rng).quantize(2).save(folder / f"{number:02}.png", optimize=True)


if __name__ == "__main__":
    main()
