"""Find out, before any training, how a model may be run."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import vmap
from torch.utils._pytree import tree_leaves

from vmfl.data.feed import Feed
from vmfl.engine.intercept import Rule
from vmfl.engine.losses import Loss
from vmfl.engine.model import Model, Weights, fixed_tensors
from vmfl.engine.span import Inlet
from vmfl.engine.step import NO_BATCHING_RULE, Form, Tensors, forward
from vmfl.engine.trace import Observer
from vmfl.engine.watchers import Memory, Uses
from vmfl.errors import VmflError, brief

_ROWS = 5
_CHECKPOINTS = "it checkpoints its activations"
_PADDINGS = (0, 1), (0, 1, 0, 0, 0), (0, 1, 1)  # batches that must give their first two samples the same results


@dataclass(frozen=True)
class Traits:
    obstacle: str | None  # why vmap cannot batch the model, if it cannot
    loops: bool  # vmap has no rule for one of its operations, and takes the lanes in turn there
    seeded: bool  # it draws from a global generator or keeps Python state, so lanes take turns, each seeded
    noisy: bool  # it has dropout or the like, which the lanes' keys can drive
    draws_in_eval: bool  # from a global generator
    paddable: bool  # a sample's loss does not depend on the rest of its batch
    fewest_rows: int  # in a batch that it can train on
    dense: dict[str, int]  # the weights that one linear layer alone uses, and that layer's rows for each sample
    inlet: Inlet | None
    relu_in_place: bool  # it may count on a ReLU's having overwritten its input
    conv_work: int  # the multiplications in its convolutions, for each sample
    lstm_work: int  # and in its LSTMs
    activation_bytes: int  # that the forward pass makes for each sample

    def for_images(self, form: Form) -> Form:
        return replace(form, images=bool(self.conv_work), relu_in_place=self.relu_in_place)


@contextmanager
def private_generators(device: torch.device) -> Iterator[None]:
    """Leave the global generators of Python, NumPy and torch as they were found."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def seed_generators(key: int, device: torch.device) -> None:
    random.seed(key)
    np.random.seed(key % 2**32)
    torch.default_generator.manual_seed(key)
    if device.type == "cuda":
        torch.cuda.manual_seed(key)


def survey(model: Model, loss: Loss, feed: Feed) -> Traits:
    with private_generators(model.device), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        seed_generators(0, model.device)
        traits = _survey(model, loss, feed)
    model.reset()
    return traits


def shaken(weights: Weights) -> Weights:
    """With noise from the global generator, since a layer that starts at zero would hide whatever comes before it."""
    return weights._replace(params=weights.params + 0.02 * torch.randn_like(weights.params))


def _survey(model: Model, loss: Loss, feed: Feed) -> Traits:
    weights = shaken(model.weights_of(model.module))
    x, y = feed.example(_ROWS)
    key = torch.zeros((), dtype=torch.int64, device=model.device)
    solo = Form(stacked=False)

    def fresh() -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in model.tensors(weights).items()}

    def results(*rows: int, key: Tensor = key) -> Tensor:
        """The outputs and the loss of the first two samples of this batch."""
        outputs = forward(model, solo, fresh(), x[list(rows)], key)
        shown = [leaf[:2].flatten().float() for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor) and leaf.dim()]
        return torch.cat([*shown, loss(outputs, y[list(rows)])[:2]])

    untouched = _hidden_state(model.instance, model.device)
    whole = results(*range(_ROWS))
    tensors, before = fresh(), _hidden_state(model.instance, model.device)
    given = x.clone(memory_format=torch.contiguous_format)
    with Memory(given) as memory, Uses(tensors, given, key) as uses, torch.enable_grad():
        returned = tree_leaves(model(tensors, given, training=True))
    memory.read(returned)
    uses.read(returned)
    # The first call may fill a cache, but a flag that it flips would be flipped once in each thread.
    flipped = any(isinstance(value, str) and before.get(name) != value for name, value in untouched.items())
    seeded = flipped or _hidden_state(model.instance, model.device) != before
    keeps_statistics = any(not torch.equal(tensors[name], start) for name, start in fresh().items())
    now = dict(model.instance.named_parameters(remove_duplicate=False)) | dict(
        model.instance.named_buffers(remove_duplicate=False)
    )
    for name, start in fixed_tensors(model.module).items():
        if start.shape != now[name].shape or not torch.allclose(start, now[name], 0, 0, equal_nan=True):
            raise VmflError(f"'{name}' changes in training, so to be averaged it must be a buffer of finite numbers")

    try:
        paddable = all(bool(((results(*rows) - whole).abs() <= 1e-5 * whole.abs().max()).all()) for rows in _PADDINGS)
    except RuntimeError:  # its outputs do not have the batch first
        paddable = False
    try:
        results(0)
        fewest_rows = 1
    except (ValueError, RuntimeError, IndexError):
        fewest_rows = 2

    def lane(tensors: dict[str, Tensor], x: Tensor, y: Tensor, key: Tensor) -> Tensor:
        outputs = forward(model, Form(), tensors, x, key)
        return outputs if loss.builtin else loss(outputs, y)

    obstacle = "it draws from a global random generator, or changes its own attributes" if seeded else None
    warned: list[warnings.WarningMessage] = []
    if not seeded:
        try:
            with (
                torch.enable_grad(),
                torch.autograd.graph.disable_saved_tensors_hooks(_CHECKPOINTS),
                warnings.catch_warnings(record=True, action="always") as warned,
            ):
                vmap(lane)(
                    {name: torch.stack([tensor] * 2) for name, tensor in fresh().items()},
                    *(torch.stack([tensor] * 2) for tensor in (x, y, key)),
                )
        except Exception as error:  # the same model has just run without vmap
            obstacle = _explain(error)
            model.reset()
    noisy = not torch.equal(results(*range(_ROWS), key=key + 1), whole)
    keyed = noisy and obstacle is None
    dense = {name: rows for name, rows in uses.linear.items() if uses.count[name] == 1 and name in model.params}
    if not all(leaf is None or isinstance(leaf, (Tensor, int, float, str)) for leaf in returned):
        dense = {}  # the loss may find weights or samples in there
    generators = _hidden_state(model.instance, model.device)["generators"]
    forward(model, replace(solo, noisy=keyed), fresh(), x.clone(), key, training=False)
    return Traits(
        draws_in_eval=_hidden_state(model.instance, model.device)["generators"] != generators,
        obstacle=obstacle,
        loops=any(NO_BATCHING_RULE in str(warning.message) for warning in warned),
        seeded=seeded or (noisy and obstacle is not None),  # a checkpointed layer could not draw its keyed mask again
        noisy=keyed,
        paddable=paddable and not keeps_statistics and not obstacle,
        fewest_rows=fewest_rows,
        dense=dense,
        inlet=Inlet(uses.inlet, x.shape[1:]) if uses.inlet in dense and memory.readers == 1 else None,
        relu_in_place=not (uses.conv_work and not obstacle and _same_without_overwriting(model, fresh, x, key)),
        conv_work=uses.conv_work // _ROWS,
        lstm_work=uses.lstm_work // _ROWS,
        activation_bytes=memory.bytes // _ROWS,
    )


