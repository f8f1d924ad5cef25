"""Write a report's files without touching anyone else's."""

from pathlib import Path

from vmfl.utils.errors import VmflError

MANIFEST = ".vmfl-report"  # the names of the files that the last report wrote here


def write(folder: Path, files: dict[str, bytes]) -> None:
    """Replace the previous report in `folder` with `files`. If another file is in the way, change nothing."""
    manifest = folder / MANIFEST
    try:
        folder.mkdir(parents=True, exist_ok=True)
        present = {path.name for path in folder.iterdir()}
        ours = present.intersection(manifest.read_text("utf-8").splitlines() if MANIFEST in present else [])
        if clashes := sorted(present.intersection(files) - ours):
            raise VmflError(f"{folder / clashes[0]} is not from a report: move it, or choose another folder with --out")
        for name in ours:
            (folder / name).unlink()
        manifest.write_text("\n".join(files), "utf-8")
        for name, content in files.items():
            (folder / name).write_bytes(content)
    except OSError as error:
        raise VmflError(f"cannot write the report to {folder}: {error.strerror}") from error
