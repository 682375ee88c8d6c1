"""The stages for a board: partition, calibrate, quantize, generate the host's code, verify."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from compiler.backend import Contents, Job
from compiler.build import Build, build, built_variant, tensor_specs
from compiler.codegen.bytecode.choice import choose_executor
from compiler.dpu.host import host_model
from compiler.dpu.operators import DYNAMIC_SHAPE
from compiler.dpu.options import APPROXIMATIONS, DpuOptions
from compiler.dpu.partition import Partition, make_report, summarize_left_out
from compiler.dpu.probe import Probe
from compiler.dpu.search import Choice, Search
from compiler.dpu.trials import Trials, samples_for
from compiler.dpu.verification import verify_partitioned
from compiler.errors import CompileError, VerificationError
from compiler.frontends import Source
from compiler.graph import dims
from compiler.graph.values import is_resolved, shape_of
from compiler.lowering.graph import lower_graph
from compiler.lowering.schedules import disable_winograd, winograd_disabled
from compiler.options import ImageFile
from compiler.progress import explaining_failures
from compiler.quantize.calibration import calibration_images
from compiler.quantize.prequantized import has_quantized_layers
from compiler.targets import TARGETS, Target, host_target
from compiler.verification import TOLERANCE, verify
from compiler.verification.samples import image_inputs
from sdk.base.text import printable
from sdk.dpu import vendor
from sdk.dpu.simulator import Simulation
from sdk.images.preprocess import sides_of
from sdk.package.contents import BuiltDpu, BuiltVariant, DpuReference, Reference
from sdk.package.manifest import DpuPlan, compiled_member
from sdk.runtime.executor import Executor, Tensors

_Verifier = Callable[[Build], tuple[float, DpuReference]]


def require_float_model(source: Source) -> None:
    """Refuse a model that is quantized already, or that has operators without a kernel."""
    graph = source.model.graph
    with explaining_failures("Checking the model for the DPU"):
        if not all(map(is_resolved, graph)):
            # Lowering lists the unsupported operators, before anything relies on their shapes.
            lower_graph(graph, _simulator_host())
        if source.quantized or has_quantized_layers(graph):
            raise CompileError(
                "The model is quantized already, and a DPU has neither its zero points nor its "
                "scales. Compile the float model for the board, or this one with --target aarch64."
            )


def shapes_from_recipe(job: Job) -> dict[str, list[int | str]] | None:
    """Return the input shapes with the recipe's image size, if the model left that dynamic."""
    if job.recipe is None or (how := job.recipe.preprocess).sizing in ("own", "tiled"):
        return None
    inputs = tensor_specs(job.source.model.graph.inputs)
    shapes = {spec.name: list(spec.shape) for spec in inputs}
    (spec,) = (spec for spec in inputs if spec.name == how.input)
    sizes = dict(zip(sides_of(spec, how.layout), (how.height, how.width), strict=True))
    static = {
        name: [sizes.get(s, s) if isinstance(s, str) else s for s in shape]
        for name, shape in shapes.items()
    }
    if static == shapes:
        return None
    job.progress.say("A DPU takes one size, so it gets the recipe's (--shape sets another).")
    return static


def compile_for_boards(job: Job, options: DpuOptions) -> Contents:
    """Calibrate on a float build for this machine, then build for the boards and for dpu-sim."""
    graph, progress = job.source.model.graph, job.progress
    with progress.stage(f"Partitioning for {options.dpu}"):
        search = Search(graph, options, progress.say)
        widest = search.split(APPROXIMATIONS)
        _require_regions(graph, widest)
        images = calibration_images(job, "A DPU computes in int8, so it")
        probe = Probe(search.all_tensors())
    with progress.stage("Building the float model"):
        float_build, reference = _build_float_model(job, probe)
    with float_build.start() as floats:
        with progress.stage("Calibrating int8"):
            samples = samples_for(floats, job.recipe, images, job.given_inputs)
            trials = Trials(probe, samples, widest.last_results)
            choice, dpu = _quantize(job, options, search, trials)
        verifier = None
        if reference is not None:
            check = partial(verify_partitioned, choice.parts, dpu.plan.regions, probe, floats.run)
            verifier = partial(_verify, job, check, floats, reference, images)
        variants, answer = _build_hosts(job, options, choice, dpu, verifier)
    dpu = _run_vendor_compiler(job, replace(dpu, answer=answer))
    return Contents(variants, reference, {"dpu": dpu})


def _simulator_host() -> Target:
    """Return a CPU target that runs here, and on most other machines that may simulate the DPU."""
    candidates = TARGETS["x86-64-v3"], TARGETS["aarch64"], host_target()
    return next(each for each in candidates if each.runs_here())


def _build_float_model(job: Job, probe: Probe) -> tuple[Build, Reference | None]:
    """Return the probe's build and, if it was verified, the source's own answer."""
    model, target = job.source.model, _simulator_host()
    graph = probe.graph_of(model)
    program = lower_graph(graph, target)
    executor = choose_executor(job.options.executor, model.graph, program, job.progress.say)
    built = probe.attached(build(graph, program, target, executor, job.recipe))
    if not job.options.verify:
        return built, None
    # Any build that verification makes for tracing must round as the probe's does.
    with winograd_disabled(model.graph):
        return built, verify(job, built).reference


