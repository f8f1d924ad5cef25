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
import scipy  # which imports each of its parts only when that is first used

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
    bound = min(unsampled, _renyi_bound(rounds * _divergences(sampling, noise, chance), delta))
    if sampling == "poisson" and tight and 0 < bound < _MOST_FOR_PRV and delta >= _LEAST_DELTA_FOR_PRV:
        return min(bound, _numerical_bound(noise, chance, rounds, delta, error=max(bound / 400, 0.002)))
    return bound


@lru_cache
def noise_for(target: float, sampling: Sampling, chance: float, rounds: int, delta: float) -> float:
    """The least noise, to about a thousandth of itself, that spends no more than `target`."""

    def excess(log_noise: float) -> float:
        return math.log(max(epsilon(sampling, math.exp(log_noise), chance, rounds, delta), 1e-9) / target)

    least, most = math.log(0.01), math.log(10_000)
    if excess(most) > 0:
        raise VmflError(f"no noise up to 10,000 reaches a privacy.epsilon of {target:g}")
    found = scipy.optimize.brentq(excess, least, most, xtol=3e-4) if excess(least) > 0 else least
    while excess(found) > 0:
        found += 5e-4
    return math.exp(found)


def _renyi_bound(divergences: np.ndarray, delta: float) -> float:
    from opacus.accountants.analysis.rdp import get_privacy_spent

    with warnings.catch_warnings(action="ignore"):  # that the best order is the first or the last
        return max(0.0, float(get_privacy_spent(orders=[*map(float, _ORDERS)], rdp=divergences, delta=delta)[0]))


def _numerical_bound(noise: float, chance: float, rounds: int, delta: float, error: float) -> float:
    """Opacus's PRV accountant (Gopi et al., 2021), at most about twice `error` above the true epsilon.

    The range of losses that it covers comes from Renyi bounds. Its own class works those out anew for each call,
    which takes nine tenths of its time, so the range is set here from the divergences that are already known.
    """
    from opacus.accountants.analysis import prv

    slack, each = delta / 1000, _divergences("poisson", noise, chance)
    edge = 3 + max(_renyi_bound(rounds * each, slack / 4), _renyi_bound(each, slack / (8 * rounds)), error)
    domain = prv.Domain.create_aligned(-edge, edge, error / math.sqrt(rounds * math.log(12 / slack) / 2))
    loss = prv.TruncatedPrivacyRandomVariable(
        prv.PoissonSubsampledGaussianPRV(chance, noise), domain.t_min, domain.t_max
    )
    total = prv.compose_heterogeneous([prv.discretize(loss, domain)], [rounds])
    return max(0.0, float(total.compute_epsilon(delta, slack, error)[2]))


def _one_gaussian(noise: float, delta: float) -> float:
    """Exactly (Balle and Wang, 2018)."""

    def excess(epsilon: float) -> float:
        half, shift = 1 / (2 * noise), epsilon * noise
        return (
            math.exp(scipy.special.log_ndtr(half - shift))
            - math.exp(min(0, epsilon + scipy.special.log_ndtr(-half - shift)))
            - delta
        )

    return scipy.optimize.brentq(excess, 0, 1 / noise**2 + 50 / noise) if excess(0) > 0 else 0.0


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
    log_binomials = (
        scipy.special.gammaln(order + 1) - scipy.special.gammaln(j + 1) - scipy.special.gammaln(order - j + 1)
    )
    return float(scipy.special.logsumexp([0, *(j * math.log(chance) + log_binomials + log_factors)])) / (order - 1)
