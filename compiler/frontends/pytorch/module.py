"""A torch.nn.Module in memory."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import onnx
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from compiler.errors import CompileError, summarize
from compiler.frontends.imported import Imported, Request
from compiler.frontends.pytorch import conversion
from compiler.frontends.pytorch.naming import Place, leaves, output_names
from compiler.frontends.pytorch.program import say_limits
from compiler.frontends.pytorch.sizes import Shapes, checked_shape, example_sizes
from compiler.frontends.reference import OnnxReference
from sdk.compare import relative_error

# Heights and widths to try for the example. Uneven ones come first, lest an exporter tie them.
_SIDES = ((224, 256), (224, 224), (256, 256), (384, 384), (512, 512), (640, 640), (32, 32))
_OTHER_SIDES = (288, 160)
# A size that stuck shows as far more than this.
_TRACE_SLACK = 1e-3


class StuckSidesError(CompileError):
    """The model's code computes with its sizes in a way that an export cannot follow."""


def import_live(module: Any, request: Request) -> Imported:
    name = type(module).__name__
    if not request.shapes:
        first = next(iter(_parameters(module)), "x")
        raise CompileError(
            f"A PyTorch module does not state its inputs: pass them as shapes={{{first!r}: "
            "[1, 3, 224, 224]}, with a name such as 'batch' for each size that varies."
        )
    shapes = {key: checked_shape(key, shape) for key, shape in request.shapes.items()}
    return convert_module(name, _own_copy(module), shapes, request)


def convert_module(
    name: str,
    module: Any,
    shapes: Shapes,
    request: Request,
    results: Sequence[str] = (),
    trace: bool = False,
    sha256: str | None = None,
) -> Imported:
    """`results` picks among the named results. `trace` suits models that never branch on data."""
    flat = _Flat(module, list(shapes), results).eval()
    example, places = _find_example(name, flat, shapes)
    outputs = output_names(places, shapes)
    program = None
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        proto = _traced(name, flat, example, shapes, outputs)
    elif trace:
        proto = _traced(name, flat, example, shapes, outputs)
        if _sides_stuck(proto, flat, example, shapes):
            raise StuckSidesError(
                f"{name!r} can be exported for only one picture size: give --shape a number for "
                "the height and the width."
            )
    else:
        try:
            program = _exported(flat, example, shapes)
        except GuardOnDataDependentSymNode as error:
            raise CompileError(
                f"{name!r} branches on the values in a tensor, of which an export would keep one "
                "path: write that branch with torch.cond, or pass torch.jit.script(module)."
            ) from error
        except Exception as error:
            raise conversion.cannot_convert(name, error) from error
        proto = conversion.from_program(name, program, list(shapes), outputs)
        say_limits(program, list(shapes), request)
    tensors = dict(zip(shapes, example, strict=True))
    return conversion.as_imported(name, proto, flat, tensors, request, sha256, program)


class _Flat(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """The module, with tensors by position in and a tuple of tensors out."""

    def __init__(self, module: Any, inputs: Sequence[str], results: Sequence[str]) -> None:
        super().__init__()
        self.module = module
        self._results = results
        self._keywords = inputs if set(inputs) <= set(_parameters(module)) else None

    def named_results(self, *tensors: torch.Tensor) -> list[tuple[Place, torch.Tensor]]:
        if self._keywords:
            result = self.module(**dict(zip(self._keywords, tensors, strict=True)))
        else:
            result = self.module(*tensors)
        if self._results:
            result = {key: result[key] for key in self._results}
        return [(place, leaf) for place, leaf in leaves(result) if isinstance(leaf, torch.Tensor)]

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensor for _, tensor in self.named_results(*tensors))


def _parameters(module: Any) -> list[str]:
    try:
        found = inspect.signature(module.forward).parameters.values()
    except ValueError:  # a ScriptModule
        return []
    return [p.name for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def _own_copy(module: Any) -> Any:
    """Modes, devices and caches change on the way, and the caller's module must not."""
    # Weight normalisation keeps tensors that are part of a computation, which refuse to be copied.
    memo = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        return copy.deepcopy(module, memo).cpu()
    except Exception as error:
        raise CompileError(
            f"Cannot make a copy of {type(module).__name__!r} on the CPU ({summarize(error)}): "
            "pass torch.export.export(module.eval(), example) instead."
        ) from error


def _find_example(name: str, flat: _Flat, shapes: Shapes) -> tuple[list[torch.Tensor], list[Place]]:
    """Inputs that the module accepts, and the places of its results."""
    dtype = next((p.dtype for p in flat.parameters() if p.is_floating_point()), torch.float32)
    if dtype == torch.bfloat16:
        raise CompileError(f"{name!r} takes bfloat16, which a package cannot: pass module.float().")
    random, refusals = torch.Generator().manual_seed(0), []
    for sizes in dict.fromkeys(example_sizes(shapes, sides) for sides in _SIDES):
        example = [torch.rand(size, generator=random, dtype=dtype) for size in sizes]
        try:
            with torch.no_grad():
                results = flat.named_results(*(tensor.clone() for tensor in example))
        except Exception as error:
            refusals.append((sizes, error))
            continue
        if not results:
            raise CompileError(f"{name!r} returns no tensors, so there is nothing to compile.")
        return example, [place for place, _ in results]
    sizes, cause = refusals[0]
    tried = ", ".join(f"{key} {list(size)}" for key, size in zip(shapes, sizes, strict=True))
    raise CompileError(
        f"{name!r} does not run on float inputs {tried} ({summarize(cause)}): give the shapes that "
        "it takes, or compile torch.export.export(module, example) for inputs of other types."
    ) from cause


def _exported(flat: _Flat, example: Sequence[torch.Tensor], shapes: Shapes) -> Any:
    varies = torch.export.Dim.DYNAMIC
    open_axes = tuple(
        {axis: varies for axis, size in enumerate(shape) if isinstance(size, str)}
        for shape in shapes.values()
    )
    with torch.no_grad():
        return torch.export.export(flat, tuple(example), dynamic_shapes=(open_axes,), strict=False)


def _traced(
    name: str, flat: _Flat, example: Sequence[torch.Tensor], shapes: Shapes, outputs: Sequence[str]
) -> onnx.ModelProto:
    # The tracer follows a script's control flow only if that is what it is given.
    whole = flat.module if isinstance(flat.module, torch.jit.ScriptModule) else flat
    try:
        with torch.no_grad():
            return conversion.from_trace(whole, example, shapes, outputs)
    except Exception as error:
        raise conversion.cannot_convert(name, error) from error


def _sides_stuck(
    proto: onnx.ModelProto, flat: _Flat, example: Sequence[torch.Tensor], shapes: Shapes
) -> bool:
    """Whether tracing has turned the example's open sides into constants."""
    sizes = example_sizes(shapes, _OTHER_SIDES)
    if sizes == tuple(tensor.shape for tensor in example):
        return False
    random = torch.Generator().manual_seed(1)
    others = [torch.rand(size, generator=random) for size in sizes]
    try:
        with torch.no_grad():
            expected = flat(*others)
    except Exception:  # The module takes few sizes, and verification will try those.
        return False
    feeds = {key: tensor.numpy() for key, tensor in zip(shapes, others, strict=True)}
    outputs = [value.name for value in proto.graph.output]
    try:
        found = OnnxReference(proto.SerializeToString(), None).run(feeds, outputs, {})
    except CompileError:
        return True
    pairs = zip(found.values(), expected, strict=True)
    return any(relative_error(ours, theirs.numpy()) > _TRACE_SLACK for ours, theirs in pairs)
