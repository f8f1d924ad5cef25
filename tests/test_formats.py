"""The field's formats, written by their own libraries, through the library and the command."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

import vmfl
from tools import loading
from vmfl.cli import main
from vmfl.config.loading import configure, read
from vmfl.config.schema import Task
from vmfl.data import mapped
from vmfl.data.feed import Feed
from vmfl.data.sources import load
from vmfl.simulation.cache import Cache
from vmfl.utils.errors import VmflError

datasets, h5py = pytest.importorskip("datasets"), pytest.importorskip("h5py")

SPLITS = loading.made_up(clients=3, train=6, test=3, side=4, classes=3)
X, Y = np.arange(12.0).reshape(6, 2), np.arange(6) % 2
RUN = {"rounds": 1, "participation": 1, "device": "cpu", "engine": {"fast": False}}


def rows(x, y, owners):
    """A split's samples in any order, each as its first four pixels from 0 to 255, its label and its owner."""
    x = x.reshape(len(x), -1)[:, :4]
    pixels = np.rint(x * 255 if x.max() <= 1 else x).astype(int).tolist()
    return sorted(zip(pixels, y.tolist(), owners, strict=True))


@pytest.mark.parametrize("name", [name for name in loading.FORMATS if name != "flower"])
def test_a_format_gives_back_its_samples_and_trains(name, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    task = loading.FORMATS[name][0](tmp_path / "data", SPLITS) | {"model": "logreg"}
    arrays = Cache().arrays(Task(**task))
    found = (arrays.x_train, arrays.y_train, arrays.owners), (arrays.x_test, arrays.y_test, arrays.test_owners)
    for (x, y, owners), written in zip(found, SPLITS.values(), strict=True):
        if name == "medmnist":
            assert rows(x, y, y) == rows(written.x, written.y, written.y) and len(arrays.y_val) == 9
        else:
            assert rows(x, y, [arrays.owner_names[owner] for owner in owners]) == rows(*written)

    settings = RUN | {"tasks": {"t": task}} | ({"clients": 3, "partition": "iid"} if name == "medmnist" else {})
    result = vmfl.train(settings, out=tmp_path / "library", quiet=True)
    assert result.status == "finished" and result.final["samples"] == 18 and len(result.clients) == 3
    if isinstance(task["data"], str):
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
        monkeypatch.setattr(sys, "argv", ["vmfl", "train", str(tmp_path / "run.yaml"), "--out", str(tmp_path / "cli")])
        with pytest.raises(SystemExit) as exit:
            main()
        assert not exit.value.code
        assert pd.read_csv(tmp_path / "cli/metrics.csv")["t/loss"].iloc[-1] == pytest.approx(result.final["t/loss"])


def test_own_clients_are_the_default_partition_until_another_is_chosen(tmp_path):
    (tmp_path / "data").mkdir()
    settings = {"rounds": 1, "tasks": {"t": loading.client_npz(tmp_path / "data", SPLITS)}}
    sweep = vmfl.sweep(settings, seeds=2, training=False, out=tmp_path / "sweep", quiet=True)
    assert [len(run.clients) for run in sweep.runs] == [3, 3]
    assert vmfl.resume(tmp_path / "sweep", rounds=2, quiet=True).runs[0].final["round"] == 2
    assert (
        len(vmfl.schedule(settings | {"partition": "iid", "clients": 9}, out=tmp_path / "iid", quiet=True).clients) == 9
    )
    with pytest.raises(VmflError, match="has 3 of its own: leave clients out, or choose a partition"):
        vmfl.schedule(settings | {"clients": 9}, out=tmp_path / "nine", quiet=True)


def write_leaf(path, users, **more):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"user_data": {user: {"x": x, "y": y} for user, (x, y) in users.items()}, **more}))
    return path


