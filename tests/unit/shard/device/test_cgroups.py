"""Tests reading cgroup limits, from files as the kernel's cgroup v1 and v2 documentation has them."""

from layerline_shard.device.cgroups import Cgroups

MIB = 1 << 20


def cgroups(root, membership, files):
    for name, text in {
        "proc/self/cgroup": membership,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return Cgroups(root)


def test_v2_in_a_container_does_not_count_page_cache(tmp_path):
    stat = f"anon {200 * MIB}\nfile {500 * MIB}\nshmem {MIB}\ninactive_anon {200 * MIB}"
    found = cgroups(
        tmp_path, "0::/", {"memory.max": 768 * MIB, "memory.stat": stat, "cpu.max": "150000 100000"}
    )
    assert (found.memory().limit, found.memory().used, found.cpu().cores) == (768 * MIB, 201 * MIB, 1.5)


def test_v2_takes_the_tightest_ancestor(tmp_path):
    files = {
        "a/memory.max": 900 * MIB,
        "a/memory.stat": f"anon {800 * MIB}",
        "a/cpu.max": "50000 100000",
        "a/b/memory.max": 500 * MIB,
        "a/b/memory.stat": f"anon {100 * MIB}",
        "a/b/cpu.max": "max 100000",
    }
    found = cgroups(tmp_path, "0::/a/b", files)
    assert (found.memory().limit, found.cpu().cores) == (900 * MIB, 0.5)


def test_v1_where_the_container_sees_its_own_cgroup_as_the_root(tmp_path):
    files = {
        "memory/memory.limit_in_bytes": 600 * MIB,
        "memory/memory.stat": f"rss 5\nshmem 7\ntotal_cache 999\ntotal_rss {150 * MIB}\ntotal_shmem 7",
        "cpu/cpu.cfs_quota_us": 200000,
        "cpu/cpu.cfs_period_us": 100000,
    }
    found = cgroups(tmp_path, "4:memory:/kubepods/pod1/c\n2:cpu,cpuacct:/kubepods/pod1/c\n0::/", files)
    assert (found.memory().limit, found.memory().used, found.cpu().cores) == (600 * MIB, 150 * MIB + 7, 2)


def test_a_request_counts_as_a_limit_on_the_containers_own_cgroup(tmp_path):
    files = {
        "pod/memory.max": 900 * MIB,
        "pod/memory.stat": f"anon {300 * MIB}",
        "pod/own/memory.max": "max",
        "pod/own/memory.stat": f"anon {100 * MIB}",
    }
    found = cgroups(tmp_path, "0::/pod/own", files)
    own, outer = found.memory(request=400 * MIB), found.memory(request=800 * MIB)
    assert (own.folder.name, own.limit, own.used) == ("own", 400 * MIB, 100 * MIB)
    assert (outer.folder.name, outer.limit) == ("pod", 900 * MIB)


def test_no_limits(tmp_path):
    files = {"memory.max": "max", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
    found = cgroups(tmp_path, "1:cpu:/\n0::/", files)
    assert (found.memory(), found.cpu()) == (None, None)
    assert Cgroups(tmp_path / "no such system").memory() is None
