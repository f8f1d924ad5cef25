"""The error that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches


class VmflError(ValueError):
    """Bad input, or a job that cannot be done. The command prints the message alone, without a traceback."""


class UnknownName(VmflError):
    """A key, or the name of a choice, that does not exist. `place` is the dotted key under which it was given."""

    def __init__(self, kind: str, name: str, advice: str, place: str = "") -> None:
        super().__init__(kind, name, advice, place)
        self.kind, self.name, self.advice, self.place = kind, name, advice, place

    def __str__(self) -> str:
        return f"{self.place}: " * bool(self.place) + f"unknown {self.kind} '{self.name}': {self.advice}"


class Stopped(SystemExit):
    """Ctrl-C or SIGTERM ended a job, and its state is saved."""

    def __init__(self, signal: int, advice: str) -> None:
        super().__init__(advice)
        self.signal, self.advice = signal, advice


def unknown(kind: str, name: object, options: Iterable[str]) -> VmflError:
    """The error for a name that is not among `options`, with the nearest one if any is near."""
    known = sorted(options)
    near = get_close_matches(str(name).lower(), known, n=1)
    hint = f"did you mean '{near[0]}'?" if near else f"choose from {', '.join(known)}" if known else "there are none"
    return UnknownName(kind, str(name), hint)


def brief(error: BaseException) -> str:
    """One line about an exception, whether ours or from a user's code."""
    line = next(iter(str(error).strip().splitlines()), "")
    return line if isinstance(error, VmflError) else f"{type(error).__name__}: {line}"
