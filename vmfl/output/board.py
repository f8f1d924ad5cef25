"""A run's TensorBoard event file. A round is one record.

An open TensorBoard reads on from the byte where it stopped, and a new one believes the first settings that it finds.
To suit both, a resume writes the whole run to a new event file, and empties the earlier ones. They must not be deleted:
TensorBoard's Python reader would wait for them for ever.
"""

import io
import re
import struct
import time
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import starmap
from pathlib import Path
from typing import Any

import google_crc32c
from PIL.Image import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_SCALAR, Summary
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from tensorboard.plugins.scalar.metadata import create_summary_metadata as scalar_metadata
from tensorboard.util.tensor_util import make_tensor_proto

from vmfl.config.schema import Config
from vmfl.output import hparams
from vmfl.output.folder import append

EVENTS = "events.out.tfevents.vmfl"
_TAGS = {
    "accuracy": "accuracy/mean",
    "fpc_inter": "fairness/inter",
    "fpc_intra": "fairness/intra",
    "fpc_mean": "fairness/mean",
    "coverage": "fairness/coverage",
    "val_accuracy": "val_accuracy/mean",
    "bytes_up": "communication/bytes_up",
    "bytes_down": "communication/bytes_down",
    "staleness": "communication/staleness",
    "epsilon": "privacy/epsilon",
    "imagined_epsilon": "privacy/imagined_epsilon",
    "round": "time/rounds",
    "sim_time": "time/simulated",
    "seconds": "time/seconds",
    "throughput": "time/samples_per_second",
}

# The event of a round with certain columns, and the entry that each column goes into. Filling in an event again takes
# a fraction of the time of building one.
_Form = tuple[Event, list[tuple[str, Summary.Value]]]


class Board:
    """Nothing is written before `flush`."""

    def __init__(self, folder: Path, config: Config, training: bool) -> None:
        self._folder = folder
        self._path: Path | None = None
        self._buffer = io.BytesIO()
        self._seconds = 0.0  # of the last round that was added
        self._held_out = training and config.eval.holdout > 0
        scored_on = "clients' hold-outs" if self._held_out else "test split" if training else "nothing"
        self._note = f"Scored on the {scored_on}."
        scores = ["accuracy"]
        for name, task in config.tasks.items():
            scores += [f"{name}/{figure}" for figure in ("accuracy", "loss", *task.metrics)]
        self._scores, self._described = {_tag(column) for column in scores}, set[str]()
        self._forms: dict[tuple[str, ...], _Form] = {}

        self._add(file_version="brain.Event:2")
        for _ in range(2):  # an open TensorBoard now drops what it has of this run. It ignores the first such record.
            self._add(session_log=SessionLog(status=SessionLog.START))
        self._add(summary=_layout(list(config.tasks), self._held_out))
        self._add(summary=hparams.settings(config, scored_on))

    def add_round(self, row: Mapping[str, float], seconds_ago: float = 0.0) -> None:
        row = {**row, "throughput": row["samples"] / max(row["seconds"] - self._seconds, 1e-9)}
        self._seconds = row["seconds"]
        event, entries = self._forms.get(tuple(row)) or self._new_form(tuple(row))
        for column, value in entries:
            value.simple_value = row[column]
        event.step = int(row["round"])
        self._write(event, seconds_ago)

    def _new_form(self, columns: tuple[str, ...]) -> _Form:
        tags = {tag: column for column in columns if (tag := _tag(column))}
        scores = [tag for tag in tags if tag in self._scores]
        if self._held_out:  # also under tags of their own, which no run with test scores has
            tags |= {f"holdout_{tag}": tags[tag] for tag in scores}
        event = Event(summary=Summary(value=[{"tag": tag} for tag in tags]))
        form = event, [*zip(tags.values(), event.summary.value, strict=True)]
        if self._described.issuperset(scores):
            self._forms[columns] = form
        for value in event.summary.value:
            if value.tag in scores and value.tag not in self._described:  # TensorBoard reads a tag's first note only
                value.metadata.CopyFrom(scalar_metadata(value.tag, self._note))
                value.metadata.data_class = DATA_CLASS_SCALAR
                self._described.add(value.tag)
        return form

    def add_picture(self, name: str, picture: Image, step: int) -> None:
        picture.save(buffer := io.BytesIO(), "PNG", compress_level=1)
        encoded = {"height": picture.height, "width": picture.width, "encoded_image_string": buffer.getvalue()}
        self._add(step=step, summary=Summary(value=[{"tag": f"clients/{name}", "image": encoded}]))

    def add_status(self, status: str, step: int) -> None:
        if summary := hparams.ending(status):
            self._add(step=step, summary=summary)

    def flush(self, durable: bool = False) -> None:
        if self._path is None:
            number = empty_event_files(self._folder)
            self._path = self._folder / (f"{EVENTS}.{number:06}" if number else EVENTS)  # read in order of name
        append(self._path, self._buffer.getvalue(), durable)
        self._buffer = io.BytesIO()

    def _add(self, **fields: Any) -> None:
        self._write(Event(**fields))

    def _write(self, event: Event, seconds_ago: float = 0.0) -> None:
        """A record is an event's length and then the event, each followed by its checksum."""
        event.wall_time = time.time() - seconds_ago
        content = event.SerializeToString()
        length = struct.pack("<Q", len(content))
        self._buffer.writelines((length, _checksum(length), content, _checksum(content)))


