"""Ending early, keeping models, watching a run, loading one, and adding to a sweep."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from same import assert_same_run
from test_report import no_figures  # noqa: F401  (a fixture)
from torch import nn

import vmfl
from vmfl.output.results import Result, SweepResult

STORED = Path(__file__).parent / "stored"
POLICY = "import vmfl.policies\nclass Mine(vmfl.policies.MultiFedAvg):\n    size: int = 1\n"


@pytest.fixture
def sweep(small, tmp_path):
    return lambda overrides=None, **options: vmfl.sweep(
        small, {"rounds": 2} | (overrides or {}), **{"out": tmp_path / "sweep", "quiet": True} | options
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("algorithm", ["fedavg", "finetune"])
def test_a_run_that_reaches_its_accuracy_equals_one_of_that_length(train, algorithm):
    settings = {"eval.every": 1, "eval.holdout": 0.2, "algorithm": algorithm}
    accuracies = train(settings).metrics["accuracy"]
    target = accuracies[:3].max()
    rounds = int(accuracies[:3].argmax()) + 1
    early, short = train(settings | {"stop.accuracy": float(target)}), train(settings | {"rounds": rounds})
    assert_same_run(early, short)
    assert early.status == "finished" and early.summary["ended_early"].startswith("accuracy reached")
    assert early.final | {"seconds": 0} == short.final | {"seconds": 0} and early.clients.equals(short.clients)
    torch.testing.assert_close(early.client_model("a", 0), short.client_model("a", 0), rtol=0, atol=0)
    assert len(vmfl.resume(early.folder, rounds=9, quiet=True).metrics) == rounds


@pytest.mark.parametrize("pause", [None, 3, 6])
def test_patience_counts_rounds_since_the_best_evaluation_across_a_resume(small, tmp_path, pause):
    # Nothing is learnt, so round 2 stays the best, and round 6 is the first evaluation 3 or more rounds later.
    settings = {"rounds": 20, "local.lr": 0, "eval.every": 2, "stop.patience": 3}
    run = vmfl.train(small, settings, out=tmp_path / "run", quiet=True, on_round=lambda row: row["round"] != pause)
    assert run.status == ("stopped" if pause == 3 else "finished")
    if pause == 6:  # as if it was killed between its last checkpoint and its status
        (run.folder / "summary.json").write_text(json.dumps(run.summary | {"status": "running"}))
    run = vmfl.resume(run.folder, quiet=True)
    assert (run.status, len(run.metrics), run.summary["ended_early"]) == ("finished", 6, "no improvement since round 2")


def test_without_classes_patience_watches_the_loss(train, small):
    x = np.random.default_rng(0).normal(size=(100, 2)).astype(np.float32)
    small["tasks"] = {"a": {"data": (x, x[:, :1]), "model": "logreg", "loss": "mse"}}
    settings = {"partition": "iid", "eval.every": 1, "stop.patience": 2}
    assert [len(train(settings | {"local.lr": rate}).metrics) for rate in (0, 0.05)] == [3, 6]
    with pytest.raises(vmfl.VmflError, match="needs a task with classes"):
        train({"stop.accuracy": 0.5})


@pytest.mark.parametrize("settings", [{"stop": {}}, {"stop.accuracy": 90}, {"stop.patience": 0}, {"save_every": 0}])
def test_bad_settings(train, settings):
    with pytest.raises(vmfl.VmflError, match=min(settings)):
        train(settings)


def test_the_other_runs_of_a_stack_go_on(sweep, train):
    result = sweep({"rounds": 6}, variants={"early": {"stop.accuracy": 0.01}, "whole": {}})
    assert result.results["round"].tolist() == [3, 6]
    assert_same_run(result.runs[1], train(), atol=1e-5)
    assert vmfl.report(result.folder).table.query("metric == 'accuracy'")["n"].tolist() == [1, 1]


def test_save_every_keeps_the_models_of_those_rounds(train):
    run = train({"save_every": 2, "rounds": 5})
    assert sorted(path.name for path in run.folder.glob("models/round-*")) == ["round-2", "round-4"]
    torch.testing.assert_close(run.state_dict("b", round=2), train({"rounds": 2}).state_dict("b"), rtol=0, atol=0)
    with pytest.raises(vmfl.VmflError, match="no model of round 3: its save_every is 2"):
        run.state_dict("b", round=3)


def test_on_round_gets_each_row_and_its_error_loses_nothing(small, train, tmp_path):
    rows = []

    def log(row):
        rows.append(dict(row))
        row.clear()
        if len(rows) == 2:
            raise ConnectionError("the tracker is down")

    with pytest.raises(vmfl.VmflError, match="the tracker is down"):
        vmfl.train(small, out=tmp_path / "run", quiet=True, on_round=log)
    run = vmfl.resume(tmp_path / "run", quiet=True, on_round=log)
    assert_same_run(run, train())
    assert [row["round"] for row in rows] == [1, 2, 3, 4, 5, 6] and rows[-1] == run.final


def test_on_round_stops_one_run_of_a_sweep(sweep):
    with pytest.raises(vmfl.VmflError, match="workers"):
        sweep(on_round=print, workers=2)
    result = sweep(seeds=2, on_round=lambda row: np.bool_(row["run"] != "0-seed=0"))
    assert result.results[["status", "round"]].values.tolist() == [["stopped", 1], ["finished", 2]]


def test_load(tmp_path):
    run, study = vmfl.load(STORED / "format-1"), vmfl.load(str(STORED / "format-1-sweep"))
    assert isinstance(run, Result) and run.state_dict("digits")["1.weight"].shape == (10, 64)
    assert isinstance(study, SweepResult) and [one.config["seed"] for one in study.runs] == [0, 1]
    with pytest.raises(vmfl.VmflError, match="not the folder of a run or a sweep"):
        vmfl.load(tmp_path)


def test_a_sweep_run_again_adds_only_what_is_new(sweep, train):
    first = sweep(seeds=2)
    before = [(run.folder / "checkpoint.pt").stat().st_mtime_ns for run in first.runs]
    played = set()
    again = sweep(grid={"local.lr": [0.2, 0.1]}, seeds=3, on_round=lambda row: played.add(row["run"]))
    assert played == {"2-lr=0.2-seed=0", "3-lr=0.2-seed=1", "4-lr=0.2-seed=2", "5-lr=0.1-seed=2"}
    assert again.results["local.lr"].tolist() == [0.1, 0.1, 0.2, 0.2, 0.2, 0.1]
    assert [(run.folder / "checkpoint.pt").stat().st_mtime_ns for run in first.runs] == before
    assert_same_run(again.runs[5], train({"rounds": 2, "seed": 2}), atol=1e-5)

    longer = sweep({"rounds": 3}, grid={"local.lr": [0.2]})  # the runs that it does not name stay as they are
    assert longer.results["round"].tolist() == [2, 2, 3, 2, 2, 2]
    assert vmfl.resume(longer.folder, rounds=3, quiet=True).results["round"].tolist() == [3] * 6


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({"local.lr": 0.5}, {"seeds": [7]}, r"has local\.lr=0\.1, and this one has local\.lr=0\.5"),
        ({"rounds": 1}, {}, "has rounds=2"),
        ({}, {"training": False}, "with training"),
    ],
)
def test_another_sweep_is_not_mixed_in(sweep, overrides, options, message):
    folder = sweep().folder
    before = contents(folder)
    with pytest.raises(vmfl.VmflError, match=message):
        sweep(overrides, **options)
    sweep(seeds=3, dry_run=True)
    assert contents(folder) == before


def test_changed_code_is_refused_but_a_comment_is_no_change(sweep, tmp_path):
    path = tmp_path / "mine.py"
    settings = {"policy": f"{path}:Mine"}
    path.write_text(POLICY)
    sweep(settings)
    path.write_text(f"# a remark\n{POLICY}")
    table = vmfl.report(sweep(settings, seeds=2).folder).table.query("metric == 'accuracy'")
    assert table[["method", "n"]].values.tolist() == [["mine.py:Mine", 2]]
    path.write_text(f"{POLICY}OTHER = 2\n")
    with pytest.raises(vmfl.VmflError, match="policy has changed"):
        sweep(settings, seeds=3)


def test_another_object_of_the_same_name_is_not_taken_for_the_stored_one(sweep):
    sweep({"tasks.a.loss": nn.CrossEntropyLoss()})
    assert len(sweep({"tasks.a.loss": nn.CrossEntropyLoss()}, seeds=2).runs) == 2
    with pytest.raises(vmfl.VmflError, match="a/loss has changed"):
        sweep({"tasks.a.loss": nn.CrossEntropyLoss(label_smoothing=0.5)}, seeds=3)


def test_a_stored_sweep_gains_a_seed(tmp_path):
    folder = shutil.copytree(STORED / "format-1-sweep", tmp_path / "stored")
    result = vmfl.sweep(
        folder / "0-seed=0/config.yaml", {"eval.batchnorm": "averaged"}, seeds=3, out=folder, quiet=True
    )
    assert result.results["run"].tolist() == ["0-seed=0", "1-seed=1", "2-seed=2"]


def test_one_client_with_all_the_data_is_centralised_training(train, small, blobs, tmp_path):
    del small["tasks"]["b"]
    model, data = nn.Linear(8, 3), np.load(blobs)
    torch.save({f"1.{name}": value for name, value in model.state_dict().items()}, tmp_path / "init.pt")
    run = train({"clients": 1, "per_round": 1, "local.batch_size": 300, "tasks.a.init": str(tmp_path / "init.pt")})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(6):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.tensor(data["x_train"])), torch.tensor(data["y_train"])).backward()
        optimizer.step()
    torch.testing.assert_close(run.state_dict("a")["1.weight"], model.weight.detach())


def test_adding_to_a_sweep_warns_only_of_the_new_runs(small, tmp_path, caplog):
    for seeds in (1, 2):
        caplog.clear()
        sweep = vmfl.sweep(small, {"rounds": 1, "deadline": 1e-3}, seeds=seeds, out=tmp_path / "sweep", quiet=True)
    assert [str(run.folder) in caplog.text for run in sweep.runs] == [False, True]
