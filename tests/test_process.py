"""What a run sets for the whole process, it sets from its configuration alone, and puts back."""

import ctypes
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch

import vmfl
from vmfl.simulation import run

SWITCHES = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.mkldnn.matmul


@pytest.mark.parametrize(("precision", "expected"), [("fp32", ["ieee"] * 4), ("tf32", ["tf32"] * 3 + ["ieee"])])
def test_precision_follows_the_configuration_alone(train, request, precision, expected):
    class Looking(vmfl.ServerRule):
        def step(self, state, params, update):
            seen.append([switch.fp32_precision for switch in SWITCHES])
            return state, params + update

    seen = []
    request.addfinalizer(partial(setattr, SWITCHES[-1], "fp32_precision", SWITCHES[-1].fp32_precision))
    SWITCHES[-1].fp32_precision = "bf16"
    before = [switch.fp32_precision for switch in SWITCHES]
    train({"precision": precision, "server": Looking, "rounds": 1})
    assert seen[0] == expected and [switch.fp32_precision for switch in SWITCHES] == before
    assert torch.backends.cudnn.allow_tf32


def test_the_library_leaves_the_allocator_the_filters_and_the_threads_alone(train, monkeypatch):
    train({"rounds": 1})  # the libraries that it imports may add filters of their own
    opened = []
    monkeypatch.setattr(ctypes, "CDLL", lambda *arguments, **options: opened.append(arguments))
    filters, threads = list(warnings.filters), torch.get_num_threads()
    train({"rounds": 1})
    assert warnings.filters == filters and torch.get_num_threads() == threads and not opened


def test_importing_the_engine_adds_no_warning_filter():
    code = """
import warnings, numpy, torch
before = list(warnings.filters)
import vmfl.engine.evaluator
from vmfl.engine import fast
fast.load("cpu", ()), fast.load("cuda", ())
assert warnings.filters == before
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_run_is_built_once(train, small, tmp_path, monkeypatch):
    drawn, draw = [], run.draw_population
    monkeypatch.setattr(run, "draw_population", lambda config, *rest: drawn.append(config.seed) or draw(config, *rest))
    train({"seed": 7})
    vmfl.sweep(small, grid={"local.lr": [0.1, 0.2]}, seeds=2, out=tmp_path / "sweep", quiet=True)
    assert sorted(drawn) == [0, 0, 1, 1, 7]
