"""Times schedules until the time is spent, and gives each layer the best one on record.

A trial builds the whole model and profiles it layer by layer, so that each layer meets the caches
as it will in use.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller

import numpy as np
import onnx_ir as ir
import tvm_ffi

from compiler.backend import Job
from compiler.build import build
from compiler.errors import CompileError
from compiler.lowering.graph import lower_graph
from compiler.lowering.program import layers_of
from compiler.lowering.schedules import Schedule, set_scheduler
from compiler.targets import Target
from compiler.tuning.candidates import CANDIDATES, WORTHWHILE, best_candidate, best_schedule, key_of
from compiler.tuning.records import Tuning, write_records
from compiler.verification.samples import Samples
from sdk.base.text import printable
from sdk.package.recipe import Recipe
from sdk.runtime.executor import Executor, Tensors
from sdk.runtime.tensors import checked_inputs

_MIN_ROUNDS, _MAX_ROUNDS, _TIMING_SECONDS = 4, 40, 2.0
# TVM's threads spin for a while after a call, and would slow those of the other build.
_SETTLING_SECONDS = 0.02


def tune(
    job: Job, tuning: Tuning, graph: ir.Graph, targets: Sequence[Target], executor: str
) -> None:
    """Measure schedules for the CPU targets, and give each layer the best one on record."""
    recipe, given, progress = job.recipe, job.given_inputs, job.progress
    targets = [target for target in targets if not target.gpu]

    def make_feeds(running: Executor) -> Tensors:
        if given:
            return given[0]
        for sample in Samples(job, running).usual():
            return sample.feeds
        raise CompileError(
            "The model refused every generated input, so there is nothing to time. Give valid "
            "tensors with --inputs FILE.npz, or leave out --tune."
        )

    say = progress.say
    search = _Search(tuning, graph, executor, recipe, make_feeds, say)
    measured = [target for target in targets if tuning.seconds and target.runs_here()]
    for target in measured:
        with progress.stage(f"Tuning for {target.name}"):
            search.measure(target, tuning.seconds / len(measured))
    set_scheduler(graph, partial(best_schedule, tuning.records))
    for target in targets:
        keys = [key_of(node, target) for node in graph.all_nodes()]
        known = [key for key in keys if key in tuning.records]
        faster = sum(best_candidate(tuning.records, key) is not None for key in known)
        say(
            f"{printable(str(tuning.file))} knows {len(known)} of this model's layers on "
            f"{target.name}, and has a faster schedule for {faster}."
        )


@dataclass(frozen=True)
class _Search:
    tuning: Tuning
    graph: ir.Graph
    executor: str
    recipe: Recipe | None
    make_feeds: Callable[[Executor], Tensors]
    say: Callable[[str], None]

    def measure(self, target: Target, seconds: float) -> None:
        """Run trials for this long. After the first, a trial starts only if it is likely to fit."""
        end = time.monotonic() + seconds
        default = Trial(self.graph, target, {})
        if not self._untried(default):
            self.say("The tuning file already holds every schedule for every layer.")
            return
        with default.start(self.executor, self.recipe) as baseline:
            feeds = self.make_feeds(baseline)
            longest = None
            while untried := self._untried(default):
                started = time.monotonic()
                if longest is not None and started + longest > end:
                    self.say("The time is spent. Another --tune with this file goes on from here.")
                    return
                if self._try(untried, target, (default, baseline), feeds):
                    longest = max(longest or 0, time.monotonic() - started)
                write_records(self.tuning.file, self.tuning.records)

    def _untried(self, default: Trial) -> dict[str, str]:
        """Return the name of each layer's next untried schedule."""
        untried = {}
        for key in filter(None, default.code):
            tried = self.tuning.records.get(key, {})
            if name := next((name for name in CANDIDATES if name not in tried), None):
                untried[key] = name
        return untried

    def _try(
        self, names: dict[str, str], target: Target, default: tuple[Trial, Executor], feeds: Tensors
    ) -> bool:
        """Record the schedules' times. Return False if none of them changed any layer's code."""
        trial = Trial(self.graph, target, {key: CANDIDATES[name] for key, name in names.items()})
        ratios = dict.fromkeys(names, 1.0)
        if changed := [key for key in names if trial.code[key] != default[0].code[key]]:
            with trial.start(self.executor) as executor:
                before, after = time_layers([default, (trial, executor)], feeds)
            for key in changed:
                if before[key] and after[key]:
                    ratios[key] = float(f"{after[key] / before[key]:.3g}")
            faster = sum(ratio < WORTHWHILE for ratio in ratios.values())
            self.say(f"Timed other schedules for {len(changed)} kinds of layer: {faster} gain.")
        for key, name in names.items():
            self.tuning.records.setdefault(key, {})[name] = ratios[key]
        return bool(changed)


class Trial:
    """The model lowered with the given schedules, by layer key, and the default for the rest."""

    def __init__(self, graph: ir.Graph, target: Target, schedules: Mapping[str, Schedule]) -> None:
        self._graph, self._target = graph, target
        set_scheduler(graph, lambda node, _: schedules.get(key_of(node, target), Schedule()))
        self._program = lower_graph(graph, target)
        layers = layers_of(self._program.steps)
        # The layer key of each row of the profile.
        self.keys = [key_of(nodes[0], target) if nodes else "" for nodes in layers]
        self.code: dict[str, list[int]] = defaultdict(list)
        for key, kernels in zip(self.keys, layers.values(), strict=True):
            self.code[key] += (
                tvm_ffi.structural_hash(kernel.function, map_free_vars=True) for kernel in kernels
            )

    def start(self, executor: str, recipe: Recipe | None = None) -> Executor:
        """Build the trial and load it."""
        return build(self._graph, self._program, self._target, executor, recipe).start()


def time_layers(
    running: Sequence[tuple[Trial, Executor]], feeds: Tensors
) -> list[dict[str, float]]:
    """Return the nanoseconds by layer key for each build. The builds run alternately."""
    tables: list[list[np.ndarray]] = [[] for _ in running]
    end = time.monotonic() + _TIMING_SECONDS
    for round_number in range(_MAX_ROUNDS):
        if round_number >= _MIN_ROUNDS and time.monotonic() > end:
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
