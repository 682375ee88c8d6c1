"""How a graph states sizes that are known only at run time. Passes write them, lowering reads them.

Every dimension of every value is a ``Dim``. A symbol is *bound* by the first place, in graph order,
whose shape has it as a whole dimension: a graph's input, a loop body's input or a node's output.
Three operators of our own connect symbols and tensors:

``Sizes``      No inputs. A small integer or bool tensor whose elements are ``sizes_of`` its output.
``ReadSizes``  A small integer or bool tensor in, the same numbers out, limited to ``LARGEST_SIZE``
               either way. ``sizes_of`` its output are new symbols, which it binds.
``Require``    No inputs or outputs. Fails the call unless its ``Requirement`` holds.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from compiler.dims import Dim, Shape, canonical

DOMAIN = "sightpack"
LARGEST_SIZE = 2**40
# The keys of a value's and a node's `meta`.
SIZES, REQUIREMENT = "sizes", "requirement"
# The rank that the source states for a value. A hint for where inference has a choice.
DECLARED_RANK = "declared rank"
# The exporter's name, or None, for each dimension of an input. Equal names hint at equal sizes.
EXPORTED_NAMES = "exported names"


@dataclass(frozen=True)
class Requirement:
    condition: Dim
    # Says what is wrong, in a whole sentence. Each "{}" stands for one of at most four `values`.
    message: str
    values: tuple[Dim, ...] = ()


class _Dimension(ir.SymbolicDim):
    """Tells our expressions from the names that exporters give, which prove nothing."""

    __slots__ = ("dim",)

    def __init__(self, dim: Dim) -> None:
        super().__init__(str(dim))
        self.dim = dim


def as_ir_shape(dims: Iterable[Dim]) -> ir.Shape:
    return ir.Shape([_as_ir_dim(canonical(dim)) for dim in dims])


@lru_cache(maxsize=1 << 14)
def _as_ir_dim(dim: Dim) -> int | ir.SymbolicDim:
    return dim if isinstance(dim, int) else _Dimension(dim)


def known_shape(value: ir.Value) -> Shape | None:
    """The value's dimensions, or None unless every one is an int or an expression of ours."""
    if value.shape is None or not all(isinstance(dim, int | _Dimension) for dim in value.shape):
        return None
    return tuple(dim.dim if isinstance(dim, _Dimension) else dim for dim in value.shape)


def sizes_of(value: ir.Value | None) -> NDArray[Any] | None:
    """The elements, as an object array of dimensions, where they are constants or expressions."""
    if value is None:
        return None
    if value.const_value is None:
        sizes: NDArray[Any] | None = value.meta.get(SIZES)
        return sizes
    array = np.asarray(value.const_value.numpy())
    return array.astype(np.int64).astype(object) if array.dtype.kind in "iub" else None
