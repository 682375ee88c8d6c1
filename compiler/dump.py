"""``--dump``: writes what each stage of the compiler made, for people to read.

Files are numbered in the order in which they are written, and are written at once, so those from
before a failure remain:

    01-read.onnx           The graph as the front end gave it, and then after each phase.
    05-TARGET-steps.txt    The lowered program: the kernel calls in the order they run.
    05-TARGET-tir.txt      The TIR of each kernel.
    05-TARGET-gpu.cu, .cl  The CUDA C or OpenCL C of a GPU's kernels.

A target that is built twice, as when Winograd convolution is given up, appears twice, and the later
build is the one in the package. The graphs are for viewing; other runtimes cannot run them.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import onnx_ir as ir
import tvm_ffi
from onnx.external_data_helper import set_external_data

from compiler.codegen.bytecode.executable import Executable
from compiler.codegen.gpu.source import kernel_source
from compiler.errors import CompileError, summarize
from compiler.graph import shapes
from compiler.graph.values import name_of
from compiler.kernels.builder import Address, Kernel
from compiler.kernels.gpu.builder import GpuKernel
from compiler.kernels.views import Storage, View
from compiler.lowering import program as steps
from compiler.lowering.program import Program, Step
from compiler.targets import Target
from sdk.base.files import replacing
from sdk.base.text import printable

# Lists the dump's files, each with its size and modification time, or null while it is written.
_INDEX = ".sightpack-dump.json"
_DUMP_FILE = re.compile(r"\d{2,3}-.+(\.onnx|\.onnx\.data|-steps\.txt|-tir\.txt|-gpu\.c[ul])")
_TIR_PREAMBLE = re.compile(r"\A.*?(?=^@T\.prim_func)", re.DOTALL | re.MULTILINE)
# Protobuf cannot hold 2 GiB, so the weights of a model larger than this go into a second file.
_MAX_INLINE_BYTES = 1 << 30
_MIN_EXTERNAL_BYTES = 1024


class Dump:
    """Writes the files of one compile into a folder. Without a folder it does nothing."""

    def __init__(self, folder: Path | None, say: Callable[[str], None], source: Any = None) -> None:
        """Create the folder and remove an earlier dump from it, but never the ``source`` model."""
        self._folder, self._say = folder, say
        self._index: dict[str, list[int] | None] = {}
        self._count = 0
        if folder is not None:
            with self._reporting_failure():
                folder.mkdir(parents=True, exist_ok=True)
                for file in _earlier_dump(folder, source):
                    file.unlink()
                self._save_index()

    def graph(self, name: str, model: ir.Model) -> None:
        """Write the model as an ONNX file, with its shapes."""
        if self._folder is None:
            return
        file_name = f"{self._next_prefix(name)}.onnx"
        try:
            proto = _as_proto(model)
        except Exception as error:
            # A malformed graph has its own error further on, which this one must not replace.
            self._say(f"--dump: the graph {file_name} cannot be written: {summarize(error)}")
            return
        tensors = list(_tensors_of(proto.graph))
        if sum(len(tensor.raw_data) for tensor in tensors) > _MAX_INLINE_BYTES:
            with self._creating(f"{file_name}.data") as file:
                for tensor in tensors:
                    if len(data := tensor.raw_data) >= _MIN_EXTERNAL_BYTES:
                        set_external_data(tensor, f"{file_name}.data", file.tell(), len(data))
                        file.write(data)
                        tensor.ClearField("raw_data")
        self._write(file_name, proto.SerializeToString())

    def code(
        self, target: Target, program: Program, executable: Executable, graph: ir.Graph
    ) -> None:
        """Write a target's steps, the TIR of its kernels and, for a GPU, their source."""
        if self._folder is None:
            return
        prefix, device = self._next_prefix(target.name), executable.device
        modules = [executable.kernels, *([device.kernels] if device else [])]
        functions = [
            (variable.name_hint, function)
            for module in modules
            for variable, function in module.functions_items()
        ]
        heading = f"# {target.name}, {executable.executor} executor"
        listing = _StepListing(program, functions).lines(graph)
        self._write(f"{prefix}-steps.txt", "\n".join([heading, *listing, ""]).encode())
        scripts = (_TIR_PREAMBLE.sub("", function.script()) + "\n" for _, function in functions)
        self._write(f"{prefix}-tir.txt", "\n\n".join(scripts).encode())
        if target.gpu and device:
            source = kernel_source(target.gpu, device.kernels, device.threads)
            suffix = "cu" if target.gpu.backend == "cuda" else "cl"
            self._write(f"{prefix}-gpu.{suffix}", source.encode())

    def _next_prefix(self, name: str) -> str:
        self._count += 1
        return f"{self._count:02}-{re.sub(r'[^A-Za-z0-9_+]+', '-', name)}"

    def _write(self, name: str, content: bytes) -> None:
        with self._creating(name) as file:
            file.write(content)

    @contextmanager
    def _creating(self, name: str) -> Iterator[BinaryIO]:
        assert self._folder is not None
        with self._reporting_failure():
            with (self._folder / name).open("xb") as file:
                self._index[name] = None
                self._save_index()
                yield file
            self._index[name] = _stamp(self._folder / name)
            self._save_index()

    def _save_index(self) -> None:
        assert self._folder is not None
        with replacing(self._folder / _INDEX) as file:
            file.write(json.dumps(self._index).encode())

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CompileError(
                f"--dump: cannot write into {printable(str(self._folder))}: {error.strerror}. "
                "Name another folder."
            ) from error


