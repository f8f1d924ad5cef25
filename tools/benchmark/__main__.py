"""Time vmfl and its peers on the same workloads, each in a fresh process, and print a Markdown table.

Exits with status 1 if a contender fails or its accuracy differs from the others'. A missed target does not.
"""

import argparse
import json
import os
import platform
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from . import ablation, models
from .job import Job
from .launch import OFFLINE, Failed, Run, launch, output_of, version
from .report import PEERS, Entry, problems, table
from .workloads import HEADLINE, METHODS, TEST_SAMPLES, WORKLOADS, Workload, write_data

CONTENDERS = ("vmfl", "plain", "pfl", "flower", "loop", "byzfl", "jax", "central", "sweep")
PEER_PACKAGES = {"byzfl": ("byzfl",), "pfl": ("pfl",), "flower": ("flwr", "ray"), "jax": ("jax",)}
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME", help="of %(choices)s")
    add("--methods", nargs="+", choices=METHODS, default=["fedavg"], metavar="NAME", help="of %(choices)s")
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS[:-3], metavar="NAME", help="of %(choices)s")
    add("--processes", nargs="+", type=int, default=[1, CORES], metavar="N", help="tried for pfl; the best is shown")
    add("--repeats", type=int, default=1, help="of vmfl and the fastest peer, in turn; the table shows medians")
    add("--rounds", type=int, help="instead of each workload's own; the first and last are not timed")
    add("--precision", choices=("fp32", "bf16"), default="fp32", help="bf16 adds a row for vmfl")
    add("--channels-last", action="store_true", help="give the peers their images and weights channels-last")
    add("--accelerations", action="store_true", help="instead of the peers: what each of vmfl's accelerations buys")
    add("--synthetic", action="store_true", help="use made-up data of the same shapes, and download nothing")
    add("--peer-python", default=sys.executable, metavar="PATH", help="the interpreter that has pfl, Flower and JAX")
    add("--json", type=Path, metavar="FILE", help="write every run's figures here")
    args = parser.parse_args()
    if args.rounds is not None and args.rounds < 3:
        parser.error("--rounds must be at least 3")
    if args.methods != ["fedavg"] and {*args.workloads} - {"mlp", "lenet"}:
        parser.error("--methods other than fedavg are written for --workloads mlp lenet")
    if min(args.repeats, *args.processes) < 1:
        parser.error("--repeats and --processes must be at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch sees no GPU")
    if os.sep in args.peer_python:
        args.peer_python = os.path.abspath(args.peer_python)  # resolving the link would leave the environment
    if not version(args.peer_python, "torch"):
        parser.error(f"--peer-python: {args.peer_python} is not a Python interpreter with torch")
    return args


def obstacle(contender: str, peer_python: str) -> str:
    """Why a contender cannot run here, if it cannot."""
    if not all(version(peer_python, package) for package in PEER_PACKAGES.get(contender, ())):
        return "not installed"
    if contender == "flower" and output_of(*OFFLINE, "true") is None:
        return "skipped: `unshare` and `ip` cannot cut Ray off from the network here"
    return ""


def unwritten(contender: str, workload: Workload) -> str:
    return "not written in JAX" if contender == "jax" and workload.name not in HEADLINE else ""


def line_up(workload: Workload, args: argparse.Namespace, obstacles: dict[str, str]) -> list[Entry]:
    counts = {"pfl": args.processes, "loop": args.processes, "flower": [CORES]}
    precisions = {"vmfl": dict.fromkeys(("fp32", args.precision))}
    return [
        Entry(contender, processes, precision, absent=absent or unwritten(contender, workload))
        for contender, absent in obstacles.items()
        if contender in ("vmfl", *METHODS[workload.method].peers)
        # A process with no client only waits, and hangs pfl.
        for processes in sorted({min(count, workload.per_round) for count in counts.get(contender, [1])})
        for precision in precisions.get(contender, ["fp32"])
    ]


def turns(entries: list[Entry], repeats: int) -> Iterator[Entry]:
    """All of them once, and then again the two whose ratio counts."""
    yield from entries
    ours = [entry for entry in entries if (entry.contender, entry.precision) == ("vmfl", "fp32")]
    peers = sorted((entry for entry in entries if entry.contender in PEERS), key=lambda entry: entry.rate)
    yield from (ours + peers[-1:]) * (repeats - 1)


