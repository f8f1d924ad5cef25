"""What the terminal, results.csv and a result's DataFrames say about runs."""

import csv

import numpy as np
import pandas as pd
import pytest

import vmfl
from vmfl.config.grid import expand
from vmfl.output.results import Result
from vmfl.output.text import cell, csv_bytes


@pytest.mark.parametrize("letter", ["a", "é", "数", "𠀀"])
def test_a_long_variant_fits_a_folders_name(small, letter):
    variants = {letter * 300: {}, letter * 301: {}}
    entries = expand(small | {"sweep": {"variants": variants}}, {})
    kept = letter * (100 // len(letter.encode()))
    assert [entry.name for entry in entries] == [f"0-{kept}-seed=0", f"1-{kept}-seed=0"]
    assert [entry.variant for entry in entries] == list(variants)


def test_names_come_back_as_they_were_given(small, tmp_path):
    small["tasks"] = {"=a": small["tasks"]["a"], "nan": small["tasks"]["b"]}
    variants = ["+prox", "nan", "007", "'quoted", "数" * 90]
    study = vmfl.sweep(small, {"rounds": 1}, variants=dict.fromkeys(variants), out=tmp_path / "s", quiet=True)
    run = study.runs[0]
    assert study.results["variant"].tolist() == variants
    assert "=a/loss" in study.results and "=a/loss" in run.metrics
    assert set(run.selections["task"]) == set(run.clients["task"]) == {"=a", "nan"}
    with (study.folder / "results.csv").open(encoding="utf-8") as file:
        assert not [text for row in csv.reader(file) for text in row if text.startswith(("=", "+"))]


def test_any_column_of_text_is_restored(tmp_path):
    lines = [["@key", "loss"], ["-x", -0.5], ["", "nan"], ["y", ""]]
    (tmp_path / "metrics.csv").write_bytes(csv_bytes([cell(str(item)) for item in line] for line in lines))
    expected = pd.DataFrame({"@key": ["-x", np.nan, "y"], "loss": [-0.5, np.nan, np.nan]})
    pd.testing.assert_frame_equal(Result(tmp_path).metrics, expected)


def test_a_sweeps_tables_show_dropped_updates_untrained_tasks_and_the_scored_data(small, tmp_path, capsys):
    variants = {
        "sound": {},
        "held": {"eval.holdout": 0.2},
        "idle": {"devices.dropout": 1},
        "wild": {"tasks.b.local": {"lr": 1e30, "weight_decay": 1e30, "steps": 3}},  # b's two clients overflow
    }
    results = vmfl.sweep(small, {"rounds": 1}, variants=variants, out=tmp_path / "s").results
    assert results["diverged_updates"].tolist() == [0, 0, 0, 2]
    assert results["untrained"].fillna("").tolist() == ["", "", "a, b", "b"]
    assert results["scored_on"].tolist() == ["test", "hold-out", "test", "test"]
    header, *lines = capsys.readouterr().out.splitlines()[-5:]
    assert "test accuracy  hold-out accuracy" in header
    assert lines[1][header.index("hold-out") :].startswith(f"{results['accuracy'][1]:.4g}")
    assert [line[header.index("updates") :].split() for line in lines] == [[], [], ["a,", "b"], ["2", "b"]]


@pytest.mark.parametrize(("holdout", "data"), [(0, "test"), (0.2, "hold-out")])
def test_a_runs_summary_names_the_scored_data(small, tmp_path, capsys, holdout, data):
    final = vmfl.train(small, {"rounds": 1, "eval.holdout": holdout}, out=tmp_path / "run").final
    printed = capsys.readouterr().out
    assert f"round 1/1  {data} accuracy" in printed and f"mean {data} accuracy {final['accuracy']:.4f}" in printed
    assert f"a, on the test split: accuracy {final['a/test_accuracy' if holdout else 'a/accuracy']:.4g}" in printed
    assert (f"a, on the clients' hold-outs: accuracy {final['a/accuracy']:.4g}" in printed) == bool(holdout)
