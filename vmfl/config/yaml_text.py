"""Reads YAML as people write it, and refuses a text that would grow without bounds."""

import re
from typing import Any

import yaml

from vmfl.utils.errors import VmflError

MOST_REPEATED = 100_000  # characters that aliases may add, beyond the length of the text itself
MOST_LEVELS = 50


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, and reads 1e-3 and 010 as people mean them."""

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._room = MOST_REPEATED + len(text)
        self._level = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # characters and levels, with aliases written out

    def compose_node(self, parent: Any, index: Any) -> Any:
        """An alias (`*name`) repeats a value, so a few lines of aliases to aliases can stand for billions of values."""
        event = self.peek_event()
        self._level += 1
        _require(self._level <= MOST_LEVELS, f"it is nested more than {MOST_LEVELS} levels deep", event)
        node: Any = super().compose_node(parent, index)
        self._level -= 1
        if isinstance(event, yaml.AliasEvent):
            _require(node in self._extents, f"the alias *{event.anchor} is inside the value that it stands for", event)
            size, levels = self._extents[node]
            self._room -= size
            _require(self._room >= 0, f"its aliases repeat more than {MOST_REPEATED:,} characters", event)
            _require(self._level + levels <= MOST_LEVELS, f"its aliases nest more than {MOST_LEVELS} levels", event)
        elif isinstance(node, yaml.ScalarNode):
            self._extents[node] = 2 + len(node.value), 1
        else:
            parts = node.value if isinstance(node, yaml.SequenceNode) else [one for pair in node.value for one in pair]
            sizes, depths = zip((2, 0), *(self._extents[part] for part in parts), strict=True)
            self._extents[node] = sum(sizes), 1 + max(depths)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value != "<<":
                _require(key.value not in seen, f"'{key.value}' is given twice", key)
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdigit() else super().construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _require(holds: bool, problem: str, place: Any) -> None:
    if not holds:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)


def parse(text: str | bytes, where: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and isinstance(text, bytes) else ""
        raise VmflError(f"{where}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise VmflError(f"{where}: not a text file in UTF-8") from None