@contextmanager
def prepared(workload: Workload, args: argparse.Namespace) -> Iterator[Callable[..., Run]]:
    """Write the workload's data and weights, and give a function that runs a contender on them."""
    with TemporaryDirectory() as folder:
        data, init = Path(folder, "data.npz"), Path(folder, "init.pt")
        write_data(workload, data, args.synthetic)
        torch.manual_seed(0)
        model = getattr(models, workload.name)()
        frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
        torch.save({name: tensor for name, tensor in model.state_dict().items() if name not in frozen}, init)
        del model

        def run(entry: Entry, without: tuple[str, ...] = ()) -> Run:
            with TemporaryDirectory() as scratch:  # not nested: Ray's socket paths must stay short
                job = Job(
                    workload, entry.contender, data, init, Path(scratch), args.device, CORES,
                    entry.processes, entry.precision, args.channels_last, without,
                )  # fmt: skip
                if args.accelerations and args.device == "cuda":  # none of them leaves a trace in the process
                    return Run(import_module(f"{__package__}.contenders.vmfl").run(job), wall_seconds=0, peak_bytes=0)
                return launch(job, args.peer_python if entry.contender in PEER_PACKAGES else sys.executable)

        yield run


def measure(workload: Workload, entries: list[Entry], args: argparse.Namespace) -> None:
    with prepared(workload, args) as run_once:
        for entry in turns(entries, args.repeats):
            if entry.absent:
                continue
            try:
                run = run_once(entry)
            except Failed as error:
                entry.absent, progress = "failed", f"failed\n{error}"
            else:
                entry.runs.append(run)
                progress = f"{run.outcome.rate:,.0f}/s, {run.wall_seconds:.1f} s, accuracy {run.outcome.accuracy:.3f}"
            print(f"{workload.title}, {entry.label}: {progress}", file=sys.stderr)


def print_gains(workloads: list[Workload], args: argparse.Namespace) -> None:
    results = {}
    for workload in workloads:
        with prepared(workload, args) as run_once:
            ours = partial(run_once, Entry("vmfl", precision=args.precision))
            results[workload.name] = ablation.gains(ours, args.repeats)
        print(f"{workload.name}: {results[workload.name]}", file=sys.stderr)
    print(ablation.table(results))


def conditions(args: argparse.Namespace) -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    memory = psutil.virtual_memory().total / 2**30
    versions = {package: version(sys.executable, package) for package in ("vmfl", "torch")}
    if peers := [package for contender in args.contenders for package in PEER_PACKAGES.get(contender, ())]:
        versions |= {package: version(args.peer_python, package) for package in peers}
        versions["the peers' torch"] = version(args.peer_python, "torch")
    found = {
        "Hardware": f"{name[1] if name else platform.machine()}, {CORES} cores, {memory:.0f} GiB",
        "Versions": ", ".join(f"{package} {number}" for package, number in versions.items() if number),
        "Python": platform.python_version(),
        "Data": f"{'synthetic' if args.synthetic else 'real'}; accuracy on up to {TEST_SAMPLES:,} test samples",
        "Peers' layout": "channels-last" if args.channels_last else "NCHW, PyTorch's default",
        "Timing": f"median of {args.repeats}; spread is range over median; rates leave out the first and last round",
    }
    if args.device == "cuda":
        found["GPU"] = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}; memory is the allocators' peak"
        found["TF32"] = "off for all, in convolutions and in matrix products"
    return found


def main() -> int:
    args = parse()
    workloads = [replace(WORKLOADS[name], rounds=args.rounds or WORKLOADS[name].rounds) for name in args.workloads]
    workloads = [
        one if method == "fedavg" else replace(one, method=method, cpu_target=2, cuda_target=10)
        for one in workloads
        for method in args.methods
    ]
    if args.accelerations:
        print_gains(workloads, args)
        return 0
    obstacles = {name: obstacle(name, args.peer_python) for name in CONTENDERS if name in args.contenders}
    results = {workload: line_up(workload, args, obstacles) for workload in workloads}
    for workload, entries in results.items():
        measure(workload, entries, args)
    found = [problem for workload, entries in results.items() for problem in problems(workload, entries)]
    facts = conditions(args)
    print(table(results, args.device), end="\n\n")
    print(*(f"- {key}: {value}" for key, value in facts.items()), sep="\n")
    print(*(f"- **Problem**: {problem}" for problem in found), sep="\n")
    if args.json:
        records = [
            asdict(workload) | {"entries": [asdict(entry) | {"rate": entry.rate} for entry in entries]}
            for workload, entries in results.items()
        ]
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps({"conditions": facts, "problems": found, "workloads": records}, indent=1))
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
