"""vmfl writes only to folders that it made, and a resume neither garbles nor trusts what has changed in them."""

import csv
import errno
import io
import os
import shutil
import sys
import zipfile

import pytest
import yaml
from same import assert_same_run
from torch.utils import serialization

import vmfl
from vmfl.output import folder as folders
from vmfl.policies import POLICIES

LOGS = ("metrics.csv", "selections.csv")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "more",
    [{}, {"summary.json": '{"status": "finished"}'}, {"summary.json": "[]"}, {"sweep.yaml": "mode: train\nruns: 3\n"}],
)
def test_a_project_folder_is_left_alone(small, tmp_path, more):
    (project := tmp_path / "project").mkdir()
    for name, text in ({"config.yaml": yaml.safe_dump(small), "metrics.csv": "epoch\n1\n"} | more).items():
        (project / name).write_text(text)
    before = contents(project)
    for start in (vmfl.train, vmfl.sweep):
        with pytest.raises(vmfl.VmflError, match="a new folder") as refusal:
            start(small, out=project)
        assert "vmfl resume" not in str(refusal.value)
    with pytest.raises(vmfl.VmflError, match="not the folder of a run"):
        vmfl.resume(project)
    assert contents(project) == before


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_folders_name_need_not_be_utf8(small, tmp_path):
    out = tmp_path / os.fsdecode("café".encode("latin-1"))
    assert vmfl.train(small, {"rounds": 1}, out=out, quiet=True).status == "finished"


def test_a_sweep_does_not_write_to_a_folder_that_took_a_runs_place(small, tmp_path):
    sweep = vmfl.sweep(small, {"rounds": 1}, out=tmp_path / "sweep", quiet=True)
    (sweep.runs[0].folder / "summary.json").unlink()
    before = contents(sweep.folder)
    with pytest.raises(vmfl.VmflError, match="not the folder of a run"):
        vmfl.resume(sweep.folder, rounds=2)
    assert contents(sweep.folder) == before


