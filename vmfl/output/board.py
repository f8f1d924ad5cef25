"""TensorBoard records, as bytes to append to a run's one event file. A round is one record."""

import io
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any

from PIL.Image import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from tensorboard.plugins.hparams import summary_v2 as hparams
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from vmfl.config.schema import flattened

EVENTS = "events.out.tfevents.vmfl"
_TAGS = {
    "accuracy": "accuracy/mean",
    "fpc_inter": "fairness/inter",
    "fpc_intra": "fairness/intra",
    "fpc_mean": "fairness/mean",
    "coverage": "fairness/coverage",
    "sim_time": "time/simulated",
    "seconds": "time/seconds",
    "throughput": "time/samples_per_second",
}


def _record(**fields: Any) -> bytes:
    RecordWriter(buffer := io.BytesIO()).write(Event(wall_time=time.time(), **fields).SerializeToString())
    return buffer.getvalue()


def _tag(column: str) -> str | None:
    """`<task>/loss` becomes `loss/<task>`, so that a section compares the tasks."""
    task, _, figure = column.partition("/")
    if not figure:
        return _TAGS.get(column)
    tag = f"{figure}/{task}"
    return f"{tag} (task)" if tag in _TAGS.values() else tag


def scalars(row: Mapping[str, float], seconds: float) -> bytes:
    row = {**row, "throughput": row["samples"] / max(seconds, 1e-9)}
    values = {_tag(column): value for column, value in row.items()}
    summary = Summary(value=[{"tag": tag, "simple_value": value} for tag, value in values.items() if tag])
    return _record(step=int(row["round"]), summary=summary)


def image(name: str, picture: Image, step: int) -> bytes:
    picture.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    encoded = {"height": picture.height, "width": picture.width, "encoded_image_string": buffer.getvalue()}
    return _record(step=step, summary=Summary(value=[{"tag": f"clients/{name}", "image": encoded}]))


def opening(run: str, settings: Mapping[str, Any], tasks: Sequence[str]) -> bytes:
    """The layout of the custom scalars, and the hyper-parameters."""

    def by_task(figure: str) -> dict[str, str]:
        return {task: f"{task}/{figure}" for task in tasks}

    categories = {  # a chart a series, since TensorBoard's colours tell only runs apart
        "Accuracy": {"Mean over tasks": "accuracy"} | by_task("accuracy"),
        "Fairness": {"Mean FPC": "fpc_mean", "Between clients": "fpc_inter", "Within clients": "fpc_intra"},
        "Loss": by_task("loss"),
        "Slots": by_task("slots") | {"Share of clients ever selected": "coverage"},
        "Time": {"Samples a second": "throughput", "Simulated time": "sim_time"},
    }

    def chart(title: str, column: str) -> dict[str, Any]:
        return {"title": title, "multiline": {"tag": [f"^{re.escape(_tag(column) or '')}$"]}}

    layout = layout_pb2.Layout(
        category=[
            {"title": title, "chart": list(starmap(chart, charts.items()))} for title, charts in categories.items()
        ]
    )
    value = {"tag": metadata.CONFIG_SUMMARY_TAG, "tensor": make_tensor_proto(layout.SerializeToString())}
    summaries = (
        Summary(value=[value | {"metadata": metadata.create_summary_metadata()}]),
        hparams.hparams_pb(dict(_flat(settings)), trial_id=run),
    )
    return _record(file_version="brain.Event:2") + b"".join(_record(summary=summary) for summary in summaries)


def experiment(runs: Sequence[Mapping[str, Any]]) -> bytes:
    """For a sweep's folder: the HParams view shows the settings that differ between runs, and the main figures."""
    flat = [dict(_flat(settings)) for settings in runs]
    names = dict.fromkeys(name for settings in flat for name in settings)
    differing = {name: {settings[name] for settings in flat if name in settings} for name in names}
    columns = [
        hparams.HParam(name, hparams.Discrete(values) if len(set(map(type, values))) == 1 else None)
        for name, values in differing.items()
        if len(values) > 1
    ]
    tags = ["accuracy/mean", *(f"loss/{task}" for task in runs[0]["tasks"]), "fairness/mean", "time/simulated"]
    config = hparams.hparams_config_pb(columns, [hparams.Metric(tag) for tag in tags])
    return _record(file_version="brain.Event:2") + _record(summary=config)


def _flat(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in flattened(settings):
        if value is not None:
            yield (
                name,
                value if isinstance(value, bool) else float(value) if isinstance(value, (int, float)) else str(value),
            )
