"""Algorithms as users write them: natural forms give the right numbers, and mistakes get a clear error."""

import numpy as np
import pytest
import torch
from methods import toy, weight
from pytest import approx

import vmfl
from vmfl import Phase, Reply

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def algorithm(**methods):
    return type("Own", (vmfl.Algorithm,), {"__module__": __name__, **methods})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("zero", [0, torch.tensor(0)])
def test_a_state_may_hold_numbers_and_counters(train, zero, device):
    """The mean update is 1/2 x (4 - w). A client divides it by its visits, and the server by the last cohort's size."""

    class Counting(vmfl.Algorithm):
        def init_client(self, model):
            return {"visits": zero}

        def init_server(self, model):
            return {"cohort": 1}

        def start(self, client):
            return {"scale": 0.5}

        def correct(self, step, gradient):
            return gradient * step.notes["scale"]

        def finish(self, client, trained):
            visits = client.state["visits"] + 1
            return Reply(trained.update / visits, {"visits": visits}, {"here": 1})

        def combine(self, state, replies):
            return {"cohort": replies.cohort}, replies.update / state["cohort"] * replies.means["here"]

    result = train(config=toy([2, 6], algorithm=Counting, rounds=2, device=device))
    assert weight(result) == approx(2 + 1 / 2 / 2) and not result.summary["audit"]["t"]["fallbacks"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_state_that_finish_leaves_out_is_kept(train, device):
    back_to_first = algorithm(
        init_client=lambda self, model: {"first": model.params},
        finish=lambda self, client, trained: Reply(trained.update - client.state["first"]),
    )
    assert weight(train(config=toy([2, 6], start=[1.0], algorithm=back_to_first, rounds=2, device=device))) == 3


def adding_in_place(self, client, trained):
    client.state["sum"]["w"] += trained.update["w"]
    return Reply(trained.update, client.state)


def adding_an_entry(self, client, trained):
    client.state["last"] = trained.update
    return Reply(trained.update, client.state)


@pytest.mark.parametrize(
    ("methods", "reason"),
    [
        ({"init_client": lambda _, model: {"sum": 0 * model.params}, "finish": adding_in_place}, "not a \\+= b"),
        ({"finish": adding_an_entry}, "names and shapes of init_client's"),
        ({"finish": lambda _, client, trained: Reply(trained.update * client.loss)}, "reads_loss = True"),
        (
            {
                "init_client": lambda _, model: {"n": torch.tensor(0)},
                "finish": lambda _, client, trained: Reply(trained.update, {"n": client.state["n"] + 0.5}),
            },
            "puts torch.float32 into a state that init_client made torch.int64",
        ),
        ({"combine": lambda _, state, replies: replies.update}, "the server's state, the update"),
        ({"combine": lambda _, state, replies: ({"v": replies.update}, replies.update)}, "shapes of init_server's"),
        ({"correct": lambda _, step, gradient: None}, "correct must give tensors"),
        ({"correct": lambda _, step, gradient: {}}, "nothing for the parameter 'w'"),
        ({"correct": lambda _, step, gradient: gradient + step.notes["gap"]}, "correct raised KeyError: 'gap'"),
        ({"nudge": lambda _, step: {"W": step.params["w"]}}, "'W', which is not a parameter"),
        ({"nudge": lambda _, step: {"w": torch.zeros(3)}}, "'w' the shape"),
        ({"anchor": lambda _, client: client.received}, "not Model"),
        ({"phases": lambda _, module, local: Phase()}, "a list of Phases"),
    ],
)
def test_a_mistake_is_named_before_round_1(train, methods, reason, tmp_path):
    with pytest.raises(vmfl.VmflError, match=reason):
        train(config=toy([2, 6], algorithm=algorithm(**methods)))
    assert not [*tmp_path.glob("run*/metrics.csv")]


def test_a_loss_of_another_shape_is_refused(train):
    with pytest.raises(vmfl.VmflError, match="one for each sample"):
        train(config=toy([2, 6], algorithm=algorithm(loss=lambda _, step, batch: batch.losses[:, None])))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("flipping", [False, True])
def test_a_client_knows_its_label_counts(train, blobs, device, flipping):
    class Telling(vmfl.Algorithm):
        def finish(self, client, trained):
            return Reply(0 * trained.update + (client.label_counts * torch.tensor([1, 10, 100]).to(client.lr)).sum())

    settings = {"algorithm": Telling(), "rounds": 1, "per_round": 1, "tasks.b": None, "device": device}
    settings |= {"faulty": {"name": "label-flip", "share": 0.99}} if flipping else {}
    moved, still = train(settings), train(settings | {"algorithm": "fedavg", "local.lr": 0})
    labels = np.load(blobs)["y_train"][moved.partition("a")[moved.selections["client"][0]]]
    expected = np.bincount(2 - labels if flipping else labels, minlength=3) @ [1, 10, 100]
    for after, before in zip(moved.state_dict("a").values(), still.state_dict("a").values(), strict=True):
        torch.testing.assert_close(after - before, torch.full_like(before, expected))
