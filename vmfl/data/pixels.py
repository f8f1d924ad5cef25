"""One picture as 8-bit values, whatever its mode."""

import re
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT

from vmfl.utils.errors import VmflError

ImageSize = int | Sequence[int] | None  # a side, or height and width

BACKGROUND = (128, 128, 128, 255)  # behind what is transparent: grey, on which both black and white ink show
DEPTHS = (8, 10, 12, 14, 16)  # the bits a pixel that cameras and scanners record


def height_width(size: int | Sequence[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def pixels(image: Image.Image, size: ImageSize) -> np.ndarray:
    """An 8-bit image, upright, as uint8 [height, width, 1 or 3], resized to `size` if given."""
    if image.mode == "F":
        raise VmflError("floating-point images have no fixed range; save them as arrays in an .npz")
    image = ImageOps.exif_transpose(image)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA"))
    image = image.convert(mode)
    if size is not None:
        image = image.resize(height_width(size)[::-1], Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image))


def deep_values(image: Image.Image) -> np.ndarray | None:
    """The upright values [height, width] of a grey image that is signed or has over 8 bits. None for any other."""
    tags = getattr(image, "tag_v2", {})  # Pillow reads a TIFF's 8 bits as unsigned and its 32 as signed, always
    signed = tags.get(SAMPLEFORMAT) == (2,)
    if image.mode == "L" and signed:
        return np.asarray(ImageOps.exif_transpose(image)).view(np.int8)
    if not image.mode.startswith("I"):
        return None
    values = np.asarray(ImageOps.exif_transpose(image))
    return values.view(np.uint32) if tags.get(BITSPERSAMPLE) == (32,) and not signed else values


def is_deep_colour(image: Image.Image) -> bool:
    """Whether an image, opened but not yet decoded, has 16 bits a colour. Pillow gives only the top 8 of them."""
    return image.mode.startswith("RGB") and bool(re.search(";16[BLN]", str(getattr(image, "tile", ""))))


def to_eight_bits(values: np.ndarray, low: int, high: int) -> np.ndarray:
    """Scale whole numbers, of a data set whose values run from `low` to `high`, to uint8.

    Unsigned ones keep the top 8 bits of the first of `DEPTHS` that holds them. Others are stretched to 0 to 255.
    """
    if low >= 0 and high < 2 ** DEPTHS[-1]:
        depth = next(depth for depth in DEPTHS if high < 2**depth)
        return (values >> (depth - 8)).astype(np.uint8)
    return np.rint((values.astype(np.float64) - low) * 255 / max(high - low, 1)).astype(np.uint8)
