"""A frozen GraphDef as ONNX, with TensorFlow as the reference."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from compiler.frontends.frameworks import framework
from compiler.frontends.imported import Imported, Reference, Request
from compiler.frontends.inputs import list_names


def import_graph(
    name: str,
    sha256: str,
    graph_def: Any,
    request: Request,
    inputs: Mapping[str, str] | None = None,
    outputs: Mapping[str, str] | None = None,
    reference: Reference | None = None,
) -> Imported:
    """`inputs` and `outputs` map public names to the graph's tensors; None finds them.

    `reference` stands in for a session on the graph, unless the request cuts it further inside.
    """
    with framework("tensorflow", "Reading a TensorFlow graph", request):
        from compiler.frontends.tensorflow.conversion import convert_graph
        from compiler.frontends.tensorflow.cutting import cut_graph
        from compiler.frontends.tensorflow.session import SessionReference

        cut = cut_graph(name, graph_def, request, inputs, outputs)
        request.say(
            f"Inputs: {list_names(list(cut.inputs))}. Outputs: {list_names(list(cut.outputs))}."
        )
        proto, inner_names = convert_graph(cut)
    if reference is None or not cut.outputs.items() <= dict(outputs or cut.outputs).items():
        reference = SessionReference(cut)
    else:
        inner_names = set()
    bodies = (function.node_def for function in cut.graph_def.library.function)
    return Imported(
        name,
        sha256,
        proto,
        reference,
        is_cut=True,
        tensor_names=frozenset({*cut.inputs, *cut.outputs, *inner_names}),
        operators=Counter(node.op for nodes in (cut.graph_def.node, *bodies) for node in nodes),
    )
