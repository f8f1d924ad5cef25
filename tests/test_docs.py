"""The manual, followed block by block, on small stand-ins for the data that it names and for two rounds at most."""

import argparse
import inspect
import json
import pickle
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

import vmfl
from vmfl import doctor
from vmfl.cli import main
from vmfl.config import grid, loading
from vmfl.config.schema import CHOICES, Config, Local, Task
from vmfl.engine.fast import ACCELERATIONS
from vmfl.policies import POLICIES, protocol

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
BLOCKS = {name: re.findall(r"```(\w+) ?(\S*)\n(.*?)```", path.read_text("utf-8"), re.S) for name, path in PAGES.items()}
LONG_PAGES = ("sweeps.md", "reports.md")  # whose commands the README and the tutorial also use


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    configure, random = loading.configure, np.random.default_rng(0)
    for module in (loading, grid):
        monkeypatch.setattr(module, "configure", lambda *given: configure(*given).model_copy(update={"rounds": 2}))
    monkeypatch.setattr(doctor, "CHECKS", {})  # they have a test of their own
    Path("cache").mkdir()
    for name, count, channels in (("cifar10", 600, 3), ("gtsrb", 600, 3), ("mnist", 2400, 1)):
        x, y = random.integers(256, size=(count, 8, 8, channels), dtype=np.uint8), np.arange(count) % 10
        np.savez(f"cache/{name}.npz", x_train=x, y_train=y, x_test=x[:20], y_test=y[:20])
    for number in range(60):
        (folder := Path("photos", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9 + number, 9), (number, 0, 0)).save(folder / f"{number}.png")
    Path("customers.csv").write_text("age,branch,left\n" + "".join(f"{n},b{n % 4},{n % 3 // 2}\n" for n in range(80)))
    for folder in (Path("leaf/shakespeare/data/train"), Path("pfllib/MNIST/train")):
        folder.mkdir(parents=True)
    lines = {"user_data": {"LEAR": {"x": ["Blo", "low", "ow,"], "y": ["w", ",", " "]}}}
    Path("leaf/shakespeare/data/train/plays.json").write_text(json.dumps(lines))
    np.savez("pfllib/MNIST/train/0.npz", data={"x": x[:5], "y": y[:5]})
    capacity = {"computation": 50.0, "communication": 9000.0}
    trace = {"duration": 30, "inactive": [20, 70], "finish_time": 90, "active": [10, 50], "model": "phone"}
    for name, device in (("client_device_capacity", capacity), ("client_behave_trace", trace)):
        Path(name).write_bytes(pickle.dumps(dict.fromkeys(range(1, 6), device)))


class Parsed(Exception):
    pass


def follow(line, monkeypatch):
    words = shlex.split(line, comments=True)
    if words[0] == "vmfl":
        monkeypatch.setattr(sys, "argv", words)
        with pytest.raises(SystemExit) as exit:
            main()
        assert not exit.value.code, line
    elif words[:2] == ["python", "-m"]:  # benchmarks and studies take minutes, so they only read their arguments

        def parse(parser):
            assert not parser.parse_known_args(words[3:])[1], line
            raise Parsed

        with monkeypatch.context() as patch, pytest.raises(Parsed):
            patch.setattr(argparse.ArgumentParser, "parse_args", parse)
            runpy.run_module(words[2], run_name="__main__")
    elif words[0] == "python3":  # an installation, which CI does, and then a command
        command = line.rpartition(" && .venv/bin/")[2]
        assert line in (ROOT / ".ci/run").read_text() or command.startswith("vmfl ")
        if command.startswith("vmfl "):
            follow(command, monkeypatch)
    else:
        assert words[0] == "tensorboard" and any(Path(words[-1]).rglob("events.out.*")), line


@pytest.mark.parametrize(
    "page", [pytest.param(name, marks=[pytest.mark.slow] * (name in LONG_PAGES)) for name in BLOCKS if BLOCKS[name]]
)
def test_a_page_can_be_followed(page, stand_ins, monkeypatch):
    """A block with a file name, after its language or in its first line, is saved as that file."""
    for language, name, code in BLOCKS[page]:
        if named := re.match(r"# (\S+\.(py|yaml))\n", code):
            name = named[1]
        if name:
            Path(name).write_text(code)
        elif language == "yaml":
            settings = yaml.safe_load(code)
            sweep = vmfl.sweep(settings if "tasks" in settings else {"extends": "demo"} | settings, quiet=True)
            assert {run.status for run in sweep.runs} == {"finished"}
        elif language == "python" and "flwr_datasets" in code:  # it downloads from a hub
            compile(code, page, "exec")
        elif language == "python":
            exec(code, {"__name__": "__main__"})
        elif code.startswith("#!/bin/bash"):  # it needs a cluster
            subprocess.run(["bash", "-n"], input=code, text=True, check=True)
        else:
            assert language == "sh"
            for line in code.splitlines():
                follow(line, monkeypatch)
    if page == "tutorial.md":
        check_the_tutorials_table(Path("runs/study"))


