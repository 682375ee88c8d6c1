"""The command: compiles the models, measures them, and prints Markdown tables."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from benchmarks import reports
from benchmarks.application import report_application
from benchmarks.arguments import default_corpus, make_kept_folder, positive
from benchmarks.catalogue import CATALOGUE, Absent, Entry
from benchmarks.dynamic_shapes import compile_for_one_size
from benchmarks.footprint import compile_for_three_targets
from benchmarks.int8 import quantize_subject, report_int8
from benchmarks.pipeline import report_pipeline
from benchmarks.scaling import compile_larger, report_scaling
from benchmarks.serving.memory import report_budget
from benchmarks.serving.report import report_serving
from benchmarks.speed import report_speed
from benchmarks.subjects import Subject, compile_subject
from sdk.base.text import printable

PARTS = (
    "speed",
    "pipeline",
    "application",
    "serving",
    "budget",
    "scaling",
    "int8",
    "footprint",
    "targets",
    "accuracy",
    "symbolic",
    "memory",
    "tensorflow",
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Compare Sightpack with ONNX Runtime and OpenVINO."
    )
    add = parser.add_argument
    add("models", nargs="*", type=Path, help="ONNX files, in place of the built-in models")
    add("--built-in", nargs="+", choices=CATALOGUE, default=CATALOGUE, help="default: all")
    add("--threads", nargs="+", type=positive, default=[1, 2], help="default: 1 2")
    add("--rounds", type=positive, default=20, help="timed rounds for each engine (default: 20)")
    add("--sizes", type=positive, default=500, help="input sizes for `memory` (default: 500)")
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add("--keep", type=Path, metavar="FOLDER", help="keep and reuse exports and packages here")
    add("--compile-only", action="store_true", help="fill the --keep folder, and measure nothing")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the ratios of `speed`")
    corpus = default_corpus()
    add("--corpus", type=Path, default=corpus, help="the folder with models/ and photos/")
    arguments = parser.parse_args()
    for model in arguments.models:
        if not model.is_file():
            parser.error(f"{printable(str(model))} is not a file")
    if arguments.compile_only and not arguments.keep:
        parser.error("--compile-only needs --keep FOLDER, or its packages would be thrown away")
    if arguments.chart and (arguments.chart.is_dir() or not arguments.chart.parent.is_dir()):
        parser.error("--chart must name a file in a folder that exists")
    make_kept_folder(parser, arguments.keep)
    return arguments


def own_entry(path: Path) -> Entry:
    return Entry(printable(path.name), lambda corpus, folder: path, ("speed", "footprint"))


def compile_subjects(arguments: argparse.Namespace, folder: Path) -> list[Subject]:
    own = {f"own-{index}": own_entry(path) for index, path in enumerate(arguments.models)}
    subjects = []
    for key, entry in (own or {key: CATALOGUE[key] for key in arguments.built_in}).items():
        if set(entry.parts).isdisjoint(arguments.only):
            continue
        try:
            source = entry.source(arguments.corpus, folder)
        except Absent as missing:
            print(f"{entry.name} is left out: {missing}.")
            continue
        subjects.append(compile_subject(entry, source, folder / f"{key}.sight"))
    return subjects


def main() -> None:
    arguments = parse_arguments()
    threads, rounds = arguments.threads, arguments.rounds
    reports.report_machine()
    with tempfile.TemporaryDirectory(prefix="sightpack-benchmarks-") as folder:
        subjects = compile_subjects(arguments, (arguments.keep or Path(folder)).resolve())
        if not subjects:
            raise SystemExit(f"None of these models is measured for {', '.join(arguments.only)}.")

        def chosen(part: str) -> list[Subject]:
            return [one for one in subjects if part in arguments.only and part in one.entry.parts]

        if arguments.compile_only:
            for subject in chosen("scaling"):
                compile_larger(subject)
            for subject in chosen("int8"):
                quantize_subject(subject, arguments.corpus)
            for subject in chosen("targets"):
                compile_for_three_targets(subject)
            for subject in chosen("symbolic"):
                compile_for_one_size(subject)
            return
        if some := chosen("speed"):
            report_speed(some, threads, rounds, arguments.chart)
        if some := chosen("pipeline"):
            report_pipeline(some, arguments.corpus, threads, rounds)
        if some := chosen("application"):
            report_application(some[0], arguments.corpus, rounds, Path(folder))
        if some := chosen("serving"):
            report_serving(some[0], arguments.corpus, rounds, Path(folder))
        if some := chosen("budget"):
            report_budget(some[0], arguments.corpus, Path(folder))
        if some := chosen("scaling"):
            report_scaling(some, threads, rounds)
        if some := chosen("int8"):
            report_int8(some, arguments.corpus, threads, rounds)
        if some := chosen("footprint"):
            reports.report_footprint(some, max(threads), rounds, Path(folder))
        if some := chosen("targets"):
            reports.report_targets(some)
        if some := chosen("accuracy"):
            reports.report_accuracy(some, arguments.corpus)
        if some := chosen("symbolic"):
            reports.report_symbolic(some, threads, rounds)
        if some := chosen("memory"):
            reports.report_memory(some, arguments.sizes, max(threads))
        if some := chosen("tensorflow"):
            reports.report_tensorflow(some, threads, rounds)


if __name__ == "__main__":
    main()
