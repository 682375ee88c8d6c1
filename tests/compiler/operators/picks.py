"""Random operators that pick elements by index, by value or by position in an image."""

import numpy as np

from tests.compiler.operators.draws import any_axis, any_shape, between, chance, pick

_END = 2**63 - 1
_NUMBERS = (np.float32, np.float32, np.float64, np.int32, np.int64)


def strided(g, array):
    """An input that reaches the operator with its axes in any order in memory."""
    order = g.rng.permutation(array.ndim)
    if array.ndim < 2 or chance(g, 0.4):
        return g.feed(array)
    return g.Transpose(g.feed(array.transpose(order)), perm=np.argsort(order).tolist())


def _data(g, shape, dtypes=(*_NUMBERS, np.uint8, bool), kinds=50):
    """Whole numbers, so that many are equal."""
    dtype = pick(g, *dtypes)
    low = -kinds // 2 if np.dtype(dtype).kind in "if" else 0
    return g.rng.integers(low, 2 if np.dtype(dtype) == bool else low + kinds, shape).astype(dtype)


def _given(g, array):
    return strided(g, array) if chance(g, 0.7) else array


def _element_indices(g, shape, axis):
    sizes = [pick(g, size, size, between(g, 1, size)) for size in shape]
    sizes[axis] = between(g, 1, 9)
    narrow = [pick(g, size, 1) for size in sizes] if chance(g, 0.5) else sizes
    indices = g.rng.integers(-shape[axis], shape[axis], narrow).astype(pick(g, np.int32, np.int64))
    return (_given(g, indices) if narrow == sizes else g.Expand(g.feed(indices), sizes)), sizes


def _tuples(g, sizes, count):
    return g.rng.integers(-np.array(sizes), sizes, (*count, len(sizes)))


def gather_elements(g):
    shape = any_shape(g)
    axis = any_axis(g, shape)
    indices, _ = _element_indices(g, shape, axis)
    return g.GatherElements(strided(g, _data(g, shape)), indices, axis=axis)


def gather_nd(g):
    shape = any_shape(g)
    batch = between(g, 0, len(shape) - 1)
    sizes = shape[batch : between(g, batch + 1, len(shape))]
    indices = _given(g, _tuples(g, sizes, (*shape[:batch], *pick(g, (), (1,), (19,), (2, 3)))))
    return g.GatherND(strided(g, _data(g, shape)), indices, batch_dims=batch)


def _scatter(g, op_type, shape, indices, sizes, **attributes):
    reduction = pick(g, "none", "none", "add", "mul", "max", "min")
    data = _data(g, shape, _NUMBERS if reduction != "none" else (*_NUMBERS, np.uint8, bool), 6)
    updates = strided(g, _data(g, sizes, [data.dtype.type], 6))
    start = strided(g, data) if chance(g, 0.7) else g.Expand(g.feed(data.flat[0]), shape)
    return g.op(op_type, start, indices, updates, reduction=reduction, **attributes)


def scatter_elements(g):
    shape = any_shape(g)
    axis = any_axis(g, shape)
    return _scatter(g, "ScatterElements", shape, *_element_indices(g, shape, axis), axis=axis)


def scatter_nd(g):
    shape = any_shape(g)
    depth, count = between(g, 1, len(shape)), pick(g, (), (1,), (9,), (2, 3))
    indices = _given(g, _tuples(g, shape[:depth], count))
    return _scatter(g, "ScatterND", shape, indices, (*count, *shape[depth:]))


def top_k(g):
    shape = any_shape(g)
    axis = any_axis(g, shape)
    shape[axis] = pick(g, shape[axis], 40, 300)
    data = _data(g, shape, _NUMBERS, pick(g, 4, 1000))
    if data.dtype.kind == "f":
        data *= g.rng.choice([-0.37, 0.37], shape)
    k = [pick(g, 1, shape[axis], between(g, 1, shape[axis]))]
    results = g.TopK(strided(g, data), k, axis=axis, largest=between(g, 0, 1), outputs=2)
    return pick(g, results, results, results[:1], results[1:])


def series(g):
    shape, dtype = any_shape(g), pick(g, *_NUMBERS)
    flags = {"exclusive": between(g, 0, 1), "reverse": between(g, 0, 1)}
    return g.CumSum(strided(g, _data(g, shape, [dtype])), any_axis(g, shape), **flags)


def _image(g, sizes):
    channels = pick(g, 1, 3, 8, 20, 64, 150)
    return g.rng.uniform(-2, 2, (between(g, 1, 2), channels, *sizes)).astype(np.float32)


