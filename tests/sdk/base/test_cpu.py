import pytest

from sdk.base import cgroups, cpu


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


def test_the_baseline_vector_unit_is_found():
    assert {"x86_64": "sse2", "aarch64": "asimd"}[cpu.host_architecture()] in cpu.host_features()


def test_quotas_of_a_version_2_group_and_its_ancestors_count(tmp_path):
    files = {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000", "c/cpu.max": "1 100000"}
    write_files(tmp_path, files)
    assert cgroups.cpu_quotas("0::/a/b\n", tmp_path) == [2.5]


@pytest.mark.parametrize(("quota", "expected"), [("50000", [0.5]), ("-1", [])])
def test_a_version_1_container_sees_its_quota_at_the_root(tmp_path, quota, expected):
    write_files(tmp_path, {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": "100000"})
    assert cgroups.cpu_quotas("5:cpuset:/x\n4:cpu,cpuacct:/docker/1\n", tmp_path) == expected


@pytest.mark.parametrize(("quotas", "cores"), [([], 8), ([16], 8), ([6, 2.5], 2), ([0.2], 1)])
def test_usable_cores_respect_affinity_and_quota(monkeypatch, quotas, cores):
    monkeypatch.setattr(cpu, "allowed_cpus", lambda: list(range(8)))
    monkeypatch.setattr(cgroups, "cpu_quotas", lambda *_: quotas)
    assert cpu.usable_cores() == cores


@pytest.mark.parametrize(
    ("cpuinfo", "expected"),
    [
        ("vendor_id\t: AuthenticAMD\ncpu family\t: 25\n", True),
        ("vendor_id\t: AuthenticAMD\ncpu family\t: 26\n", True),
        ("vendor_id\t: AuthenticAMD\ncpu family\t: 23\n", False),
        ("vendor_id\t: GenuineIntel\ncpu family\t: 25\n", False),
        ("", False),
    ],
)
def test_only_zen_3_and_later_have_separate_adders(monkeypatch, cpuinfo, expected):
    monkeypatch.setattr(cpu, "read_system_file", lambda path: cpuinfo)
    assert cpu.has_separate_adders.__wrapped__() is expected
