"""The stored input and answer are small, and `check` still sees one wrong element."""

import numpy as np
import pytest

from compiler.verification import compaction
from compiler.verification.compaction import compact_answer, input_patterns
from sdk.package.compact.sketch import error_against
from sdk.package.reading import Package
from sdk.package.tensor_files import encode
from sdk.runtime.executor import Executor
from tests.support.gpu import require_opencl
from tests.support.graphs import Graph


def stored_bytes(path):
    with Package(path) as package:
        members = package.manifest.members
    return sum(member.size for name, member in members.items() if name.startswith("reference/"))


@pytest.mark.slow
def test_check_sees_one_wrong_element_of_large_outputs(build, tmp_path, command, monkeypatch):
    g = Graph()
    total = g.Add(g.input(2, 3, 300, 300), g.input(2, 1, 300, 300), name="total")
    build(g.output(total, g.Greater(total, 0.5, name="mask")), recipe="raw")
    assert stored_bytes(tmp_path / "m.sight") < 150_000
    assert command("check", tmp_path / "m.sight").status == 0
    run = Executor.run
    for name, change in [("total", lambda value: value + 3e-4), ("mask", np.logical_not)]:

        def run_wrongly(executor, inputs, name=name, change=change):
            outputs = run(executor, inputs)
            outputs[name][1, 2, 299, 17] = change(outputs[name][1, 2, 299, 17])
            return outputs

        monkeypatch.setattr(Executor, "run", run_wrongly)
        assert command("check", tmp_path / "m.sight").status == 1


@pytest.mark.slow
def test_a_likeness_is_stored_only_if_the_model_detects_in_it(build, tmp_path, monkeypatch):
    """The detector needs contrast, which the smallest likeness has lost."""
    g = Graph()
    x = g.input(1, 3, 96, 96)
    smooth = g.AveragePool(x, kernel_shape=[5, 5], pads=[2] * 4)
    blurred = g.AveragePool(smooth, kernel_shape=[5, 5], pads=[2] * 4)
    scores = g.Reshape(g.ReduceMax(g.Abs(g.Sub(smooth, blurred))), [1])
    found = g.Greater(scores, 0.1)
    boxes = g.Compress(np.float32([[1, 2, 9, 9]]), found, axis=0, name="boxes")
    g.output(boxes, g.Compress(np.int64([1]), found), g.Compress(scores, found))
    monkeypatch.setattr(compaction, "_INPUT_BYTES", (1 << 10, 32 << 10))
    build(g, recipe="torchvision-detection")
    assert 20_000 < stored_bytes(tmp_path / "m.sight") < 40_000
    with Package(tmp_path / "m.sight") as package:
        assert package.read_reference().outputs["boxes"].tolist() == [[1, 2, 9, 9]]


def test_small_tensors_stay_whole_beside_large_ones():
    tensors = {"boxes": np.ones((300, 6), np.float32), "masks": np.ones((9, 99, 99), np.float32)}
    assert compact_answer(tensors, tensors, 1e-4)["boxes"] is tensors["boxes"]
    assert list(next(input_patterns(tensors))) == ["masks"]
    assert not list(input_patterns({"boxes": tensors["boxes"]}))


def test_a_sketch_grows_until_rounding_errors_hide_no_fault():
    random = np.random.default_rng(0)
    expected = random.uniform(-1, 1, 400_000).astype(np.float32)
    actual = expected + np.float32(random.normal(0, 2.5e-6, expected.size))
    exact, noisy = (
        compact_answer({"y": expected}, {"y": y}, 1e-4)["y"] for y in (expected, actual)
    )
    assert noisy.sums.size == 4 * exact.sums.size
    assert error_against(actual, noisy) <= 1e-4
    actual[5] += 1.3e-4
    assert error_against(actual, noisy) > 1e-4


@pytest.mark.parametrize("is_verified", [False, True])
def test_errors_near_a_loose_tolerance_hide_no_lone_fault(is_verified):
    """They are those of fp16, on the variant that was verified or on another."""
    random = np.random.default_rng(0)
    expected = random.uniform(-1, 1, 1_000_000).astype(np.float32)
    noisy = expected + np.float32(random.uniform(-0.0199, 0.0199, expected.size))
    actual, tolerance = (noisy, 0.02) if is_verified else (expected, 1e-4)
    sketch = compact_answer({"y": expected}, {"y": actual}, tolerance, {"y": 0.02})["y"]
    assert len(encode(sketch)) < 300_000
    assert error_against(expected, sketch) == 0
    assert error_against(noisy, sketch) <= 0.02
    for place, fault in enumerate([0.041, -0.041, 0.06, -0.12]):
        wrong = noisy.copy()
        wrong[place] = expected[place] + fault
        assert error_against(wrong, sketch) > 0.02


def test_levels_get_coarser_or_are_left_out_to_fit(monkeypatch):
    monkeypatch.setattr(compaction, "_LEVEL_BYTES", 10_000)
    noise = np.random.default_rng(0).uniform(-1, 1, 100_000).astype(np.float32)
    answer = {"faint": noise * 0.03, "noise": noise}
    answer["faint"][0] = 1
    sketches = compact_answer(answer, answer, 0.02)
    assert [each.step for each in sketches.values()] == [0.08, 0]


@pytest.mark.slow
def test_check_sees_one_wrong_element_in_fp16(build, tmp_path, command, monkeypatch):
    require_opencl()
    g = Graph()
    y = g.Conv(g.input(1, 8, 200, 200), g.weights(16, 8, 1, 1), name="y")
    build(g.output(y), recipe="raw", target=["cpu", "opencl"], precision="fp16")
    arguments = "check", tmp_path / "m.sight", "--device", "opencl"
    assert command(*arguments).status == command(*arguments[:2], "--device", "cpu").status == 0
    run, random = Executor.run, np.random.default_rng(0)
    for fault, status in [(0, 0), (0.06, 1)]:

        def run_roughly(executor, inputs, fault=fault):
            y = run(executor, inputs)["y"]
            errors = random.uniform(-0.015, 0.015, y.shape)
            errors[0, 3, 77, 5] += fault
            return {"y": np.float32(y + errors * abs(y).max())}

        monkeypatch.setattr(Executor, "run", run_roughly)
        assert command(*arguments).status == status
