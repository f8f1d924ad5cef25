"""A fast, exact simulator of federated learning. Each name is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vmfl import fpc as fpc
    from vmfl.aggregation.protocol import Aggregator as Aggregator
    from vmfl.aggregation.server import ServerRule as ServerRule
    from vmfl.algorithms.params import Params as Params
    from vmfl.algorithms.protocol import Algorithm as Algorithm
    from vmfl.algorithms.protocol import Phase as Phase
    from vmfl.algorithms.protocol import Reply as Reply
    from vmfl.api import load as load
    from vmfl.api import resume as resume
    from vmfl.api import schedule as schedule
    from vmfl.api import sweep as sweep
    from vmfl.api import train as train
    from vmfl.config.catalog import choices as choices
    from vmfl.policies import tools as tools
    from vmfl.policies.protocol import Cohort as Cohort
    from vmfl.policies.protocol import Plan as Plan
    from vmfl.policies.protocol import Policy as Policy
    from vmfl.reports import report as report
    from vmfl.scoring import score as score
    from vmfl.utils.errors import VmflError as VmflError
    from vmfl.utils.keys import Key as Key

__version__ = "0.1.0"
_HOMES = {
    **dict.fromkeys(("train", "schedule", "sweep", "resume", "load"), "api"),
    **dict.fromkeys(("Policy", "Cohort", "Plan"), "policies.protocol"),
    **{"report": "reports", "score": "scoring", "choices": "config.catalog", "ServerRule": "aggregation.server"},
    **dict.fromkeys(("Algorithm", "Phase", "Reply"), "algorithms.protocol"),
    **{"Params": "algorithms.params", "Aggregator": "aggregation.protocol"},
    **{"Key": "utils.keys", "VmflError": "utils.errors", "tools": "policies"},
}
__all__ = ["fpc", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "fpc":
        return import_module("vmfl.fpc")
    if name not in _HOMES:
        raise AttributeError(f"module 'vmfl' has no attribute '{name}'")
    return getattr(import_module(f"vmfl.{_HOMES[name]}"), name)
