"""A run under `privacy`: the noise on its sums of clipped updates, and the epsilon that it has spent."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from vmfl.config.schema import Config
from vmfl.data.feed import upload
from vmfl.simulation.population import Population
from vmfl.transforms import accounting
from vmfl.utils.extras import import_extra

if TYPE_CHECKING:
    from vmfl.simulation.run import State


class PrivateSums:
    """Adds the noise, and keeps the account of epsilon.

    All tasks have the same noise, and a client trains at most one task a round. So a whole round counts as one release
    of a sum with Gaussian noise.
    """

    def __init__(self, config: Config, population: Population, stateful: bool) -> None:
        """`stateful` says whether a client's update can depend on the earlier rounds that it trained in."""
        assert config.privacy and config.clients
        self.settings = settings = config.privacy
        self._rounds, self._every = config.rounds, config.eval.every
        clients, sampling = config.clients, config.policy.declares("sampling")
        cohort = config.chance(clients) * clients if sampling == "poisson" else config.slots(clients)
        self.divisor = cohort / len(config.tasks)  # a task's expected cohort
        self._chance = cohort / clients
        if sampling == "uniform":
            self._chance = min(1, cohort / population.sizes.any(1).sum())
            if not population.always_there:  # a client might be among very few that are there
                sampling = "public"
            if stateful:  # the others' updates could show when they had the seats, and so when this client had none
                sampling = "public"
        self.column, self._noise_cohort = "epsilon", self.divisor
        if settings.noise_cohort:  # an imagined deployment, sampled as Poisson
            self.column, self._noise_cohort = "imagined_epsilon", settings.noise_cohort / len(config.tasks)
            sampling, self._chance = "poisson", settings.noise_cohort / (settings.population or clients)
        self.sampling: accounting.Sampling = sampling

    def first_noise(self) -> float:
        """On a public schedule, a client might train in every round."""
        settings = self.settings
        if settings.noise != 0:
            import_extra("opacus", "privacy", "privacy's accountant")
        noise = settings.noise
        if noise is None:
            noise = accounting.noise_for(settings.epsilon, self.sampling, self._chance, self._rounds, settings.delta)
        settings.noises(noise, self._noise_cohort)
        return noise

    def noisy_mean(self, total: Tensor, norms: np.ndarray, clip: float, noise: float, key: int) -> tuple[Tensor, float]:
        """From the sum of the clipped updates and their norms before clipping. It returns the next clip too."""
        random = np.random.default_rng(key % 2**64)  # on the host, so that every device gets the same numbers
        on_sum, on_count = self.settings.noises(noise, self._noise_cohort)
        mean = total / self.divisor
        if on_sum:
            draws = upload(random.standard_normal(len(total), np.float32), total.device)
            mean = torch.add(mean, draws, alpha=on_sum * clip / self._noise_cohort)
        whole = 0.5 + ((norms <= clip) - 0.5).sum() / self.divisor + random.normal() * on_count / self._noise_cohort
        return mean, self.settings.next_clip(clip, whole)

    def spent(self, state: "State") -> dict[str, float]:
        """The column of the round that `state` has just counted."""
        if not state.noise:
            return {}
        rounds = int(state.counts.sum(1).max()) if self.sampling == "public" else state.round
        arguments = self.sampling, state.noise, self._chance
        bound = accounting.epsilon(*arguments, rounds, self.settings.delta, tight=False)
        if self.sampling == "poisson":  # the tight bound is slow, and that of a later round holds for this one too
            later = min(-(-rounds // self._every) * self._every, self._rounds)
            bound = min(bound, accounting.epsilon(*arguments, later, self.settings.delta))
        return {self.column: bound}

    def described(self, state: "State") -> dict[str, object]:
        """For the summary."""
        settings = {"noise": state.noise, "delta": self.settings.delta, "sampling": self.sampling}
        return settings | {"expected_cohort": self.divisor, "clips": state.clips, "imagined": self.column != "epsilon"}
