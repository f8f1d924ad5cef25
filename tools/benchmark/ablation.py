"""What each acceleration buys: vmfl's rate with all of them, over its rate without that one."""

from collections.abc import Callable, Mapping
from statistics import median

from .launch import Run

ALL = "all of them"


def gains(run: Callable[[tuple[str, ...]], Run], repeats: int) -> dict[str, float]:
    """For each acceleration that a workload uses. `run` runs the workload without the given ones."""
    from vmfl.engine.fast import ACCELERATIONS

    first = run(()).outcome
    settings = {name: (name,) for name in first.accelerations} | {ALL: tuple(ACCELERATIONS)}
    with_all, without = [first.rate], {name: [] for name in settings}
    for _ in range(repeats):  # in turn, so that a slow minute touches all alike
        for name, switched_off in settings.items():
            without[name].append(run(switched_off).outcome.rate)
        with_all.append(run(()).outcome.rate)
    return {name: median(with_all) / median(rates) for name, rates in without.items()}


def table(results: Mapping[str, Mapping[str, float]]) -> str:
    """A row for each acceleration and a column for each workload, empty where it is not used."""
    names = sorted({name for own in results.values() for name in own}, key=lambda name: (name == ALL, name))
    lines = [["Acceleration", *results], ["---", *["---:"] * len(results)]]
    for name in names:
        cells = [f"{own[name]:.2f}" if name in own else "" for own in results.values()]
        lines.append([name if name == ALL else f"`{name}`", *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
