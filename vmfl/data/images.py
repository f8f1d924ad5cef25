"""Pictures into uint8 arrays: folders of images by class, and resizing."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vmfl.data.splits import Split, channels_last
from vmfl.utils.errors import VmflError, brief

SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
TEST_FOLDERS = ("test", "val", "valid", "validation")


def pixels(image: Image.Image, size: int | Sequence[int] | None) -> np.ndarray:
    """An upright image as uint8 [height, width, 1 or 3], resized to `size` (a side, or height and width) if given."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "F":
        raise VmflError("floating-point images have no fixed range; save them as arrays in an .npz")
    image = image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")
    if size is not None:
        image = image.resize(_height_width(size)[::-1], Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image))


def stack(images: Sequence[np.ndarray], names: Sequence[object]) -> np.ndarray:
    """[images, height, width, channels], in colour if any image is. `names` are for messages."""
    height, width = images[0].shape[:2]
    stacked = np.empty((len(images), height, width, max(image.shape[2] for image in images)), np.uint8)
    for index, image in enumerate(images):
        if image.shape[:2] != (height, width):
            raise VmflError(
                f"{names[index]}: is {image.shape[0]}x{image.shape[1]}, but the first image is {height}x{width}; "
                "set the task's image_size to resize them all"
            )
        stacked[index] = image
    return stacked


def resize(split: Split, size: int | Sequence[int]) -> np.ndarray:
    """The split's uint8 images at `size`, as NHWC."""
    x = channels_last(split.x)
    if x.dtype != np.uint8 or x.ndim != 4:
        raise VmflError(f"{split.source}: image_size applies to uint8 images, not to {x.dtype} of shape {x.shape}")
    if x.shape[1:3] == _height_width(size):
        return x
    resized = np.empty((len(x), *_height_width(size), x.shape[3]), np.uint8)
    for index, channel in np.ndindex(len(x), x.shape[3]):
        resized[index, ..., channel] = pixels(Image.fromarray(x[index, ..., channel]), size)[..., 0]
    return resized


def read_folder(root: Path, size: int | Sequence[int] | None) -> list[Split]:
    """Read `root/CLASS/*`, or `root/train/CLASS/*` and the first of `TEST_FOLDERS` beside it."""
    inside = {folder.name.lower(): folder for folder in _folders(root)}
    tests = [inside[name] for name in TEST_FOLDERS if name in inside][:1]
    has_splits = "train" in inside and (tests or _folders(inside["train"]))  # else "train" is a class, beside "truck"
    folders = [inside["train"], *tests] if has_splits else [root]
    files = [_files(folder) for folder in folders]
    paths = [path for own in files for path in own]
    images = np.split(stack([_open(path, size) for path in paths], paths), [len(files[0])])
    return [
        Split(str(folder), x, np.array([path.relative_to(folder).parts[0] for path in own]))
        for folder, own, x in zip(folders, files, images, strict=False)
    ]


def _height_width(size: int | Sequence[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _visible(path: Path) -> bool:
    return not any(part.startswith((".", "__MACOSX")) for part in path.parts)


def _folders(root: Path) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.is_dir() and _visible(path.relative_to(root)))


def _files(root: Path) -> list[Path]:
    files = []
    for folder in _folders(root):
        found = [p for p in folder.rglob("*") if p.suffix.lower() in SUFFIXES and _visible(p.relative_to(folder))]
        if not found:
            raise VmflError(f"{folder}: this class has no images ({', '.join(SUFFIXES)})")
        files += sorted(found)
    if not files:
        raise VmflError(f"{root}: expected a folder of images for each class, and found no folders")
    return files


def _open(path: Path, size: int | Sequence[int] | None) -> np.ndarray:
    try:
        with Image.open(path) as image:
            return pixels(image, size)
    except Exception as error:  # each of Pillow's decoders raises its own kinds
        raise VmflError(f"{path}: not a readable image ({brief(error)})") from error
