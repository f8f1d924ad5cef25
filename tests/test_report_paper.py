"""From a sweep to a paper: tuning, the main table, verdicts, names, targets and the figures against costs."""

import itertools
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from test_report import HOSTILE, labels, make, no_figures, rows, seeds, shown  # noqa: F401  (no_figures is a fixture)
from test_report_caveats import amend, drawn, first_panel
from typer.testing import CliRunner

import vmfl
from vmfl.cli import app
from vmfl.reports import report
from vmfl.reports.latex import escape
from vmfl.utils.errors import VmflError

CLOSE = [0.49, 0.68, 0.885]  # a little behind 0.5, 0.7 and 0.9 on every seed


def logged(folder, columns):
    """Add these columns to a made-up run's metrics. A list has a value for each of its four rounds."""
    pd.read_csv(folder / "metrics.csv").assign(**columns).to_csv(folder / "metrics.csv", index=False)
    return folder


def validated(root, validation, test, **keys):
    """A run on data with a validation split."""
    scores = [None, 0, None, validation]
    return logged(make(root, test, **keys), {"val_accuracy": scores, "t/val_accuracy": scores, "t/val_loss": 1})


def cells(table):
    return [[cell.text for cell in row] for block in table.blocks.values() for row in block]


def text_of(result, name):
    return (result.folder / name).read_text("utf-8")


def skewed(alpha):
    return {"name": "dirichlet", "alpha": alpha}


def test_tuning_chooses_on_validation_data_for_each_method_and_setting(tmp_path):
    best = {("a", 0.1): 0.01, ("a", 1): 0.1, ("b", 0.1): 0.1, ("b", 1): 1}
    for ((method, alpha), chosen), rate in itertools.product(best.items(), (0.01, 0.1, 1)):
        scores = (0.7, 0.5) if rate == chosen else (0.6, 0.9)  # the test split would choose any other
        validated(tmp_path, *scores, policy={"name": method}, partition=skewed(alpha), local={"lr": rate})
    result = report(tmp_path, tune="local.lr", baseline="a")
    table = rows(result).reset_index()
    assert table.set_index(["method", "partition.alpha"])["local.lr"].to_dict() == best
    assert set(table["mean"]) == {0.5} and set(table["scored_on"]) == {"test"} and table["pairs"].sum() == 2
    assert cells(result.layout[1])[:2] == [
        ["a", "0.01 (edge)", "70.00", "0.01, 0.1, 1"],
        ["b", "0.1", "70.00", "0.01, 0.1, 1"],
    ]
    first, second = result.notes
    assert "a, partition.alpha=0.1 is best with local.lr=0.01, the smallest" in first
    assert "b, partition.alpha=1 is best with local.lr=1, the largest" in second


def test_tuning_on_hold_outs_reports_the_test_split(small, tmp_path):
    settings = {"rounds": 2, "eval.every": 1, "eval.holdout": 0.3}
    grid = {"policy": ["multifedavg", "round-robin"], "local.lr": [0.0001, 0.3]}
    sweep = vmfl.sweep(small, settings, grid=grid, out=tmp_path / "s", quiet=True)
    best = sweep.results.sort_values("accuracy").groupby("policy").last()
    result = report(sweep.folder, tune=["local.lr"])
    assert rows(result)["local.lr"].to_dict() == best["local.lr"].to_dict()
    expected = best[["a/test_accuracy", "b/test_accuracy"]].mean(axis=1)
    assert result.layout[0].header[2] == "test accuracy (%)"
    assert [row[2] for row in cells(result.layout[0])] == [f"{100 * value:.2f}" for value in expected]
    with pytest.raises(VmflError, match="leave out --at"):
        report(sweep.folder, tune="local.lr", at=1)


