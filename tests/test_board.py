"""What TensorBoard shows, asked of TensorBoard's own readers and its HParams back end."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, get_experiment, list_session_groups

import vmfl
from vmfl.output import pictures
from vmfl.policies import MultiFedAvg
from vmfl.utils.errors import Stopped


class Dashboard:
    """The reader that a TensorBoard server keeps open."""

    def __init__(self, folder):
        self.folder, self.runs = str(folder), EventMultiplexer()
        self.context = backend_context.Context(TBContext(data_provider=MultiplexerDataProvider(self.runs, self.folder)))
        self.reload()

    def reload(self):
        self.runs.AddRunsFromDirectory(self.folder).Reload()
        return self

    def steps(self, tag, run="."):
        return [event.step for event in self.runs.Tensors(run, tag)]

    def columns(self):
        request = api_pb2.GetExperimentRequest()
        return get_experiment.Handler(RequestContext(), self.context, "", request).run().hparam_infos

    def rows(self):
        request = api_pb2.ListSessionGroupsRequest(allowed_statuses=api_pb2.Status.values(), slice_size=99)
        return list_session_groups.Handler(RequestContext(), self.context, "", request).run().session_groups


class Stopping(MultiFedAvg):
    def select(self, state, view, key):
        if view.round == 2:
            signal.raise_signal(signal.SIGINT)
        return super().select(state, view, key)


def test_readers_stay_open_across_a_stop_a_kill_and_resumes(train, tmp_path):
    folder, policy = tmp_path / "run0", {"policy": Stopping}
    with pytest.raises(Stopped):
        train(policy)
    dashboard, script = Dashboard(folder), EventAccumulator(str(folder))

    def assert_all_show(rounds):
        expected = list(range(1, rounds + 1))
        assert dashboard.reload().steps("fairness/mean") == Dashboard(folder).steps("fairness/mean") == expected
        assert [event.step for event in script.Reload().Scalars("fairness/mean")] == expected

    assert_all_show(2)
    assert dashboard.rows()[0].sessions[0].status == api_pb2.STATUS_UNKNOWN
    at_round_2 = {name: (folder / name).read_bytes() for name in ("checkpoint.pt", "summary.json")}
    vmfl.resume(folder, policy, quiet=True)
    assert_all_show(6)
    assert dashboard.rows()[0].sessions[0].status == api_pb2.STATUS_SUCCESS

    for name, content in at_round_2.items():  # as if it had been killed in round 6, in the middle of a record
        (folder / name).write_bytes(content)
    with max(folder.glob("events.*")).open("ab") as file:
        file.write(b"torn")
    assert_all_show(6)
    result = vmfl.resume(folder, policy, rounds=4, quiet=True)
    assert_all_show(4)
    shown = [event.value for event in script.Scalars("fairness/mean")]
    assert shown == pytest.approx(result.metrics["fpc_mean"].tolist())


def test_a_stored_run_shows_its_new_rounds_and_its_status(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "stored" / "format-1", tmp_path / "stored")
    dashboard = Dashboard(folder)
    vmfl.resume(folder, rounds=5, quiet=True)
    assert dashboard.reload().steps("fairness/mean") == [1, 2, 3, 4, 5]
    (row,) = Dashboard(folder).rows()
    assert row.hparams["rounds"].number_value == 5 and row.sessions[0].status == api_pb2.STATUS_SUCCESS


def test_hparams_tells_a_sweeps_runs_from_others(small, tmp_path):
    runs = tmp_path / "runs"
    vmfl.sweep(small, {"rounds": 2}, grid={"deadline": [None, 500]}, out=runs / "sweep", quiet=True)
    vmfl.train(small, {"rounds": 3}, out=runs / "a/same/name", quiet=True)
    vmfl.train(small, {"rounds": 3, "local.lr": 1e30, "tasks.a.model": "mlp"}, out=runs / "b/same/name", quiet=True)

    sweep = Dashboard(runs / "sweep")
    assert [column.name for column in sweep.columns() if column.differs] == ["deadline"] == [sweep.columns()[0].name]
    assert [row.hparams["deadline"].string_value for row in sweep.rows()] == ["null", "500.0"]
    everything = Dashboard(runs)
    assert {"rounds", "local.lr", "deadline"} <= {column.name for column in everything.columns() if column.differs}
    statuses = [api_pb2.Status.Name(row.sessions[0].status) for row in everything.rows()]
    assert statuses == ["STATUS_SUCCESS", "STATUS_FAILURE", "STATUS_SUCCESS", "STATUS_SUCCESS"]


@pytest.mark.parametrize(("holdout", "source"), [(0, "test split"), (0.2, "clients' hold-outs")])
def test_a_score_says_which_data_it_comes_from(train, holdout, source):
    dashboard = Dashboard(train({"eval.holdout": holdout}).folder)
    for tag in ("accuracy/mean", "accuracy/a", "loss/b"):
        assert source in dashboard.runs.SummaryMetadata(".", tag).summary_description
        assert (f"holdout_{tag}" in dashboard.runs.Runs()["."]["tensors"]) == bool(holdout)
    assert dashboard.rows()[0].hparams["scored_on"].string_value == source


def timeline(tmp_path, task, statuses):
    rows = "".join(f"1,{client},{task},{status}\n" for client, status in enumerate(statuses))
    (path := tmp_path / "selections.csv").write_text(f"round,client,task,status\n{rows}")
    return np.asarray(pictures.timeline([task], path, len(statuses), 1))


def test_only_clients_that_completed_are_drawn_as_trained(tmp_path):
    pixels = timeline(tmp_path, "a", ["completed", "dropped", "late", "diverged"])
    trained, idle = ((pixels == colour).all(2).sum() for colour in (pictures.PALETTE[0], pictures.NO_UPDATE))
    assert idle / trained == pytest.approx(3, rel=0.02)


@pytest.mark.parametrize("stem", ["fashion-mnist-", "a-very-long-name-" * 11])
def test_task_names_are_drawn_whole(tmp_path, stem):
    first, second = (timeline(tmp_path, stem + last, ["completed"]) for last in "12")
    assert not np.array_equal(first, second)
