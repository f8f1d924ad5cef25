"""FedScale's device capacities, and availability over simulated time."""

import numpy as np
import pytest

import vmfl
from vmfl.config.devices import rows_for
from vmfl.simulation.trace import Trace
from vmfl.utils.errors import VmflError

TRACE = "client,start,end,period\n0,0,15,100\n1,5,25,100\n1,70,80,100\n2,70,75,100\n"


@pytest.fixture
def settings(blobs, tmp_path):
    """Three clients, each of which needs 10 units of time for its 100 samples."""
    (tmp_path / "trace.csv").write_text(TRACE)
    return {
        "clients": 3,
        "participation": 1,
        "partition": "iid",
        "speeds": {"name": "constant", "value": 10},
        "devices": {"trace": str(tmp_path / "trace.csv")},
        "tasks": {"t": {"data": blobs, "model": "logreg", "cost": 1}},
    }


def test_a_round_takes_those_online_and_waits_if_nobody_is(settings, tmp_path):
    vmfl.schedule(settings, {"rounds": 3}, out=tmp_path / "run", quiet=True)
    result = vmfl.resume(tmp_path / "run", rounds=5, quiet=True)
    assert result.metrics["sim_time"].tolist() == [10, 20, 30, 80, 110]
    assert result.selections.groupby("round")["client"].agg(sorted).tolist() == [[0], [0, 1], [1], [1, 2], [0]]
    (tmp_path / "trace.csv").write_text(TRACE.replace("75", "76"))
    with pytest.raises(VmflError, match="partition or speeds"):
        vmfl.resume(tmp_path / "run", rounds=6, quiet=True)


def test_fedscales_tables_give_its_times(settings, tmp_path):
    """It counts 3 x samples x computation / 1000, and the model's kbits both ways over communication."""
    (tmp_path / "capacity.csv").write_text("client,computation,communication\n1,50,2\n2,20,4\n3,1,1\n4,1,1\n")
    rows = "".join(f"{device},{start},90,100\n" for device, start in ((1, 30), (2, 0), (3, 60), (4, 0)))
    (tmp_path / "trace.csv").write_text("client,active,inactive,finish_time\n" + rows)
    speeds = {"name": "fedscale", "path": tmp_path / "capacity.csv"}
    result = vmfl.schedule(
        settings, {"speeds": speeds, "tasks.t.cost": None, "rounds": 1}, out=tmp_path / "run", quiet=True
    )
    kilobits = (8 * 3 + 3) * 32 / 1024
    assert result.selections["client"].tolist() == [1]
    assert result.final["sim_time"] == pytest.approx(3 * 100 * 20 / 1000 + 2 * kilobits / 4)


def test_without_a_period_the_table_repeats_and_clients_without_data_are_not_waited_for(tmp_path):
    (path := tmp_path / "trace.csv").write_text("client,start,end\nbob,0.1,0.2\nann,0.1,0.3\ncy,0,0.7\n")
    start, online = Trace.read(str(path), ["ann", "bob", "cy"], np.array([True, True, False])).first_online(700.4)
    assert start == pytest.approx(700.8) and sorted(online) == [0, 1]


def test_devices_go_by_name_or_else_in_order():
    assert rows_for("t", ["b", "z", "a"], ["a", "b"], 2) == [2, 0]
    assert rows_for("t", ["1", "2", "3"], ["a", "b"], 2) == [0, 1] == rows_for("t", ["1", "2", "3"], None, 2)
    with pytest.raises(VmflError, match="no row for the data's client 'b'"):
        rows_for("t", ["a", "B"], ["a", "b"], 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("client,start,stop\n0,1,2\n", "needs a column named 'end', but has client, start, stop"),
        ("client,start,end\n0,5,2\n", "row 2: end must be at least its start"),
        ("client,start,end\n0,1,2\n1,1,2\n", "has 2 devices for 3 clients"),
        ("client,start,end\n0,1,1\n1,1,1\n2,0,0\n", "no client that has data is ever online"),
        ("client,start,end,periods\n0,1,2,9\n", "did you mean 'period'"),
    ],
)
def test_a_trace_that_is_nearly_right(settings, tmp_path, text, message):
    (tmp_path / "trace.csv").write_text(text)
    with pytest.raises(VmflError, match=message):
        vmfl.schedule(settings, out=tmp_path / "run", quiet=True)
