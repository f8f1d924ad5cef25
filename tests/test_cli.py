import json
import subprocess
import sys

import pandas as pd
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from vmfl import models
from vmfl.cli import main
from vmfl.config import grid, loading


@pytest.fixture
def vmfl(small, tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that has small.yaml, and gives its status, output and error text."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.yaml").write_text(yaml.safe_dump(small))

    def command(line):
        monkeypatch.setattr(sys, "argv", ["vmfl", *line.split()])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code or 0, *capsys.readouterr()

    return command


def test_the_first_command(vmfl, tmp_path):
    status, out, err = vmfl("train --clients 40 --rounds 100")
    assert (status, err) == (0, "")
    assert all(words in out for words in ("demo-digits", "model mlp", "device", "vmfl train fpc", "round 50/100"))
    (folder,) = (tmp_path / "runs").iterdir()
    metrics = pd.read_csv(folder / "metrics.csv")
    assert metrics["round"].tolist() == list(range(1, 101)) and metrics["accuracy"].iloc[-1] >= 0.75
    models.mlp((1, 8, 8), 10).load_state_dict(torch.load(folder / "models/digits.pt", weights_only=True))
    events = EventAccumulator(str(folder)).Reload()
    assert events.Scalars("accuracy/mean")[-1].value == pytest.approx(metrics["accuracy"].iloc[-1])
    assert sorted(events.Tags()["images"]) == ["clients/partition", "clients/selections", "clients/shares"]


def test_the_commands_work_together(vmfl, tmp_path):
    assert vmfl("sweep small.yaml --grid policy=multifedavg,oort --seeds 2 --alpha 1 --rounds 3 --out s")[0] == 0
    assert vmfl("resume s --rounds 4")[0] == 0
    results = pd.read_csv(tmp_path / "s/results.csv")
    assert results[["policy", "seed", "round"]].values.tolist()[1:3] == [["multifedavg", 1, 4], ["oort", 0, 4]]
    status, out, _ = vmfl("report s --baseline multifedavg")
    assert status == 0 and "oort" in out
    run = f"s/{results['run'][0]}"
    scored = json.loads(vmfl(f"score {run}/selections.csv {run}/clients.csv --json")[1])
    assert scored == pytest.approx(results.loc[0, ["fpc_inter", "fpc_intra", "fpc_mean"]].to_dict())
    assert vmfl("schedule small.yaml --out t")[0] == 0 and not (tmp_path / "t/models").exists()
    assert vmfl("sweep small.yaml --grid local.lr=0.1,1e30 --set tasks.a.model=mlp")[0] == 1
    assert all(name in vmfl("list")[1] for name in ("fpc", "oort", "cnn", "gtsrb", "power-law", "fedyogi"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --set local.rl=1", "local: unknown key 'rl'"),
        ("train --set round=1", "did you mean 'rounds'"),
        ("train --set lr=0.1", "unknown key 'lr': did you mean 'local.lr' or 'server.lr'?"),
        ("train --set learning-rate=0.1", "'local.lr'"),
        ("train --set batchsize=8", "did you mean 'local.batch_size'?"),
        ("sweep --grid alpha=0.1,1", "did you mean 'partition.alpha'"),
        ("train --set model=cnn", "did you mean 'tasks.NAME.model'?"),
        ("train --set tasks.digits.epochs=2", "tasks.digits: unknown key 'epochs': did you mean 'local.epochs'?"),
        ("train --set local.rounds=2", "'rounds' belongs at the top level"),
        ("train --set server.momentum=0.9", "a setting of server fedavgm"),
        ("train --set server=fedprox", "did you mean algorithm=fedprox?"),
        (
            "train --set tasks.digits.server=FedProx",
            "tasks.digits.server: unknown server rule 'FedProx': did you mean algorithm=fedprox?",
        ),
        ("train --policy fedavg", "did you mean server=fedavg or algorithm=fedavg?"),
        ("train --per-round 41", "per_round is 41, but there are only 40 clients"),
        ("train --set local.lr", "expected KEY=VALUE"),
        ("train --set local.lr=fast", "local.lr: must be a valid number"),
        ("train --set local.lr=.nan", "finite"),
        ("train --set local=3", "local: must be a mapping"),
        ("train --set rounds=true", "must be a number"),
        ("train --set policy.q=1", "policy: unknown key 'q'"),
        ("train --set tasks.digts.cost=1", "did you mean 'digits'"),
        ("train --set tasks.digits.local.lr=-1", "tasks.digits.local.lr"),
        ("train --set tasks.digits.data=mnsit", "did you mean 'mnist'"),
        ("train --set tasks.digits.model=net.py:make", "no such file"),
        ("train --policy ort", "did you mean 'oort'"),
        ("train --alpha 0", "partition.alpha: must be greater than 0"),
        ("train --clients 0", "clients"),
        ("train --clients 99999999999", "10000000"),
        ("train --clients 5000", "`replacement`"),
        ("train large --set partition.size=99999999", "of memory"),
        ("train large --set eval.holdout=0.1", "held-out"),
        ("train --device tpu", "auto, cpu"),
        ("train --device cuda:99", "CUDA"),
        ("train --clients many", "--clients"),
        ("train fcp", "did you mean 'fpc'"),
        ("train none.yaml", "no such file"),
        ("train --out small.yaml", "is a file"),
        ("sweep --grid local.lr=[", "not valid YAML"),
        ("sweep --seeds 0", "seeds"),
        ("resume .", "not the folder of a run"),
        ("report nowhere", "nowhere"),
        ("score a.csv b.csv", ".csv"),
    ],
)
def test_bad_input_gets_a_short_error(vmfl, tmp_path, line, message):
    status, out, err = vmfl(line)
    assert (status, out) == (2, "") and message in err and len(err) < 400
    assert not (tmp_path / "runs").exists()


