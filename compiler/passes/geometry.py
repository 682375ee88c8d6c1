"""Where a convolution's or pool's windows fall, as ONNX Runtime reckons it.

ONNX's own shape inference rounds differently in places, and the reference decides.
"""

from dataclasses import dataclass

import onnx_ir as ir

from compiler import dims
from compiler.dims import Dim
from compiler.passes.values import OpenFormError, attribute, operand, shape_of

# The key in a node's `meta` of pads that depend on the input's size.
PADS = "pads"


@dataclass(frozen=True)
class Window:
    """A convolution's or pool's geometry, with nothing left implicit."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[Dim]
    output_padding: list[int]
    output: list[Dim]


def window_of(node: ir.Node) -> Window:
    sizes = shape_of(operand(node, 0))[2:]
    count = len(sizes)
    is_pool = node.op_type.endswith("Pool")
    kernel = list(attribute(node, "kernel_shape") if is_pool else shape_of(operand(node, 1))[2:])
    if not dims.is_static(*kernel):
        raise OpenFormError("a kernel whose size is only known at run time")
    strides = list(attribute(node, "strides") or [1] * count)
    dilations = list(attribute(node, "dilations") or [1] * count)
    extra = list(attribute(node, "output_padding") or [0] * count)
    auto_pad = attribute(node, "auto_pad") or "NOTSET"
    pads = list((auto_pad == "NOTSET" and attribute(node, "pads")) or [0] * 2 * count)
    pads = list(node.meta.get(PADS, pads))
    wanted = attribute(node, "output_shape")
    output = []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        reach = (kernel[axis] - 1) * dilations[axis] + 1
        if node.op_type == "ConvTranspose":
            full = dims.canonical((size - 1) * stride + reach + extra[axis])
            if wanted or auto_pad.startswith("SAME"):
                total = dims.canonical(full - (wanted[axis - count] if wanted else size * stride))
                pads[axis::count] = _share(total, auto_pad)
                if wanted and dims.less(total, 0) == 1:
                    extra[axis] -= total
            output.append(wanted[axis - count] if wanted else full - sum(pads[axis::count]))
            continue
        if auto_pad.startswith("SAME"):
            # As ONNX specifies. ONNX Runtime leaves a pool's dilation out of this.
            steps = dims.ceil_div(size, stride) - 1
            pads[axis::count] = _share(steps * stride + reach - size, auto_pad)
            if not attribute(node, "ceil_mode"):
                output.append(steps + 1)
                continue
        room = size + sum(pads[axis::count]) - reach
        steps = dims.floor_div(room, stride)
        if attribute(node, "ceil_mode"):
            steps = dims.floor_div(room + stride - 1, stride)
            # Rounding up adds a window, unless that would start in the padding behind the data.
            if dims.at_most(pads[count + axis] + stride, reach) != 1:
                steps -= dims.at_most(size + pads[axis], steps * stride)
        output.append(steps + 1)
    pads, output = ([dims.canonical(size) for size in sizes] for sizes in (pads, output))
    return Window(kernel, strides, dilations, pads, extra, output)


def same_windows(old: ir.Node, result: ir.Value) -> ir.Value:
    """The result of a node made with the attributes of `old`, which now has its pads too."""
    new = result.producer()
    if new is not None and PADS in old.meta:
        new.meta[PADS] = old.meta[PADS]
    return result


def _share(total: Dim, auto_pad: str) -> list[Dim]:
    total = dims.maximum(total, 0)
    half = dims.floor_div(total, 2)
    return [half, total - half] if auto_pad == "SAME_UPPER" else [total - half, half]
