"""The command line. It imports nothing heavy before a command needs it, so that help and errors come at once."""

import atexit
import gc
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from vmfl.utils.errors import Stopped, VmflError

app = typer.Typer(
    help="A fast, exact simulator of federated learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


Source = Annotated[str | None, typer.Argument(metavar="[CONFIG]", help="A YAML file or a preset; by default, demo.")]
Clients = Annotated[int | None, _option("Number of clients.")]
Rounds = Annotated[int | None, _option("Number of rounds.")]
PerRound = Annotated[int | None, _option("Clients selected in a round.")]
PolicyName = Annotated[str | None, _option("Selection policy: a name, or file.py:name.")]
Alpha = Annotated[float | None, _option("The partition's concentration; lower is more skewed.")]
Seed = Annotated[int | None, _option("Random seed.")]
Device = Annotated[str | None, _option("Where to run.", metavar="auto|cpu|cuda")]
Sets = Annotated[
    list[str] | None, _option("Any setting by dotted key, such as local.lr=0.1.", "--set", metavar="KEY=VALUE")
]
Out = Annotated[Path | None, _option("Folder to write; by default a new one under runs/.", metavar="DIR")]
Scheduler = Annotated[str | None, _option("A Dask scheduler to send the stacks to.", metavar="ADDRESS")]
WorkerCount = Annotated[int | None, typer.Option(min=0, help="Local worker processes; by default one for each GPU.")]
_OPTION_KEYS = {"clients": "clients", "rounds": "rounds", "per_round": "per_round", "policy": "policy"} | {
    "alpha": "partition.alpha",
    "seed": "seed",
    "device": "device",
}


def _pairs(texts: list[str] | None, option: str, form: str = "{}") -> dict[str, Any]:
    from vmfl.config.loading import parse

    pairs = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not (key and equals and value):
            raise VmflError(f"{option} {text}: expected KEY=VALUE")
        pairs[key.strip()] = parse(form.format(value), f"{option} {text}")
    return pairs


def _overrides(options: dict[str, Any]) -> dict[str, Any]:
    named = {key: options[name] for name, key in _OPTION_KEYS.items() if options.get(name) is not None}
    return _pairs(options["sets"], "--set") | named


def _new_names(given: list[str] | None) -> dict[str, str]:
    """A method's name may have `=` in it, as in `mu=0.1`, so the last one divides."""
    pairs = [text.rpartition("=") for text in given or ()]
    for old, _, new in pairs:
        if not old:
            raise VmflError(f"--rename takes OLD=NEW, not '{new}'")
    return {old.strip(): new.strip() for old, _, new in pairs}


def _targets(texts: list[str] | None) -> dict[str, float]:
    """Accuracies by task. The one without a task, which is for the mean over the tasks, has the empty name."""
    targets = {}
    for text in texts or ():
        task, _, value = text.rpartition("=")
        if task.strip() in targets:
            raise VmflError(f"--target {text}: give only one target for each task, and one for their mean")
        try:
            targets[task.strip()] = float(value)
        except ValueError:
            raise VmflError(f"--target {text}: expected an accuracy from 0 to 1, as in 0.8 or digits=0.8") from None
    return targets


def _exit(result: Any) -> None:
    raise typer.Exit(any(run.status != "finished" for run in getattr(result, "runs", [result])))


@app.command("train", help="Run one simulation.")
@app.command("schedule", help="Run selection, the clock and fairness, with no training.")
def single(
    context: typer.Context,
    config: Source = None,
    clients: Clients = None,
    rounds: Rounds = None,
    per_round: PerRound = None,
    policy: PolicyName = None,
    alpha: Alpha = None,
    seed: Seed = None,
    device: Device = None,
    sets: Sets = None,
    out: Out = None,
) -> None:
    from vmfl import api

    _exit((api.train if context.info_name == "train" else api.schedule)(config, _overrides(context.params), out=out))


@app.command()
def sweep(
    context: typer.Context,
    config: Source = None,
    grid: Annotated[list[str] | None, _option("Values of one setting to try.", metavar="KEY=V1,V2...")] = None,
    variant: Annotated[list[str] | None, _option("A named set of changes.", metavar="NAME={KEY: VALUE, ...}")] = None,
    seeds: Annotated[int | None, _option("Number of seeds.")] = None,
    dry_run: Annotated[bool, _option("Show the runs, stacks and memory, and stop.", "--dry-run")] = False,
    no_training: Annotated[bool, _option("Only schedule each run.", "--no-training")] = False,
    scheduler: Scheduler = None,
    workers: WorkerCount = None,
    clients: Clients = None,
    rounds: Rounds = None,
    per_round: PerRound = None,
    policy: PolicyName = None,
    alpha: Alpha = None,
    seed: Seed = None,
    device: Device = None,
    sets: Sets = None,
    out: Out = None,
) -> None:
    """Run variants x grid x seeds as stacked jobs."""
    from vmfl import api

    axes = {"grid": _pairs(grid, "--grid", "[{}]"), "variants": _pairs(variant, "--variant") or None, "seeds": seeds}
    how = {"training": not no_training, "dry_run": dry_run, "scheduler": scheduler, "workers": workers}
    options: dict[str, Any] = axes | how
    _exit(api.sweep(config, _overrides(context.params), out=out, **options))


@app.command()
def resume(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    rounds: Annotated[int | None, _option("Extend it to this many rounds in all.")] = None,
    device: Device = None,
    sets: Annotated[
        list[str] | None, _option("The new path of a file that has moved.", "--set", metavar="KEY=PATH")
    ] = None,
    scheduler: Scheduler = None,
    workers: WorkerCount = None,
) -> None:
    """Finish or extend a run or a sweep."""
    from vmfl import api

    _exit(api.resume(folder, _overrides(context.params), scheduler=scheduler, workers=workers))


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...")],
    out: Annotated[Path | None, _option("Folder to write; by default report/ in the first DIR.", metavar="DIR")] = None,
    baseline: Annotated[str | None, _option("Show differences from this variant or value.", metavar="NAME")] = None,
    tune: Annotated[
        list[str] | None, _option("Keep each method's best value of this key, by validation data.", metavar="KEY")
    ] = None,
    metrics: Annotated[
        list[str] | None, _option("The main table's metrics, such as accuracy,loss.", "--metrics", metavar="NAMES")
    ] = None,
    spread: Annotated[
        str, _option("After each mean: its 95% interval (default), or the standard deviation.", metavar="ci|sd")
    ] = "ci",
    target: Annotated[
        list[str] | None, _option("Show the rounds, time and bytes to reach this accuracy.", metavar="[TASK=]A")
    ] = None,
    at: Annotated[int | None, _option("Read the table at this round.", metavar="ROUND")] = None,
    last: Annotated[int, _option("Average the evaluations of the last N rounds.", metavar="N")] = 1,
    rename: Annotated[list[str] | None, _option("Show a method under another name.", metavar="OLD=NEW")] = None,
) -> None:
    """Make tables and figures of runs and sweeps."""
    from rich.console import Console

    from vmfl.reports import report

    options: dict[str, Any] = {"baseline": baseline, "tune": tune, "metrics": metrics, "spread": spread}
    options["rename"] = _new_names(rename)
    report(folders, out, target=_targets(target), at=at, last=last, **options).show(Console())


