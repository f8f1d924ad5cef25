"""The setting `stop`: ending a run before its last round, once it is good enough or no longer improves."""

import math
from collections.abc import Mapping
from dataclasses import replace

from vmfl.output.recorder import Recorder
from vmfl.output.results import Result
from vmfl.simulation.engines import Engines
from vmfl.simulation.records import Played
from vmfl.simulation.scores import evaluate

_ROUNDING = 1e-12  # a score that is read back from metrics.csv may differ in its last digit


class EarlyStop:
    """Follows one run's rows of metrics. It needs no checkpoint, since a resume reads the earlier rows again."""

    def __init__(self, recorder: Recorder) -> None:
        self._run, self._folder = recorder.run, recorder.folder
        self._rule = self._run.config.stop if self._run.training else None
        self._best, self._best_round = -math.inf, 0
        self._reason: str | None = None
        if self._rule and self._run.state.round:
            self._folder.update(ended_early=None)  # a killed run may have gone back to before its end
            for _, row in Result(self._folder.path).metrics.iterrows():
                self._follow(row.dropna().to_dict())
            self._end_if_due()

    def after(self, played: Played, engines: Engines) -> dict[str, float]:
        """End the run if this round meets the rule. Returns the round's row, with all the scores of a last round."""
        self._follow(played.row)
        if not self._end_if_due():
            return played.row
        (last,) = evaluate([played], engines)
        self._run.state = replace(last.state, final=last.row)
        return last.row

    def _follow(self, row: Mapping[str, float]) -> None:
        if not self._rule or (score := self._score(row)) is None:
            return
        if score > self._best + _ROUNDING:
            self._best, self._best_round = score, int(row["round"])
        target, patience = self._rule.accuracy, self._rule.patience
        self._reason = None
        if target is not None and row["accuracy"] >= target - _ROUNDING:
            self._reason = f"accuracy reached {target:g}"
        elif patience is not None and row["round"] - self._best_round >= patience:
            self._reason = f"no improvement since round {self._best_round}"

    def _score(self, row: Mapping[str, float]) -> float | None:
        """What patience watches, such that more is better. None in a round without evaluation."""
        for prefix in ("val_", ""):  # validation data comes first
            if f"{prefix}accuracy" in row:
                return row[f"{prefix}accuracy"]
            losses = [f"{task.name}/{prefix}loss" for task in self._run.tasks]
            if all(name in row for name in losses):
                return -sum(row[name] for name in losses) / len(losses)
        return None

    def _end_if_due(self) -> bool:
        """Make the run's current round its last. Its config.yaml keeps the rounds that were asked for."""
        run = self._run
        if not self._reason or run.diverged or run.state.round >= run.config.rounds:
            return False
        run.config = run.config.model_copy(update={"rounds": run.state.round})
        self._folder.update(ended_early=self._reason)
        return True
