import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from chatui.engines.hardware import cores_and_memory, cpu_topology, system_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def describe(files, cpus=range(64)):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(system_files, "SYSTEM_ROOT", tmp_path)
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


def per_cpu(name, values):
    return {f"sys/devices/system/cpu/cpu{cpu}/{name}": str(value) for cpu, value in enumerate(values)}


TWO_SOCKETS = per_cpu("topology/physical_package_id", [0] * 24 + [1] * 24)
TOPOLOGIES = {
    "Intel, 6 + 8": (14, {"sys/devices/cpu_atom/cpus": "6-13"}, 6),
    "Intel, 2 + 8": (10, {"sys/devices/cpu_atom/cpus": "2-9"}, 10),
    "Arm, 4 little + 4 big": (8, per_cpu("cpu_capacity", [414] * 4 + [1024] * 4), 4),
    "Arm, 10 middle + 10 big": (20, per_cpu("cpu_capacity", [718] * 10 + [1024] * 10), 20),
    "two sockets": (48, TWO_SOCKETS | {"sys/devices/system/node/has_cpu": "0-1"}, 24),
    "two sockets in name, with one memory": (48, TWO_SOCKETS | {"sys/devices/system/node/has_cpu": "0"}, 48),
    "128 cores": (128, {}, 64),
}


@pytest.mark.parametrize("kind", TOPOLOGIES)
def test_threads_are_for_the_fast_cores_of_one_socket(machine, kind):
    cpus, files, threads = TOPOLOGIES[kind]
    machine(files, cpus=range(cpus))
    assert cores_and_memory.compute_threads() == threads


@pytest.mark.parametrize(("threads", "changes"), [(24, [set(range(24)), set(range(48))]), (48, [])])
def test_threads_start_on_that_socket_unless_the_user_asks_for_more(machine, monkeypatch, threads, changes):
    machine(TOPOLOGIES["two sockets"][1], cpus=range(48))
    seen = []
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: seen.append(cpus))
    with cpu_topology.on_compute_cores(threads):
        assert seen == changes[:1]
    assert seen == changes


@pytest.mark.parametrize(
    ("tiers", "threads"),
    [
        ({"Performance": 8, "Efficiency": 2}, 8),
        ({"Super": 6, "Performance": 12}, 18),
        ({"Super": 2, "Performance": 4, "Efficiency": 6}, 6),
        ({}, 4),
    ],
)
def test_a_mac_uses_every_tier_but_the_efficiency_cores(machine, monkeypatch, tiers, threads):
    lines = ["hw.physicalcpu: 4", f"hw.nperflevels: {len(tiers)}"]
    for level, (name, cores) in enumerate(tiers.items()):
        lines += [f"hw.perflevel{level}.physicalcpu: {cores}", f"hw.perflevel{level}.name: {name}"]
    machine({})
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout="\n".join(lines)))
    assert cores_and_memory.compute_threads() == threads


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
