"""Graphs of many random cases of one kind. A case adds nodes and returns its results' names."""

import zlib

from tests.compiler.operators import arithmetic, movements, picks, rarities, windows
from tests.support.graphs import Graph

CASES = {
    case.__name__: case
    for family in (windows, arithmetic, movements, picks, rarities)
    for case in family.CASES
}


def random_graph(kind, seed, results):
    """Independent cases side by side, until there are at least this many results."""
    # ONNX Runtime has no GlobalLpPool or RoiAlign past opset 21, and Swish arrived in 24.
    g = Graph(
        21 if kind in ("global_pool", "roi_align") else 24, seed=[zlib.crc32(kind.encode()), seed]
    )
    while len(g.outputs) < results:
        made = CASES[kind](g)
        g.output(*([made] if isinstance(made, str) else made))
    return g
