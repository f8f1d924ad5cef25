import runpy
from pathlib import Path

import pytest

from vmfl.output.results import Result

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("name", "runs", "figure", "low", "high"),
    [
        ("own_policy", 6, "accuracy", 0.6, 1),
        ("own_table", 1, "power/mae", 0, 0.1),  # always guessing the mean is off by 0.3
        ("text_and_images", 1, "text/accuracy", 0.25, 1),  # always guessing a space scores 0.15
        ("notebook_sweep", 12, "accuracy", 0.3, 1),
    ],
)
@pytest.mark.slow(every=4)
def test_example(name, runs, figure, low, high, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    results = [Result(path.parent) for path in tmp_path.rglob("summary.json")]
    assert len(results) == runs and all(low <= result.final[figure] <= high for result in results)
    assert not caplog.records
