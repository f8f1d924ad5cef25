"""Which of a source's named columns is the input, which the label, and which the client."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from vmfl.data.splits import listed
from vmfl.utils.errors import VmflError

# The first that is there is the label, unless the task names one.
LABEL_NAMES = ("label", "labels", "y", "target", "fine_label")


def column_key(name: object) -> str:
    """The form in which column names are compared. pandas' name for a column that has none becomes '' again."""
    return re.sub(r"^unnamed: \d+$", "", " ".join(unicodedata.normalize("NFC", str(name)).lower().split()))


class Roles(NamedTuple):
    """Columns, as the source spells them."""

    input: str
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
        if not labels:
            raise VmflError(
                f"{source}: needs a column named 'label', but has {listed(kept.values(), 12) or 'none'}; "
                "name the labels' column with the task's label_column"
            )
        label, client = kept.pop(labels[0]), kept.pop(column_key(self.client or "client"), None)
        inputs = [name for key, name in kept.items() if not key.endswith("label")]  # such as CIFAR-100's coarse_label
        if not inputs:
            raise VmflError(f"{source}: has the labels in '{label}', but no column of inputs")
        if len(inputs) > 1:
            raise VmflError(
                f"{source}: has several inputs ({listed(inputs, 12)}), and a model takes one; list the others in "
                "the task's ignore_columns, or name one as its client_column"
            )
        return Roles(inputs[0], label, client)
