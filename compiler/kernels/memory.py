"""What a kernel reads and writes: registers, flat memory and strided tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from compiler.kernels.expressions import Expr, Index, as_index, cast, constant, lanes_of, splat

Emit = Callable[[tirx.Stmt], None]


@dataclass(frozen=True)
class Register:
    """A mutable variable in a kernel. LLVM keeps it in a machine register."""

    emit: Emit
    buffer: tirx.Buffer
    # TVM stores a vector of bools as bits and loads it as bytes, so they are kept as uint8.
    is_bool: bool

    def get(self) -> Expr:
        value = tirx.BufferLoad(self.buffer, [0])
        return cast(value, "bool") if self.is_bool else value

    def set(self, value: Expr | int) -> None:
        stored = cast(value, "uint8") if self.is_bool else as_index(value)
        self.emit(tirx.BufferStore(self.buffer, stored, [0]))


@dataclass(frozen=True)
class Memory:
    """A flat array of elements of one type. A bool takes one byte, as in numpy."""

    emit: Emit
    buffer: tirx.Buffer
    dtype: str
    # Whether this is a kernel's output, and so is prefetched for writing.
    is_output: bool = False

    def load(self, offset: Index, lanes: int = 1, step: Index = 1) -> Expr:
        """Load a vector whose lanes lie ``step`` elements apart."""
        if isinstance(step, int) and step == 0:
            return splat(self.load(offset), lanes)
        return cast(tirx.BufferLoad(self.buffer, [_lanes_at(offset, lanes, step)]), self.dtype)

    def store(self, offset: Index, value: Expr, step: Index = 1) -> None:
        """Store a vector, with its lanes ``step`` elements apart."""
        stored = cast(value, "uint8") if self.dtype == "bool" else value
        self.emit(tirx.BufferStore(self.buffer, stored, [_lanes_at(offset, lanes_of(value), step)]))

    def address(self, offset: Index) -> Expr:
        return tirx.address_of(tirx.BufferLoad(self.buffer, [as_index(offset)]))

    def prefetch(self, offset: Index) -> None:
        """Prefetch a cache line into L2. This is harmless even at an invalid address.

        A line of the output is taken from the other cores' caches too, or its store would wait.
        """
        second_level, data = 2, 1
        flags = (constant(flag, "int32") for flag in (int(self.is_output), second_level, data))
        call = tirx.call_intrin("void", "tirx.prefetch", self.address(offset), *flags)
        self.emit(tirx.Evaluate(call))


@dataclass(frozen=True)
class Tensor:
    """A `View` as a kernel sees it. Vectors run along ``axis``, which is the last by default."""

    memory: Memory
    offset: Index
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]

    def offset_of(self, index: Sequence[Index]) -> Index:
        offset = self.offset
        for position, stride in zip(index, self.strides, strict=True):
            if not (isinstance(stride, int) and stride == 0):
                offset = offset + position * stride
        return offset

    def load(self, index: Sequence[Index], lanes: int = 1, axis: int = -1) -> Expr:
        """Load a vector at an index. If the index itself holds vectors, this is a gather."""
        if any(lanes_of(position) > 1 for position in index):
            return splat(self.memory.load(self.offset_of(index)), lanes)
        return self.memory.load(self.offset_of(index), lanes, self.strides[axis])

    def store(self, index: Sequence[Index], value: Expr, axis: int = -1) -> None:
        self.memory.store(self.offset_of(index), value, self.strides[axis])


def _lanes_at(offset: Index, lanes: int, step: Index) -> Expr:
    return as_index(offset) if lanes == 1 else tirx.Ramp(as_index(offset), as_index(step), lanes)