def test_help_and_configuration_errors_need_no_torch():
    code = "import sys, vmfl.cli\ntry: vmfl.cli.main()\nfinally: assert not {'torch', 'pandas'} & set(sys.modules)"
    for line in ("--help", "list", "train --set policy={name:oort,x:1}", "sweep fpc --grid server.lr=-1"):
        assert (
            "Traceback"
            not in subprocess.run([sys.executable, "-c", code, *line.split()], capture_output=True, text=True).stderr
        )


@pytest.mark.parametrize("name", loading.presets())
def test_presets_are_valid(name):
    entries = grid.expand(loading.read(name), {})
    assert all(loading.configure(entry.config.described()).described() == entry.config.described() for entry in entries)


def test_a_configuration_as_people_save_it(tmp_path):
    text = "\ufeffRounds: 010\r\n\r\nLocal: {LR: 1e-3}\r\npolicy: FedFairMMFL\r\n"
    text += "tasks:\r\n  007: {data: é.npz}\r\n  no: {data: MNIST}\r\n"
    (path := tmp_path / "c.yaml").write_bytes(text.encode())
    config = loading.configure(loading.read(path), {"local.epochs": 2})
    assert (config.rounds, config.local.lr, config.local.epochs, config.policy.name) == (10, 0.001, 2, "fedfairmmfl")
    assert {name: task.data for name, task in config.tasks.items()} == {"007": str(tmp_path / "é.npz"), "no": "mnist"}
    path.write_text("rounds: 1\nrounds: 2\n")
    with pytest.raises(ValueError, match=r"line 2.*given twice"):
        loading.read(path)


def test_overrides():
    def configured(**overrides):
        return loading.configure(
            loading.read("fedavgm-mnist"), {key.replace("__", "."): v for key, v in overrides.items()}
        )

    assert configured(server__lr=2, server="fedadam").server.described() == {
        "name": "fedadam",
        "lr": 2,
        "beta1": 0.9,
        "beta2": 0.99,
        "tau": 0.001,
    }
    assert configured(server="fedavgm").server.nesterov
    rules = configured(tasks__mnist__server__lr=0.5, tasks__mnist__local__lr=1).rules["mnist"]
    assert (rules.server.lr, rules.server.nesterov, rules.local.lr, rules.local.weight_decay) == (0.5, True, 1, 0.008)