def _same_without_overwriting(model: Model, fresh: Callable[[], Tensors], x: Tensor, key: Tensor) -> bool:
    """Whether outputs and buffers stay as they are if no ReLU works in place."""

    def results(*rules: Rule) -> list[Any]:
        tensors = fresh()
        return tree_leaves([forward(model, Form(stacked=False), tensors, x.clone(), key, *rules), tensors])

    try:
        found = results({F.relu: lambda call, input, inplace=False: call(F.relu, input)})
        return all(one is other or torch.equal(one, other) for one, other in zip(found, results(), strict=True))
    except Exception:  # it counts on what the ReLU writes, or returns more than tensors
        return False


def _explain(error: Exception) -> str:
    text = str(error)
    if ".item()" in text or "data-dependent" in text or "data pointer" in text:
        return "its forward pass reads a tensor's value (.item(), .tolist(), or a branch on it)"
    return text if text == _CHECKPOINTS else f"vmap cannot batch it ({brief(error)[:120]})"


def _hidden_state(module: nn.Module, device: torch.device) -> dict[Any, Any]:
    """Everything besides parameters and buffers that a forward pass could change, and a trace would freeze."""

    def summary(value: Any) -> Any:
        if isinstance(value, random.Random):
            return value.getstate()
        if isinstance(value, np.random.Generator):
            return value.bit_generator.state
        if isinstance(value, torch.Generator):
            return value.get_state().tolist()
        if isinstance(value, (Tensor, np.ndarray)):
            return [repr(value.sum().item())]
        if isinstance(value, (list, dict, set)):
            return len(value)
        return repr(value) if isinstance(value, (int, float, str)) else None

    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    numpy: Any = np.random.get_state()
    generators = [random.getstate(), numpy[1].tolist(), numpy[2], summary(torch.default_generator), summary(generator)]
    attributes = {(path, name): summary(v) for path, child in module.named_modules() for name, v in vars(child).items()}
    return attributes | {"generators": generators}


def flops_per_sample(module: nn.Module, x: Tensor) -> float:
    """Of a forward pass: the matrix products and convolutions, as torch counts them."""
    from torch.utils.flop_counter import flop_registry

    class Count(Observer):
        flops = 0

        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **(kwargs or {}))
            if function.overloadpacket in flop_registry:
                self.flops += flop_registry[function.overloadpacket](*args, **(kwargs or {}), out_val=result)
            return result

    model = Model(module, x.device)
    key = torch.zeros((), dtype=torch.int64, device=x.device)
    # oneDNN's fused recurrent kernel has no formula; without it torch uses plain products.
    with private_generators(x.device), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), Count() as count:
        seed_generators(0, x.device)
        forward(model, Form(stacked=False), model.tensors(model.weights_of(module)), x, key)
    return count.flops / len(x) or 2.0 * sum(shape.numel() for shape in model.params.values())
