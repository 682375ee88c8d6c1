"""Writes a kernel's TIR from Python: loops, branches, registers and scratch memory.

Kernels state their loops and vectors explicitly, so no TVM pass has to discover them. Static and
dynamic sizes are handled alike: one is a Python int and the other a parameter of the kernel.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import tirx
from tvm.ir import TensorLoad

from compiler.graph.dims import Dim, canonical, estimate
from compiler.kernels import runtime_errors
from compiler.kernels.expressions import (
    Expr,
    Index,
    as_index,
    cast,
    dtype_of,
    element_type,
    minimum,
)
from compiler.kernels.memory import Memory, Register, Tensor
from compiler.kernels.views import Storage, View
from compiler.targets import Target

# Below this many element operations, waking other threads costs more than it saves.
_PARALLEL_WORK = 16_384
# The stack that one scratch buffer may take, and all of them together. A kernel may use 1 MB.
_STACK_BYTES, _ALL_STACK_BYTES = 384 * 1024, 896 * 1024
# `let` leaves index arithmetic visible to TVM, which can then prove signs and alignments.
_TRANSPARENT = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.Var)
_OVERFLOWING = (operator.add, operator.sub, operator.mul)
_ON_STACK = {"disable_lower_builtin": tirx.const(True, "bool")}


@dataclass(frozen=True)
class Address:
    """A tensor argument. It is passed as two values: a byte array, and an element offset in it."""

    storage: Storage
    offset: Dim
    itemsize: int


@dataclass(frozen=True)
class Kernel:
    """A TIR function with the arguments for one call. The thread count is passed before them."""

    name: str
    # None for a function that the SDK provides, which is called by name.
    function: tirx.PrimFunc | None
    arguments: tuple[Address | Dim, ...]
    # The graph nodes that the kernel computes, alone or together with other kernels.
    nodes: tuple[Any, ...] = ()
    writes: frozenset[Storage] = frozenset()


class KernelBuilder:
    """Builds one CPU kernel, statement by statement.

    `bind` each operand, write loops with `parallel`, `loop` and `for_vectors`, and then call
    `finish`. The Python code runs once, at compile time: a ``with`` block emits a loop or a branch.
    """

    def __init__(self, name: str, target: Target) -> None:
        self.name = name
        self.target = target
        self.threads = tirx.Var("threads", "int64")
        self._parameters = [self.threads]
        self._arguments: list[Address | Dim] = []
        self._writes: set[Storage] = set()
        self._sizes: dict[Dim, Index] = {}
        self._declarations: list[tirx.Stmt] = []
        self._blocks: list[list[tirx.Stmt]] = [[]]
        self._in_parallel = False
        self._free_stack = _ALL_STACK_BYTES

    def finish(self, result: Expr | None = None) -> Kernel:
        """Return the finished kernel, which returns ``result`` if that is given."""
        if result is not None:
            self.emit(tirx.Return(result))
        body = _sequence(self._declarations + self._blocks[0])
        function = tirx.PrimFunc(self._parameters, body)
        return Kernel(self.name, function, tuple(self._arguments), writes=frozenset(self._writes))

    def lanes(self, dtype: str) -> int:
        """Return the elements in a vector register. Types under 4 bytes count as 4 bytes."""
        return self.target.vector_bytes // max(int(np.dtype(dtype).itemsize), 4)

    def size(self, dim: Dim) -> Index:
        """Return a static dimension as an int, and make a dynamic one a parameter."""
        dim = canonical(dim)
        if isinstance(dim, int):
            return dim
        if dim not in self._sizes:
            self._sizes[dim] = self.scalar_parameter()
            self._arguments.append(dim)
        return self._sizes[dim]

    def scalar_parameter(self) -> Expr:
        """Add an int64 parameter, for which the caller must pass a value itself."""
        self._parameters.append(tirx.Var("size", "int64"))
        return self._parameters[-1]

    def memory_parameter(self, dtype: str) -> Memory:
        """Add an array parameter, for which the caller must pass a value itself."""
        length = tirx.Var("length", "int64")
        raw = tirx.decl_buffer((length,), "uint8", "bytes", data_alignment=1, layout=None)
        stored = "uint8" if dtype == "bool" else dtype
        alignment = int(np.dtype(stored).itemsize)
        typed = tirx.decl_buffer((length,), stored, "data", data_alignment=alignment, layout=None)
        self._parameters.append(raw)
        self._declarations.append(tirx.DeclBuffer(typed, data=tirx.buffer_data(raw)))
        return Memory(self.emit, typed, dtype)

    def bind(self, view: View) -> Tensor:
        """Make a view an operand. Its address is a parameter, so equal layers share a kernel."""

        def store(statement: tirx.Stmt) -> None:
            self._writes.add(view.storage)
            self.emit(statement)

        memory = replace(self.memory_parameter(view.dtype), emit=store)
        offset = self.scalar_parameter()
        self._arguments.append(Address(view.storage, view.offset, view.itemsize))
        shape = tuple(map(self.size, view.shape))
        return Tensor(memory, offset, shape, tuple(map(self.size, view.strides)))

    def emit(self, statement: tirx.Stmt) -> None:
        self._blocks[-1].append(statement)

    def let(self, value: Any) -> Any:
        """Compute a value once, at this point, and return a variable that holds it."""
        if isinstance(value, int | float):
            return value
        if element_type(value) == "bool":
            return cast(self.let(cast(value, "uint8")), "bool")
        is_index = isinstance(value, _TRANSPARENT) and dtype_of(value) == "int64"
        if not is_index or _floors_by_a_variable(value):
            value = self._opaque(value)
        name = tirx.Var("value", value.ty)
        self.emit(tirx.Bind(name, value))
        return name

    def _opaque(self, value: Expr) -> Expr:
        """Hide a value from TVM's arithmetic analyzer, by passing it through a register.

        The analyzer inlines named values, which takes exponential time on a chain of them and fails
        on some vectors. LLVM still optimizes through the register.
        """
        loaded = value.value if isinstance(value, tirx.Broadcast) else value
        return value if isinstance(loaded, TensorLoad) else self.register(value).get()

    def quotient(self, a: Index, b: Index) -> Index:
        """Divide an index that is not negative, and round down.

        The result is hidden from TVM's analyzer, which would spend minutes on a few of them.
        """
        if isinstance(a, int) and isinstance(b, int):
            return a // b
        return self.let(self._opaque(tirx.truncdiv(as_index(a), b)))

    def wrapping(self, operation: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
        """Return the operation for a model's own numbers, whose integers wrap on overflow.

        TVM tells LLVM that integer arithmetic never overflows, which holds only for indices.
        """

        def apply(a: Expr, b: Expr) -> Expr:
            dtype = element_type(a)
            if operation not in _OVERFLOWING or "int" not in dtype:
                return operation(a, b)
            safe = self._type_without_overflow(dtype, operation is operator.mul)
            return cast(operation(cast(a, safe), cast(b, safe)), dtype)

        return apply

    def _type_without_overflow(self, dtype: str, is_product: bool) -> str:
        """Return a type of twice the width. LLVM narrows the operation again, so this is free."""
        sign = "u" if is_product and dtype.startswith("u") else ""
        return f"{sign}int{2 * np.iinfo(dtype).bits}"

    def register(self, initial: Expr | int) -> Register:
        """Declare a mutable variable."""
        initial = as_index(initial)
        dtype = dtype_of(initial).replace("bool", "uint8")
        buffer = tirx.decl_buffer((1,), dtype, "register", scope="local", layout=None)
        self.emit(tirx.AllocBuffer(buffer, _ON_STACK))
        register = Register(self.emit, buffer, element_type(initial) == "bool")
        register.set(initial)
        return register

    def scratch(self, dtype: str, count: int) -> Memory:
        """Allocate memory for the current thread: on its stack, or if large from TVM's pool."""
        size = count * np.dtype(dtype).itemsize
        # TVM aligns the stack to 16 bytes only, so vectors would straddle cache lines. LLVM aligns
        # an array of vectors to their size.
        lines = tirx.decl_buffer((as_index(-(-size // 64)),), "int32x16", "lines", layout=None)
        fits_stack = size <= min(_STACK_BYTES, self._free_stack)
        self._free_stack -= size if fits_stack else 0
        self.emit(tirx.AllocBuffer(lines, _ON_STACK if fits_stack else {}))
        buffer = tirx.decl_buffer((as_index(count),), dtype, "scratch", layout=None)
        self.emit(tirx.DeclBuffer(buffer, data=tirx.buffer_data(lines)))
        return Memory(self.emit, buffer, dtype)

    @contextmanager
    def loop(self, count: Index, start: Index = 0) -> Iterator[Index]:
        """Emit a serial loop of ``count`` iterations, and yield its counter."""
        if isinstance(count, int) and count == 1:
            yield start
            return
        counter = tirx.Var("i", "int64")
        with self._block(lambda body: _for(counter, count, tirx.ForKind.SERIAL, body)):
            yield counter + start

    @contextmanager
    def when(self, condition: Expr | bool) -> Iterator[None]:
        """Emit the block under a condition."""
        if condition is True:
            yield
            return
        with self._block(
            lambda body: _sequence([]) if condition is False else _if(condition, body, None)
        ):
            yield

    @contextmanager
    def loop_while(self, condition: Expr) -> Iterator[None]:
        """Emit a while loop. The condition is evaluated anew each time, so it reads registers."""
        with self._block(lambda body: tirx.While(condition, body)):
            yield

    def fail(
        self, message: Expr, values: Sequence[Index], kind: str = runtime_errors.BAD_INPUT
    ) -> None:
        """Raise an error at run time. ``message`` is a C format string for ``values``."""
        assert not self._in_parallel, "TVM loses errors that are raised in a parallel loop"
        text = self.scratch("uint8", runtime_errors.MESSAGE_BYTES)
        self.emit(runtime_errors.raise_error(kind, text.address(0), message, values))

    def branch(
        self, condition: Expr | bool, then: Callable[[], None], otherwise: Callable[[], None]
    ) -> None:
        """Emit an if-else. A condition known at compile time emits only the branch taken."""
        if isinstance(condition, bool):
            (then if condition else otherwise)()
            return
        bodies = []
        for write in (then, otherwise):
            self._blocks.append([])
            write()
            bodies.append(_sequence(self._blocks.pop()))
        self.emit(_if(condition, *bodies))

    @contextmanager
    def share(self, tasks: Index, work: Dim) -> Iterator[tuple[Index, Index]]:
        """Split tasks evenly among the threads, and yield a thread's first task and its count.

        ``work`` estimates the element operations in all. Small work stays on one thread.
        """
        if estimate(work) < _PARALLEL_WORK or (isinstance(tasks, int) and tasks == 1):
            yield 0, tasks
            return
        thread = tirx.Var("thread", "int64")
        with self._block(lambda body: _for(thread, self.threads, tirx.ForKind.PARALLEL, body)):
            first = self.let(tirx.truncdiv(thread * tasks, self.threads))
            self._in_parallel = True
            yield first, self.let(tirx.truncdiv((thread + 1) * tasks, self.threads) - first)
            self._in_parallel = False

    @contextmanager
    def parallel(self, counts: Sequence[Index], work: Dim) -> Iterator[list[Index]]:
        """Emit a loop nest whose iterations are split among the threads, and yield its index."""
        with (
            self.share(product_of(counts), work) as (first, count),
            self.loop(count, first) as task,
        ):
            yield self.unravel(task, counts)

    def unravel(self, flat: Index, counts: Sequence[Index]) -> list[Index]:
        """Convert a flat row-major index to one index for each axis."""
        position: list[Index] = []
        for count in reversed(counts[1:]):
            if isinstance(count, int) and count == 1:
                position.append(0)
                continue
            position.append(self.let(tirx.truncmod(as_index(flat), count)))
            flat = self.let(tirx.truncdiv(as_index(flat), count))
        first_is_one = isinstance(counts[0], int) and counts[0] == 1
        return [0 if first_is_one else flat, *reversed(position)]

    def block_of(self, number: Index, size: int, total: Index) -> tuple[Index, Index]:
        """Return the start and length of block ``number`` of a range. The last may be shorter."""
        if isinstance(total, int) and total <= size:
            return 0, total
        start = self.let(number * size)
        if isinstance(total, int) and total % size == 0:
            return start, size
        return start, self.let(minimum(total - start, size))

    def even_block_of(
        self, number: Index, size: int, total: Index, multiple: int = 1
    ) -> tuple[Index, Index]:
        """Like `block_of`, but even out the blocks at run time if ``total`` is dynamic."""
        if isinstance(total, int):
            return self.block_of(number, size, total)
        blocks = self.let(tirx.truncdiv(total + (size - 1), size))
        even = self.let(
            tirx.truncdiv(total + (blocks * multiple - 1), blocks * multiple) * multiple
        )
        start = self.let(number * even)
        return start, self.let(minimum(total - start, even))

    def for_vectors(
        self, count: Index, total: Index, lanes: int, body: Callable[[Index, int], None]
    ) -> None:
        """Call ``body(position, lanes)`` for each vector in a block of ``count`` elements.

        The block is part of a range of ``total`` elements, and starts at a multiple of ``lanes``.
        The only remainder is therefore the range's own. It is handled as one narrow vector if
        ``total`` is static, and element by element if not.
        """
        whole = self.let(count // lanes)
        if not isinstance(total, int) or total >= lanes:
            with self.loop(whole) as vector:
                body(vector * lanes, lanes)
        if not isinstance(total, int):
            with self.loop(count - whole * lanes, whole * lanes) as position:
                body(position, 1)
        elif total % lanes:
            with self.when(whole * lanes < count):
                body(whole * lanes, total % lanes)

    @contextmanager
    def _block(self, wrap: Callable[[tirx.Stmt], tirx.Stmt]) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = _sequence(self._blocks.pop())
        self.emit(wrap(body))


def product_of(counts: Sequence[Index]) -> Index:
    """Multiply sizes inside a kernel. The result is an int if all of them are."""
    total: Index = 1
    for count in counts:
        total = total * count
    return total


def _floors_by_a_variable(value: Expr) -> bool:
    """Return whether the value holds a floor division or modulo by a variable.

    TVM lowers those with a temporary variable, and its analyzer fails if it meets one twice.
    """
    if isinstance(value, tirx.FloorDiv | tirx.FloorMod) and not isinstance(value.b, tirx.IntImm):
        return True
    return hasattr(value, "b") and any(map(_floors_by_a_variable, (value.a, value.b)))


def _for(counter: Expr, count: Index, kind: tirx.ForKind, body: tirx.Stmt) -> tirx.Stmt:
    return tirx.For(counter, as_index(0), as_index(count), kind, body)


def _if(condition: Expr, then: tirx.Stmt, otherwise: tirx.Stmt | None) -> tirx.Stmt:
    return tirx.IfThenElse(condition, then, otherwise)


def _sequence(statements: list[tirx.Stmt]) -> tirx.Stmt:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(0)


@contextmanager
def nested(kernel: KernelBuilder, counts: Sequence[Index]) -> Iterator[list[Index]]:
    """Emit nested serial loops, the first outermost, and yield their counters."""
    with ExitStack() as loops:
        yield [loops.enter_context(kernel.loop(count)) for count in counts]
