"""Sweeps on Dask workers: how they start, stop and fail. Everything listens on 127.0.0.1 only."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from same import assert_same_run

import vmfl
from vmfl.experiment import local_workers
from vmfl.output.results import Result
from vmfl.utils.errors import Stopped

dask, LocalCluster = pytest.importorskip("dask"), pytest.importorskip("distributed").LocalCluster
ROOT = Path(__file__).parent.parent
SWEEP = [sys.executable, "-m", "vmfl", "sweep", "config.yaml", "--seeds", "2", "--out", "sweep"]


@pytest.fixture(autouse=True)
def in_a_folder_with_an_endless_config(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.yaml").write_text(yaml.safe_dump(small | {"rounds": 100_000}))


@pytest.fixture
def no_workers():
    """The address of a scheduler that has none."""
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", protocol="tcp") as cluster:
        yield cluster


def wait_until(condition):
    limit = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < limit
        time.sleep(0.1)


@contextmanager
def running(command, **variables):
    """A job in its own process group, as a shell starts it."""
    with open("errors", "w") as errors:
        job = subprocess.Popen(command, stderr=errors, env=os.environ | variables, start_new_session=True)
    try:
        yield job
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()


def rounds_logged(folder):
    return [len(log.read_text().splitlines()) - 1 for log in sorted(Path(folder).glob("*/metrics.csv"))]


def wait_for_two_runs(job, folder="sweep"):
    wait_until(lambda: job.poll() is not None or sum(rounds > 0 for rounds in rounds_logged(folder)) == 2)
    assert job.poll() is None, Path("errors").read_text()


def assert_saved(folder="sweep"):
    summaries = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*/summary.json"))]
    assert [(one["status"], one["round"]) for one in summaries] == [("stopped", n) for n in rounds_logged(folder)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow(every=2)
@pytest.mark.slow
def test_a_signal_to_every_process_saves_every_run(number):
    with running([*SWEEP, "--workers", "2"]) as job:
        wait_for_two_runs(job)
        processes = [command := psutil.Process(job.pid), *command.children(recursive=True)]
        assert {link.laddr.ip for process in processes for link in process.net_connections()} == {"127.0.0.1"}
        os.killpg(job.pid, number)
        assert job.wait(300) == 128 + number
        assert not any(process.is_running() for process in processes)
    assert Path("errors").read_text() == "Stopped and saved. Continue with `vmfl resume sweep`\n"
    assert_saved()


SCRIPT = """
import os, pathlib, signal, torch, vmfl
from vmfl.policies import POLICIES

print("the script runs", flush=True)
torch.cuda.device_count = lambda: 2


class Telling(POLICIES["multifedavg"]):
    def select(self, state, view, key):
        given = pathlib.Path("/proc/self/environ").read_text().split("\\0")  # from the process's very start
        for variable in given:
            if variable.startswith("CUDA_VISIBLE_DEVICES="):
                pathlib.Path(variable).touch()
        if view.round == 4 and not os.path.exists("died"):
            pathlib.Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().select(state, view, key)


