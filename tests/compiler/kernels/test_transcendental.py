"""Our own transcendental functions against float64, element by element, over all of float32."""

import math

import numpy as np
import pytest

from tests.compiler.operators.running import compile_and_run, require_target
from tests.support.graphs import Graph


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


# The truth, and the magnitude below which a result may be 0, so as to avoid slow subnormals.
FUNCTIONS = {
    "Exp": (np.exp, 3e-38),
    "Log": (np.log, 0),
    "Sigmoid": (sigmoid, 1e-26),
    "Tanh": (np.tanh, 0),
    "Erf": (np.vectorize(math.erf), 0),
    "Softplus": (lambda x: np.logaddexp(0, x), 3e-38),
    "Mish": (lambda x: x * np.tanh(np.logaddexp(0, x)), 3e-36),
    # Far below 0 its exponent is rounded once more, and only the absolute error is small.
    "SiLU": (lambda x: np.maximum(x, -100) * sigmoid(x), 1e-9),
}
GELU_GATES = {
    "none": lambda x: np.vectorize(math.erfc)(-x / 2**0.5) / 2,
    "tanh": lambda x: sigmoid((8 / math.pi) ** 0.5 * (x + 0.044715 * x**3)),
}
# Eight units in the last place.
RELATIVE_ERROR = 8 * float(np.finfo(np.float32).eps)
SMALLEST = float(np.finfo(np.float32).smallest_subnormal)


def arguments():
    rng = np.random.default_rng(0)
    limits = np.finfo(np.float32)
    ends = [0, SMALLEST, limits.tiny, limits.max, np.inf]
    # Where a formula changes, with the neighbours on both sides.
    seams = np.float32([0.5, 0.5**0.5, 1, 2**0.5, 4, 5.625, 20, 30, 60, 86.5, math.log(limits.max)])
    around = [np.nextafter(seams, np.float32(side)) for side in (0, np.inf)]
    every_magnitude = rng.integers(0, 0x7F800000, 50_000, np.uint32).view(np.float32)
    usual = [rng.uniform(0, limit, 50_000) for limit in (2, 10, 100)]
    sizes = np.concatenate([ends, seams, *around, every_magnitude, *usual], dtype=np.float32)
    return np.concatenate([sizes, -sizes, [np.nan]], dtype=np.float32)


@pytest.fixture(scope="module", params=["cpu", "x86-64-v2"], ids=["host", "without FMA"])
def results(request, tmp_path_factory):
    if request.param != "cpu":
        require_target(request.param)
    g = Graph()
    x = g.feed(arguments())
    g.output(*(g.op(name, x, name=name) for name in FUNCTIONS if name != "SiLU"))
    other = g.feed(arguments())
    g.output(g.Mul(other, g.Sigmoid(other), name="SiLU"))
    g.output(*(g.Gelu(x, approximate=form, name=f"Gelu {form}") for form in GELU_GATES))
    return compile_and_run(g.model(), g.feeds, tmp_path_factory.mktemp("functions"), request.param)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_result_is_within_a_few_units_in_the_last_place(results, name):
    function, negligible = FUNCTIONS[name]
    x = arguments()
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.float64)).astype(np.float32)
    close = np.isclose(results[name], expected, RELATIVE_ERROR, negligible or SMALLEST, True)
    assert close.all(), np.stack([x, results[name], expected], axis=1)[~close][:10]


@pytest.mark.parametrize("form", GELU_GATES)
def test_gelu_is_as_close_but_for_an_absolute_error_in_its_negative_tail(results, form):
    x, actual = arguments().astype(np.float64), results[f"Gelu {form}"]
    with np.errstate(all="ignore"):
        expected = x * GELU_GATES[form](x)
    # The definitions themselves lose the tail in float32, where they add 1 to nearly -1.
    absolute = np.where((x < -0.5) & (x > -6), 7e-7, np.where(x < -1, 1e-8, SMALLEST))
    close = np.isclose(actual, expected, 2 * RELATIVE_ERROR, absolute, True)
    assert close.all(), np.stack([x, actual, expected], axis=1)[~close][:10]
    # Far below 0 the error must not grow with x.
    assert not actual[(x < -11) & np.isfinite(x)].any()
