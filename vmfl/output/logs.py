"""The CSV logs that grow as a run goes, and how a resume takes them back to the checkpoint's round.

A checkpoint notes each log's length and checksum. A log that still begins with those bytes is cut to that length.
Any other has been saved again by some program, so it is read row by row and written back in vmfl's own form.
"""

import codecs
import csv
import io
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from vmfl.output.folder import append, write_whole
from vmfl.output.text import NUMBER, cell, csv_bytes
from vmfl.utils.errors import VmflError

_WHOLE_NUMBERS = ("round", "client")
_BLOCK_BYTES = 1 << 20


class Log:
    """A table whose first column is the round. Nothing is written before `open`."""

    def __init__(self, path: Path, columns: Sequence[str], texts: Mapping[str, Sequence[str]] | None = None) -> None:
        """`texts` gives what each column of text may hold. The other columns hold numbers."""
        self.path, self.columns = path, columns
        self._header, self._texts = [cell(name) for name in columns], texts or {}
        self._pending: list[str] = []
        self._new_content: bytes | None  # what `open` replaces the file with; None if it only cuts it
        self.length: int
        self.checksum: int
        self._start_with(csv_bytes([self._header]))

    def restore(self, rounds: int, rows: int, length: int, checksum: int | None) -> None:
        """Keep what a checkpoint counts on: `rows` rows from `rounds` rounds, which had this length and checksum."""
        if not self.path.exists():
            raise VmflError(f"{self.path} is missing, and the run cannot go on without it")
        if checksum is not None and self._is_untouched(length, checksum):
            self._new_content, self.length, self.checksum = None, length, checksum
            return
        try:
            text = _decoded(self.path.read_bytes())
            self._start_with(csv_bytes(self._checked_rows(text, rounds, rows, length)))
        except (ValueError, csv.Error) as error:
            advice = "Undo that change, and resume again"
            raise VmflError(f"{self.path} is not as the run left it: {error}. {advice}") from None

    def open(self) -> None:
        if self._new_content is None:
            os.truncate(self.path, self.length)
        else:
            has_rows = self._new_content.count(b"\n") > 1
            write_whole(self.path, self._new_content, durable=has_rows)
            self._new_content = None

    def add(self, lines: str) -> None:
        """Rows as text, each with its line end. `csv.writer` would take twice as long over so many numbers."""
        self._pending.append(lines)

    def flush(self, durable: bool = False) -> None:
        append(self.path, content := "".join(self._pending).encode(), durable)
        self.length, self.checksum = self.length + len(content), zlib.crc32(content, self.checksum)
        self._pending.clear()

    def numbers(self) -> Iterator[dict[str, float]]:
        """The rows in the file, without their empty cells, for a log that has no text."""
        with self.path.open(encoding="utf-8", newline="") as file:
            next(rows := csv.reader(file))
            for row in rows:
                yield {name: float(value) for name, value in zip(self.columns, row, strict=True) if value}

    def _start_with(self, content: bytes) -> None:
        self._new_content = content
        self.length, self.checksum = len(content), zlib.crc32(content)

    def _is_untouched(self, length: int, checksum: int) -> bool:
        """Whether the file begins with the checkpoint's bytes, and has nothing after them but further rounds."""
        found = 0
        with self.path.open("rb") as file:
            for start in range(0, length, _BLOCK_BYTES):
                found = zlib.crc32(file.read(min(_BLOCK_BYTES, length - start)), found)
            return found == checksum and all(line[:1].isdigit() for line in file)

    def _checked_rows(self, text: str, rounds: int, rows: int, length: int) -> Iterator[list[str]]:
        """The header and the rows up to round `rounds`. Raises a ValueError if any is lost, added or garbled."""
        separator = found[1] if (found := re.match(r'"?round"?([,;\t|])', text)) else ","
        lines = io.StringIO(text, newline=None).readlines()
        # A last line without its line end was torn by a kill, unless it is all that the file has lost.
        if lines and not lines[-1].endswith("\n") and sum(len(line.encode()) for line in lines) != length - 1:
            lines.pop()
        reader = csv.reader(lines, delimiter=separator)
        if next(reader, None) != self._header:
            raise ValueError(f"its columns must be {', '.join(self._header)}")
        yield self._header
        kept, previous = 0, 0
        for row in filter(any, reader):  # not the blank lines
            if kept == rows and row[0].isdecimal() and int(row[0]) > rounds:
                continue  # played after the checkpoint, so it will be played again
            if len(row) != len(self.columns):
                raise ValueError(f"line {reader.line_num} has {len(row)} cells, not {len(self.columns)}")
            try:
                row = [self._checked_cell(*pair, separator) for pair in zip(self.columns, row, strict=True)]
            except ValueError as error:
                raise ValueError(f"line {reader.line_num} {error}") from None
            played = int(row[0])
            if played > rounds:
                break
            if played < previous or (played == previous and "client" not in self.columns):
                raise ValueError(f"line {reader.line_num} has round {played} after round {previous}")
            kept, previous = kept + 1, played
            yield row
        if kept != rows:
            raise ValueError(f"it has {kept:,} whole rows up to round {rounds}, and the checkpoint counts on {rows:,}")

    def _checked_cell(self, column: str, value: str, separator: str) -> str:
        if column in self._texts:
            fits = value in self._texts[column]
        elif column in _WHOLE_NUMBERS:
            fits = value.isascii() and value.isdecimal()
        else:
            value = value if separator == "," else value.replace(",", ".")  # a decimal comma
            fits = value in ("", "nan", "inf", "-inf") or bool(NUMBER.fullmatch(value))
        if not fits:
            raise ValueError(f"has {value!r:.40} in the column {column}")
        return value


def _decoded(content: bytes) -> str:
    """Spreadsheets save UTF-8 or UTF-16, with a byte order mark."""
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if wide else "utf-8-sig", errors="replace")