def test_personalised_and_global_methods_are_tuned_and_compared(small, blobs, tmp_path):
    data = dict(np.load(blobs)) | {"client_train": np.arange(300) % 10, "client_test": np.arange(60) % 10}
    data |= {"x_val": data["x_train"][:30], "y_val": data["y_train"][:30]}
    small |= {"tasks": {"a": {"data": data, "model": "logreg"}}, "rounds": 2, "eval": {"holdout": 0.3}}
    small["partition"] = "natural"
    grid = {"algorithm": ["fedavg", "ditto"], "local.lr": [0.001, 0.3]}
    runs = vmfl.sweep(small, grid=grid, out=tmp_path / "s", quiet=True).results.set_index(["algorithm", "local.lr"])
    result = report(tmp_path / "s", tune="local.lr")
    for method, column in {"fedavg": "val_accuracy", "ditto": "accuracy"}.items():
        best = runs.loc[method, column].idxmax()
        row = rows(result, "test_accuracy").loc[method]
        assert (row["local.lr"], row["mean"]) == (best, pytest.approx(runs.loc[(method, best), "a/test_accuracy"]))
    assert "best test accuracy" in result.verdicts[0]


def test_a_personalised_method_is_tuned_on_a_drawn_partition_and_reported_on_the_test_split(small, tmp_path):
    settings = {"rounds": 2, "eval.holdout": 0.3, "partition": {"name": "dirichlet", "alpha": 0.3}}
    grid = {"algorithm": ["fedavg", "ditto"], "local.lr": [0.0001, 0.3]}
    sweep = vmfl.sweep(small, settings, grid=grid, out=tmp_path / "s", quiet=True)
    report = vmfl.report(tmp_path / "s", tune="local.lr", metrics="accuracy,client_worst", rename={"ditto": "Ours"})
    main = (report.folder / "main-table.tex").read_text()
    assert "Ours" in main and "ditto" not in main and "hold-out accuracy" not in main
    for run in sweep.runs[1::2]:
        assert f"{100 * run.summary['final']['a/test_accuracy']:.2f}" in (report.folder / "table.md").read_text()
    assert any(note.startswith("Flattered by tuning: a/client_worst") for note in report.notes)
    for names, message in (({"dito": "Ours"}, "ditto"), ({"ditto": "fedavg"}, "a name of its own")):
        with pytest.raises(VmflError, match=message):
            vmfl.report(tmp_path / "s", tune="local.lr", rename=names)


def test_tuning_passes_over_lost_runs_and_lucky_seeds(tmp_path):
    for rate, scores in {0: [0.6, 0.5], 1: [0.55, 0.45, 1.0], 2: [0.9]}.items():
        for seed, score in enumerate(scores):
            validated(tmp_path, score, 0.5, seed=seed, local={"prox_mu": rate})
    make(tmp_path, seed=1, local={"prox_mu": 2}, status="diverged", done=1)
    make(tmp_path, local={"prox_mu": 3}, status="pending")
    result = report(tmp_path, tune="local.prox_mu")
    assert cells(result.layout[1]) == [["base", "0", "55.00", "0, 1, 2 (lost runs), 3"]]  # nothing lies below 0
    assert result.notes == ["Not tuned fully: base has no finished run with local.prox_mu=3"]


def test_tuning_two_keys_of_a_regression_takes_the_least_loss(tmp_path):
    for rate, power in itertools.product((1, 2, 3), repeat=2):
        run = make(tmp_path, regression=True, local={"lr": rate}, policy={"name": "a", "power": power})
        logged(run, {"t/val_loss": abs(rate - 2) + abs(power - 2)})
    logged(make(tmp_path, regression=True, local={"lr": 1}, policy={"name": "b"}), {"t/val_loss": 5})
    result = report(tmp_path, tune="local.lr, policy.power")
    assert [row[:4] for row in cells(result.layout[1])] == [["a", "2", "2", "0.000"], ["b", "1", "n/a", "5.000"]]


@pytest.mark.parametrize(
    ("key", "summary", "message"),
    [
        ("local.lr", {}, "never chooses on test data.*eval.holdout"),
        ("local.lr", {"scored_on": {"t": "clients' test data"}, "personalised": {"t": True}}, "needs eval.holdout"),
        ("local.lr", {"scored_on": {"t": "hold-outs"}, "personalised": {"t": True}}, "personalised.*client_test"),
        ("local.lr", {"mode": "schedule"}, "without training"),
        ("lr", {}, "whole key, such as local.lr"),
        ("local.lrr", {}, "did you mean 'local.lr'"),
        ("local.epochs", {}, "nothing to tune"),
    ],
)
def test_tuning_is_refused(tmp_path, key, summary, message):
    for rate in (0.1, 1):
        amend(make(tmp_path, local={"lr": rate}), **summary)
    with pytest.raises(VmflError, match=message):
        report(tmp_path, tune=key)
    assert not (tmp_path / "report").exists()


