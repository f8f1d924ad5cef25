"""From runs to the table, and the check that the contenders learned the same."""

import math
from dataclasses import dataclass, field
from statistics import median

from .launch import Run
from .workloads import CLASSES, Workload

COLUMNS = (
    "Workload", "Contender", "Samples/s", "Spread", "Command s", "Peak MiB", "GPU MiB", "Accuracy",
    "Over fastest peer", "Target", "Over JAX", "Over central",
)  # fmt: skip
PEERS = ("plain", "pfl", "flower", "loop", "byzfl")  # the simulators in PyTorch, which the target refers to
YARDSTICKS = {"jax": "Over JAX", "central": "Over central"}  # each has a column of its own
MEASURED_BY = {"vmfl": ("jax", "central"), "sweep": ("central",)}


@dataclass
class Entry:
    """One contender at one setting on one workload."""

    contender: str
    processes: int = 1
    precision: str = "fp32"
    runs: list[Run] = field(default_factory=list)
    absent: str = ""  # why it has no figures

    @property
    def label(self) -> str:
        if self.contender in ("pfl", "flower", "loop") and self.absent in ("", "failed"):
            return f"{self.contender}, {self.processes} process{'es' * (self.processes > 1)}"
        return self.contender if self.precision == "fp32" else f"{self.contender} {self.precision}"

    @property
    def rate(self) -> float:
        return 0 if self.absent else median(run.outcome.rate for run in self.runs)

    @property
    def accuracy(self) -> float:
        return median(run.outcome.accuracy for run in self.runs)


def tolerance(accuracy: float, test_samples: int) -> float:
    """How far a contender may lie from the reference's accuracy.

    All start from the same weights and partition, but batch order, dropout and vmfl's cohorts differ. Allow three
    standard errors of a difference on the test set, plus a tenth of the gain over chance, since these short runs
    stop where the curve is steep. That catches a contender that learns little; it does not prove equal arithmetic.
    """
    return 3 * math.sqrt(2 * accuracy * (1 - accuracy) / test_samples) + 0.1 * max(0, accuracy - 1 / CLASSES)


def problems(workload: Workload, entries: list[Entry]) -> list[str]:
    found = [f"{workload.title}: {entry.label} failed" for entry in entries if entry.absent == "failed"]
    if finished := [entry for entry in entries if not entry.absent and entry.contender != "central"]:
        reference = next((entry for entry in finished if entry.contender == "plain"), finished[-1])
        allowed = tolerance(reference.accuracy, workload.test_samples)
        found += [
            f"{workload.title}: {entry.label} reached {entry.accuracy:.3f}, "
            f"not within {allowed:.3f} of {reference.accuracy:.3f} ({reference.label})"
            for entry in finished
            if not abs(entry.accuracy - reference.accuracy) <= allowed
        ]
    return found


def cells(entry: Entry) -> dict[str, str]:
    if entry.absent:
        return {"Contender": entry.label, "Samples/s": entry.absent}
    rates = [run.outcome.rate for run in entry.runs]
    return {
        "Contender": entry.label,
        "Samples/s": f"{entry.rate:,.0f}",
        "Spread": f"{(max(rates) - min(rates)) / entry.rate:.0%}" if len(rates) > 1 else "",
        "Command s": f"{median(run.wall_seconds for run in entry.runs):.1f}",
        "Peak MiB": f"{max(run.peak_bytes for run in entry.runs) / 2**20:,.0f}",
        "GPU MiB": f"{max(run.outcome.gpu_bytes for run in entry.runs) / 2**20:,.0f}",
        "Accuracy": f"{entry.accuracy:.3f}",
    }


def rows(workload: Workload, entries: list[Entry], device: str) -> list[dict[str, str]]:
    """A row for each contender and precision, at its best number of processes."""
    fastest = max((entry.rate for entry in entries if entry.contender in PEERS), default=0)
    target = workload.cuda_target if device == "cuda" else workload.cpu_target
    found = []
    for key in dict.fromkeys((entry.contender, entry.precision) for entry in entries):
        best = max((entry for entry in entries if (entry.contender, entry.precision) == key), key=lambda e: e.rate)
        row = {"Workload": workload.title} | cells(best)
        if best.contender == "vmfl" and best.rate and fastest:
            row["Over fastest peer"] = f"{best.rate / fastest:.2f}x"
            if best.precision == "fp32":
                row["Target"] = f"{target:g}x, {'met' if best.rate >= target * fastest else 'missed'}"
        for other in entries:
            if other.contender in MEASURED_BY.get(best.contender, ()) and best.rate and other.rate:
                row[YARDSTICKS[other.contender]] = f"{best.rate / other.rate:.2f}x"
        found.append(row)
    return found


def table(results: dict[Workload, list[Entry]], device: str) -> str:
    found = [row for workload, entries in results.items() for row in rows(workload, entries, device)]
    filled = {column for row in found for column in row} - ({"GPU MiB"} if device == "cpu" else set())
    columns = [column for column in COLUMNS if column in filled]
    lines = [columns, ["---"] * 2 + ["---:"] * (len(columns) - 2)]
    lines += [[row.get(column, "") for column in columns] for row in found]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
