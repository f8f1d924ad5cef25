"""Keep Python's garbage collector from going through torch's objects, which takes a tenth of a second each time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def importing() -> Iterator[None]:
    """An import makes many objects and little garbage. They go straight to the generation that is seldom looked at."""
    with paused():
        yield
        if not gc.get_freeze_count():  # or the calling program has frozen objects of its own
            gc.freeze()
            gc.unfreeze()


@contextmanager
def only_new_objects() -> Iterator[None]:
    if not (frozen_by_the_caller := gc.get_freeze_count() > 0):
        gc.freeze()
    try:
        yield
    finally:
        gc.collect()  # or the next job would freeze this one's garbage
        if not frozen_by_the_caller:
            gc.unfreeze()
