"""The node tests that the onnx package generates, and the groups that they are counted in."""

import functools
import warnings

import onnx

from compiler import passes

IN_SCOPE, OTHER_TYPES, OTHER_OPERATORS = GROUPS = "in scope", "other types", "other operators"

_HELD = {
    getattr(onnx.TensorProto, name)
    for name in """BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT16 FLOAT
    DOUBLE""".split()
}


@functools.cache
def all_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The cases divide by zero and overflow on purpose.
        return sorted(collect_testcases(None), key=lambda case: case.name)


def plain_cases():
    return [case for case in all_cases() if "_expanded" not in case.name]


def expanded_cases():
    """Each repeats a plain case, with the operator replaced by its function body."""
    return [case for case in all_cases() if "_expanded" in case.name]


def supported_operators():
    return passes.CORE | passes.REWRITTEN | passes.FOLDED


def group_of(case):
    """Decided by the model alone, never by how compiling it ends."""
    graph = case.model.graph
    if not _operators_of(graph) <= supported_operators():
        return OTHER_OPERATORS
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    return IN_SCOPE if types <= _HELD else OTHER_TYPES


def _operators_of(graph):
    found = {f"{node.domain}.{node.op_type}".lstrip(".") for node in graph.node}
    inner = [item.g for node in graph.node for item in node.attribute if item.HasField("g")]
    return found.union(*map(_operators_of, inner))
