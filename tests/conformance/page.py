"""Writes docs/operators.md from the compiler's tables and the record of the node tests."""

import onnx

from compiler import passes
from compiler.frontends.onnx_graph import OLDEST_OPSET
from compiler.lowering.formulas import FORMULAS
from tests import ROOT
from tests.conformance.cases import IN_SCOPE, OTHER_OPERATORS, OTHER_TYPES, supported_operators
from tests.conformance.limits import LIMITS
from tests.conformance.record import count_cases
from tests.conformance.running import CRASHED, PASSED, REFUSED, WRONG

PAGE = ROOT / "docs" / "operators.md"
COMMAND = "python -m tests.conformance"

_TEXT = """\
# Operators

<!-- Written by `{command}`. Edit tests/conformance/page.py or limits.py instead. -->

Sightpack compiles {count} operators of ONNX's default domain, in opsets {oldest} to {newest}.
Any other is refused when compiling, with its nodes' names: training, random, string, audio and
recurrent operators, and other domains, among them.
`sightpack inspect MODEL` lists what a model lacks.

- A model's inputs and outputs are tensors of bools, 8- to 64-bit integers, or float16, float32 or
  float64. 16-bit floats are computed in float32.
- Dimensions may be open, or 0. Shapes, axes and limits may be computed at run time, as long as
  the number of dimensions is fixed.
- An index out of range raises `InputError`, with the node, the index and the size.
- Where ONNX Runtime differs from the specification, the table says which one is followed.
  Verification compares with ONNX Runtime, so a model that depends on such a difference needs
  `--no-verify`.

## Supported operators

*Fused* operators are elementwise, and join the kernel before them. *Rewritten* ones become others,
or constants. *Native* ones have kernels of their own, or only change how memory is addressed.

| Operator | Compiled as | Limits and choices |
|---|---|---|
{operators}

## ONNX's node tests

CI runs the node tests of onnx {version} through `compile_model(verify=False)` and `load_model`,
with the tests' own tolerances. The models are not altered: every input stays an input.
*Refused* means a `CompileError` that gives the reason. A case's group follows from its model alone.

| Cases | Count | Passed | Refused | Wrong | Crashed |
|---|--:|--:|--:|--:|--:|
{groups}

Of the cases with supported operators and types, **{in_scope:.1%}** pass. Counting also those
whose inputs or outputs a package cannot hold (strings, bfloat16, floats of 8 bits or fewer,
integers of 4 or fewer, sequences and optionals), **{any_type:.1%}** pass.
The first group's refusals are:

| Reason | Cases |
|---|--:|
{reasons}

The `_expanded` cases repeat others with an operator's function body in its place. They are not
counted here, and run with `scripts/test --full`. The 12 float32 and float64 expansions of
`test_logsoftmax_small_log_probability` ask for more digits than that body keeps: there we give
what ONNX's own reference gives, which is not the expected answer.

`{command}` runs the tests and rewrites their record and this page; `--page` only
rewrites the page.
"""
_GROUPS = {
    IN_SCOPE: "Supported operators and types",
    OTHER_TYPES: "Supported operators, other types of input or output",
    OTHER_OPERATORS: "Other operators",
}


def render(record):
    names, in_scope, other_types = supported_operators(), record[IN_SCOPE], record[OTHER_TYPES]
    groups = [
        (
            title,
            count_cases(record[group]),
            *map(record[group].get, (PASSED, REFUSED, WRONG, CRASHED)),
        )
        for group, title in _GROUPS.items()
    ]
    passed = in_scope[PASSED] + other_types[PASSED]
    return _TEXT.format(
        command=COMMAND,
        count=len(names),
        oldest=OLDEST_OPSET,
        newest=onnx.defs.onnx_opset_version(),
        version=".".join(onnx.__version__.split(".")[:2]),
        operators=_rows((name, _route(name), LIMITS.get(name, "")) for name in sorted(names)),
        groups=_rows(groups),
        in_scope=in_scope[PASSED] / count_cases(in_scope),
        any_type=passed / (count_cases(in_scope) + count_cases(other_types)),
        reasons=_rows(in_scope["reasons"].items()),
    )


def _route(name):
    return "fused" if name in FORMULAS else "native" if name in passes.CORE else "rewritten"


def _rows(rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)