def check_the_tutorials_table(sweep):
    """Each of the three methods shows the test accuracy of the rate that did best on the hold-outs."""
    runs, table = pd.read_csv(sweep / "results.csv"), pd.read_csv(sweep / "report/table.csv")
    means = runs.groupby(["algorithm", "local.lr"])[["accuracy", "digits/test_accuracy"]].mean()
    best = means.loc[means.groupby("algorithm")["accuracy"].idxmax(), "digits/test_accuracy"]
    shown = table[table["metric"] == "test_accuracy"].set_index("method")["mean"]
    assert len(runs) == 36 and sorted(shown.index) == ["fedavg", "scaffold", "tailwind.py:Tailwind"]
    assert shown.to_dict() == pytest.approx(best.droplevel("local.lr").to_dict())
    assert "Tailwind" in (sweep / "report/main-table.tex").read_text("utf-8")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_setting_is_documented():
    configuration, methods = ((ROOT / "docs" / name).read_text("utf-8") for name in ("configuration.md", "methods.md"))
    assert not [key for model in (Config, Local, Task) for key in model.model_fields if f"`{key}" not in configuration]
    assert not [
        key for name, policy in POLICIES.items() for key in (name, *policy.model_fields) if f"`{key}`" not in methods
    ]


@pytest.mark.parametrize("key", ["algorithm", "aggregator", "faulty", "compression", "asynchrony"])
def test_every_method_and_its_settings_are_documented(key):
    page = PAGES["algorithms.md" if key == "algorithm" else "updates.md"].read_text("utf-8")
    words = [word for name, choice in CHOICES[key][2].items() for word in (name, *choice.model_fields)]
    assert not [word for word in words if f"`{word}" not in page]


@pytest.mark.parametrize("record", ["View", "Cohort", "Feedback", "Samples", "Plan", "Updates"])
def test_every_field_that_a_policy_meets_is_documented(record):
    section = re.search(rf"^## [^\n]*{record}\n(.*?)^## ", PAGES["own-policies.md"].read_text("utf-8"), re.S | re.M)[1]
    first_column = "".join(re.findall(r"^\| (`.*?) \|", section, re.M))
    assert set(re.findall(r"`(\w+)", first_column)) == set(getattr(protocol, record)._fields)


def test_every_helper_for_policies_is_documented():
    functions = inspect.getmembers(vmfl.tools, inspect.isfunction)
    names = {name for name, function in functions if function.__module__ == vmfl.tools.__name__}
    section = PAGES["own-policies.md"].read_text("utf-8").partition("## Helpers")[2]
    assert set(re.findall(r"^\| `(\w+)\(", section, re.M)) == names


def test_imports_go_down_the_architectures_table():
    rows = re.findall(r"^\| (`.*?) \|", PAGES["architecture.md"].read_text("utf-8").partition("## The engine")[0], re.M)
    levels = {name: level for level, row in enumerate(rows) for name in re.findall(r"\w+", row)}
    for path in (ROOT / "vmfl").rglob("*.py"):
        if not (own := path.relative_to(ROOT / "vmfl").parts[0].removesuffix(".py")).startswith("__"):
            found = re.findall(r"from vmfl(?:\.(\w+)| import (.*))", path.read_text("utf-8"))
            imported = {name for one, many in found for name in re.findall(r"\w+", one or many)} - {"__version__"}
            assert not [name for name in imported if levels[name] < levels[own]], path


def test_only_the_accelerations_name_an_acceleration():
    for path in (ROOT / "vmfl").rglob("*.py"):
        if "fast" not in path.relative_to(ROOT).parts:
            code = path.read_text("utf-8")
            assert "vmfl.engine.fast." not in code and not [name for name in ACCELERATIONS if f'"{name}"' in code], path
    assert not [name for name in ACCELERATIONS if f"| `{name}` |" not in PAGES["architecture.md"].read_text("utf-8")]
