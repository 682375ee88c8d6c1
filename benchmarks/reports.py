"""Takes each kind of measurement and prints it as a Markdown table."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from benchmarks.accuracy import enlarged_mean_ap, mean_ap, package_mean_ap
from benchmarks.dynamic_shapes import (
    DYNAMIC,
    STATIC,
    compare_builds,
    compile_for_one_size,
    resident_megabytes,
)
from benchmarks.footprint import (
    compile_for_three_targets,
    file_megabytes,
    make_runtime_environment,
    measure_footprint,
)
from benchmarks.plain_pipeline import PlainYolov8Masks
from benchmarks.speed import ONNX_RUNTIME, OPENVINO, OURS
from benchmarks.subjects import Subject
from benchmarks.tables import print_row, start_table
from benchmarks.tensorflow_models import TENSORFLOW, compare_with_tensorflow

_MEMORY_COLUMNS = 5


def report_machine() -> None:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{processor[1] if processor else platform.machine()}, {os.cpu_count()} logical cores; "
        f"{ONNX_RUNTIME} {version('onnxruntime')}, {OPENVINO} {version('openvino')}"
    )


def report_footprint(subjects: Sequence[Subject], threads: int, rounds: int, folder: Path) -> None:
    python = make_runtime_environment(folder / "runtime")
    start_table(
        f"Medians over fresh processes of a runtime-only environment, threads {threads}.",
        *("Model", "Figure", OURS, ONNX_RUNTIME, "Ratio"),
    )
    for subject in subjects:
        figures = measure_footprint(subject, python, threads, max(1, rounds // 2))
        for figure, ours in figures[OURS].items():
            theirs = figures[ONNX_RUNTIME][figure]
            cells = f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"
            print_row(subject.entry.name, figure, *cells)


def report_targets(subjects: Sequence[Subject]) -> None:
    packages = [(subject, compile_for_three_targets(subject)) for subject in subjects]
    start_table("Package MB.", "Model", "Source", "One target", "Three", "Each further one")
    for subject, several in packages:
        source, one, three = map(file_megabytes, (subject.source, subject.package, several.package))
        sizes = source, one, three, (three - one) / 2
        print_row(subject.entry.name, *(f"{size:.2f}" for size in sizes))


def report_accuracy(subjects: Sequence[Subject], corpus: Path) -> None:
    title = "mAP (IoU 0.5 to 0.95) on the corpus's eval photos."
    start_table(title, "Model", "Of", OURS, f"{ONNX_RUNTIME} and OpenCV", "Difference")
    for subject in subjects:
        pipeline = subject.entry.plain_pipeline
        assert pipeline is not None
        ours = package_mean_ap(subject.package, corpus)
        plain = mean_ap(pipeline(subject.source), corpus)
        kind = "masks" if pipeline is PlainYolov8Masks else "boxes"
        print_row(subject.entry.name, kind, f"{ours:.4f}", f"{plain:.4f}", f"{ours - plain:+.4f}")
    start_table("Box mAP on those photos at 12 megapixels.", "Model", "Reduced", "reduce=False")
    for subject in subjects:
        figures = (enlarged_mean_ap(subject.package, corpus, reduce) for reduce in (True, False))
        print_row(subject.entry.name, *(f"{figure:.4f}" for figure in figures))


def report_symbolic(subjects: Sequence[Subject], thread_counts: Sequence[int], rounds: int) -> None:
    builds = [(subject, compile_for_one_size(subject)) for subject in subjects]
    start_table(
        "Median milliseconds a call, of a build with dynamic shapes and of one for this size only.",
        *(
            "Model",
            "Input",
            "Threads",
            "Dynamic",
            "Static",
            "Ratio",
            "Compile s",
            "Static compile s",
        ),
    )
    for subject, fixed in builds:
        shape = max(subject.inputs().values(), key=lambda array: array.size).shape
        for threads in thread_counts:
            seconds = compare_builds(subject, fixed, threads, rounds)
            print_row(
                subject.entry.name,
                "x".join(map(str, shape)),
                threads,
                *(f"{1e3 * seconds[build]:.2f}" for build in (DYNAMIC, STATIC)),
                f"{seconds[DYNAMIC] / seconds[STATIC]:.2f}",
                *(f"{build.compile_seconds:.1f}" for build in (subject, fixed)),
            )


def report_memory(subjects: Sequence[Subject], sizes: int, threads: int) -> None:
    ends = sorted({-(-sizes * part // _MEMORY_COLUMNS) for part in range(1, _MEMORY_COLUMNS + 1)})
    spans = list(zip([0, *ends], ends))
    start_table(
        f"The most resident MB over {sizes} different input sizes, in random order.",
        *("Model", *(f"Sizes {start + 1} to {end}" for start, end in spans)),
    )
    for subject in subjects:
        held = resident_megabytes(subject.package, subject.entry.stride, sizes, threads)
        print_row(subject.entry.name, *(f"{max(held[start:end]):.0f}" for start, end in spans))


def report_tensorflow(
    subjects: Sequence[Subject], thread_counts: Sequence[int], rounds: int
) -> None:
    start_table(
        "Median milliseconds a call, and the seconds from the .pb file to a verified package.",
        *("Model", "Threads", OURS, TENSORFLOW, "Ratio", "Compile s", "Compile peak MB"),
    )
    for subject in subjects:
        for threads in thread_counts:
            seconds = compare_with_tensorflow(subject, threads, rounds)
            print_row(
                subject.entry.name,
                threads,
                *(f"{1e3 * seconds[engine]:.1f}" for engine in (OURS, TENSORFLOW)),
                f"{seconds[OURS] / seconds[TENSORFLOW]:.2f}",
                f"{subject.compile_seconds:.1f}",
                f"{subject.compile_megabytes:.0f}",
            )
