"""The statistics of the evaluated and saved model."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from same import assert_same_run
from torch import nn

import vmfl


def model():
    return nn.Sequential(nn.Linear(8, 5), nn.Dropout(0.5), nn.BatchNorm1d(5, momentum=0.01), nn.Linear(5, 3))


SETTINGS = {"tasks.b": None, "tasks.a.model": model}


@pytest.mark.parametrize(
    "settings", [{"server": "fedavgm"}, {"server": "fedadam"}, {"server.lr": 2}, {"eval.batchnorm": "fresh"}], ids=str
)
@pytest.mark.parametrize("batches", [1, 3])
def test_fresh_statistics_are_those_of_the_saved_weights(train, blobs, settings, batches, monkeypatch):
    monkeypatch.setattr("vmfl.simulation.batchnorm._BATCH_SIZE", 300 // batches)
    result, data, saved = train(SETTINGS | settings), np.load(blobs), model()
    saved.load_state_dict(result.state_dict("a"))
    hidden = saved[0](torch.tensor(data["x_train"]))
    torch.testing.assert_close(saved[2].running_mean, hidden.mean(0))
    if batches == 1:  # otherwise it is the mean of the batches' variances
        torch.testing.assert_close(saved[2].running_var, hidden.var(0))
    loss = F.cross_entropy(saved.eval()(torch.tensor(data["x_test"])), torch.tensor(data["y_test"]))
    assert result.final["a/loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(("server", "default"), [("fedavg", "averaged"), ("fedavgm", "fresh")])
def test_the_default_and_that_training_is_the_same_either_way(train, server, default):
    runs = {
        kind: train(SETTINGS | {"server": server, "eval.batchnorm": kind}) for kind in ("auto", "averaged", "fresh")
    }
    assert_same_run(runs["auto"], runs[default])
    assert runs["auto"].summary["tasks"]["a"]["batchnorm"] == default
    averaged, fresh = runs["averaged"].state_dict("a"), runs["fresh"].state_dict("a")
    assert [name for name in fresh if not torch.equal(averaged[name], fresh[name])] == [
        "2.running_mean",
        "2.running_var",
    ]


def test_a_resume_goes_on_from_the_averaged_statistics(train):
    settings = SETTINGS | {"server": "fedavgm"}
    resumed = vmfl.resume(train(settings | {"rounds": 3}).folder, {"tasks.a.model": model}, rounds=6, quiet=True)
    assert_same_run(resumed, train(settings))


def test_a_layer_that_the_model_freezes_keeps_its_statistics(train):
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[2].eval()
            return self

    state = train(SETTINGS | {"server": "fedavgm", "tasks.a.model": lambda: Frozen(*model())}).state_dict("a")
    assert not state["2.running_mean"].any() and (state["2.running_var"] == 1).all()


def test_a_run_saved_without_the_setting_goes_on_with_averaged_statistics(train):
    settings = SETTINGS | {"server": "fedavgm", "eval.batchnorm": "averaged"}
    path = train(settings | {"rounds": 3}).folder / "config.yaml"
    saved = yaml.safe_load(path.read_bytes())
    del saved["eval"]["batchnorm"]
    path.write_text(yaml.safe_dump(saved, sort_keys=False))
    assert_same_run(vmfl.resume(path.parent, {"tasks.a.model": model}, rounds=6, quiet=True), train(settings))
