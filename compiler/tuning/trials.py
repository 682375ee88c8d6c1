"""Times whole builds layer by layer, so that each layer meets the caches as it will in use."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import methodcaller

import numpy as np
import onnx_ir as ir
import tvm_ffi

from compiler.build import build
from compiler.lowering.graph import lower_graph
from compiler.lowering.program import layers_of
from compiler.lowering.schedules import Schedule, set_scheduler
from compiler.targets import Target
from compiler.tuning.candidates import key_of
from sdk.executor import Executor, Tensors
from sdk.recipe import Recipe
from sdk.tensors import checked_inputs

_FEWEST_TURNS, _MOST_TURNS, _SECONDS = 4, 40, 2.0
# TVM's threads spin for a while after a call, and would slow those of the other build.
_SETTLING_SECONDS = 0.02


class Trial:
    """The model under some schedules, by layer key. Other layers follow the rules."""

    def __init__(self, graph: ir.Graph, target: Target, schedules: Mapping[str, Schedule]) -> None:
        self._graph, self._target = graph, target
        set_scheduler(graph, lambda node, _: schedules.get(key_of(node, target), Schedule()))
        self._program = lower_graph(graph, target)
        layers = layers_of(self._program.steps)
        # One for each row of the profile.
        self.keys = [key_of(nodes[0], target) if nodes else "" for nodes in layers]
        self.code: dict[str, list[int]] = defaultdict(list)
        for key, kernels in zip(self.keys, layers.values(), strict=True):
            self.code[key] += (
                tvm_ffi.structural_hash(kernel.function, map_free_vars=True) for kernel in kernels
            )

    def start(self, executor: str, recipe: Recipe | None = None) -> Executor:
        built = build(self._graph, self._program, self._target, executor, recipe)
        self._program.constants.clear()
        return built.start()


def time_layers(
    running: Sequence[tuple[Trial, Executor]], feeds: Tensors
) -> list[dict[str, float]]:
    """Nanoseconds by layer key, for each build. The builds take turns."""
    tables: list[list[np.ndarray]] = [[] for _ in running]
    end = time.monotonic() + _SECONDS
    for turn in range(_MOST_TURNS):
        if turn >= _FEWEST_TURNS and time.monotonic() > end:
            break
        for (trial, executor), taken in zip(running, tables, strict=True):
            time.sleep(_SETTLING_SECONDS)
            executor.run(feeds)
            taken.append(np.zeros((1 + len(trial.keys), 2), np.int64))
            inputs = checked_inputs(feeds, executor.inputs)
            executor.call(methodcaller("profile", inputs, taken[-1]))
    totals: list[dict[str, float]] = []
    for (trial, _), taken in zip(running, tables, strict=True):
        totals.append(defaultdict(float))
        # Other programs only ever add time, so a low quantile is steadier than the median.
        times = np.quantile(np.stack(taken)[:, 1:, 0], 0.25, axis=0)
        for key, nanoseconds in zip(trial.keys, times.tolist(), strict=True):
            totals[-1][key] += nanoseconds
    return totals
