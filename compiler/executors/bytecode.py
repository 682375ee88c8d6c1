"""Writes the Relax VM's bytecode, with the jumps that Relax functions cannot express."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import relax

_LARGEST_IMMEDIATE = 2**54


@dataclass(frozen=True)
class Register:
    number: int


Operand = Register | int


@dataclass
class _Call:
    function: str
    operands: Sequence[Operand]
    result: Register | None


@dataclass
class _Jump:
    """Taken always, or where there is a condition, if that is 0."""

    unless: Register | None
    destination: int = 0


class Bytecode:
    """The one function of an executable, ``main``."""

    def __init__(self, parameters: int) -> None:
        self.parameters = [Register(number) for number in range(parameters)]
        self._registers = parameters
        self._instructions: list[_Call | _Jump] = []

    def register(self) -> Register:
        self._registers += 1
        return Register(self._registers - 1)

    def run(self, function: str, *operands: Operand) -> None:
        self._instructions.append(_Call(function, operands, None))

    def call(self, function: str, *operands: Operand, into: Register | None = None) -> Register:
        into = into or self.register()
        self._instructions.append(_Call(function, operands, into))
        return into

    def copy(self, operand: Operand, into: Register | None = None) -> Register:
        return self.call("vm.builtin.copy", operand, into=into)

    def pack(self, operands: Sequence[Operand], into: Register | None = None) -> Register:
        return self.call("vm.builtin.make_tuple", *operands, into=into)

    @contextmanager
    def when(self, condition: Operand, repeat: bool = False) -> Iterator[None]:
        """Runs a block if the condition's register is not 0, or for as long as it is not."""
        skip = _Jump(condition if isinstance(condition, Register) else self.copy(condition))
        start = len(self._instructions)
        self._instructions.append(skip)
        yield
        if repeat:
            self._instructions.append(_Jump(None, start))
        # The VM insists that a conditional jump passes over something.
        if len(self._instructions) == start + 1:
            self.copy(0)
        skip.destination = len(self._instructions)

    def finish(self, answer: Register) -> relax.ExecBuilder:
        builder = relax.ExecBuilder()

        def encode(operand: Operand) -> int:
            if isinstance(operand, Register):
                return int(builder.r(operand.number))
            is_small = abs(operand) < _LARGEST_IMMEDIATE
            return int(builder.imm(operand) if is_small else builder.convert_constant(operand))

        with builder.function("main", len(self.parameters)):
            for position, step in enumerate(self._instructions):
                if isinstance(step, _Call):
                    result = None if step.result is None else encode(step.result)
                    builder.emit_call(step.function, list(map(encode, step.operands)), result)
                elif step.unless is None:
                    builder.emit_goto(step.destination - position)
                else:
                    builder.emit_if(encode(step.unless), step.destination - position)
            builder.emit_ret(encode(answer))
        return builder
