"""Downloading a known data set and decoding it, once, into the cache's `.npz`."""

import csv
import gzip
import io
import os
import socket
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from zipfile import ZipFile

import numpy as np
from filelock import FileLock
from PIL import Image

from vmfl.data.pixels import pixels
from vmfl.utils.errors import VmflError, brief

TIMEOUT = 30  # seconds of silence from a server


class Remote(NamedTuple):
    url: str  # of the folder that holds the files
    files: dict[str, str]  # name -> MD5
    decode: Callable[..., list[np.ndarray]]  # the files' paths -> x_train, y_train, x_test, y_test
    shared: str = ""  # the folder for its files, if several data sets come from them


def read_idx(path: Path | zipfile.Path) -> np.ndarray:
    """A gzipped IDX file of bytes, which is MNIST's format."""
    raw = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def _mnist(*paths: Path) -> list[np.ndarray]:
    return [read_idx(path) for path in paths]


def _emnist(part: str, path: Path) -> list[np.ndarray]:
    """Its images are stored transposed, and its letters count from 1."""
    arrays = []
    with ZipFile(path) as archive:
        for split in ("train", "test"):
            x = read_idx(zipfile.Path(archive, f"gzip/emnist-{part}-{split}-images-idx3-ubyte.gz"))
            y = read_idx(zipfile.Path(archive, f"gzip/emnist-{part}-{split}-labels-idx1-ubyte.gz"))
            arrays += [x.transpose(0, 2, 1), y - 1 if part == "letters" else y]
    return arrays


def _cifar(train: list[str], test: list[str], labels: int, path: Path) -> list[np.ndarray]:
    """The binary edition, since the Python one is pickled. A record is its labels, finest last, and three planes."""
    with tarfile.open(path) as archive:
        batches = {Path(member.name).stem: file.read() for member in archive if (file := archive.extractfile(member))}
    arrays = []
    for names in (train, test):
        records = np.frombuffer(b"".join(batches[name] for name in names), np.uint8).reshape(-1, labels + 3 * 32 * 32)
        arrays += [records[:, labels:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, labels - 1]]
    return arrays


def _svhn(*paths: Path) -> list[np.ndarray]:
    """MATLAB files with the samples on the last axis, in which the digit 0 has the label 10."""
    from scipy.io import loadmat

    arrays = []
    for content in map(loadmat, paths):
        arrays += [np.moveaxis(content["X"], -1, 0), content["y"].ravel() % 10]
    return arrays


def _gtsrb(train: Path, test: Path, answers: Path) -> list[np.ndarray]:
    def images(path: Path) -> tuple[np.ndarray, list[PurePosixPath]]:
        with ZipFile(path) as archive:
            names = sorted(name for name in archive.namelist() if name.endswith(".ppm"))
            x = np.stack([pixels(Image.open(io.BytesIO(archive.read(name))), 32) for name in names])
        return x, [PurePosixPath(name) for name in names]

    with ZipFile(answers) as archive:
        rows = csv.DictReader(archive.read("GT-final_test.csv").decode().splitlines(), delimiter=";")
    labels = {row["Filename"]: int(row["ClassId"]) for row in rows}
    (x_train, train_names), (x_test, test_names) = images(train), images(test)
    y_train, y_test = [int(name.parent.name) for name in train_names], [labels[name.name] for name in test_names]
    return [x_train, np.array(y_train), x_test, np.array(y_test)]


REMOTES = {
    "cifar10": Remote(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
        partial(_cifar, [f"data_batch_{number}" for number in range(1, 6)], ["test_batch"], 1),
    ),
    "cifar100": Remote(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-100-binary.tar.gz": "03b5dce01913d631647c71ecec9e9cb8"},
        partial(_cifar, ["train"], ["test"], 2),
    ),
    "svhn": Remote(
        "http://ufldl.stanford.edu/housenumbers/",
        {"train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373", "test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3"},
        _svhn,
    ),
    **{
        "emnist" if part == "byclass" else f"emnist-{part}": Remote(
            "https://biometrics.nist.gov/cs_links/EMNIST/",
            {"gzip.zip": "58c8d27c78d21e728a6bc7b3cc06412e"},
            partial(_emnist, part),
            shared="emnist",
        )
        for part in ("byclass", "balanced", "digits", "letters")
    },
    # The final training set of 39,209 images. torchvision's GTSRB class has the early one, of 26,640.
    "gtsrb": Remote(
        "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370/",
        {
            "GTSRB_Final_Training_Images.zip": "f33fd80ac59bff73c82d25ab499e03a3",
            "GTSRB_Final_Test_Images.zip": "c7e4e6327067d32654124b0fe9e82185",
            "GTSRB_Final_Test_GT.zip": "fe31e9c9270bbcd7b84b7f21a9d9d9e5",
        },
        _gtsrb,
    ),
    "mnist": Remote(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
        _mnist,
    ),
    "fashion_mnist": Remote(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
        _mnist,
    ),
}


def download(name: str, target: Path) -> None:
    """Make `target`, whole or not at all. A second process waits for the first and then finds it there."""
    remote, folder = REMOTES[name], target.parent / "downloads" / (REMOTES[name].shared or name)
    by_hand = f"Copy {target.name} from another machine's cache to {target}, or put these in {folder}:"
    by_hand += "".join(f"\n  {remote.url}{file}" for file in remote.files)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if target.exists():
                return
            print(f"Downloading {name} into {target}", file=sys.stderr)
            arrays = remote.decode(
                *(_fetch(remote.url + file, folder / file, md5) for file, md5 in remote.files.items())
            )
            x_train, y_train, x_test, y_test = map(np.ascontiguousarray, arrays)
            with _whole(target) as unfinished, unfinished.open("wb") as file:
                np.savez(file, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
                file.flush()
                os.fsync(file.fileno())
    except KeyboardInterrupt:
        print(f"The download of {name} was interrupted; the next run takes it up again. {by_hand}", file=sys.stderr)
        raise
    except Exception as error:  # the network, the disk or a wrong checksum
        raise VmflError(f"could not download {name} ({brief(error)}). {by_hand}") from error


def _fetch(url: str, path: Path, md5: str) -> Path:
    from torchvision.datasets.utils import check_integrity, download_url

    if not check_integrity(path, md5):
        before = socket.getdefaulttimeout()
        socket.setdefaulttimeout(TIMEOUT)  # torchvision sets none, and would hang behind a firewall
        try:
            with _whole(path) as unfinished:
                download_url(url, unfinished.parent, unfinished.name, md5)
        finally:
            socket.setdefaulttimeout(before)
    return path


@contextmanager
def _whole(path: Path) -> Iterator[Path]:
    """A name to write to, which becomes `path` if the writing succeeds."""
    unfinished = path.with_name(f"{path.name}.partial")
    try:
        yield unfinished
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
