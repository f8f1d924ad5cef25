"""Combinations of methods that make no sense, or for which a promised guarantee would not hold."""

from collections.abc import Iterator
from typing import Any, get_args

import numpy as np
import torch

from vmfl.aggregation.protocol import ROW_COPIES
from vmfl.config.schema import Config
from vmfl.data.sources import KNOWN
from vmfl.engine.model import layers_with_statistics
from vmfl.engine.survey import ModelProperties
from vmfl.policies.protocol import Policy
from vmfl.simulation.method import Method
from vmfl.simulation.task import SharedTask
from vmfl.transforms.accounting import Sampling
from vmfl.utils.errors import VmflError
from vmfl.utils.memory import gibibytes
from vmfl.utils.nested import tensors_in

Reasons = Iterator[tuple[object, str]]  # whether it applies, and what to tell the user


def refuse_run(config: Config, sizes: np.ndarray) -> None:
    _refuse(_of_run(config, sizes))


def refuse_task(config: Config, task: SharedTask, method: Method, training: bool) -> None:
    try:
        method.algorithm.check(method.rules.local)
    except VmflError as error:
        raise VmflError(f"the algorithm {_name(method.algorithm)} cannot be used: {error}") from None
    if training:
        method.rehearse()
        _refuse(_of_algorithm(config, task, method))
        _refuse(_of_aggregation(config, task, method))
        _refuse(_of_privacy(config, task, method) if config.privacy else iter(()))


def refuse_model(private: bool, properties: ModelProperties) -> None:
    """For what shows only once the engine has tried the model."""
    if private and properties.carried_state:
        raise VmflError(
            f"privacy has no guarantee if the model passes state from client to client, and "
            f"{properties.carried_state}: keep it in a buffer"
        )


def _refuse(reasons: Reasons) -> None:
    for applies, reason in reasons:
        if applies:
            raise VmflError(reason)


def _name(choice: Any) -> str:
    return getattr(choice, "name", None) if type(choice).__module__.startswith("vmfl.") else type(choice).__name__  # type: ignore[return-value]


def _aggregates(policy: Policy) -> bool:
    return policy.overrides(Policy, "send", "combine")


def _of_run(config: Config, sizes: np.ndarray) -> Reasons:
    policy, clients = _name(config.policy), len(sizes)
    if config.asynchrony:
        plans = config.policy.needs_plan and config.policy.overrides(Policy, "plan")
        shapes_rounds = plans or _aggregates(config.policy)
        yield shapes_rounds, f"the policy {policy} plans synchronous rounds: with asynchrony use one that only selects"
        yield config.devices.trace, "asynchrony does not follow devices.trace: use devices.availability"
        for name, count in (("concurrency", config.concurrency(clients)), ("buffer", config.arrivals(clients))):
            yield count > clients, f"asynchrony.{name} is {count:,}, but there are only {clients:,} clients"
    if privacy := config.privacy:
        advice = "use the policy poisson, multifedavg or round-robin"
        sampling, kinds = config.policy.declares("sampling"), get_args(Sampling)
        yield sampling and sampling not in kinds, f"the policy's sampling must be one of {', '.join(kinds)}"
        blind = sampling and not (config.policy.needs_training or config.policy.probes(1))
        yield (
            not blind,
            f"privacy has no guarantee under {policy}, which may select by losses, sizes or labels: {advice}",
        )
        shapes_rounds = config.policy.overrides(Policy, "plan") or _aggregates(config.policy)
        yield shapes_rounds, f"privacy has no guarantee under {policy}, which has a say in the sum: {advice}"
        yield (
            config.asynchrony,
            "privacy has no guarantee with asynchrony, since the order of arrivals shows clients' sizes",
        )
        yield (
            config.devices.trace,
            "privacy has no guarantee with devices.trace, since clients' sizes decide who is online",
        )
        too_many = (privacy.noise_cohort or 0) > (privacy.population or clients)
        yield too_many, "privacy.noise_cohort is larger than the population: set privacy.population"


