"""The engine as a stack of runs uses it: a trainer and an evaluator for each task, and the workers that they share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from vmfl.engine import fast
from vmfl.engine.chunk import Extent
from vmfl.engine.evaluator import Evaluator
from vmfl.engine.optimizers import Optimizer
from vmfl.engine.own_scorer import OwnScorer
from vmfl.engine.survey import ModelProperties
from vmfl.engine.trainer import Execution, Trained, Trainer
from vmfl.engine.workers import Workers, usable_cores
from vmfl.simulation.constants import Constants
from vmfl.simulation.refusals import refuse_model
from vmfl.simulation.run import Run
from vmfl.simulation.task import about

_NO_AUDIT: Mapping[str, Any] = {"rounds": [], "largest_error": None, "fallbacks": [], "accelerations": []}


@dataclass(frozen=True)
class Engines:
    """The lists have an entry for each task, or none if the runs do not train."""

    workers: Workers
    trainers: list[list[Trainer]]  # for each phase of the task's algorithm
    evaluators: list[Evaluator]
    own_scorers: list[OwnScorer]
    constants: Constants

    def summary(self, run: Run) -> dict[str, Any]:
        """The entries `plan` and `audit` of a run's summary."""
        pairs = [(one, evaluator) for own, evaluator in zip(self.trainers, self.evaluators, strict=True) for one in own]
        tasks = {trainer.name: asdict(trainer.execution) for trainer, _ in pairs}
        audits = {}
        for trainer, evaluator in pairs:
            audit = {**_NO_AUDIT, **run.audits.get(trainer.name, {})}
            used = {*audit["accelerations"], *trainer.path.used, *evaluator.used} if trainer.path else set()
            names = [name for name in fast.ACCELERATIONS if name in used and name not in trainer.execution.without]
            level = "plain" if trainer.path is None else "accelerated" if names else "stacked"
            audits[trainer.name] = audit | {
                "accelerations": names,
                "level": level,
                "obstacle": trainer.properties.obstacle,
            }
        return {
            "plan": {"device": self.workers.device.type, "cores": self.workers.cores, "tasks": tasks},
            "audit": audits,
        }


def note_audit(run: Run, task: str, trained: Trained) -> None:
    """Keep for the run's summary what happened in this round, if it was audited."""
    audit = {**_NO_AUDIT, **run.audits.get(task, {})}
    if trained.audit_error is not None or trained.fallback:
        audit["rounds"] = sorted({*audit["rounds"], run.state.round + 1})
    if trained.audit_error is not None:
        audit["largest_error"] = max(audit["largest_error"] or 0, trained.audit_error)
    if trained.fallback:
        audit["fallbacks"] = [*audit["fallbacks"], trained.fallback]
    run.audits[task] = audit


@contextmanager
def running_engines(runs: Sequence[Run], plan: Mapping[str, Any]) -> Iterator[Engines]:
    """`plan` is the one that the runs were started with, if they are being resumed."""
    device, config = runs[0].device, runs[0].config
    plan = plan if plan.get("device") == device.type else {}
    workers = Workers(device, plan.get("cores") or usable_cores(), tf32=config.precision == "tf32")
    with ExitStack() as held:
        held.enter_context(workers.running())
        trainers: list[list[Trainer]] = []
        for number, task in enumerate(runs[0].tasks if runs[0].training else ()):
            trainers.append(own := list[Trainer]())
            for phase in range(len(runs[0].methods[number].phases)):
                with about(task.name):
                    own.append(_trainer(runs, number, phase, plan.get("tasks", {}), own[0].properties if own else None))
                    held.callback(own[-1].release)
                    refuse_model(any(run.privacy for run in runs), own[-1].properties)
        evaluators = [Evaluator(own[method.last]) for own, method in zip(trainers, runs[0].methods, strict=False)]
        yield Engines(workers, trainers, evaluators, [*map(OwnScorer, evaluators)], Constants(runs))


def _trainer(
    runs: Sequence[Run], number: int, phase: int, plans: Mapping[str, Any], properties: ModelProperties | None
) -> Trainer:
    """That of the phase which ends a round has the task's name, and any other `task/phase`."""
    task, config, method = runs[0].tasks[number], runs[0].config, runs[0].methods[number]
    name = task.name if phase == method.last else f"{task.name}/{method.phases[phase].name}"
    saved, shared = plans.get(name, {}), method.phases[phase].model == "shared"
    settings = [run.rules[number].local for run in runs]
    local, model = settings[0], task.model
    decayed = model.params if local.weight_decay_on is None else local.weight_decay_on
    optimizer = Optimizer(
        adam=local.optimizer != "sgd",
        momentum=any(one.momentum for one in settings),
        decayed=frozenset(decayed if any(one.weight_decay for one in settings) else ()),
        proximal=any(run.methods[number].phases[phase].pull for run in runs)
        or (shared and any(one.prox_mu for one in settings)),
        nesterov=local.nesterov,
        decoupled=local.optimizer == "adamw",
        clipped=any(one.clip for one in settings),
        frozen=method.frozen(phase),
    )
    extent = Extent(
        batch_size=local.batch_size,
        largest_client=max(int(run.sizes[:, number].max()) for run in runs),
        most_lanes=sum(run.config.arrivals(len(run.sizes)) for run in runs),
        chunk=config.engine.chunk,
    )
    switched_off = config.engine.without if config.engine.fast else fast.ACCELERATIONS
    execution = Execution(
        width=saved.get("width", config.engine.chunk),
        without=tuple(dict.fromkeys([*switched_off, *saved.get("without", ())])),
        padded=saved.get("padded", True),
        plain=saved.get("plain", False),
    )
    loss, feed = task.definition.loss(task.device), task.feeds["train"]
    bf16 = config.precision == "bf16"
    return Trainer(name, model, loss, optimizer, feed, extent, execution, bf16, method.hooks(phase), properties)
