"""``--precision int8``: calibrates, quantizes, and keeps the most sensitive layers in fp32."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from compiler.backend import Job
from compiler.build import Build
from compiler.errors import CompileError
from compiler.graph.builder import Builder
from compiler.graph.dead_nodes import remove_dead_nodes
from compiler.graph.editing import fresh_name
from compiler.graph.regions import copy_of
from compiler.graph.values import Array, dtype_of, name_of, operand, shape_of
from compiler.lowering.fusion import OBSERVED
from compiler.lowering.schedules import winograd_disabled
from compiler.options import ImageFile, spread
from compiler.quantize.accuracy import (
    NEGLIGIBLE_NOISE,
    Watched,
    comparable_layers,
    last_results,
    layers_to_keep_in_float,
    noise_of,
)
from compiler.quantize.agreement import agreement
from compiler.quantize.calibration import MAX_CALIBRATION_INPUTS, Calibration, calibration_images
from compiler.quantize.families import Grid, members_of
from compiler.quantize.layers import IntegerWeights, layers_to_calibrate, work_of
from compiler.quantize.rewrite import Choice, rewrite_layers
from compiler.targets import Target, host_target
from compiler.verification import Verdict, verify
from compiler.verification.comparison import TOLERANCE
from compiler.verification.kernels import KernelComparison
from compiler.verification.samples import MAX_IMAGES, image_for_one_run, image_inputs
from compiler.verification.scores import scores_before_selection
from compiler.verification.tracing import trace, traceable_build
from compiler.verification.verdict import drift
from sdk.package.contents import Reference
from sdk.package.manifest import Quantization
from sdk.package.recipe import Recipe
from sdk.prediction.predictor import Predictor
from sdk.results.result import Result
from sdk.runtime.executor import Executor, Tensors

_VERIFIED_CALIBRATION_INPUTS = 2
_MAX_MEASURED_INPUTS = 16
# Each layer alone is tried on this many inputs, or on fewer if that takes more multiplications.
_MAX_SEARCHED_INPUTS, _SEARCH_WORK = 4, 5e11


def needs_calibration(job: Job, arrived_with: Quantization | None) -> bool:
    """Return whether there are layers to quantize, and refuse a float model that has none.

    The float layers of a partly quantized model count only if there are inputs to calibrate on.
    """
    has_layers = bool(layers_to_calibrate(job.source.model.graph))
    has_samples = bool(job.options.images) or job.options.inputs is not None
    if job.source.quantized or (arrived_with is not None and not (has_layers and has_samples)):
        job.progress.say("The model is quantized already, so --precision int8 changes nothing.")
        return False
    if not has_layers:
        raise CompileError(
            "--precision int8 finds nothing to quantize: outside loops and branches, the model has "
            "no convolution or matrix product with constant weights. Leave --precision out."
        )
    return True


class Int8Model:
    """The quantized ``graph``, the ``report`` on its accuracy, and the check of its builds.

    Creating it builds and verifies the float model for this machine, and calibrates on that build.
    """

    def __init__(self, job: Job, targets: Sequence[Target]) -> None:
        graph, recipe, progress = job.source.model.graph, job.recipe, job.progress
        self._say = progress.say
        images = calibration_images(job, "--precision int8")
        with progress.stage("Building the float model"), _for_calibration(graph):
            float_build = traceable_build(graph, host_target(), True, recipe)
            if job.options.verify:
                verdict = verify(job, float_build)
                self._generated, self._hides_scores = verdict.reference.inputs, bool(verdict.scores)
                self._patterns = verdict.reference.patterns
        with progress.stage("Calibrating int8"), float_build.start() as floats:
            samples: list[Callable[[], Tensors]] = [
                partial(dict, feeds) for feeds in spread(job.given_inputs, MAX_CALIBRATION_INPUTS)
            ]
            if recipe is not None:
                samples += [partial(image_inputs, floats, recipe.preprocess, p) for p in images]
            done = _quantize(job, float_build, floats, targets, samples)
            job.dump.graph("int8", done.model)
            self.graph, self._traceable = done.model.graph, {done.traceable.target: done.traceable}
            self._real = [sample() for sample in spread(samples, _VERIFIED_CALIBRATION_INPUTS)]
            with done.traceable.start() as integers:
                pairs = (
                    (_predict(integers, recipe, file), _predict(floats, recipe, file))
                    for file in spread(images, MAX_IMAGES)
                )
                results = agreement(pairs)
                if job.options.verify:
                    inputs = [self._generated, *self._real]
                    self._drift = drift([(integers.run(x), floats.run(x)) for x in inputs])
            count = sum(node.op_type in ("IntegerConv", "IntegerMatMul") for node in self.graph)
            kept = tuple(map(name_of, done.float_layers))
            self.report = Quantization(count, kept, len(samples), done.noise, *results)
            for line in self.report.describe():
                self._say(line)

    def verify(self, built: Build) -> Verdict:
        """Check the kernels that int8 changed. The float model has already been verified."""
        target = built.target
        traceable = self._traceable.pop(target, None) or traceable_build(self.graph, target, True)
        comparison = KernelComparison(self.graph, traceable)
        with built.start() as executor:
            answer = executor.run(self._generated)
            errors = [comparison.check(self._generated, answer)]
            errors += [comparison.check(feeds, executor.run(feeds)) for feeds in self._real]
        self._say(comparison.summary(len(errors)))
        limits = TOLERANCE, target.name, self._drift
        reference = Reference(self._generated, dict(answer), *limits, patterns=self._patterns)
        scores = None
        if self._hides_scores:
            scores = scores_before_selection(self.graph, built, self._generated, is_portable=False)
        return Verdict(max(errors), reference, answer, TOLERANCE, scores)


@contextmanager
def _for_calibration(graph: ir.Graph) -> Iterator[None]:
    """Make builds store every layer's input, and skip Winograd, which compiles more slowly."""
    observed = members_of(graph, layers_to_calibrate(graph))
    for value in observed:
        value.meta[OBSERVED] = True
    with winograd_disabled(graph):
        yield
    for value in observed:
        del value.meta[OBSERVED]


