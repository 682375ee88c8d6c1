"""Building a Loop whose carried values have shapes, or its turns one after another."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from compiler import dims
from compiler.passes.branches import finish, type_outputs
from compiler.passes.editing import Builder
from compiler.passes.scopes import Scope, open_scope
from compiler.passes.sequences import Form, assemble, carriers, form_of
from compiler.passes.values import (
    BINDS,
    OpenFormError,
    constant,
    integers,
    is_known,
    is_static,
    shape_of,
    subgraphs,
)
from compiler.shapes import sizes_of

# From the turn's number and the carried values to whether to go on, their next values, and the
# rows of the scan outputs.
Body = Callable[[Builder, ir.Value, list[ir.Value]], list[ir.Value]]

_MOST_UNROLLED_TURNS, _MOST_UNROLLED_NODES = 64, 600
_TYPICAL_TURNS = 100


def build_loop(
    build: Builder,
    limit: ir.Value | None,
    condition: ir.Value | None,
    initial: list[ir.Value],
    body: Body,
) -> list[ir.Value]:
    """The carried values at the end, then the scan outputs."""
    limit, condition = (value and build.reshape(value, ()) for value in (limit, condition))
    results = _unroll(build, limit, condition, initial, body, only_static=True)
    try:
        return _repeat(build, limit, condition, initial, body) if results is None else results
    except OpenFormError:
        # Written out, each turn may have ranks of its own.
        if (results := _unroll(build, limit, condition, initial, body, only_static=False)) is None:
            raise
        return results


def _unroll(
    build: Builder,
    limit: ir.Value | None,
    condition: ir.Value | None,
    carried: list[ir.Value],
    body: Body,
    only_static: bool,
) -> list[ir.Value] | None:
    """None unless the turns are few and the compiler can count them."""
    turns = np.array(np.inf) if limit is None else constant(limit)
    going = np.array(True) if condition is None else constant(condition)
    if turns is None or going is None or not going or turns < 1:
        return None
    if condition is None and turns > _MOST_UNROLLED_TURNS:
        return None
    with open_scope(build) as scope:
        rows: list[list[ir.Value]] = []
        while going and len(rows) < turns:
            if len(rows) == _MOST_UNROLLED_TURNS or len(scope.graph) > _MOST_UNROLLED_NODES:
                return None
            turn = scope.build.sizes(len(rows))
            again, *results = finish(scope, body(scope.build, turn, carried))
            carried, going = results[: len(carried)], constant(again)
            rows.append(results[len(carried) :])
            if going is None or (only_static and not _is_static(scope)):
                return None
        stacks = [_stack(scope.build, column) for column in zip(*rows, strict=True)]
        scope.inline()
        return [*carried, *stacks]


def _is_static(scope: Scope) -> bool:
    tensors = (value for node in scope.graph for value in node.outputs if is_known(value))
    return all(map(is_static, tensors)) and not any(
        BINDS in node.meta or subgraphs(node) for node in scope.graph
    )


def _stack(build: Builder, rows: Sequence[ir.Value]) -> ir.Value:
    return build.op("Concat", *(build.reshape(row, (1, *shape_of(row))) for row in rows), axis=0)


def _repeat(
    build: Builder,
    limit: ir.Value | None,
    condition: ir.Value | None,
    initial: list[ir.Value],
    body: Body,
) -> list[ir.Value]:
    """Tries the body on what is known of the carried values, and forgets what it does not keep."""
    forms = dict(enumerate(map(form_of, initial)))
    while True:
        with open_scope(build) as scope:
            turn = scope.add_input(ir.DataType.INT64, ())
            scope.add_input(ir.DataType.BOOL, ())
            before = list(initial)
            for index, form in forms.items():
                tensors = [scope.add_input(*tensor) for tensor in form.layout()]
                before[index] = assemble(scope.build, form, iter(tensors))
            again, *after = finish(scope, body(scope.build, turn, before))
            local = scope.symbols()
            # A value that the body only hands on is read from outside instead.
            joined = {
                index: form.join(form_of(after[index]).without(local))
                for index, form in forms.items()
                if after[index] is not before[index]
            }
            if joined != forms:
                forms = joined
                continue
            rows = after[len(initial) :]
            turns = _count_turns(build, limit, condition, again)
            stacks = [_form_of_stack(turns, form_of(row).without(local)) for row in rows]
            starts = [t for i, form in forms.items() for t in carriers(build, initial[i], form)]
            ends = [t for i, form in forms.items() for t in carriers(scope.build, after[i], form)]
            graph = scope.close([scope.build.reshape(again, ()), *ends, *rows])
        shapes = [*map(shape_of, ends), *((_TYPICAL_TURNS, *shape_of(row)) for row in rows)]
        typical = [list(map(dims.estimate, shape)) for shape in shapes]
        node = build.node("Loop", limit, condition, *starts, outputs=len(shapes), body=graph)
        tensors_out = type_outputs(node, [*forms.values(), *stacks], typical)
        final = {index: assemble(build, form, tensors_out) for index, form in forms.items()}
        return [*(final.get(index, value) for index, value in enumerate(initial)), *tensors_out]


def _count_turns(
    build: Builder, limit: ir.Value | None, *conditions: ir.Value | None
) -> dims.Dim | None:
    """The limit, if it is a size and nothing else can end the loop."""
    most = sizes_of(limit)
    if most is None or not all(value is None or integers(value) == [1] for value in conditions):
        return None
    return most.item() if build.facts.is_size(most.item()) else dims.maximum(most.item(), 0)


def _form_of_stack(turns: dims.Dim | None, row: Form) -> Form:
    if row.holds != "tensor" or row.shape is None:
        raise OpenFormError(f"a scan output whose rows are each a {row.holds}")
    return Form("tensor", row.dtype, (turns, *row.shape))
