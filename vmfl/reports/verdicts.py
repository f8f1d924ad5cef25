"""Say in words whether the best method's lead is significant."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import stdtr

from vmfl.reports.groups import Group, by_setting
from vmfl.reports.metrics import scale, sign, unit, words_for
from vmfl.reports.scores import Comparison

LEVEL = 0.05
EXPLANATION = (
    "The best method is tested against every other one of its setting, by a two-sided t-test on their differences, "
    f"paired by seed. Its lead is significant if p is below {LEVEL} for all of them. That level holds for each "
    "verdict alone. A lead that is not significant may still be real: more seeds can tell."
)


def paired_p(differences: pd.Series) -> float:
    """The two-sided p-value of Student's t-test that their mean is 0. NaN unless there are two that differ."""
    count = len(differences)
    if count < 2 or np.isclose(differences, differences.iloc[0], rtol=1e-9, atol=0).all():
        return np.nan
    t = differences.mean() / differences.std() * np.sqrt(count)
    return float(2 * stdtr(count - 1, -abs(t)))


def verdicts(comparison: Comparison, metrics: list[str]) -> Iterator[str]:
    """A verdict for each setting with several methods: on `metrics`, or else on the leading score and on FPC."""
    for setting, block in by_setting(comparison.groups).items():
        usual = comparison.headline(block)[:1] + ["fpc_mean"] * comparison.differs("fpc_mean", block)
        for metric in filter(sign, metrics or usual):
            if words := verdict(comparison, block, metric):
                yield f"{setting}: {words}" if setting else words


def verdict(comparison: Comparison, block: list[Group], metric: str) -> str:
    subject = words_for(metric, block)
    merits = {}  # by seed, such that more is better
    for group in block:
        values = comparison.seeds[group].get(metric)
        if values is not None and np.isfinite(values).all() and not group.lost:
            merits[group] = sign(metric) * values
    if len(merits) < 2:
        return f"No verdict on {subject}: too few methods have it for all their runs." if len(block) > 1 else ""
    best, second, *rest = sorted(merits, key=lambda group: -merits[group].mean())
    lead = (merits[best].mean() - merits[second].mean()) * scale(metric)
    if np.isclose(merits[best].mean(), merits[second].mean(), rtol=1e-12, atol=0):
        words = f"{best.method} and {second.method} tie for the best {subject}."
    else:
        amount = f"{lead:.2f} points" if unit(metric) == "%" else f"{lead:.3g} {unit(metric)}".strip()
        differences = {other: (merits[best] - merits[other]).dropna() for other in (second, *rest)}
        words = f"{best.method} has the best {subject}, ahead of {second.method} by {amount}. {outcome(differences)}"
    if unranked := [group.method for group in block if group not in merits]:
        words += f" Not ranked, since some runs lack this figure: {'; '.join(unranked)}."
    return words


def outcome(differences: dict[Group, pd.Series]) -> str:
    """From the best method's lead over each other one, by seed."""
    second = weakest = next(iter(differences))
    largest = 0.0
    for other, own in differences.items():
        against = "The lead" if other is second else f"That lead is significant, but the one over {other.method}"
        if len(own) < 2:
            return f"{against} cannot be tested: that needs at least 2 seeds that both were run with."
        if own.mean() <= 0:
            return f"{against} is not significant: on the {len(own)} seeds that both were run with, there is none."
        if np.isnan(p := paired_p(own)):
            return f"{against} is exactly the same on all {len(own)} seeds, so a t-test cannot judge it."
        if p >= LEVEL:
            return f"{against} is not significant (paired t-test, {len(own)} seeds, p = {p:.3f})."
        if p > largest:
            weakest, largest = other, p
    evidence = "p < 0.001" if largest < 0.001 else f"p = {largest:.3f}"
    evidence = f"paired t-test, {len(differences[weakest])} seeds, {evidence}"
    if len(differences) == 1:
        return f"The lead is significant ({evidence})."
    return f"The lead is significant over every other method, and least so over {weakest.method} ({evidence})."
