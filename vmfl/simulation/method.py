"""How one task's clients train and what they send: its algorithm, compression and faults, applied to its model."""

from collections.abc import Callable
from functools import cached_property, partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from vmfl.algorithms.layers import tensors_under
from vmfl.algorithms.params import Params
from vmfl.algorithms.protocol import Algorithm, Batch, Client, Phase, Replies, Reply, Step, Trained
from vmfl.algorithms.protocol import Model as ModelTensors
from vmfl.config.schema import TaskRules
from vmfl.engine.hooks import Hooks, Pass
from vmfl.engine.model import Model, Tensors, Weights
from vmfl.simulation import rehearsal
from vmfl.utils.errors import VmflError, unknown
from vmfl.utils.nested import map_leaves, tensors_in, tensors_like


def step_key(rules: TaskRules) -> tuple:
    """Equal for runs whose lanes can share a chunk."""
    algorithm, fault, local = rules.algorithm, rules.faulty, rules.local
    # A subclass may change anything, so it does not inherit what its parent leaves out.
    own = algorithm.step_key() if algorithm.declares("step_key") else Algorithm.step_key(algorithm)
    sent = fault.model_copy(update={"share": 0, "last": None}) if fault and fault.changes == "update" else None
    optimizer = local.optimizer, local.nesterov, local.weight_decay_on
    return own, rules.compression, sent, keeps_rows(rules), local.batch_size, optimizer


def keeps_rows(rules: TaskRules) -> bool:
    """Whether the server needs all of a cohort's updates at once."""
    return rules.aggregator.keeps_rows or bool(rules.faulty and rules.faulty.changes == "cohort")


