"""Several inputs, sequences of different lengths, and outputs with logits."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn

import vmfl
from vmfl import models
from vmfl.data import sources
from vmfl.utils.errors import VmflError

RANDOM = np.random.default_rng(0)
COUNT = 9
TOKENS = [RANDOM.integers(1, 6, length) for length in (3, 5, 2, 7, 4, 2, 6, 3, 5)]
EXTRA = RANDOM.normal(size=(COUNT, 2)).astype(np.float32)
Y = np.arange(COUNT) % 3
OWNERS = np.repeat([0, 1], [6, 3])


class Mixed(nn.Module):
    """The mean of a text's words, beside two numbers."""

    def __init__(self, wrap=lambda logits: logits):
        super().__init__()
        self.words, self.head, self.wrap = nn.Embedding(6, 4), nn.Linear(6, 3), wrap

    def forward(self, tokens, extra, mask):
        mean = (self.words(tokens) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return self.wrap(self.head(torch.cat([mean, extra], 1)))


def seeded(build):
    torch.manual_seed(0)
    return build()


def one_step(model, sample_loss):
    """One round of full-batch FedAvg is a step on the mean loss. Here each sample goes through alone, unpadded."""
    torch.stack([sample_loss(row) for row in range(COUNT)]).mean().backward()
    return {name: (one - 0.5 * one.grad).detach() for name, one in model.named_parameters()}


def config_for(data, model, **task):
    tasks = {"t": {"data": data, "model": model, "partition": "natural", **task}}
    return {"rounds": 1, "participation": 1, "device": "cpu", "local": {"lr": 0.5, "batch_size": 6}, "tasks": tasks}


def keyed(x, y=Y):
    return {"x_train": x, "y_train": y, "client_train": OWNERS, "x_test": x, "y_test": y}


def dict_samples():
    return [{"extra": EXTRA[i], "tokens": TOKENS[i], "label": Y[i], "client": OWNERS[i]} for i in range(COUNT)]


def from_hugging_face():
    dataset = pytest.importorskip("datasets").Dataset.from_list(dict_samples())
    return {"train": dataset, "test": dataset}


def by_client():
    parts = {"a": slice(6), "b": slice(6, None)}
    return {
        name: {f"{axis}_{split}": own for split in ("train", "test") for axis, own in zip("xy", pair, strict=True)}
        for name, rows in parts.items()
        for pair in [((TOKENS[rows], EXTRA[rows]), Y[rows])]
    }


FORMS = {
    "dict": lambda: keyed({"extra": torch.tensor(EXTRA), "tokens": [one.tolist() for one in TOKENS]}),
    "tuple": lambda: keyed((TOKENS, EXTRA)),
    "dict samples": lambda: {"train": dict_samples(), "test": dict_samples()},
    "Hugging Face": from_hugging_face,
    "by client": by_client,
}


@pytest.fixture(scope="module")
def expected():
    model = seeded(Mixed)

    def sample_loss(row):
        tokens = torch.tensor(TOKENS[row])[None]
        return F.cross_entropy(model(tokens, torch.tensor(EXTRA[[row]]), tokens > -1), torch.tensor(Y[[row]]))

    return one_step(model, sample_loss)


@pytest.mark.parametrize("form", FORMS)
def test_several_inputs_in_each_form(form, expected, train):
    result = train(config=config_for(FORMS[form](), seeded(Mixed)))
    torch.testing.assert_close(result.state_dict("t"), expected)
    audit = result.summary["audit"]["t"]
    assert audit["level"] != "plain" and not audit["fallbacks"]


@pytest.mark.parametrize(
    ("wrap", "loss"),
    [
        (lambda logits: {"logits": logits, "other": None}, "cross_entropy"),
        (lambda logits: SimpleNamespace(logits=logits), "CrossEntropyLoss"),
        (lambda logits: {"logits": logits}, lambda outputs, y: F.cross_entropy(outputs["logits"], y)),
    ],
)
def test_outputs_with_logits(wrap, loss, expected, train):
    result = train(config=config_for(FORMS["tuple"](), seeded(lambda: Mixed(wrap)), loss=loss))
    torch.testing.assert_close(result.state_dict("t"), expected)
    (model := Mixed()).load_state_dict(expected)
    tokens = nn.utils.rnn.pad_sequence([*map(torch.tensor, TOKENS)], batch_first=True)
    predicted = model(tokens, torch.tensor(EXTRA), tokens > 0).argmax(1).numpy()
    assert result.final["t/accuracy"] == approx((predicted == Y).mean())


def test_each_input_keeps_its_type_and_its_values(train):
    """The pairs of a torch Dataset, with an id that float32 would round."""
    ids, flags = 2**40 + np.arange(COUNT), Y > 0
    images = RANDOM.integers(256, size=(COUNT, 4, 5, 3), dtype=np.uint8)
    seen = {}

    class Watching(nn.Linear):
        def __init__(self, input_shape):
            super().__init__(2, 3)
            seen["shapes"] = input_shape

        def forward(self, *given):
            seen.setdefault("first batch", given)
            return super().forward(given[0])

    samples = [((EXTRA[i], ids[i], flags[i], images[i]), Y[i]) for i in range(COUNT)]
    train({"clients": 2}, config_for({"train": samples, "test": samples}, Watching, partition="iid"))
    assert seen["shapes"] == ((2,), (), (), (3, 4, 5))
    rows = (seen["first batch"][1] - 2**40).numpy()
    wanted = [torch.tensor(array[rows]) for array in (EXTRA, ids, flags, images)]
    wanted[3] = wanted[3].permute(0, 3, 1, 2) / 255
    torch.testing.assert_close(list(seen["first batch"]), wanted, atol=0, rtol=0)


def test_loss_and_perplexity_are_for_each_token(train):
    x, y = [one[:-1] for one in TOKENS], [one[1:] for one in TOKENS]
    result = train(config=config_for(keyed(x, y) | {"x_val": x[:2], "y_val": y[:2]}, "char-lstm"))
    (model := models.char_lstm(6, each_position=True)).load_state_dict(result.state_dict("t"))
    losses = [
        F.cross_entropy(model(torch.tensor(x[i])[None])[0], torch.tensor(y[i]), reduction="none") for i in range(9)
    ]
    last = result.metrics.iloc[-1]
    for prefix, own in (("t/", losses), ("t/val_", losses[:2])):
        loss = torch.cat(own).mean().item()
        assert (last[f"{prefix}loss"], last[f"{prefix}perplexity"]) == approx((loss, np.exp(loss)), rel=1e-5)
    assert not [name for name in result.final if " " in name]


def test_the_built_in_lstm_stops_at_a_sequences_end(train):
    result = train(config=config_for(keyed(TOKENS), "char-lstm"))
    (model := models.char_lstm(6)).load_state_dict(result.state_dict("t"))
    logits = torch.cat([model(torch.tensor(one)[None]) for one in TOKENS])
    assert result.final["t/loss"] == approx(F.cross_entropy(logits, torch.tensor(Y)).item(), rel=1e-5)


def test_tokenised_text_without_labels_is_labelled_with_its_next_tokens():
    samples = [
        {"text": "a b c", "input_ids": [4, 5, 6, 0], "attention_mask": [1, 1, 1, 0]},
        {"text": "d e", "input_ids": [7, 8], "attention_mask": [1, 1]},
    ]
    arrays = sources.load({"train": samples, "test": samples})
    assert arrays.y_train.tolist() == [[5, 6, -100, -100], [8, -100, -100, -100]]
    assert arrays.packing.names == ["input_ids", "attention_mask"]


def test_a_model_that_cannot_see_the_padding_is_announced(train, caplog):
    train(config=config_for(keyed(TOKENS), nn.EmbeddingBag(6, 3)))
    assert "a parameter named mask or lengths" in caplog.text


def test_a_resume_goes_on_exactly(train):
    config = config_for(FORMS["dict"](), seeded(Mixed))
    objects = {f"tasks.t.{key}": config["tasks"]["t"][key] for key in ("data", "model")}
    resumed = vmfl.resume(train(config=config).folder, objects | {"rounds": 2}, quiet=True)
    torch.testing.assert_close(resumed.state_dict("t"), train({"rounds": 2}, config).state_dict("t"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("data", "task", "message"),
    [
        (keyed({"a": EXTRA, "b": EXTRA[:4]}), {}, "input 'b' has 4 samples, and another 9"),
        (keyed({"a": EXTRA, "b": ["x"] * COUNT}), {}, "input 'b' must be numbers"),
        (keyed({"a": EXTRA}) | {"x_test": {"b": EXTRA}}, {}, "has the inputs 'b', but .* has 'a'"),
        (keyed([[], *TOKENS[1:]]), {}, r"row 0 \(from 0\): input 0 is empty"),
        (keyed([np.zeros((2, 2)), *TOKENS[1:]]), {}, "only its first axis may differ"),
        (keyed({"a": EXTRA * np.nan, "b": Y}), {}, "an input value is missing"),
        (keyed(EXTRA, TOKENS), {}, "the labels differ in length, but the inputs do not"),
        (keyed({"a": EXTRA, "b": Y}), {"model": "mlp"}, r"several inputs \(a, b\).*ignore_columns"),
        (keyed(TOKENS), {"model": "mlp"}, "one array of a fixed shape"),
        (keyed((TOKENS, EXTRA)), {"normalize": True}, "normalize needs one input"),
        (keyed({"tokens": TOKENS, "extra": EXTRA, "idx": Y}), {}, "unexpected keyword argument 'idx'.*ignore_columns"),
    ],
)
def test_refused(data, task, message, train):
    with pytest.raises(VmflError, match=message):
        train(config=config_for(data, **{"model": Mixed} | task))
