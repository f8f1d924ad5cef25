"""A run's settings and status, for TensorBoard's HParams view.

No list of columns is written, since TensorBoard would apply the first one that it finds to every run in sight. Without
one it takes the columns from the runs themselves, and puts the settings that differ first.
"""

import json
import time
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic import BaseModel
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2, summary_v2

from vmfl.config.schema import Config, flattened, plain

_STATUSES = {"finished": api_pb2.STATUS_SUCCESS, "diverged": api_pb2.STATUS_FAILURE, "failed": api_pb2.STATUS_FAILURE}


def settings(config: Config, scored_on: str) -> Summary:
    columns = {key: _column(value) for key, value in flattened(config.described()) if value is not None}
    # TensorBoard has no null, and cannot sort or filter a column of both text and numbers. So these are always text.
    columns |= {key: _text(value) for key, value in _nullable(config) if key != "clients"}  # a run knows its clients
    # Without an id a run is named by its folder. Runs that shared an id would be averaged into one row.
    return summary_v2.hparams_pb(columns | {"scored_on": scored_on}, trial_id="")


def ending(status: str) -> Summary | None:
    """None for a stopped run: an open TensorBoard keeps the first ending that it reads, and this run is to go on."""
    if status not in _STATUSES:
        return None
    ended = plugin_data_pb2.SessionEndInfo(status=_STATUSES[status], end_time_secs=time.time())
    content = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(session_end_info=ended))
    return Summary(value=[{"tag": metadata.SESSION_END_INFO_TAG, "metadata": content, "tensor": metadata.NULL_TENSOR}])


def _nullable(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every setting that may be null, by dotted key, with its value."""
    if not isinstance(section, (BaseModel, Mapping)):
        return
    fields = type(section).model_fields if isinstance(section, BaseModel) else {}
    for name, value in dict(section).items():
        if name in fields and (fields[name].default is None or type(None) in get_args(fields[name].annotation)):
            yield f"{prefix}{name}", plain(value, name)
        elif isinstance(value, BaseModel) or name == "tasks":
            yield from _nullable(value, f"{prefix}{name}.")


def _column(value: Any) -> bool | float | str:
    return value if isinstance(value, bool) else float(value) if isinstance(value, (int, float)) else _text(value)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
