"""Graphs of many random cases of one kind. A case adds nodes and returns its results' names."""

import zlib

from tests.compiler.operators import arithmetic, composites, movements, picks, rarities, windows
from tests.support.graphs import Graph

CASES = {
    case.__name__: case
    for family in (windows, arithmetic, movements, picks, rarities, composites)
    for case in family.CASES
}

# ONNX Runtime has these operators only up to opset 21. Swish arrived in 24.
_OLDER = ("global_pool", "roi_align", "roi_pool", "statistics", "max_unpool", "triangles")


def random_graph(kind, seed, results):
    """Independent cases side by side, until there are at least this many results."""
    g = Graph(21 if kind in _OLDER else 24, seed=[zlib.crc32(kind.encode()), seed])
    while len(g.outputs) < results:
        made = CASES[kind](g)
        g.output(*([made] if isinstance(made, str) else made))
    return g
