"""Large weights are mapped from temporary files, and few of their pages stay resident."""

import errno
import tempfile
import time

import numpy as np
import onnx_ir as ir
import pytest

from compiler.graph import spilling
from compiler.graph.spilling import releasing_spilled_pages, spill, spill_constants

ARRAYS = [
    np.arange(300_001).astype(np.int8),
    np.ones(5, np.float32),
    np.random.default_rng(0).random((300, 400), np.float32).T,
    np.arange(100_000),
]


@pytest.fixture(autouse=True)
def small_models_too(monkeypatch):
    monkeypatch.setattr(spilling, "_MIN_TOTAL_BYTES", 500_000)


def test_large_tensors_come_back_equal_and_aligned():
    spilled = spill([*map(ir.Tensor, ARRAYS)])
    assert list(spilled) == [0, 2]
    for index, array in spilled.items():
        np.testing.assert_array_equal(array, ARRAYS[index], strict=True)
        assert array.ctypes.data % 64 == 0 and not array.flags.writeable
    assert not spill([ir.Tensor(ARRAYS[0])])


def test_nothing_is_spilled_into_a_full_folder(monkeypatch):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", fail)
    assert not spill([*map(ir.Tensor, ARRAYS)])


def test_constants_are_spilled_once_and_broadcast_ones_never():
    arrays = np.ones(200_000, np.float32), np.broadcast_to(np.float32(2), (900, 900))
    values = [ir.val(f"w{i}", const_value=ir.Tensor(array)) for i, array in enumerate(arrays)]
    graph = ir.Graph([], [], nodes=[], initializers=values)
    spill_constants(graph)
    first = [value.const_value.raw for value in values]
    assert first[0] is not arrays[0] and first[1] is arrays[1]
    spill_constants(graph)
    assert values[0].const_value.raw is first[0]


def test_pages_that_were_read_are_released_and_can_be_read_again(monkeypatch):
    monkeypatch.setattr(spilling, "_MAX_RESIDENT_BYTES", 4 << 20)
    (array,) = spill([ir.Tensor(np.ones(32 << 20, np.uint8))]).values()
    with releasing_spilled_pages():
        before, deadline = spilling._mapped_bytes(), time.monotonic() + 30
        assert array.all()
        while spilling._mapped_bytes() > before + (16 << 20):
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert array.all()
