"""Settings that would silently do nothing or something else, and YAML that would grow without bounds."""

import pytest
import yaml

import vmfl
from vmfl.config import grid, loading
from vmfl.config.conflicts import refuse_conflicts
from vmfl.experiment import launch

CONFLICTS = [
    ({"per_round": 11}, "per_round is 11, but there are only 10 clients"),
    ({"stragglers.share": 0.5}, "stragglers.share does nothing with one epoch"),
    ({"tasks.b.cost": None}, "tasks.b.cost is left out"),
    ({"stragglers": {"share": 0.5}, "local": {"epochs": 3, "steps": 1}}, "stragglers.share does nothing"),
    ({"faulty": {"name": "ipm", "last": 2, "share": 0.5}}, "faulty.share does nothing"),
    ({"stragglers.drop": True}, "stragglers.drop does nothing"),
    ({"local.weight_decay_on": ["1.weight"]}, "local.weight_decay_on does nothing"),
    ({"local.steps": 1, "local.prox_mu": 1}, "local.prox_mu does nothing"),
    ({"local.steps": 2, "tasks.a.local.epochs": 3}, "tasks.a.local.epochs does nothing"),
    ({"tasks.a.targets": "values"}, "tasks.a.targets does nothing"),
]


@pytest.mark.parametrize(("overrides", "message"), CONFLICTS)
def test_a_conflict_is_refused_by_name(train, tmp_path, overrides, message):
    with pytest.raises(vmfl.VmflError, match=message):
        train(overrides)
    assert not (tmp_path / "run0").exists()


@pytest.mark.parametrize("overrides", [overrides for overrides, _ in CONFLICTS[:3]])
@pytest.mark.slow(every=3)
def test_a_stored_sweep_with_a_conflict_resumes_and_reports(small, tmp_path, monkeypatch, overrides):
    with monkeypatch.context() as patch:
        patch.setattr(launch, "refuse_conflicts", lambda configs: None)
        vmfl.sweep(small, overrides | {"rounds": 1}, out=tmp_path / "s", quiet=True)
    assert vmfl.resume(tmp_path / "s", rounds=2, quiet=True).runs[0].summary["round"] == 2
    assert len(vmfl.report(tmp_path / "s").table)


def test_a_column_of_the_speeds_table_overrules_a_setting(train, tmp_path):
    (tmp_path / "devices.csv").write_text("speed,dropout\n" + "1,0\n" * 10)
    with pytest.raises(vmfl.VmflError, match=r"devices\.dropout does nothing"):
        train({"speeds": {"name": "table", "path": tmp_path / "devices.csv"}, "devices.dropout": 0.5})


@pytest.mark.parametrize(
    ("settings", "key", "refused"),
    [
        ({"local.steps": 2}, "local.epochs", True),
        ({"tasks.a.local.lr": 1, "tasks.b.local.lr": 2}, "local.lr", True),
        ({"tasks.a.local.lr": 1}, "local.lr", False),
        ({"tasks.a.local.lr": 1, "tasks.b.local.lr": 2}, "local.epochs", False),
        ({"tasks.a.partition": "iid", "tasks.b.partition": {"name": "shards"}}, "partition.alpha", True),
        ({"tasks.a.partition": "iid", "tasks.b.partition.min_size": 2}, "partition.alpha", False),
    ],
)
def test_a_grid_over_a_setting_that_is_overruled(small, settings, key, refused):
    settings = loading.overridden(small, settings) | {"sweep": {"grid": {key: [1, 2]}}}
    if refused:
        with pytest.raises(vmfl.VmflError, match=f"{key} does nothing"):
            grid.expand(settings, {})
    else:
        assert len(grid.expand(settings, {})) == 2


@pytest.mark.parametrize("name", loading.presets())
def test_no_preset_has_a_conflict(name, caplog):
    settings = {"clients": 40} | loading.read(name)
    refuse_conflicts([entry.config for entry in grid.expand(settings, {})])
    refuse_conflicts([loading.configure(settings)])
    assert not caplog.records


def repeated(first, form, count):
    return f"a0: &a0 {first}\n" + "".join(f"a{n}: &a{n} {form.replace('*', f'*a{n - 1}')}\n" for n in range(1, count))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (repeated("[x]", "[*, *, *, *, *, *, *, *, *]", 10), "aliases repeat more than"),
        (repeated("{x: 1}", "{<<: [*, *, *, *, *, *, *, *, *]}", 10), "aliases repeat more than"),
        (repeated("x" * 5000, "[*, *, *, *, *, *, *, *, *]", 3), "aliases repeat more than"),
        (repeated("[x]", "[*]", 100), "aliases nest"),
        ("local: &a {x: *a}", r"\*a is inside"),
        ("local: " + "[" * 2000 + "]" * 2000, "nested more than"),
    ],
    ids=["lists", "merges", "text", "chain", "loop", "brackets"],
)
def test_yaml_that_would_explode_is_refused(text, message):
    with pytest.raises(vmfl.VmflError, match=message):
        loading.parse(text, "c.yaml")


def test_ordinary_aliases_work():
    text = "tasks:\n  a: &a {data: mnist, local: &fast {lr: 1}}\n  b: {<<: *a, model: cnn}\nlocal: *fast\n"
    assert loading.parse(text, "c.yaml") == yaml.safe_load(text)


def test_keys_with_dots_need_no_extends(small):
    nested = loading.configure(loading.read(small), {"local.lr": 0.7, "tasks.b.cost": 2})
    dotted = loading.configure(loading.read(small | {"local.lr": 0.7, "tasks.b.cost": 2}))
    assert dotted == nested and (dotted.local.lr, dotted.local.batch_size) == (0.7, 8)
