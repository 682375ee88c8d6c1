"""A frozen GraphDef as ONNX, with TensorFlow as the reference."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from compiler.errors import UnsupportedOperatorError
from compiler.frontends.frameworks import framework
from compiler.frontends.imported import Imported, Reference, Request, outline
from compiler.frontends.inputs import list_names
from compiler.frontends.tensorflow.families import slim_metadata


def import_graph(
    name: str,
    sha256: str,
    graph_def: Any,
    request: Request,
    inputs: Mapping[str, str] | None = None,
    outputs: Mapping[str, str] | None = None,
    reference: Reference | None = None,
    freeze: Callable[[Any, list[str]], Any] | None = None,
) -> Imported:
    """`inputs` and `outputs` map public names to the graph's tensors; None finds them.

    `reference` stands in for a session on the graph, unless the request cuts it further inside.
    `freeze` makes constants of the variables in a graph, of which it must keep the named nodes.
    """
    with framework("tensorflow", "Reading a TensorFlow graph", request):
        from compiler.frontends.tensorflow.conversion import convert_graph
        from compiler.frontends.tensorflow.cutting import cut_graph
        from compiler.frontends.tensorflow.session import SessionReference

        cut = cut_graph(name, graph_def, request, inputs, outputs, freeze)
        request.say(
            f"Inputs: {list_names(list(cut.inputs))}. Outputs: {list_names(list(cut.outputs))}."
        )
        try:
            proto, inner_names = convert_graph(cut)
        except UnsupportedOperatorError as error:
            error.outline = outline(_specs(cut, cut.inputs), _specs(cut, cut.outputs), _count(cut))
            raise
    if reference is None or not cut.outputs.items() <= dict(outputs or cut.outputs).items():
        reference = SessionReference(cut)
    else:
        inner_names = set()
    return Imported(
        name,
        sha256,
        proto,
        reference,
        is_cut=True,
        tensor_names=frozenset({*cut.inputs, *cut.outputs, *inner_names}),
        metadata=slim_metadata(cut.graph_def.node),
        operators=_count(cut),
    )


def _count(cut: Any) -> Counter[str]:
    bodies = (function.node_def for function in cut.graph_def.library.function)
    return Counter(node.op for nodes in (cut.graph_def.node, *bodies) for node in nodes)


def _specs(cut: Any, names: Mapping[str, str]) -> Iterator[tuple[str, str, list[int | None]]]:
    for name, inner in names.items():
        tensor = cut.graph.get_tensor_by_name(inner)
        yield name, tensor.dtype.name, tensor.shape.as_list() if tensor.shape.rank else []
