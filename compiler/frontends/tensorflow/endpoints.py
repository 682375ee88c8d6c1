"""Finds a graph's outputs among what training left in it."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from compiler.frontends.tensorflow.names import data_inputs, reach

_BOOKKEEPING = re.compile(
    r"Assert|NoOp|Abort|PrintV2|StringFormat|ControlTrigger|Save.*|Restore.*|MergeV2Checkpoints"
    r"|.*Summary.*|Queue(Enqueue|Close|Size).*|MakeIterator|Assign.*|.*IsInitialized.*"
    r"|IsVariableInitialized"
)
_LEARNING = re.compile(
    r"(Resource)?(Sparse)?Apply.*|.*CrossEntropy.*|L2Loss|CTCLoss.*|InTopK.*"
    r"|.*BackpropFilter|BroadcastGradientArgs"
)
_LEARNING_SCOPE = re.compile(
    r"(^|/)(gradients|([a-z_]*_)?loss(es)?|[a-z_]*cross_entropy[a-z_]*|mean_squared_error)"
    r"(_\d+)?(/|$)"
)
_LABEL = re.compile(r"label|target|ground_?truth|y_true", re.IGNORECASE)
_LAYERS = frozenset(
    """Conv2D Conv3D DepthwiseConv2dNative MatMul BatchMatMul BatchMatMulV2 Einsum
    PartitionedCall StatefulPartitionedCall""".split()
)
_SIZES = frozenset({"Shape", "ShapeN", "Size", "Rank"})
_INT32 = 3  # in TensorFlow's list of types
_PLUMBING = frozenset({"Switch", "Enter", "NextIteration", "LoopCond"})


def find_outputs(nodes: Mapping[str, Any], sources: Collection[str]) -> list[str]:
    """The nodes where inference ends, in the graph's order. `sources` may be fed."""
    readers: dict[str, list[str]] = defaultdict(list)
    for name, node in nodes.items():
        for source in data_inputs(node):
            readers[source].append(name)

    def after(starts: Collection[str], avoiding: Collection[str] = ()) -> set[str]:
        return reach(starts, lambda name: (r for r in readers[name] if r not in avoiding))

    # A gradient also gives the forward loops lists to fill, which depend on no input.
    fed = [name for name in after(sources) if nodes[name].op != "EmptyTensorList"]
    learning = after(
        [n for n in fed if _LEARNING.fullmatch(nodes[n].op) or _LEARNING_SCOPE.search(n)]
    )
    bookkeeping = after([name for name in nodes if _BOOKKEEPING.fullmatch(nodes[name].op)])
    layered = {
        source
        for source in sources
        if any(nodes[name].op in _LAYERS for name in after([source], learning))
    }
    # Labels meet the network only after its last layer.
    labels = [
        source
        for source in sources
        if layered
        and source not in layered
        and (_LABEL.search(source) or not learning.isdisjoint(after([source])))
    ]
    learning |= after(labels)
    # A class that is only chosen to be compared with a label.
    choices = (name for name in nodes if nodes[name].op == "ArgMax" and readers[name])
    learning |= {name for name in choices if learning.issuperset(readers[name])}
    leftovers = learning | bookkeeping
    sizes = {name for name in nodes if nodes[name].op in _SIZES}
    live = after(sources, leftovers) - leftovers
    carries_data = after(sources, leftovers | sizes)
    has_layer = after([name for name in live if nodes[name].op in _LAYERS])
    ordering = {t[1:] for node in nodes.values() for t in node.input if t.startswith("^")}

    def merit(name: str) -> tuple[bool, ...]:
        node, users = nodes[name], readers[name]
        is_pivot = node.op == "Identity" and nodes[data_inputs(node)[0]].op == "Switch"
        is_counter = node.op == "Exit" and node.attr["T"].type == _INT32
        is_end = all(nodes[user].op == "HistogramSummary" for user in users)
        return (
            name not in sources and node.op not in _PLUMBING and not (is_pivot or is_counter),
            name in carries_data,
            # Where training goes on from a layer, ends before any layer are its plumbing.
            name in has_layer or not learning,
            is_end and (name not in ordering or node.op == "Identity"),
            not is_end and not learning.isdisjoint(users),
        )

    ends = [name for name in nodes if name in live and live.isdisjoint(readers[name])]
    best = max(map(merit, ends), default=None)
    return [name for name in ends if merit(name) == best and name not in sources]
