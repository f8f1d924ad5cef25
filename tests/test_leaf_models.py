"""LEAF's models, with the sizes that they have there."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import vmfl
from vmfl import models
from vmfl.data.sources import load
from vmfl.utils.errors import VmflError


def test_the_femnist_cnn_takes_an_image_however_it_is_stored():
    images, outputs = torch.rand(2, 1, 28, 28), []
    for shape in ((1, 28, 28), (28, 28), (784,)):
        torch.manual_seed(0)
        model = models.build("femnist-cnn", shape, 62)
        outputs.append(model(images.view(2, *shape)))
    assert sum(map(torch.numel, model.parameters())) == 832 + 51_264 + 3137 * 2048 + 2049 * 62
    assert torch.equal(outputs[0], outputs[1]) and torch.equal(outputs[0], outputs[2])


def fit(data, tmp_path):
    settings = {"rounds": 1, "device": "cpu", "participation": 1, "local": {"lr": 0.8}}
    task = {"data": data, "model": "char-lstm", "partition": "natural"}
    return vmfl.train(settings | {"tasks": {"t": task}}, out=tmp_path / "run", quiet=True)


def test_the_character_lstm_trains_on_leafs_text(tmp_path):
    text = "Now is the winter"
    lines = {"x": [text[first : first + 4] for first in range(13)], "y": list(text[4:])}
    (tmp_path / "plays.json").write_text(json.dumps({"user_data": {"RICHARD": lines, "ANNE": lines}}))
    result, arrays = fit(tmp_path / "plays.json", tmp_path), load(tmp_path / "plays.json")
    model = models.build("char-lstm", (4,), 80)
    model.load_state_dict(result.state_dict("t"))
    loss = F.cross_entropy(model(torch.tensor(arrays.x_test)), torch.tensor(arrays.y_test))
    assert result.final["t/loss"] == pytest.approx(loss.item(), rel=1e-4) and loss < np.log(80)


@pytest.mark.parametrize("labels", [np.array([5, 2] * 3), np.array([[5, 2, -1]] * 6)], ids=["last", "each position"])
def test_the_character_lstm_has_an_output_for_each_token_id(tmp_path, labels):
    tokens = np.array([[9, 5, 2]] * 6, np.uint8)
    result = fit({"x_train": tokens, "y_train": labels, "client_train": [0, 1] * 3}, tmp_path)
    assert result.state_dict("t")["output.bias"].topk(2).indices.sort().values.tolist() == [2, 5]
    assert result.state_dict("t")["embedding.weight"].shape == (10, 8)
    with pytest.raises(VmflError, match="needs text, or a row of token ids"):
        fit({"x_train": tokens / 2, "y_train": labels, "client_train": [0, 1] * 3}, tmp_path / "other")
