"""What a run is: every setting, its default and its bounds."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from vmfl.aggregation import AGGREGATORS
from vmfl.aggregation.asynchrony import ASYNCHRONY, Asynchrony
from vmfl.aggregation.protocol import Aggregator, Mean
from vmfl.aggregation.server import SERVER_RULES, FedAvg, ServerRule
from vmfl.algorithms import ALGORITHMS
from vmfl.algorithms.protocol import Algorithm
from vmfl.config.devices import SPEEDS, Devices, LogNormal, Speeds, Stragglers
from vmfl.config.schedules import SCHEDULES, Constant, Schedule
from vmfl.data.augment import Augment
from vmfl.data.given import Indices
from vmfl.data.partitions import PARTITIONS, Dirichlet, Partition, Replacement
from vmfl.engine.fast import ACCELERATIONS
from vmfl.models import MODELS
from vmfl.policies import POLICIES, MultiFedAvg
from vmfl.policies.protocol import Policy
from vmfl.transforms.compression import COMPRESSIONS, Compression
from vmfl.transforms.faults import FAULTS, Fault
from vmfl.transforms.privacy import Privacy
from vmfl.utils.choices import OBJECT, Choice, Settings, choose, is_reference, named, placeholder
from vmfl.utils.errors import UnknownName, VmflError, unknown

MOST_CLIENTS = 10_000_000
MOST_ROUNDS = 1_000_000
MOST_RUNS = 10_000
PATH_KEYS = ("data", "test_data", "init", "path", "trace")
SEEDED_HASH = "partition or speeds"  # among the hashes that guard a resume
CLIENT_FIGURES = ("client_mean", "client_std", "client_worst", "client_pooled")
LOSS_NAMES = ("cross_entropy", "multi_label", "mse", "l1")
SCORE_NAMES = ("auc", "f1")  # the built-in metrics, which the loss multi_label has by default
CHOICES: dict[str, tuple[str, type[Choice], dict[str, Any]]] = {
    "policy": ("policy", Policy, POLICIES),
    "speeds": ("kind of speeds", Speeds, SPEEDS),
    "partition": ("partition", Partition, PARTITIONS | named(Indices)),
    "server": ("server rule", ServerRule, SERVER_RULES),
    "algorithm": ("algorithm", Algorithm, ALGORITHMS),
    "aggregator": ("aggregator", Aggregator, AGGREGATORS),
    "compression": ("compression", Compression, COMPRESSIONS),
    "faulty": ("fault", Fault, FAULTS),
    "asynchrony": ("kind of asynchrony", Asynchrony, ASYNCHRONY),
    "schedule": ("schedule", Schedule, SCHEDULES),
}
T = TypeVar("T", bound=BaseModel)
Positive = Annotated[int, Field(ge=1)]


class WithChoices(Settings):
    """Settings among which some are named in CHOICES."""

    @field_validator(*CHOICES, mode="before", check_fields=False)
    @classmethod
    def _chosen(cls, value: Any, info: Any) -> Any:
        default = cls.model_fields[info.field_name].default
        if isinstance(value, Mapping) and "name" not in map(str.lower, map(str, value)):
            value = {"name": default and default.name, **value}
        given = (
            {str(key).lower(): item for key, item in value.items()} if isinstance(value, Mapping) else {"name": value}
        )
        if default is None and str(given["name"]).lower() == "none":
            if given["name"] is None and len(given) > 1:
                raise VmflError(f"needs a name, which is one of {', '.join(CHOICES[info.field_name][2])}")
            return None
        return choose(value, *CHOICES[info.field_name])


class Local(WithChoices):
    epochs: int = Field(1, ge=1, le=100_000)
    steps: int | None = Field(None, ge=1, le=10_000_000)  # wins over epochs when set
    batch_size: int = Field(64, ge=1, le=2**31)
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: float = Field(0.01, ge=0)
    lr_decay: float = Field(1, gt=0, le=1)  # a factor for each round
    schedule: Schedule = Constant()
    momentum: float = Field(0, ge=0, lt=1)
    nesterov: bool = False
    clip: float | None = Field(None, gt=0)  # the longest gradient
    weight_decay: float = Field(0, ge=0)
    weight_decay_on: tuple[str, ...] | None = None  # parameter names; None is all
    prox_mu: float = Field(0, ge=0)

    @model_validator(mode="after")
    def _momentum_is_for_sgd(self) -> Self:
        if self.optimizer != "sgd" and self.momentum:
            raise VmflError(f"momentum is a setting of sgd, not of {self.optimizer}")
        return self


class Evaluation(Settings):
    every: Positive = 5
    last: Positive = 1  # each of the last so many rounds is evaluated too
    holdout: float = Field(0, ge=0, lt=1)
    batchnorm: Literal["auto", "fresh", "averaged"] = "auto"  # see simulation/batchnorm.py


class Stop(Settings):
    """A run ends at the first evaluation that meets either rule."""

    accuracy: float | None = Field(None, gt=0, le=1)
    patience: Positive | None = None  # rounds since the best evaluation

    @model_validator(mode="after")
    def _has_a_rule(self) -> Self:
        if self.accuracy is None and self.patience is None:
            raise VmflError("give accuracy or patience, as in {accuracy: 0.9}, or set it to null")
        return self


class Engine(Settings):
    fast: bool = True  # False switches off every acceleration
    without: tuple[str, ...] = ()  # accelerations to switch off, by name
    chunk: Positive | None = None  # lanes trained at once; None fits them to the cache or the GPU's memory

    @field_validator("without", mode="before")
    @classmethod
    def _known_accelerations(cls, given: Any) -> tuple[str, ...]:
        names = [
            str(name).lower().replace("-", "_") for name in (given if isinstance(given, (list, tuple)) else [given])
        ]
        for name in names:
            if name not in ACCELERATIONS:
                raise unknown("acceleration", name, ACCELERATIONS)
        return tuple(name for name in ACCELERATIONS if name in names)


class Normalize(Settings):
    mean: tuple[float, ...]
    std: tuple[Annotated[float, Field(gt=0)], ...]

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return value if isinstance(value, (list, tuple)) else [value]


class Task(Settings):
    data: Any
    model: Any = "mlp"
    cost: float | None = Field(None, gt=0)
    test_data: Any = None
    label_column: str | None = None
    client_column: str | None = None
    ignore_columns: tuple[str, ...] = ()
    missing: Literal["drop", "fill"] | None = None  # what to do with a table's missing cells; None refuses them
    per_client: bool = False  # whether a folder of images or Parquet files has an entry for each client
    image_size: Positive | tuple[Positive, Positive] | None = None
    fraction: float = Field(1, gt=0, le=1)
    normalize: Normalize | bool | None = None  # None: images and tables, by their own statistics
    augment: Augment | None = None
    loss: Any = "cross_entropy"
    targets: Literal["classes", "values"] | None = None  # for a loss of the user's own
    keep_ids: bool = True  # whole-number labels stay as they are if the model has an output for each
    metrics: dict[str, Any] = Field(default_factory=dict)
    weighting: Literal["samples", "batches", "uniform"] = "samples"
    init: Any = None
    partition: Any = None
    local: dict[str, Any] | None = None
    server: Any = None
    algorithm: Any = None
    aggregator: Any = None
    compression: Any = None
    faulty: Any = None

    @property
    def regression(self) -> bool | None:
        """None if only the data can tell."""
        if self.loss in LOSS_NAMES:
            return self.loss in ("mse", "l1")
        return None if self.targets is None else self.targets == "values"

    @field_validator("model", "loss")
    @classmethod
    def _known_or_code(cls, value: Any, info: Any) -> Any:
        known = MODELS if info.field_name == "model" else LOSS_NAMES
        if callable(value) or (isinstance(value, str) and is_reference(value)):
            return value
        if info.field_name == "loss" and (stock := re.fullmatch(r"(?:torch\.)?(?:nn\.)?([A-Z]\w*Loss)", str(value))):
            return f"torch.nn:{stock[1]}"
        if str(value).lower() not in known:
            raise unknown(info.field_name, value, known)
        return value.lower()

    @field_validator("ignore_columns", mode="before")
    @classmethod
    def _column_names(cls, given: Any) -> tuple[str, ...]:
        return tuple(map(str, given if isinstance(given, (list, tuple)) else [given]))

    @field_validator("metrics")
    @classmethod
    def _own_names(cls, metrics: dict[str, Any]) -> dict[str, Any]:
        if taken := metrics.keys() & {"loss", "train_loss", "slots", *CLIENT_FIGURES}:
            raise VmflError(f"'{min(taken)}' is one of vmfl's own columns: name the metric otherwise")
        for name in metrics.values():
            if isinstance(name, str) and not is_reference(name) and name not in SCORE_NAMES:
                raise unknown("metric", name, SCORE_NAMES)
        return metrics


class TaskRules(WithChoices):
    """The settings that a task may override, as they hold for that task."""

    partition: Partition = Dirichlet()
    local: Local = Local()
    server: ServerRule = FedAvg()
    algorithm: Algorithm = ALGORITHMS["fedavg"]()
    aggregator: Aggregator = Mean()
    compression: Compression | None = None
    faulty: Fault | None = None


class Config(TaskRules):
    seed: int = Field(0, ge=0, lt=2**63)
    clients: int | None = Field(None, ge=1, le=MOST_CLIENTS)  # None: as many as the data or the table has, else 40
    rounds: int = Field(100, ge=1, le=MOST_ROUNDS)
    participation: float = Field(0.3, gt=0, le=1)
    per_round: Positive | None = None
    policy: Policy = MultiFedAvg()
    privacy: Privacy | None = None
    asynchrony: Asynchrony | None = None
    speeds: Speeds = LogNormal()
    devices: Devices = Devices()
    deadline: float | None = Field(None, gt=0)
    stragglers: Stragglers = Stragglers()
    eval: Evaluation = Evaluation()
    stop: Stop | None = None
    save_every: int | None = Field(None, ge=1)  # rounds between the copies of the models that are kept
    precision: Literal["fp32", "tf32", "bf16"] = "fp32"
    device: str = "auto"
    engine: Engine = Engine()
    tasks: dict[str, Task] = Field(min_length=1)

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device.lower()):
            raise VmflError(f"must be auto, cpu, cuda or cuda:N, not '{device}'")
        return device.lower()

    @field_validator("tasks", mode="before")
    @classmethod
    def _usable_names(cls, tasks: Any) -> Any:
        if not isinstance(tasks, Mapping):
            raise VmflError("must map each task's name to its settings, as in {digits: {data: mnist, model: mlp}}")
        names = [str(name) for name in tasks]
        for name in names:  # a task's name is also the name of its model's file
            if not name.strip(". ") or len(name.encode()) > 200 or not name.isprintable() or set(name) & set("/\\"):
                raise VmflError(f"{name!r} cannot name a task: it must be usable as a file name")
        if len({name.casefold() for name in names}) < len(names):
            raise VmflError("two tasks have the same name, apart from letter case")
        return dict(zip(names, tasks.values(), strict=True))

    @model_validator(mode="after")
    def _tasks_agree(self) -> Self:
        for rules in self.rules.values():
            if self.eval.holdout and isinstance(rules.partition, Replacement):
                raise VmflError(
                    "clients that draw with replacement would train on held-out samples: set eval.holdout to 0"
                )
        return self

    @cached_property
    def rules(self) -> dict[str, TaskRules]:
        def merged(task: Task, key: str) -> Any:
            own, shared = getattr(task, key), getattr(self, key)
            if key == "local":
                own = {str(name).lower(): value for name, value in (own or {}).items()}
                if isinstance(own.get("schedule"), Mapping):
                    own["schedule"] = {"name": shared.schedule, **own["schedule"]}
                return dict(shared) | own
            return shared if own is None else {"name": shared, **own} if isinstance(own, Mapping) else own

        return {
            name: validated(TaskRules, {key: merged(task, key) for key in TaskRules.model_fields}, f"tasks.{name}")
            for name, task in self.tasks.items()
        }

    def slots(self, clients: int) -> int:
        return cohort_size(clients, self.participation, self.per_round)

    def chance(self, clients: int) -> float:
        """The share of the clients to select in a round, before it is rounded."""
        return min(1, self.per_round / clients) if self.per_round else self.participation

    def concurrency(self, clients: int) -> int:
        """How many clients are at work at a time."""
        return (self.asynchrony and self.asynchrony.concurrency) or self.slots(clients)

    def arrivals(self, clients: int) -> int:
        """How many updates a round is meant to have."""
        return self.asynchrony.arrivals if self.asynchrony else self.slots(clients)

    def most_trained(self) -> int:
        """About how many different clients can train over the whole run."""
        assert self.clients
        return min(self.clients, self.rounds * self.arrivals(self.clients))

    def described(self) -> dict[str, Any]:
        """As a configuration file gives it, with every default written out."""
        described = plain(self)
        first = [name for name in type(self).model_fields if name not in TaskRules.model_fields and name != "tasks"]
        return {name: described[name] for name in (*first, *TaskRules.model_fields, "tasks")}


def cohort_size(clients: int, participation: float, per_round: int | None) -> int:
    return min(clients, per_round or max(1, int(participation * clients + 1e-9)))


def plain(value: Any, key: str = "") -> Any:
    """In the types that YAML and JSON have."""
    if isinstance(value, Choice):
        return value.described()
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, (str, int, float)):
        return value
    if key not in PATH_KEYS:
        if isinstance(value, (BaseModel, Mapping)):
            return {name: plain(item, name.rpartition(".")[2] * (key != "tasks")) for name, item in dict(value).items()}
        if isinstance(value, (list, tuple)):
            return [plain(item) for item in value]
    return placeholder(value)


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """By dotted key, with a choice's name under the choice's own key."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}".removesuffix(".name"), value


def may_change(key: str, saved: Any) -> bool:
    """Whether a resume may set this key anew. Hashes guard what paths point to."""
    return key in ("rounds", "device") or (
        isinstance(saved, str) and (saved.startswith(OBJECT) or os.path.isabs(saved))
    )


def validated(model: type[T], given: Any, where: str = "") -> T:
    """Pydantic's first complaint becomes a one-line error."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
    parts = [
        str(part)
        for part in (where, *problem["loc"])
        if part != "" and not re.search(r"\[|^constrained-|^(int|bool)$", str(part))
    ]
    if isinstance(cause := problem.get("ctx", {}).get("error"), UnknownName):
        raise UnknownName(cause.kind, cause.name, cause.advice, ".".join(filter(None, [*parts, cause.place])))
    text = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if problem["type"] == "missing":
        text = "is required"
    elif problem["type"] in ("model_type", "dict_type"):
        text = f"must be a mapping of settings, not {problem['input']!r:.60}"
    elif problem["type"] != "value_error":
        text = f"{text[0].lower()}{text[1:]}, not {problem['input']!r:.60}"
    raise VmflError(f"{'.'.join(parts)}: {text}" if parts else text)
