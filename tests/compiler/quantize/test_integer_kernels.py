"""Models that arrive quantized, and through them the integer kernels."""

import functools
import operator
from dataclasses import replace

import numpy as np
import pytest
from tvm import tirx

from compiler import compile_model, targets
from compiler.codegen import library
from compiler.kernels.cpu import quantize
from compiler.kernels.cpu.integer_dot import chain_lengths, choose_dot
from compiler.kernels.expressions import cast, lanes_of
from compiler.lowering.context import Lowering
from sdk import load_model
from sdk.package.reading import Package
from tests.compiler.operators.running import require_target
from tests.compiler.quantize.layers import (
    exact_answers,
    integer_layers,
    layers_for_special_kernels,
    quantized_network,
    random_bytes,
)
from tests.support.graphs import Graph, mismatches, run_onnxruntime

TARGETS = ("x86-64-v2", "x86-64-v3", "x86-64-v4", "x86-64-v4-vnni")


def compile_and_count(g, folder, **options):
    """The outputs, and how many layers ran on the integer kernels."""
    package = compile_model(g.model(), folder / "m.sight", recipe="raw", progress=None, **options)
    with load_model(package, threads=3) as model, Package(package) as opened:
        quantization = opened.manifest.quantization
        return model.run(g.feeds), quantization.integer_layers if quantization else 0


@pytest.fixture
def launched(monkeypatch):
    """The names of the integer layers' kernels, in the order of their launches."""
    names, launch = [], Lowering.launch

    def recorded(lowering, kernel):
        if kernel.name.startswith("integer_"):
            names.append(kernel.name.removeprefix("integer_"))
        launch(lowering, kernel)

    monkeypatch.setattr(Lowering, "launch", recorded)
    return names


def runs(few=4, many=32):
    for seed, target in enumerate(TARGETS):
        yield pytest.param(target, seed, few, seed % 2 == 0)
        for is_dynamic in (False, True):
            yield pytest.param(
                target, 10 + seed + 10 * is_dynamic, many, is_dynamic, marks=pytest.mark.full
            )


@pytest.mark.parametrize(("target", "seed", "count", "is_dynamic"), list(runs()))
def test_sums_of_bytes_are_exact(tmp_path, target, seed, count, is_dynamic):
    require_target(target)
    g = integer_layers(seed, count, is_dynamic)
    actual, layers = compile_and_count(g, tmp_path, target=target, verify=False)
    assert layers == count
    assert not mismatches(g.model(), actual, exact_answers(g))


@pytest.mark.parametrize(("target", "seed", "count", "is_dynamic"), list(runs(2, 16)))
def test_winograd_and_depthwise_sums_are_exact(tmp_path, launched, target, seed, count, is_dynamic):
    require_target(target)
    g = layers_for_special_kernels(seed, count, is_dynamic)
    actual, _ = compile_and_count(g, tmp_path, target=target, verify=False)
    assert launched.count("depthwise") == count // 2
    assert launched.count("winograd") == count // 2 or target.endswith("vnni")
    assert not mismatches(g.model(), actual, exact_answers(g))


def test_winograd_is_used_up_to_the_largest_sum_that_it_can_hold(tmp_path, launched):
    require_target("x86-64-v2")
    g = Graph()
    # 114 channels reach 99.8% of the limit.
    for channels in (114, 115):
        x = np.full((1, channels, 12, 12), 255, np.uint8)
        x[..., 6:, :] = random_bytes(g, (1, channels, 6, 12), np.uint8)
        weights = random_bytes(g, (16, channels, 3, 3), np.int8)
        weights[:2] = np.int8([-128, 127]).reshape(2, 1, 1, 1)
        weights[:2, 0, 0, 0] = 1  # Otherwise their common factor would move into the scale.
        g.output(g.ConvInteger(g.feed(x), weights, pads=[1] * 4))
    actual, _ = compile_and_count(g, tmp_path, target="x86-64-v2", verify=False)
    assert launched == ["winograd", "convolution"]
    assert not mismatches(g.model(), actual, exact_answers(g))


