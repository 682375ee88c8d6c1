"""The shapes that a user gives for a module's inputs, and examples of them."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from compiler.errors import CompileError

Shapes = Mapping[str, Sequence[int | str]]

# torch.export takes a size of 1 for a fixed one.
_BATCH = 2


def checked_shape(name: str, shape: Any) -> list[int | str]:
    def is_size(size: Any) -> bool:
        return (
            size.isidentifier()
            if isinstance(size, str)
            else isinstance(size, Integral) and int(size) > 0
        )

    if isinstance(shape, Sequence) and not isinstance(shape, str):
        sizes = [int(s) if isinstance(s, str) and s.isdecimal() else s for s in shape]
        if all(map(is_size, sizes)):
            return [size if isinstance(size, str) else int(size) for size in sizes]
    raise CompileError(
        f"The shape {shape!r} for {name!r} must be a list of positive whole numbers, and of names "
        "such as N for sizes that vary."
    )


def example_sizes(shapes: Shapes, sides: tuple[int, int]) -> tuple[tuple[int, ...], ...]:
    chosen: dict[str, int] = {}
    for shape in shapes.values():
        unused = list(sides)
        for axis, size in enumerate(shape):
            if isinstance(size, str) and size not in chosen:
                if axis == 0:
                    is_height = len(shape) == 3 and shape[2] == 3 and isinstance(shape[1], str)
                    chosen[size] = unused.pop(0) if is_height else _BATCH
                elif axis == 1 and len(shape) == 4 and shape[3] not in (1, 3):
                    chosen[size] = 3
                else:
                    chosen[size] = unused.pop(0) if unused else sides[0]
    return tuple(
        tuple(chosen[size] if isinstance(size, str) else size for size in shape)
        for shape in shapes.values()
    )
