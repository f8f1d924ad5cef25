"""The data sets that go by a name."""

import os
from pathlib import Path

from vmfl.data import keyed, synthetic
from vmfl.data.splits import Split
from vmfl.utils.errors import VmflError

# These names mean the data set even where a file or a folder is called the same. For the others, the file wins.
_RESERVED = ("cifar10", "gtsrb", "mnist", "fashion_mnist", "demo-digits", "demo-fashion")
KNOWN = {
    "cifar10": "CIFAR-10: 50,000 colour photographs of 32x32, 10 classes",
    "cifar100": "CIFAR-100: 50,000 colour photographs of 32x32, 100 classes",
    "gtsrb": "GTSRB: 39,209 colour traffic signs resized to 32x32, 43 classes",
    "svhn": "SVHN: 73,257 colour photographs of house numbers of 32x32, 10 classes",
    "mnist": "MNIST: 60,000 handwritten digits of 28x28, 10 classes",
    "fashion_mnist": "Fashion-MNIST: 60,000 articles of clothing of 28x28, 10 classes",
    "emnist": "EMNIST ByClass: 697,932 handwritten digits and letters of 28x28, 62 classes",
    "emnist-balanced": "EMNIST Balanced: 112,800 handwritten digits and letters of 28x28, 47 classes",
    "emnist-digits": "EMNIST Digits: 240,000 handwritten digits of 28x28, 10 classes",
    "emnist-letters": "EMNIST Letters: 124,800 handwritten letters of 28x28, 26 classes",
    "synthetic-iid": "FedProx's synthetic data: 30 clients that are all alike, 60 features (generated)",
    "synthetic-0-0": "FedProx's synthetic data with alpha 0 and beta 0 (generated)",
    "synthetic-0.5-0.5": "FedProx's synthetic data with alpha 0.5 and beta 0.5 (generated)",
    "synthetic-1-1": "FedProx's synthetic data with alpha 1 and beta 1 (generated)",
    "demo-digits": "UCI digits: 1,437 handwritten digits of 8x8, 10 classes (in the package)",
    "demo-fashion": "Part of Fashion-MNIST: 6,000 articles of clothing of 28x28, 10 classes (in the package)",
}


def is_known(name: str, folder: Path) -> bool:
    """Whether `name`, in a configuration file in `folder`, is a data set's name and not a path."""
    return name.lower() in _RESERVED or (name.lower() in KNOWN and not (folder / name).exists())


def read(name: str) -> dict[str, Split]:
    if name.startswith("synthetic-"):
        return synthetic.generate(name)
    if name.startswith("demo-"):
        return _npz(Path(__file__).parent / "demo" / f"{name.removeprefix('demo-')}.npz")
    path = Path(os.environ.get("VMFL_DATA") or "~/.cache/vmfl").expanduser() / f"{name}.npz"
    if not path.exists():
        from vmfl.data.downloads import download

        download(name, path)
    try:
        return _npz(path)
    except VmflError as error:
        raise VmflError(f"{error}. Copy it again, or delete it to have it downloaded") from error


def _npz(path: Path) -> dict[str, Split]:
    return keyed.to_splits(keyed.read_npz(path), str(path))
