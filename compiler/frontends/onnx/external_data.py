"""Reads the weights that an ONNX model keeps in separate files beside it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from compiler.errors import CompileError


def find_external_file(model_path: Path | None, location: str) -> Path:
    """Return the path of an external data file, which must lie in the model's folder."""
    if model_path is None:
        raise CompileError(
            f"The model keeps its weights in the external file {location!r}. Pass the model's "
            "path, so that the file can be found beside it."
        )
    path = (model_path.parent / location).resolve()
    # A download cache links both the model and its data to another folder. Nothing else may be
    # read, or a model could copy any of the user's files into the package.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    if not any(path.is_relative_to(folder) for folder in folders):
        raise CompileError(
            f"The model's external data {location!r} lies outside its folder. Copy the data "
            "beside the model, or save the model again."
        )
    if not path.is_file():
        raise CompileError(
            f"The model keeps its weights in the external file {location!r}, which is missing "
            f"from {str(model_path.parent)!r}. Copy it there, under that name."
        )
    return path


def read_external_tensor(tensor: ir.ExternalTensor, model_path: Path | None) -> ir.TensorProtocol:
    """Read an external tensor into memory."""
    location, offset = str(tensor.location), tensor.offset or 0
    path = find_external_file(model_path, location)
    if path.stat().st_size < offset + tensor.nbytes:
        raise CompileError(
            f"The model's external data {location!r} is truncated or a Git LFS pointer. Download "
            "or export it again."
        )
    with path.open("rb") as file:
        file.seek(offset)
        raw = file.read(tensor.nbytes)
    dtype = tensor.dtype.numpy()
    if dtype.isbuiltin == 1 and dtype.kind in "fiu":
        array = np.frombuffer(raw, dtype).reshape(tensor.shape.numpy())
        return ir.Tensor(array, tensor.dtype, name=tensor.name)
    proto = onnx.TensorProto(data_type=int(tensor.dtype), dims=tensor.shape.numpy(), raw_data=raw)
    return ir.Tensor(onnx.numpy_helper.to_array(proto), tensor.dtype, name=tensor.name)


def external_files(graph: onnx.GraphProto) -> Iterator[str]:
    """Yield the location of each external tensor in a graph and its subgraphs."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        yield from (entry.value for entry in tensor.external_data if entry.key == "location")
    for attribute in attributes:
        if attribute.HasField("g"):
            yield from external_files(attribute.g)