@pytest.mark.parametrize("key", ["variant", "policy"])
def test_rows_tuned_by_hand_are_compared(tmp_path, key):
    for (method, alpha), rate in {("a", 0.1): 0.1, ("a", 1): 0.3, ("b", 0.1): 0.2, ("b", 1): 0.2}.items():
        named = {key: method if key == "variant" else {"name": method}}
        make(tmp_path, rate, partition=skewed(alpha), local={"lr": rate}, same_fpc=True, **named)
    result = report(tmp_path, baseline="a")
    assert rows(result).loc["b", "diff"].tolist() == pytest.approx([0.1, -0.1])
    assert cells(result.layout[0]) == [["a", "10.00", "30.00"], ["b", "20.00", "20.00"]]
    assert cells(result.layout[1]) == [["a", "0.1"], ["b", "0.2"], ["a", "0.3"], ["b", "0.2"]]
    assert "Each method has its own local.lr" in result.layout[0].caption


def test_methods_with_grids_of_their_own_are_compared(tmp_path):
    for variant, rate in [("a", 1), ("a", 2), ("b", 3), ("b", 4)]:
        make(tmp_path, variant=variant, local={"lr": rate})
    assert rows(report(tmp_path, baseline="a, local.lr=1"))["pairs"].sum() == 3


def test_the_main_table_has_settings_as_columns(tmp_path):
    for method, alpha, finals in [("a", 0.1, [0.1, 0.2, 0.3]), ("a", 1, [0.5, 0.7]), ("b", 0.1, [0.7, 0.8, 0.9])]:
        seeds(tmp_path, finals, algorithm={"name": method}, partition=skewed(alpha), same_fpc=True)
    result = report(tmp_path, spread="sd")
    main = result.layout[0]
    assert main.title == "Results at round 4: test accuracy (%)" and "standard deviation over 3 seeds" in main.caption
    assert main.header == ["method", "partition.alpha=0.1", "partition.alpha=1"]
    assert cells(main) == [["a", "20.00 ± 10.00", "60.00 ± 14.14 (n=2)"], ["b", "80.00 ± 10.00", "not run"]]
    assert not any("FPC" in text_of(result, name) for name in ("report.html", "table.tex", "table.md"))
    assert "fpc_mean" in text_of(result, "table.csv") and not drawn(tmp_path).keys() & {"accuracy against fairness"}

    result = report(tmp_path, metrics="loss,fpc_mean")
    assert result.layout[0].header == ["method", *["t test loss", "FPC mean"] * 2]
    assert cells(result.layout[0])[0][:3] == ["a", "0.800 ± 0.248", "0.400 ± 0.000"]
    assert r"\multicolumn{2}{c}{partition.alpha=0.1}" in text_of(result, "main-table.tex")
    assert "| method | partition.alpha=0.1 t test loss |" in text_of(result, "table.md")


def test_a_method_is_every_choice_that_varies(tmp_path):
    for variant, algorithm, rule in itertools.product(("few", "many"), ("fedavg", "scaffold"), ("mean", "median")):
        choices = {"algorithm": {"name": algorithm}, "aggregator": {"name": rule}}
        make(tmp_path, variant=variant, clients=len(variant), **choices)
    methods = ["fedavg, mean", "fedavg, median", "scaffold, mean", "scaffold, median"]
    assert labels(report(tmp_path)) == list(itertools.product(("few", "many"), methods))
    assert ("few, scaffold", "median") in labels(report(tmp_path, baseline="mean"))


