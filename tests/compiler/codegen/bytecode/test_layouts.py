"""A channels-last export costs no more than a channels-first one."""

import pytest

from compiler import compile_model
from compiler.kernels.builder import KernelBuilder
from tests.support.graphs import Graph

TO_FIRST, TO_LAST = [0, 3, 1, 2], [0, 2, 3, 1]
# The kernels for profiling and for loading.
NOT_IN_A_CALL = "tick", "multiply_adds", "_pack_weights", "loading_plan"


def network(channels_last):
    """With channels last, each window operator sits between two transposes, as from tf2onnx."""
    g = Graph()
    channel_axis = 3 if channels_last else 1

    def window(op_type, x, *operands, **attributes):
        x = g.Transpose(x, perm=TO_FIRST) if channels_last else x
        y = g.op(op_type, x, *operands, **attributes)
        return g.Transpose(y, perm=TO_LAST) if channels_last else y

    def block(x, *filters, **attributes):
        y = window("Conv", x, g.weights(*filters, low=-0.3, high=0.3), **attributes)
        y = g.Add(y, g.weights(filters[0]) if channels_last else g.weights(filters[0], 1, 1))
        return g.Mul(y, g.Sigmoid(y))

    x = g.input(1, 16, 16, 3) if channels_last else g.input(1, 3, 16, 16)
    margins = [0, 0, 0, 0, 0, 1, 1, 0] if channels_last else [0, 0, 0, 0, 0, 0, 1, 1]
    stem = block(g.Pad(x, margins), 16, 3, 3, 3, strides=[2, 2])
    kept, worked = g.Split(stem, axis=channel_axis, num_outputs=2, outputs=2)
    worked = g.Add(worked, block(worked, 8, 1, 3, 3, group=8, pads=[1] * 4))
    coarse = window("MaxPool", worked, kernel_shape=[2, 2], strides=[2, 2])
    grown = window("Resize", coarse, None, [1.0, 1.0, 2.0, 2.0])
    head = block(g.Concat(kept, worked, grown, axis=channel_axis), 10, 24, 1, 1)
    pooled = g.ReduceMean(head, [1, 2] if channels_last else [2, 3], keepdims=0)
    return g.output(g.Softmax(pooled))


@pytest.fixture
def count_kernels(monkeypatch, tmp_path):
    finished, finish = [], KernelBuilder.finish

    def counted(builder, *arguments):
        finished.append(builder)
        return finish(builder, *arguments)

    def count(g):
        finished.clear()
        compile_model(g.model(), tmp_path / "m.sight", recipe="raw", progress=None)
        return sum(builder.name not in NOT_IN_A_CALL for builder in finished)

    monkeypatch.setattr(KernelBuilder, "finish", counted)
    return count


def test_both_layouts_need_one_kernel_for_each_heavy_operator(count_kernels):
    first, last = count_kernels(network(False)), count_kernels(network(True))
    # Three convolutions, the pool, the resize, the mean and the softmax, and two copies at most.
    assert 7 <= last <= first <= 9