@pytest.mark.parametrize(("seeds", "written"), [(0, 0), (0, 1), (0, 2), (2, 0), (2, 1), (2, 2), (2, 4)])
@pytest.mark.slow(every=2)
def test_after_a_stop_while_the_folder_is_made(small, tmp_path, monkeypatch, seeds, written):
    """Whichever of the two commands the user tries, it works or names the other, which works."""
    out, calls, replace = tmp_path / "out", iter(range(99)), os.replace

    def start():
        options = {"out": out, "quiet": True}
        return vmfl.sweep(small, seeds=seeds, **options) if seeds else vmfl.train(small, **options)

    def stopping(*paths):
        if next(calls) == written:
            raise KeyboardInterrupt
        replace(*paths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", stopping)
        start()
    if written < (1 if seeds else 2):
        with pytest.raises(vmfl.VmflError, match="run the command that made it again"):
            vmfl.resume(out)
        result = start()
    elif seeds:  # either command finishes a sweep
        assert vmfl.resume(shutil.copytree(out, tmp_path / "copy"), quiet=True).runs[1].status == "finished"
        result = start()
    else:
        with pytest.raises(vmfl.VmflError, match="vmfl resume"):
            start()
        result = vmfl.resume(out, quiet=True)
    assert {run.status for run in (result.runs if seeds else [result])} == {"finished"}


def saved_again(text, encoding="utf-8", decimal=".", **dialect):
    rows = [[cell.replace(".", decimal) for cell in row] for row in csv.reader(text.splitlines())]
    csv.writer(file := io.StringIO(), **dialect).writerows(rows)
    return file.getvalue().encode(encoding)


RESAVED = {
    "crlf": saved_again,
    "cr": lambda text: saved_again(text, lineterminator="\r"),
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "quoted": lambda text: saved_again(text, quoting=csv.QUOTE_ALL),
    "semicolons": lambda text: saved_again(text, decimal=",", delimiter=";"),
    "utf-16 with tabs": lambda text: saved_again(text, "utf-16", delimiter="\t"),
    "no last line end": lambda text: text[:-1].encode(),
    "after a kill": lambda text: saved_again(text + "4" + text.splitlines()[-1][1:]) + b"5,0.",
}


@pytest.mark.parametrize("how", RESAVED)
@pytest.mark.slow(every=2)
def test_logs_that_were_saved_again(train, how):
    folder = train({"rounds": 3}).folder
    before = {name: (folder / name).read_bytes() for name in LOGS}
    for name in LOGS:
        (folder / name).write_bytes(RESAVED[how](before[name].decode()))
    assert_same_run(vmfl.resume(folder, rounds=6, quiet=True), train())
    assert all((folder / name).read_bytes().startswith(before[name]) for name in LOGS)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.slow(every=2)
def test_the_checkpoint_knows_how_many_selections_there_were(train, policy):
    settings = {"policy": policy, "rounds": 3, "devices.dropout": 0.3, "devices.availability": 0.5}
    log = train(settings).folder / "selections.csv"
    log.write_bytes(saved_again(before := log.read_text()))
    vmfl.resume(log.parent, rounds=4, quiet=True)
    assert log.read_text().startswith(before)


def test_logs_with_awkward_task_names(train, small):
    config = small | {"tasks": dict.fromkeys(['=é, "b"; 1.5', "NA"], small["tasks"]["a"])}
    folder = train({"rounds": 3}, config).folder
    for name in LOGS:
        (folder / name).write_bytes(saved_again((folder / name).read_text("utf-8"), delimiter=";"))
    assert_same_run(vmfl.resume(folder, rounds=6, quiet=True), train(None, config))


EDITS = {
    "a row removed": lambda lines: lines[:2] + lines[3:],
    "a row repeated": lambda lines: lines[:2] + lines[1:],
    "sorted": lambda lines: lines[:1] + lines[:0:-1],
    "a column added": lambda lines: [f"x,{line}" for line in lines],
    "a note added": lambda lines: [*lines, "my note\n"],
    "a block zeroed": lambda lines: [*lines[:2], lines[2][:2] + "\0" * 4 + lines[2][6:], *lines[3:]],
    "cut short": lambda lines: [*lines[:-1], lines[-1][:-2]],
    "emptied": lambda lines: [],
}


@pytest.mark.parametrize("name", LOGS)
def test_logs_that_were_edited_are_refused_and_kept(train, name):
    log = train({"rounds": 3}).folder / name
    lines = log.read_text().splitlines(keepends=True)
    for edit in EDITS.values():
        log.write_text("".join(edit(lines)))
        before = contents(log.parent)
        with pytest.raises(vmfl.VmflError, match=f"{name} is not as the run left it"):
            vmfl.resume(log.parent, rounds=6, quiet=True)
        assert contents(log.parent) == before


def test_one_flipped_bit_in_a_checkpoint(train):
    path = train({"rounds": 3}).folder / "checkpoint.pt"
    with zipfile.ZipFile(path) as archive:
        tensor = max((archive.read(name) for name in archive.namelist() if "/data/" in name), key=len)
    damaged = bytearray(path.read_bytes())
    damaged[damaged.index(tensor)] ^= 1
    path.write_bytes(damaged)
    before = contents(path.parent)
    with pytest.raises(vmfl.VmflError, match=r"checkpoint\.pt is damaged"):
        vmfl.resume(path.parent, rounds=6, quiet=True)
    assert contents(path.parent) == before


def test_a_checkpoint_has_checksums_though_torch_was_told_to_skip_them(train):
    with serialization.config.patch({"save.compute_crc32": False}):
        folder = train({"rounds": 3}).folder
    assert vmfl.resume(folder, rounds=4, quiet=True).status == "finished"


def test_a_held_lock_says_which_file_to_delete(tmp_path):
    with folders.locked(tmp_path), pytest.raises(vmfl.VmflError, match=r"delete .*\.lock"), folders.locked(tmp_path):
        pass


@pytest.mark.parametrize("error", [OSError(errno.ENOLCK, "No locks available"), NotImplementedError()])
def test_a_file_system_without_locks(train, monkeypatch, error):
    def refusing(self):
        raise error

    monkeypatch.setattr(folders.FileLock, "acquire", refusing)
    with pytest.raises(vmfl.VmflError, match=r"without locks.*another disk"):
        train()


def test_a_task_whose_name_needs_quotes_is_logged_and_resumed(small, train):
    name = '=a, "b" 5%d'
    result = train({"rounds": 2}, small | {"tasks": {name: small["tasks"]["a"]}})
    selections = vmfl.resume(result.folder, {"rounds": 3}, quiet=True).selections
    assert selections["task"].tolist() == [name] * 12 and selections["samples"].gt(0).all()
