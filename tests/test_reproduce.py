import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from methods import toy, weight

import vmfl
from vmfl import models
from vmfl.config import loading

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def tools(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def test_the_page_is_what_its_result_tables_give(tmp_path):
    from tools.reproduce import page

    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs")
    text = (docs / "reproduction.md").read_text("utf-8")
    (docs / "reproduction.md").write_text(text.replace("| yes |", "| ? |"), "utf-8")
    page.rebuild(docs)
    assert (docs / "reproduction.md").read_text("utf-8") == text
    assert all(f"<!-- table {name} -->" in text for name in page.TABLES)


def test_a_studys_table_has_each_runs_own_figures(tmp_path):
    from tools.reproduce import studies

    (tmp_path / "cache").mkdir()
    x, y = np.random.default_rng(0).integers(256, size=(60, 4, 4, 1), dtype=np.uint8), np.arange(60) % 10
    np.savez(tmp_path / "cache" / "mnist.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    variants = {"few": {"clients": 10, "local.epochs": 1, "stragglers.share": 0}}
    sweep = vmfl.sweep("fedprox-clients", variants=variants, seeds=2, out=tmp_path / "sweep", quiet=True)
    studies.run("fedprox-clients", sweep.folder)  # which finds nothing left to do
    studies.keep("fedprox-clients", sweep.folder, tmp_path)
    kept = pd.read_csv(tmp_path / "fedprox-clients.csv").set_index(["seed", "round"])["accuracy"]
    expected = sweep.runs[1].metrics.set_index("round")["accuracy"][[10, 50, 100]]
    assert kept[1].tolist() == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_stopped_run_is_kept_with_its_best_round(tmp_path, train):
    from tools.reproduce import studies

    run = train({"rounds": 4}).folder
    (run / "metrics.csv").write_text("round,accuracy\n1,0.5\n2,0.8\n3,0.7\n4,\n")
    (run / "summary.json").write_text((run / "summary.json").read_text().replace("finished", "stopped"))
    studies.keep("niid-fashion", run, tmp_path)
    (kept,) = pd.read_csv(tmp_path / "niid-fashion.csv").itertuples()
    assert (kept.status, kept.rounds, kept.best_round, kept.best, kept.last) == ("stopped", 3, 2, 0.8, 0.7)


def test_a_byzfl_cell_is_the_worst_fault_after_the_mean_over_seeds():
    from tools.reproduce.libraries import byzfl_table

    best = {"4-sign-flip": [0.1, 0.9], "4-ipm": [0.3, 0.5], "4-alie": [0.6, 0.6], "1-ipm": [0.9]}
    rows = [(0, int(variant[0]), variant, 800, one) for variant, seeds in best.items() for one in seeds]
    tables = {
        "byzfl-mnist": pd.DataFrame(rows, columns=["partition.share", "faulty.last", "variant", "rounds", "best"]),
        "published-byzfl": pd.DataFrame([(0, 4, 21), (0, 1, 87)]),
    }
    _, whole, partial = byzfl_table(tables.get)
    assert whole == ["0", 4, "2", "800", "50.0", "40.0", "60.0", "40.0", 21, "+19.0"]
    assert partial[4:] == ["not run", "90.0", "not run", "not run", 87, ""]


@pytest.mark.parametrize(("name", "size"), [("pfllib-cnn", 582_026), ("byzfl-cnn", 520 + 25_050 + 400_500 + 5_010)])
def test_the_libraries_models_have_their_sizes(name, size):
    assert sum(map(torch.numel, models.build(name, (1, 28, 28), 10).parameters())) == size


def test_the_byzfl_preset_is_its_protocol_on_gradients(train):
    """The preset works on updates, so its clip and the sign of its z differ from those of the loop here."""
    targets = np.random.default_rng(0).normal(scale=6, size=(14, 3))
    weights, momenta = np.zeros(3), np.zeros((10, 3))
    for _ in range(5):
        momenta = 0.9 * momenta + 0.1 * (weights - targets[:10] + 1e-4 * weights)
        sent = np.vstack([momenta, *[momenta.mean(0) + 1.5 * momenta.std(0, ddof=1)] * 4])
        sent *= np.minimum(1, 2 / np.linalg.norm(sent, axis=1, keepdims=True))
        mixed = [sent[np.linalg.norm(sent - own, axis=1).argsort()[:10]].mean(0) for own in sent]
        weights = weights - 0.1 * np.sort(mixed, axis=0)[4:-4].mean(0)

    preset = loading.read("byzfl-mnist")
    config = toy(targets, rounds=5, **{key: preset[key] for key in ("local", "algorithm", "aggregator")})
    assert weight(train(preset["sweep"]["variants"]["4-alie"], config)) == pytest.approx(weights, abs=1e-5)
