"""Tell a change in a user's code from a change in its comments or layout.

A summary's `hashes` are of whole files. Its `code` maps the hash of each Python file to a hash of the code alone.
"""

import ast
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vmfl.config.schema import flattened
from vmfl.utils.choices import source_hash


def code_hashes(settings: Mapping[str, Any]) -> dict[str, str]:
    """The summary's `code`, for the files that these settings name as `file.py:name`."""
    hashes = {}
    for _, value in flattened(settings):
        if isinstance(value, str) and (found := re.fullmatch(r"(.+\.py):\w+", value)) and Path(found[1]).is_file():
            code = ast.unparse(ast.parse(Path(found[1]).read_bytes()))
            hashes[source_hash(value)] = hashlib.sha256(code.encode()).hexdigest()[:16]
    return hashes


def without_comments(hashes: Mapping[str, str], code: Mapping[str, str]) -> dict[str, str]:
    """`hashes`, with the hash of its code in place of each file's that `code` knows."""
    return {name: code.get(value, value) for name, value in hashes.items()}
