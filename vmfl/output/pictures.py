"""The pictures of a run's dashboard. Every run of a sweep has them, so Pillow draws them, in milliseconds."""

import os
import textwrap
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
from PIL import Image, ImageColor, ImageDraw, ImageFont

from vmfl.output.text import cell
from vmfl.simulation.clock import Status

_COLOURS = "#4477aa #ee7733 #228833 #cc3311 #aa3377 #66ccee #ccbb44 #332288 #999999 #ee99aa"
PALETTE = np.array([ImageColor.getrgb(colour) for colour in _COLOURS.split()], np.uint8)
WIDTH, PANEL = 300, 110  # of a plot's area, in pixels: TensorBoard shows a picture 350 wide
NO_UPDATE = (204, 204, 204)  # the colour of a client that was selected, and was dropped, was late or diverged
_LEFT, _LINE, _AXIS = 42, 14, 24  # the left margin, a line of text, and the room under a plot
_INK = (34, 34, 34)
_MOST_BARS = 100


def colours(count: int) -> np.ndarray:
    return PALETTE[np.arange(count) % len(PALETTE)]


def partition(tasks: Sequence[str], counts: Sequence[np.ndarray]) -> Image.Image:
    """`counts` is [clients, classes] for each task."""
    sheet = _Sheet()
    for task, table in zip(tasks, counts, strict=True):
        top = max(int(table.sum(1).max()), 1)
        sheet.plot(
            _bars(table / top), f"{task}: training samples, a colour a class", (0, "client", len(table) - 1), (0, top)
        )
    return sheet.image()