def test_leaf_files_side_by_side_are_the_splits_that_they_name(tmp_path):
    write_leaf(tmp_path / "my_train.json", {"b": ([[1], [2]], [0.0, 1.0]), "a": ([[3]], [1.0]), "none": ([], [])})
    write_leaf(tmp_path / "my_test.json", {"b": ([[4]], [0.0])})
    arrays = load(tmp_path)
    assert (arrays.x_train.ravel().tolist(), arrays.x_test.ravel().tolist()) == ([1, 2, 3], [4])
    assert (arrays.owner_names, arrays.test_owners.tolist(), arrays.classes) == (("a", "b"), [1], ("0", "1"))


def test_shakespeare_is_numbered_as_leaf_numbers_it(tmp_path):
    write_leaf(tmp_path / "train/0.json", {"LEAR": (["\n A", "z}é"], ["0", "a"])})
    write_leaf(tmp_path / "test/0.json", {"LEAR": (["A!Z"], ["?"])})
    arrays = load(tmp_path)
    assert arrays.x_train.tolist() == [[0, 1, 25], [78, 79, 80]] and arrays.y_train.tolist() == [11, 53]
    assert (len(arrays.classes), arrays.classes[80], arrays.y_test.tolist()) == (81, "é", [24])


def test_celeba_names_its_images(tmp_path):
    write_leaf(tmp_path / "train/0.json", {"7": (["1.jpg", "2.jpg"], [0, 1])})
    write_leaf(tmp_path / "test/0.json", {"7": (["2.jpg"], [1])})
    with pytest.raises(VmflError, match="img_align_celeba is missing"):
        load(tmp_path)
    (folder := tmp_path / "raw/img_align_celeba").mkdir(parents=True)
    for number in (1, 2):
        Image.new("L", (8, 8), 100 * number).save(folder / f"{number}.jpg")
    arrays = load(tmp_path, image_size=4)
    assert (arrays.x_train[:, 0, 0, 0].tolist(), arrays.x_test.shape) == ([100, 200], (1, 4, 4, 1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"users": ["a"], "data": {}}', "needs LEAF's key user_data.*holds users, data"),
        ('{"users": ["a", "b"], "user_data": {"a": {"x": [1], "y": [1]}}}', "users lists b, which user_data lacks"),
        ('{"user_data": {"a": {"x": [[1]]}}}', "user a: needs a list named y"),
        ('{"user_data": {"a": {"x": [[1], [2]], "y": [0]}}}', "user a: there are 2 inputs but 1 labels"),
        ('{"user_data": {"a": {"x": [[1], [2, 3]], "y": [0, 1]}}}', "user a, x, row 1"),
        (
            '{"user_data": {"a": {"x": [[1]], "y": [0]}, "b": {"x": [[1, 2]], "y": [0]}}}',
            r"user b: has .* shape \(2,\)",
        ),
        ('{"user_data": {"a": {"x": [["1", "a tweet"]], "y": [0]}}}', "turn it into token ids"),
        ('{"user_data": {"a": {"x": [1], "y": [0]}, "a": {}}}', "the key 'a' is there twice"),
        ('{"user_data": {"a": {"x": [[1', "cut short"),
    ],
)
def test_a_leaf_file_that_is_nearly_right(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(VmflError, match=message):
        load(tmp_path / "a.json")


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def test_tff_cifar_has_two_labels(tmp_path):
    image = np.zeros((2, 4, 4, 3), np.uint8)
    arrays = {"examples/0/image": image, "examples/0/label": [70, 5], "examples/0/coarse_label": [1, 0]}
    path = write_hdf5(tmp_path / "cifar.h5", arrays)
    assert load(path, test=path).classes == ("5", "70")
    assert load(path, test=path, label="coarse_label").classes == ("0", "1")


def test_tff_snippets_are_cut_into_windows(tmp_path):
    text = "To be, or not to be. " * 5
    path = write_hdf5(
        tmp_path / "plays.h5",
        {"examples/HAMLET/snippets": [text.encode(), b"Ay"], "examples/GHOST/snippets": np.array([], "S1")},
    )
    arrays = load(path, test=path)
    spelt = ["".join(arrays.classes[label] for label in row if label >= 0) for row in arrays.y_train]
    assert spelt == [text[1:81], text[81:], "y"]
    assert "".join(arrays.classes[token] for token in arrays.x_train[0]) == text[:80]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"clients/a/x": X}, "needs a group named examples.*holds clients"),
        ({"examples/x": X}, "examples/x must be a group of arrays"),
        ({"examples/a/x": 1, "examples/a/y": 0}, "there are no samples"),
        ({"examples/a/pixels": X}, "needs a column named 'label', but has pixels"),
        ({"examples/a/x": X, "examples/a/y": Y, "examples/b/x": X}, "client b: lacks y"),
        ({"examples/a/x": X, "examples/a/y": Y[:2]}, "client a: there are 6 inputs but 2 labels"),
        ({"examples/a/x": X, "examples/a/z": X[:2], "examples/a/y": Y}, "client a: input 'z' has 2 samples"),
    ],
)
def test_an_hdf5_file_that_is_nearly_right(tmp_path, arrays, message):
    with pytest.raises(VmflError, match=message):
        load(write_hdf5(tmp_path / "a.h5", arrays))


