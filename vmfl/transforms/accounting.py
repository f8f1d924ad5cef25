"""The epsilon that some rounds of Gaussian noise spend. Each figure is an upper bound.

The bound follows from how clients are drawn:

- `poisson`: each joins in secret, with a chance. It hides whether a client is in the population.
- `uniform`: a cohort of fixed size is drawn in secret. It hides the swap of one client's data for any other.
- `public`: anyone may know who trains, so sampling hides nothing. It hides whether a client's updates were zero.
"""

import math
import warnings
from functools import lru_cache
from typing import Literal

import numpy as np
from scipy.optimize import brentq
from scipy.special import gammaln, log_ndtr, logsumexp

from vmfl.utils.errors import VmflError

Sampling = Literal["poisson", "uniform", "public"]
_ORDERS = [*range(2, 65), 80, 96, 128, 192, 256, 512]  # of the Renyi divergence
_MOST_FOR_PRV = 100  # a larger epsilon protects nobody, and would take the numerical accountant long
_LEAST_DELTA_FOR_PRV = 1e-10  # its rounding errors would show in a smaller one


@lru_cache(maxsize=4096)
def epsilon(sampling: Sampling, noise: float, chance: float, rounds: int, delta: float, tight: bool = True) -> float:
    """With `public`, `rounds` counts one client's own. Unless `tight`, a quicker and looser bound may be given."""
    if not rounds:
        return 0.0
    noise = noise / 2 if sampling == "uniform" else noise  # a swap can move the sum by two clips
    unsampled = _one_gaussian(noise / math.sqrt(rounds), delta)
    if sampling == "public" or chance >= 1:
        return unsampled
    from opacus.accountants import PRVAccountant
    from opacus.accountants.analysis.rdp import get_privacy_spent

    with warnings.catch_warnings(action="ignore"):  # that the best order is the first or the last
        divergences = rounds * _divergences(sampling, noise, chance)
        bound = min(
            unsampled, max(0, get_privacy_spent(orders=[*map(float, _ORDERS)], rdp=divergences, delta=delta)[0])
        )
        if sampling == "poisson" and tight and 0 < bound < _MOST_FOR_PRV and delta >= _LEAST_DELTA_FOR_PRV:
            (accountant := PRVAccountant()).history = [(noise, chance, rounds)]
            bound = min(bound, max(0, accountant.get_epsilon(delta, eps_error=max(bound / 400, 0.002))))
    return float(bound)


@lru_cache
def noise_for(target: float, sampling: Sampling, chance: float, rounds: int, delta: float) -> float:
    """The least noise, to a thousandth of itself, that spends no more than `target`."""
    low, high = 0.01, 10_000.0
    if epsilon(sampling, high, chance, rounds, delta, tight=False) > target:
        raise VmflError(f"no noise up to {high:,.0f} reaches a privacy.epsilon of {target:g}")
    while high > 1.001 * low:
        middle = math.sqrt(low * high)
        loose = epsilon(sampling, middle, chance, rounds, delta, tight=False)
        enough = loose <= target or (loose < 3 * target and epsilon(sampling, middle, chance, rounds, delta) <= target)
        low, high = (low, middle) if enough else (middle, high)
    return high


def _one_gaussian(noise: float, delta: float) -> float:
    """Exactly (Balle and Wang, 2018)."""

    def excess(epsilon: float) -> float:
        half, shift = 1 / (2 * noise), epsilon * noise
        return math.exp(log_ndtr(half - shift)) - math.exp(min(0, epsilon + log_ndtr(-half - shift))) - delta

    return brentq(excess, 0, 1 / noise**2 + 50 / noise) if excess(0) > 0 else 0.0


@lru_cache
def _divergences(sampling: Sampling, noise: float, chance: float) -> np.ndarray:
    """Of one round, for each of the orders."""
    if sampling == "poisson":
        from opacus.accountants.analysis.rdp import compute_rdp

        return np.array(compute_rdp(q=chance, noise_multiplier=noise, steps=1, orders=[*map(float, _ORDERS)]))
    return np.array([_without_replacement(order, noise, chance) for order in _ORDERS])


def _without_replacement(order: int, noise: float, chance: float) -> float:
    """Theorem 9 of Wang, Balle and Kasiviswanathan (2019), which Opacus lacks."""
    j = np.arange(2, order + 1)
    log_factors = math.log(2) + (j - 1) * j / (2 * noise**2)
    log_factors[0] = min(log_factors[0], math.log(4) + noise**-2 + math.log(-math.expm1(-(noise**-2))))
    log_binomials = gammaln(order + 1) - gammaln(j + 1) - gammaln(order - j + 1)
    return float(logsumexp([0, *(j * math.log(chance) + log_binomials + log_factors)])) / (order - 1)
