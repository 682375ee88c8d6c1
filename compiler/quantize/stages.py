"""Quantization's stages of the compile."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import onnx_ir as ir

from compiler.build import Build
from compiler.errors import CompileError
from compiler.frontends import Source
from compiler.lowering.graph import OBSERVED
from compiler.lowering.nodes import name_of
from compiler.lowering.schedules import plain_sums_meanwhile
from compiler.options import ImageFile, Options
from compiler.progress import Progress
from compiler.quantize.agreement import agreement
from compiler.quantize.families import members_of
from compiler.quantize.int8 import quantize
from compiler.quantize.layers import layers_to_calibrate
from compiler.quantize.recognize import recognize_quantized_layers
from compiler.targets import host_target
from compiler.verification import Verdict, verify
from compiler.verification.kernels import KernelComparison
from compiler.verification.samples import MOST_PICTURES, picture_inputs, spread
from compiler.verification.tracing import traceable_build
from compiler.verification.verify import TOLERANCE
from sdk.compare import relative_error
from sdk.executor import Executor, Tensors
from sdk.manifest import Quantization
from sdk.package import Reference
from sdk.prediction import Predictor
from sdk.recipe import Recipe
from sdk.results import Result

MOST_CALIBRATION_INPUTS = 64
_VERIFIED_CALIBRATION_INPUTS = 2
# Two variants may each be off the float answer by the whole error, to opposite sides.
_DRIFT_PER_ERROR = 3

_Say = Callable[[str], None]


def use_own_integers(source: Source, say: _Say) -> Quantization | None:
    """Moves the layers that arrive quantized to the integer kernels."""
    count = recognize_quantized_layers(source.model)
    return _reported(Quantization(count), say) if count else None


def needs_calibration(
    options: Options, source: Source, own: Quantization | None, say: _Say
) -> bool:
    """A partly quantized model's float layers are calibrated if there is something to do it on."""
    if options.precision != "int8":
        return False
    has_layers = bool(layers_to_calibrate(source.model.graph))
    has_samples = bool(options.images) or options.inputs is not None
    if source.quantized or (own is not None and not (has_layers and has_samples)):
        say("The model is quantized already, so --precision int8 changes nothing.")
        return False
    if not has_layers:
        raise CompileError(
            "--precision int8 finds nothing to quantize: outside loops and branches, the model has "
            "no dense convolution or matrix product with constant weights. Leave --precision out."
        )
    return True


def _reported(quantization: Quantization, say: _Say) -> Quantization:
    for line in quantization.describe():
        say(line)
    return quantization


class Int8Compile:
    """Builds and verifies the float model for this machine, and calibrates on that build."""

    def __init__(
        self,
        options: Options,
        source: Source,
        recipe: Recipe | None,
        given: Sequence[Tensors],
        progress: Progress,
    ) -> None:
        self._say = progress.say
        pictures = spread(options.images, MOST_CALIBRATION_INPUTS) if recipe else []
        if not (pictures or given):
            raise nothing_to_calibrate_on("--precision int8", recipe)
        graph = source.model.graph
        with progress.stage("Building the float model"), _for_calibration(graph):
            in_floats = traceable_build(graph, host_target(), True, recipe)
            if options.verify:
                verdict = verify(source, in_floats, recipe, options.images, given, self._say)
                self._generated = verdict.reference.inputs
        with progress.stage("Calibrating int8"), in_floats.start() as floats:
            samples: list[Callable[[], Tensors]] = [
                partial(dict, feeds) for feeds in spread(given, MOST_CALIBRATION_INPUTS)
            ]
            if recipe is not None:
                samples += [partial(picture_inputs, floats, recipe.preprocess, p) for p in pictures]
            layers = layers_to_calibrate(graph)
            done = quantize(
                source.model, layers, in_floats, options.targets, recipe, samples, self._say
            )
            self.graph, self._traceable = done.graph, {done.traceable.target: done.traceable}
            self._real = [sample() for sample in spread(samples, _VERIFIED_CALIBRATION_INPUTS)]
            with done.traceable.start() as integers:
                pairs = (
                    (_predict(integers, recipe, file), _predict(floats, recipe, file))
                    for file in spread(pictures, MOST_PICTURES)
                )
                results = agreement(pairs)
                if options.verify:
                    inputs = [self._generated, *self._real]
                    self._drift = _drift([(integers.run(x), floats.run(x)) for x in inputs])
            count = sum(node.op_type in ("IntegerConv", "IntegerMatMul") for node in self.graph)
            kept = tuple(map(name_of, done.float_layers))
            report = Quantization(count, kept, len(samples), done.noise, *results)
            self.report = _reported(report, self._say)

    def verify(self, built: Build) -> Verdict:
        """The float model agreed with the source. This checks what int8 has changed."""
        target = built.target
        traceable = self._traceable.pop(target, None) or traceable_build(self.graph, target, True)
        comparison = KernelComparison(self.graph, traceable)
        with built.start() as executor:
            answer = executor.run(self._generated)
            errors = [comparison.check(self._generated, answer)]
            errors += [comparison.check(feeds, executor.run(feeds)) for feeds in self._real]
        self._say(comparison.summary(len(errors)))
        reference = Reference(self._generated, answer, TOLERANCE, target.name, self._drift)
        return Verdict(max(errors), reference)


@contextmanager
def _for_calibration(graph: ir.Graph) -> Iterator[None]:
    """Meanwhile builds store whatever layers read, and use plain sums, which compile faster."""
    observed = members_of(graph, layers_to_calibrate(graph))
    for value in observed:
        value.meta[OBSERVED] = True
    with plain_sums_meanwhile(graph):
        yield
    for value in observed:
        del value.meta[OBSERVED]


def _predict(executor: Executor, recipe: Recipe | None, file: ImageFile) -> Result:
    assert recipe is not None
    return Predictor(executor, recipe, (), {}, file.bits).predict([file.path])[0]


def _drift(answers: Sequence[tuple[Tensors, Tensors]]) -> dict[str, float]:
    """From int8 and float answers: how far each output may differ from one variant to another."""
    errors = {
        name: max(relative_error(ours[name], theirs[name]) for ours, theirs in answers)
        for name in answers[0][0]
    }
    return {
        name: max(error * _DRIFT_PER_ERROR, TOLERANCE)
        for name, error in errors.items()
        if math.isfinite(error)
    }


def nothing_to_calibrate_on(subject: str, recipe: Recipe | None) -> CompileError:
    if recipe is not None:
        return CompileError(
            f"{subject} needs pictures to calibrate on. Pass --images DIR, with a dozen or "
            "more that are like those the model will see."
        )
    return CompileError(
        f"{subject} needs inputs to calibrate on, and without a recipe a picture cannot "
        "become one. Pass --inputs FILE.npz, or name a --recipe and pass --images DIR."
    )
