"""What each metric is: its heading, its unit, the data that it comes from, and whether more is better."""

from collections.abc import Iterable

from vmfl.config.schema import CLIENT_FIGURES
from vmfl.output.results import CLIENT_TEST, TEST, VALIDATION
from vmfl.reports.groups import Group, text

FPC = ["fpc_inter", "fpc_intra", "fpc_mean"]
EPSILONS = ["epsilon", "imagined_epsilon"]
CUMULATIVE = [*FPC, "coverage", "sim_time", "seconds", "bytes_up", "bytes_down", *EPSILONS]
TO_TARGET = {  # what it took to reach a target, and the column of metrics.csv that it is read from
    "rounds_to_target": "round",
    "time_to_target": "sim_time",
    "bytes_up_to_target": "bytes_up",
    "bytes_down_to_target": "bytes_down",
}
_PREFIXES = {"test_": TEST, "val_": VALIDATION}  # of a score on other data than the run's usual scores
_PERCENT = ("accuracy", *CLIENT_FIGURES, "coverage", "uniform_coverage")
_MORE_IS_BETTER = ("accuracy", "auc", "f1", "client_mean", "client_worst", "client_pooled", *FPC)
_LESS_IS_BETTER = ("loss", "client_std", *TO_TARGET)
_TITLES = {
    "fpc_inter": "FPC inter",
    "fpc_intra": "FPC intra",
    "fpc_mean": "FPC mean",
    "uniform_fpc_mean": "uniform FPC mean",
    "uniform_coverage": "uniform coverage",
    "sim_time": "simulated time",
    "imagined_epsilon": "imagined epsilon",
    "bytes_up": "uploaded",
    "bytes_down": "downloaded",
    "rounds_to_target": "rounds to target",
    "time_to_target": "simulated time to target",
    "bytes_up_to_target": "uploaded to target",
    "bytes_down_to_target": "downloaded to target",
    "client_mean": "client mean",
    "client_std": "client spread",
    "client_pooled": "pooled accuracy",
    "client_worst": "worst tenth",
}


def kind(metric: str) -> str:
    """A metric without its task: 'test_accuracy' for 'digits/test_accuracy'."""
    return metric.rpartition("/")[2]


def quantity(metric: str) -> str:
    """A metric without its task and its data: 'accuracy' for 'digits/test_accuracy'."""
    name = kind(metric)
    return next((name.removeprefix(prefix) for prefix in _PREFIXES if name.startswith(prefix)), name)


def unit(metric: str) -> str:
    """The unit that it is shown in, if it has one."""
    name = quantity(metric)
    if name in _PERCENT:
        return "%"
    return "MB" if TO_TARGET.get(name, name) in ("bytes_up", "bytes_down") else ""


def scale(metric: str) -> float:
    """What a stored value is multiplied by, to be in that unit."""
    return {"%": 100, "MB": 1e-6}.get(unit(metric), 1)


def sign(metric: str) -> int:
    """1 if more is better, -1 if less is, and 0 if the metric is not ranked."""
    return (quantity(metric) in _MORE_IS_BETTER) - (quantity(metric) in _LESS_IS_BETTER)


def is_evaluated(metric: str) -> bool:
    """Whether it is a score of a model, as opposed to a figure about selection, time or local training."""
    if "/" not in metric:
        return quantity(metric) == "accuracy"
    return kind(metric) not in ("slots", "train_loss", *TO_TARGET, *CUMULATIVE, "staleness")


def data_of(metric: str, groups: Iterable[Group]) -> str:
    """The data that these groups' values of `metric` come from. It is empty for what is not a score."""
    if not is_evaluated(metric):
        return ""
    task, _, name = metric.rpartition("/")
    for prefix, data in _PREFIXES.items():
        if name.startswith(prefix):
            return data
    kinds = {group.runs[0].data_of(task) for group in groups}
    if name in CLIENT_FIGURES:
        kinds = {CLIENT_TEST if data == TEST else data for data in kinds}
    if TEST in kinds:  # the clients' test data is the test split, shared out
        kinds.discard(CLIENT_TEST)
    return " or ".join(sorted(kinds, reverse=True))


def words_for(metric: str, groups: Iterable[Group] = (), with_task: bool = True) -> str:
    """What `metric` is for `groups`, such as 'digits test accuracy'."""
    task, name = metric.rpartition("/")[0], quantity(metric)
    return text(" ".join(filter(None, [task if with_task else "", data_of(metric, groups), _TITLES.get(name, name)])))


def title(metric: str, groups: Iterable[Group] = (), with_task: bool = True) -> str:
    """The heading of a column or an axis, such as 'digits test accuracy (%)'."""
    return words_for(metric, groups, with_task) + (f" ({unit(metric)})" if unit(metric) else "")
