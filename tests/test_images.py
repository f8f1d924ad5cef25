import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from vmfl.data.sources import load
from vmfl.utils import memory
from vmfl.utils.errors import VmflError


def read(root, images, suffix="png", **options):
    """Save each image as a class of its own, and read them back in order."""
    for number, image in enumerate(images):
        (root / str(number)).mkdir()
        image.save(root / str(number) / f"a.{suffix}", **options)
    return load(root, test=root).x_train


def grey(values, dtype):
    return Image.fromarray(np.array([values], dtype))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_and_white_ink_show_on_a_transparent_ground(tmp_path, mode):
    ink = np.array([[[0, 0, 0, 255], [0, 0, 0, 0], [255, 255, 255, 255], [255, 255, 255, 0]]], np.uint8)
    assert read(tmp_path, [Image.fromarray(ink).convert(mode)])[0, 0, :, 0].tolist() == [0, 128, 255, 128]


@pytest.mark.parametrize(
    ("dtype", "suffix", "stored", "expected"),
    [
        (np.uint16, "png", [[0, 256], [512, 65535]], [[0, 1], [2, 255]]),
        (np.uint16, "png", [[0, 160], [2048, 4095]], [[0, 10], [128, 255]]),
        (np.int32, "tif", [[0, 7], [100, 200]], [[0, 7], [100, 200]]),
        (np.int32, "tif", [[0, 200_000], [400_000, 1_000_000]], [[0, 51], [102, 255]]),
        (np.int32, "tif", [[-1000, -600], [200, 1000]], [[0, 51], [153, 255]]),
    ],
)
def test_deep_images_share_one_scale(tmp_path, dtype, suffix, stored, expected):
    images = [grey(row, dtype) for row in stored]
    assert read(tmp_path, images, suffix)[:, 0, :, 0].tolist() == expected
    apart = load([(images[0], 0)], test=[(images[1], 0)])
    assert [apart.x_train.ravel().tolist(), apart.x_test.ravel().tolist()] == expected


def test_signed_bytes(tmp_path):
    image = Image.fromarray(np.array([[-128, -1, 0, 127]], np.int8).view(np.uint8))
    assert read(tmp_path, [image], "tif", tiffinfo={339: 2}).ravel().tolist() == [0, 127, 128, 255]


def test_images_that_would_turn_blank_are_refused(tmp_path):
    with pytest.raises(VmflError, match="turn blank"):
        read(tmp_path, [grey([0, 200], np.uint16), grey([0, 65535], np.uint16)])


def test_twelve_bit_colour_is_refused(tmp_path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, row = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), b"\0" + struct.pack(">3H", 4095, 100, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(row)) + chunk(b"IEND", b"")
    (tmp_path / "cell").mkdir()
    (tmp_path / "cell/a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    with pytest.raises(VmflError, match="16-bit colour"):
        load(tmp_path)


def test_links_are_followed_and_unread_files_are_announced(tmp_path, caplog):
    root = tmp_path / "photos"
    for value, name in enumerate(["photos/cat/a.png", "elsewhere/b.png", "photos/dog/c.png"]):
        (tmp_path / name).parent.mkdir(parents=True)
        grey([value], np.uint8).save(tmp_path / name)
    (root / "cat/more").symlink_to(tmp_path / "elsewhere")
    (root / "cat/loop").symlink_to(root)
    (root / "dog/d.heic").touch()
    arrays = load(root, test=root)
    assert (arrays.x_train.ravel().tolist(), arrays.y_train.tolist()) == ([0, 1, 2], [0, 0, 1])
    assert "1 of its files are not read (dog/d.heic)" in caplog.text
    (root / "dog/gone").symlink_to(tmp_path / "gone")
    with pytest.raises(VmflError, match="gone: is a link to something that does not exist"):
        load(root)


def test_training_and_testing_are_splits(tmp_path):
    for value, name in enumerate(["training/0", "training/1", "testing/1"]):
        (tmp_path / name).mkdir(parents=True)
        grey([value], np.uint8).save(tmp_path / name / "a.png")
    arrays = load(tmp_path)
    assert (arrays.classes, arrays.x_test.ravel().tolist()) == (("0", "1"), [2])


def test_an_image_size_that_would_fill_the_memory_is_refused(tmp_path, monkeypatch):
    images = [grey([1, 2], np.uint8)] * 20
    read(tmp_path, images)
    monkeypatch.setattr(memory, "available", lambda: 100_000)
    for data in (tmp_path, [(image, 0) for image in images], (np.zeros((20, 2, 2), np.uint8), [0] * 20)):
        with pytest.raises(VmflError, match=r"20 images of 100x100 .*image_size.* would need"):
            load(data, image_size=100)