vmfl.sweep("config.yaml", {"rounds": 6, "device": "auto", "policy": Telling}, seeds=2, out="sweep", quiet=True)
"""


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="it reads /proc and mocks the GPUs")
@pytest.mark.slow
def test_a_script_without_a_guard_gets_a_worker_on_each_gpu_and_survives_a_death(train, capfd):
    Path("script.py").write_text(SCRIPT)
    with running([sys.executable, "script.py"], CUDA_VISIBLE_DEVICES="5,3") as job:
        assert job.wait(600) == 0, Path("errors").read_text()
    assert capfd.readouterr().out == "the script runs\n"
    assert sorted(path.name[-1] for path in Path().glob("CUDA_VISIBLE_DEVICES=*")) == ["3", "5"]
    for seed, folder in enumerate(sorted(path.parent for path in Path("sweep").glob("*/summary.json"))):
        assert_same_run(Result(folder), train({"seed": seed}), atol=1e-5)


def test_workers_share_out_the_gpus_and_the_cores(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("VMFL_CORES", "7")
    shares = [local_workers.environment(number, 3) for number in range(3)]
    assert [(one["CUDA_VISIBLE_DEVICES"], one["VMFL_CORES"]) for one in shares] == [("0", "2"), ("1", "2"), ("0", "2")]


def test_a_scheduler_without_workers_is_given_up(no_workers):
    with (
        dask.config.set({"distributed.scheduler.no-workers-timeout": "200ms"}),
        pytest.raises(vmfl.VmflError, match=r"has had no workers for 0.2 s.*vmfl resume sweep"),
    ):
        vmfl.sweep("config.yaml", {"rounds": 2}, scheduler=no_workers.scheduler_address, out="sweep", quiet=True)
    assert vmfl.resume("sweep", workers=0, quiet=True).results["status"].tolist() == ["finished"]


@pytest.mark.parametrize("event", ["SIGTERM", "the scheduler closes"])
def test_the_wait_for_workers_can_be_ended(no_workers, event):
    def interfere():
        wait_until(lambda: no_workers.scheduler.tasks)
        signal.raise_signal(signal.SIGTERM) if event == "SIGTERM" else no_workers.close()

    (thread := threading.Thread(target=interfere)).start()
    with pytest.raises((Stopped, vmfl.VmflError), match="Stopped" if event == "SIGTERM" else "lost the Dask scheduler"):
        vmfl.sweep("config.yaml", scheduler=no_workers.scheduler_address, out="sweep", quiet=True)
    thread.join()
    assert [json.loads(path.read_text())["status"] for path in Path("sweep").glob("*/summary.json")] == ["pending"]


def test_an_object_that_cannot_reach_a_worker_is_refused(no_workers):
    lock = threading.Lock()
    settings = {"tasks.a.model": lambda: lock and torch.nn.Linear(8, 3)}
    with pytest.raises(vmfl.VmflError, match=r"cannot be sent to a worker.*lock"):
        vmfl.sweep("config.yaml", settings, scheduler=no_workers.scheduler_address, quiet=True)


STAND_INS = {
    "srun": 'echo "$1 $VMFL_CORES" > srun.txt; shift; "$@" & exec "$@"',
    "dask": f'exec "{sys.executable}" -m dask "$@" --host 127.0.0.1 --dashboard-address 127.0.0.1:0',
    "vmfl": f'shift 2; exec "{sys.executable}" -m vmfl sweep config.yaml --seeds 2 "$@"',
}


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("signalled", ["the script", "every process"])
@pytest.mark.slow
def test_the_slurm_script_says_saved_only_if_it_saved(signalled):
    """Slurm signals the script alone before the time limit, and every process when a job is cancelled."""
    Path("job.sh").write_text(re.search(r"#!/bin/bash.*?(?=```)", (ROOT / "docs/sweeps.md").read_text(), re.S)[0])
    (folder := Path("bin").absolute()).mkdir()
    for name, code in STAND_INS.items():
        (folder / name).write_text(f"#!/bin/bash\n{code}\n")
        (folder / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "2", "SLURM_CPUS_PER_TASK": "2"}
    with running(["bash", "job.sh"], PATH=f"{folder}{os.pathsep}{os.environ['PATH']}", **slurm) as job:
        wait_for_two_runs(job, "runs/study")
        (os.kill if signalled == "the script" else os.killpg)(job.pid, signal.SIGTERM)
        assert job.wait(300) == 128 + signal.SIGTERM
    assert Path("srun.txt").read_text() == "--cpus-per-task=2 2\n"
    if signalled == "the script":
        assert "Stopped and saved" in Path("errors").read_text()
        assert_saved("runs/study")
    else:
        assert "Stopped, but 2 run(s) could not save" in Path("errors").read_text()
