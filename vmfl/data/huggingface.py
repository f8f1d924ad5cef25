"""Hugging Face's data sets: the objects, their saved folders, and Parquet files with a column of images or arrays.

All of them are Arrow tables inside. One whose columns hold only single numbers and words is an ordinary table.
"""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vmfl.data.columns import Columns
from vmfl.data.files import ParquetParts
from vmfl.data.images import Pictures, opened
from vmfl.data.inputs import Name, from_columns, ragged
from vmfl.data.objects import as_array, as_labels, as_sequences
from vmfl.data.pixels import ImageSize
from vmfl.data.splits import Split, listed
from vmfl.utils.errors import VmflError, brief
from vmfl.utils.extras import import_extra


def load_saved(folder: Path) -> Any:
    """The Dataset or DatasetDict that `save_to_disk` wrote."""
    datasets = import_extra("datasets", "datasets", f"reading {folder}")
    try:
        return datasets.load_from_disk(str(folder))
    except Exception as error:  # json, Arrow and the library each raise their own kinds
        raise VmflError(f"{folder}: not a whole data set from save_to_disk ({brief(error)})") from error


def read_dataset(dataset: Any, source: str, columns: Columns, size: ImageSize) -> Any:
    """Its samples, or a DataFrame if it is an ordinary table."""
    table = dataset.with_format("arrow", columns=dataset.format["columns"])[:]
    if _holds_arrays(table.schema, columns):
        return _samples(table, source, columns, size, Path())
    return table.to_pandas()


def is_table(parts: ParquetParts, columns: Columns) -> bool:
    """Whether Parquet files are an ordinary table. The reader of tables also explains those that are unreadable."""
    try:
        return not _holds_arrays(pq.read_schema(parts.paths[0]), columns)
    except (OSError, pa.ArrowException):
        return True


def read_parquet(parts: ParquetParts, columns: Columns, size: ImageSize) -> Split | Pictures:
    tables = []
    for path in parts.paths:
        try:
            table = pq.read_table(path, partitioning=None)
        except (OSError, pa.ArrowException) as error:
            raise VmflError(f"{path}: cannot be read ({brief(error)})") from error
        for name, value in parts.columns_of(path).items():
            if name not in table.column_names:
                table = table.append_column(name, pa.repeat(value, len(table)))
        tables.append(table)
        if differing := set(table.column_names) ^ set(tables[0].column_names):
            raise VmflError(f"{parts.paths[0]} and {path}: only one has a column '{min(differing)}'")
    try:
        table = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise VmflError(f"{parts}: its files differ in a column's type ({brief(error)})") from error
    return _samples(table, str(parts), columns, size, parts.paths[0].parent)


def _holds_arrays(schema: pa.Schema, columns: Columns) -> bool:
    kinds = [field.type for field in schema if not columns.ignores(field.name)]
    return any(_is_image(kind) or _is_list(getattr(kind, "storage_type", kind)) for kind in kinds)


def _is_image(kind: pa.DataType) -> bool:
    """A picture is stored as the bytes of its file, or failing that as its path."""
    return pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _samples(table: pa.Table, source: str, columns: Columns, size: ImageSize, folder: Path) -> Split | Pictures:
    """Paths of images start from `folder`."""
    if not len(table):
        raise VmflError(f"{source}: there are no samples")
    roles = columns.roles([name for name in table.column_names if not name.startswith("__index_level_")], source)
    labels = as_labels(_array(table, roles.label, source), source)
    owners = as_array(_array(table, roles.client, source), source) if roles.client else None
    images = [name for name in roles.inputs if _is_image(table[name].type)]
    if not images:
        arrays: dict[Name, np.ndarray] = {name: _array(table, name, source) for name in roles.inputs}
        arrays = {name: as_sequences(array, source) for name, array in arrays.items()}
        return Split(source, from_columns(arrays, source), labels, owners)
    if len(roles.inputs) > 1:
        raise VmflError(
            f"{source}: has several inputs ({listed(roles.inputs, 12)}), and image files can only be a model's sole "
            "input; list the others in the task's ignore_columns, or name one as its client_column"
        )
    pictures = Pictures(source, size, len(table), labels, owners)
    for row, cell in enumerate(_cells(table[images[0]])):
        name = f"{source}, row {row} (from 0)"
        if not cell or not (cell["bytes"] or cell["path"]):
            raise VmflError(f"{name}: the image is missing")
        with opened(io.BytesIO(cell["bytes"]) if cell["bytes"] else folder / cell["path"], name) as image:
            pictures.add(image, name)
    return pictures


def _cells(column: pa.ChunkedArray) -> Iterator[Any]:
    for first in range(0, len(column), 1000):
        yield from column.slice(first, 1000).to_pylist()


def _array(table: pa.Table, name: str, source: str) -> np.ndarray:
    """A column as [rows, ...]: each level of lists is an axis. If the outermost differ in length, it is ragged."""
    values, shape = table[name], [len(table)]
    if isinstance(values.type, pa.BaseExtensionType):  # such as Array2D, which is stored as lists of lists
        values = pa.chunked_array([chunk.storage for chunk in values.chunks])
    while _is_list(values.type):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        if len(shape) == 1 and (lengths != lengths[0]).any():
            steps = _array(pa.table({name: pc.list_flatten(values)}), name, source)
            return ragged(np.split(steps, lengths.cumsum()[:-1]))
        if (differs := lengths != lengths[0]).any():
            row = differs.argmax() * len(table) // len(lengths)
            raise VmflError(
                f"{source}, row {row} (from 0): {name} has a list of {lengths[differs.argmax()]} where row 0 has "
                f"{lengths[0]}; only the outermost lists may differ in length"
            )
        if not lengths[0]:
            raise VmflError(f"{source}: the lists in {name} are empty")
        values, shape = pc.list_flatten(values), [*shape, int(lengths[0])]
    if pa.types.is_nested(values.type):
        raise VmflError(f"{source}: column '{name}' holds records, not numbers, text or one image")
    return values.to_numpy().reshape(shape)
