"""Tables that come with types: DataFrames and Parquet files."""

from collections.abc import Sequence

import pandas as pd
import pyarrow as pa
from PIL.Image import Image

from vmfl.data.cells import TEXT
from vmfl.data.columns import column_key
from vmfl.data.files import ParquetParts
from vmfl.utils.errors import VmflError


def read_parts(parts: ParquetParts) -> pd.DataFrame:
    """The files' rows, one file after another."""
    if not parts.paths:
        raise VmflError(f"{parts}: is a folder without Parquet files")
    frames = []
    for path in parts.paths:
        frame = pd.read_parquet(path, partitioning=None)  # Arrow would turn 007 into 7
        for name, value in parts.columns_of(path).items():
            if name not in frame:
                frame[name] = value
        frames.append(frame)
        if differing := set(frame) ^ set(frames[0]):
            raise VmflError(f"{parts.paths[0]} and {path}: only one has a column '{min(differing)}'")
    return pd.concat(frames)


def from_frame(frame: pd.DataFrame, required: Sequence[str]) -> tuple[pd.DataFrame, dict[str, str]]:
    """Numbers stay, and all else becomes text. Rows count from 1.

    The second result says what each column holds that has neither, since only a caller who needs it should fail.
    """
    wanted = {*required, "client"} - set(map(column_key, frame.columns))  # any other index only names the rows
    frame = frame.reset_index([name for name in frame.index.names if column_key(name) in wanted]).reset_index(drop=True)
    columns, objects = [], {}
    for name, cells in frame.items():
        if isinstance(cells.dtype, pd.ArrowDtype):
            cells = pa.array(cells).to_pandas(integer_object_nulls=True).rename(name)
        if kind := _kind_of_objects(cells):
            objects[column_key(name)] = kind
            cells = pd.Series(kind, cells.index, name=name)
        is_numeric = cells.dtype.kind in "biuf"
        columns.append(cells if is_numeric else cells.astype(TEXT).fillna("").str.strip().str.normalize("NFC"))
    return (pd.concat(columns, axis=1) if columns else frame).set_axis(frame.index + 1), objects


def _kind_of_objects(cells: pd.Series) -> str:
    """What a column holds, or '' if it is numbers or text."""
    for cell in cells.dropna().head(100) if cells.dtype == object else ():
        if isinstance(cell, Image):
            return "images"
        if isinstance(cell, dict):  # Hugging Face stores a picture or a sound as its bytes and its path
            return "images or other files" if "bytes" in cell else "records"
        if isinstance(cell, bytes) and "\ufffd" in cell.decode(errors="replace"):
            return "images or other binary data"
        if pd.api.types.is_list_like(cell):
            return "lists or arrays, such as images or vectors"
    return ""