def _predict(executor: Executor, recipe: Recipe | None, file: ImageFile) -> Result:
    assert recipe is not None
    image = image_for_one_run(executor, recipe.preprocess, file)
    return Predictor(executor, recipe, (), {}, file.bits).predict([image])[0]


@dataclass(frozen=True)
class _Quantized:
    model: ir.Model
    # A build for this machine, on which the noise was measured.
    traceable: Build
    float_layers: list[ir.Node]
    noise: float | None


def _quantize(
    job: Job,
    float_build: Build,
    floats: Executor,
    targets: Sequence[Target],
    samples: Sequence[Callable[[], Tensors]],
) -> _Quantized:
    """Calibrate, and return a quantized copy in which the most sensitive layers stay in fp32."""
    model, graph = job.source.model, job.source.model.graph
    layers = layers_to_calibrate(graph)
    calibration = Calibration(graph, layers, targets)
    compared = comparable_layers(graph, layers)
    watched = last_results(graph, compared, float_build.values)
    measured = spread(samples, _MAX_MEASURED_INPUTS)
    expected = []
    for sample in samples:
        tensors = trace(graph, float_build, sample(), floats).all_values
        calibration.observe(tensors)
        if sample in measured:
            expected.append(_named(tensors, watched))
    grids = calibration.grids()
    weights = {
        layer: calibration.weights(layer, grids) for layer in layers if operand(layer, 0) in grids
    }
    if not weights:
        raise CompileError(
            "No layer could be calibrated: on these inputs, what each one reads is empty, all "
            "zeros, or not finite. Give real images or tensors."
        )

    def attempt(in_float: Collection[ir.Node]) -> _Quantized:
        chosen = {layer: each for layer, each in weights.items() if layer not in in_float}
        rewritten = _rewritten(model, chosen, grids)
        built = traceable_build(rewritten.graph, float_build.target, True, job.recipe)
        with built.start() as integers:
            actual = [
                _named(trace(rewritten.graph, built, each(), integers).values, watched)
                for each in measured
            ]
        noise = noise_of(actual, expected) if watched else None
        others = [layer for layer in layers if layer not in chosen]
        return _Quantized(rewritten, built, others, noise)

    whole = attempt(())
    if whole.noise is None or whole.noise <= NEGLIGIBLE_NOISE:
        return whole
    job.progress.say(
        f"With every layer in int8 the noise is {whole.noise:.1%}, so each is measured alone."
    )
    searched = {layer: weights[layer] for layer in compared if layer in weights}
    feeds_of = [sample() for sample in measured]
    in_float = _search(model, searched, grids, float_build, feeds_of, expected)
    return attempt(in_float) if in_float else whole


def _named(tensors: Mapping[ir.Value, Array], names: Collection[str]) -> dict[str, Array]:
    return {
        str(value.name): array.copy() for value, array in tensors.items() if value.name in names
    }


def _rewritten(
    model: ir.Model,
    layers: Mapping[ir.Node, IntegerWeights],
    grids: Mapping[ir.Value, Grid],
    choose: Callable[[ir.Graph], Choice] | None = None,
) -> ir.Model:
    copy, nodes, values = copy_of(model)
    rewrite_layers(
        copy,
        {nodes[layer]: weights for layer, weights in layers.items()},
        {values[value]: grid for value, grid in grids.items()},
        choose(copy.graph) if choose else None,
    )
    return copy


def _search(
    model: ir.Model,
    layers: Mapping[ir.Node, IntegerWeights],
    grids: Mapping[ir.Value, Grid],
    float_build: Build,
    samples: Sequence[Tensors],
    expected: Watched,
) -> list[ir.Node]:
    """Return the layers to keep in float.

    One build computes each layer both ways, and an extra input selects which result is used, so no
    trial needs another compile.
    """
    name = fresh_name(model.graph, "in integers")

    def switched(graph: ir.Graph) -> Choice:
        switches = ir.val(name, ir.DataType.BOOL, [len(layers)])
        graph.inputs.append(switches)
        indices = iter(range(len(layers)))

        def choose(build: Builder, _: ir.Node, floats: ir.Value, integers: ir.Value) -> ir.Value:
            index = next(indices)
            switch = build.slice(switches, {0: range(index, index + 1)})
            result = build.shaped(shape_of(floats), "Where", switch, integers, floats)
            result.dtype = dtype_of(floats)
            return result

        return choose

    both = _rewritten(model, layers, grids, switched)
    made = (value for node in both.graph for value in node.outputs)
    both.graph.outputs[:] = [value for value in made if value.name in expected[0]]
    remove_dead_nodes(both)
    affordable = int(_SEARCH_WORK / (len(layers) * sum(map(work_of, layers))))
    few = spread(range(len(samples)), min(max(affordable, 1), _MAX_SEARCHED_INPUTS))
    with traceable_build(both.graph, float_build.target, fuse=True).start() as executor:

        def noise(chosen: Sequence[bool], indices: Sequence[int]) -> float:
            feeds = ({**samples[index], name: np.array(chosen)} for index in indices)
            actual = list(map(executor.run, feeds))
            return noise_of(actual, [expected[index] for index in indices])

        return layers_to_keep_in_float(
            list(layers),
            lambda only: noise([layer is only for layer in layers], few),
            lambda in_float: noise(
                [layer not in in_float for layer in layers], range(len(samples))
            ),
        )
