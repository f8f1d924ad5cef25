import numpy as np
import pytest

from vmfl.config.devices import Devices, LogNormal, SpeedTable, Stragglers
from vmfl.simulation.clock import Fleet, Status, Work, play
from vmfl.utils.errors import VmflError


def timeline(speeds, *, epochs=1, steps=0, deadline=np.inf, devices=None, stragglers=None, partial=False, quorum=None):
    """Clients of 25 samples, at a cost of 2 a sample, in batches of 10, for a model of 100 bytes."""
    same = np.ones(len(speeds), int)
    work = Work(
        np.arange(len(speeds)), 0 * same, *(value * same for value in (25, 10, epochs, steps, 2.0, 200, deadline, 0))
    )
    fleet = Fleet.of({"speed": np.array(speeds, float)}, Devices(**devices or {}))
    quorums = None if quorum is None else np.array([quorum])
    found = play(work, fleet, np.array([len(speeds)]), Stragglers(**stragglers or {}), [7], partial, quorums)
    return found._replace(elapsed=found.elapsed.item())


def test_a_round_lasts_as_long_as_its_slowest_client():
    found = timeline([1, 2, 0.5], epochs=2)
    assert (found.duration.tolist(), found.steps.tolist(), found.elapsed) == ([100, 50, 200], [6, 6, 6], 200)


def test_bandwidth_and_fixed_steps():
    assert timeline([1], steps=4, devices={"bandwidth": 50}).duration.tolist() == [2 * 35 + 4]


def test_a_deadline_cuts_off_late_clients():
    found = timeline([1, 2, 0.5], deadline=50)
    assert (found.status.tolist(), found.steps.tolist(), found.elapsed) == ([0, 0, Status.late], [3, 3, 0], 50)


def test_partial_work_is_the_whole_epochs_that_fit():
    found = timeline([1, 4, 0.25], epochs=3, deadline=120, partial=True)
    assert (found.steps.tolist(), found.status.tolist()) == ([6, 9, 0], [0, 0, Status.late])


def test_a_quorum_awaits_only_the_fastest():
    found = timeline([1, 2, 0.5], quorum=np.array([2]))
    assert (found.status.tolist(), found.elapsed) == ([0, 0, Status.late], 50)


def test_stragglers_do_part_of_their_epochs_or_are_dropped():
    epochs = timeline([1] * 4000, epochs=4, stragglers={"share": 0.6}).steps // 3
    assert np.bincount(epochs) / 4000 == pytest.approx([0, 0.2, 0.2, 0.2, 0.4], abs=0.03)
    dropped = timeline([1] * 4000, epochs=4, stragglers={"share": 0.6, "drop": True}).status == Status.dropped
    assert (dropped == (epochs < 4)).all()
    assert (timeline([1] * 50, stragglers={"share": 1, "drop": True}).status == Status.completed).all()  # one epoch


def test_drop_out():
    found = timeline([1] * 4000, devices={"dropout": 0.25})
    assert (found.status == Status.dropped).mean() == pytest.approx(0.25, abs=0.03)
    assert not found.steps[found.status == Status.dropped].any()


def test_lognormal_speeds():
    speeds = LogNormal().draw(None, 20_000, np.random.default_rng(0))["speed"]
    assert (speeds.min(), speeds.max()) == (0.2, 2) and np.median(speeds) == pytest.approx(np.exp(-0.3), rel=0.02)


def test_a_table_goes_by_its_client_column(tmp_path):
    (path := tmp_path / "devices.csv").write_text("client,speed\n1,5\n0,7\n")
    table = SpeedTable(path=str(path))
    assert table.draw(None, 2, None)["speed"].tolist() == [7, 5]
    assert table.draw(["1", "0"], 2, None)["speed"].tolist() == [5, 7]
    with pytest.raises(VmflError, match="no row for the data's client 'x'"):
        table.draw(["x", "0"], 2, None)
    with pytest.raises(VmflError, match="2 rows for 3 clients"):
        table.draw(None, 3, None)