@pytest.mark.parametrize(
    ("rivals", "words"),
    [
        ({"b": CLOSE}, "b by 1.50 points. The lead is significant (paired t-test, 3 seeds, p = {b}"),
        ({"b": [0.6, 0.6, 0.6]}, "The lead is not significant (paired t-test, 3 seeds, p = {b}"),
        ({"b": CLOSE, "c": [0.6, 0.6, 0.6]}, "the one over c is not significant (paired t-test, 3 seeds, p = {c}"),
        ({"b": CLOSE, "c": [0.1, 0.31, 0.5]}, "method, and least so over b (paired t-test, 3 seeds, p = {b}"),
        ({"b": [0.4]}, "cannot be tested"),
        ({"b": [0.55, 0.8]}, "on the 2 seeds that both were run with, there is none"),
        ({"b": [0.4, 0.6, 0.8]}, "exactly the same on all 3 seeds"),
        ({"b": [0.9, 0.7, 0.5]}, "tie for the best test accuracy"),
    ],
)
def test_the_verdict_on_the_lead(tmp_path, rivals, words):
    best = [0.5, 0.7, 0.9]
    for name, finals in ({"a": best} | rivals).items():
        seeds(tmp_path, finals, policy={"name": name}, same_fpc=True)
    tests = {name: stats.ttest_rel(best, finals) for name, finals in rivals.items() if f"{{{name}}}" in words}
    result = report(tmp_path)
    (verdict,) = result.verdicts
    assert words.format(**{name: f"{test.pvalue:.3f}" for name, test in tests.items()}) in verdict
    assert all(verdict in text for text in (shown(result), text_of(result, "report.html"), text_of(result, "table.md")))


def test_a_method_that_lost_runs_does_not_lead(tmp_path):
    for name, final in {"a": 0.5, "b": 0.6, "fragile": 0.9}.items():
        make(tmp_path, final, policy={"name": name})
    make(tmp_path, seed=1, policy={"name": "fragile"}, status="diverged", done=1)
    (verdict,) = report(tmp_path, metrics=["loss"]).verdicts
    assert verdict.startswith("b has the best t test loss, ahead of a by 0.1.") and verdict.endswith(": fragile.")


def test_a_method_without_rivals_that_count_gets_no_verdict(tmp_path):
    make(tmp_path)
    make(tmp_path, policy={"name": "fragile"}, status="diverged", done=1)
    assert report(tmp_path).verdicts == ["No verdict on test accuracy: too few methods have it for all their runs."]


def test_the_page_says_what_was_run(tmp_path):
    for alpha, algorithm in itertools.product((1, 0.1), ("fedavg", "ditto")):
        run = make(tmp_path, partition=skewed(alpha), algorithm={"name": algorithm}, clients=20, participation=0.25)
        if algorithm == "ditto":
            amend(run, scored_on={"t": "clients' test data"}, personalised={"t": True})
    result = report(tmp_path)
    facts = ["20, of which 5 a round", "dirichlet (alpha 0.1 or 1;", "data d; model mlp; scored on the clients"]
    facts += [
        "own test data or the test split; with each client",
        "own model under ditto",
        "Fairness Proportional to Contribution",
    ]
    assert all(fact in text_of(result, "report.html") for fact in facts)
    assert rows(result)["scored_on"].to_dict() == {"ditto": "client test", "fedavg": "test"}
    assert result.layout[0].header[1] == "test accuracy (%)" and len(set(result.table["setting"])) == 2


