"""A report says what went wrong, which data it scored, and which runs are alike."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from test_report import labels, make, no_figures, rows, seeds, shown  # noqa: F401  (no_figures is a fixture)
from torch import nn

import vmfl
from vmfl.config.loading import configure
from vmfl.reports import figures, panels, report
from vmfl.reports.groups import gather
from vmfl.reports.names import compare
from vmfl.reports.runs import find_runs
from vmfl.reports.scores import Reading, summarise
from vmfl.reports.settings import completed

STORED = Path(__file__).parent / "stored/format-1"
FEDAVGM = {"name": "fedavgm"}


def amend(folder, **entries):
    path = folder / "summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def written(result):
    """The report in each form that has tables."""
    return [
        shown(result, 200),
        *((result.folder / n).read_text("utf-8") for n in ("table.md", "table.tex", "report.html")),
    ]


def drawn(folder):
    """The outline of each figure, by its name."""
    outlines = figures.outlines(summarise(compare(gather(find_runs([folder]))), Reading(None, 1)))
    return {one.name: one for one in outlines}


def first_panel(outline):
    return figures.compose(outline.panels, outline.columns).axes[0]


@pytest.mark.parametrize(("status", "ranked"), [("diverged", False), ("failed", False), ("stopped", True)])
def test_a_mean_of_survivors_is_not_ranked(tmp_path, status, ranked):
    seeds(tmp_path, [0.5, 0.6, 0.7])
    seeds(tmp_path, [0.8, 0.9], policy={"name": "fragile"})  # 0.3 ahead on both seeds
    make(tmp_path, seed=2, policy={"name": "fragile"}, status=status, done=2)
    result = report(tmp_path, baseline="base")
    expected = {"base": "overlaps", "fragile": "best"} if ranked else {"base": "best", "fragile": ""}
    assert rows(result)["mark"].to_dict() == expected
    assert rows(result)["lost"].to_dict() == {"base": 0, "fragile": int(not ranked)}
    assert ("85.00 ± 63.53*" if ranked else "85.00 ± 63.53 (2 of 3) ") in shown(result)
    assert ("+30.00 ± 0.00*" if ranked else "+30.00 ± 0.00 (2 of 3) ") in shown(result)
    assert "30.00 ± 0.00 (2 of 3)" + ("*" if ranked else " ") in shown(report(tmp_path, baseline="fragile"))


def test_dropped_updates_and_untrained_tasks_are_in_every_table(tmp_path):
    first, second, _ = (make(tmp_path, seed=seed) for seed in range(3))
    make(tmp_path, policy={"name": "sound"})
    assert not any("warnings" in text for text in written(report(tmp_path)))
    amend(first, diverged_updates=2, untrained=["t"])
    amend(second, diverged_updates=5)
    result = report(tmp_path)
    assert rows(result)[["diverged_updates", "untrained"]].values.tolist() == [[7, "t"], [0, ""]]
    assert all("7 non-finite updates dropped; t never trained in 1 of 3" in text for text in written(result))
    assert result.notes[0] == f"Counted: {first}, 2 non-finite updates dropped; t never trained"


@pytest.mark.parametrize(("holdout", "data"), [(0, "test"), (0.2, "hold-out")])
def test_scores_name_their_data(tmp_path, holdout, data):
    for mu in (0, 1):
        make(tmp_path, eval={"holdout": holdout}, local={"mu": mu})
    result = report(tmp_path, target=0.5)
    assert all(f"{data} accuracy (" in text and f"% {data} accuracy" in text for text in written(result))
    sources = dict(zip(result.table["metric"], result.table["scored_on"], strict=True))
    assert [sources[name] for name in ("accuracy", "t/loss", "t/test_accuracy", "fpc_mean")] == [data, data, "test", ""]
    outlines = drawn(tmp_path)
    for name in ("accuracy by round", "accuracy against fairness", "against local.mu"):
        assert first_panel(outlines[name]).get_ylabel() == f"{data} accuracy (%)"
    assert outlines["loss by round"].title == f"{data.capitalize()} loss by round"


@pytest.mark.parametrize("variants", [(None, None), ("a", "b")])
def test_scores_on_different_data_are_not_ranked_together(tmp_path, variants):
    make(tmp_path, 0.5, variant=variants[0])
    make(tmp_path, 0.9, variant=variants[1], eval={"holdout": 0.2})
    result = report(tmp_path)
    assert sorted(rows(result)["setting"]) == ["scored_on=hold-out", "scored_on=test"]
    assert set(result.table["mark"]) == {""}


def test_diverged_runs_are_drawn(tmp_path):
    seeds(tmp_path, [0.5, 0.6], local={"mu": 1})
    make(tmp_path, local={"mu": 2})
    make(tmp_path, seed=1, local={"mu": 2}, status="diverged", done=3)
    make(tmp_path, local={"mu": 3}, status="diverged", done=1)  # before any evaluation
    outlines = drawn(tmp_path)
    places = {"loss by round": [3, 1], "accuracy by simulated time": [30, 10], "against local.mu": [2, 3]}
    for name, expected in places.items():
        axes = first_panel(outlines[name])
        assert [x for line in axes.lines if line.get_marker() == "x" for x in line.get_xdata()] == expected
        assert axes.get_xlim()[0] <= min(expected) and max(expected) <= axes.get_xlim()[1]
    assert [text.get_text() for text in axes.texts] == ["1/2", "1/1"]
    axes = first_panel(outlines["accuracy against fairness"])
    assert axes.get_title() == "local.mu=2: 1 of 2 diverged\nlocal.mu=3: 1 of 1 diverged"
    assert panels.SURVIVORS in axes.get_legend_handles_labels()[1]


def test_a_loss_that_was_never_finite_still_has_a_panel(tmp_path):
    make(tmp_path, status="diverged", done=1)
    assert "no finite values" in [text.get_text() for text in first_panel(drawn(tmp_path)["loss by round"]).texts]


@pytest.mark.figures
@pytest.mark.slow
def test_figures_with_letters_that_the_font_lacks_get_one_note(tmp_path, recwarn):
    result = report(make(tmp_path, variant="数" * 90, mode="schedule"))
    assert len(result.notes) == 1 and "font.family" in result.notes[0] and not recwarn


def test_an_old_configuration_gets_every_newer_setting():
    old = yaml.safe_load((STORED / "config.yaml").read_bytes())
    assert completed(old) == configure(old, {"eval.batchnorm": "averaged"}).described()
    del old["server"]["nesterov"], old["stragglers"], old["speeds"]  # as if these too had come later
    old["tasks"]["digits"]["augment"] = {"flip": True}
    assert completed(old) == configure(old, {"eval.batchnorm": "averaged"}).described()


def test_a_stored_run_shares_a_row_with_a_new_one(tmp_path):
    shutil.copytree(STORED, tmp_path / "old")
    vmfl.train(STORED / "config.yaml", {"seed": 1, "eval.batchnorm": "averaged"}, out=tmp_path / "new", quiet=True)
    assert rows(report(tmp_path))["n"].tolist() == [2]


@pytest.mark.parametrize(
    ("server", "own_server", "setting", "recorded", "pooled"),
    [
        ({"name": "fedavg"}, None, "auto", "averaged", True),
        ({"name": "fedavg"}, None, "averaged", "averaged", True),
        ({"name": "fedavg"}, None, "fresh", "fresh", False),
        ({"name": "fedavg", "lr": 2}, None, "auto", "fresh", False),
        ({"name": "fedavg"}, {"lr": 2}, "auto", "fresh", False),
        ({"name": "fedavgm", "lr": 2}, "fedavg", "auto", "averaged", True),
        (FEDAVGM, None, "auto", "fresh", False),
        (FEDAVGM, None, "averaged", "averaged", True),
        (FEDAVGM, None, "auto", None, True),  # the model has no BatchNorm
    ],
)
def test_an_old_run_had_averaged_statistics(tmp_path, server, own_server, setting, recorded, pooled):
    for seed, (value, statistics) in enumerate([(None, None), (setting, recorded)]):
        tasks = {"t": {"data": "d", "server": own_server}}
        folder = make(tmp_path, seed=seed, server=server, tasks=tasks, eval={"batchnorm": value} if value else {})
        if value:
            amend(folder, tasks={"t": {"batchnorm": statistics}})
    result = report(tmp_path)
    assert rows(result)["n"].tolist() == ([2] if pooled else [1, 1])
    assert any("eval.batchnorm: fresh" in note for note in result.notes) != pooled


@pytest.mark.parametrize("setting", [None, "auto", "averaged", "fresh"])
def test_server_rules_stay_in_one_setting_and_a_note_tells_of_their_statistics(tmp_path, setting):
    for server, automatic in {"fedavg": "averaged", "fedavgm": "fresh"}.items():
        folder = make(tmp_path, server={"name": server}, eval={"batchnorm": setting} if setting else {})
        if setting:
            amend(folder, tasks={"t": {"batchnorm": automatic if setting == "auto" else setting}})
    result = report(tmp_path)
    assert labels(result) == [("", "server=fedavg"), ("", "server=fedavgm")]
    assert len(result.notes) == (setting == "auto")
    assert all("averaged (server=fedavg) or fresh (server=fedavgm)" in note for note in result.notes)


@pytest.mark.parametrize("part", ["loss", "f1", "precision/recall"])
def test_objects_of_one_name_are_told_apart_by_their_hashes(tmp_path, part):
    tasks = {"t": {"data": "d", "loss": "<python object Loss>", "metrics": {"f1": "<python object <lambda>>"}}}
    for seed, own in [(0, "aaaaaa"), (1, "aaaaaa"), (0, "bbbbbb"), (2, None)]:  # the last is from before such hashes
        amend(make(tmp_path, seed=seed, tasks=tasks), hashes={"t/data": "d"} | ({f"t/{part}": own} if own else {}))
    expected = {f"t/{part}=aaaaaa": 2, f"t/{part}=bbbbbb": 1, f"t/{part}=unknown": 1}
    assert rows(report(tmp_path))["n"].to_dict() == expected


def test_objects_of_one_name_are_told_apart_by_their_sweep(small, tmp_path):
    losses = [nn.CrossEntropyLoss(label_smoothing=share) for share in (0, 0.5)]
    variants = {name: {"tasks.a.loss": loss} for name, loss in zip(("hard", "soft"), losses, strict=True)}
    for name, axis in {"grid": {"tasks.a.loss": losses}, "variants": variants}.items():
        vmfl.sweep(small, {"rounds": 1}, seeds=2, out=tmp_path / name, quiet=True, **{name: axis})
        assert rows(report(tmp_path / name))["n"].tolist() == [2, 2]
