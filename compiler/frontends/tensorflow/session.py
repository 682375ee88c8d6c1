"""The source's own answers, from TensorFlow. Nothing that is compiled comes from here."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from compiler.errors import CompileError
from compiler.frontends.imported import Tensors
from compiler.frontends.tensorflow.cutting import Cut, load_graph
from compiler.frontends.tensorflow.frames import origin_of
from compiler.frontends.tensorflow.names import full
from sdk.text import printable


def open_session(graph: Any) -> Any:
    """A session that runs the nodes as they are written: optimising takes longer than a run."""
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return tf.compat.v1.Session(graph=graph, config=config)


class SessionReference:
    framework = "TensorFlow"

    def __init__(self, cut: Cut) -> None:
        self._cut = cut
        self._sessions: dict[frozenset[str], Any] = {}
        self.last_refusal = ""

    def run(
        self, feeds: Tensors, names: Sequence[str], forced: Tensors, patience: float | None = None
    ) -> dict[str, NDArray[Any]]:
        graph = self._cut.graph
        given = {tensor: feeds[name] for name, tensor in self._cut.inputs.items() if name in feeds}
        # Nodes may read a value past the Identity that names it.
        origins = {
            name: origin_of(graph.get_tensor_by_name(self._tensor(name))).name for name in forced
        }
        given |= {_stand_in(origins[name]) + ":0": array for name, array in forced.items()}
        fetches = {name: origins.get(name) or self._tensor(name) for name in names}
        options = tf.compat.v1.RunOptions(timeout_in_ms=int(1000 * (patience or 0)))
        try:
            session = self._session(frozenset(origins.values()))
            results = session.run(fetches, given, options)
        except (tf.errors.OpError, ValueError) as error:
            words = str(getattr(error, "message", error)).partition("Original stack trace")[0]
            self.last_refusal = printable(" ".join(words.split())[-400:])
            raise CompileError(
                "TensorFlow, the reference for verification, cannot run the source model: "
                f"{self.last_refusal}. Fix the model, or pass --no-verify to compile it "
                "unchecked."
            ) from error
        return {name: np.asarray(array) for name, array in results.items()}

    def _tensor(self, name: str) -> str:
        return self._cut.outputs.get(name) or self._cut.inputs.get(name) or full(name)

    def _session(self, forced: frozenset[str]) -> Any:
        if forced not in self._sessions:
            for other in [key for key in self._sessions if key]:
                self._sessions.pop(other).close()
            graph = load_graph(self._redirected(forced)) if forced else self._cut.graph
            self._sessions[forced] = open_session(graph)
        return self._sessions[forced]

    def _redirected(self, forced: Collection[str]) -> Any:
        """Feeding a tensor itself would hide what its own node computes."""
        graph_def = tf.compat.v1.GraphDef()
        graph_def.CopyFrom(self._cut.graph_def)
        for node in graph_def.node:
            node.input[:] = [_stand_in(full(t)) if full(t) in forced else t for t in node.input]
        for tensor in forced:
            node = graph_def.node.add(name=_stand_in(tensor), op="Placeholder")
            dtype = self._cut.graph.get_tensor_by_name(tensor).dtype
            node.attr["dtype"].type = dtype.as_datatype_enum
            node.attr["shape"].shape.unknown_rank = True
        return graph_def


def _stand_in(tensor: str) -> str:
    return tensor.replace(":", "/forced_")
