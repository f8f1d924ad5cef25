"""Try the model on a few batches before any training, to find out how it may be run.

The rules here are cheap and err on the safe side. What they miss is left to the audit.
"""

import random
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.func import vmap

from vmfl.data.feed import Feed, channels_first, upload
from vmfl.engine.batching import NO_BATCHING_RULE
from vmfl.engine.generators import private_generators, seed_generators
from vmfl.engine.losses import Loss
from vmfl.engine.model import Model, Tensors, as_dense_reals, fixed_tensors, load_tensors, named_tensors, some_noise
from vmfl.engine.python_state import describe, gradient_hooks
from vmfl.engine.step import Forward
from vmfl.engine.trial import TorchCall, Trial, Trials, same_functions, same_numbers
from vmfl.utils.errors import VmflError, brief

ROWS = 5  # in the batch that most trials use
_OTHER_SIZES = (2, 3, 4, 7)
_CHECKPOINTS = "checkpoints its activations"
_HOOK_CALLS = (Tensor.register_hook, Tensor.grad_fn.__get__, Tensor.requires_grad.__get__)  # type: ignore[union-attr, attr-defined]
_EVERY_SIZE_UP_TO = 32  # for a model that looks at sizes


@dataclass(frozen=True)
class ModelProperties:
    obstacle: str | None  # why only the plain loop can train it, if so
    keyed_dropout: bool  # its masks can come from the lanes' keys; a checkpointed layer could not draw those again
    paddable: bool  # a sample's loss does not depend on the rest of its batch, so a short batch may be filled up
    fewest_rows: int  # in a batch that it can train on
    reads_batch_size: bool  # it computes a number or a flag from the size of its batch
    thread_safe: bool  # its copies write to nothing that they share, such as a global variable
    draws_in_eval: bool  # from a global random generator
    caches_in_eval: bool  # it derives something from its weights for evaluation, and keeps that until it next trains
    vmap_loops: bool  # vmap has no rule for one of its operations, and takes the lanes in turn there
    output_shape: torch.Size | None  # in evaluation, for ROWS samples; None if it returns a tuple or a dict
    activation_bytes: int  # that the forward pass makes for each sample
    calls: list[TorchCall]  # the torch functions of a forward pass over ROWS samples
    carried_state: str | None = None  # what it keeps from batch to batch outside its buffers, and so passes on


def survey(model: Model, loss: Loss, feed: Feed, most_rows: int) -> ModelProperties:
    """`most_rows` is the size of the largest batch that training will use."""
    with private_generators(model.device), warnings.catch_warnings(action="ignore"):
        seed_generators(0, model.device)
        x, y = _varied_samples(feed, max(most_rows, *_OTHER_SIZES))
        trials = Trials(model.factory.fresh(model.device), loss.copy(), shaken_tensors(model), x, y)
        properties = _survey(model, trials, most_rows)
    model.reset()
    return properties


def shaken_tensors(model: Model) -> dict[str, Tensor]:
    """The initial weights with a little noise, since a layer that starts at zero hides whatever comes before it."""
    tensors = model.initial_tensors()
    for name in model.params:
        tensors[name].add_(some_noise(tensors[name]), alpha=0.03)
    return tensors


def _survey(model: Model, trials: Trials, most_rows: int) -> ModelProperties:
    state = _watch_python_state(trials)
    generators = _generator_states(model.device)
    usual = trials.run(range(ROWS))
    draws = _draws_from_generators(generators, lambda: trials.run(range(ROWS)), model.device)
    _refuse_changed_constants(model, trials)
    hooked = any(call.function in _HOOK_CALLS for call in usual.calls + usual.loss_calls) or any(
        any(gradient_hooks(parameter)) for parameter in trials.module.parameters()
    )
    vmap_obstacle, vmap_loops = _try_vmap(model, trials)
    obstacle = (
        ("the model or its loss draws from a global random generator" if draws else None)
        or state.obstacle
        or ("the model has hooks on its gradients, or asks whether there are any" if hooked else None)
        or vmap_obstacle
    )

    activation_bytes = trials.activation_bytes(ROWS) // ROWS
    lone = trials.attempt([0])
    sizes = {*_OTHER_SIZES, most_rows, *(2**power for power in range(3, most_rows.bit_length()))}
    if usual.looks_at_sizes:
        sizes |= {*range(min(most_rows, _EVERY_SIZE_UP_TO))}
    others = [] if obstacle else [trials.attempt(range(size)) for size in sorted(sizes - {0, 1, ROWS})]
    if not all(same_functions(other, usual) for other in others if other):  # so nothing found above need hold there
        obstacle = "the model or its loss runs other code for other sizes of batch"
    reads_size = not all(other and same_numbers(other, usual) for other in others)
    evaluation = _try_evaluation(model, trials, keyed_dropout=not vmap_obstacle)
    return ModelProperties(
        obstacle=obstacle,
        keyed_dropout=not vmap_obstacle,
        paddable=not (obstacle or reads_size) and _treats_samples_apart(trials, usual, [lone, *others]),
        fewest_rows=1 if lone else 2,
        reads_batch_size=reads_size,
        thread_safe=state.thread_safe,
        draws_in_eval=evaluation.draws,
        caches_in_eval=evaluation.caches,
        vmap_loops=vmap_loops,
        output_shape=evaluation.output_shape,
        activation_bytes=activation_bytes,
        calls=usual.calls,
        carried_state=state.obstacle,
    )


