"""Evaluates dimensions in the VM's registers, each expression once while its symbols stand."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

from compiler import dims
from compiler.dims import Dim
from compiler.executors.bytecode import Bytecode, Operand, Register


class SizeRegisters:
    def __init__(self, code: Bytecode, compute: Callable[..., Register]) -> None:
        """``compute(name, *operands)`` calls one of the functions of size arithmetic."""
        self._code = code
        self._compute = compute
        self._symbols: dict[Dim, Register] = {}
        self._known: dict[Dim, Operand] = {}

    def value(self, dim: Dim) -> Operand:
        dim = dims.canonical(dim)
        if isinstance(dim, int):
            return dim
        if dims.is_symbol(dim):
            assert dim in self._symbols, f"the size {dim} is used before it is known"
            return self._symbols[dim]
        if dim not in self._known:
            self._known[dim] = self._evaluate(dim)
        return self._known[dim]

    def adopt(self, symbol: Dim, register: Register) -> None:
        self._symbols[symbol] = register

    def overwrite(self, symbol: Dim) -> Register:
        """The register to put a symbol's new value in."""
        if symbol in self._symbols:
            self.forget([symbol])
            return self._symbols[symbol]
        return self._symbols.setdefault(symbol, self._code.register())

    def assign(self, values: Mapping[Dim, Dim]) -> None:
        operands = {symbol: self.value(dim) for symbol, dim in values.items() if dim != symbol}
        for symbol in operands:
            # One of the symbols may be another's new value.
            if values[symbol] in operands:
                operands[symbol] = self._code.copy(operands[symbol])
        for symbol, operand in operands.items():
            self._code.copy(operand, into=self.overwrite(symbol))

    def forget(self, symbols: Collection[Dim]) -> None:
        self._known = {
            dim: operand
            for dim, operand in self._known.items()
            if dims.symbols_of(dim).isdisjoint(symbols)
        }

    @contextmanager
    def scope(self, changed: Collection[Dim]) -> Iterator[None]:
        """A block that runs any number of times, and changes these symbols."""
        self.forget(changed)
        outer = dict(self._known)
        yield
        self._known = outer

    def _evaluate(self, dim: Dim) -> Operand:
        if not (dim.is_Add or dim.is_Mul or dim.is_Pow):
            return self._compute(dim.func.__name__, *map(self.value, dim.args))
        constant, terms = dim.as_coeff_add()
        total: Operand = int(constant)
        for term in terms:
            # With the constant factor taken off first, the product of the symbols is shared.
            first, rest = term.as_coeff_Mul()
            if first == 1 and term.is_Pow:
                first, rest = term.base, term.base ** (term.exp - 1)
            elif first == 1 and term.is_Mul:
                first, rest = term.as_two_terms()
            total = self._compute("multiply_add", self.value(first), self.value(rest), total)
        return total
