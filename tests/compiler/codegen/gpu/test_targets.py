"""Naming GPU targets, and verifying their variants."""

import json
import platform

import numpy as np
import pytest

from compiler import CompileError, compile_model
from compiler.devices import resolve_targets
from compiler.errors import VerificationError
from compiler.graph import elementwise
from sdk import load_model
from sdk.base.compare import relative_error
from sdk.package.reading import Package
from tests.compiler.test_targets import small_model
from tests.support.gpu import require_cuda_compiler
from tests.support.graphs import Graph, mismatches, run_onnxruntime


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16"}, "'fp16' is for GPUs. Add a target such as --target cuda:sm_90"),
        ({"target": "opencl", "precision": "int8"}, "'int8' is for CPUs, and opencl is a GPU"),
        ({"target": "cuda:sm_61"}, "start at sm_75. For an sm_61 GPU, use --target opencl"),
        ({"target": "cuda:0"}, "no target 'cuda:0'. Choose from: .*cuda:sm_XX"),
        ({"target": "opencl+mips"}, "no target 'opencl.mips'. Choose from: .*opencl.aarch64"),
        ({"target": "opencl", "tune": 5}, "Tuning is for CPU targets"),
    ],
)
def test_a_request_that_cannot_be_met_says_what_to_do(tmp_path, options, message):
    with pytest.raises(CompileError, match=message):
        compile_model(small_model().model(), tmp_path / "m.sight", **options)
    assert not list(tmp_path.iterdir())


def test_a_gpu_target_can_name_its_host():
    targets = resolve_targets(["opencl+aarch64", "cuda+x86-64", "cuda:sm_90+aarch64"])
    assert [(each.name, each.architecture, each.gpu.architecture) for each in targets] == [
        ("opencl+aarch64", "aarch64", None),
        ("cuda:sm_75+x86-64", "x86_64", "sm_75"),
        ("cuda:sm_90+aarch64", "aarch64", "sm_90"),
    ]


def test_cuda_variants_hold_machine_code_and_ptx_and_share_their_weights(command, tmp_path):
    require_cuda_compiler()
    source, package = small_model().save(tmp_path / "m.onnx"), tmp_path / "m.sight"
    names = ["cuda:sm_75", "cuda:sm_90", "jetson-orin"]
    done = command("compile", source, "-o", package, *(f"--target={name}" for name in names))
    assert "jetson-orin does not run here: run `sightpack check`" in done.err
    with Package(package) as opened:
        variants = opened.manifest.variants
        members = {name: bytes(data) for name, data in opened.read(opened.manifest.members).items()}
    assert [(v.architecture, v.gpu.architecture) for v in variants] == [
        (platform.machine(), "sm_75"),
        (platform.machine(), "sm_90"),
        ("aarch64", "sm_87"),
    ]
    assert len({variant.weights for variant in variants}) == 1
    for variant in variants:
        assert members[variant.gpu_binary].startswith(b"\x7fELF")
        assert f".target {variant.gpu.architecture}".encode() in members[variant.gpu_source]
    elf_machine_of_aarch64 = (183).to_bytes(2, "little")
    assert members[variants[2].code][18:20] == elf_machine_of_aarch64


@pytest.mark.usefixtures("opencl")
def test_fp16_loosens_the_check_of_its_own_variant_alone(command, tmp_path):
    package = tmp_path / "m.sight"
    compile_model(small_model().model(), package, ["opencl", "cpu"], precision="fp16")
    cpu, gpu = (
        json.loads(command("check", package, "--json", "--device", device).out)
        for device in ("cpu", "opencl")
    )
    assert (cpu["ok"], cpu["tolerance"], gpu["ok"], gpu["tolerance"]) == (True, 1e-4, True, 2e-2)
    assert 1e-5 < max(gpu["relative_errors"].values()) < 3e-3


@pytest.mark.usefixtures("opencl")
def test_a_fault_in_a_gpu_kernel_is_traced_to_its_node(tmp_path, monkeypatch):
    right = elementwise.FORMULAS["Tanh"]

    def wrong_on_gpus(site, x):
        return right(site, x) * (1.01 if site.kernel.target.gpu else 1.0)

    monkeypatch.setitem(elementwise.FORMULAS, "Tanh", wrong_on_gpus)
    g = Graph()
    g.output(g.Softmax(g.Tanh(g.Conv(g.input(1, 5, 6, 7), g.weights(9, 5, 3, 3)), name="bent")))
    with pytest.raises(VerificationError, match=r"\(opencl\) disagrees.*diverges is Tanh.*'bent'"):
        compile_model(g.model(), tmp_path / "m.sight", ["cpu", "opencl"])


@pytest.mark.usefixtures("opencl")
def test_a_model_that_arrives_quantized_runs_its_layers_on_the_gpu(tmp_path):
    g = Graph()
    step, zero = np.float32(0.03), np.uint8(128)
    x = g.DequantizeLinear(g.QuantizeLinear(g.input(1, 8, 9, 9), step, zero), step, zero)
    weights = g.DequantizeLinear(g.weights(8, 8, 3, 3, low=-99, high=99, dtype=np.int8), 0.01)
    g.output(g.Conv(x, weights))
    said = []
    package = compile_model(g.model(), tmp_path / "m.sight", "opencl", progress=said.append)
    assert "GPUs have no integer kernels" in "".join(said)
    with Package(package) as opened:
        assert opened.manifest.variants[0].gpu.host_steps == {}
    with load_model(package) as model:
        assert not mismatches(g.model(), model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))


def magnifying_model():
    """The first layer takes the small difference of large inputs, which fp16 cannot hold."""
    g = Graph()
    x = g.Add(g.input(6, 16), 3000.0)
    weights = g.rng.uniform(-1, 1, (16, 16))
    x = g.MatMul(x, np.float32(np.concatenate([weights[:8], -weights[:8]])))
    for _ in range(3):
        x = g.MatMul(g.Tanh(x), g.weights(16, 16, low=-0.3, high=0.3))
    return g.output(x)


@pytest.mark.usefixtures("opencl")
def test_first_layers_that_fp16_would_spoil_stay_in_fp32(tmp_path):
    g, said = magnifying_model(), []
    (expected,) = run_onnxruntime(g.model(), g.feeds).values()

    def error(**options):
        package = tmp_path / "m.sight"
        compile_model(g.model(), package, "opencl", precision="fp16", **options)
        with load_model(package) as model:
            return relative_error(*model.run(g.feeds).values(), expected)

    assert error(verify=False) > 0.1
    assert 1e-4 < error(progress=said.append) < 1e-2
    assert [line.split("] ")[1] for line in said if "Trying" in line] == [
        "Trying fp16 in the last 4 of 4 layers",
        "Trying fp16 in the last 3 of 4 layers",
    ]


@pytest.mark.usefixtures("opencl")
@pytest.mark.parametrize("groups", [1, 5])
def test_the_cpu_rounds_as_a_gpu_does(tmp_path, groups):
    g, said = Graph(), []
    g.output(g.Tanh(g.Conv(g.input(1, 5, 6, 7), g.weights(20, 5 // groups, 3, 3), group=groups)))
    compile_model(g.model(), tmp_path / "m.sight", "opencl", precision="fp16", progress=said.append)
    on_cpu, on_gpu = (float(line.split()[2]) for line in said if "Relative error" in line)
    assert on_cpu == pytest.approx(on_gpu, rel=0.05) and on_cpu > 1e-4
