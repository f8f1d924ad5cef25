"""User text on its way into files that other programs interpret."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def cell(text: str) -> str:
    """`text` as a CSV cell that a spreadsheet will not run as a formula. Plain numbers, such as -0.3, are unchanged."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) and not NUMBER.fullmatch(text) else text


def quoted(text: str) -> str:
    """`text` as it stands in a line of CSV: in quotes if it has a comma, for example."""
    return csv_bytes([[text]]).decode().removesuffix("\n")


def csv_bytes(rows: Iterable[Iterable[Any]]) -> bytes:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
