"""The tables that set our runs beside those of NIID-Bench, PFLlib and ByzFL."""

from collections.abc import Callable, Iterator

import pandas as pd

Read = Callable[[str], pd.DataFrame]

METHODS = {
    "fedavg": "FedAvg",
    "fedprox": "FedProx",
    "scaffold": "SCAFFOLD",
    "fednova": "FedNova",
    "fedper": "FedPer",
    "fedrep": "FedRep",
    "ditto": "Ditto",
}
DATA_SETS = {"niid-fashion": "Fashion-MNIST", "niid-cifar10": "CIFAR-10"}
BYZFL_FAULTS = ("sign-flip", "ipm", "alie")
NOT_RUN = "not run"


def span(values: pd.Series, form: str) -> str:
    """The lowest and the highest value, or one if they look the same."""
    return " to ".join(dict.fromkeys(format(value, form) for value in (values.min(), values.max())))


def ours(runs: pd.DataFrame) -> list:
    """The cells Seeds, Rounds and vmfl."""
    if runs.empty:
        return [0, "", NOT_RUN]
    best = 100 * runs["best"]
    spread = f" ({span(best, '.1f')})" if len(runs) > 1 else ""
    return [len(runs), span(runs["rounds"], ","), f"{best.mean():.1f}{spread}"]


def published_cells(published: pd.Series | None, runs: pd.DataFrame) -> list[str]:
    """A published figure, and by how many points our mean is above it."""
    if published is None:
        return ["", ""]
    spread = f" ± {published['spread']:.2f}" if pd.notna(published["spread"]) else ""
    difference = f"{100 * runs['best'].mean() - published['accuracy']:+.1f}" if len(runs) else ""
    return [f"{published['accuracy']:g}{spread}", difference]


def method_rows(read: Read, study: str, sources: tuple[str, ...]) -> Iterator[list]:
    for variant, rows in read("published-libraries").query("study == @study").groupby("variant", sort=False):
        runs = read(study).query("variant == @variant")
        by_source = {row["source"]: row for _, row in rows.iterrows()}
        published = [cell for source in sources for cell in published_cells(by_source.get(source), runs)]
        yield [METHODS[variant], *ours(runs), *published]


def niid_table(read: Read) -> Iterator[list]:
    yield ["Data", "Method", "Seeds", "Rounds", "vmfl", "Authors", "Difference", "Flower", "Difference"]
    for study, name in DATA_SETS.items():
        for row in method_rows(read, study, ("authors", "flower")):
            yield [name, *row]


def pfllib_table(read: Read) -> Iterator[list]:
    yield ["Method", "Seeds", "Rounds", "vmfl", "PFLlib, 2,000 rounds", "Difference"]
    yield from method_rows(read, "pfllib-fashion", ("authors",))


def byzfl_table(read: Read) -> Iterator[list]:
    """A cell of ByzFL's is the worst of three faults, so ours has a worst only if all three were run."""
    yield ["Similarity", "Faulty", "Seeds", "Rounds", "Sign flip", "IPM", "ALIE", "Worst", "ByzFL", "Difference"]
    runs = read("byzfl-mnist")
    for share, faulty, published in read("published-byzfl").itertuples(index=False):
        cell = runs[(runs["partition.share"] == share) & (runs["faulty.last"] == faulty)]
        by_fault = cell.groupby("variant")["best"]
        means = 100 * by_fault.mean().reindex([f"{faulty}-{fault}" for fault in BYZFL_FAULTS])
        worst = means.min(skipna=False)
        extent = [span(by_fault.size(), "d"), span(cell["rounds"], "d")] if len(cell) else [0, ""]
        accuracies = [f"{value:.1f}" if pd.notna(value) else NOT_RUN for value in (*means, worst)]
        difference = f"{worst - published:+.1f}" if pd.notna(worst) else ""
        yield [f"{share:g}", faulty, *extent, *accuracies, published, difference]