def _quantize(
    job: Job, options: DpuOptions, search: Search, trials: Trials
) -> tuple[Choice, BuiltDpu]:
    graph = job.source.model.graph
    approximations = search.choose_approximations(trials)
    choice = search.choose_layers(trials)
    _require_regions(graph, choice.split)
    report = make_report(graph, choice.split, len(trials.samples), choice.accuracy, approximations)
    files = dict(part.region(number) for number, part in enumerate(choice.parts))
    left_out = summarize_left_out(graph, choice.split)
    for line in (f"Regions: {len(files)}.", *report.describe(), *left_out):
        job.progress.say(line)
    plan = DpuPlan(options.dpu.name, hex(options.dpu.fingerprint), tuple(files), report)
    return choice, BuiltDpu(plan, {each.quantized: files[each] for each in files}, None)


def _build_hosts(
    job: Job, options: DpuOptions, choice: Choice, dpu: BuiltDpu, verifier: _Verifier | None
) -> tuple[list[BuiltVariant], DpuReference | None]:
    """Build the code around the regions: for each board, and for the simulator on this machine."""
    model = host_model(job.source.model, choice.split, choice.parts).model
    job.dump.graph("partitioned", model)
    graph, boards, host = model.graph, options.boards, _simulator_host()
    here = replace(host, name=f"{boards[0].name}+{host.name}", accelerator=options.dpu)
    here = boards[0] if boards[0].runs_here() else here
    simulation = Simulation(dpu.plan.shapes(), [*dpu.xmodels.values()])

    def generate(target: Target) -> Build:
        with job.progress.stage(f"Generating code for {target.name}"):
            program = lower_graph(graph, target)
            executor = choose_executor(job.options.executor, graph, program, lambda _: None)
            built = build(graph, program, target, executor, job.recipe, job.dump)
            return replace(built, accelerator=simulation)

    simulated, error, answer = generate(here), None, None
    if verifier is not None:
        with suppress(VerificationError):
            error, answer = verifier(simulated)
        if error is None or error > TOLERANCE / 2:
            job.progress.say(
                "Trying again with direct convolution, which rounds as the float build does."
            )
            disable_winograd(graph)
            simulated = generate(here)
            error, answer = verifier(simulated)
    verifying = job.options.verify
    others = [built_variant(generate(each), None, verifying) for each in boards if each != here]
    return [*others, built_variant(simulated, error, verifying)], answer


def _verify(
    job: Job,
    check: Callable[[Build, Tensors], tuple[float, DpuReference]],
    floats: Executor,
    generated: Reference,
    images: Sequence[ImageFile],
    built: Build,
) -> tuple[float, DpuReference]:
    """Return the worst error and the generated input's answer. No photo goes into the package."""
    with job.progress.stage(f"Verifying {built.target.name} on the simulated DPU"):
        real = job.given_inputs[:1]
        if job.recipe is not None and images:
            real = [image_inputs(floats, job.recipe.preprocess, images[0])]
        errors, answers = zip(
            *(check(built, feeds) for feeds in (generated.inputs, *real)), strict=True
        )
        job.progress.say(f"Relative error {max(errors):.1e} in what the CPU computes.")
    return max(errors), replace(answers[0], patterns=generated.patterns)


def _run_vendor_compiler(job: Job, built: BuiltDpu) -> BuiltDpu:
    """Add the regions as AMD's compiler gives them, if it is installed."""
    plan, say = built.plan, job.progress.say
    say("No DPU has run this package: run `sightpack check` on the board.")
    if vendor.find_compiler() is None:
        say("vai_c_xir is not on PATH, so the package runs on dpu-sim only. To finish it:")
        say(f"sightpack dpu export {printable(shlex.quote(str(job.options.output)))} -o DIR")
        return built
    with job.progress.stage("Compiling the regions with vai_c_xir"):
        files = vendor.run_compiler(plan.fingerprint, plan.regions, [*built.xmodels.values()], say)
    names = [compiled_member(number) for number in range(len(files))]
    regions = [replace(each, compiled=n) for each, n in zip(plan.regions, names, strict=True)]
    xmodels = built.xmodels | dict(zip(names, files, strict=True))
    return BuiltDpu(replace(plan, regions=tuple(regions)), xmodels, built.answer)


def _require_regions(graph: ir.Graph, split: Partition) -> None:
    if split.parts:
        return
    way_out = "Use --target aarch64 for the board's Arm cores."
    for spec, value in zip(tensor_specs(graph.inputs), graph.inputs, strict=True):
        if DYNAMIC_SHAPE in split.reasons.values() and any(isinstance(s, str) for s in spec.shape):
            sizes = ",".join(str(dims.estimate(size)) for size in shape_of(value))
            flag = printable(shlex.quote(f"{spec.name}={sizes}"))
            way_out = f"A DPU takes static shapes only. Choose them, as in --shape {flag}"
            break
    reasons = " ".join(summarize_left_out(graph, split)[:3])
    raise CompileError(f"No part of the model can run on the DPU. {reasons} {way_out}")
