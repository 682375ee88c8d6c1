"""The stages for CPUs and GPUs: plan, apply the precision, tune, lower, generate code, verify."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from compiler.backend import Contents, Job
from compiler.build import Build, build, built_variant
from compiler.codegen.bytecode.choice import choose_executor
from compiler.errors import BrokenModelError, VerificationError
from compiler.lowering.graph import lower_graph
from compiler.lowering.operators.winograd import uses_winograd
from compiler.lowering.program import Program
from compiler.lowering.schedules import disable_winograd
from compiler.quantize.precisions import FP32, Precision, PreparedModel
from compiler.quantize.prequantized import use_integer_kernels
from compiler.targets import Target, host_target
from compiler.tuning.records import Tuning
from compiler.tuning.search import tune
from compiler.verification import Verdict
from sdk.package.manifest import Quantization

Programs = dict[Target, Program]
Builds = Mapping[Target, Build]
Verdicts = Mapping[Target, Verdict]


@dataclass(frozen=True)
class Plan:
    """What is settled before the recipe is chosen."""

    # The targets that go into the package, and those plus any that is built only to verify.
    targets: Sequence[Target]
    targets_to_build: Sequence[Target]
    precision: Precision
    tuning: Tuning | None
    executor: str
    # The quantization that the source arrived with.
    quantization: Quantization | None
    # The lowered graph, unless a later stage will change the graph or its schedules.
    programs: Programs | None


def make_plan(
    job: Job, targets: Sequence[Target], precision: Precision, tuning: Tuning | None
) -> Plan:
    """Lower the graph once, which refuses unsupported operators and decides the executor."""
    graph, to_build = job.source.model.graph, list(targets)
    if job.options.verify and not any(target.runs_here() for target in targets):
        to_build.append(host_target())
    quantization = use_integer_kernels(job, targets)
    if not precision.has_work(job, quantization):
        precision = FP32
    lowered_for = to_build if precision is FP32 else [host_target()]
    programs = _lower(job, graph, lowered_for)
    executor = choose_executor(
        job.options.executor, graph, programs[lowered_for[-1]], job.progress.say
    )
    final = programs if precision is FP32 and tuning is None else None
    return Plan(targets, to_build, precision, tuning, executor, quantization, final)


def compile_variants(plan: Plan, job: Job) -> Contents:
    """Build and verify a variant for each of the plan's targets."""
    model = plan.precision.prepare(job, plan.targets)
    if plan.tuning:
        tune(job, plan.tuning, model.graph, plan.targets, plan.executor)
    plan.precision.choose_layers(job, model, plan.executor)

    programs = plan.programs or _lower(job, model.graph, plan.targets_to_build)
    if job.options.verify and any(map(uses_winograd, programs.values())):
        builds, verdicts = _winograd_or_direct(job, plan, model, programs)
    else:
        builds, verdicts = _build_and_verify(job, plan, model, programs)

    errors = {target: verdict.relative_error for target, verdict in verdicts.items()}
    variants = [built_variant(builds[t], errors.get(t), job.options.verify) for t in plan.targets]
    # `sightpack check` replays the answer of the variant that this machine would load.
    fastest = max(verdicts, key=lambda one: (not one.gpu, len(one.cpu_features)), default=None)
    reference = verdicts[fastest].reference_for(builds.values()) if fastest else None
    return Contents(variants, reference, {"quantization": model.quantization or plan.quantization})


def _winograd_or_direct(
    job: Job, plan: Plan, model: PreparedModel, programs: Programs
) -> tuple[Builds, Verdicts]:
    """Keep Winograd's algorithms unless they use up the margin that unseen inputs may need."""
    try:
        fast = _build_and_verify(job, plan, model, programs)
    except BrokenModelError:
        raise
    except VerificationError:
        fast = None
    if fast and _share_of_tolerance(fast[1]) <= 1 / 2:
        return fast
    job.progress.say(
        "This model amplifies rounding errors, so it is compiled again with direct convolution, "
        "which is slower than Winograd's algorithms but more accurate."
    )
    disable_winograd(model.graph)
    direct = _build_and_verify(job, plan, model, _lower(job, model.graph, plan.targets_to_build))
    # The source framework rounds too, so some models differ from it whichever kernels run.
    if fast and _share_of_tolerance(fast[1]) <= _share_of_tolerance(direct[1]):
        job.progress.say("That does not lessen the error, so the faster build is kept.")
        return fast
    return direct


def _share_of_tolerance(verdicts: Verdicts) -> float:
    """Return the largest error on a CPU, as a share of what verification allows."""
    on_cpus = (verdict for target, verdict in verdicts.items() if not target.gpu)
    return max((each.relative_error / each.reference.tolerance for each in on_cpus), default=0)


def _lower(job: Job, graph: ir.Graph, targets: Sequence[Target]) -> Programs:
    programs = {}
    for target in targets:
        with job.progress.stage(f"Scheduling kernels for {target.name}"):
            programs[target] = lower_graph(graph, target)
    return programs


def _build_and_verify(
    job: Job, plan: Plan, model: PreparedModel, programs: Programs
) -> tuple[Builds, Verdicts]:
    """Empties ``programs`` as it goes, because each holds the TIR of all its kernels."""
    builds = {
        target: _generate_code(job, model.graph, programs.pop(target), target, plan.executor)
        for target in plan.targets_to_build
    }
    return builds, _verify(job, model, builds) if job.options.verify else {}


def _generate_code(
    job: Job, graph: ir.Graph, program: Program, target: Target, executor: str
) -> Build:
    with job.progress.stage(f"Generating code for {target.name}"):
        built = build(graph, program, target, executor, job.recipe, job.dump)
        if built.gpu is not None:
            split = built.gpu.plan
            job.progress.say(
                f"Steps on the GPU: {split.device_steps}; on the host: "
                f"{sum(split.host_steps.values())}. Uploads: {split.uploads}; downloads: "
                f"{split.downloads}."
            )
        return built


def _verify(job: Job, model: PreparedModel, builds: Builds) -> Verdicts:
    verdicts = {}
    for target in filter(Target.runs_here, builds):
        with job.progress.stage(f"Verifying {target.name} against {model.verified_against}"):
            verdicts[target] = model.verify(builds[target])
    for target in builds:
        if target not in verdicts:
            job.progress.say(
                f"{target.name} does not run here: run `sightpack check` on its machine."
            )
    return verdicts