def _varied_samples(feed: Feed, count: int) -> tuple[Tensor, Tensor]:
    """The first few have different targets, so that a loss which counts the classes in its batch shows that."""
    rows = np.arange(max(count, 2000)) * 7919 % len(feed)
    targets = feed.y[upload(rows, feed.device)].reshape(len(rows), -1)[:, 0].cpu().numpy()
    distinct = np.sort(np.unique(targets, return_index=True)[1])[:ROWS]
    rows = np.concatenate([rows[distinct], np.delete(rows, distinct)])[:count]
    return channels_first(feed.shaped(feed.decode(upload(rows, feed.store)))), feed.y[upload(rows, feed.device)]


class _PythonState(NamedTuple):
    obstacle: str | None
    thread_safe: bool


def _watch_python_state(trials: Trials) -> _PythonState:
    """Run one batch, then another, then the first again. State that carries over from batch to batch then differs.

    What each forward pass merely overwrites, as a feature hook does, or fills once, as a cache, does not.
    """

    def state(outside: bool) -> dict[str, str]:
        return describe({"model": trials.module, "loss": trials.loss.function}, trials.module, outside)

    def differing(one: dict[str, str], other: dict[str, str]) -> list[str]:
        return sorted((path for path in one | other if one.get(path) != other.get(path)), key=len)

    trials.module.train()
    untouched = state(outside=True)
    first, after_first = trials.run(range(ROWS)), state(outside=True)
    trials.run(range(ROWS + 1, 1, -1))
    after_other, own = state(outside=True), state(outside=False)
    again = trials.run(range(ROWS))
    carried = differing(after_first, state(outside=True))
    # A flag such as `initialised` would be set once in each copy of the module, instead of once in the run.
    carried += [path for path in differing(untouched, after_first) if untouched.get(path) in ("True", "False")]
    scripts = {name: one for name, one in trials.module.named_modules() if isinstance(one, torch.jit.ScriptModule)}
    carried += [f"model.{name}" for name, one in scripts.items() if _assigns_an_attribute(one)]
    obstacle = None
    if carried:
        obstacle = f"`{carried[0]}` changes as it trains, and is not a buffer"
    elif not torch.allclose(first.results, again.results, equal_nan=True):
        obstacle = "the model or its loss gives other results for the same batch"
    return _PythonState(obstacle, thread_safe=all(path in own for path in differing(after_first, after_other)))


def _assigns_an_attribute(script: Any) -> bool:
    """A scripted module's attributes cannot be looked at, but its code can."""
    return hasattr(script, "inlined_graph") and "prim::SetAttr" in str(script.inlined_graph)


class _Evaluation(NamedTuple):
    draws: bool
    caches: bool
    output_shape: torch.Size | None


def _try_evaluation(model: Model, trials: Trials, keyed_dropout: bool) -> _Evaluation:
    def outputs() -> Any:
        seed_generators(0, model.device)
        return trials.evaluate(ROWS, keyed_dropout)

    load_tensors(trials.module, model.initial_tensors())
    trials.module.eval()
    outputs()
    load_tensors(trials.module, trials.tensors)  # other weights, with no training in between, as in a sweep
    straight_after = outputs()
    trials.run(range(ROWS))
    load_tensors(trials.module, trials.tensors)
    trials.module.eval()
    after_training, generators = outputs(), _generator_states(model.device)
    seed_generators(0, model.device)
    return _Evaluation(
        draws=_generator_states(model.device) != generators,
        caches=describe(straight_after) != describe(after_training),
        output_shape=after_training.shape if isinstance(after_training, Tensor) else None,
    )


