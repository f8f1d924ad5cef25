"""A run's or a sweep's folder: creating it, locking it, and replacing its files whole or not at all."""

import errno
import io
import itertools
import json
import math
import os
import time
import zipfile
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
SWEEP_FILE = "sweep.yaml"
_STATUSES = ("pending", "running", "stopped", "finished", "failed", "diverged")
_FIRST_FILES = (LOCK, ".summary.json.partial", ".config.yaml.partial", f".{SWEEP_FILE}.partial")
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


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


def append(path: Path, content: bytes, durable: bool = False) -> None:
    with path.open("ab") as file:
        file.write(content)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def write_yaml(path: Path, settings: Mapping[str, Any]) -> None:
    """PyYAML's C code is many times faster than its Python, and a sweep has a file for each of its runs."""
    style: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "default_flow_style": None, "width": 120}
    write_whole(path, yaml.dump(settings, Dumper=yaml.CSafeDumper, **style).encode())


def read_yaml(path: Path) -> Any:
    """A file that `write_yaml` wrote."""
    return yaml.load(path.read_bytes(), yaml.CSafeLoader)


def write_tensors(path: Path, value: Any, durable: bool = False) -> None:
    callers_choice = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)  # a resume checks the checksums
    try:
        torch.save(value, buffer := io.BytesIO())
    finally:
        torch.serialization.set_crc32_options(callers_choice)
    write_whole(path, buffer.getbuffer(), durable)


def is_unused(path: Path) -> bool:
    """Whether `path` is absent or empty, or holds only what vmfl had written when it was stopped while making it."""
    names = {child.name for child in path.iterdir()}.difference(_FIRST_FILES) if path.exists() else set()
    if names == {"summary.json"} and RunFolder(path).is_ours():
        return RunFolder(path).summary()["status"] == "pending"
    return not names


def refuse_if_used(path: Path) -> None:
    if path.is_file():
        raise VmflError(f"{path} is a file, not a folder")
    if is_unused(path):
        return
    if RunFolder(path).is_ours() or sweep_in(path):
        raise VmflError(f"{path} already exists: continue it with `vmfl resume {path}`, or choose another --out")
    raise VmflError(f"{path} already exists, with files of its own: give --out a new folder, such as {path / 'run'}")


def sweep_in(path: Path) -> dict[str, Any] | None:
    """The content of the sweep.yaml in `path`, if vmfl wrote it. A user's configuration may have that name too."""
    try:
        saved = read_yaml(path / SWEEP_FILE)
        for name, run in saved["runs"].items():
            if Path(name).name != name or name in ("", "..") or not run.keys() >= {"variant", "grid", "config"}:
                return None
        return saved if saved["runs"] and saved["mode"] in ("train", "schedule") else None
    except (FileNotFoundError, NotADirectoryError, yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError):
        return None


def refuse_unless_a_run(path: Path) -> None:
    """vmfl reads and writes only a folder that it made, whatever the files in another one are called."""
    if path.is_dir() and any(path.iterdir()) and is_unused(path):
        raise VmflError(f"{path} was stopped before its settings were saved: run the command that made it again")
    if not RunFolder(path).is_ours():
        found = [name for name in (SWEEP_FILE, "summary.json") if (path / name).is_file()]
        why = f"its {found[0]} is damaged, or is not from vmfl" if found else f"it has no summary.json or {SWEEP_FILE}"
        raise VmflError(f"{path} is not the folder of a run or a sweep: {why}")


def refuse_unless_a_sweeps_runs(path: Path, sweep: Mapping[str, Any]) -> None:
    """`sweep` is the content of the sweep.yaml in `path`. A run that has not started may have no folder yet."""
    for name in sweep["runs"]:
        if not is_unused(path / name):
            refuse_unless_a_run(path / name)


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
    """The system releases the lock however the process ends, except on some network file systems."""
    lock = FileLock(path / LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise VmflError(
            f"{path} is being written by another process. If you are sure that none is running, on any machine, a "
            f"killed job has left its lock behind, as happens on NFS and Lustre: delete {path / LOCK} (in a sweep, "
            f"each run's folder has one too) and try again"
        ) from None
    except (OSError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
            raise
        raise VmflError(
            f"{path} is on a file system without locks, so two jobs could write to it at once: use a folder on another "
            "disk, or have this one mounted with locks (Lustre: `flock`; NFS: a running lock service)"
        ) from None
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

    def is_ours(self) -> bool:
        """Whether vmfl made this folder. The summary is the first file that it writes, and its entries tell."""
        try:
            summary = json.loads((self.path / "summary.json").read_bytes())
            known = summary["status"] in _STATUSES and summary["mode"] in ("train", "schedule")
            return known and isinstance(summary["format"], int)
        except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
            return False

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
        if summary.get("status") == "finished":
            return summary.get("round") != rounds and not summary.get("ended_early")
        return summary.get("status") != "diverged"

    def model(self, task: str, round: int | None = None) -> Path:
        """The file of a task's final model, or of the copy that `save_every` keeps of a round."""
        return self.path / "models" / ("" if round is None else f"round-{round}") / f"{task}.pt"

    def extend(self, rounds: int) -> None:
        """Note a new last round, for a run whose turn may not come before its sweep is stopped."""
        settings = read_yaml(self.path / "config.yaml")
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
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load does not look at the checksums
                    raise zipfile.BadZipFile("a block fails its checksum")
            saved = {"checksums": {}, "columns": None} | torch.load(
                path, map_location=device, weights_only=True
            )  # not every one has them
            entries = "state", "diverged", "settings", "hashes", "lengths", "checksums", "columns"
            return {key: saved[key] for key in entries}
        except Exception as error:  # zip, pickle and torch each raise their own kinds
            raise VmflError(
                f"{path} is damaged, or holds more than tensors and numbers: put back a copy of it, or repeat the run "
                f"with `vmfl {self.summary().get('mode', 'train')} {self.path / 'config.yaml'}`"
            ) from error


def _without_nan(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
