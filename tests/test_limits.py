import pytest

from vmfl.experiment import limits
from vmfl.utils import memory


def test_the_tightest_cgroup_above_the_process_bounds_its_memory(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/job/step/task\n")
    for group, limit in (("job", 3 * 2**20), ("job/step", 8 * 2**20), ("job/step/task", "max")):
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
        (tmp_path / group / "memory.stat").write_text(f"anon {2**20}\nfile {2**20}\nshmem 0\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUP", tmp_path / "own")
    limits.require(2 * 2**20, "this")
    with pytest.raises(ValueError, match="that would need about 3 MiB of memory, and 2 MiB is free"):
        limits.require(3 * 2**20, "that")
