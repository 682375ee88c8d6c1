"""Building an If whose outputs have shapes.

Where the branches give an output different ranks, as in PyTorch's "squeeze if the size is 1", the
If returns one tensor of each rank, and a placeholder stands for *either*. Nodes that read it run
under the same condition, until the ranks agree again or one of the two has to be assumed.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from compiler import dims
from compiler.passes.editing import Builder
from compiler.passes.nodes import bind
from compiler.passes.reading import read
from compiler.passes.scopes import Scope, open_scope
from compiler.passes.sequences import Form, assemble, carriers, form_of, holder_of
from compiler.passes.values import (
    REFUSAL,
    OpenFormError,
    ShapeError,
    constant,
    is_known,
    label_of,
    operand,
    operands,
    rank_of,
    shape_of,
)
from compiler.shapes import as_ir_shape
from sdk.text import printable

Branch = Callable[[Builder], list[ir.Value]]
# Keys in the `meta` of a placeholder and of its reader: how many nodes in a row have had two ranks.
EITHER, DEPTH = "either", "depth"
# The key in a condition's `meta` of the branch that some node could only take.
_TAKEN = "taken"
# The key there of the branch to assume if nothing else decides.
LIKELY = "likely"


def build_if(
    build: Builder, condition: ir.Value, then: Branch, otherwise: Branch
) -> list[ir.Value]:
    condition = build.reshape(condition, ())
    if (known := constant(condition)) is not None:
        return then(build) if known else otherwise(build)
    with open_scope(build) as first, open_scope(build) as second:
        scopes, results, errors = (first, second), {}, []
        for side, branch in enumerate((then, otherwise)):
            try:
                results[side] = finish(scopes[side], branch(scopes[side].build))
            except ShapeError as error:
                errors.append(error)
        if not results:
            raise errors[0]
        if errors:
            (side,) = results
            reason = printable(str(errors[0]).partition(". If you passed")[0])
            reason = reason.replace("{", "(").replace("}", ")")
            _require_side(build, condition, side, f"takes a branch that cannot run: {reason}")
            scopes[side].inline()
            return results[side]
        return _join(build, condition, scopes, list(zip(results[0], results[1], strict=True)))


def finish(scope: Scope, results: Sequence[ir.Value]) -> list[ir.Value]:
    """A subgraph's results, each a tensor of one rank or a sequence."""
    results = [settle(scope.build, value) for value in results]
    if all(map(is_ready, results)):
        return results
    culprits = [
        label_of(node) + (f" with {node.meta[REFUSAL]}" if REFUSAL in node.meta else "")
        for node in scope.graph
        if all(map(is_ready, operands(node)))
        and not all(is_ready(value) for value in node.outputs if value.name)
    ]
    raise OpenFormError(f"{', '.join(culprits[:8]) or 'a value of unknown shape'} inside it")


def is_ready(value: ir.Value) -> bool:
    return is_known(value) or bool(holder_of(value) or either_of(value))


def _join(
    build: Builder,
    condition: ir.Value,
    scopes: Sequence[Scope],
    pairs: Sequence[tuple[ir.Value, ir.Value]],
) -> list[ir.Value]:
    local = scopes[0].symbols() | scopes[1].symbols()
    plans: list[list[Form]] = []
    outputs: tuple[list[ir.Value], list[ir.Value]] = [], []
    for pair in pairs:
        forms = [form_of(value).without(local) for value in pair]
        has_two_ranks = all(map(is_known, pair)) and rank_of(pair[0]) != rank_of(pair[1])
        plans.append(forms if has_two_ranks else [forms[0].join(forms[1])])
        for side, (scope, value) in enumerate(zip(scopes, pair, strict=True)):
            for index, form in enumerate(plans[-1]):
                given = _stand_in(scope.build, form) if has_two_ranks and index != side else value
                outputs[side].extend(carriers(scope.build, given, form))
    node = build.node(
        "If",
        condition,
        outputs=len(outputs[0]),
        then_branch=scopes[0].close(outputs[0]),
        else_branch=scopes[1].close(outputs[1]),
    )
    typical = [
        list(map(max, *(map(dims.estimate, shape_of(value)) for value in pair)))
        for pair in zip(*outputs, strict=True)
    ]
    tensors = type_outputs(node, [form for plan in plans for form in plan], typical)
    results = []
    for plan in plans:
        values = [assemble(build, form, tensors) for form in plan]
        if len(values) == 2:
            placeholder = build.node("Where", condition, *values)
            placeholder.meta[EITHER] = 1 + build.anchor.meta.get(DEPTH, 0)
            values = list(placeholder.outputs)
        results.append(values[0])
    return results


def type_outputs(
    node: ir.Node, forms: Sequence[Form], typical: Sequence[Sequence[int]]
) -> Iterator[ir.Value]:
    """Give the node's outputs these forms, with a new symbol for each open dimension."""
    layout = [tensor for form in forms for tensor in form.layout()]
    for index, (dtype, shape) in enumerate(layout):
        sizes = [
            bind(node, "size", max(typical[index][axis], 1)) if size is None else size
            for axis, size in enumerate(shape)
        ]
        node.outputs[index].dtype, node.outputs[index].shape = dtype, as_ir_shape(sizes)
    return iter(node.outputs)


def _stand_in(build: Builder, form: Form) -> ir.Value:
    ((dtype, shape),) = form.layout()
    return build.expand(np.zeros((), dtype.numpy()), [0 if s is None else s for s in shape])


def _require_side(build: Builder, condition: ir.Value, side: int, problem: str) -> None:
    (holds,) = read(build, condition)
    build.require(dims.equal(holds, 0) if side else holds, problem)
    condition.meta.setdefault(_TAKEN, side)


def either_of(value: ir.Value | None) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and EITHER in node.meta else None


def settle(build: Builder, value: ir.Value, rank: int | None = None) -> ir.Value:
    """The value with one rank: the one needed before, else `rank`, else the likely or lower one."""
    node = either_of(value)
    if node is None:
        return value
    condition, *choices = operands(node)
    ranks = [rank_of(choice) for choice in choices]
    likely = condition.meta.get(LIKELY, ranks.index(min(ranks)))
    side = condition.meta.get(_TAKEN, ranks.index(rank) if rank in ranks else likely)
    problem = (
        f"was compiled for a tensor of {ranks[side]} dimensions, and these sizes give "
        f"one of {ranks[1 - side]}. Pin the sizes with --shape"
    )
    _require_side(build, condition, side, problem)
    return operand(node, 1 + side)
