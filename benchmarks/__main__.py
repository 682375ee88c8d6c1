"""The command: compiles the models, measures them, and prints Markdown tables."""

from __future__ import annotations

import argparse
import os
import platform
import re
import sys
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from benchmarks import ROOT
from benchmarks.accuracy import mean_ap, package_mean_ap
from benchmarks.footprint import make_runtime_environment, measure_footprint
from benchmarks.plain_pipeline import PlainYolov8, PlainYolox
from benchmarks.speed import ONNX_RUNTIME, OPENVINO, OURS, measure_speed
from benchmarks.subjects import Subject, compile_subject
from examples.export_resnet import export_resnet
from sdk.text import printable

PARTS = ("speed", "footprint", "accuracy")
# Each detector's file in the corpus, the input value of a white pixel, and its plain pipeline.
DETECTORS = {
    "YOLOX-nano": ("yolox_nano.onnx", 255.0, PlainYolox),
    "YOLOv8n": ("yolov8n.onnx", 1.0, PlainYolov8),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Compare Sightpack with ONNX Runtime and OpenVINO."
    )
    add = parser.add_argument
    add("models", nargs="*", type=Path, help="ONNX files (default: ResNet-50, YOLOX-nano, YOLOv8n)")
    add("--threads", nargs="+", type=positive, default=[1, 2], help="default: 1 2")
    add("--rounds", type=positive, default=20, help="turns of five calls an engine (default: 20)")
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    corpus = os.environ.get("SIGHTPACK_CORPUS") or ROOT.parent / "shared" / "corpus"
    add("--corpus", type=Path, default=corpus, help="the folder with models/ and photos/")
    arguments = parser.parse_args()
    for model in arguments.models:
        if not model.is_file():
            parser.error(f"{printable(str(model))} is not a file")
    return arguments


def compile_subjects(arguments: argparse.Namespace, folder: Path) -> list[Subject]:
    sources = [(printable(path.name), path, 1.0) for path in arguments.models]
    parts = set(arguments.only)
    if not arguments.models and parts != {"accuracy"}:
        export_resnet("resnet50", folder / "resnet50.onnx")
        sources.append(("ResNet-50", folder / "resnet50.onnx", 1.0))
    if not arguments.models and parts != {"footprint"}:
        for name, (filename, white, _) in DETECTORS.items():
            source = arguments.corpus / "models" / filename
            if source.is_file():
                sources.append((name, source, white))
            else:
                print(f"{name} is left out: there is no {source}; --corpus names the folder.")
    subjects = []
    for index, (name, source, white) in enumerate(sources):
        print(f"Compiling {name}", file=sys.stderr)
        subjects.append(compile_subject(name, source, folder / f"{index}.sight", white))
    return subjects


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def start_table(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def report_machine() -> None:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{processor[1] if processor else platform.machine()}, {os.cpu_count()} logical cores; "
        f"{ONNX_RUNTIME} {version('onnxruntime')}, {OPENVINO} {version('openvino')}"
    )


def report_speed(subjects: Sequence[Subject], thread_counts: Sequence[int], rounds: int) -> None:
    peers = (ONNX_RUNTIME, OPENVINO)
    start_table(
        "Median milliseconds a call. A ratio is our time over the peer's; errors are relative to "
        f"{ONNX_RUNTIME}'s answer.",
        *("Model", "Threads", OURS, *peers, *(f"Ratio to {peer}" for peer in peers)),
        *("Our error", f"{OPENVINO}'s error", "Compile s"),
    )
    notes = []
    for subject in subjects:
        for threads in thread_counts:
            speed = measure_speed(subject, threads, rounds)
            seconds, errors = speed.seconds, speed.errors
            print_row(
                subject.name,
                threads,
                *(f"{1e3 * seconds[n]:.2f}" if n in seconds else "-" for n in (OURS, *peers)),
                *(f"{seconds[OURS] / seconds[n]:.2f}" if n in seconds else "-" for n in peers),
                *(f"{errors[n]:.1e}" if n in errors else "-" for n in (OURS, OPENVINO)),
                f"{subject.compile_seconds:.1f}",
            )
            notes += [(subject.name, threads, *speed.settings.values())]
    start_table("The fastest settings found for the peers.", "Model", "Threads", *peers)
    for note in notes:
        print_row(*note)


def report_footprint(subject: Subject, threads: int, rounds: int, folder: Path) -> None:
    python = make_runtime_environment(folder / "runtime")
    figures = measure_footprint(subject, python, threads, max(1, rounds // 2))
    title = f"{subject.name} in fresh processes of a runtime-only environment, threads {threads}."
    start_table(title, "Median", OURS, ONNX_RUNTIME, "Ratio")
    for figure, ours in figures[OURS].items():
        theirs = figures[ONNX_RUNTIME][figure]
        print_row(figure, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}")


def report_accuracy(subjects: Sequence[Subject], corpus: Path) -> None:
    title = "Box mAP (IoU 0.5 to 0.95) on the corpus's eval photos."
    start_table(title, "Model", OURS, f"{ONNX_RUNTIME} and OpenCV", "Difference")
    for subject in subjects:
        ours = package_mean_ap(subject.package, corpus)
        plain = mean_ap(DETECTORS[subject.name][2](subject.source), corpus)
        print_row(subject.name, f"{ours:.4f}", f"{plain:.4f}", f"{ours - plain:+.4f}")


def main() -> None:
    arguments = parse_arguments()
    report_machine()
    with tempfile.TemporaryDirectory(prefix="sightpack-benchmarks-") as folder:
        subjects = compile_subjects(arguments, Path(folder))
        if "speed" in arguments.only:
            report_speed(subjects, arguments.threads, arguments.rounds)
        if "footprint" in arguments.only:
            report_footprint(subjects[0], max(arguments.threads), arguments.rounds, Path(folder))
        detectors = [subject for subject in subjects if subject.name in DETECTORS]
        if "accuracy" in arguments.only and detectors:
            report_accuracy(detectors, arguments.corpus)
        elif "accuracy" in arguments.only:
            print("\nAccuracy is measured only for the corpus's detectors.")


if __name__ == "__main__":
    main()