def _checksum(content: bytes) -> bytes:
    """The masked CRC-32C of TensorFlow's records. TensorBoard's own writer computes it in Python, a byte at a time."""
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def empty_event_files(folder: Path) -> int:
    """Empty the event files that vmfl wrote in `folder`, and return the number for the next one."""
    following = 0
    for path in folder.iterdir():
        if found := re.fullmatch(rf"{re.escape(EVENTS)}(?:\.(\d{{6}}))?", path.name):
            path.write_bytes(b"")
            following = max(following, int(found[1] or 0) + 1)
    return following


@cache
def _tag(column: str) -> str | None:
    """`<task>/loss` becomes `loss/<task>`, so that a section compares the tasks."""
    task, _, figure = column.partition("/")
    if not figure:
        return _TAGS.get(column)
    tag = f"{figure}/{task}"
    return f"{tag} (task)" if tag in _TAGS.values() else tag


def _layout(tasks: Sequence[str], held_out: bool) -> Summary:
    """Of the custom scalars: a chart a series, since TensorBoard's colours tell only runs apart."""
    prefix, where = ("holdout_", " on clients' hold-outs") if held_out else ("", "")

    def by_task(figure: str, prefix: str = "") -> dict[str, str]:
        return {task: f"{prefix}{_tag(f'{task}/{figure}')}" for task in tasks}

    def charts(columns: Mapping[str, str]) -> dict[str, str]:
        return {title: _TAGS[column] for title, column in columns.items()}

    def chart(title: str, tag: str) -> dict[str, Any]:
        return {"title": title, "multiline": {"tag": [f"^{re.escape(tag)}$"]}}

    categories = {
        f"Accuracy{where}": {"Mean over tasks": prefix + _TAGS["accuracy"]} | by_task("accuracy", prefix),
        "Fairness": charts({"Mean FPC": "fpc_mean", "Between clients": "fpc_inter", "Within clients": "fpc_intra"}),
        f"Loss{where}": by_task("loss", prefix),
        "Slots": by_task("slots") | charts({"Share of clients ever selected": "coverage"}),
        "Time": charts({"Samples a second": "throughput", "Simulated time": "sim_time"}),
    }
    layout = layout_pb2.Layout(
        category=[{"title": title, "chart": list(starmap(chart, tags.items()))} for title, tags in categories.items()]
    )
    value = {"tag": metadata.CONFIG_SUMMARY_TAG, "tensor": make_tensor_proto(layout.SerializeToString())}
    return Summary(value=[value | {"metadata": metadata.create_summary_metadata()}])
