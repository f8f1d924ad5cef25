import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import vmfl.data
from vmfl.data.sources import load
from vmfl.utils.errors import VmflError

X = np.arange(8.0).reshape(4, 2)
Y = np.array([0, 1, 0, 1])


def both(x, y, **options):
    """Load with the same samples as the test split, so that none is held out."""
    return load((x, y), test=(x, y), **options)


def picture(path, colour, size=(6, 4), mode="RGB"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path)


@pytest.mark.parametrize(
    ("name", "train", "test", "side"), [("demo-digits", 1437, 360, 8), ("demo-fashion", 6000, 1000, 28)]
)
def test_demo_data(name, train, test, side):
    arrays = load(name)
    assert arrays.is_image and arrays.x_train.shape == (train, side, side, 1) and arrays.x_train.max() == 255
    assert arrays.y_train.dtype == np.int64 and arrays.classes == tuple("0123456789")
    assert np.bincount(arrays.y_test).tolist() == [test // 10] * 10


def test_demo_data_is_small():
    assert sum(path.stat().st_size for path in (Path(vmfl.data.__file__).parent / "demo").iterdir()) < 4_000_000


def test_known_data_needs_no_heavy_import():
    code = "import sys; from vmfl.data.sources import load; load('demo-digits'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "torchvision", "pandas"} & set(modules)


def test_a_known_name_is_read_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VMFL_DATA", str(tmp_path))
    path = tmp_path / "mnist.npz"
    np.savez(path, x_train=X, y_train=Y, x_test=X[:1], y_test=Y[:1])
    assert load("mnist").x_test.tolist() == [[0, 1]]
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(VmflError, match=r"mnist\.npz: .*cut short.*delete it"):
        load("mnist")


def test_npz_with_text_labels_and_owners(tmp_path):
    labels, owners = np.array(["b10", "b9", "a", "b9"]), np.array([b"10", b"7", b"007", b"7"])
    np.savez(tmp_path / "own.npz", x_train=X, y_train=labels, x_test=X[:3], y_test=["c", "a", "a"], client_train=owners)
    arrays = load(str(tmp_path / "own.npz"))
    assert arrays.x_train.dtype == np.float32 and arrays.x_train.tolist() == X.tolist()
    assert arrays.classes == ("a", "b9", "b10", "c")
    assert (arrays.y_train.tolist(), arrays.y_test.tolist()) == ([2, 1, 0, 1], [3, 0, 0])
    assert (arrays.owner_names, arrays.owners.tolist()) == (("007", "7", "10"), [2, 1, 0, 1])


def test_pickled_objects_are_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    np.savez(tmp_path / "own.npz", x_train=np.array([Trap()]), y_train=[0])
    with pytest.raises(VmflError, match="pickled"):
        load(str(tmp_path / "own.npz"))
    assert not (tmp_path / "ran").exists()


def test_only_uint8_images_change_layout():
    images = np.arange(4 * 3 * 5 * 6).reshape(4, 3, 5, 6).astype(np.uint8)
    assert np.array_equal(both(images, Y).x_train, images.transpose(0, 2, 3, 1))
    assert np.array_equal(both(images[:, 0], Y).x_train, images[:, 0, :, :, None])
    assert both(images, Y, image_size=(2, 7)).x_test.shape == (4, 2, 7, 3)
    assert both(images.astype(np.float16), Y).x_train.shape == (4, 3, 5, 6)
    assert both(images.astype(np.int32), Y).x_train.dtype == np.int32


def test_kinds_of_label():
    gaps = both(X, [[10], [-1], [2], [10]])
    assert (gaps.classes, gaps.y_train.tolist()) == (("-1", "2", "10"), [2, 0, 1, 2])
    tokens = [[0, 3], [3, -100], [0, 0], [3, 3]]
    assert (both(X, tokens).classes, both(X, tokens).y_train.tolist()) == (("0", "1", "2", "3"), tokens)
    assert both(X, Y, regression=None).classes == ("0", "1")
    assert both(X, Y * 3.0, regression=None).y_train.tolist() == [0, 3, 0, 3]
    with pytest.raises(VmflError, match="classes or values"):
        both(X, Y * 3, regression=None)
    assert both(X, Y / 2, regression=None).y_train.tolist() == [0, 0.5, 0, 0.5]
    assert both(X, Y, regression=True).y_train.dtype == np.float32


def test_the_hold_out_is_a_fixed_fifth_of_each_class():
    x, y = np.arange(100)[:, None], np.repeat([0, 1, 2], [50, 30, 20])
    arrays = load((x, y))
    assert np.bincount(arrays.y_test).tolist() == [10, 6, 4]
    assert sorted([*arrays.x_train[:, 0], *arrays.x_test[:, 0]]) == list(range(100))
    assert np.array_equal(y[arrays.x_train[:, 0]], arrays.y_train)
    assert np.array_equal(load((x, y)).x_test, arrays.x_test)


def test_the_hold_out_leaves_every_owner_a_sample():
    owners = np.minimum(np.arange(20), 10)
    arrays = load({"x_train": owners[:, None], "y_train": owners % 2, "client_train": owners})
    assert arrays.x_test[:, 0].tolist() == [10] * 4
    assert np.array_equal(arrays.owners, arrays.x_train[:, 0]) and len(arrays.owner_names) == 11


def test_test_samples_keep_their_owners(caplog):
    data = {"x_train": X, "y_train": Y, "client_train": [10, 9, 9, 10]}
    arrays = load(data | {"x_test": X, "y_test": Y, "client_test": ["9", "3", "10", "10"]})
    assert (arrays.owner_names, arrays.test_owners.tolist()) == (("9", "10"), [0, -1, 1, 1])
    assert "1 of 4 test samples are of clients that have no training samples ('3')" in caplog.text
    assert load(data, test=(X, Y)).test_owners is None
    owners = np.arange(40) % 4
    arrays = load({"x_train": owners[:, None], "y_train": owners % 2, "client_train": owners})
    assert np.array_equal(arrays.test_owners, arrays.x_test[:, 0])


@pytest.mark.parametrize(("first", "second"), [("a", "b"), ("1", "2")])
def test_a_test_table_names_its_owners(tmp_path, first, second):
    (tmp_path / "train.csv").write_text(f"f,client,label\n1,{first},0\n2,{second},1\n")
    (tmp_path / "test.csv").write_text(f"f,client,label\n1,{second},0\n2,,1\n3,{first},1\n")
    assert load(tmp_path / "train.csv", test=tmp_path / "test.csv").test_owners.tolist() == [1, -1, 0]


def test_a_validation_split_is_read_like_the_test_split():
    images = np.zeros((4, 3, 5, 5), np.uint8)
    data = {"x_train": images, "y_train": list("bcbc"), "x_val": images[:2], "y_val": list("cb")}
    arrays = load(data, image_size=2)
    assert arrays.x_val.shape == (2, 2, 2, 3) and arrays.y_val.tolist() == [1, 0] and len(arrays.y_test) == 1
    with pytest.raises(VmflError, match="validation inputs are float32"):
        load(data | {"x_val": np.zeros((2, 5, 5, 3))})


def test_tensors_and_datasets():
    x, y = torch.tensor(X, dtype=torch.bfloat16, requires_grad=True), torch.tensor(Y)
    for data in ({"x_train": x, "y_train": y}, (x, y), torch.utils.data.TensorDataset(x, y)):
        arrays = load(data, test=data)
        assert (arrays.x_train.tolist(), arrays.y_test.tolist()) == (X.tolist(), Y.tolist())


def test_batches_are_never_taken_for_samples():
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    loader = torch.utils.data.DataLoader(dataset, batch_size=2)
    for data in (loader, iter(loader), list(loader), (loader, loader)):
        with pytest.raises(VmflError, match=r"DataLoader.*batches"):
            load(data)
    unbatched = torch.utils.data.DataLoader(dataset, batch_size=None)
    assert load(unbatched, test=dataset).x_train.tolist() == X.tolist()


def test_keys_may_have_capitals(tmp_path):
    np.savez(tmp_path / "own.npz", X_train=X, y_train=Y, X_test=-X, Y_test=1 - Y)
    arrays = load(str(tmp_path / "own.npz"))
    assert (arrays.x_test.tolist(), arrays.y_test.tolist()) == ((-X).tolist(), [1, 0, 1, 0])


@pytest.mark.parametrize("dtype", [np.float32, np.int64, bool])
def test_one_hot_labels_keep_their_columns(dtype):
    labels = np.eye(5, dtype=dtype)[[3, 0, 3, 1]]
    arrays = both(X, labels)
    assert (arrays.y_train.tolist(), arrays.classes) == ([3, 0, 3, 1], tuple("01234"))
    assert both(X, labels, regression=True).y_train.shape == (4, 5)
    assert both(np.ones((4, 5), int), labels).y_train.shape == (4, 5)  # a class for each of five tokens


def test_a_few_test_samples_of_a_new_class_are_announced(caplog):
    assert load((X, Y), test=(X, [0, 1, 1, 2])).classes == ("0", "1", "2")
    assert "1 of 4 test samples" in caplog.text


def test_a_dataset_of_pictures():
    pairs = [(Image.new("L", (5, 5), 9), "grey"), (Image.new("RGB", (3, 8), (1, 2, 3)), "colour")]
    arrays = load(pairs, test=pairs, image_size=2)
    assert arrays.x_train.shape == (2, 2, 2, 3) and arrays.x_train[:, 0, 0].tolist() == [[9, 9, 9], [1, 2, 3]]
    assert arrays.y_train.tolist() == [1, 0]


def test_a_folder_of_images(tmp_path):
    picture(tmp_path / "train/dog/a.PNG", (1, 2, 3))
    picture(tmp_path / "train/cat/more/b.png", 0x8000, mode="I;16")
    picture(tmp_path / "test/dog/c.bmp", (4, 5, 6))
    (tmp_path / "train/dog/._a.png").write_text("a Mac's note on the file")
    (tmp_path / "train/dog/Thumbs.db").touch()
    arrays = load(str(tmp_path))
    assert arrays.x_train.shape == (2, 4, 6, 3) and arrays.x_train[:, 0, 0].tolist() == [[128] * 3, [1, 2, 3]]
    assert (arrays.classes, arrays.y_train.tolist(), arrays.y_test.tolist()) == (("cat", "dog"), [0, 1], [1])

    picture(tmp_path / "train/dog/large.png", (0, 0, 0), size=(9, 9))
    with pytest.raises(VmflError, match=r"large\.png: is 9x9, but the first image is 4x6; set the task's image_size"):
        load(str(tmp_path))
    assert load(str(tmp_path), image_size=5).x_train.shape == (3, 5, 5, 3)
    (tmp_path / "test/dog/broken.jpg").write_text("not a picture")
    with pytest.raises(VmflError, match=r"broken\.jpg: not a readable image"):
        load(str(tmp_path), image_size=5)


def test_a_class_may_be_called_train(tmp_path):
    for name in ("train/1.png", "train/2.png", "truck/1.png", "truck/2.png"):
        picture(tmp_path / name, 7, mode="L")
    arrays = load(str(tmp_path))
    assert arrays.classes == ("train", "truck") and arrays.x_train.shape == (3, 4, 6, 1)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("cifar-10", {}, "did you mean 'cifar10'"),
        ("/no/such.npz", {}, "no such file"),
        (3, {}, "not int"),
        ({"x": X, "y": Y}, {}, "needs x_train and y_train, but holds x, y"),
        ({"x_train": X, "y_train": Y, "x_test": X}, {}, "needs y_test"),
        ({"x_train": X, "y_train": Y, "client_train": [1]}, {}, "4 inputs but 1 clients"),
        ((X, Y[:3]), {}, "4 inputs but 3 labels"),
        ((X[:0], Y[:0]), {}, "no samples"),
        ([], {}, "no samples"),
        ((X[:1], Y[:1]), {}, "too few"),
        ((np.where(X == 5, np.nan, X), Y), {}, r"row 2 \(from 0\): an input value is missing"),
        ((X, [0, np.inf, 0, 1]), {}, r"row 1 \(from 0\): the label is missing"),
        ((X, ["a", "b", None, "a"]), {}, r"row 2 \(from 0\): the label is missing"),
        ((X, ["a", "b", "a", np.nan]), {}, r"row 3 \(from 0\): the label is missing"),
        ((X, ["a", "NA", "b", "a"]), {}, r"row 1 \(from 0\): the label is missing"),
        ((X, np.full((4, 2), 0.5)), {}, "soft labels"),
        ({"x_train": X, "y_train": Y, "test_x": X, "test_y": Y}, {}, "test_x, test_y would not be read"),
        ({"x_train": X, "y_train": Y, "X_train": X}, {}, "differ only in letter case"),
        ((X, Y), {"test": (X, Y + 2)}, r"4 of 4 test samples .* never occur in training \(2, 3; training has 0, 1\)"),
        ((X, ["cat", "dog"] * 2), {"test": (X, ["Cat", "dog", "dog", "dog"])}, "never occur in training"),
        ((X, Y), {"missing": "drop"}, "missing applies to a table"),
        ("demo-digits", {"image_size": 10**6}, "image_size must be at most"),
        ((X, Y / 2), {}, "set the task's loss to mse"),
        ((X, list("abab")), {"regression": True}, "regression needs numbers"),
        ((list("abcd"), Y), {}, "token ids"),
        ([([[1, 2]], 0), ([[1]], 1)], {}, r"row 1 \(from 0\): has shape \(1, 1\), but row 0 has \(1, 2\)"),
        ([(1, 0), (1, 0, 0)], {}, r"row 1 \(from 0\): each sample must be a pair"),
        ((X, Y), {"test": (X[:, :1], Y)}, r"shape \(1,\), but the training inputs have \(2,\)"),
        ((X, Y), {"test": (X.astype(np.uint8), Y)}, "test inputs are uint8"),
        ((X, Y), {"label": "y"}, "is not one"),
        ((X, Y), {"image_size": 8}, "applies to uint8 images"),
    ],
)
def test_bad_data_is_refused(data, options, message):
    with pytest.raises(VmflError, match=message):
        load(data, **options)
