"""The reference for ONNX models, which runs them in ONNX Runtime."""

import os
import re
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from compiler.frontends.base.reference import Tensors, reference_error
from compiler.frontends.onnx.exact_reference import evaluate, reads
from compiler.frontends.onnx.external_data import find_external_file, read_external_tensor
from compiler.frontends.onnx.graph import forget_annotations, name_nodes
from sdk.base.text import printable

_FATAL_ONLY = 4
_SMALL_BYTES = 1024
_FORCED = "/forced"  # the suffix of the input that replaces a forced tensor


class OnnxReference:
    """Runs the part of the source graph that computes the requested tensors, unoptimised.

    `weights` has the initializers that were detached from `data`. They are fed as inputs, which
    ONNX Runtime neither copies nor packs.
    """

    framework = "ONNX Runtime"

    def __init__(self, data: bytes, path: Path | None, weights: Tensors | None = None) -> None:
        self._data = data
        self._weights = weights or {}
        self._path = path
        # The latest request and its session, with forced tensors and without: the two alternate.
        self._sessions: dict[bool, tuple[object, Any]] = {}
        self.last_error = ""

    def run(
        self,
        feeds: Tensors,
        names: Sequence[str],
        forced: Tensors,
        timeout: float | None = None,
        exact: bool = False,
    ) -> dict[str, NDArray[Any]]:
        wanted = tuple(dict.fromkeys(names))
        if not wanted:
            return {}
        feeds = {
            **self._weights,
            **feeds,
            **{name + _FORCED: each for name, each in forced.items()},
        }
        try:
            if exact:
                return self._run_exactly(feeds, wanted, forced)
            request = wanted, {name: (array.dtype, array.shape) for name, array in forced.items()}
            if request != self._sessions.get(bool(forced), [None])[0]:
                self._sessions.pop(bool(forced), None)  # free one session before making the next
                self._sessions[bool(forced)] = request, self._open(wanted, forced)
            session = self._sessions[bool(forced)][1]
            needed = {item.name: feeds[item.name] for item in session.get_inputs()}
            with _run_options(timeout) as options:
                return dict(zip(wanted, session.run(wanted, needed, options), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no other base
            self.last_error = printable(str(error).strip())
            raise reference_error(self) from error

    def _run_exactly(
        self, feeds: Tensors, names: Sequence[str], forced: Tensors
    ) -> dict[str, NDArray[Any]]:
        proto = self._part(names, forced, keep_sizes=False)
        given = {}
        for stored in proto.graph.initializer:
            tensor = ir.serde.deserialize_tensor(stored)
            if isinstance(tensor, ir.ExternalTensor):
                tensor = read_external_tensor(tensor, self._path)
            given[stored.name] = tensor.numpy()
        return evaluate(proto, given | dict(feeds), _run_alone)

    def _open(self, names: Sequence[str], forced: Tensors) -> Any:
        """Open a session, first without the inputs' sizes and then, if that fails, with them.

        With the sizes, ONNX Runtime's shape inference rejects branches that never run. Without
        them, it infers wrong sizes for some Resize nodes.
        """
        try:
            return self._open_as(names, forced, keep_sizes=False)
        except Exception:
            return self._open_as(names, forced, keep_sizes=True)

    def _open_as(self, names: Sequence[str], forced: Tensors, keep_sizes: bool) -> Any:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        onnxruntime.set_default_logger_severity(_FATAL_ONLY - 1)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        proto = self._part(names, forced, keep_sizes)
        self._embed_small_tensors(proto)
        files = self._map_external_files(proto)
        if files:
            options.add_external_initializers_from_files_in_memory(
                list(files), list(files.values()), [len(data) for data in files.values()]
            )
        if self._path is not None:
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(self._path.parent)
            )
        while True:
            try:
                return onnxruntime.InferenceSession(
                    proto.SerializeToString(),
                    options,
                    providers=["CPUExecutionProvider"],
                    enable_fallback=False,
                )
            except Exception as error:
                if not _lower_versions(proto, str(error)):
                    raise

    def _part(self, names: Sequence[str], forced: Tensors, keep_sizes: bool) -> onnx.ModelProto:
        """Return what `_extract` does, with an input in place of each detached initializer."""
        proto = _extract(self._data, names, forced, keep_sizes)
        stored = proto.graph.initializer
        for index in reversed(range(len(stored))):
            if stored[index].name in self._weights:
                tensor = stored.pop(index)
                declared = tensor.name, tensor.data_type, tensor.dims
                proto.graph.input.append(onnx.helper.make_tensor_value_info(*declared))
        return proto

    def _embed_small_tensors(self, proto: onnx.ModelProto) -> None:
        """Embed small external tensors, which ONNX Runtime's shape inference cannot read."""
        for stored in proto.graph.initializer:
            tensor = ir.serde.deserialize_tensor(stored)
            if isinstance(tensor, ir.ExternalTensor) and tensor.nbytes <= _SMALL_BYTES:
                stored.CopyFrom(ir.serde.serialize_tensor(read_external_tensor(tensor, self._path)))

    def _map_external_files(self, proto: onnx.ModelProto) -> dict[str, NDArray[np.uint8]]:
        """Map the external data files, whose links ONNX Runtime cannot check without a path."""
        locations = {
            entry.value
            for tensor in proto.graph.initializer
            if tensor.data_location == onnx.TensorProto.EXTERNAL
            for entry in tensor.external_data
            if entry.key == "location"
        }
        return {
            location: np.memmap(find_external_file(self._path, location), np.uint8, "r")
            for location in locations
        }


def _run_alone(model: onnx.ModelProto, feeds: Tensors) -> list[Any]:
    names = [value.name for value in model.graph.output]
    return [*OnnxReference(model.SerializeToString(), None).run(feeds, names, {}).values()]


@contextmanager
def _run_options(seconds: float | None) -> Iterator[Any]:
    import onnxruntime

    options = onnxruntime.RunOptions()
    timer = threading.Timer(seconds or 0, setattr, (options, "terminate", True))
    if seconds is not None:
        timer.start()
    try:
        yield options
    finally:
        timer.cancel()


def _lower_versions(proto: onnx.ModelProto, message: str) -> bool:
    """Lower the IR or opset version that an error complains of. Return whether any changed.

    Exporters stamp their newest versions on models that use nothing new. ONNX Runtime still checks
    every node against the lowered version.
    """
    limit = re.search(r"max supported IR version: (\d+)", message)
    if limit and proto.ir_version > int(limit[1]):
        proto.ir_version = int(limit[1])
        return True
    limit = re.search(r"domain (\S+) is till opset (\d+)", message)
    lowered = False
    owners: list[onnx.ModelProto | onnx.FunctionProto] = [proto, *proto.functions]
    for owner in owners:
        for opset in owner.opset_import:
            if limit and (opset.domain or "ai.onnx") == limit[1] and opset.version > int(limit[2]):
                opset.version, lowered = int(limit[2]), True
    return lowered


def _redirect(graph: onnx.GraphProto, names: Collection[str]) -> None:
    """Make the readers of these tensors read their forced inputs instead."""
    for node in graph.node:
        node.input[:] = [name + _FORCED if name in names else name for name in node.input]
        for item in node.attribute:
            for inner in (item.g, *item.graphs):
                _redirect(inner, names)


def _extract(
    data: bytes, names: Sequence[str], forced: Tensors, keep_sizes: bool
) -> onnx.ModelProto:
    """Return the part of the model that computes `names`, with an input for each forced tensor.

    Later nodes are removed, because the user may have cut the graph to avoid them.
    """
    proto: onnx.ModelProto = onnx.ModelProto.FromString(data)
    graph = proto.graph
    _redirect(graph, forced)
    for name, array in forced.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        # Without its rank, and a vector's length, ONNX Runtime infers wrong sizes for some Resizes.
        shape = [array.size or None] if array.ndim == 1 else [None] * array.ndim
        graph.input.append(onnx.helper.make_tensor_value_info(name + _FORCED, dtype, shape))
    producers = {name: node for node in graph.node for name in node.output if name}
    needed, pending = set(), list(names)
    while pending:
        name = pending.pop()
        if name not in needed:
            needed.add(name)
            pending.extend(reads(producers[name]) if name in producers else ())
    needed.discard("")
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
    fed = needed - {tensor.name for tensor in graph.initializer}
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in fed:
            for dimension in graph.input[index].type.tensor_type.shape.dim:
                if not keep_sizes or dimension.dim_value <= 0:
                    dimension.Clear()
        else:
            del graph.input[index]
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    forget_annotations(graph)
    name_nodes(graph)
    proto.ir_version = max(proto.ir_version, 4)  # before that, initializers had to be inputs
    return proto
