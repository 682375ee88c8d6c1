"""What a source model holds and what stands in the way of compiling it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx_ir as ir

from compiler.build import tensor_specs
from compiler.errors import CompileError, UnsupportedOperatorError
from compiler.frontends import load_source
from compiler.frontends.formats import parse_onnx, read_file
from compiler.frontends.onnx_graph import import_model
from compiler.lowering.graph import lower_graph
from compiler.passes import simplify
from compiler.progress import Progress
from compiler.recipes import choose_recipe
from compiler.targets import host_target


def describe_source(path: str) -> dict[str, Any]:
    with Progress(None).stage("Inspecting the model"):
        stored = import_model(parse_onnx(read_file(Path(path)), Path(path).name)).graph
        description: dict[str, Any] = {
            "inputs": _tensors(value for value in stored.inputs if not value.is_initializer()),
            "outputs": _tensors(stored.outputs),
            "operators": dict(Counter(node.op_type for node in stored.all_nodes())),
            "unsupported": [],
            "recipe": None,
        }
        try:
            description |= _try_to_lower(path)
        except UnsupportedOperatorError as error:
            description["unsupported"] = error.problems
        except CompileError as error:
            description["unsupported"] = [str(error)]
        return description


def _try_to_lower(path: str) -> dict[str, Any]:
    source = load_source(path)
    graph = source.model.graph
    simplify(source.model)
    lower_graph(graph, host_target())
    inputs, outputs = tensor_specs(graph.inputs), tensor_specs(graph.outputs)
    recipe, _ = choose_recipe(
        "auto", inputs, outputs, source.metadata, None, source.run_reference, lambda line: None
    )
    return {
        "outputs": [asdict(spec) for spec in outputs],
        "recipe": recipe.name if recipe else None,
    }


def _tensors(values: Iterable[ir.Value]) -> list[dict[str, Any]]:
    return [
        {
            "name": value.name,
            "dtype": value.dtype.numpy().name if value.dtype else "unknown",
            "shape": [_dimension(dim) for dim in value.shape or ()],
        }
        for value in values
    ]


def _dimension(dim: int | ir.SymbolicDim) -> int | str:
    return dim if isinstance(dim, int) else str(dim.value or "?")
