"""Recovering 8-bit and 16-bit weights from their float32 values."""

import numpy as np
import pytest

from compiler.lowering.narrowing import narrow_form


def widened(form, shape):
    codes = form.codes
    if codes.dtype == np.uint16:
        codes = (codes.astype(np.uint32) << 16).view(np.float32)
    return ((codes.astype(np.float32) - form.zeros[:, None]) * form.scales[:, None]).reshape(shape)


def per_channel(random, shape, axis):
    sizes = [size if at == axis else 1 for at, size in enumerate(shape)]
    return np.float32(random.choice([-1, 1], sizes) * 10 ** random.uniform(-8, 3, sizes))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("dtype", [np.uint8, np.float16])
def test_scaled_weights_are_recovered_along_any_axis(seed, dtype):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(8, 30, random.integers(3, 5)).tolist())
    axis = seed % len(shape)
    if dtype is np.uint8:
        codes = random.integers(0, 256, shape) - random.choice([0, 97, 128, 255])
    else:
        codes = random.standard_normal(shape).astype(np.float16)
    # Pruning leaves rows that say little about their scale.
    weights = np.float32(codes) * (random.random(shape) < random.choice([0.02, 0.5, 1]))
    for _ in range(3):
        weights = weights * per_channel(random, shape, axis)
    form = narrow_form(weights, may_round=True)
    assert form.codes.itemsize <= np.dtype(dtype).itemsize
    np.testing.assert_allclose(widened(form, shape), weights, rtol=1e-6, atol=0)
    assert narrow_form(weights, may_round=False) is None


def test_halves_and_brain_floats_are_exact():
    numbers = np.random.default_rng(0).standard_normal(1000).astype(np.float32)
    numbers[:3] = -np.inf, -0.0, 1e-7
    brain = ((numbers * 1e30).view(np.uint32) >> 16 << 16).view(np.float32)
    for weights in (numbers.astype(np.float16).astype(np.float32), brain):
        form = narrow_form(weights, may_round=False)
        assert form.codes.itemsize == 2
        assert widened(form, weights.shape).tobytes() == weights.tobytes()


@pytest.mark.parametrize("odd_one", [0.123456, np.nan, 300.0001])
def test_one_number_that_does_not_fit_keeps_float32(odd_one):
    weights = np.random.default_rng(0).integers(-127, 128, (700, 100)) * np.float32(0.37)
    weights = weights.astype(np.float32)
    assert narrow_form(weights, may_round=True).codes.dtype == np.uint8
    weights[-1, -1] = odd_one
    assert narrow_form(weights, may_round=True) is None


def test_whole_numbers_are_never_rounded():
    weights = np.zeros((40, 40), np.float32)
    weights[:, :2] = 8_000_000, 4_000_001
    form = narrow_form(weights, may_round=True)
    assert form is None or np.array_equal(widened(form, weights.shape), weights)


def test_subnormal_weights_are_rounded_only_beside_ordinary_ones():
    codes = np.float32(np.random.default_rng(0).integers(-127, 128, (40, 40)))
    weights = codes * np.float32(1e-40)
    assert narrow_form(weights, may_round=True) is None
    weights[1:] = codes[1:] * np.float32(0.37)
    np.testing.assert_allclose(
        widened(narrow_form(weights, may_round=True), weights.shape), weights, 1e-6, 1.2e-38
    )
