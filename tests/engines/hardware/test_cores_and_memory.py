import os
import sys

import pytest

from chatui.engines.hardware import cores_and_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def describe(files, cpus=range(64)):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(cores_and_memory, "SYSTEM_ROOT", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus))

    return describe


QUOTAS = {
    "version 2": {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "250000 100000"},
    "on a parent": {
        "proc/self/cgroup": "0::/jobs/one",
        "sys/fs/cgroup/jobs/cpu.max": "250000 100000",
        "sys/fs/cgroup/jobs/one/cpu.max": "max 100000",
    },
    "version 1": {
        "proc/self/cgroup": "4:memory:/\n3:cpu,cpuacct:/docker/abc",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "250000",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    },
}


@pytest.mark.parametrize("kind", QUOTAS)
def test_case_13_threads_follow_the_quota_unless_the_user_chooses(machine, kind):
    machine(QUOTAS[kind])
    assert (cores_and_memory.compute_threads(), cores_and_memory.compute_threads(7)) == (2, 7)


def test_case_13_threads_follow_the_affinity(machine):
    machine({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, cpus=[3, 9])
    assert cores_and_memory.compute_threads() == 2


def test_a_quota_below_one_core_still_gets_a_thread(machine):
    machine({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"})
    assert cores_and_memory.compute_threads() == 1


def test_hyperthreads_of_one_core_count_once(machine):
    siblings = {
        f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)
    }
    machine(siblings, cpus=range(8))
    assert cores_and_memory.compute_threads() == 4


def test_memory_is_the_containers_limit_less_what_cannot_be_reclaimed(machine):
    machine(
        {
            "proc/self/cgroup": "0::/",
            "sys/fs/cgroup/memory.max": "1000",
            "sys/fs/cgroup/memory.current": "900",
            "sys/fs/cgroup/memory.stat": "anon 600\nactive_file 100\ninactive_file 200",
        }
    )
    assert cores_and_memory.available_memory() == 400
