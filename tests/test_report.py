"""Reports on small made-up run folders, with the numbers worked out by hand."""

import csv
import importlib
import io
import json
import re
from html import escape

import numpy as np
import pytest
import torch
import yaml
from rich.console import Console

import vmfl
from vmfl.output.text import cell
from vmfl.reports import report
from vmfl.reports.uniform import uniform_counts
from vmfl.utils.errors import VmflError

T2 = 4.302653  # Student's t at 97.5%, with two degrees of freedom
HOSTILE = ["<b>", "$x_$", "=1+1", "a|b", "_a&%", "[red]"]


@pytest.fixture(autouse=True)
def no_figures(request, monkeypatch):
    """Drawing is most of the time, so only the tests about figures do it."""
    if "figures" not in request.node.name:
        monkeypatch.setattr(importlib.import_module("vmfl.reports"), "pictures", lambda *_: [])


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([cell(str(value)) for value in row] for row in rows)


def make(root, final=0.8, *, task="t", status="finished", done=4, variant=None, mode="train", regression=False, **keys):
    """Four rounds of two clients. Accuracy is `final` / 2 at round 2, and `final` at round 4. A round lasts 10."""
    number, same_fpc = len(list(root.glob("run*"))), keys.pop("same_fpc", False)
    folder = root / f"run{number:02}"
    folder.mkdir(parents=True)
    config = {"seed": 0, "device": "cpu", "clients": 2, "rounds": 4, "participation": 1.0, "per_round": None}
    config |= {"policy": {"name": "base"}, "partition": {"name": "dirichlet", "alpha": 0.1}}
    config |= {"tasks": {task: {"data": "d", "local": None}}, **keys}
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    summary = {"format": 1, "mode": mode, "status": status, "variant": variant, "grid": {}}
    if status != "pending":
        summary |= {"round": done, "final": {f"{task}/test_accuracy": 0.25}, "tasks": {task: {"classes": ["$_$", "b"]}}}
        rows = [["round", "seconds", "sim_time", "fpc_inter", "fpc_intra", "fpc_mean", "coverage", "accuracy"]]
        rows[0] += [f"{task}/accuracy", f"{task}/loss", f"{task}/train_loss"]
        for r in range(1, done + 1):
            evaluated = r % 2 == 0 and mode == "train"
            accuracy = final * r / 4 if evaluated and not regression else ""
            loss = 1 - final * r / 4 if evaluated else ""
            fpc = r / 10 * (1 if same_fpc else 1 - number / 100)
            rows.append([r, r, 10 * r, fpc, fpc, fpc, 1, accuracy, accuracy, loss, 1])
        write_csv(folder / "metrics.csv", rows)
        clients = [["client", "task", "samples", "speed", "cost"], [0, task, 30, 1, 1], [1, task, 10, 1, 1]]
        write_csv(folder / "clients.csv", clients)
        np.savez(folder / "partition.npz", task0=np.array([[20, 10], [0, 10]]))
    (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def seeds(root, finals, **keys):
    for seed, final in enumerate(finals):
        make(root, final, seed=seed, **keys)


def rows(result, metric="accuracy"):
    return result.table[result.table["metric"] == metric].set_index("method")


def labels(result):
    return list(dict.fromkeys(zip(result.table["setting"], result.table["method"], strict=True)))


def shown(result, width=120):
    console = Console(file=io.StringIO(), width=width)
    result.show(console)
    return console.file.getvalue()


def test_cell():
    assert [cell(text) for text in ("=1+1", "-x", "@a", "\ta", "-1+1")] == ["'=1+1", "'-x", "'@a", "'\ta", "'-1+1"]
    assert [cell(text) for text in ("-0.3", "+1e-5", "a=b", "")] == ["-0.3", "+1e-5", "a=b", ""]


def test_means_intervals_and_marks(tmp_path):
    seeds(tmp_path, [0.7, 0.8, 0.9], policy={"name": "high"})  # 0.8 +- 0.248
    seeds(tmp_path, [0.59, 0.6, 0.61], policy={"name": "near"})
    seeds(tmp_path, [0.49, 0.5, 0.51], policy={"name": "low"})  # reaches 0.525, short of 0.552
    result = report(tmp_path)
    assert rows(result).loc["high", ["mean", "ci95", "n"]].tolist() == pytest.approx([0.8, T2 * 0.1 / 3**0.5, 3])
    for metric in ("accuracy", "t/loss"):
        assert rows(result, metric)["mark"].to_dict() == {"high": "best", "near": "overlaps", "low": ""}
    assert "| **80.00 ± 24.84** |" in (tmp_path / "report/table.md").read_text("utf-8")
    assert r"& 60.00 $\pm$ 2.48$^\dagger$ &" in (tmp_path / "report/table.tex").read_text("utf-8")
    narrow = shown(result, 45)
    assert "80.00 ± 24.84*" in narrow and "FPC mean" in narrow


def test_differences_pair_by_seed_within_a_setting(tmp_path):
    for alpha, finals in {0.1: [0.2, 0.5, 0.8], 1.0: [0.1, 0.1]}.items():
        partition = {"name": "dirichlet", "alpha": alpha}
        seeds(tmp_path, finals, partition=partition)
        seeds(tmp_path, [0.21, 0.52, 0.83], partition=partition, policy={"name": "new", "power": 2})
    new = rows(report(tmp_path, baseline="base")).loc["new"].set_index("setting")[["diff", "diff_ci95", "pairs"]]
    assert new.loc["partition.alpha=0.1"].tolist() == pytest.approx([0.02, T2 * 0.01 / 3**0.5, 3])
    assert new.loc["partition.alpha=1", ["diff", "pairs"]].tolist() == pytest.approx([(0.11 + 0.42) / 2, 2])
    for baseline in ("1.0", "partition.alpha=1"):
        by_alpha = rows(report(tmp_path, baseline=baseline)).loc["partition.alpha=0.1"].set_index("setting")
        assert by_alpha["diff"].to_dict() == pytest.approx({"base": (0.1 + 0.4) / 2, "new": 0})


def test_target(tmp_path):
    seeds(tmp_path, [1.0, 0.6, 0.4])  # at round 2, at round 4, never
    seeds(tmp_path, [0.1], policy={"name": "weak"})
    result = report(tmp_path, target=0.5)
    assert rows(result, "rounds_to_target").loc["base", ["mean", "n", "mark"]].tolist() == [3, 2, ""]
    assert rows(result, "time_to_target").loc["base", "mean"] == 30
    assert "(2 of 3)" in shown(result) and "not reached" in shown(result)


def test_at_and_last(tmp_path):
    run = make(tmp_path)
    early, averaged = report(run, at=2), report(run, last=3)
    assert [rows(early, metric)["mean"].item() for metric in ("accuracy", "fpc_mean")] == [0.4, 0.2]
    assert rows(early, "t/test_accuracy").empty
    means = [rows(averaged, metric)["mean"].item() for metric in ("accuracy", "fpc_mean", "t/test_accuracy")]
    assert means == pytest.approx([0.6, 0.4, 0.25])
    assert rows(report(run, last=2))["mean"].item() == 0.8


def test_unfinished_runs_are_named_and_left_out(tmp_path):
    make(tmp_path, 0.8)
    make(tmp_path, 0.1, seed=1, status="diverged", done=2)
    make(tmp_path, seed=2, status="pending")
    killed = make(tmp_path, 0.4, seed=3, status="running", done=3)
    with (killed / "metrics.csv").open("a") as file:
        file.write("4,4,40,0.")
    result = report(tmp_path)
    assert rows(result)[["mean", "runs"]].values.tolist() == [[0.8, "1 of 4 (1 diverged, 1 pending, 1 running)"]]
    assert f"Left out: {killed}, running at round 3" in result.notes
    early = report(tmp_path, at=2)
    assert rows(early)["mean"].item() == pytest.approx((0.4 + 0.2) / 2)
    assert f"Counted: {killed}, running at round 3" in early.notes


def test_a_repeated_seed_counts_once(tmp_path):
    make(tmp_path, 0.2, status="stopped", done=2)
    run = make(tmp_path, 0.8, device="cuda")
    result = report([tmp_path, run])
    assert rows(result)[["mean", "runs"]].values.tolist() == [[0.8, "1"]]
    assert len(result.notes) == 1 and "repeats seed 0" in result.notes[0]


def test_labels(tmp_path):
    for policy in ({"name": "a", "power": 1}, {"name": "a", "power": 2}, {"name": "b", "power": 3}):
        make(tmp_path / "choices", policy=policy)
    expected = [("", "a, policy.power=1"), ("", "a, policy.power=2"), ("", "b")]
    assert labels(report(tmp_path / "choices")) == expected
    assert rows(report(tmp_path / "choices", baseline="a, policy.power=2"))["pairs"].count() == 2
    with pytest.raises(VmflError, match="ambiguous"):
        report(tmp_path / "choices", baseline="a")

    for clients in (100, 20):
        make(tmp_path / "variants", variant="prox", local={"mu": 2}, clients=clients)
    make(tmp_path / "variants", variant="plain", local={"mu": 0}, clients=20)
    expected = [("clients=20", "plain"), ("clients=20", "prox"), ("clients=100", "prox")]
    result = report(tmp_path / "variants", baseline="plain")
    assert labels(result) == expected
    assert result.notes == ["No differences for clients=100"]


def test_uniform_score(tmp_path):
    # Both clients every round: shares 1/2 and 1/2 against 3/4 and 1/4, so inter is 1 - 3/4 * 1/3 - 1/4 * 1/2.
    result = report(make(tmp_path))
    scores = [rows(result, f"uniform_{name}")["mean"].item() for name in ("fpc_inter", "fpc_mean", "coverage")]
    assert scores == pytest.approx([0.625, 0.8125, 1])
    assert rows(report(make(tmp_path, per_round=1, mode="schedule"), at=1), "uniform_coverage")["mean"].item() == 0.5


def test_uniform_selection_is_even_and_eligible():
    assert uniform_counts(np.ones((9, 2), bool), 3, 4, 0).sum(0).tolist() == [6, 6]
    assert uniform_counts(np.array([[1, 0], [0, 1], [0, 0]], bool), 3, 5, 0).tolist() == [[5, 0], [0, 5], [0, 0]]


def test_names_stay_text_in_tables_and_figures(tmp_path):
    for mu, name in enumerate(HOSTILE):
        make(tmp_path, variant=name, task="=$_$", local={"mu": mu})
    result = report(tmp_path)
    assert rows(result, "=$_$/loss")["mean"].tolist() == pytest.approx([0.2] * 6)
    files = {name: (result.folder / name).read_text("utf-8") for name in ("table.md", "table.tex", "table.csv")}
    page, terminal = (result.folder / "report.html").read_text("utf-8"), shown(result)
    assert all(name in terminal and f"<td>{escape(name)}</td>" in page for name in HOSTILE)
    assert all(f"| {name} |" in files["table.md"] for name in (r"\<b\>", r"\$x\_\$", r"a\|b", r"\[red\]"))
    assert all(f"\n{name} &" in files["table.tex"] for name in (r"\$x\_\$", r"\_a\&\%", "{[}red{]}", r"a\textbar{}b"))
    assert not any(value.startswith("=") for row in csv.reader(io.StringIO(files["table.csv"])) for value in row)
    assert set(re.findall(r'(?:src|href)="([^,"]*)', page)) == {"data:image/png;base64"}


@pytest.mark.figures
def test_figures_of_a_sweep(tmp_path):
    for mu in (0, 0.01, 10):
        seeds(tmp_path, [0.5, 0.6], local={"mu": mu})
    make(tmp_path, seed=2, local={"mu": 0}, status="diverged", done=2)
    folder = report(tmp_path).folder
    curves = {f"{y}-by-{x}" for y in ("accuracy", "loss", "fairness") for x in ("round", "simulated-time")}
    for suffix, magic in {"png": b"\x89PNG", "pdf": b"%PDF"}.items():
        found = {path.stem for path in folder.glob(f"*.{suffix}") if path.read_bytes().startswith(magic)}
        assert found == curves | {"accuracy-against-fairness", "against-local-mu", "partitions"}


@pytest.mark.parametrize(
    ("keys", "families"),
    [
        ({"mode": "schedule"}, {"fairness", "partitions"}),
        ({"regression": True}, {"fairness", "loss", "partitions"}),
        ({"status": "pending"}, set()),
    ],
)
def test_figures_without_accuracy(tmp_path, keys, families):
    result = report(make(tmp_path, **keys))
    assert {path.stem.split("-")[0] for path in result.folder.glob("*.png")} == families
    assert "accuracy (%)" not in shown(result)


def test_only_its_own_files_are_replaced(tmp_path):
    run, out = make(tmp_path), tmp_path / "paper"
    out.mkdir()
    (out / "table.tex").write_text("mine")
    with pytest.raises(VmflError, match=r"table\.tex is not from a report"):
        report(run, out)
    assert [path.name for path in out.iterdir()] == ["table.tex"]
    (out / "table.tex").rename(out / "mine.tex")
    report(run, out)
    report(run, out, at=2)
    assert "at round 2" in (out / "table.tex").read_text("utf-8")
    assert (out / "mine.tex").read_text() == "mine"
    with pytest.raises(VmflError, match="cannot write"):
        report(run, out / "mine.tex")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": 80}, "from 0 to 1"),
        ({"last": 0}, "at least 1"),
        ({"at": 9}, "furthest is at round 4"),
        ({"at": 1}, "nearest is at round 2"),
        ({"baseline": "bass"}, "did you mean 'base'"),
    ],
)
def test_bad_options(tmp_path, options, message):
    make(tmp_path)
    make(tmp_path, policy={"name": "new"})
    with pytest.raises(VmflError, match=message):
        report(tmp_path, **options)


