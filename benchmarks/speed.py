"""One model's call time in Sightpack and in each baseline at its fastest settings, as a table."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from benchmarks.baselines import Engine, onnxruntime_engines, openvino_engines
from benchmarks.chart import MEAN, ratio_chart
from benchmarks.matching import error_as_sets
from benchmarks.subjects import Subject
from benchmarks.tables import print_row, start_table
from benchmarks.timing import median_seconds
from sdk import load_model

OURS, ONNX_RUNTIME, OPENVINO = "Sightpack", "ONNX Runtime", "OpenVINO"
_BASELINES = (ONNX_RUNTIME, OPENVINO)
Call = TypeVar("Call", bound=Callable[[], object])


@dataclass(frozen=True)
class Speed:
    seconds: dict[str, float]
    # Each engine's relative error against ONNX Runtime's outputs.
    errors: dict[str, float]
    # The settings that each baseline ran with, or why it did not run.
    settings: dict[str, str]

    @property
    def ratio_to_faster_baseline(self) -> float:
        return self.seconds[OURS] / min(time for name, time in self.seconds.items() if name != OURS)


def measure_speed(subject: Subject, threads: int, rounds: int) -> Speed:
    with load_model(subject.package, threads=threads) as model:
        inputs = subject.inputs()
        engines: dict[str, Engine] = {OURS: lambda: list(model.run(inputs).values())}
        settings = {}
        candidates = onnxruntime_engines(subject.source, threads, inputs)
        settings[ONNX_RUNTIME], engines[ONNX_RUNTIME] = fastest(candidates, rounds)
        try:
            candidates = openvino_engines(subject.source, threads, inputs)
            settings[OPENVINO], engines[OPENVINO] = fastest(candidates, rounds)
        except RuntimeError as error:
            settings[OPENVINO] = f"did not run: {' '.join(str(error).split())[-200:]}"
        candidates.clear()

        expected = engines[ONNX_RUNTIME]()
        errors = {name: error_as_sets(run(), expected) for name, run in engines.items()}
        return Speed(median_seconds(engines, rounds), errors, settings)


def fastest(candidates: Mapping[str, Call], rounds: int) -> tuple[str, Call]:
    """Pick the fastest candidate in a preliminary run, so that its luck stays out of the result."""
    if len(candidates) == 1:
        return next(iter(candidates.items()))
    seconds = median_seconds(candidates, -(-rounds // 4))
    best = min(seconds, key=seconds.__getitem__)
    return best, candidates[best]


def report_speed(
    subjects: Sequence[Subject], thread_counts: Sequence[int], rounds: int, chart: Path | None
) -> None:
    """Print a row for each model and thread count, then the geometric means."""
    columns = (
        *("Model", "Threads", OURS, *_BASELINES),
        *(f"Ratio to {baseline}" for baseline in ("the faster", *_BASELINES)),
        *("Our error", f"{OPENVINO}'s error", "Compile s", "Compile peak MB"),
    )
    start_table(
        "Median milliseconds a call. A ratio is our time over the baseline's; errors are "
        f"relative to {ONNX_RUNTIME}'s outputs.",
        *columns,
    )
    ratios: dict[str, dict[int, float]] = {}
    notes = []

    for subject in subjects:
        name = subject.entry.name
        for threads in thread_counts:
            speed = measure_speed(subject, threads, rounds)
            seconds, errors = speed.seconds, speed.errors
            print_row(
                name,
                threads,
                *(f"{1e3 * seconds[n]:.2f}" if n in seconds else "-" for n in (OURS, *_BASELINES)),
                f"{speed.ratio_to_faster_baseline:.2f}",
                *(f"{seconds[OURS] / seconds[n]:.2f}" if n in seconds else "-" for n in _BASELINES),
                *(f"{errors[n]:.1e}" if n in errors else "-" for n in (OURS, OPENVINO)),
                f"{subject.compile_seconds:.1f}",
                f"{subject.compile_megabytes:.0f}",
            )
            ratios.setdefault(name, {})[threads] = speed.ratio_to_faster_baseline
            notes.append((name, threads, *speed.settings.values()))

    for name, rows in _rows_of_means(subjects, ratios).items():
        ratios[name] = {n: statistics.geometric_mean(row[n] for row in rows) for n in thread_counts}
        for threads, mean in ratios[name].items():
            cells = {"Model": name, "Threads": threads, "Ratio to the faster": f"{mean:.2f}"}
            print_row(*(cells.get(column, "") for column in columns))
    start_table("The fastest settings found for the baselines.", "Model", "Threads", *_BASELINES)
    for note in notes:
        print_row(*note)
    if chart is not None:
        chart.write_text(ratio_chart(ratios))


def _rows_of_means(
    subjects: Sequence[Subject], ratios: Mapping[str, dict[int, float]]
) -> dict[str, list[dict[int, float]]]:
    """Return the ratios that each mean covers, by its name: each group's, and then all."""
    groups: dict[str, list[dict[int, float]]] = {}
    for entry in (subject.entry for subject in subjects if subject.entry.group):
        groups.setdefault(f" {entry.group}", []).append(ratios[entry.name])
    if sum(map(len, groups.values())) < len(ratios) or len(groups) > 1:
        groups[""] = list(ratios.values())
    return {f"{MEAN} of {len(rows)}{name}": rows for name, rows in groups.items() if len(rows) > 1}
