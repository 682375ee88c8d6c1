"""Giving every input a static shape."""

import math
import operator
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence

import onnx_ir as ir

from compiler.errors import CompileError
from sdk.text import printable

# A batch of 64 RGB pictures of 3840x2160 fits.
LARGEST_INPUT_ELEMENTS = 2**31 - 1
_MOST_NAMES_LISTED = 12
_CHANNEL_COUNTS = (1, 3, 4)

_Dims = list[int | None]


def find_name(wanted: str, names: Collection[str]) -> str | None:
    """TensorFlow's tensor names are accepted with or without ":0"."""
    spellings = (wanted, f"{wanted}:0", wanted.removesuffix(":0"))
    return next((name for name in spellings if name in names), None)


def list_names(names: Sequence[str]) -> str:
    listed = ", ".join(map(repr, names[:_MOST_NAMES_LISTED]))
    return listed + (", ..." if len(names) > _MOST_NAMES_LISTED else "")


def match_shapes(
    inputs: Sequence[ir.Value], shapes: Mapping[str, Sequence[int | str]]
) -> dict[ir.Value, list[int]]:
    """Check the user's shapes against the inputs that they name."""
    by_name = {str(value.name): value for value in inputs}
    matched = {}
    for wanted, dims in shapes.items():
        name = find_name(wanted, by_name)
        if name is None:
            raise CompileError(
                f"--shape names {wanted!r}, but the model's inputs are {list_names(list(by_name))}."
            )
        matched[by_name[name]] = _check_shape(by_name[name], dims)
    return matched


def pin_inputs(
    inputs: Sequence[ir.Value],
    given: Mapping[ir.Value, list[int]],
    metadata: Mapping[str, str],
    say: Callable[[str], None],
) -> None:
    symbols = {
        dim.value: size
        for value, sizes in given.items()
        for dim, size in zip(value.shape or (), sizes, strict=False)
        if isinstance(dim, ir.SymbolicDim) and dim.value and dim.value.isidentifier()
    }
    still_open = {}
    for value in inputs:
        if not isinstance(value.type, ir.TensorType):
            raise CompileError(
                f"The input {value.name!r} is not a tensor of a stated type. Export the model "
                "with plain tensors as its inputs."
            )
        dims: _Dims | None
        dims = [*given[value]] if value in given else _guess(value, symbols, metadata, say)
        sizes = [size for size in dims or () if size is not None]
        if dims is None or len(sizes) < len(dims):
            still_open[value] = dims
            continue
        if math.prod(sizes) > LARGEST_INPUT_ELEMENTS:
            raise CompileError(
                f"The input {value.name!r} of shape {sizes} has more than "
                f"{LARGEST_INPUT_ELEMENTS:,} elements. Use a smaller size or batch."
            )
        value.shape = ir.Shape(sizes)
    if still_open:
        described = ", ".join(f"{value.name!r} is {_declared(value)}" for value in still_open)
        flags = " ".join(_example_flag(value, dims) for value, dims in still_open.items())
        raise CompileError(
            f"Only static shapes compile today, and the input {described}. Pass the sizes that "
            f"you will use, for example: {flags}"
        )


def _fixed_dims(value: ir.Value) -> _Dims | None:
    # Exporters spell an open dimension as a name, as nothing, as -1 and as 0.
    if value.shape is None:
        return None
    return [dim if isinstance(dim, int) and dim > 0 else None for dim in value.shape]


def _declared(value: ir.Value) -> str:
    if value.shape is None:
        return "of unknown rank"
    dims = (dim if isinstance(dim, int) else dim.value or "?" for dim in value.shape)
    return printable(f"[{', '.join(map(str, dims))}]")


def _check_shape(value: ir.Value, dims: Sequence[int | str]) -> list[int]:
    try:
        if isinstance(dims, str):
            raise TypeError
        sizes = [int(dim) if isinstance(dim, str) else operator.index(dim) for dim in dims]
    except (TypeError, ValueError):
        sizes = [0]
    if min(sizes, default=1) < 1:
        raise CompileError(
            f"The shape {dims!r} for {value.name!r} must be a list of positive whole numbers: "
            "only static shapes compile today."
        )
    fixed = _fixed_dims(value)
    if fixed is None:
        return sizes
    if len(fixed) != len(sizes):
        raise CompileError(
            f"The input {value.name!r} has {len(fixed)} dimensions, {_declared(value)}, but "
            f"--shape gives {len(sizes)}."
        )
    for axis, (known, size) in enumerate(zip(fixed, sizes, strict=True)):
        if known not in (None, size):
            raise CompileError(
                f"The input {value.name!r} is {_declared(value)}: dimension {axis} is fixed at "
                f"{known}, but --shape gives {size}. Export the model again at the size you want."
            )
    return sizes


def _picture_axes(dims: _Dims) -> tuple[int, int] | None:
    """The axes of height and width, if the tensor may be a picture or a batch of them."""
    if len(dims) not in (3, 4):
        return None
    last = len(dims) - 1
    if dims[-1] in _CHANNEL_COUNTS and dims[-3] not in _CHANNEL_COUNTS:
        return last - 2, last - 1
    return (last - 1, last) if len(dims) == 4 or dims[0] in _CHANNEL_COUNTS else None


def _guess(
    value: ir.Value,
    symbols: Mapping[str, int],
    metadata: Mapping[str, str],
    say: Callable[[str], None],
) -> _Dims | None:
    dims = _fixed_dims(value)
    if dims is None or value.shape is None:
        return None
    for axis, dim in enumerate(value.shape):
        if isinstance(dim, ir.SymbolicDim) and dim.value in symbols:
            dims[axis] = symbols[str(dim.value)]
    picture, label = _picture_axes(dims), repr(value.name)
    # [?, ?, 3] is one picture, but [?, 4, 3] is as likely a batch.
    is_height = picture == (0, 1) and dims[1] is None
    if len(dims) > 1 and dims[0] is None and not is_height:
        dims[0] = 1
        say(f"The batch size of {label} is open: compiling for 1 (--shape sets another).")
    stated = [int(number) for number in re.findall(r"\d{1,6}", metadata.get("imgsz", ""))]
    if picture and len(stated) in (1, 2) and all(stated):
        sizes = dict(zip(picture, (stated[0], stated[-1]), strict=True))
        if all(dims[axis] is None for axis in sizes):
            dims = [sizes.get(axis, dim) for axis, dim in enumerate(dims)]
            say(
                f"The height and width of {label} are open: compiling for {stated[0]} and "
                f"{stated[-1]}, from the model's imgsz metadata (--shape sets others)."
            )
    return dims


def _example_flag(value: ir.Value, dims: _Dims | None) -> str:
    dims = [1, None, None, None] if dims is None else dims
    picture = _picture_axes(dims)
    other = 3 if picture else 1
    sizes = [dim or (224 if axis in (picture or ()) else other) for axis, dim in enumerate(dims)]
    return "--shape " + shlex.quote(printable(f"{value.name}={','.join(map(str, sizes))}"))
