"""An image's file, opened as a viewer would show it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

# Pillow cannot read HEIC, but a phone's photos should be reported as unreadable, not ignored as other files.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".heic", ".heif"),
)

# Left to itself Pillow tries every format, whatever the suffix, and for EPS it runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000")
_MAX_16_BIT = 65535


class BadImage(Exception):
    """The message completes a sentence that starts with the file's name."""


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def open_image(path: str | Path) -> Image.Image:
    """In 8-bit RGB, rotated as its EXIF tag says, and on white where it is transparent."""
    try:
        with Image.open(path, formats=_FORMATS) as stored:
            # Pillow gives a 16-bit PGM the mode of 32-bit integers.
            if stored.mode == "F" or (stored.mode == "I" and stored.format != "PPM"):
                raise BadImage("has signed or 32-bit values, whose range is not known. Save it with 8 or 16 bits")
            image = _in_8_bits(ImageOps.exif_transpose(stored))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except BadImage:
        raise
    except FileNotFoundError:
        raise BadImage("does not exist") from None
    except UnidentifiedImageError:
        raise BadImage("is not an image in a format that can be read, such as JPEG, PNG or WebP") from None
    except Exception as error:
        # A decoder that meets damaged bytes may raise anything.
        cause = getattr(error, "strerror", None) or str(error).rstrip(".") or type(error).__name__
        raise BadImage(f"cannot be read ({cause})") from error


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    if not image.mode.startswith("I"):
        return image
    return Image.fromarray(np.rint(np.asarray(image) * (255 / _MAX_16_BIT)).astype(np.uint8))
