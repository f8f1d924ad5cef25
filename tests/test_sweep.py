import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from same import assert_same_run
from torch import nn

import vmfl
from vmfl.engine import evaluator
from vmfl.policies import POLICIES
from vmfl.utils.errors import Stopped


@pytest.fixture
def sweep(small, tmp_path):
    return lambda overrides=None, **options: vmfl.sweep(
        small, overrides, **{"out": tmp_path / "sweep", "quiet": True} | options
    )


def test_each_run_equals_the_same_run_alone(sweep, train, capsys):
    variants = {
        "prox": {"local.prox_mu": 1, "server": "fedavgm", "rounds": 4},
        "narrow": {"policy": "fairhetero", "local.momentum": 0.5, "clients": 7, "eval.holdout": 0.2},
        "hard": {"policy": "fedbalancer", "partition": "iid"},
        "other batches": {"local.batch_size": 5},
    }
    result = sweep({"tasks.a.model": "mlp"}, variants=variants, grid={"local.lr": [0.01, 0.1]}, quiet=False)
    assert "8 run(s) in 2 stack(s)" in capsys.readouterr().out
    assert list(result.results.columns[:5]) == ["run", "variant", "local.lr", "seed", "status"]
    assert result.results["accuracy"].tolist() == pytest.approx([run.final["accuracy"] for run in result.runs])
    for run in (result.runs[number] for number in (0, 3, 5, 6)):  # each variant, at one rate or the other
        assert_same_run(run, train(None, run.folder / "config.yaml"), atol=1e-5)
    assert len(vmfl.report(result.folder).table)


class Permuting(nn.Linear):
    def __init__(self):
        super().__init__(8, 3)
        self.order = np.random.permutation(8).tolist()

    def forward(self, x):
        return super().forward(x[:, self.order])


@pytest.mark.parametrize(
    "model", [Permuting, lambda: nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 3))]
)
def test_seeds_keep_their_own_constants(sweep, train, model):
    result = sweep({"tasks.a.model": model}, seeds=[3, 5])
    assert_same_run(result.runs[1], train({"tasks.a.model": model, "seed": 5}), atol=1e-5)


class Scaling(nn.Linear):
    def forward(self, x):
        x *= 3
        return super().forward(x)


@pytest.mark.parametrize(
    "model",
    [
        lambda: nn.Linear(64, 3),
        lambda: nn.Sequential(nn.Linear(64, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Linear(4, 3)),
        lambda: Scaling(64, 3),
    ],
)
def test_each_runs_scores_are_those_of_its_own_model(sweep, model, monkeypatch):
    monkeypatch.setitem(evaluator._BATCH_BYTES, "cpu", 1)
    x = torch.randn(1000, 64, generator=torch.Generator().manual_seed(0))
    y = x[:, :3].argmax(1)
    data = {"x_train": x[:200], "y_train": y[:200], "x_test": x, "y_test": y}
    for run in sweep({"tasks.a.model": model, "tasks.a.data": data, "partition": "iid"}, seeds=6).runs:
        (module := model().eval()).load_state_dict(torch.load(run.folder / "models" / "a.pt"))
        outputs = module(x.clone()).detach()
        assert run.final["a/loss"] == pytest.approx(float(nn.functional.cross_entropy(outputs, y)), rel=1e-5)
        assert run.final["a/accuracy"] == pytest.approx(float((outputs.argmax(1) == y).double().mean()))


def two_layers(between, after=lambda outputs: outputs, zero=False):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(800, 4), nn.Linear(4, 2)
            if zero:
                nn.init.zeros_(self.last.weight), nn.init.zeros_(self.last.bias)

        def forward(self, x):
            return after(self.last(between(self, self.first(x))))

    return Net


AWKWARD = {
    "flat outputs": {"model": two_layers(lambda _, h: h, torch.flatten)},
    "strides behind zeros": {"model": two_layers(lambda _, h: h.as_strided(h.shape, (3, 1)), zero=True)},
    "noise": {"model": two_layers(lambda _, h: torch.distributions.Normal(h, 1).rsample())},
    "noise in eval only": {"model": two_layers(lambda net, h: nn.functional.dropout(h, 0.5, not net.training))},
    "changed targets": {"model": two_layers(lambda _, h: h), "loss": lambda outputs, y: (outputs - y.add_(1)).square()},
}


@pytest.mark.parametrize("case", AWKWARD)
def test_a_run_is_scored_in_a_stack_as_it_is_alone(sweep, small, train, case):
    x = torch.randn(500, 800, generator=torch.Generator().manual_seed(0))
    small["tasks"] = {"a": {"data": (x, x[:, :2].clone()), "loss": "mse"} | AWKWARD[case]}
    settings = {"rounds": 2, "local.lr": 0.01, "partition": "iid"}
    assert_same_run(sweep(settings, seeds=2).runs[1], train(settings | {"seed": 1}), atol=1e-5)


def test_a_metric_that_refuses_one_runs_outputs_fails_only_that_run(sweep, train):
    def bounded(outputs, y):
        assert outputs.abs().max() < 1e4
        return outputs.mean()

    settings = {"tasks.a.metrics": {"bounded": bounded}}
    result = sweep(settings, variants={"wild": {"local.lr": 1e8}, "fine": {}})
    assert result.results["status"].tolist() == ["failed", "finished"]
    assert_same_run(result.runs[1], train(settings), atol=1e-5)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"local.lr": [0.1, -1]}, r"local\.lr.*lr=-1"),
        ({"clients": [10, 1000]}, "cannot give 1,000 clients"),
        ({"tasks.a.model": ["mlp", "cnn"]}, "cannot build the model"),
        ({"clients": list(range(1, 200)), "rounds": list(range(1, 200))}, "limit is 10,000"),
    ],
)
def test_every_run_is_checked_before_any_starts(sweep, tmp_path, grid, message):
    with pytest.raises(vmfl.VmflError, match=message):
        sweep(grid=grid)
    assert not (tmp_path / "sweep").exists()


