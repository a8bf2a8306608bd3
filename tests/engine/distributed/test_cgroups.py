import pytest

from autopar.engine.distributed import resources
from autopar.engine.distributed.cgroups import core_limits
from autopar.engine.distributed.launch import Launch


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        ("0::/job/step", {"job/step/cpu.max": "max 100000", "job/cpu.max": "250000 100000"}, [2]),
        ("0::/", {"cpu.max": "50000 100000"}, [1]),
        (
            "2:cpu,cpuacct:/box",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            [3],
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_quotas_of_both_versions(tmp_path, line, files, cores):
    contents = {"proc/self/cgroup": line} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(core_limits(tmp_path)) == cores


@pytest.mark.parametrize(
    ("quotas", "ranks", "cores"), [([], 4, 16), ([9, 12], 1, 9), ([9], 4, 2), ([1], 4, 1)]
)
def test_ranks_share_the_quota_and_not_the_hosts_cores(monkeypatch, quotas, ranks, cores):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: set(range(64)), raising=False)
    monkeypatch.setattr(resources, "core_limits", lambda: quotas)
    monkeypatch.setattr(resources, "LAUNCH", Launch(0, ranks, ranks))
    assert resources.own_cores.__wrapped__() == cores
