"""transformers reads the values of an attention mask to find out whether it can do without that mask.

vmap cannot branch on a value, and the answer may differ from lane to lane. Using the mask is always right, so this
rule answers "no" to those questions. The plain loop runs without it, and so the audit checks it.
"""

import sys
import traceback
from functools import partial
from typing import Any

from torch import Tensor

from vmfl.engine.intercept import Call, Rule

_ASKING_FUNCTIONS = (
    "_ignore_bidirectional_mask_sdpa",
    "_ignore_causal_mask_sdpa",
    "_prepare_4d_attention_mask_for_sdpa",
    "find_packed_sequence_indices",
    "warn_if_padding_and_no_attention_mask",
)


def _no_if_a_shortcut(function: Call, call: Call, *args: Any) -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "transformers" and frame.f_code.co_name in _ASKING_FUNCTIONS:
            return False
        if package not in ("torch", "vmfl"):
            break
    return call(function, *args)


NO_MASK_SHORTCUTS: Rule = {one: partial(_no_if_a_shortcut, one) for one in (Tensor.__bool__, Tensor.__contains__)}
