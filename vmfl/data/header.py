"""Where a text table begins, and what separates its cells, as its first rows show."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import mode

from vmfl.data.cells import MISSING_NUMBERS, NUMBER
from vmfl.data.columns import column_key

DELIMITERS = ";\t,|"  # the first wins a tie, so that a single column may hold decimal commas
SPACES = " "  # as a delimiter: any run of spaces and tabs
HEADER_ROWS = 50  # how far down the header may be

_BETWEEN_SPACES = re.compile(r'"(?:[^"]|"")*"(?![^ \t])|[^ \t]+')

Row = list[str]


@dataclass(frozen=True)
class Layout:
    delimiter: str
    top: list[Row]  # the file's first rows
    start: int  # the first of them that belongs to the table; any above it are titles
    has_header: bool = True


def single_spaced(text: str) -> str:
    """The text with exactly one space between cells. Those inside quotation marks stay as they are."""
    return "\n".join(" ".join(_BETWEEN_SPACES.findall(line)) for line in text.split("\n"))


def find_layout(text: str, required: Sequence[str]) -> Layout:
    """The header is the row that has the `required` names. If there is none, the shape of the rows decides."""
    beginning = "".join(islice(io.StringIO(text[: 2**22]), 20 * HEADER_ROWS))  # a quoted cell may span lines
    tops = {delimiter: _first_rows(beginning, delimiter) for delimiter in DELIMITERS}
    tops[SPACES] = _with_aligned_names(_first_rows(single_spaced(beginning), SPACES))
    spaced_width = _usual_width(tops[SPACES])

    def merit(layout: Layout) -> tuple[int, bool, bool, int]:
        row = layout.top[layout.start]
        names = [name for cell in row if (name := column_key(cell))]
        found = set(required) & set(names)
        if layout.delimiter == SPACES and (len(row) != spaced_width or set("".join(row)) & set(",;|")):
            found = set()  # these are the words of a title, or of names such as "true label"
        if found and all(map(_is_number, found)) and _is_data(layout.top[layout.start :], numbered=True):
            found = set()  # a name such as 5 has met a value
        return len(found), len(names) > 1, layout.delimiter != SPACES, len(names)

    layouts = [Layout(delimiter, top, start) for delimiter, top in tops.items() for start in range(len(top))]
    if not layouts:
        return Layout(",", [[]], 0)
    best = max(layouts, key=merit)
    return best if merit(best)[0] else _by_shape(tops)


def resembles(row: Row, other: Row) -> bool:
    """Whether two rows have numbers, and have them in the same columns."""
    numbers = list(map(_is_number, row))
    return any(numbers) and numbers == list(map(_is_number, other))


def _first_rows(text: str, delimiter: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(csv.Error):  # a wrong delimiter or a stray quotation mark can make a cell too long
        for row in islice(csv.reader(io.StringIO(text), delimiter=delimiter), HEADER_ROWS):
            rows.append([cell.strip() for cell in row])
    return rows


def _with_aligned_names(rows: list[Row]) -> list[Row]:
    """Between spaces, NumPy writes a # before the names, and R writes no name above its row numbers."""
    width = _usual_width(rows)
    aligned = [row[1:] if row[:1] == ["#"] and len(row) == width + 1 else row for row in rows]
    numbers = [row[0] for row in rows[1:] if row]
    if numbers and len(rows[0]) == width - 1 and numbers == [str(number + 1) for number in range(len(numbers))]:
        aligned[0] = ["", *rows[0]]
    return aligned


def _usual_width(rows: Sequence[Row]) -> int:
    return mode([len(row) for row in reversed(rows) if any(row)] or [0])


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(NUMBER, cell))


def _by_shape(tops: dict[str, list[Row]]) -> Layout:
    """Take the first delimiter that splits the rows, and start at the first row that is about as wide as the rest."""

    def splits(rows: Sequence[Row]) -> bool:
        several_numbers = any(re.match(rf"{NUMBER}\s+{NUMBER}(\s|$)", cell) for row in rows[-3:] for cell in row)
        return _usual_width(rows) > 1 and not several_numbers

    delimiter = next((delimiter for delimiter in (*";\t|,", SPACES) if splits(tops[delimiter])), ",")
    top = tops[delimiter] or [[]]
    width = _usual_width(top)
    wide = (at for at, row in enumerate(top) if abs(len(row) - width) <= 1 and sum(map(bool, row)) >= min(width, 2))
    start = next(wide, 0)
    return Layout(delimiter, top, start, has_header=not _is_data(top[start:]))


def _is_data(rows: Sequence[Row], numbered: bool = False) -> bool:
    """Whether the first row holds values like those below it, and not their names.

    Columns named 0, 1, 2 are pandas' doing. If the user says that they are `numbered`, any rising numbers will do.
    """
    first = rows[0]
    numbers = [float(cell.replace(",", ".")) for cell in first if _is_number(cell)]
    if len(numbers) > 1 and len(numbers) == sum(map(bool, first)):
        rising = all(left < right for left, right in pairwise(numbers))
        if numbers == list(range(len(numbers))) or (numbered and rising):
            return False
    recurs = False
    for position, cell in enumerate(first):
        below = [row[position] for row in rows[1:] if position < len(row) and row[position]]
        is_word = not _is_number(cell) and cell.lower() not in MISSING_NUMBERS
        if is_word and cell not in below and sum(map(_is_number, below)) > len(below) / 2:
            return False
        recurs |= cell in below
    return bool(numbers) or recurs
