"""The whole compile, as one list of stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from compiler.backend import Backend, Contents, Job
from compiler.build import tensor_specs
from compiler.codegen.objects import reusing_objects
from compiler.dump import Dump
from compiler.frontends import Source, load_source
from compiler.graph.spilling import releasing_spilled_pages, spill_constants
from compiler.options import Options
from compiler.passes import simplify
from compiler.progress import Progress
from compiler.recipes import Choice, Hints, Stem, choose_recipe, read_request, read_stem
from compiler.recipes.custom.recipe_file import RecipeFile
from compiler.recipes.labels.choose import Labels
from compiler.verification.samples import read_given_inputs
from sdk.base.text import printable
from sdk.package.writing import write_package


@reusing_objects()
@releasing_spilled_pages()
def run_pipeline(options: Options, backends: Sequence[Backend], progress: Progress) -> None:
    """Compile the model with each back end in turn, and write the package."""
    first, *others = backends
    asked_recipe, given_labels = read_request(options.recipe, options.labels)
    dump = Dump(options.dump, progress.say, options.source)

    def analyze(options: Options) -> tuple[Job, Choice, Callable[[Job], Contents]]:
        source = _read(options, first.needs_static_shapes, given_labels is None, progress)
        job = Job(options, progress, dump, source)
        stem = _simplify(job, first.splits_layers)
        compile_first = first.plan(job)
        job = _add_given_inputs(job)
        choice = _choose_recipe(job, asked_recipe, given_labels, stem)
        job = replace(
            job, recipe=choice.recipe, preprocess=choice.preprocess, undecided=choice.undecided
        )
        return job, choice, compile_first

    job, choice, compile_first = analyze(options)
    # Only the recipe knows the image size, so an accelerator may need the model read again.
    if shapes := first.required_shapes(job):
        job, choice, compile_first = analyze(replace(options, shapes=shapes))
    contents = compile_first(job)
    for backend in others:
        contents = contents.merged(backend.plan(job)(job))
    _write(job, choice.labels, contents)
    if job.undecided:
        progress.conclude(["This package has run() but no predict().", *job.undecided.lines()])


def _read(options: Options, static: bool, needs_labels: bool, progress: Progress) -> Source:
    with progress.stage("Reading the model"):
        return load_source(
            options.source,
            options.shapes,
            options.outputs,
            progress.say,
            static or options.executor == "graph",
            signature=options.signature,
            trust_code=options.trust_code,
            verbose=options.verbose,
            needs_labels=needs_labels,
        )


def _simplify(job: Job, split_layers: bool) -> Stem:
    """Simplify the graph. Return its stem, as it was before the optimisations changed it."""
    model, stems = job.source.model, []

    def after_phase(name: str, model: ir.Model) -> None:
        job.dump.graph(name, model)
        if name == "resolve":
            stems.append(read_stem(model.graph, job.source.metadata))

    with job.progress.stage("Simplifying the graph"):
        job.dump.graph("read", model)
        before = len(model.graph)
        simplify(model, after_phase, split_layers)
        spill_constants(model.graph)
        job.progress.say(f"{before} nodes became {len(model.graph)}.")
    return stems[0]


def _add_given_inputs(job: Job) -> Job:
    if job.options.inputs is None:
        return job
    inputs = tensor_specs(job.source.model.graph.inputs)
    return replace(job, given_inputs=read_given_inputs(job.options.inputs, inputs))


def _choose_recipe(job: Job, asked: str | RecipeFile, labels: Labels | None, stem: Stem) -> Choice:
    source, graph = job.source, job.source.model.graph
    inputs, outputs = tensor_specs(graph.inputs), tensor_specs(graph.outputs)
    hints = Hints(job.options.image_flags, job.options.images, stem)
    with job.progress.stage("Choosing a recipe"):
        return choose_recipe(
            asked,
            inputs,
            outputs,
            source.metadata,
            labels,
            source.run_reference,
            job.progress.say,
            graph,
            hints,
        )


def _write(job: Job, labels: Sequence[str] | None, contents: Contents) -> None:
    source, output = job.source, job.options.output
    with job.progress.stage("Writing the package"):
        write_package(
            output,
            source_name=source.name,
            source_sha256=source.sha256,
            inputs=tensor_specs(source.model.graph.inputs),
            outputs=tensor_specs(source.model.graph.outputs),
            recipe=job.recipe,
            labels=labels,
            undecided=job.undecided,
            variants=contents.variants,
            reference=contents.reference,
            **contents.sections,
        )
    job.progress.announce(f"Wrote {printable(str(output))} ({output.stat().st_size / 1e6:.1f} MB)")
