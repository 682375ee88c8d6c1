"""Tries schedules until the time is spent, and gives each layer the best that is on record."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from compiler.errors import CompileError
from compiler.frontends import Source
from compiler.lowering.schedules import set_scheduler
from compiler.progress import Progress
from compiler.targets import Target
from compiler.tuning.candidates import CANDIDATES, WORTHWHILE, best_candidate, best_schedule, key_of
from compiler.tuning.records import write_records
from compiler.tuning.request import Tuning
from compiler.tuning.trials import Trial, time_layers
from compiler.verification.samples import samples
from sdk.executor import Executor, Tensors
from sdk.recipe import Recipe
from sdk.text import printable


def tune(
    tuning: Tuning,
    source: Source,
    graph: ir.Graph,
    targets: Sequence[Target],
    executor: str,
    recipe: Recipe | None,
    given: Sequence[Tensors],
    progress: Progress,
) -> None:
    def make_feeds(running: Executor) -> Tensors:
        if given:
            return given[0]
        for _, feeds in samples(running, [*running.inputs.values()], recipe, [], say, source):
            return feeds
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
        """A trial starts only if the last one would still fit, but the first always does."""
        end = time.monotonic() + seconds
        rules = Trial(self.graph, target, {})
        if not self._untried(rules):
            self.say("The tuning file already holds every schedule for every layer.")
            return
        with rules.start(self.executor, self.recipe) as baseline:
            feeds = self.make_feeds(baseline)
            longest = None
            while untried := self._untried(rules):
                started = time.monotonic()
                if longest is not None and started + longest > end:
                    self.say("The time is spent. Another --tune with this file goes on from here.")
                    return
                if self._try(untried, target, (rules, baseline), feeds):
                    longest = max(longest or 0, time.monotonic() - started)
                write_records(self.tuning.file, self.tuning.records)

    def _untried(self, rules: Trial) -> dict[str, str]:
        """Each layer's next candidate."""
        untried = {}
        for key in filter(None, rules.code):
            tried = self.tuning.records.get(key, {})
            if name := next((name for name in CANDIDATES if name not in tried), None):
                untried[key] = name
        return untried

    def _try(
        self, names: dict[str, str], target: Target, rules: tuple[Trial, Executor], feeds: Tensors
    ) -> bool:
        """Whether there was anything to time: a schedule often leaves a layer's code as it is."""
        trial = Trial(self.graph, target, {key: CANDIDATES[name] for key, name in names.items()})
        ratios = dict.fromkeys(names, 1.0)
        if changed := [key for key in names if trial.code[key] != rules[0].code[key]]:
            with trial.start(self.executor) as executor:
                before, after = time_layers([rules, (trial, executor)], feeds)
            for key in changed:
                if before[key] and after[key]:
                    ratios[key] = float(f"{after[key] / before[key]:.3g}")
            faster = sum(ratio < WORTHWHILE for ratio in ratios.values())
            self.say(f"Timed other schedules for {len(changed)} kinds of layer: {faster} gain.")
        for key, name in names.items():
            self.tuning.records.setdefault(key, {})[name] = ratios[key]
        return bool(changed)