def test_an_hdf5_file_that_is_cut_short_or_lacks_its_library(tmp_path, monkeypatch):
    path = write_hdf5(tmp_path / "a.h5", {"examples/a/x": X, "examples/a/y": Y})
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(VmflError, match="cut short"):
        load(path)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(VmflError, match=r"pip install '\.\[hdf5\]'"):
        load(path)


def test_medmnist_volumes_get_a_channel_and_missing_keys_are_named():
    volumes = np.full((6, 5, 5, 5), 51, np.uint8)
    arrays = load({"train_images": volumes, "train_labels": Y[:, None]})
    assert arrays.x_train.shape[1:] == (1, 5, 5, 5) and np.allclose(arrays.x_train, 0.2)
    with pytest.raises(VmflError, match="needs val_labels"):
        load({"train_images": volumes, "train_labels": Y, "val_images": volumes})


def write_files(root, names):
    """The n-th file has two samples, whose first input is n."""
    for number, name in enumerate(names):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        x, y = np.array([[number, 0], [number, 1]]), np.array([0, 1])
        if name.endswith(".npz"):
            np.savez(path, x=x, y=y)
        elif name.endswith(".npy"):
            np.save(path, x)
            np.save(path.with_name(path.name.replace("x", "y")), y)
        else:
            frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "label": y})
            frame.to_parquet(path) if name.endswith(".parquet") else frame.to_csv(path, index=False)
    (root / "README.txt").write_text("Two hospitals.")


@pytest.mark.parametrize(
    "names",
    [
        "train/ann.csv train/bob.csv test/ann.csv valid/bob.csv",
        "ann/Train.csv.gz bob/training.csv ann/test.csv bob/val.csv",
        "ann_train.npz bob.npz test-ann.npz bob_validation.npz",
        "sites/ann.csv sites/bob.csv sites/ann.test sites/bob_val.csv",
        "ann/train/x.npy bob/train/x.npy ann/test/x.npy bob/val/x.npy",
        "train/ann.parquet train/bob.parquet test/ann.parquet val/bob.parquet",
    ],
)
def test_a_path_says_whose_samples_and_which_split(tmp_path, names):
    write_files(tmp_path, names.split())
    arrays = load(tmp_path, per_client=names.endswith("parquet"))
    assert arrays.owner_names == ("ann", "bob") and arrays.owners.tolist() == arrays.x_train[:, 0].tolist()
    assert (arrays.x_test[:, 0].tolist(), arrays.test_owners.tolist()) == ([2, 2], [0, 0])
    assert arrays.x_val[:, 0].tolist() == [3, 3]


