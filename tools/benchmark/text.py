"""The workload on text: made-up sentences as token ids, in which 0 is padding."""

from typing import Any

import numpy as np
from torch import Tensor, nn

TEXT = "text"  # as a workload's `data`
LONGEST = 32
_TOPIC_WORDS = 2  # for each class


def made_up(count: int, classes: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """From 16 to 32 tokens, of which half are words of the sentence's class."""
    labels = rng.integers(classes, size=count)
    on_topic = 1000 + _TOPIC_WORDS * labels[:, None] + rng.integers(_TOPIC_WORDS, size=(count, LONGEST))
    tokens = np.where(rng.random((count, LONGEST)) < 0.5, on_topic, rng.integers(2000, 30000, (count, LONGEST)))
    lengths = rng.integers(LONGEST // 2, LONGEST + 1, size=count)
    return tokens * (np.arange(LONGEST) < lengths[:, None]), labels


def with_mask(tokens: Any) -> dict[str, Any]:
    return {"input_ids": tokens, "attention_mask": (tokens > 0) * 1}


def take_tokens(model: nn.Module) -> None:
    """Let a peer call the model like the others. Each batch is cut to its longest sentence, as a collator would."""

    def arguments(_: nn.Module, given: tuple[Tensor], keywords: dict) -> tuple[tuple, dict]:
        (tokens,) = given
        return (), with_mask(tokens[:, : int((tokens > 0).sum(1).max())])

    model.register_forward_pre_hook(arguments, with_kwargs=True)
    model.register_forward_hook(lambda _, given, outputs: outputs.logits)
