"""Text as a number for each character, for predicting the next one."""

import string
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from vmfl.data.splits import Split
from vmfl.utils.errors import VmflError

# The 80 characters of LEAF's Shakespeare, which numbers them in this order. Any others follow them.
ALPHABET = sorted(string.ascii_letters + string.digits + "\n !\"&'(),-.:;>?[]}")
WINDOW = 80  # characters in a sample that is cut from running text
IGNORED = -1  # the label of a position past the end of the text


def next_characters(source: str, texts: Sequence[str], following: Sequence[str]) -> Split:
    """Texts of one length, each labelled with the character that follows it."""
    for row, text in enumerate(texts):
        if not isinstance(text, str) or len(text) != len(texts[0]):
            raise VmflError(f"{source}, row {row} (from 0): is not a text of {len(texts[0])} characters, as row 0 is")
    return Split(source, _codes("".join(texts)).reshape(len(texts), -1), _codes("".join(following)), is_text=True)


def windows(source: str, texts: Iterable[str]) -> Split:
    """Running texts, cut into samples in which each position is labelled with the next character."""
    pieces = [text[first : first + WINDOW + 1] for text in texts for first in range(0, len(text) - 1, WINDOW)]
    codes = _codes("".join(piece.ljust(WINDOW + 1) for piece in pieces)).reshape(-1, WINDOW + 1)
    lengths = np.array([len(piece) - 1 for piece in pieces])
    labels = np.where(np.arange(WINDOW) < lengths[:, None], codes[:, 1:], IGNORED)
    return Split(source, codes[:, :-1], labels, is_text=True)


def numbered(splits: Sequence[Split]) -> list[Split]:
    """Replace Unicode's numbers by positions in one alphabet, for the inputs and labels of all the splits."""
    if not any(split.is_text for split in splits):
        return list(splits)
    if other := next((split for split in splits if not split.is_text), None):
        raise VmflError(f"{other.source}: holds numbers, but the other split holds text")
    occurs = np.zeros(0x110000 + 1, bool)  # for each of Unicode's numbers, and last for IGNORED
    for split in splits:
        occurs[split.x] = occurs[split.y] = True
    alphabet = ALPHABET + sorted(set(map(chr, np.flatnonzero(occurs[:-1]))) - set(ALPHABET))
    positions = np.full(len(occurs), IGNORED, np.int64)
    positions[[ord(character) for character in alphabet]] = np.arange(len(alphabet))
    return [replace(split, x=positions[split.x], y=positions[split.y], classes=tuple(alphabet)) for split in splits]


def _codes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<i4")