def test_targets_by_task_with_bytes_and_units(tmp_path):
    other = {"u/accuracy": [None, 0.9, None, 0.9], "bytes_up": [1e6, 2e6, 3e6, 4e6], "bytes_down": [5e5, 1e6, 2e6, 3e6]}
    logged(make(tmp_path, tasks={"t": {"data": "d"}, "u": {"data": "d"}}), other)
    result = report(tmp_path, target={"t": 0.7, "u": 0.85})
    first, second = (table for table in result.layout if table.title.startswith("To reach"))
    assert (first.title, second.title) == ("To reach 70% t test accuracy", "To reach 85% u test accuracy")
    assert cells(first)[0][2:] == ["4.0", "40.0", "4.000", "3.000"]
    assert cells(second)[0][2:] == ["2.0", "20.0", "2.000", "1.000"]
    assert first.header[4] == "uploaded to target (MB)" and "one FLOP" in first.caption
    assert rows(result, "u/bytes_up_to_target")["mean"].item() == 2e6
    timed = report(make(tmp_path, speeds={"name": "fedscale", "path": "devices.csv"}), target=0.5)
    assert "Simulated time is in seconds" in text_of(timed, "table.md")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": {"v": 0.5}}, "task 'v'"),
        ({"target": {"t": "high"}}, "from 0 to 1"),
        ({"target": np.nan}, "from 0 to 1"),
        ({"metrics": "acuracy"}, "did you mean 'accuracy'"),
        ({"spread": "se"}, "ci .* or sd"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(VmflError, match=message):
        report(make(tmp_path), **options)


def test_the_commands_options(tmp_path):
    for rate, validation in {0.1: 0.5, 0.3: 0.7, 1: 0.6}.items():
        for seed in range(2):
            validated(tmp_path, validation, 0.6 + seed / 10, seed=seed, local={"lr": rate})
    options = ["--tune", "local.lr", "--metrics", "loss", "--spread", "sd", "--target", "0.3", "--target", "t=0.5"]
    output = CliRunner().invoke(app, ["report", str(tmp_path), *options], catch_exceptions=False).output
    assert all(words in output for words in ("0.350 ± 0.071", "70.00", "reach 30% test", "reach 50% t test"))
    for targets in (["t=high"], ["0,8"], ["0.5", "--target", "0.6"]):
        with pytest.raises(VmflError, match="--target"):
            CliRunner().invoke(app, ["report", str(tmp_path), "--target", *targets], catch_exceptions=False)


def test_names_have_no_absolute_paths_and_no_bare_hashes(tmp_path):
    tasks = {"t": {"data": "/home/alice/data/x.npz"}}
    for seed, (path, version) in enumerate([("one", "aaaaaa"), ("one", "bbbbbb"), ("two", "cccccc")]):
        run = make(tmp_path, seed=seed, policy={"name": f"/home/alice/{path}/mine.py:Mine"}, tasks=tasks)
        amend(run, hashes={"policy": version})
    make(tmp_path, policy={"name": "/home/alice/other.py:Other"}, tasks=tasks, status="stopped")
    result = report(tmp_path, baseline="/home/alice/two/mine.py:Mine")
    changed = [f"one/mine.py:Mine, policy/code={version}" for version in ("aaaaaa", "bbbbbb")]
    assert [method for _, method in labels(result)] == [*changed, "other.py:Other", "two/mine.py:Mine"]
    for path in result.folder.iterdir():
        assert "alice" not in path.read_text("utf-8") and str(tmp_path.parent) not in path.read_text("utf-8")


@pytest.mark.parametrize(
    ("keys", "counts"),
    [
        ({}, [2]),
        ({"privacy": {"noise": 1, "epsilon": None}}, [2]),
        ({"privacy": {"noise": None, "epsilon": 2}}, [1, 1]),
        ({"local": {"schedule": {"name": "cosine"}}}, [1, 1]),
        ({"policy": {"name": "proportional"}}, [1, 1]),
    ],
)
def test_at_pools_runs_that_differ_only_in_length(tmp_path, keys, counts):
    make(tmp_path, **keys)
    make(tmp_path, seed=1, rounds=2, done=2, save_every=1, **keys)
    assert rows(report(tmp_path, at=2))["n"].tolist() == counts
    assert rows(report(tmp_path))["n"].tolist() == [1, 1]


def test_intervals_do_not_set_the_axes(tmp_path):
    for mu in (0, 1):
        seeds(tmp_path, [0.4, 0.8], local={"prox_mu": mu})  # 60 +- 254
    outlines = drawn(tmp_path)
    for name, least in {"accuracy by round": 20, "accuracy against fairness": 40, "against local.prox_mu": 40}.items():
        low, high = first_panel(outlines[name]).get_ylim()
        assert least - 5 < low < least and 80 < high < 85


def lines_of(outline):
    axes = first_panel(outline)
    named = [line for line in axes.lines if line.get_label().startswith(" ")]
    return axes, {line.get_label().strip(): line.get_xydata().round(6).tolist() for line in named}


def test_accuracy_against_epsilon(tmp_path):
    for noise, epsilon, final in [(1, 8.001, 0.7), (2, 2, 0.5)]:
        logged(make(tmp_path, final, privacy={"clip": 1, "noise": noise, "delta": 1e-5}), {"epsilon": epsilon})
    make(tmp_path, 0.9, privacy=None)
    axes, lines = lines_of(drawn(tmp_path)["accuracy against epsilon"])
    assert lines == {"": [[2, 50], [8.001, 70]]} and axes.get_ylim()[1] > 90
    assert [list(line.get_ydata()) for line in axes.lines if line.get_linestyle() == "--"] == [[90, 90], []]
    main = report(tmp_path).layout[0]
    epsilons = {row[0]: row[main.header.index("epsilon")] for row in cells(main)}
    assert epsilons == {"privacy=none": "n/a", "privacy.noise=1": "8.01", "privacy.noise=2": "2.00"}
    assert "at delta 1e-05" in main.caption and "Imagined" not in main.caption
    imagined = logged(make(tmp_path, privacy={"noise": 1, "noise_cohort": 1000}), {"imagined_epsilon": 1})
    assert "Imagined: " in report(imagined).layout[0].caption


def test_accuracy_against_bytes(tmp_path):
    for ratio, final in [(0.01, 0.5), (0.1, 0.7), (1, 0.8)]:
        run = make(tmp_path, final, compression={"name": "topk", "ratio": ratio} if ratio < 1 else None)
        logged(run, {"bytes_up": np.arange(1, 5) * ratio * 1e6})
    outlines = drawn(tmp_path)
    axes, lines = lines_of(outlines["accuracy against bytes"])
    assert lines == {"compression=topk": [[0.04, 50], [0.4, 70], [4, 80]]}
    assert (axes.get_xlabel(), axes.get_xscale()) == ("uploaded (MB)", "log")
    assert {"0.1", "1"} <= {label.get_text() for label in axes.get_xticklabels()}
    assert lines_of(outlines["accuracy by bytes"])[1]["compression=none"] == [[2, 40], [4, 80]]
    assert report(tmp_path).layout[0].header[-1] == "uploaded (MB)"


def test_accuracy_against_the_share_of_faulty_clients(tmp_path):
    for (rule, harm), share in itertools.product({"mean": 2, "median": 1}.items(), (0, 0.1, 0.3)):
        faulty = {"name": "ipm", "share": share} if share else None
        logged(make(tmp_path, 0.9 - harm * share, aggregator={"name": rule}, faulty=faulty), {"bytes_up": 5})
    outlines = drawn(tmp_path)
    assert lines_of(outlines["accuracy against faulty share"])[1] == {
        "mean, faulty=ipm": [[0, 90], [10, 70], [30, 30]],
        "median, faulty=ipm": [[0, 90], [10, 80], [30, 60]],
    }
    assert not outlines.keys() & {"accuracy against bytes", "accuracy by bytes", "accuracy against epsilon"}


def test_latex_has_only_what_pdflatex_knows():
    assert escape("é λΩ") == r"\'{e} $\lambda$$\Omega$"
    assert escape("数") == r"{\ifdefined\Umathchar 数\else[U+6570]\fi}"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_alone_and_in_a_paper(tmp_path):
    names = [*HOSTILE, "数 é ą \N{GREEK SMALL LETTER ALPHA} \N{GREEK CAPITAL LETTER ALPHA} ς 😀", '"`\\~^#{', "*ß≤"]
    for (mu, name), alpha in itertools.product(enumerate(names), (1, 2, 3)):
        make(tmp_path, variant=name, task="数_%", local={"mu": mu}, partition=skewed(alpha), clients=2 + alpha)
    folder = report(tmp_path, target=0.5, baseline="<b>").folder
    paper = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{main-table}\input{table}"
    (folder / "paper.tex").write_text(
        paper + r"\ref{tab:main-table-1} \ref{tab:table-2}\typeout{the paper goes on}\end{document}"
    )
    for name in ("table", "paper", "paper"):
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", name]
        log = subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout
        assert (folder / f"{name}.pdf").exists() and b"Overfull" not in log and b"too large" not in log
    assert b"the paper goes on" in log and b"undefined" not in log and b"multiply" not in log
