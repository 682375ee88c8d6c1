"""Random choices from a graph's own seeded generator."""


def pick(g, *choices):
    return choices[g.rng.integers(len(choices))]


def between(g, low, high):
    return int(g.rng.integers(low, high + 1))


def chance(g, probability):
    return g.rng.random() < probability


def any_shape(g, lowest_rank=1):
    """Up to five axes, one of which may be longer than a vector."""
    shape = [pick(g, 1, 2, 3, 4, 5) for _ in range(between(g, lowest_rank, 5))]
    if shape:
        shape[g.rng.integers(len(shape))] = pick(g, 1, 7, 8, 16, 19, 40, 67)
    return shape


def any_axis(g, shape):
    return between(g, -len(shape), len(shape) - 1)


def some_axes(g, shape):
    axes = g.rng.permutation(len(shape))[: between(g, 1, len(shape))]
    return [int(axis) - pick(g, 0, len(shape)) for axis in axes]


def broadcastable(g, shape):
    return [pick(g, size, size, 1) for size in shape[between(g, 0, len(shape)) :]]
