import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from same import assert_same_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import vmfl
import vmfl.policies
from vmfl.experiment import loop
from vmfl.output.folder import locked
from vmfl.output.results import Result
from vmfl.policies import POLICIES

INTERRUPTING = """
import os
import vmfl.experiment.loop
from vmfl.policies import POLICIES

vmfl.experiment.loop.CHECKPOINT_SECONDS = vmfl.experiment.loop.SPACING = 0


class Interrupting(POLICIES["oort"]):
    def select(self, state, view, key):
        if view.round == 5 and "SIGNAL" in os.environ:
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))
        return super().select(state, view, key)
"""


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.slow(every=3)
def test_six_rounds_against_three_and_a_resume(train, name):
    settings = {"policy": name, "server": "fedadam", "local.epochs": 2, "stragglers.share": 0.3}
    resumed = vmfl.resume(train(settings | {"rounds": 3}).folder, rounds=6, quiet=True)
    assert_same_run(resumed, train(settings))


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize(("name", "status"), [("SIGINT", "stopped"), ("SIGTERM", "stopped"), ("SIGKILL", "running")])
@pytest.mark.slow(every=3)
def test_after_a_signal(small, train, tmp_path, monkeypatch, name, status):
    for interval in ("CHECKPOINT_SECONDS", "SPACING"):  # the policy's file changes them
        monkeypatch.setattr(loop, interval, getattr(loop, interval))
    (tmp_path / "policy.py").write_text(INTERRUPTING)
    (config := tmp_path / "config.yaml").write_text(
        yaml.safe_dump(small | {"policy": "policy.py:Interrupting", "server": "fedadam"})
    )
    number, folder = int(getattr(signal, name)), tmp_path / "broken"
    command = [sys.executable, "-m", "vmfl", "train", config, "--out", folder]
    process = subprocess.run(command, env=os.environ | {"SIGNAL": str(number)}, capture_output=True, text=True)
    assert process.returncode == (-number if name == "SIGKILL" else 128 + number) and "Traceback" not in process.stderr
    assert Result(folder).status == status and 1 <= Result(folder).summary["round"] <= 5
    with (folder / "metrics.csv").open("a") as file:
        file.write("6,0.3,1")  # a torn row
    assert_same_run(vmfl.resume(folder, quiet=True), train(None, config))
    events = EventAccumulator(str(folder)).Reload()
    assert [event.step for event in events.Scalars("fairness/mean")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("failing", range(4))
@pytest.mark.slow(every=2)
def test_after_a_full_disk(small, train, tmp_path, monkeypatch, failing):
    folder, calls, fsync = train({"rounds": 3}).folder, iter(range(99)), os.fsync

    def filling(descriptor):
        if next(calls) >= failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(vmfl.VmflError, match=r"No space left.*vmfl resume"):
        patch.setattr(os, "fsync", filling)
        vmfl.resume(folder, rounds=6, quiet=True)
    assert_same_run(vmfl.resume(folder, quiet=True), train())


def test_a_folder_is_never_overwritten_or_shared(small, train):
    folder = train({"rounds": 3}).folder
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(vmfl.VmflError, match="vmfl resume"):
        vmfl.train(small, out=folder)
    with locked(folder), pytest.raises(vmfl.VmflError, match="another process"):
        vmfl.resume(folder, rounds=6, quiet=True)
    with pytest.raises(vmfl.VmflError, match="already run 3 rounds"):
        vmfl.resume(folder, rounds=2)
    with pytest.raises(vmfl.VmflError, match=r"cannot change local\.lr"):
        vmfl.resume(folder, {"local.lr": 1})
    vmfl.resume(folder, quiet=True)
    assert before == {path: path.read_bytes() for path in before}
    (folder / "config.yaml").write_text((folder / "config.yaml").read_text().replace("lr: 0.1", "lr: 0.5"))
    with pytest.raises(vmfl.VmflError, match=r"local\.lr has changed"):
        vmfl.resume(folder, rounds=6, quiet=True)


def test_changed_code_is_refused_and_moved_code_is_not(train, tmp_path):
    code = "from torch import nn\ndef make(): return nn.Linear(8, 3)\n"
    (path := tmp_path / "net.py").write_text(code)
    result = train({"tasks.a.model": f"{path}:make", "rounds": 3})
    path.write_text(code + "# edited\n")
    with pytest.raises(vmfl.VmflError, match="a/model has changed"):
        vmfl.resume(result.folder, rounds=6, quiet=True)
    assert result.status == "finished"
    (moved := tmp_path / "moved.py").write_text(code)
    assert len(vmfl.resume(result.folder, {"tasks.a.model": f"{moved}:make"}, rounds=6, quiet=True).metrics) == 6


def test_python_objects_are_given_again(train):
    objects = {"tasks.a.model": lambda: nn.Linear(8, 3)}
    folder = train(objects | {"rounds": 3}).folder
    with pytest.raises(vmfl.VmflError, match="Python object"):
        vmfl.resume(folder, rounds=6)
    assert_same_run(vmfl.resume(folder, objects, rounds=6, quiet=True), train(objects))


def test_a_checkpoint_cannot_run_code(train, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = train({"rounds": 3}).folder
    torch.save({"state": Payload()}, folder / "checkpoint.pt")
    with pytest.raises(vmfl.VmflError, match="more than tensors"):
        vmfl.resume(folder, rounds=6, quiet=True)
    assert not (tmp_path / "ran").exists()


def test_a_run_stored_in_format_1_opens_and_goes_on(tmp_path):
    stored = shutil.copytree(Path(__file__).parent / "stored" / "format-1", tmp_path / "stored")
    assert Result(stored).state_dict("digits")["1.weight"].shape == (10, 64)
    unbroken = vmfl.train(stored / "config.yaml", {"rounds": 6}, out=tmp_path / "unbroken", quiet=True)
    resumed = vmfl.resume(stored, rounds=6, quiet=True)
    assert resumed.selections["client"].tolist() == unbroken.selections["client"].tolist()
    torch.testing.assert_close(resumed.state_dict("digits"), unbroken.state_dict("digits"))
    assert vmfl.report(stored).table.set_index("metric")["mean"]["accuracy"] == pytest.approx(resumed.final["accuracy"])


def test_a_sweep_stored_in_format_1_opens_and_goes_on(tmp_path):
    stored = shutil.copytree(Path(__file__).parent / "stored" / "format-1-sweep", tmp_path / "stored")
    resumed = vmfl.resume(stored, rounds=4, quiet=True).runs
    for run in resumed:
        unbroken = vmfl.train(run.folder / "config.yaml", out=tmp_path / run.folder.name, quiet=True)
        torch.testing.assert_close(run.state_dict("digits"), unbroken.state_dict("digits"))
        assert run.metrics["round"].tolist() == [1, 2, 3, 4]
    mean = sum(run.final["accuracy"] for run in resumed) / 2
    assert vmfl.report(stored).table.set_index("metric")["mean"]["accuracy"] == pytest.approx(mean)


def test_a_run_that_failed_in_round_1_goes_on_once_its_code_is_mended(train, tmp_path):
    code = "import vmfl.policies\nclass P(vmfl.policies.MultiFedAvg):\n    def observe(self, *_): return {}\n"
    (tmp_path / "p.py").write_text(code.replace("{}", "1 / 0"))
    with pytest.raises(ValueError, match="ZeroDivision"):
        train({"policy": f"{tmp_path}/p.py:P"})
    (tmp_path / "p.py").write_text(code)
    assert_same_run(vmfl.resume(tmp_path / "run0", quiet=True), train())


def test_a_run_cannot_end_on_a_round_that_was_not_evaluated(train, tmp_path):
    class Failing(vmfl.policies.MultiFedAvg):
        def observe(self, state, view, feedback):
            return {"odds": 1 / (view.round - 3)}

    with pytest.raises(ValueError, match="ZeroDivision"):
        train({"policy": Failing})
    with pytest.raises(ValueError, match="not evaluated in round 2"):
        vmfl.resume(tmp_path / "run0", {"policy": Failing}, rounds=2)


def test_a_task_may_be_named_data(train, small):
    result = train(config=small | {"tasks": {"data": small["tasks"]["a"]}})
    assert vmfl.resume(result.folder, rounds=7, quiet=True).final["round"] == 7