def test_bad_folders(tmp_path):
    for folders, message in [([], "at least one"), (tmp_path / "none", "not a folder"), (tmp_path, "no runs")]:
        with pytest.raises(VmflError, match=message):
            report(folders)
    for name in ("summary.json", "config.yaml", "metrics.csv", "clients.csv"):
        run = make(tmp_path)
        (run / name).write_text("{\n{\n")
        message = f"{name} is damaged" if name == "summary.json" else f"cannot read .*{name}"
        with pytest.raises(VmflError, match=message):
            report(run)


def test_runs_on_changed_files_are_not_averaged_together(tmp_path):
    for seed, (data, final) in enumerate([("old", 0.2), ("old", 0.4), ("new", 0.9)]):
        summary = make(tmp_path, final, seed=seed) / "summary.json"
        hashes = {"t/data": data, "partition or speeds": str(seed)}
        summary.write_text(json.dumps(json.loads(summary.read_text()) | {"hashes": hashes}))
    table = report(tmp_path).table.query("metric == 'accuracy'").sort_values("n")
    assert table["mean"].tolist() == pytest.approx([0.9, 0.3]) and table["method"].str.startswith("t/data=").all()


@pytest.mark.parametrize("changed", ["a/weights", "devices"])
def test_a_changed_init_file_or_table_of_devices_gets_a_row_of_its_own(train, tmp_path, changed):
    init, speeds = tmp_path / "init.pt", tmp_path / "speeds.csv"
    settings = {"rounds": 1, "tasks.a.init": str(init), "speeds": {"name": "table", "path": str(speeds)}}
    runs = []
    for seed, version in enumerate([1, 1, 2]):
        weights = {"1.weight": torch.zeros(3, 8), "1.bias": torch.ones(3) * (version if changed == "a/weights" else 1)}
        torch.save(weights, init)
        speeds.write_text("speed\n" + f"{version if changed == 'devices' else 1}\n" * 10)
        runs.append(train(settings | {"seed": seed}).folder)
    if changed == "a/weights":  # a resume does not read the file's weights, so the run keeps its row
        for run in runs:
            vmfl.resume(run, rounds=2, quiet=True)
    table = report(runs, tmp_path / "report").table.query("metric == 'accuracy'")
    assert sorted(table["n"]) == [1, 2] and table["method"].str.startswith(f"{changed}=").all()