def test_files_that_differ_only_in_their_split_name_no_client(tmp_path):
    write_files(tmp_path, ["digits_train.csv", "digits_test.csv"])
    arrays = load(tmp_path)
    assert arrays.owners is None and not arrays.by_client and arrays.x_test[:, 0].tolist() == [1, 1]


@pytest.mark.parametrize("suffix", ["csv", "npz"])
def test_a_test_split_of_no_client(tmp_path, suffix):
    write_files(tmp_path, [f"{name}.{suffix}" for name in ("clients/1", "clients/2", "test")])
    arrays = load(tmp_path)
    assert (arrays.owner_names, arrays.test_owners, arrays.x_test[:, 0].tolist()) == (("1", "2"), None, [2, 2])
    write_files(tmp_path, [f"clients/train.{suffix}"])
    with pytest.raises(VmflError, match="its path names no client"):
        load(tmp_path)


def test_a_mistake_in_one_clients_table_names_its_file_and_row(tmp_path):
    write_files(tmp_path, ["ann.csv", "bob.csv"])
    (tmp_path / "bob.csv").write_text("a,b,label\n1,2,0\n1,,1\n")
    with pytest.raises(VmflError, match=r"row 3 of bob\.csv"):
        load(tmp_path)
    (tmp_path / "bob.csv").write_text("a,label\n1,0\n")
    with pytest.raises(VmflError, match=r"bob\.csv: only one has a column 'b'"):
        load(tmp_path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["train/0.npz", "x_train.npy", "parts.pkl"])
def test_pickles_are_never_loaded(tmp_path, name):
    (path := tmp_path / "data" / name).parent.mkdir(parents=True)
    trap = np.array(Trap(tmp_path / "ran"))
    if name.endswith(".pkl"):
        path.write_bytes(pickle.dumps(trap))
    else:
        np.savez(path, data=trap) if name.endswith(".npz") else np.save(path, trap)
    with pytest.raises(VmflError, match="pickle"):
        if name.endswith(".pkl"):
            vmfl.schedule("demo", {"partition": {"name": "indices", "path": path}}, out=tmp_path / "run", quiet=True)
        load(tmp_path / "data")
    assert not (tmp_path / "ran").exists()


def test_a_mapping_of_clients():
    arrays = load({7: (X[:4], Y[:4]), "b": {"x_train": X[4:], "y_train": Y[4:], "x_test": X[:1], "y_test": Y[:1]}})
    assert (arrays.owner_names, arrays.owners.tolist()) == (("7", "b"), [0, 0, 0, 0, 1, 1])
    assert arrays.test_owners.tolist() == [1]


def test_a_hugging_face_dataset_is_read_as_it_shows_itself():
    data = datasets.Dataset.from_dict({"x": X.tolist(), "label": Y, "id": range(6)})
    chosen = data.select([5, 0, 3]).with_format("torch", columns=["x", "label"])
    assert load(chosen, test=chosen).x_train.tolist() == X[[5, 0, 3]].tolist()
    doubled = data.with_transform(lambda batch: {"x": 2 * torch.tensor(batch["x"]), "label": batch["label"]})
    assert load(doubled, test=doubled).x_train.tolist() == (2 * X).tolist()
    streamed = data.to_iterable_dataset()
    assert load(streamed, test=streamed, ignore=["id"]).x_test.tolist() == X.tolist()
    assert load(data).packing.names == ["x", "id"]


