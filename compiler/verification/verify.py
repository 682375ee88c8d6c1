"""The comparison itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from compiler.build import Build
from compiler.errors import CompileError, VerificationError
from compiler.frontends import Source
from compiler.lowering.nodes import describe_node
from compiler.options import ImageFile
from compiler.targets import HALF_PRECISION_TOLERANCE
from compiler.verification.layers import LayerComparison
from compiler.verification.samples import MOST_PICTURES, samples, spread
from compiler.verification.ties import values_before_steps
from compiler.verification.tracing import Trace, trace, traceable_build
from sdk.compare import relative_error
from sdk.errors import InputError
from sdk.executor import Executor, Tensors
from sdk.package import Reference
from sdk.recipe import Recipe
from sdk.text import printable

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Verdict:
    relative_error: float
    reference: Reference


def verify(
    source: Source,
    built: Build,
    recipe: Recipe | None,
    pictures: Sequence[ImageFile],
    given: Sequence[Tensors],
    say: Callable[[str], None],
) -> Verdict:
    """Raises VerificationError unless the build agrees with the source on every sample."""
    comparison = _Comparison(source, built)
    errors: list[float] = []
    references: list[Reference] = []
    with built.start() as executor:
        for name, feeds in samples(executor, built.inputs, recipe, pictures, say, source):
            error, expected = comparison.check(name, feeds, executor)
            errors.append(error)
            references = references or [Reference(feeds, expected, comparison.stored_tolerance)]
        for feeds in spread(given, MOST_PICTURES):
            error, expected = comparison.check("the given inputs", feeds, executor)
            errors.append(error)
            if not references:
                say("No generated input runs, so the given ones go into the package for `check`.")
                references = [Reference(feeds, expected, comparison.stored_tolerance)]
    if not errors:
        raise CompileError(
            f"{source.framework} refused every input that was generated for this model, so it "
            "cannot be verified. Give valid tensors with --inputs FILE.npz, or pass "
            f"--no-verify. Its last answer: {source.last_refusal()}"
        )
    if comparison.met_ties:
        say("Rounding tips some near-ties the other way, so the graph was compared in pieces.")
    if comparison.layers:
        say(comparison.layers.summary(len(errors)))
    else:
        say(
            f"Relative error {max(errors):.1e} on {len(errors)} inputs "
            f"(at most {comparison.tolerance:g} passes)."
        )
    return Verdict(max(errors), references[0])


class _Comparison:
    def __init__(self, source: Source, built: Build) -> None:
        self._source = source
        self._graph = source.model.graph
        self._built = built
        self._target = built.target
        usual = HALF_PRECISION_TOLERANCE if source.half_precision else TOLERANCE
        # Other variants replay the stored answer too, so it keeps the stricter limit.
        self.stored_tolerance = source.tolerance or usual
        self.tolerance = max(self.stored_tolerance, built.target.tolerance or 0)
        self.met_ties = False
        self.layers: LayerComparison | None = None
        if source.quantized:
            executor = built.executable.executor
            self.layers = LayerComparison(source, built.target, executor, self.tolerance)

    def check(self, sample: str, feeds: Tensors, executor: Executor) -> tuple[float, Tensors]:
        """The error, and the source's answer."""
        expected = self._source.run_reference(feeds)
        try:
            actual = executor.run(feeds)
        except InputError as refusal:
            raise VerificationError(
                f"The compiled model ({self._target.name}) refuses {sample}, which "
                f"{self._source.framework} accepts. {refusal} No package was written. Please "
                "report this. Fixing the input sizes with --shape may avoid it, and --no-verify "
                "skips this check."
            ) from refusal
        if self.layers:
            # `check` replays our own integers, which every machine must give exactly.
            return self.layers.check(sample, feeds, actual), actual
        error = _worst_error(actual, expected)
        # Two detectors that find nothing agree whatever they compute, so their scores must too.
        is_vacuous = self._built.executable.trace_layout is not None and any(
            answer.size == 0 for answer in expected.values()
        )
        if error <= self.tolerance and not is_vacuous:
            return error, expected

        for built in self._traceable_builds():
            traced = trace(self._graph, built, feeds)
            ours = self._comparable(traced)
            forced = {str(v.name): ours[v] for v in values_before_steps(self._graph, ours.keys())}
            pieces = self._source.run_reference(feeds, [*forced, *expected], forced)
            error_in_pieces = _worst_error(forced | actual, pieces)
            if error_in_pieces <= self.tolerance:
                self.met_ties |= error > self.tolerance
                return error_in_pieces, {name: pieces[name] for name in expected}

        if error <= self.tolerance:
            actual, expected, error = forced | actual, pieces, error_in_pieces
        worst = max(expected, key=lambda name: relative_error(actual[name], expected[name]))
        raise VerificationError(
            f"The compiled model ({self._target.name}) disagrees with {self._source.framework} on "
            f"{sample}: output '{printable(worst)}' {_describe_error(error)}, where at most "
            f"{self.tolerance:g} passes. {self._first_divergence(feeds, traced, forced)} "
            "No package was written. Please report this. If the model only behaves on real "
            "pictures, or you accept the difference, pass --no-verify."
        )

    def _traceable_builds(self) -> Iterator[Build]:
        """A vm build costs no second compile, but fusion may hide the values that matter."""
        if self._built.executable.trace_layout is not None:
            yield self._built
        yield self._unfused

    @cached_property
    def _unfused(self) -> Build:
        return traceable_build(self._graph, self._target, fuse=False)

    def _comparable(self, traced: Trace) -> dict[ir.Value, np.ndarray]:
        names = self._source.tensor_names
        return {value: array for value, array in traced.values.items() if value.name in names}

    def _first_divergence(self, feeds: Tensors, unfused: Trace, forced: Tensors) -> str:
        found = self._diverging_node(feeds, unfused, forced)
        if found is None:
            fused = trace(self._graph, traceable_build(self._graph, self._target, True), feeds)
            found = self._diverging_node(feeds, fused, forced)
        return found or "No node diverges when intermediate values are kept apart in memory."

    def _diverging_node(self, feeds: Tensors, traced: Trace, forced: Tensors) -> str | None:
        ours = self._comparable(traced)
        theirs = self._source.run_reference(feeds, [str(value.name) for value in ours], forced)
        for value, array in ours.items():
            error = relative_error(array, theirs[str(value.name)])
            node = value.producer()
            if error > self.tolerance and node is not None:
                return (
                    f"The first node that diverges is {describe_node(node)}: its result "
                    f"'{printable(str(value.name))}' {_describe_error(error)}."
                )
        return None


def _worst_error(actual: Tensors, expected: Tensors) -> float:
    return max(relative_error(actual[name], answer) for name, answer in expected.items())


def _describe_error(error: float) -> str:
    if math.isinf(error):
        return "differs in its shape, its integers, or where it is infinite or NaN"
    return f"has a relative error of {error:.1e}"
