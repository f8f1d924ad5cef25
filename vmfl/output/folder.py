"""A run's or a sweep's folder: creating it, locking it, and replacing its files whole or not at all."""

import io
import itertools
import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout

from vmfl.utils.errors import VmflError, brief
from vmfl.utils.lazy import torch

FORMAT = 1
LOCK = ".lock"


def write_whole(path: Path, content: bytes | memoryview, durable: bool = False) -> None:
    """Readers see the old file or the new one. A `durable` one also survives a power cut."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_yaml(path: Path, settings: Mapping[str, Any]) -> None:
    write_whole(
        path, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120).encode()
    )


def write_tensors(path: Path, value: Any, durable: bool = False) -> None:
    torch.save(value, buffer := io.BytesIO())
    write_whole(path, buffer.getbuffer(), durable)


def refuse_if_used(path: Path) -> None:
    if path.is_file():
        raise VmflError(f"{path} is a file, not a folder")
    if path.exists() and any(child.name != LOCK and not child.name.endswith(".partial") for child in path.iterdir()):
        raise VmflError(f"{path} already exists: continue it with `vmfl resume {path}`, or choose another --out")


def new_folder(out: Path | None, label: str) -> Path:
    """`out`, or a fresh folder under runs/."""
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
        return out
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        path = Path("runs") / f"{label}-{stamp}{f'-{number}' if number > 1 else ''}"
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return path


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system releases the lock however the process ends."""
    lock = FileLock(path / LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise VmflError(f"{path} is being written by another process") from None
    try:
        yield
    finally:
        lock.release()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def locked(self) -> Iterator[Self]:
        with locked(self.path):
            yield self

    def create(self, settings: Mapping[str, Any], **summary: Any) -> None:
        self.path.mkdir(exist_ok=True)
        self.update(format=FORMAT, status="pending", **summary)
        write_yaml(self.path / "config.yaml", settings)

    def summary(self) -> dict[str, Any]:
        path = self.path / "summary.json"
        try:
            summary = json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise VmflError(f"{path} is damaged ({brief(error)})") from None
        if not isinstance(summary, dict):
            raise VmflError(f"{path} is damaged")
        if summary.get("format", FORMAT) > FORMAT:
            raise VmflError(f"{self.path} was written by a newer vmfl (format {summary['format']}): upgrade to read it")
        return summary

    def update(self, **entries: Any) -> None:
        text = json.dumps(_without_nan(self.summary() | entries), indent=1, ensure_ascii=False)
        write_whole(self.path / "summary.json", f"{text}\n".encode())

    def has_work(self, rounds: int) -> bool:
        summary = self.summary()
        return summary.get("status") != "diverged" and (summary.get("status"), summary.get("round")) != (
            "finished",
            rounds,
        )

    def extend(self, rounds: int) -> None:
        """Note a new last round, for a run whose turn may not come before its sweep is stopped."""
        settings = yaml.safe_load((self.path / "config.yaml").read_bytes())
        if settings["rounds"] != rounds:
            write_yaml(self.path / "config.yaml", settings | {"rounds": rounds})
            if self.summary().get("status") == "finished":
                self.update(status="stopped")

    def note_failure(self, error: Exception) -> None:
        """Of a run that could not be set up. One that has results keeps its status."""
        if not self.summary().get("round"):
            self.update(status="failed", error=brief(error))

    def checkpoint(self, device: Any) -> dict[str, Any] | None:
        path = self.path / "checkpoint.pt"
        if not path.exists():
            if self.summary().get("round"):
                raise VmflError(f"{path} is missing, and starting again would overwrite the run's results")
            return None
        try:
            saved = torch.load(path, map_location=device, weights_only=True)
            return {key: saved[key] for key in ("state", "diverged", "settings", "hashes", "lengths")}
        except Exception as error:  # zip, pickle and torch each raise their own kinds
            raise VmflError(f"{path} is damaged, or holds more than tensors and numbers") from error


def _without_nan(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
