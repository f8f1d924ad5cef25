import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import vmfl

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
