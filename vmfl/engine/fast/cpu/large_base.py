"""Which models `frozen_base` trains, in place of `replay`."""

from vmfl.engine.model import Model

_LARGE_BYTES = 2**24


def has_large_base(model: Model) -> bool:
    """Python then takes little of a step's time, and a recording, which keeps every activation, much memory."""
    return model.base_bytes >= _LARGE_BYTES
