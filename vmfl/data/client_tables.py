"""One table from a table for each client."""

from collections.abc import Sequence

import pandas as pd

from vmfl.data.cells import TEXT
from vmfl.data.files import ClientTables
from vmfl.data.tables import Table, read_table
from vmfl.utils.errors import VmflError


def read_client_tables(given: ClientTables, required: Sequence[str], ignore: Sequence[str], owner: str) -> Table:
    """Their rows, one file after another. Unless the files have a column `owner`, their clients' names become that."""
    tables = [read_table(path, required, "", ignore) for _, path in given.owned]
    first = tables[0]
    for table in tables:
        if differing := (set(table.frame) ^ set(first.frame)) - set(ignore):
            raise VmflError(f"{first.source} and {table.source}: only one has a column '{min(differing)}'")
        if (table.delimiter == ";") != (first.delimiter == ";"):  # which decides what 1.234 may mean
            raise VmflError(f"{first.source} and {table.source}: only one has semicolons between cells; save all alike")
    frame = pd.concat([table.frame for table in tables])
    for name in frame.columns[frame.dtypes == "object"]:  # numbers in one file and words in another
        frame[name] = frame[name].astype(TEXT).fillna("")
    rows, owners = [], []
    for (client, path), table in zip(given.owned, tables, strict=True):
        file = path.relative_to(given.root)
        rows += [f"{row} of {file}" for row in table.frame.index]
        owners += [client] * len(table.frame)
    frame.index = pd.Index(rows)
    if owner not in frame and owners[0]:
        frame[owner] = pd.array(owners, TEXT)
    objects = {name: kind for table in tables for name, kind in table.objects.items()}
    return Table(f"{given.root} ({given.split})", frame, first.delimiter, objects)
