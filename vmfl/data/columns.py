"""Which of a source's named columns are the inputs, which the label, and which the client."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from vmfl.data.inputs import TOKENS
from vmfl.data.splits import listed
from vmfl.utils.errors import VmflError

# The first that is there is the label, unless the task names one.
LABEL_NAMES = ("label", "labels", "y", "target", "fine_label")


def column_key(name: object) -> str:
    """The form in which column names are compared. pandas' name for a column that has none becomes '' again."""
    return re.sub(r"^unnamed: \d+$", "", " ".join(unicodedata.normalize("NFC", str(name)).lower().split()))


class Roles(NamedTuple):
    """Columns, as the source spells them."""

    inputs: tuple[str, ...]
    label: str
    client: str | None


@dataclass
class Columns:
    """What a task says about its data's columns. A dict sample's keys and an HDF5 file's features count as columns."""

    label: str | None = None
    client: str | None = None
    ignore: tuple[str, ...] = ()
    used: bool = False  # whether any source turned out to have columns

    def ignores(self, name: str) -> bool:
        return column_key(name) in map(column_key, self.ignore)

    def roles(self, names: Iterable[str], source: str) -> Roles:
        """The first source is the training split, and must have every column that the task names."""
        known = {column_key(name): name for name in names}
        for name in [self.label] if self.used else [self.label, self.client, *self.ignore]:
            if name and column_key(name) not in known:
                raise VmflError(f"{source}: needs a column named '{name}', but has {listed(known.values(), 12)}")
        self.used = True
        kept = {key: name for key, name in known.items() if not self.ignores(name)}
        labels = [key for key in ([column_key(self.label)] if self.label else LABEL_NAMES) if key in kept]
        if not labels and TOKENS in kept:  # text alone, in which each token is the label of the one before it
            labels, kept["labels"] = ["labels"], kept[TOKENS]
        if not labels:
            raise VmflError(
                f"{source}: needs a column named 'label', but has {listed(kept.values(), 12) or 'none'}; "
                "name the labels' column with the task's label_column"
            )
        label, client = kept.pop(labels[0]), kept.pop(column_key(self.client or "client"), None)
        inputs = [name for key, name in kept.items() if not key.endswith("label")]  # such as CIFAR-100's coarse_label
        if not inputs:
            raise VmflError(f"{source}: has the labels in '{label}', but no column of inputs")
        return Roles(tuple(inputs), label, client)