def timeline(tasks: Sequence[str], selections: Path, clients: int, rounds: int) -> Image.Image:
    """Who trained what, and when. With many clients or rounds, a cell blends all that fall into it."""
    height = 2 * PANEL + 20
    shape = min(clients, height), min(max(rounds, 1), WIDTH), len(tasks) + 1
    counts = np.zeros(shape)  # [rows, columns, each task and then "no update"]
    text = pa.dictionary(pa.int32(), pa.string())
    types = {"round": pa.int64(), "client": pa.int64(), "task": text, "status": text}
    options = pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types))
    with pa.OSFile(os.fsencode(selections)) as file:  # as bytes, since a path need not be UTF-8
        for batch in pyarrow.csv.open_csv(file, convert_options=options):
            client, played = (np.from_dlpack(batch[name]).astype(np.int64) for name in ("client", "round"))
            completed = _positions(batch["status"], [status.name for status in Status]) == Status.completed
            kind = np.where(completed, _positions(batch["task"], [cell(task) for task in tasks]), len(tasks))
            np.add.at(counts, (client * shape[0] // clients, (played - 1) * shape[1] // max(rounds, 1), kind), 1)
    palette = np.vstack([colours(len(tasks)), NO_UPDATE])
    pixels = 255 - counts @ (255.0 - palette) / max(counts.sum(2).max(), 1)
    legend = [*tasks, "no update (dropped, late or diverged)"] if counts[..., -1].any() else tasks
    sheet = _Sheet()
    cells = Image.fromarray(pixels[::-1].astype(np.uint8)).resize((WIDTH, height), Image.Resampling.NEAREST)
    sheet.plot(cells, "Who trained what", (1, "round", rounds), (0, clients - 1), zip(legend, palette, strict=False))
    return sheet.image()


def _positions(column: pa.DictionaryArray, names: Sequence[str]) -> np.ndarray:
    """Where in `names` each of the column's texts is."""
    positions = np.array([names.index(name) for name in column.dictionary.to_pylist()], int)
    return positions[np.from_dlpack(column.indices).astype(np.int64)]


def shares(tasks: Sequence[str], counts: np.ndarray, inter: np.ndarray, intra: np.ndarray) -> Image.Image:
    """Observed shares as bars and reference shares as lines, with the clients in order of their reference share."""
    order = np.argsort(-inter)
    edges = np.linspace(0, len(order), min(len(order), _MOST_BARS), endpoint=False).astype(int)
    counts, reference = (np.add.reduceat(table[order], edges) for table in (counts, inter[:, None] * intra))
    observed, expected = counts / max(counts.sum(), 1), reference.sum(1, keepdims=True)
    top = max(observed.sum(1).max(), expected.max()) * 1.02
    axis = 1, "clients, by falling reference share", len(order)
    sheet = _Sheet()
    title, legend = "Selections (black: reference)", zip(tasks, colours(len(tasks)), strict=True)
    sheet.plot(_bars(observed / top, expected / top), title, axis, ("0", f"{top:.1%}"), legend)
    if len(tasks) > 1:
        split = counts / np.maximum(counts.sum(1, keepdims=True), 1)
        lines = (reference / np.maximum(expected, 1e-300)).cumsum(1)[:, :-1]
        sheet.plot(_bars(split, lines), "Each client's split among the tasks (black: reference)", axis, ("0", "100%"))
    return sheet.image()


def _bars(heights: np.ndarray, lines: np.ndarray | None = None) -> Image.Image:
    """Stacked bars from `heights` [bars, segments], and marks at `lines` [bars, marks], all as shares of the panel."""
    levels = (np.arange(PANEL)[::-1, None, None] + 0.5) / PANEL
    palette = np.vstack([colours(heights.shape[1]), [[255] * 3, [0] * 3]]).astype(np.uint8)
    index = (levels > heights.cumsum(1)).sum(2)
    if lines is not None:
        index[(np.abs(levels - lines) <= 1 / PANEL).any(2)] = -1
    bar = np.arange(WIDTH) * len(heights) // WIDTH
    pixels = palette[index].take(bar, 1)
    pixels[:, 1:][:, np.diff(bar) > 0] = 255
    return Image.fromarray(pixels)


@cache
def _font() -> Any:
    return ImageFont.load_default(11)


@cache
def _wrapped(text: str, width: int) -> list[str]:
    """`text` in lines of at most `width` pixels."""
    letters = max(len(text), 1)
    while max(map(_font().getlength, lines := textwrap.wrap(text, letters) or [""])) > width:
        letters = letters * 9 // 10
    return lines


@lru_cache(maxsize=1024)
def _stencil(text: str, anchor: str) -> tuple[Image.Image, int, int]:
    """The letters' shapes, and how far right of and below their anchor they begin. A sweep's runs share most texts."""
    left, top, right, bottom = _font().getbbox(text, anchor=anchor)
    stencil = Image.new("L", (right - left, bottom - top))
    ImageDraw.Draw(stencil).text((-left, -top), text, 255, _font(), anchor)
    return stencil, left, top


class _Sheet:
    """Plots one below the other. Each has its title and its legend above it, on as many lines as they need."""

    def __init__(self) -> None:
        self._height = 4
        self._areas: list[tuple[Image.Image, int]] = []  # each with its top
        self._swatches: list[tuple[tuple[int, int, int, int], tuple[int, ...]]] = []  # a box and its colour
        self._texts: list[tuple[tuple[int, int], str, str]] = []  # a place, a text and its anchor

    def plot(
        self, area: Image.Image, title: str, x: tuple, y: tuple, legend: Iterable[tuple[str, np.ndarray]] = ()
    ) -> None:
        self._write(title, _LEFT)
        self._legend(legend)
        top = self._height + 4
        bottom = top + area.height
        self._areas.append((area, top))
        for place, label, anchor in zip((0, WIDTH // 2, WIDTH), x, ("la", "ma", "ra"), strict=True):
            self._texts.append(((_LEFT + place, bottom + 4), str(label), anchor))
        for place, label, anchor in zip((bottom, top), y, ("rs", "rt"), strict=True):
            self._texts.append(((_LEFT - 5, place), str(label), anchor))
        self._height = bottom + _AXIS

    def image(self) -> Image.Image:
        image = Image.new("RGB", (_LEFT + WIDTH + 8, self._height), "white")
        draw = ImageDraw.Draw(image)
        for area, top in self._areas:
            image.paste(area, (_LEFT, top))
            draw.line([(_LEFT - 1, top), (_LEFT - 1, top + area.height), (_LEFT + WIDTH, top + area.height)], "#555555")
        for box, colour in self._swatches:
            draw.rectangle(box, colour)
        for place, text, anchor in self._texts:
            stencil, left, top = _stencil(text, anchor)
            image.paste(_INK, (place[0] + left, place[1] + top), stencil)
        return image

    def _legend(self, entries: Iterable[tuple[str, np.ndarray]]) -> None:
        end = _LEFT + WIDTH  # of the previous entry
        for name, colour in entries:
            width, left = _LINE + int(_font().getlength(name)), _LEFT
            if end + _LINE + width <= _LEFT + WIDTH:  # it fits on the previous entry's line
                left, self._height = end + _LINE, self._height - _LINE
            self._swatches.append(((left, self._height + 3, left + 8, self._height + 11), tuple(colour.tolist())))
            self._write(name, left + _LINE)
            end = left + width

    def _write(self, text: str, left: int) -> None:
        for line in _wrapped(text, _LEFT + WIDTH + 1 - left):
            self._texts.append(((left, self._height), line, "la"))
            self._height += _LINE
