"""Verifies a build on enough samples to prove something, and chooses the one to store.

An answer that is empty, only padding or not finite agrees with almost any wrong build. So further
photos are tried until one gives a telling answer. Failing that, the scores before the selection
are compared and stored.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from compiler.backend import Job
from compiler.build import Build
from compiler.errors import CompileError, VerificationError
from compiler.verification.compaction import compact_answer, input_patterns
from compiler.verification.comparison import TOLERANCE, Agreement, Comparison
from compiler.verification.layers import Rewrite
from compiler.verification.not_finite import first_nan, is_spoiled, require_sound_model
from compiler.verification.samples import Sample, Samples, time_limit
from compiler.verification.scores import Scores, scores_before_selection
from compiler.verification.selections import is_blank, is_selection
from sdk.base.compare import relative_error
from sdk.base.errors import InputError
from sdk.package.compact.pattern import Pattern
from sdk.package.contents import Reference
from sdk.runtime.executor import Executor, Tensors

# Two variants may each be off the source's answer by the whole error, to opposite sides.
_DRIFT_PER_ERROR = 3


@dataclass(frozen=True)
class Verdict:
    """The worst relative error, and the input and answer that ``sightpack check`` replays."""

    relative_error: float
    # With its outputs still whole.
    reference: Reference
    # The build's own answer to the reference's input, and how far off that was allowed to be.
    actual: Tensors
    tolerance: float
    # What `check` should compare besides the outputs, if those prove too little.
    scores: Scores | None = None

    def reference_for(self, builds: Collection[Build]) -> Reference:
        """Return the reference for a package of these builds of the verified graph."""
        whole = self.reference
        loosest = {
            name: max(
                b.target.tolerance or whole.tolerances(b.target.name).get(name, 0) for b in builds
            )
            for name in whole.outputs
        }
        expected = {name: np.asarray(tensor) for name, tensor in whole.outputs.items()}
        outputs = compact_answer(expected, self.actual, self.tolerance, loosest)
        reference = replace(whole, outputs=outputs)
        return self.scores.added_to(reference, builds) if self.scores else reference


class _Merit(NamedTuple):
    """How much an answer proves. Greater is better."""

    is_finite: bool
    finds_something: bool
    # The outputs that are not blank, as a share of all.
    telling: float


_BEST = _Merit(True, True, 1.0)


@dataclass
class _Run:
    """One sample, with both answers. ``agreement`` is None if a NaN kept them from agreeing."""

    sample: Sample
    actual: Tensors
    expected: Tensors
    merit: _Merit
    agreement: Agreement | None = None


def verify(job: Job, built: Build, rewrite_quantized: Rewrite | None = None) -> Verdict:
    """Raise VerificationError unless the build agrees with the source on every sample.

    A source that arrived quantized may be compiled once more with its quantized tensors as outputs.
    ``rewrite_quantized`` then moves that copy to the integer kernels, as was done for the build.
    """
    with built.start() as executor:
        return _Verification(job, built, executor, rewrite_quantized).verdict()


def drift(answers: Sequence[tuple[Tensors, Tensors]]) -> dict[str, float]:
    """Return how far each output may differ between variants, from ours and the source's."""
    errors = {
        name: max(relative_error(ours[name], theirs[name]) for ours, theirs in answers)
        for name in answers[0][0]
    }
    return {
        name: max(error * _DRIFT_PER_ERROR, TOLERANCE)
        for name, error in errors.items()
        if math.isfinite(error)
    }


