"""What a package records of a GPU variant."""

import json
import pickle

import pytest

from sdk import PackageError
from sdk.package.reading import Package
from tests.sdk.gpu.fakes import PLAN, gpu_variant, install
from tests.sdk.helpers import members_of, rezip, variant, with_manifest, write


@pytest.fixture
def path(tmp_path):
    built = [gpu_variant(), gpu_variant("cuda:sm_90"), variant()]
    return write(tmp_path / "m.sight", variants=built)


def test_the_plan_and_the_members_come_back(path):
    with Package(path) as package:
        opencl, cuda, cpu = package.manifest.variants
        assert package.read({cuda.gpu_binary})[cuda.gpu_binary].tobytes() == b"sm_90"
    assert opencl.gpu == PLAN and list(opencl.gpu.kernels) == ["b", "a"]
    assert (opencl.gpu_binary, cpu.gpu) == (None, None)
    assert opencl.weights == cuda.weights == cpu.weights
    assert pickle.loads(pickle.dumps(package.manifest)) == package.manifest


def test_only_a_gpu_variant_needs_the_newer_runtime(path, tmp_path):
    for each, needed in ((path, 2), (write(tmp_path / "cpu.sight"), 1)):
        with Package(each) as package:
            assert package.manifest.versions.runtime_functions == needed


@pytest.mark.parametrize("member", ["0/kernels.cl", "1/kernels.cubin"])
def test_device_members_are_checked(path, member):
    members = members_of(path)
    members[f"variants/{member}"] = members[f"variants/{member}"].upper()
    with Package(rezip(path, members)) as package, pytest.raises(PackageError, match="damaged"):
        package.read(())


@pytest.mark.parametrize(
    "edit",
    [
        lambda entry: entry.update(gpu_source=None),
        lambda entry: entry.update(gpu_weights="elsewhere"),
        lambda entry: entry.update(gpu=[]),
        lambda entry: entry["gpu"].update(kernels={"a": 0}),
        lambda entry: entry["gpu"].update(kernels={"a\0b": 1}),
        lambda entry: entry["gpu"].update(segments=1 << 40),
        lambda entry: entry["gpu"].update(host_inputs=["other"]),
        lambda entry: entry["gpu"].pop("backend"),
    ],
)
def test_a_malformed_plan_is_refused(path, edit):
    with pytest.raises(PackageError, match="malformed"):
        Package(with_manifest(path, path, lambda manifest: edit(manifest["variants"][0])))


def test_inspect_shows_what_runs_where(path, command, monkeypatch):
    install(monkeypatch)
    text = command("inspect", path).out
    for line in (
        "cuda:sm_90: has no device: no cuda driver",
        "GPU: cuda, sm_90, fp32",
        "steps on the device: 3, kernels: 2",
        "steps on the host: top_k 2",
        "uploads: 1, downloads: 2",
    ):
        assert line in text
    variants = json.loads(command("inspect", path, "--json").out)["variants"]
    assert [each["chosen"] for each in variants] == [False, False, True]
    assert variants[1]["gpu"]["host_steps"] == {"top_k": 2}
