"""The int8 kernels' NEON loops on simulated Arm cores: `python -m benchmarks.int8_arm`.

It compiles single layers, finds their innermost loops, and has llvm-mca time those. llvm-mca models
the pipelines but no caches, so the figures are upper limits. It needs LLVM 17 or later.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.tables import print_row, start_table
from compiler import compile_model
from sdk.package.reading import Package

# LLVM gives the Cortex-A76 the A57's pipelines. The Neoverse N1 is the same core, and has its own.
_CORES = {"Cortex-A53": "cortex-a53", "Cortex-A76": "neoverse-n1"}
_RUNS = (("aarch64", "Cortex-A53"), ("aarch64", "Cortex-A76"), ("aarch64-dotprod", "Cortex-A76"))
_CHANNELS, _SIDE, _ITERATIONS = 96, 40, 50
# The products of each multiplying instruction, and the sums that each conversion to float takes.
_PRODUCTS = {"sdot": 16, "smlal": 4, "smlal2": 4, "smull": 4, "smull2": 4}
_SUMS = {"scvtf": 4}
_BRANCH = re.compile(r"(?:b\.\w+|b|cbn?z|tbn?z)\s.*?0x([0-9a-f]+)")


class _Layer(NamedTuple):
    name: str
    side: int
    is_depthwise: bool
    activation: str


_LAYERS = (
    _Layer("1x1", 1, False, "SiLU"),
    _Layer("3x3", 3, False, "ReLU"),
    _Layer("Depthwise 3x3", 3, True, "ReLU"),
)


def _model(layer: _Layer) -> onnx.ModelProto:
    """The layer, and one for another kernel after it, so that its result is stored in bytes."""
    rng, weights = np.random.default_rng(0), []

    def convolution(source: str, result: str, side: int, is_depthwise: bool) -> onnx.NodeProto:
        groups = _CHANNELS if is_depthwise else 1
        numbers = rng.standard_normal((_CHANNELS, _CHANNELS // groups, side, side), np.float32)
        weights.append(numpy_helper.from_array(numbers, f"{result} weights"))
        inputs = [source, weights[-1].name]
        return helper.make_node("Conv", inputs, [result], group=groups, pads=[side // 2] * 4)

    activations = {
        "ReLU": [helper.make_node("Relu", ["sums"], ["active"])],
        "SiLU": [
            helper.make_node("Sigmoid", ["sums"], ["gate"]),
            helper.make_node("Mul", ["sums", "gate"], ["active"]),
        ],
    }
    nodes = [
        helper.make_node("Transpose", ["x"], ["image"], perm=[0, 3, 1, 2]),
        convolution("image", "sums", layer.side, layer.is_depthwise),
        *activations[layer.activation],
        convolution("active", "y", 1 if layer.is_depthwise else 3, not layer.is_depthwise),
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, (1, _SIDE, _SIDE, _CHANNELS))
    graph = helper.make_graph(nodes, "layer", [x], [onnx.ValueInfoProto(name="y")], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def _listings(layer: _Layer, tools: Path) -> dict[str, str]:
    """Return each target's disassembled code."""
    x = np.random.default_rng(0).standard_normal((1, _SIDE, _SIDE, _CHANNELS), np.float32)
    targets, listings = list(dict(_RUNS)), {}
    with tempfile.TemporaryDirectory() as folder:
        package, code = Path(folder, "layer.sight"), Path(folder, "code.so")
        compile_model(
            _model(layer),
            package,
            targets,
            "raw",
            precision="int8",
            inputs={"x": x},
            verify=False,
            progress=None,
        )
        with Package(package) as opened:
            for variant in opened.manifest.variants:
                code.write_bytes(opened.read([variant.code])[variant.code].data)
                listings[variant.target] = _run(
                    tools / "llvm-objdump", "-d", "--no-show-raw-insn", "--mattr=+dotprod", code
                )
    return listings


def _innermost_loops(listing: str, is_depthwise: bool) -> Iterator[tuple[str, list[str]]]:
    """Yield the kernel's name and the instructions of each loop that has no branch inside."""
    for function in listing.split("\n\n"):
        kernel = re.match(r"\w+ <__tvm_ffi_integer_([a-z]+)", function)
        if kernel is None or (kernel[1] == "depthwise") != is_depthwise:
            continue
        run: dict[int, str] = {}
        for address, instruction in re.findall(r"^ *([0-9a-f]+):\s+([^/\n]+)", function, re.M):
            if branch := _BRANCH.match(instruction):
                if (start := int(branch[1], 16)) in run:
                    body = [text for at, text in run.items() if at >= start]
                    # An address is no operand that llvm-mca can read.
                    body = [re.sub(r"0x\w+ <.*", "top", text) for text in (*body, instruction)]
                    yield kernel[1], body
                run = {}
            else:
                run[int(address, 16)] = instruction


def _cycles(loop: list[str], core: str, tools: Path) -> float:
    flags = "-mtriple=aarch64", f"-mcpu={_CORES[core]}", f"-iterations={_ITERATIONS}"
    report = _run(tools / "llvm-mca", *flags, text="\n".join(["top:", *loop]))
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / _ITERATIONS


def _run(*command: object, text: str | None = None) -> str:
    words = list(map(str, command))
    try:
        return subprocess.run(words, input=text, capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        raise SystemExit(f"There is no {words[0]}; --llvm names the folder.") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llvm", type=Path, default=Path(), help="LLVM's tools, if not on PATH")
    tools = parser.parse_args().llvm
    start_table(
        "The int8 kernels' innermost loops, simulated by llvm-mca.",
        *("Layer", "Target", "Core", "Kernel", "Loop", "Instructions", "Cycles", "For each cycle"),
    )
    for layer in _LAYERS:
        listings = _listings(layer, tools)
        for target, core in _RUNS:
            loops = list(_innermost_loops(listings[target], layer.is_depthwise))
            kinds = ("Products", _PRODUCTS, "products"), (layer.activation, _SUMS, "outputs")
            for name, table, unit in kinds:
                counts = [sum(table.get(text.split()[0], 0) for text in body) for _, body in loops]
                if count := max(counts, default=0):
                    kernel, loop = loops[counts.index(count)]
                    cycles = _cycles(loop, core, tools)
                    figures = len(loop), f"{cycles:.0f}", f"{count / cycles:.2f} {unit}"
                    print_row(layer.name, target, core, kernel, name, *figures)


if __name__ == "__main__":
    main()