def _of_algorithm(config: Config, task: SharedTask, method: Method) -> Reasons:
    name, rules = _name(method.algorithm), method.rules
    if method.personalised:
        yield (
            not (config.eval.holdout or task.has_client_tests(config) or task.draws_partition(config)),
            f"the algorithm {name} scores each client's own model on that client's own data: set eval.holdout, as in "
            "0.2, or give client_test with the partition natural",
        )
        yield (
            config.policy.overrides(Policy, "send"),
            f"the algorithm {name} gives clients models of their own, and so does the policy {_name(config.policy)}",
        )
    if method.has("combine"):
        yield (
            config.asynchrony,
            f"the algorithm {name} needs a whole cohort that started from one model: drop asynchrony",
        )
    if method.algorithm.reads_loss:
        yield not task.definition.has_sample_losses, f"the algorithm {name} needs a loss with a value for each sample"
        other_model = method.private or config.asynchrony or config.policy.overrides(Policy, "send")
        yield other_model, f"the algorithm {name} reads the global model's loss, but clients start from other models"
    yield (
        method.has("anchor") and rules.local.prox_mu,
        f"the algorithm {name} has its own proximal term: set local.prox_mu to 0",
    )
    if not method.shared_params:
        yield (
            method.needs_rows or config.privacy,
            f"the algorithm {name} sends no update to aggregate, compress or protect",
        )
    if rules.faulty and rules.faulty.changes == "labels":
        labelled = task.arrays.classes and task.settings.loss != "multi_label"
        yield not labelled, "label-flip needs a class for each sample: choose another fault"


def _of_aggregation(config: Config, task: SharedTask, method: Method) -> Reasons:
    assert config.clients
    aggregator, policy, name = method.rules.aggregator, _name(config.policy), _name(method.rules.aggregator)
    cohort = config.arrivals(config.clients)
    if aggregator.keeps_rows:
        yield _aggregates(config.policy), f"the policy {policy} aggregates in its own way: use the aggregator mean"
        yield config.asynchrony and cohort == 1, f"the aggregator {name} needs several updates at once: use fedbuff"
        own = cohort if config.asynchrony else -(-cohort // len(config.tasks))
        f = aggregator.assumed(own)
        yield (
            own < aggregator.fewest(f),
            f"the aggregator {name} needs {aggregator.fewest(f)} updates to stand {f} faulty, and the task gets about "
            f"{own} a round: select more clients, or lower aggregator.f",
        )
    if method.keeps_rows and task.device.type == "cuda":
        needed, there = ROW_COPIES * cohort * task.model.bytes, torch.cuda.mem_get_info(task.device)[1]
        yield needed > there, f"{cohort:,} updates at once would need about {gibibytes(needed)}, more than the GPU has"


def _of_privacy(config: Config, task: SharedTask, method: Method) -> Reasons:
    assert config.privacy
    rules, start = method.rules, "privacy has no guarantee"
    yield (
        rules.aggregator.keeps_rows,
        f"{start} with the aggregator {_name(rules.aggregator)}, which is not a sum: use mean",
    )
    yield method.keeps_rows, f"{start} with faults that read the honest updates: use label-flip, sign-flip or gaussian"
    yield (
        tensors_in(method.reply.message),
        f"{start} with the algorithm {_name(method.algorithm)}, which sends more than its clipped update: use one such "
        "as fedavg or fedprox",
    )
    layers = layers_with_statistics(task.model.factory.original)
    yield (
        any(f"{name}.running_var".lstrip(".") not in method.private for name in layers),
        f"{start} while BatchNorm's statistics are averaged: use GroupNorm, or the algorithm fedbn",
    )
    public = isinstance(task.settings.data, str) and task.settings.data in KNOWN
    from_data = task.settings.normalize is True or (
        task.settings.normalize is None and (task.arrays.is_image or task.arrays.columns)
    )
    yield (
        from_data and not public and config.privacy.noise != 0,
        f"{start} while the inputs are normalised by the clients' own mean and deviation: give the task's normalize, "
        "as in {mean: 0.5, std: 0.25}, or set it to false",
    )
