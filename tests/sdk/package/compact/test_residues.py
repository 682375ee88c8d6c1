"""Residues give the tensor back exactly when every element is known to within one step."""

import numpy as np
import pytest

from sdk.package.compact.residues import Residues


@pytest.mark.parametrize("shape", [(1,), (1, 33, 31, 3), (5, 100)])
def test_one_step_is_undone_and_more_is_noticed(shape):
    random = np.random.default_rng(0)
    stored = random.integers(-128, 128, shape).astype(np.int8)
    near = (stored + random.integers(-1, 2, shape)).clip(-128, 127).astype(np.int8)
    residues = Residues.of(stored)
    assert np.array_equal(residues.recovered(near), stored)
    assert residues.recovered(near[None]) is None
    for steps in (2, 3, 100):
        near.flat[-1] = int(stored.flat[-1]) + (steps if stored.flat[-1] < 0 else -steps)
        assert residues.recovered(near) is None
