"""The source's own answers, from PyTorch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from compiler.errors import CompileError, summarize
from compiler.frontends.imported import Tensors

# The functions whose result a near-tie can tip, and the ONNX operator that each becomes.
_STEPS = {"topk": "TopK", "sort": "TopK", "argsort": "TopK", "argmax": "ArgMax", "argmin": "ArgMin"}

Call = Callable[..., Sequence[torch.Tensor]]


class TorchReference:
    framework = "PyTorch"

    def __init__(self, call: Call, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._call = call
        self._inputs = inputs
        self._outputs = outputs
        self._operands: dict[str, list[str]] = {}
        self.last_refusal = ""

    @property
    def tensor_names(self) -> frozenset[str]:
        operands = (name for names in self._operands.values() for name in names)
        return frozenset([*self._inputs, *self._outputs, *operands])

    def find_steps(self, graph: onnx.GraphProto, example: Sequence[torch.Tensor]) -> None:
        """PyTorch's tensors have no names, so its calls are paired with the nodes in order."""
        operands = {
            kind: [node.input[0] for node in graph.node if node.op_type == kind]
            for kind in _STEPS.values()
        }
        if any(operands.values()):
            with torch.no_grad(), _Steps({}, {}) as steps:
                self._call(*(tensor.clone() for tensor in example))
            self._operands = {
                kind: names for kind, names in operands.items() if len(names) == steps.counts[kind]
            }

    def run(
        self, feeds: Tensors, names: Sequence[str], forced: Tensors, patience: float | None = None
    ) -> dict[str, NDArray[Any]]:
        steps = _Steps(self._operands, forced)
        try:
            # Copies, since a module may write to its inputs.
            tensors = [torch.from_numpy(np.array(feeds[name])) for name in self._inputs]
            with torch.no_grad():
                if set(names) <= set(self._outputs) and not forced:
                    results = self._call(*tensors)
                else:
                    with steps:
                        results = self._call(*tensors)
            found = {**feeds, **steps.seen, **_arrays(zip(self._outputs, results, strict=True))}
            return {name: found[name] for name in names}
        except Exception as error:
            self.last_refusal = summarize(error)
            raise CompileError(
                f"PyTorch, the reference for verification, cannot run the source model: "
                f"{self.last_refusal}. Fix the model, or pass --no-verify to compile it unchecked."
            ) from error


def _arrays(named: Iterable[tuple[str, torch.Tensor]]) -> dict[str, NDArray[Any]]:
    return {name: tensor.numpy(force=True).copy() for name, tensor in named}


class _Steps(torch.overrides.TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Records the operand of each step, and swaps in the forced ones."""

    def __init__(self, operands: Mapping[str, Sequence[str]], forced: Tensors) -> None:
        super().__init__()
        self._operands = operands
        self._forced = forced
        self.counts = dict.fromkeys(_STEPS.values(), 0)
        self.seen: dict[str, NDArray[Any]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kind = _STEPS.get(getattr(func, "__name__", "").partition(".")[0])
        # Without an axis, ArgMax reads a flattened copy.
        flattens = kind != "TopK" and kwargs.get("dim", (*args, None, None)[1]) is None
        if kind and args and not flattens:
            names, index = self._operands.get(kind, ()), self.counts[kind]
            self.counts[kind] += 1
            if index < len(names):
                self.seen |= _arrays([(names[index], args[0])])
                if names[index] in self._forced:
                    args = (torch.from_numpy(np.array(self._forced[names[index]])), *args[1:])
        return func(*args, **kwargs)