def _stamp(file: Path) -> list[int]:
    status = file.lstat()
    return [status.st_size, status.st_mtime_ns]


def _earlier_dump(folder: Path, source: Any) -> list[Path]:
    """Return the earlier dump's files. Refuse a folder in which others could pass for them."""
    try:
        index = dict(json.loads((folder / _INDEX).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        index = {}
    model = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    files = sorted(file for file in folder.iterdir() if _DUMP_FILE.fullmatch(file.name))
    for file in files:
        if model is not None and os.path.realpath(model) == os.path.realpath(file):
            problem = "is the model to compile"
        elif file.name not in index or index[file.name] not in (None, _stamp(file)):
            problem = "is named like a dump's file, but is not as an earlier dump left it"
        else:
            continue
        raise CompileError(
            f"--dump: {printable(str(file))} {problem}. Move it away, or name another folder."
        )
    return files


def _as_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.to_proto(model)
    if all(each.domain != shapes.DOMAIN for each in proto.opset_import):
        proto.opset_import.add(domain=shapes.DOMAIN, version=1)
    _annotate(model.graph, proto.graph)
    return proto


def _annotate(graph: ir.Graph, proto: onnx.GraphProto) -> None:
    """Put what the passes know of dynamic shapes, which ONNX has no field for, in doc strings."""
    for node, written in zip(graph, proto.node, strict=True):
        if (requirement := node.meta.get(shapes.REQUIREMENT)) is not None:
            written.doc_string = f"requires {requirement.condition}"
        elif node.outputs and (sizes := node.outputs[0].meta.get(shapes.SIZES)) is not None:
            written.doc_string = f"elements: {', '.join(map(str, sizes.flat))}"
        for attribute in written.attribute:
            if attribute.HasField("g"):
                _annotate(node.attributes[attribute.name].as_graph(), attribute.g)


def _tensors_of(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            yield from _tensors_of(attribute.g)


class _StepListing:
    """A program as text. Kernels have the names under which the TIR and GPU source list them."""

    def __init__(self, program: Program, functions: Sequence[tuple[str, Any]]) -> None:
        self._program = program
        self._kernel_names = {_code_hash(function): name for name, function in functions}
        self._storage_names: dict[Storage, str] = {}
        for role, views in (("input", program.inputs), ("output", program.outputs)):
            for number, view in enumerate(views):
                self._storage_names.setdefault(view.storage, f"{role}{number}")

    def lines(self, graph: ir.Graph) -> Iterator[str]:
        yield "# Each kernel call follows a comment with the graph's nodes that it computes."
        yield "# It writes the storages marked *, and +N is an offset in elements."
        yield "# In TIR, a storage is two parameters: its memory and an offset into it."
        yield ""
        views = *self._program.inputs, *self._program.outputs
        for value, view in zip((*graph.inputs, *graph.outputs), views, strict=True):
            yield f"{value.name!r} is {self._view(view)}"
        yield ""
        yield "while loading, where a later step needs the result:"
        yield from self._block(self._program.loading, "    ")
        yield ""
        yield from self._block(self._program.steps, "")
        yield ""
        yield from (f"{name}: {each.size} bytes" for each, name in self._storage_names.items())

    def _block(self, block: Sequence[Step], indent: str) -> Iterator[str]:
        for step in block:
            if isinstance(step, steps.Branch):
                yield f"{indent}if {step.condition}:"
                yield from self._block(step.then, f"{indent}    ")
                yield f"{indent}else:"
                yield from self._block(step.otherwise, f"{indent}    ")
            elif isinstance(step, steps.Repeat):
                yield f"{indent}while {step.condition}:"
                yield from self._block(step.body, f"{indent}    ")
            else:
                if isinstance(step, Kernel) and step.nodes:
                    nodes = (f"{node.op_type} {name_of(node)!r}" for node in step.nodes)
                    yield f"{indent}# {', '.join(dict.fromkeys(nodes))}"
                yield indent + self._step(step)

    def _step(self, step: Step) -> str:
        if isinstance(step, Kernel):
            return self._call(step)
        if isinstance(step, shapes.Requirement):
            return f"require {step.condition}, {step.message!r}"
        if isinstance(step, steps.Read):
            return f"{step.symbol} = read {self._view(step.view)}"
        if isinstance(step, steps.Assign):
            return "; ".join(f"{symbol} = {size}" for symbol, size in step.values.items()) or "pass"
        if isinstance(step, steps.Grow):
            return f"grow {self._storage(step.storage)} to {step.size} bytes"
        assert isinstance(step, steps.Transfer)
        return f"copy {self._storage(step.storage)} to the {step.to.value}"

    def _call(self, kernel: Kernel) -> str:
        arguments = []
        for argument in kernel.arguments:
            if isinstance(argument, Address):
                mark = "*" if argument.storage in kernel.writes else ""
                offset = "" if argument.offset == 0 else f"+{argument.offset}"
                arguments.append(f"{mark}{self._storage(argument.storage)}{offset}")
            else:
                arguments.append(str(argument))
        name = kernel.name
        if kernel.function is not None:
            name = self._kernel_names.get(_code_hash(kernel.function), name)
        if isinstance(kernel, GpuKernel):
            name += f"<<<{kernel.blocks}, {kernel.block_threads}>>>"
        return f"{name}({', '.join(arguments)})"

    def _view(self, view: View) -> str:
        shape, strides = (", ".join(map(str, sizes)) for sizes in (view.shape, view.strides))
        offset = "" if view.offset == 0 else f"+{view.offset}"
        return f"{self._storage(view.storage)}{offset}: {view.dtype}[{shape}], strides [{strides}]"

    def _storage(self, storage: Storage) -> str:
        role = "weights" if storage in self._program.constants else "buffer"
        return self._storage_names.setdefault(storage, f"{role}{len(self._storage_names)}")


def _code_hash(function: Any) -> int:
    """Return a hash that is equal for kernels of the same code, whatever their names."""
    unnamed = function.with_attr("global_symbol", "")
    return int(tvm_ffi.structural_hash(unnamed, map_free_vars=True))