def chains_at_the_limit(g, channels, largest_factor):
    """1x1 weights in whose chains those of each sign add up to 128 times the chain's factor."""
    steps = chain_lengths(channels)[0]
    shape = (20, channels // (4 * steps), 2)
    signs = [g.rng.multinomial(128, [1 / steps] * steps, shape) * sign for sign in (1, -1)]
    chains = g.rng.permuted(np.concatenate(signs, -1), axis=-1)
    factors = np.minimum(g.rng.integers(1, largest_factor + 1, shape), 127 // abs(chains).max(-1))
    # Of each step's four channels, the first two are in one chain and the others in the next.
    by_step = (chains * factors[..., None]).reshape(*shape, steps, 2).swapaxes(2, 3)
    return np.int8(by_step.reshape(1, 20, channels, 1))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS[:3])
def test_weights_that_are_taken_for_16_bit_sums_never_saturate_them(tmp_path, target):
    require_target(target)
    g, machine = Graph(), targets.TARGETS[target]
    for channels, largest_factor in ((8, 1), (16, 2), (40, 3), (64, 1), (64, 5)):
        weights = chains_at_the_limit(g, channels, largest_factor)
        dot, _ = choose_dot(machine, weights)
        assert (dot.steps, dot.has_factors) == (chain_lengths(channels)[0], largest_factor > 1)
        beyond = weights.copy()
        beyond[0, -1, -1] += 1 if beyond[0, -1, -1] > 0 else -1
        assert choose_dot(machine, beyond)[0].steps < dot.steps
        for each in (weights[0], beyond[0]):
            # For each filter, one pixel gives its largest sum and another its smallest.
            x = np.uint8(255) * np.concatenate([each > 0, each < 0], 2).transpose(1, 0, 2)
            g.output(g.ConvInteger(g.feed(x[None].copy()), each[..., None]))
    actual, layers = compile_and_count(g, tmp_path, target=target, verify=False)
    assert layers == len(g.outputs)
    assert not mismatches(g.model(), actual, exact_answers(g))


def emulated(result, name, *operands, real=tirx.call_llvm_pure_intrin):
    """An intrinsic, or plain arithmetic in place of one of AVX-512's sums of products."""
    if "avx512" not in name:
        return real(result, name, *operands)
    *total, inputs, weights = operands
    dtype, lanes = result.split("x")
    depth = lanes_of(inputs) // int(lanes)
    for part in range(depth):
        picked = list(range(part, lanes_of(inputs), depth))
        a, b = (cast(tirx.Shuffle([each], picked), "int64") for each in (inputs, weights))
        total.append(a * b)
    return cast(functools.reduce(operator.add, (cast(each, "int64") for each in total)), dtype)


@pytest.mark.parametrize(
    "emulates",
    [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.full)],
)
@pytest.mark.parametrize("target", TARGETS[2:])
def test_avx512_kernels_compile_and_are_exact_in_emulation(
    tmp_path, monkeypatch, launched, target, emulates
):
    g = layers_for_special_kernels(seed=1, count=4 if emulates else 0)
    x = g.input(1, 40, 9, 9, dtype=np.uint8, low=0, high=256)
    g.output(g.ConvInteger(x, random_bytes(g, (40, 1, 3, 3), np.int8), group=40))
    x = g.input(1, 64, 56, 56, dtype=np.uint8, low=0, high=256)
    g.output(g.ConvInteger(x, random_bytes(g, (64, 64, 3, 3), np.int8)))
    g.output(g.ConvInteger(x, chains_at_the_limit(g, 64, 3)[0, ..., None]))
    if emulates:
        host = targets.TARGETS[TARGETS[0]]
        machine = replace(targets.TARGETS[target], cpu_features=host.cpu_features)
        monkeypatch.setitem(targets.TARGETS, target, machine)
        monkeypatch.setattr(library, "llvm_target", lambda _, real=library.llvm_target: real(host))
        monkeypatch.setattr(tirx, "call_llvm_pure_intrin", emulated)
        monkeypatch.setattr(quantize, "_pack_x86", lambda _, whole: cast(whole, "uint8"))
        require_target(host.name)
        actual, _ = compile_and_count(g, tmp_path, target=target, verify=False)
        assert not mismatches(g.model(), actual, exact_answers(g))
    else:
        compile_model(g.model(), tmp_path / "m.sight", target, "raw", verify=False, progress=None)
    assert set(launched) == {"convolution", "winograd", "depthwise"}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_qdq_model_runs_on_them_and_verifies(tmp_path, command, dtype):
    g = quantized_network(dtype)
    actual, layers = compile_and_count(g, tmp_path)
    assert layers == 3
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds))
    assert command("check", tmp_path / "m.sight").status == 0
    assert "Layers in int8: 3, as the source" in command("inspect", tmp_path / "m.sight").out


def test_layers_that_bytes_cannot_hold_stay_in_float(tmp_path):
    g = Graph()
    pixels = g.Cast(g.input(1, 8, 5, 5, dtype=np.uint8, low=0, high=256), to=1)
    whole = np.float32(g.rng.integers(-100, 100, (4, 8, 1, 1)))
    too_wide = g.Clip(g.Round(g.Mul(pixels, 1.5)), 0.0, 256.0)
    sources = too_wide, g.Add(pixels, 0.5), g.Add(pixels, 1.0), g.Clip(pixels, 0.5, 9.0)
    g.output(*(g.Conv(source, whole) for source in sources), g.Conv(pixels, g.weights(4, 8, 1, 1)))
    actual, layers = compile_and_count(g, tmp_path)
    assert layers == 0
    assert not mismatches(g.model(), actual, run_onnxruntime(g.model(), g.feeds))
