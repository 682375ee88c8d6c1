"""How compiled code reports an error to the SDK."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx
from tvm.ir import StringImm

from compiler.kernels.expressions import Expr, Index, as_index, cast

# The Python classes that tvm_ffi raises. The SDK turns them into its own.
BAD_INPUT, ARENA_FULL = "ValueError", "MemoryError"
MESSAGE_BYTES = 1024
MOST_VALUES = 4


def as_format(message: str) -> str:
    """The C format of a message. Further "{}" than there can be values stay text."""
    # A cut in the middle of a character would make the message undecodable.
    short = message.encode()[: MESSAGE_BYTES - 128].decode(errors="ignore")
    return short.replace("%", "%%").replace("{}", "%lld", MOST_VALUES)


def raise_error(kind: str, text: Expr, format_string: Expr, values: Sequence[Index]) -> tirx.Stmt:
    """``text`` is room for the message. TVM's asserts would do, but the build strips those."""
    assert len(values) <= MOST_VALUES
    numbers = [cast(value, "int64") for value in (*values, *[0] * (MOST_VALUES - len(values)))]
    calls = [
        tirx.call_extern(
            "int32", "snprintf", text, as_index(MESSAGE_BYTES), format_string, *numbers
        ),
        tirx.call_extern("int32", "TVMFFIErrorSetRaisedFromCStr", StringImm(kind), text),
        tirx.tvm_throw_last_error(),
    ]
    return tirx.SeqStmt([tirx.Evaluate(call) for call in calls])
