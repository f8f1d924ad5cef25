import pytest

from vmfl import doctor
from vmfl.engine.optimizers import Optimizer


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_a_sound_installation(device, capsys, monkeypatch):
    monkeypatch.setattr(doctor, "SECONDS", float("inf"))
    assert doctor.examine(device)
    report = capsys.readouterr().out
    assert all(check in report for check in doctor.CHECKS) and "No problem found" in report


def test_a_wrong_step_is_reported(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "CHECKS", {"logreg": (["logreg"], {})})
    assert doctor.examine("cpu")
    monkeypatch.setattr(Optimizer, "step", lambda *_: None)
    assert not doctor.examine("cpu")
    assert "Problem: from round 1 on it trains in the plain loop" in capsys.readouterr().out
