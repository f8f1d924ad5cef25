"""What passes between the driver and a contender's process."""

from dataclasses import dataclass
from pathlib import Path

from .workloads import Workload


@dataclass(frozen=True)
class Job:
    workload: Workload
    contender: str  # a module in contenders/
    data: Path
    init: Path  # the initial state dict
    scratch: Path  # an empty folder for this run alone
    device: str
    cores: int
    processes: int = 1
    precision: str = "fp32"
    channels_last: bool = False
    without: tuple[str, ...] = ()  # vmfl's accelerations to switch off

    @property
    def threads(self) -> int:
        return max(1, self.cores // self.processes)


@dataclass(frozen=True)
class Outcome:
    seconds: list[float]  # a clock, read at the end of each round
    samples: list[int]  # trained on in each round, counting every epoch
    accuracy: float
    gpu_bytes: int  # the allocators' peaks, summed over processes
    accelerations: tuple[str, ...] = ()  # that vmfl used

    @property
    def rate(self) -> float:
        """Samples a second, less the first round (warm-up) and the last (evaluation)."""
        return sum(self.samples[1:-1]) / (self.seconds[-2] - self.seconds[0])