def test_a_dry_run_writes_nothing(sweep, tmp_path, capsys):
    sweep(grid={"local.batch_size": [4, 8]}, seeds=3, dry_run=True, quiet=False)
    shown = capsys.readouterr().out
    assert "6 run(s) in 2 stack(s)" in shown and "MiB" in shown and "5-batch_size=8-seed=2" in shown
    assert not (tmp_path / "sweep").exists()


def test_one_runs_trouble_does_not_stop_the_others(sweep, train):
    class Breaking(POLICIES["multifedavg"]):
        def observe(self, state, view, feedback):
            return {"x": torch.tensor(1 / (3 - view.round))}

    variants = {"=error": {"policy": Breaking}, "diverges": {"local.lr": 1e30}, "fine": {}}
    result = sweep({"tasks.a.model": "mlp"}, variants=variants)
    table = result.results
    assert table["status"].tolist() == ["failed", "diverged", "finished"]
    assert "ZeroDivisionError" in table["error"][0] and table["round"][0] == 2 and table["variant"][0] == "=error"
    assert_same_run(result.runs[2], train({"tasks.a.model": "mlp"}), atol=1e-5)


def test_a_stopped_sweep_resumes_without_repeating_work(sweep, train, tmp_path):
    selected = []

    class Stopping(POLICIES["multifedavg"]):
        def select(self, state, view, key):
            selected.append(view.round)
            if len(selected) == 15:  # in the second stack
                signal.raise_signal(signal.SIGTERM)
            return super().select(state, view, key)

    with pytest.raises(Stopped):
        sweep({"policy": Stopping}, grid={"local.batch_size": [4, 8, 16]}, seeds=2)
    result = vmfl.resume(tmp_path / "sweep", {"policy": Stopping}, quiet=True)
    assert len(selected) == 36 and set(result.results["status"]) == {"finished"}
    assert_same_run(result.runs[3], train({"seed": 1}), atol=1e-5)

    del selected[14:]  # so an extension is stopped too, in its first stack
    with pytest.raises(Stopped):
        vmfl.resume(result.folder, {"policy": Stopping}, rounds=8, quiet=True)
    assert set(vmfl.resume(result.folder, {"policy": Stopping}, quiet=True).results["round"]) == {8}


