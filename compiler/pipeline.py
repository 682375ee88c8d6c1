"""The whole compile, stage by stage."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from compiler.build import tensor_specs
from compiler.dpu.stages import DpuCompile, pinned_shapes, require_compilable
from compiler.frontends import Source, load_source
from compiler.options import Options
from compiler.passes import simplify
from compiler.progress import Progress
from compiler.quantize.recognize import has_quantized_layers
from compiler.quantize.stages import use_own_integers
from compiler.recipes import choose_recipe, read_request
from compiler.stages import KernelCompile
from compiler.verification.given_inputs import read_given_inputs
from sdk.executor import Tensors
from sdk.manifest import Quantization
from sdk.package import write_package
from sdk.recipe import Recipe
from sdk.text import printable


def run_pipeline(options: Options, progress: Progress) -> None:
    asked, given_labels = read_request(options.recipe, options.labels)

    def describe(source: Source) -> tuple[Recipe | None, Sequence[str] | None, list[Tensors]]:
        graph = source.model.graph
        inputs, outputs = tensor_specs(graph.inputs), tensor_specs(graph.outputs)
        given = [] if options.inputs is None else read_given_inputs(options.inputs, inputs)
        with progress.stage("Choosing a recipe"):
            evidence = inputs, outputs, source.metadata, given_labels, source.run_reference
            return *choose_recipe(asked, *evidence, progress.say), given

    source, quantization = _read(options, progress, given_labels is None)
    if options.dpu is None:
        kernels = KernelCompile(options, source, quantization, progress)
        recipe, labels, given = describe(source)
        contents = kernels.run(recipe, given)
    else:
        recipe, labels, given = describe(source)
        if shapes := pinned_shapes(tensor_specs(source.model.graph.inputs), recipe):
            progress.say("A DPU takes one size, so it gets the recipe's (--shape sets another).")
            source, _ = _read(replace(options, shapes=shapes), progress, given_labels is None)
            recipe, labels, given = describe(source)
        contents = DpuCompile(options, options.dpu, source, recipe, given, progress).run()
        if options.targets:
            others = KernelCompile(options, source, None, progress).run(recipe, given)
            contents = others._replace(
                variants=contents.variants + others.variants, dpu=contents.dpu
            )

    with progress.stage("Writing the package"):
        write_package(
            options.output,
            source_name=source.name,
            source_sha256=source.sha256,
            inputs=tensor_specs(source.model.graph.inputs),
            outputs=tensor_specs(source.model.graph.outputs),
            recipe=recipe,
            labels=labels,
            **contents._asdict(),
        )
    megabytes = options.output.stat().st_size / 1e6
    progress.announce(f"Wrote {printable(str(options.output))} ({megabytes:.1f} MB)")


def _read(
    options: Options, progress: Progress, needs_labels: bool
) -> tuple[Source, Quantization | None]:
    """The simplified source, and the quantization that it arrived with."""
    with progress.stage("Reading the model"):
        source = load_source(
            options.source,
            options.shapes,
            options.outputs,
            progress.say,
            options.executor == "graph" or options.dpu is not None,
            signature=options.signature,
            trust_code=options.trust_code,
            verbose=options.verbose,
            needs_labels=needs_labels,
        )
    with progress.stage("Simplifying the graph"):
        graph = source.model.graph
        before = len(graph)
        simplify(source.model)
        progress.say(f"{before} nodes became {len(graph)}.")
        if options.dpu is not None:
            require_compilable(source)
        elif not any(target.gpu for target in options.targets):
            return source, use_own_integers(source, progress.say)
        elif has_quantized_layers(graph):
            progress.say(
                "GPUs have no integer kernels, so every variant computes the quantized layers in "
                "floats. For int8 on CPUs, compile a package without GPU targets."
            )
    return source, None
