"""Programs from torch.export."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from compiler.errors import CompileError, summarize
from compiler.frontends.imported import Imported, Request
from compiler.frontends.pytorch import conversion
from compiler.frontends.pytorch.archive import rewrite_archive
from compiler.frontends.pytorch.naming import Place, output_names, stored_places
from sdk.errors import SightpackError

_TRAINING_FLAGS = ("train", "training")


def import_file(path: Path, request: Request) -> Imported:
    try:
        data = path.read_bytes()
        archive, places = rewrite_archive(path.name, data, request.trust_code)
        program = torch.export.load(archive)
    except SightpackError:
        raise
    except Exception as error:
        raise CompileError(
            f"PyTorch {torch.__version__} cannot load {path.name!r} ({summarize(error)}): if the "
            "file is whole, save it again with this release of PyTorch."
        ) from error
    return import_program(path.name, program, request, places, hashlib.sha256(data).hexdigest())


def import_program(
    name: str,
    program: Any,
    request: Request,
    places: Sequence[Place] | None = None,
    sha256: str | None = None,
) -> Imported:
    """`places` say where each result stood, if the program's own structure has been flattened."""
    _refuse_training(name, program)
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    signature = program.graph_signature
    given = [spec.arg for spec in signature.input_specs if spec.kind.name == "USER_INPUT"]
    results = [spec.arg for spec in signature.output_specs if spec.kind.name == "USER_OUTPUT"]
    if not all(_is_tensor(arg) or hasattr(arg, "value") for arg in given):
        raise CompileError(
            f"{name!r} takes a number that varies as an argument: export it with that number "
            "fixed, or given as a tensor."
        )
    if not all(_is_tensor(arg) or getattr(arg, "value", 0) is None for arg in results):
        raise CompileError(f"{name!r} returns more than tensors: export it with only those.")
    example = {arg.name: _example(values[arg.name]) for arg in given if _is_tensor(arg)}
    places = _places(program, len(results)) if places is None else places
    kept = [place for place, arg in zip(places, results, strict=True) if _is_tensor(arg)]
    proto = conversion.from_program(name, program, list(example), output_names(kept, example))
    say_limits(program, list(example), request)
    module = program.module()

    def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
        named = dict(zip(example, tensors, strict=True))
        flat = [named[arg.name] if _is_tensor(arg) else arg.value for arg in given]
        args, kwargs = pytree.tree_unflatten(flat, program.call_spec.in_spec)
        return [leaf for leaf in pytree.tree_leaves(module(*args, **kwargs)) if leaf is not None]

    return conversion.as_imported(name, proto, call, example, request, sha256, program)


def say_limits(program: Any, names: Sequence[str], request: Request) -> None:
    """Beyond its bounds, a program may have left out a branch that the model would take."""
    users = program.graph_signature.user_inputs
    inputs = [node.meta.get("val") for node in program.graph.nodes if node.name in users]
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    for name, tensor in zip(names, tensors, strict=True):
        for axis, size in enumerate(tensor.shape):
            is_open = isinstance(size, torch.SymInt)
            bounds = program.range_constraints.get(size.node.expr) if is_open else None  # type: ignore[attr-defined, unused-ignore]
            if bounds is not None and (bounds.lower > 2 or bounds.upper < 2**31):
                upper = f"to {bounds.upper}" if bounds.upper < 2**31 else "up"
                request.say(
                    f"PyTorch exported dimension {axis} of {name!r} for sizes from {bounds.lower} "
                    f"{upper}; the package does not check that."
                )


def _is_tensor(argument: Any) -> bool:
    return type(argument).__name__ == "TensorArgument"


def _example(value: Any) -> torch.Tensor:
    sizes = [size if isinstance(size, int) else size.node.hint for size in value.shape]
    return torch.zeros(sizes, dtype=value.dtype)


def _places(program: Any, count: int) -> list[Place]:
    try:
        return list(
            stored_places(json.loads(pytree.treespec_dumps(program.call_spec.out_spec))[1], {})
        )
    except (NotImplementedError, TypeError):  # a type that has no name to be saved under
        return [(index,) for index in range(count)]


def _refuse_training(name: str, program: Any) -> None:
    for node in conversion.calls(program):
        if "dropout" in str(node.target) or "batch_norm" in str(node.target):
            parameters = [argument.name for argument in node.target._schema.arguments]
            given = dict(zip(parameters, node.args, strict=False)) | node.kwargs
            # A batch normalisation without running statistics works like this in any mode.
            has_effect = given.get("p") or given.get("running_mean") is not None
            if has_effect and any(given.get(flag) for flag in _TRAINING_FLAGS):
                raise CompileError(
                    f"{name!r} was exported in training mode (see its node {node.name!r}): call "
                    "model.eval() and export it again."
                )
