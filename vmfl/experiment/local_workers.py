"""Dask workers on this machine, each with its own GPU and its part of the cores.

Each is a fresh Python program. Dask's own way, through `multiprocessing`, would run the user's script again in every
worker, and would do so before the worker is told which GPU is its own.
"""

import os
import subprocess
import sys

import torch

from vmfl.engine.workers import usable_cores
from vmfl.experiment import worker


class LocalWorkers:
    def __init__(self, count: int, scheduler: str, scratch: str) -> None:
        # -P keeps the current folder off the import path, and -u lets no printed line wait in a buffer.
        self._command = [sys.executable, "-P", "-u", "-m", worker.__name__, scheduler, scratch]
        self._environments = [environment(number, count) for number in range(count)]
        self._processes: dict[int, subprocess.Popen] = {}

    def keep_running(self) -> None:
        """Start each worker that has not been started yet, or has died."""
        for number, variables in enumerate(self._environments):
            if number in self._processes:
                if self._processes[number].poll() is None:
                    continue
                _end(self._processes.pop(number))
            self._processes[number] = subprocess.Popen(self._command, env=variables, stdin=subprocess.PIPE)

    def close(self) -> None:
        for process in self._processes.values():
            _end(process)


def environment(number: int, count: int) -> dict[str, str]:
    """For worker `number` of `count`. It can import whatever this process can."""
    cores = str(max(1, usable_cores() // count))
    variables = os.environ | {"VMFL_CORES": cores, "OMP_NUM_THREADS": cores, "MKL_NUM_THREADS": cores}
    variables["PYTHONPATH"] = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    if gpus := torch.cuda.device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",")[:gpus] if visible else [str(gpu) for gpu in range(gpus)]
        variables["CUDA_VISIBLE_DEVICES"] = names[number % len(names)].strip()
    return variables


def _end(process: subprocess.Popen) -> None:
    with process:  # closes its pipe and waits for it
        process.kill()
