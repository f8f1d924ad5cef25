"""Pictures into uint8 arrays: folders of images by class, and resizing."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from vmfl.data.files import IMAGE_SUFFIXES, TEST_NAMES, TRAIN_NAMES, announce_unread, entries, files_below
from vmfl.data.pixels import ImageSize, deep_values, height_width, is_deep_colour, pixels, to_eight_bits
from vmfl.data.splits import Split, channels_last
from vmfl.utils.errors import VmflError, brief
from vmfl.utils.memory import require

log = logging.getLogger("vmfl")

LONGEST_SIDE = 8192
COPIES = 2  # of the images that are in memory at once, while they are stacked or a test split is held out


@dataclass
class Pictures:
    """A split's images, as they are collected.

    A deep image, one that does not fit 8 unsigned bits, waits until the range of all the deep ones is known.
    """

    source: str
    size: ImageSize
    expected: int = 0  # how many images there will be, if that is known
    labels: np.ndarray = field(default_factory=lambda: np.empty(0))
    owners: np.ndarray | None = None
    by_client: bool = False  # as in `Split`
    names: list[str | Path] = field(default_factory=list)  # for messages
    images: list[np.ndarray | Image.Image | Path] = field(default_factory=list)  # only a deep one is not an array yet
    extremes: list[int] = field(default_factory=list)  # the lowest and the highest value of each deep image
    colour_peaks: list[int] = field(default_factory=list)  # the highest top byte of each image with 16 bits a colour

    def add(self, image: Image.Image, name: str | Path) -> None:
        """`name` is a `Path` if the image can be opened again from there."""
        if is_deep_colour(image):
            self.colour_peaks.append(int(np.asarray(image)[..., :3].max()))
        if (values := deep_values(image)) is None:
            self.images.append(pixels(image, self.size))
        else:
            self.extremes += [int(values.min()), int(values.max())]
            self.images.append(name if isinstance(name, Path) else image)
        self.names.append(name)
        if len(self.names) == 1 or (not self.expected and len(self.names).bit_count() == 1):  # at 1, 2, 4, 8, ...
            channels = 1 if Image.getmodebase(image.mode) == "L" else 3
            _require_memory(self.expected or len(self.names), self.size or image.size[::-1], channels)

    def add_files(self, paths: Sequence[Path]) -> None:
        for path in paths:
            with opened(path, path) as image:
                self.add(image, path)

    def arrays(self, low: int, high: int) -> list[np.ndarray]:
        """Each image as uint8, given the range of the deep ones in every split."""
        if self.colour_peaks and max(self.colour_peaks) < 2**6:
            raise VmflError(
                f"{self.source}: its 16-bit colour images use at most 14 bits, and only the top 8 can be read, which "
                "would leave them almost black; save them with 8 bits, or as arrays in an .npz"
            )
        arrays, blank = [], []
        for image, name in zip(self.images, self.names, strict=True):
            if not isinstance(image, np.ndarray):
                values = _deep_values(image)
                scaled = to_eight_bits(values, low, high)
                if scaled.min() == scaled.max() and values.min() != values.max():
                    blank.append(name)
                image = pixels(Image.fromarray(scaled), self.size)
            arrays.append(image)
        if blank:
            problem = (
                f"{self.source}: {len(blank):,} images, such as {blank[0]}, turn blank when the range of all of them "
                f"({low} to {high}) is brought to 8 bits"
            )
            if len(blank) > len(arrays) / 10:
                raise VmflError(f"{problem}; scale them yourself and save them as arrays in an .npz")
            log.warning(problem)
        return arrays


def to_splits(found: Sequence[Split | Pictures]) -> list[Split]:
    """Turn collected pictures into arrays. One scale serves all, so that a value means the same in every image."""
    pictures = [item for item in found if isinstance(item, Pictures)]
    stacks: Iterator[np.ndarray] = iter(())
    if pictures:
        extremes = [value for item in pictures for value in item.extremes] or [0]
        arrays = [array for item in pictures for array in item.arrays(min(extremes), max(extremes))]
        stacked = _stack(arrays, [name for item in pictures for name in item.names])
        stacks = iter(np.split(stacked, np.cumsum([len(item.names) for item in pictures])))
    return [
        Split(item.source, next(stacks), item.labels, item.owners, by_client=item.by_client)
        if isinstance(item, Pictures)
        else item
        for item in found
    ]


def check_size(size: ImageSize) -> None:
    if size is not None and max(height_width(size)) > LONGEST_SIDE:
        raise VmflError(f"image_size must be at most {LONGEST_SIDE} pixels a side, not {size}")


def resize(splits: Sequence[Split], size: int | Sequence[int]) -> list[Split]:
    """The splits with their uint8 images at `size`, as NHWC."""
    xs = [channels_last(split.x) for split in splits]
    for split, x in zip(splits, xs, strict=True):
        if x.dtype != np.uint8 or x.ndim != 4:
            raise VmflError(f"{split.source}: image_size applies to uint8 images, not to {x.dtype} of shape {x.shape}")
    _require_memory(sum(len(x) for x in xs if x.shape[1:3] != height_width(size)), size, xs[0].shape[3])
    return [replace(split, x=_resized(x, size)) for split, x in zip(splits, xs, strict=True)]


def read_folder(root: Path, size: ImageSize) -> list[Pictures]:
    """Read `root/CLASS/*`, or `root/train/CLASS/*` and the test folder beside it."""
    inside = {folder.name.lower(): folder for folder in _folders(root)}
    trains, tests = ([inside[name] for name in names if name in inside][:1] for names in (TRAIN_NAMES, TEST_NAMES))
    has_splits = trains and (tests or _folders(trains[0]))  # else "train" is a class, beside "truck"
    found = files_below(root)
    files = {folder: _images_in(folder, found) for folder in (trains + tests if has_splits else [root])}
    read = {path for paths in files.values() for path in paths}
    splits, remaining = [], len(read)
    for folder, paths in files.items():
        labels = np.array([path.relative_to(folder).parts[0] for path in paths])
        splits.append(Pictures(str(folder), size, remaining, labels))
        splits[-1].add_files(paths)
        remaining -= len(paths)
    announce_unread(root, found, read)
    return splits


def read_clients(
    source: str, paths: Sequence[Path], labels: np.ndarray, owners: np.ndarray, size: ImageSize
) -> Pictures:
    """From image files, each with its label and its client."""
    pictures = Pictures(source, size, len(paths), labels, owners, by_client=True)
    pictures.add_files(paths)
    return pictures


def _require_memory(count: int, size: int | Sequence[int], channels: int) -> None:
    height, width = height_width(size)
    what = f"{count:,} images of {height}x{width} (set a smaller image_size)"
    require(COPIES * count * height * width * channels, what)


def _resized(x: np.ndarray, size: int | Sequence[int]) -> np.ndarray:
    if x.shape[1:3] == height_width(size):
        return x
    resized = np.empty((len(x), *height_width(size), x.shape[3]), np.uint8)
    for index, channel in np.ndindex(len(x), x.shape[3]):
        resized[index, ..., channel] = pixels(Image.fromarray(x[index, ..., channel]), size)[..., 0]
    return resized


def _stack(images: Sequence[np.ndarray], names: Sequence[object]) -> np.ndarray:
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


def _folders(root: Path) -> list[Path]:
    return [path for path in entries(root) if path.is_dir()]


def _images_in(root: Path, found: Sequence[Path]) -> list[Path]:
    """Those of the files `found` that are images in the class folders of `root`."""
    depth = len(root.parts) + 1
    by_class: dict[tuple[str, ...], list[Path]] = {folder.parts: [] for folder in _folders(root)}
    if not by_class:
        raise VmflError(f"{root}: expected data files or a folder of images for each class, and found no folders")
    for path in found:
        if path.suffix.lower() in IMAGE_SUFFIXES and path.parts[:depth] in by_class:
            by_class[path.parts[:depth]].append(path)
    for parts, paths in by_class.items():
        if not paths:
            raise VmflError(f"{Path(*parts)}: this class has no images ({', '.join(IMAGE_SUFFIXES)})")
    return [path for paths in by_class.values() for path in paths]


def _deep_values(image: Image.Image | Path) -> np.ndarray:
    if isinstance(image, Path):
        with opened(image, image) as again:
            return np.asarray(deep_values(again))
    return np.asarray(deep_values(image))


@contextmanager
def opened(file: Path | BinaryIO, name: str | Path) -> Iterator[Image.Image]:
    """Messages call the image `name`."""
    try:
        with Image.open(file) as image:
            if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
                log.warning(f"{name}: only the first of its pages is read")
            yield image
    except VmflError as error:
        raise VmflError(f"{name}: {error}") from error
    except Exception as error:  # each of Pillow's decoders raises its own kinds
        raise VmflError(f"{name}: not a readable image ({brief(error)})") from error