def test_a_dataset_dict_of_tables_or_of_arrays():
    table = datasets.Dataset.from_dict({"age": X[:, 0], "label": Y})
    arrays = load(datasets.DatasetDict(train=table, validation=table.select([1]), test=table.select([2])))
    assert (arrays.columns, arrays.x_val.tolist(), arrays.x_test.tolist()) == (("age",), [[2]], [[4]])
    features = datasets.Features(x=datasets.Array2D((1, 2), "float32"), label=datasets.ClassLabel(names=["a", "b"]))
    grids = datasets.Dataset.from_dict({"x": X[:, None], "label": Y}, features)
    assert load(datasets.DatasetDict(train=grids, valid=grids)).x_test.tolist() == X[:, None].tolist()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": [[[1]], [[2, 3]]], "label": [0, 1]}, "row 1.*a list of 2 where row 0 has 1"),
        ({"x": [[1.0], [None]], "label": [0, 1]}, "row 1.*missing"),
        ({"x": [[1], [2]], "label": [0, None]}, "row 1.*label is missing"),
        ({"x": [[1], [2]], "digit": [0, 1]}, "has x, digit; name the labels' column"),
        ({"img": [{"bytes": b"PNG", "path": "a"}], "label": [0]}, "row 0.*not a readable image"),
    ],
)
def test_a_parquet_file_that_is_nearly_right(tmp_path, columns, message):
    datasets.Dataset.from_dict(columns).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(VmflError, match=message):
        load(tmp_path / "a.parquet")


def test_a_torch_dataset_of_dicts():
    data = torch.utils.data.StackDataset(signal=torch.tensor(X), digit=Y, site=list("aabbcc"))
    arrays = load(data, test=data, label="digit", client="site")
    assert (arrays.x_train.tolist(), arrays.y_train.tolist()) == (X.tolist(), Y.tolist())
    assert arrays.owners.tolist() == [0, 0, 1, 1, 2, 2]
    with pytest.raises(VmflError, match=r"row 1.*lacks 'y'"):
        load([{"x": 1, "y": 0}, {"x": 2}])


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_mapped_arrays_stay_on_disk_and_train_as_those_in_memory(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(mapped, "BLOCK_BYTES", 100)
    x, y = SPLITS["train"].x.astype(dtype), SPLITS["train"].y
    (folder := tmp_path / "data").mkdir()
    np.save(folder / "x_train.npy", x)
    np.save(folder / "y_train.npy", y)
    arrays, expected = load(folder), load((x, y))
    assert mapped.is_mapped(arrays.x_train) and np.array_equal(arrays.x_train, expected.x_train)
    assert Feed(arrays.x_train, arrays.y_train, torch.device("cpu")).x.data_ptr() == arrays.x_train.ctypes.data
    losses = []
    for number, data in enumerate([folder, (x, y)]):
        settings = RUN | {"clients": 2, "tasks": {"t": {"data": data, "model": "logreg", "normalize": True}}}
        losses.append(vmfl.train(settings, out=tmp_path / str(number), quiet=True).final["t/loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_bad_value_in_a_later_block_is_named_by_its_row(monkeypatch):
    monkeypatch.setattr(mapped, "BLOCK_BYTES", 32)
    with pytest.raises(VmflError, match=r"row 5 \(from 0\): an input value is missing"):
        load((np.where(X == 11, np.nan, X), Y))


def test_synthetic_data_follows_fedprox():
    def spread_of_means(arrays):
        return np.std([arrays.x_train[arrays.owners == client].mean() for client in range(30)])

    iid, near, far = map(load, ["synthetic-iid", "synthetic-0-0", "synthetic-1-1"])
    assert np.allclose(iid.x_train.var(0), np.arange(1, 61) ** -1.2, rtol=0.1)
    assert spread_of_means(iid) < 0.01 and spread_of_means(near) < 0.2 and 0.7 < spread_of_means(far) < 1.3
    train, test = np.bincount(far.owners), np.bincount(far.test_owners)
    assert len(train) == 30 and (train + test).min() >= 50 and (train == (0.9 * (train + test)).astype(int)).all()


def test_a_folder_wins_over_a_newer_data_sets_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("svhn").mkdir()
    tasks = configure(read({"tasks": {"own": {"data": "svhn"}, "known": {"data": "EMNIST"}}})).tasks
    assert (tasks["own"].data, tasks["known"].data) == (str(tmp_path / "svhn"), "emnist")
