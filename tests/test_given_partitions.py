"""Partitions that were made elsewhere."""

import json

import numpy as np
import pytest

import vmfl
from vmfl.config.loading import configure, read
from vmfl.simulation.cache import Cache
from vmfl.simulation.population import draw_population, with_clients
from vmfl.utils.errors import VmflError

X, Y = np.arange(120.0)[:, None], np.arange(120) * 7 % 12  # a sample's input is its index
DATA = {"x_train": X, "y_train": Y, "x_test": X, "y_test": Y}
LISTS = {"c10": [3, 4, 119], "c2": [0, 7], "empty": []}


def settings(partition, data=DATA, **task):
    return {"rounds": 1, "partition": partition, "tasks": {"t": {"data": data, "model": "logreg", **task}}}


def clients_of(given, overrides=None):
    """Each client's inputs, by its name."""
    config = with_clients(configure(read(given), overrides), cache := Cache())
    arrays = cache.arrays(config.tasks["t"])
    population = draw_population(config, cache, [arrays])
    index = population.training[0]
    inputs = np.split(arrays.x_train[index.samples, 0].astype(int), index.first[1:])
    return {name: sorted(own.tolist()) for name, own in zip(population.names, inputs, strict=True)}


def test_indices_in_each_form(tmp_path):
    (tmp_path / "parts.json").write_text(json.dumps(LISTS), "utf-8-sig")
    np.savez(tmp_path / "parts.npz", **LISTS)
    sets = {name: set(own) for name, own in LISTS.items()}
    for given in (LISTS, sets, tmp_path / "parts.json", {"name": "indices", "path": str(tmp_path / "parts.npz")}):
        assert clients_of(settings(given)) == LISTS == clients_of(settings("iid"), {"partition": given})
    assert list(clients_of(settings(LISTS))) == ["c2", "c10", "empty"]
    assert clients_of(settings(np.array([[5, 1], [2, 0]]))) == {"0": [1, 5], "1": [0, 2]}


def test_indices_count_the_samples_before_any_are_held_out():
    halves = clients_of(settings([range(60), range(60, 120)], data=(X, Y)))
    assert max(halves["0"]) < 60 <= min(halves["1"]) and len(halves["0"] + halves["1"]) == 96
    assert sum(map(len, clients_of(settings([range(60), range(60, 120)], fraction=0.25)).values())) == 30


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": [1, 120]}, "client a: has the index 120, but the samples run from 0 to 119"),
        ({"a": [-1]}, "has the index -1"),
        ({"a": [0.5]}, "whole numbers"),
        ({"a": [True, False]}, "whole numbers"),
        ({"a": [[1], [2, 3]]}, "whole numbers"),
        ([0, 1, 1, 0], "client 0: must be a flat list"),
        ({"a": {"train": [1], "test": [2]}}, "has the keys train, test"),
        ({"a": []}, "gives no client a training sample"),
        (3, "must hold a list of indices for each client"),
    ],
)
def test_indices_that_are_nearly_right(tmp_path, content, message):
    (tmp_path / "parts.json").write_text(json.dumps(content))
    with pytest.raises(VmflError, match=message):
        clients_of(settings(tmp_path / "parts.json"))


def test_shared_samples_are_announced_and_allow_no_hold_out(caplog):
    assert clients_of(settings([[0, 1], [1, 2]])) == {"0": [0, 1], "1": [1, 2]}
    assert "1 samples are listed more than once" in caplog.text
    with pytest.raises(VmflError, match="would train on held-out ones"):
        clients_of(settings([[0, 1], [1, 2]]), {"eval.holdout": 0.5})


def test_a_resume_needs_the_same_indices(tmp_path, blobs):
    vmfl.schedule(settings(LISTS, blobs), out=tmp_path / "run", quiet=True)
    with pytest.raises(VmflError, match="partition was a Python object"):
        vmfl.resume(tmp_path / "run", rounds=2, quiet=True)
    for other in ({"c10": [3, 4, 118], "c2": [0, 7], "empty": []}, {"c10": [3, 4], "c2": [0, 7, 119], "empty": []}):
        with pytest.raises(VmflError, match="partition or speeds"):
            vmfl.resume(tmp_path / "run", {"partition": other}, rounds=2, quiet=True)
    assert vmfl.resume(tmp_path / "run", {"partition": LISTS}, rounds=2, quiet=True).final["round"] == 2


def test_a_tasks_own_indices_are_given_again_under_their_key(tmp_path, blobs):
    own = {"tasks.t.partition": LISTS}
    vmfl.schedule(settings("iid", blobs), own, out=tmp_path / "run", quiet=True)
    assert len(vmfl.resume(tmp_path / "run", own, rounds=2, quiet=True).clients) == 3


class ByRemainder:
    """Has the interface of a Flower partitioner."""

    num_partitions, dataset = 2, None

    def __init__(self, column):
        self.column = column

    def is_dataset_assigned(self):
        return self.dataset is not None

    def load_partition(self, client):
        return self.dataset.select(np.flatnonzero(np.array(self.dataset[self.column]) % 2 == client))


def test_a_partitioner_sees_the_labels_as_stored_and_can_be_used_again(tmp_path):
    partitioner, data = ByRemainder("label"), DATA | {"y_train": Y + 1, "y_test": Y + 1}
    assert clients_of(settings(partitioner, data))["1"] == np.flatnonzero(Y % 2 == 0).tolist()
    grid = {"partition": [partitioner, LISTS, "iid"]}
    sweep = vmfl.sweep(settings("iid"), grid=grid, training=False, out=tmp_path / "sweep", quiet=True)
    assert [len(run.clients) for run in sweep.runs] == [2, 3, 40]
    with pytest.raises(VmflError, match="ByRemainder fails on the columns label"):
        clients_of(settings(ByRemainder("digit")))
    partitioner.dataset = pytest.importorskip("datasets").Dataset.from_dict({"label": Y})
    with pytest.raises(VmflError, match="already has a data set"):
        clients_of(settings(partitioner))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("Iid", [5]),
        ("Dirichlet", [4, "label", 0.5]),
        ("Pathological", [4, "label", 3]),
        ("Shard", [4, "label", 2]),
        ("NaturalId", ["writer"]),
        ("Linear", [4]),
    ],
)
def test_flowers_own_partitioners_give_the_parts_that_they_give_alone(kind, arguments):
    make = getattr(pytest.importorskip("flwr_datasets.partitioner"), f"{kind}Partitioner")
    data = pytest.importorskip("datasets").Dataset.from_dict(
        {"x": X, "label": Y, "writer": [f"w{index % 11}" for index in range(120)]}
    )
    alone = make(*arguments)
    alone.dataset = data
    parts = (alone.load_partition(client)["x"] for client in range(alone.num_partitions))
    expected = {str(client): sorted(int(x) for (x,) in part) for client, part in enumerate(parts)}
    assert clients_of(settings(make(*arguments), data, test_data=data, client_column="writer")) == expected