class Method:
    """One task's algorithm, compression and fault, together with its model.

    The model is built only when something about it is asked for, which `vmfl schedule` seldom does.
    """

    def __init__(self, rules: TaskRules, model: Callable[[], Model], classes: int) -> None:
        self.classes = classes  # 1 if the targets are not one class a sample
        self.rules, self.algorithm, self._model = rules, rules.algorithm, model
        self.compression, self.keeps_rows = rules.compression, keeps_rows(rules)
        self.fault = rules.faulty if rules.faulty and rules.faulty.changes == "update" else None
        self.needs_rows = bool(self.keeps_rows or self.compression or self.fault)  # each update as one flat vector
        self.sees_client = self.has("start", "anchor", "finish")

    def has(self, *methods: str) -> bool:
        return self.algorithm.overrides(Algorithm, *methods)

    def call(self, name: str, *arguments: Any) -> Any:
        """The algorithm's method of this name, with every number in its result as a tensor on the model's device."""

        def on_device(leaf: Any) -> Any:
            if isinstance(leaf, Real):
                return torch.full((), float(leaf), dtype=self.model.dtype, device=self.model.device)
            return leaf.detach().to(self.model.device) if isinstance(leaf, Tensor) else leaf

        return map_leaves(on_device, getattr(self.algorithm, name)(*arguments))

    def finish(self, client: Client, change: ModelTensors, steps: Tensor) -> Reply:
        return self.call("finish", client, Trained(client.received, change, steps))

    @property
    def model(self) -> Model:
        return self._model()

    @cached_property
    def phases(self) -> list[Phase]:
        """Those of a round, and then the one for scoring, if there is one."""
        if not self.has("phases"):
            return [Phase()]
        module = self.model.factory.original
        phases = [*self.algorithm.phases(module, self.rules.local)]
        if not all(isinstance(phase, Phase) for phase in phases):
            raise VmflError("an algorithm's phases must return a list of Phases")
        phases.sort(key=lambda phase: phase.model == "copy")
        kinds = [phase.model for phase in phases]
        of_round = [kind for kind in kinds if kind != "copy"]
        if {*kinds} - {"shared", "own", "copy"} or of_round[-1:] != ["shared"] or kinds.count("copy") > 1:
            raise VmflError("an algorithm's round must end by training the shared model, and it may have one copy")
        if any(phase.epochs is not None and phase.epochs < (phase.model != "copy") for phase in phases):
            raise VmflError("a phase of an algorithm's round needs at least one epoch")
        if len({phase.name for phase in phases}) < len(phases):
            raise VmflError("an algorithm's phases need different names")
        return [one if one.only is None else one._replace(only=tensors_under(module, one.only)) for one in phases]

    @cached_property
    def last(self) -> int:
        """The number of the phase that ends a round."""
        return sum(phase.model != "copy" for phase in self.phases) - 1

    @cached_property
    def tuning(self) -> int | None:
        """The number of the phase that trains a copy before scoring."""
        return self.last + 1 if self.last + 1 < len(self.phases) else None

    @cached_property
    def has_own_model(self) -> bool:
        return any(phase.model == "own" for phase in self.phases)

    @cached_property
    def private(self) -> list[str]:
        if not self.has("private"):
            return []
        module = self.model.factory.original
        chosen = set(tensors_under(module, self.algorithm.private(module)))
        return [name for name in self.model.dtypes if name in chosen]

    @property
    def personalised(self) -> bool:
        return bool(self.private or self.has_own_model or self.tuning is not None)

    @property
    def stateful(self) -> bool:
        """Whether a client's update can depend on what it kept from earlier rounds."""
        return bool(self.private or tensors_in(self.client_state) or (self.compression and self.compression.feedback))

    @cached_property
    def shared_params(self) -> dict[str, torch.Size]:
        return {name: shape for name, shape in self.model.params.items() if name not in self.private}

    @cached_property
    def shared_buffers(self) -> dict[str, torch.Size]:
        return {name: shape for name, shape in self.model.buffers.items() if name not in self.private}

    @cached_property
    def shared_size(self) -> int:
        return sum(shape.numel() for shape in self.shared_params.values())

    def as_model(self, tensors: Tensors) -> ModelTensors:
        parts = self.model.params, self.model.buffers
        return ModelTensors(*(Params({name: tensors[name] for name in names}) for names in parts))

    def frozen(self, phase: int) -> frozenset[str]:
        only = self.phases[phase].only
        return frozenset(() if only is None else self.model.params.keys() - only)

    def carried(self, phase: int) -> list[str]:
        """The tensors of the received model that the phases before this one may have changed."""
        earlier = [number for number in range(phase) if self.phases[number].model == "shared"]
        return [name for name in self.model.dtypes if any(name not in self.frozen(number) for number in earlier)]

    def hooks(self, number: int) -> Hooks:
        """The algorithm's methods, as the engine calls them in this phase."""
        algorithm, phase, module = self.algorithm, self.phases[number], self.model.factory.original

        def loss(params: Tensors, notes: Any, x: Tensor, y: Tensor, losses: Tensor, own: Pass, run: Any) -> Tensor:
            batch = Batch(x, y, losses, *own, run=lambda model: run({**model.params, **model.buffers}))
            changed = algorithm.loss(Step(Params(params), notes, phase.name), batch)
            if getattr(changed, "shape", None) not in ((), (1,), losses.shape):
                raise VmflError("an algorithm's loss must return a tensor with one number, or one for each sample")
            return changed

        def hook(name: str) -> Callable[..., Tensors] | None:
            def call(params: Tensors, notes: Any, *gradient: Tensors) -> Tensors:
                return getattr(algorithm, name)(Step(Params(params), notes, phase.name), *map(Params, gradient))

            return call if self.has(name) else None

        layer, layers = algorithm.layer(module), dict(module.named_modules(remove_duplicate=False))
        if layer is not None and layer not in layers:
            raise unknown("layer", layer, filter(None, layers))
        all_own = phase.model != "shared" or self.has("anchor")
        return Hooks(
            loss=loss if self.has("loss") else None,
            second_pass=hook("second_pass"),
            correct=hook("correct"),
            nudge=hook("nudge"),
            layer=layer,
            simple_loss=algorithm.simple_loss or not self.has("loss"),
            notes=self._tried("start", self._example._replace(phase=phase.name)) if self.has("start") else {},
            own_starts=frozenset(self.model.params if all_own else [*self.private, *self.carried(number)]),
        )

    @cached_property
    def server_state(self) -> Any:
        """An example of the server's state. Only its names and shapes matter."""
        return self._example.server if self.has("init_server") else {}

    def first_server_state(self, weights: Weights) -> list[Tensor]:
        if not self.has("init_server"):
            return []
        return tensors_like(self.server_state, self.call("init_server", self.as_model(self.model.tensors(weights))))

    @cached_property
    def client_state(self) -> Any:
        """An example of a client's state. Only its names and shapes matter."""
        return self._example.state

    @cached_property
    def reply(self) -> Reply:
        """An example of a client's reply. Only its names and shapes matter."""
        if not self.has("finish"):
            return Reply(Params())
        client = self._example
        arguments = client, client.received, client.samples
        reply = rehearsal.tried("finish", self.finish, *arguments)
        rehearsal.check_reply(reply, client)
        self._check_reads_no_loss("finish", self.finish, *arguments)
        return reply

    def rehearse(self) -> None:
        """Try those of the algorithm's methods that need no data."""
        if not self.has("start", "anchor", "second_pass", "correct", "nudge", "combine"):
            return
        params = self._example.received.params
        for phase in self.phases:
            client = self._example._replace(phase=phase.name)
            step = Step(params, self._tried("start", client), phase.name)
            self._check_reads_no_loss("start", partial(self.call, "start"), client)
            for name, *arguments in (
                ("anchor", client),
                ("second_pass", step, params),
                ("correct", step, params),
                ("nudge", step),
            ):
                if self.has(name):
                    rehearsal.check_params(name, self._tried(name, *arguments), params, name in ("anchor", "correct"))
        messages = self.reply.message or {}
        replies = Replies(params, messages, messages, cohort=3, clients=10)
        rehearsal.check_combined(self._tried("combine", self._example.server, replies), self._example)

    @cached_property
    def client_bytes(self) -> int:
        """The memory that is kept for each client that has trained."""
        own = self._bytes(self.model.dtypes) * self.has_own_model + self._bytes(self.private)
        left_out = self.shared_size * self.model.dtype.itemsize if self.compression and self.compression.feedback else 0
        return own + left_out + (_size(self.client_state) if self.sees_client else 0)

    @cached_property
    def bytes_down(self) -> int:
        state = _size(self.server_state) * self.algorithm.sends_state
        return self._bytes([*self.shared_params, *self.shared_buffers]) + state

    @cached_property
    def bytes_up(self) -> int:
        params = (
            -(-self.compression.bits(self.shared_size) // 8) if self.compression else self._bytes(self.shared_params)
        )
        return params + self._bytes(self.shared_buffers) + self.message_bytes

    @cached_property
    def message_bytes(self) -> int:
        return _size(self.reply.message)

    def _bytes(self, names: Any) -> int:
        shapes = self.model.params | self.model.buffers
        return sum(shapes[name].numel() * self.model.dtypes[name].itemsize for name in names)

    @cached_property
    def _example(self) -> Client:
        model, one = self.as_model(self.model.initial_tensors()), torch.ones((), dtype=self.model.dtype)
        state, server = self._tried("init_client", model), self._tried("init_server", model)
        one = one.to(self.model.device)
        phase, label_counts = self.phases[self.last].name, one.repeat(self.classes)
        return Client(model, state, server, label_counts.sum(), one, 0 * one, 0 * one, one, phase, label_counts)

    def _tried(self, method: str, *arguments: Any) -> Any:
        return rehearsal.tried(method, partial(self.call, method), *arguments)

    def _check_reads_no_loss(self, name: str, method: Callable[..., Any], *arguments: Any) -> None:
        if not self.algorithm.reads_loss:
            rehearsal.check_reads_no_loss(name, method, *arguments)


def _size(tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(tensors))