def _generator_states(device: torch.device) -> dict[str, Any]:
    numpy: Any = np.random.get_state()
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    states = [numpy[1].tobytes(), numpy[2], *(generator.get_state().numpy().tobytes() for generator in generators)]
    return {"python": random.getstate(), "others": states}


def _draws_from_generators(before: dict[str, Any], trial: Callable[[], object], device: torch.device) -> bool:
    """Whether the trial that has run since `before` drew any number."""
    after = _generator_states(device)
    if after["others"] != before["others"] or after["python"] == before["python"]:
        return after != before
    # Other threads use Python's generator too, as Dask's do. So watch the calls that this thread makes.
    called: list[Any] = []
    profiler = sys.getprofile()
    sys.setprofile(lambda frame, event, function: called.append(function) if event == "c_call" else None)
    try:
        trial()
    finally:
        sys.setprofile(profiler if callable(profiler) else None)
    return random.random in called or random.getrandbits in called


def _refuse_changed_constants(model: Model, trials: Trials) -> None:
    def differs(start: Tensor, end: Tensor) -> bool:
        return start.shape != end.shape or not torch.allclose(
            as_dense_reals(start), as_dense_reals(end).cpu(), 0, 0, equal_nan=True
        )

    if base := model.factory.base:  # which the trials share with the original
        changed = base.changed(trials.module)
    else:
        now = named_tensors(trials.module)
        changed = [name for name, start in fixed_tensors(model.factory.original).items() if differs(start, now[name])]
    if changed:
        raise VmflError(f"'{changed[0]}' changes in training, so to be averaged it must be a buffer of finite numbers")


def _try_vmap(model: Model, trials: Trials) -> tuple[str | None, bool]:
    """Why vmap cannot run the model and its loss, if it cannot, and whether it loops over the lanes somewhere."""
    culprit = "the model"

    def one_lane(tensors: Tensors, x: Tensor, y: Tensor, key: Tensor) -> Tensor:
        nonlocal culprit
        outputs = Forward(model)(tensors, x, key)
        culprit = "the loss"
        return outputs if trials.loss.builtin else trials.loss(outputs, y)

    model.instance(training=True)
    tensors = {name: torch.stack([tensor] * 2) for name, tensor in trials.tensors.items()}
    x, y = (torch.stack([tensor[:ROWS]] * 2) for tensor in (trials.x, trials.y))
    try:
        with (
            torch.enable_grad(),
            torch.autograd.graph.disable_saved_tensors_hooks(_CHECKPOINTS),
            warnings.catch_warnings(record=True, action="always") as warned,
        ):
            results = vmap(one_lane)(tensors, x, y, torch.zeros(2, dtype=torch.int64, device=model.device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the same model has just run without vmap
        return f"{culprit} {_explain(error)}", False
    if results.requires_grad:  # none of `tensors` does, so it used a parameter that `functional_call` did not swap
        return "the model reaches a parameter through a list or another reference of its own", False
    return None, any(NO_BATCHING_RULE in str(warning.message) for warning in warned)


def _explain(error: Exception) -> str:
    text = str(error)
    if ".item()" in text or "data-dependent" in text or "data pointer" in text:
        return "reads a tensor's value (.item(), .tolist(), or a branch on it)"
    return text if text == _CHECKPOINTS else f"does what vmap cannot batch ({brief(error)[:120]})"


def _treats_samples_apart(trials: Trials, usual: Trial, others: list[Trial | None]) -> bool:
    """Whether the first sample gets the same outputs and loss, whatever else is in its batch."""
    if not usual.loss_per_sample or usual.changes_buffers:
        return False
    with suppress(RuntimeError):  # the shapes differ if its outputs do not have the batch first
        # A batch of the same shape goes through the same kernels, so not even rounding may differ.
        padded = trials.run([0] * ROWS)
        tolerance = 1e-5 * usual.results.abs().max()
        close = (bool(((other.results - usual.results).abs() <= tolerance).all()) for other in others if other)
        return torch.equal(padded.results, usual.results) and all(close)
    return False