DYING = """
import os, pathlib, signal
from vmfl.policies import POLICIES


class Dying(POLICIES["multifedavg"]):
    def select(self, state, view, key):
        if view.round == 4 and "MAY_DIE" in os.environ:
            try:
                pathlib.Path(__file__).with_name("died").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
            except FileExistsError:
                pass
        return super().select(state, view, key)
"""


@pytest.mark.slow
def test_a_scheduler_with_two_workers_of_which_one_is_killed(small, train, tmp_path):
    from distributed import Client, LocalCluster

    (tmp_path / "policy.py").write_text(DYING)
    (config := tmp_path / "config.yaml").write_text(yaml.safe_dump(small | {"policy": "policy.py:Dying"}))
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", protocol="tcp") as cluster:
        address = cluster.scheduler_address
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--no-nanny", "--no-dashboard"]
        command += ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--nthreads", "1"]
        workers = [
            subprocess.Popen(command, env=os.environ | {"MAY_DIE": "1"}, stderr=subprocess.DEVNULL) for _ in range(2)
        ]
        try:
            with Client(address) as client:
                client.wait_for_workers(2, timeout=120)
            result = vmfl.sweep(config, seeds=4, scheduler=address, out=tmp_path / "sweep", quiet=True)
            assert sorted(worker.poll() or 0 for worker in workers) == [-signal.SIGKILL, 0]
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert set(result.results["status"]) == {"finished"}
    for seed, run in enumerate(result.runs):
        assert_same_run(run, train({"seed": seed}), atol=1e-5)


def test_a_setting_reaches_every_choice_of_the_grid_that_has_it(sweep):
    result = sweep({"partition.alpha": 7}, grid={"partition": ["lda", "iid", "dirichlet"]}, training=False)
    partitions = [yaml.safe_load((run.folder / "config.yaml").read_text())["partition"] for run in result.runs]
    assert [partition.get("alpha") for partition in partitions] == [7, None, 7]


def test_a_setting_that_no_run_would_get_is_refused(sweep):
    with pytest.raises(ValueError, match="not a setting of any choice in the grid"):
        sweep({"server.tau": 1}, grid={"server": ["fedavg", "fedavgm"]})
    with pytest.raises(ValueError, match="every variant gives it its own value"):
        sweep({"clients": 5}, variants={"few": {"clients": 4}, "more": {"clients": 8}})


def test_numpy_values_in_a_grid(sweep):
    results = sweep(grid={"local.lr": np.logspace(-2, -1, 2), "clients": np.arange(5, 6)}, training=False).results
    assert results[["local.lr", "clients"]].to_numpy().tolist() == [[0.01, 5], [0.1, 5]]


def test_models_given_as_objects_stay_apart(sweep):
    models = [lambda: nn.Linear(8, 3), lambda: nn.Linear(8, 3, bias=False)]
    result = sweep(grid={"tasks.a.model": models}, seeds=2)
    assert result.results["tasks.a.model"].nunique() == 2
    assert vmfl.report(result.folder).table.query("metric == 'accuracy'")["n"].tolist() == [2, 2]
    with pytest.raises(ValueError, match="resume each run's own folder"):
        vmfl.resume(result.folder, {"tasks.a.model": models[0]}, rounds=7)


def test_an_object_is_given_again_only_to_the_runs_that_had_it(sweep):
    class Own(POLICIES["multifedavg"]):
        K: int = 1

    folder = sweep(grid={"policy": [Own(K=2), "oort"]}).folder
    resumed = vmfl.resume(folder, {"policy": Own}, rounds=7, quiet=True)
    policies = [yaml.safe_load((run.folder / "config.yaml").read_text())["policy"] for run in resumed.runs]
    assert resumed.results["round"].tolist() == [7, 7] and policies[0]["K"] == 2 and policies[1]["name"] == "oort"


def test_a_bad_group_ends_only_its_own_run(sweep):
    class Lost(POLICIES["multifedavg"]):
        def plan(self, state, view, cohort, samples, key):
            return vmfl.Plan(group=torch.ones_like(cohort.tasks))

    assert sweep(grid={"policy": [Lost, "oort"]}).results["status"].tolist() == ["failed", "finished"]