def roi_align(g):
    image, count = _image(g, (between(g, 1, 14), between(g, 1, 14))), between(g, 1, 9)
    scale = pick(g, 1.0, 0.25, 0.3)
    corners = np.sort(g.rng.uniform(-4, 18, (count, 2, 2)), axis=1).reshape(count, 4) / scale
    corners = pick(g, corners, corners.round(), corners * 9 - 40)
    return g.RoiAlign(
        strided(g, image),
        strided(g, corners.astype(np.float32)),
        _given(g, g.rng.integers(0, len(image), count)),
        coordinate_transformation_mode=pick(g, "half_pixel", "output_half_pixel"),
        mode=pick(g, "avg", "avg", "max"),
        output_height=between(g, 1, 7),
        output_width=between(g, 1, 7),
        sampling_ratio=pick(g, 0, 0, 1, 2, 3),
        spatial_scale=scale,
    )


def grid_sample(g):
    axes = pick(g, 2, 2, 3)
    image = _image(g, [between(g, 2, 8) for _ in range(axes)])
    shape = (len(image), *(between(g, 1, 6) for _ in range(axes)), axes)
    grid = g.rng.uniform(-1, 1, shape) * pick(g, 1, 1.3, 6)
    grid = pick(g, grid, (grid * 4).round() / 4)
    return g.GridSample(
        strided(g, image),
        strided(g, grid.astype(np.float32)),
        mode=pick(g, "nearest", "linear", "cubic" if axes == 2 else "linear"),
        padding_mode=pick(g, "zeros", "border", "reflection"),
        align_corners=between(g, 0, 1),
    )


def pool_indices(g):
    axes = between(g, 1, 3)
    image = _image(g, [between(g, 5, 9) for _ in range(axes)]).round()
    window = [between(g, 1, 3) for _ in range(axes)]
    results = g.MaxPool(
        strided(g, image),
        kernel_shape=window,
        strides=[between(g, 1, 3) for _ in window],
        dilations=[between(g, 1, 2) for _ in window],
        pads=[between(g, 0, size // 2) for size in window * 2],
        ceil_mode=between(g, 0, 1),
        storage_order=between(g, 0, 1),
        outputs=2,
    )
    return pick(g, results, results[1:])


def nonzero(g):
    data = _data(g, any_shape(g), (np.float32, np.int32, np.int64, np.uint8, bool), pick(g, 1, 3))
    return g.NonZero(strided(g, data))


def unique(g):
    shape = any_shape(g)[:3]
    axis = {"axis": any_axis(g, shape)} if chance(g, 0.6) else {}
    data = _data(g, shape, (np.float32, np.float64, np.int64, np.int8), pick(g, 2, 2, 9, 100))
    results = g.Unique(strided(g, data), sorted=between(g, 0, 1), outputs=4, **axis)
    return pick(g, results, results, results[:1], results[2:])


def suppression(g):
    batch, classes, count = between(g, 1, 2), pick(g, 1, 3, 40), pick(g, 1, 7, 60, 500)
    centred = between(g, 0, 1)
    starts, sizes = g.rng.uniform(0, 12, (2, batch, count, 2))
    boxes = np.concatenate([starts, sizes - 1 if centred else starts + sizes - 4], axis=2)
    # Whole coordinates give overlaps that equal the threshold, and boxes without area.
    boxes = pick(g, boxes, boxes.round(), boxes.round() * 0.1).astype(np.float32)
    scores = g.rng.uniform(-1, 1, (batch, classes, count)).round(pick(g, 1, 6)).astype(np.float32)
    limits = [
        np.array([pick(g, _END, _END, 20, 3, 0, -1)]),
        np.array(pick(g, 0, 0.2, 0.25, 0.5, 0.5, 1), np.float32),
        np.array([pick(g, -0.5, 0, 0.3, 2)], np.float32),
    ]
    given = [_given(g, limit) for limit in limits[: pick(g, 1, 2, 3, 3, 3)]]
    operands = strided(g, boxes), strided(g, scores), *given
    return g.NonMaxSuppression(*operands, center_point_box=centred)


def run_time_sizes(g):
    dtype, delta = pick(g, *_NUMBERS, np.int16), pick(g, 1, 3, -2)
    bounds = np.array([between(g, -9, 9), between(g, -60, 60), delta], dtype)
    bounds = bounds * dtype(0.25) if bounds.dtype.kind == "f" else bounds
    k = g.feed([between(g, 0, 30)])
    return [g.Range(*map(g.feed, bounds)), *g.TopK(g.input(3, 30), k, outputs=2)]


CASES = [gather_elements, gather_nd, scatter_elements, scatter_nd, top_k, series]
CASES += [roi_align, grid_sample, pool_indices, nonzero, unique, suppression, run_time_sizes]
