"""A sketch gives the verdict of the whole answer, on seeded faults and on rounding errors."""

import math

import numpy as np
import pytest

from sdk.base.compare import relative_error
from sdk.package.compact.sketch import Sketch

TOLERANCE = 1e-4
# These put 400 elements into a bucket, as for a segmenter of 21 x 520 x 520 at the usual size.
SHAPE, BYTES = (1, 8, 200, 256), 5 << 10


def answer(random, shape=SHAPE):
    return (random.standard_normal(shape) * 10.0 ** random.integers(-6, 6)).astype(np.float32)


def rounded(random, expected, largest):
    """Another machine's answer: heavy-tailed errors, larger in some channels than in others."""
    errors = random.laplace(size=expected.shape) * random.random((expected.shape[1], 1, 1))
    return np.float32(expected + errors * largest * abs(expected).max() / abs(errors).max())


def anywhere(random, shape, count=None):
    return tuple(random.integers(0, size, count) for size in shape)


PLACES = {
    "one element": anywhere,
    "the last element": lambda random, shape: (-1,) * len(shape),
    "a few elements": lambda random, shape: anywhere(random, shape, 20),
    "one channel's border row": lambda random, shape: (0, random.integers(shape[1]), -1),
    "every channel's border row": lambda random, shape: (..., 0, slice(None)),
    "a border column": lambda random, shape: (..., -1),
    "a tile": lambda random, shape: (..., slice(8, 12), slice(4, 8)),
    "a channel": lambda random, shape: (0, random.integers(shape[1])),
    "everything": lambda random, shape: ...,
}


def verdicts(actual, expected, tolerance=TOLERANCE, size=BYTES):
    """Whether the whole answer passes it, and whether the sketch does."""
    errors = relative_error(actual, expected), Sketch.of(expected, size).error(actual)
    return tuple(error <= tolerance for error in errors)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 20))]
)
@pytest.mark.parametrize("place", PLACES)
def test_a_fault_just_above_the_tolerance_is_caught(place, seed):
    random = np.random.default_rng([seed, len(place)])
    expected = answer(random)
    actual = rounded(random, expected, 2e-6)
    assert verdicts(actual, expected) == (True, True)
    fault = random.choice([-1.2, 1.2]) * TOLERANCE * abs(expected).max()
    actual[PLACES[place](random, SHAPE)] += fault
    assert verdicts(actual, expected) == (False, False)


@pytest.mark.parametrize("seed", range(4))
def test_elements_that_change_places_are_caught(seed):
    random = np.random.default_rng(seed)
    expected = answer(random)
    actual, row = expected.copy(), random.integers(SHAPE[2] - 1)
    actual[0, 0, [row, row + 1], 0] = expected[0, 0, [row + 1, row], 0]
    assert verdicts(actual, expected) == (False, False)


@pytest.mark.parametrize("tolerance", [TOLERANCE, 1e-2])
@pytest.mark.parametrize("share", [0.01, 0.1, 0.5, 0.9])
def test_rounding_errors_within_the_tolerance_pass_and_hide_no_large_fault(share, tolerance):
    random = np.random.default_rng(int(share * 100))
    expected = answer(random)
    actual = rounded(random, expected, share * tolerance)
    assert verdicts(actual, expected, tolerance) == (True, True)
    actual[anywhere(random, SHAPE)] += (1.2 + 20 * share) * tolerance * abs(expected).max()
    assert verdicts(actual, expected, tolerance) == (False, False)


@pytest.mark.parametrize("share", [1e-5, 1e-3, 0.1, 1])
def test_a_quantized_output_may_be_a_step_off_in_any_share_of_its_elements(share):
    random = np.random.default_rng(0)
    expected = random.integers(-127, 128, SHAPE).astype(np.float32)
    actual = expected + random.choice([-1, 1], SHAPE) * (random.random(SHAPE) < share)
    assert verdicts(actual, expected, 3.01 / 127, 4 * BYTES) == (True, True)


def test_errors_in_one_of_a_detectors_columns_pass_whatever_the_number_of_buckets():
    random = np.random.default_rng(0)
    expected = random.random((4000, 64)).astype(np.float32)
    actual = expected.copy()
    actual[:, 0] += np.float32(random.uniform(-0.4, 0.4, 4000) * TOLERANCE)
    assert verdicts(actual, expected) == (True, True)


@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool"])
def test_integers_must_be_equal(dtype):
    expected = np.random.default_rng(0).integers(0, 2, (99, 77)).astype(dtype)
    sketch, actual = Sketch.of(expected, BYTES), np.asfortranarray(expected)
    assert sketch.error(actual) == 0
    actual[50, 3] = not actual[50, 3]
    assert sketch.error(actual) == sketch.error(expected.reshape(77, 99)) == math.inf


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_infinities_and_nans_must_be_in_their_places(dtype):
    values = [1, np.nan, np.inf, -np.inf, np.finfo(dtype).max]
    for stored in values:
        expected = np.full(3001, 1e-3, dtype)
        expected[7] = stored
        sketch = Sketch.of(expected, 200)
        for found in values:
            actual = expected.copy()
            actual[7] = found
            assert (sketch.error(actual) <= TOLERANCE) == (found is stored)


def test_against_zeros_the_error_is_absolute():
    actual = np.zeros(5000, np.float32)
    sketch = Sketch.of(actual, 200)
    actual[-1] = 0.25
    assert sketch.error(actual) == 0.25


def test_the_sums_are_those_that_earlier_packages_hold():
    sketch = Sketch.of(np.arange(33, dtype=np.float32), 20)
    assert [*sketch.sample * 32, *sketch.sums * 32] == [15, -72, 12, 2, 38]
