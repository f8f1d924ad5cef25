"""Faults are planted in the fast path, and the audit must find each and leave the plain loop's result."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
import zoo
from oracle import assert_matches_plain_loop, make_lanes, make_trainer, run
from same import assert_same_run
from torch import nn

import vmfl
from vmfl.engine import audit, survey
from vmfl.engine.optimizers import Optimizer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SIZES = [30, 9, 14, 3, 22, 17]


def plant_a_wrong_rate(monkeypatch, factor):
    step = Optimizer.step

    def wrong(self, gradients, state):
        step(self, gradients, state._replace(hyper=state.hyper | {"lr": factor * state.hyper["lr"]}))

    monkeypatch.setattr(Optimizer, "step", wrong)


def test_the_rounds_of_the_audit():
    assert [audit.next_audit(after) for after in (0, 1, 15, 16, 63, 64, 700)] == [1, 16, 16, 64, 64, 256, 1024]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("factor", [1.01, 0.99])
@pytest.mark.parametrize(("name", "adam"), [("mlp", False), ("conv_batch_norm", False), ("transformer", True)])
@pytest.mark.slow(every=2)
def test_a_rate_that_is_off_by_one_percent(name, adam, factor, device, monkeypatch, caplog):
    plant_a_wrong_rate(monkeypatch, factor)
    lanes = make_lanes(SIZES[:3], 8, lr=0.01, eps=1e-3)
    case = zoo.case(*zoo.BATCHABLE[name], sum(SIZES))
    trainer, trained = assert_matches_plain_loop(*case, lanes, 8, adam=adam, device=device)
    (line,) = caplog.messages
    assert trainer.execution.plain and "in the plain loop, because client" in line and trained.fallback in line


@pytest.mark.parametrize("device", DEVICES)
def test_a_wrong_rate_in_bf16(device, monkeypatch):
    plant_a_wrong_rate(monkeypatch, 1.01)
    lanes = make_lanes(SIZES, 8, momentum=0.5)
    trainer = make_trainer(*zoo.case(zoo.group_norm, zoo.IMAGE, sum(SIZES)), lanes, 8, bf16=True, device=device)
    assert run(trainer, lanes).fallback and trainer.execution.plain


@pytest.mark.slow
def test_a_wrong_rate_in_a_deep_model_that_magnifies_rounding(monkeypatch):
    from torchvision.models import resnet18

    plant_a_wrong_rate(monkeypatch, 1.01)
    lanes = make_lanes([8], 8, lr=0.05)
    trainer = make_trainer(*zoo.case(lambda: resnet18(num_classes=3), (3, 32, 32), 8), lanes, 8, without=["replay"])
    assert run(trainer, lanes).fallback and trainer.execution.plain


@pytest.mark.accelerations
@pytest.mark.parametrize("part", ["products", "sums"])
def test_a_wrong_span_costs_only_the_span(part, monkeypatch, caplog):
    from vmfl.engine.fast.cpu import span

    monkeypatch.setattr(span, "_CHUNK", -1e9)  # it pays even for so few lanes
    build, weighted_sum = span.Basis.__init__, span.SpanChange.weighted_sum

    def wrong_products(self, *arguments):
        build(self, *arguments)
        self.products[:, :, : self.size] *= 1.05

    if part == "products":
        monkeypatch.setattr(span.Basis, "__init__", wrong_products)
    else:
        monkeypatch.setattr(span.SpanChange, "weighted_sum", lambda *given: 1.01 * weighted_sum(*given))
    lanes = make_lanes([5, 13, 37, 14], 8, epochs=4, lr=0.01, momentum=0.5)
    trainer, _ = assert_matches_plain_loop(*zoo.case(lambda: nn.Linear(768, 3), (768,), 69), lanes, 8)
    assert trainer.execution.without == ("span",) and "replay" in trainer.path.used
    assert len(caplog.messages) == 1 and "without span" in caplog.text


@pytest.mark.accelerations
def test_an_acceleration_that_raises_costs_only_speed(monkeypatch, caplog):
    from vmfl.engine.fast.cpu import tiles

    monkeypatch.setattr(tiles, "tiled", lambda trace: torch.ops.aten.an_operation_of_another_version)
    assert_matches_plain_loop(*zoo.case(zoo.ViewAfterConv, zoo.IMAGE, 39), make_lanes([30, 9], 8), 8)
    assert len(caplog.messages) == 1 and "without tiles" in caplog.text


def test_padding_that_the_survey_wrongly_allows(monkeypatch, caplog):
    monkeypatch.setattr(survey, "_treats_samples_apart", lambda *_: True)
    case = zoo.case(zoo.BatchCentred, zoo.VECTOR, sum(SIZES))
    trainer, _ = assert_matches_plain_loop(*case, make_lanes(SIZES, 8), 8, width=4)
    assert trainer.path and not trainer.execution.padded and "with unpadded batches" in caplog.text


def test_the_audit_takes_the_most_ragged_clients_at_their_own_batch_sizes():
    lanes = make_lanes([64, 200, 51, 35, 97, 70], 32, epochs=2)
    trainer = make_trainer(*zoo.case(lambda: nn.Linear(4, 3), (4,), 517), lanes, 32, width=8)
    (chunk,) = audit._audited_chunks(trainer.path.divide(lanes, 1), lanes)
    # The largest, the shortest last batch (3), a lone last sample, and the median.
    assert chunk.client.tolist() == [1, 3, 4, 5]
    assert chunk.sizes.tolist() == [32 + 8, 32 + 3, 32 + 1, 32 + 6] and chunk.steps.tolist() == [3, 2, 2, 1]


def test_larger_batches_than_any_before_are_audited_at_once():
    lanes = make_lanes([3, 4, 7, 30], 32, momentum=0.5)
    trainer = make_trainer(*zoo.case(lambda: nn.Linear(4, 3), (4,), 44), lanes, 32)
    cohorts = enumerate(([0, 1], [0, 2], [1, 3], [2, 3]), 1)
    found = [run(trainer, lanes.take(np.array(cohort)), round=round).audit_error for round, cohort in cohorts]
    assert [error is not None for error in found] == [True, False, True, False]


def waking_hook():
    """Its gradient hook wakes at step 50. The count is kept where no survey can look: in the environment."""

    def count(module, inputs, outputs):
        if int(os.environ["STEPS"]) >= 50 and outputs.requires_grad:
            outputs.register_hook(lambda gradient: 0.5 * gradient)

    model = nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3))
    model[0].register_forward_hook(count)
    return model


class CountingSteps(vmfl.Policy):
    """Two clients take five steps each in a round."""

    def select(self, state, view, key):
        os.environ["STEPS"] = str(10 * (view.round - 1))
        return vmfl.Cohort(torch.arange(2), torch.zeros(2, dtype=torch.int64))


def test_a_hook_that_wakes_at_step_50(train, monkeypatch, caplog):
    monkeypatch.setenv("STEPS", "0")
    settings = {"tasks.b": None, "tasks.a.model": waking_hook, "policy": CountingSteps, "local.steps": 5}
    result = train(settings | {"rounds": 17})
    record = result.summary["audit"]["a"]
    assert (record["rounds"], record["level"], record["accelerations"]) == ([1, 16], "plain", [])
    assert (
        len(caplog.messages) == 1
        and f"a: {record['fallbacks'][0]}" in caplog.text
        and "from round 16 on" in caplog.text
    )

    objects = {"tasks.a.model": waking_hook, "policy": CountingSteps}
    monkeypatch.setenv("STEPS", "0")  # so that the survey sees no hook
    resumed = vmfl.resume(result.folder, objects, rounds=18, quiet=True).summary["audit"]["a"]
    assert resumed == record and len(caplog.messages) == 1  # it stays on that level


def test_redoing_one_tasks_round_leaves_the_other_task_alone(train, monkeypatch):
    step = Optimizer.step

    def wrong_with_momentum(self, gradients, state):
        step(self, gradients, state._replace(hyper=state.hyper | {"momentum": 0.5 * state.hyper["momentum"]}))

    settings = {"tasks.a.local": {"momentum": 0.9}}
    expected = train(settings)
    monkeypatch.setattr(Optimizer, "step", wrong_with_momentum)
    found = train(settings)
    assert_same_run(found, expected, atol=1e-5)
    assert [found.summary["audit"][task]["level"] == "plain" for task in "ab"] == [True, False]
    torch.testing.assert_close(found.state_dict("b"), expected.state_dict("b"), atol=0, rtol=0)


def test_the_summary_records_the_audits_across_a_resume(train):
    result = vmfl.resume(train({"rounds": 18, "tasks.b": None}).folder, rounds=65, quiet=True)
    record = result.summary["audit"]["a"]
    assert record["rounds"] == [1, 16, 19, 64] and 0 <= record["largest_error"] < 1e-5 and not record["fallbacks"]
    assert record["level"] == ("accelerated" if record["accelerations"] else "stacked")


def test_an_audit_changes_no_bit_of_the_round():
    lanes = make_lanes([40], 8)
    trainer = make_trainer(*zoo.case(zoo.ViewAfterConv, zoo.IMAGE, 40), lanes, 8)
    audited, not_audited = run(trainer, lanes), run(trainer, lanes, round=2)
    assert audited.audit_error is not None and not_audited.audit_error is None
    assert torch.equal(audited.sums.params, not_audited.sums.params)


def test_a_client_that_diverges_is_no_mismatch():
    lanes = make_lanes([16, 16], 4)
    lanes = replace(lanes, hyper=lanes.hyper | {"lr": np.array([np.inf, 0.1])})
    trained = run(make_trainer(*zoo.case(zoo.mlp, zoo.VECTOR, 32), lanes, 4), lanes)
    assert trained.fallback is None and trained.lanes.finite.tolist() == [0, 1]