class _Verification:
    def __init__(self, job: Job, built: Build, executor: Executor, rewrite: Rewrite | None) -> None:
        self._source, self._say = job.source, job.progress.say
        self._built, self._executor = built, executor
        self._has_recipe = job.recipe is not None
        self._graph = job.source.model.graph
        self._samples = Samples(job, executor)
        self._comparison = Comparison(job.source, built, rewrite)
        self._selects = any(map(is_selection, self._graph.all_nodes()))
        self._runs: list[_Run] = []
        self._refusal: CompileError | None = None

    def verdict(self) -> Verdict:
        self._run_own_samples()
        for sample in self._samples.given():
            self._add(sample, self._source.run_reference(sample.feeds))
        if not self._runs:
            raise self._refusal or CompileError(
                f"{self._source.framework} refused every input that was generated for this model, "
                "so it cannot be verified. Give valid tensors with --inputs FILE.npz, or pass "
                f"--no-verify. Its last answer: {self._source.last_error()}"
            )
        if not any(run.merit.is_finite for run in self._runs):
            self._check_spoiled_runs()
        stored, patterns = self._compacted(self._run_to_store())
        errors = [run.agreement.error for run in self._runs if run.agreement]
        count, reference, scores = len(errors), self._reference(stored, patterns), None
        if self._hides_scores(stored):
            errors.append(self._comparison.check_scores(stored.sample, stored.actual))
            may_tie = bool(self._source.quantizers) and not self._source.quantized
            is_portable = reference.target is None and not may_tie
            scores = scores_before_selection(
                self._graph, self._built, reference.inputs, is_portable
            )
        for line in self._comparison.summary(max(errors), count):
            self._say(line)
        return Verdict(max(errors), reference, stored.actual, self._comparison.tolerance, scores)

    def _run_own_samples(self) -> None:
        for sample in self._samples.usual():
            if (expected := self._source_answer(sample)) is not None:
                self._add(sample, expected)
        for sample in self._samples.more_photos():
            if (best := self._best_merit()) == _BEST:
                return
            # Without a selection, the build has shown that it can stand in for the source.
            is_trusted = best.is_finite and not self._selects
            if not is_trusted or _merit(sample, self._run(sample)) > best:
                self._add_if_better(sample)
        for sample in self._samples.rescaled(self._runs[0].sample) if self._runs else ():
            if self._best_merit().is_finite:
                return
            self._add_if_better(sample, time_limit(self._graph))

    def _source_answer(self, sample: Sample, timeout: float | None = None) -> Tensors | None:
        """Return None if the source refuses the sample, as some do where they detect nothing."""
        try:
            return self._source.run_reference(sample.feeds, timeout=timeout)
        except CompileError as refusal:
            self._refusal = self._refusal or refusal
            return None

    def _add_if_better(self, sample: Sample, timeout: float | None = None) -> None:
        expected = self._source_answer(sample, timeout)
        if expected is not None and _merit(sample, expected) > self._best_merit():
            self._add(sample, expected)

    def _best_merit(self) -> _Merit:
        return max((run.merit for run in self._runs), default=_Merit(False, False, -1.0))

    def _add(self, sample: Sample, expected: Tensors) -> None:
        actual, merit = self._run(sample), _merit(sample, expected)
        # A guessed input may lie outside the model's domain, and each implementation spreads or
        # drops the NaN that follows in its own way.
        is_guess = sample.origin == "own" and not self._has_recipe
        if (
            is_guess
            and merit.is_finite
            and is_spoiled(actual)
            and first_nan(self._source, sample.feeds)
        ):
            merit = merit._replace(is_finite=False)
        run = _Run(sample, actual, expected, merit)
        if merit.is_finite or self._comparison.agrees_at_once(actual, expected):
            self._check(run)
        self._runs.append(run)

    def _check(self, run: _Run) -> None:
        sample = run.sample if run.merit.is_finite else replace(run.sample, predictions=None)
        run.agreement = self._comparison.check(sample, run.actual, run.expected)

    def _run(self, sample: Sample) -> Tensors:
        try:
            return self._executor.run(sample.feeds)
        except InputError as refusal:
            raise VerificationError(
                f"The compiled model ({self._built.target.name}) refuses {sample.name}, which "
                f"{self._source.framework} accepts. {refusal} No package was written. Please "
                "report this. Fixing the input sizes with --shape may avoid it, and --no-verify "
                "skips this check."
            ) from refusal

    def _check_spoiled_runs(self) -> None:
        """Refuse the model for its NaNs, or else require the build to give the same ones."""

        def is_lost(name: str) -> bool:
            arrays = [run.expected[name] for run in self._runs if run.expected[name].size]
            return bool(arrays) and not any(np.isfinite(array).any() for array in arrays)

        first = self._runs[0]
        lost = list(filter(is_lost, first.expected))
        require_sound_model(self._source, first.sample.feeds, lost)
        for run in self._runs:
            if run.agreement is None:
                self._check(run)

    def _run_to_store(self) -> _Run:
        """Return the most telling of our own samples, or else the user's tensors."""
        own = [run for run in self._runs if run.sample.origin == "own"]
        given = [run for run in self._runs if run.sample.origin == "tensors"]
        if not any(run.merit.is_finite for run in own) and given:
            self._say("No generated input runs, so the given ones go into the package for `check`.")
            own = given
        if not own:
            raise CompileError(
                f"{self._source.framework} runs the model on your images, but on none that may go "
                "into the package for `check`. Give tensors that may with --inputs FILE.npz, or "
                "pass --no-verify."
            )
        return max(own, key=lambda run: run.merit)

    def _compacted(self, run: _Run) -> tuple[_Run, dict[str, Pattern]]:
        """Return a run that proves as much, on a likeness of the inputs that is small to store."""
        for patterns in input_patterns(run.sample.feeds):
            feeds = run.sample.feeds | {name: each.tensor() for name, each in patterns.items()}
            sample = replace(run.sample, name=f"a likeness of {run.sample.name}", feeds=feeds)
            expected = self._source_answer(sample, time_limit(self._graph))
            if expected is not None and _merit(sample, expected) >= run.merit:
                self._add(sample, expected)
                if (added := self._runs[-1]).agreement and added.merit >= run.merit:
                    return added, patterns
        return run, {}

    def _hides_scores(self, run: _Run) -> bool:
        # Without a decoder, padding after NMS cannot be told from detections.
        is_unknown = run.sample.predictions is None and any(
            node.op_type == "NonMaxSuppression" for node in self._graph.all_nodes()
        )
        return self._selects and run.merit.is_finite and (run.merit != _BEST or is_unknown)

    def _reference(self, stored: _Run, patterns: dict[str, Pattern]) -> Reference:
        answer = stored.agreement.answer if stored.agreement else stored.actual
        tolerance = self._comparison.stored_tolerance
        reference = Reference(stored.sample.feeds, dict(answer), tolerance, patterns=patterns)
        agreed = [(run, run.agreement) for run in self._runs if run.agreement]
        # The front end for TFLite computes the same integers on every machine.
        if self._source.quantized or not any(each.is_own for _, each in agreed):
            return reference
        limits = drift([(run.actual, run.expected) for run, _ in agreed])
        return replace(reference, target=self._built.target.name, tolerances_elsewhere=limits)


def _merit(sample: Sample, answer: Tensors) -> _Merit:
    is_finite = not is_spoiled(answer)
    finds = is_finite and (not sample.predictions or sample.predictions.finds_something(answer))
    return _Merit(is_finite, finds, sum(not is_blank(a) for a in answer.values()) / len(answer))