@app.command()
def score(
    selections: Annotated[Path, typer.Argument(metavar="SELECTIONS.csv", help="Columns: round, client, task.")],
    clients: Annotated[
        Path, typer.Argument(metavar="CLIENTS.csv", help="Columns: client, task, samples, speed, cost.")
    ],
    as_json: Annotated[bool, _option("Print the three figures as JSON.", "--json")] = False,
) -> None:
    """Measure the fairness of a log from any simulator or deployment."""
    from vmfl.scoring import score

    result = score(selections, clients)
    figures = {name: getattr(result, name) for name in ("fpc_inter", "fpc_intra", "fpc_mean")}
    if as_json:
        return print(json.dumps(figures))
    print(*(f"{name}  {value:.4f}" for name, value in figures.items()), "\nFurthest from their share:", sep="\n")
    return print(result.furthest.head(10).to_string(index=False, float_format="{:.4g}".format))


@app.command()
def doctor(device: Device = None) -> None:
    """Audit and time a few built-in models on your device, for a bug report."""
    from vmfl.doctor import examine

    raise typer.Exit(not examine(device or "auto"))


@app.command("list")
def list_choices() -> None:
    """Show the presets, policies, models, data sets, partitions, server rules and accelerations."""
    from vmfl.config.catalog import choices

    for kind, entries in choices().items():
        print(f"{kind.capitalize()}:", *(f"  {name:<22}{text}" for name, text in entries.items()), "", sep="\n")


def main() -> None:
    sys.path.append(os.getcwd())  # for `package.module:factory`
    atexit.register(gc.freeze)  # Python's last garbage collections would take half a second
    try:
        app()
    except Stopped as stop:
        print(stop.advice, file=sys.stderr)
        sys.exit(128 + stop.signal)
    except (VmflError, OSError, MemoryError) as error:
        print(f"Error: {str(error) or 'out of memory'}", file=sys.stderr)
        sys.exit(2)
