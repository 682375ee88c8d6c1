"""The command: compiles the models, measures them, and prints Markdown tables."""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import ROOT, reports
from benchmarks.catalogue import CATALOGUE, Absent, Entry
from benchmarks.subjects import Subject, compile_subject
from sdk.text import printable

PARTS = ("speed", "footprint", "accuracy", "symbolic", "memory", "tensorflow")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Compare Sightpack with ONNX Runtime and OpenVINO."
    )
    add = parser.add_argument
    add("models", nargs="*", type=Path, help="ONNX files, in place of the built-in models")
    add("--built-in", nargs="+", choices=CATALOGUE, default=CATALOGUE, help="default: all")
    add("--threads", nargs="+", type=positive, default=[1, 2], help="default: 1 2")
    add("--rounds", type=positive, default=20, help="turns of five calls an engine (default: 20)")
    add("--sizes", type=positive, default=500, help="input sizes for `memory` (default: 500)")
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    corpus = os.environ.get("SIGHTPACK_CORPUS") or ROOT.parent / "shared" / "corpus"
    add("--corpus", type=Path, default=corpus, help="the folder with models/ and photos/")
    arguments = parser.parse_args()
    for model in arguments.models:
        if not model.is_file():
            parser.error(f"{printable(str(model))} is not a file")
    return arguments


def own_entry(path: Path) -> Entry:
    return Entry(printable(path.name), lambda corpus, folder: path, ("speed", "footprint"))


def compile_subjects(arguments: argparse.Namespace, folder: Path) -> list[Subject]:
    entries = [*map(own_entry, arguments.models)] or [CATALOGUE[key] for key in arguments.built_in]
    subjects = []
    for index, entry in enumerate(entries):
        if set(entry.parts).isdisjoint(arguments.only):
            continue
        try:
            source = entry.source(arguments.corpus, folder)
        except Absent as missing:
            print(f"{entry.name} is left out: there is no {missing}; --corpus names the folder.")
            continue
        subjects.append(compile_subject(entry, source, folder / f"{index}.sight"))
    return subjects


def main() -> None:
    arguments = parse_arguments()
    threads, rounds = arguments.threads, arguments.rounds
    reports.report_machine()
    with tempfile.TemporaryDirectory(prefix="sightpack-benchmarks-") as folder:
        subjects = compile_subjects(arguments, Path(folder))
        if not subjects:
            raise SystemExit(f"None of these models is measured for {', '.join(arguments.only)}.")

        def chosen(part: str) -> list[Subject]:
            return [one for one in subjects if part in arguments.only and part in one.entry.parts]

        if some := chosen("speed"):
            reports.report_speed(some, threads, rounds)
        if some := chosen("footprint"):
            reports.report_footprint(some[0], max(threads), rounds, Path(folder))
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
