"""What a run's settings ask of its clients, as arrays. The cohorts of many runs can then look them up at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vmfl.config.schema import Config
from vmfl.policies.protocol import Policy
from vmfl.simulation import clock
from vmfl.simulation.method import Method

_ALL_SAMPLES = np.iinfo(np.int64).max


class Terms(NamedTuple):
    """In a run, every array is [tasks]. After `take`, it has an entry for each client of a cohort."""

    batch_size: np.ndarray
    epochs: np.ndarray
    steps: np.ndarray  # where positive, instead of the epochs
    cost: np.ndarray  # of a sample, with the algorithm's extra effort
    bytes_down: np.ndarray
    bytes_up: np.ndarray
    deadline: np.ndarray
    extra_epochs: np.ndarray  # in the algorithm's other phases
    extra_stretches: np.ndarray  # how many of those phases are as long as the local work
    weight_unit: np.ndarray  # an update counts once for every so many samples, or part of so many
    equal_weights: np.ndarray  # bool: every update counts once, whatever the policy plans
    momentum: np.ndarray
    weight_decay: np.ndarray
    prox_mu: np.ndarray
    clip: np.ndarray  # the longest gradient

    @classmethod
    def of(cls, config: Config, methods: Sequence[Method], costs: np.ndarray, counts_bytes: bool) -> "Terms":
        rows = []
        for (name, rules), method, cost in zip(config.rules.items(), methods, costs, strict=True):
            local, epochs = rules.local, [phase.epochs for phase in method.phases[: method.last + 1]]
            units = {"samples": 1, "batches": local.batch_size, "uniform": _ALL_SAMPLES}
            equal = rules.algorithm.equal_weights() and not config.policy.overrides(Policy, "combine")
            row = {
                "batch_size": local.batch_size,
                "epochs": local.epochs,
                "steps": local.steps or 0,
                "cost": cost * rules.algorithm.effort,
                "bytes_down": method.bytes_down if counts_bytes else 0,
                "bytes_up": method.bytes_up if counts_bytes else 0,
                "deadline": float(config.deadline or np.inf),
                "extra_epochs": sum(filter(None, epochs)),
                "extra_stretches": epochs.count(None) - 1,
                "weight_unit": units[config.tasks[name].weighting],
                "equal_weights": bool(equal or config.privacy),
                "momentum": float(local.momentum),
                "weight_decay": float(local.weight_decay),
                "prox_mu": float(local.prox_mu),
                "clip": float(local.clip or np.inf),
            }
            rows.append(row)
        return cls(**{name: np.array([row[name] for row in rows]) for name in cls._fields})

    def take(self, index: Any) -> "Terms":
        return Terms(*(column[index] for column in self))

    def work(self, clients: np.ndarray, tasks: np.ndarray, sizes: np.ndarray) -> clock.Work:
        """A full round of local work on so many samples. The arrays broadcast."""
        local, extra = (self.batch_size, self.epochs, self.steps), self.extra_epochs * sizes
        if self.extra_stretches.any():
            extra += self.extra_stretches * clock.processed(clock.full_steps(sizes, *local), sizes, self.batch_size)
        transfer = self.bytes_down + self.bytes_up
        return clock.Work(clients, tasks, sizes, *local, self.cost, transfer, self.deadline, extra)

    def weights(self, sizes: np.ndarray, planned: np.ndarray | None) -> np.ndarray:
        """Of the clients' updates in their task's sum. The policy may have `planned` them."""
        return np.where(self.equal_weights, 1.0, -(-sizes // self.weight_unit) if planned is None else planned)
