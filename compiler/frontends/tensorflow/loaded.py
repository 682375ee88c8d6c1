"""Models that TensorFlow holds with their variables: frozen to compile, but asked as they are."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from compiler.errors import CompileError, summarize
from compiler.frontends.imported import Imported, Reference, Request, Tensors
from compiler.frontends.tensorflow.graph import import_graph

Call = Callable[[Tensors], Mapping[str, Any]]


def import_function(
    name: str,
    sha256: str,
    function: Any,
    inputs: Sequence[str],
    outputs: Sequence[str],
    call: Call,
    framework: str,
    request: Request,
) -> Imported:
    """`inputs` and `outputs` name a concrete function's tensors, in its own order."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    try:
        frozen = convert_variables_to_constants_v2(
            function, lower_control_flow=False, aggressive_inlining=True
        )
    except Exception as error:
        raise CompileError(
            f"TensorFlow cannot turn the variables of {name!r} into constants "
            f"({summarize(error)}): export it for inference, with no state that calls change."
        ) from error
    imported = import_graph(
        name,
        sha256,
        frozen.graph.as_graph_def(),
        request,
        {public: tensor.name for public, tensor in zip(inputs, frozen.inputs)},
        {public: tensor.name for public, tensor in zip(outputs, frozen.outputs)},
    )
    reference = LoadedReference(framework, call, inputs, outputs, imported.reference)
    return replace(imported, reference=reference)


class LoadedReference:
    """The loaded model gives its outputs. Only its frozen graph can be looked into, or stopped."""

    def __init__(
        self,
        framework: str,
        call: Call,
        inputs: Sequence[str],
        outputs: Sequence[str],
        frozen: Reference,
    ) -> None:
        self.framework = framework
        self.last_refusal = ""
        self._call, self._frozen = call, frozen
        self._inputs, self._outputs = set(inputs), set(outputs)

    def run(
        self, feeds: Tensors, names: Sequence[str], forced: Tensors, patience: float | None = None
    ) -> dict[str, NDArray[Any]]:
        is_whole = feeds.keys() == self._inputs and self._outputs.issuperset(names)
        if forced or patience is not None or not is_whole:
            try:
                return self._frozen.run(feeds, names, forced, patience)
            except CompileError:
                self.last_refusal = self._frozen.last_refusal
                raise
        try:
            answers = self._call(feeds)
            return {name: np.asarray(answers[name]) for name in names}
        except Exception as error:
            self.last_refusal = summarize(error)
            raise CompileError(
                f"{self.framework} cannot run the model on this input: {self.last_refusal}"
            ) from error
