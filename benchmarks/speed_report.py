"""The speed table, its geometric mean and its chart."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.chart import MEAN, ratio_chart
from benchmarks.speed import ONNX_RUNTIME, OPENVINO, OURS, measure_speed
from benchmarks.subjects import Subject
from benchmarks.tables import print_row, start_table

_PEERS = (ONNX_RUNTIME, OPENVINO)


def report_speed(
    subjects: Sequence[Subject], thread_counts: Sequence[int], rounds: int, chart: Path | None
) -> None:
    """The models of the mean come first, then the mean, then the others."""
    columns = (
        *("Model", "Threads", OURS, *_PEERS),
        *(f"Ratio to {peer}" for peer in ("the faster", *_PEERS)),
        *("Our error", f"{OPENVINO}'s error", "Compile s", "Compile peak MB"),
    )
    start_table(
        "Median milliseconds a call. A ratio is our time over the peer's; errors are relative to "
        f"{ONNX_RUNTIME}'s answer.",
        *columns,
    )
    ratios: dict[str, dict[int, float]] = {}
    notes = []

    def measure(subject: Subject) -> None:
        name = subject.entry.name
        for threads in thread_counts:
            speed = measure_speed(subject, threads, rounds)
            seconds, errors = speed.seconds, speed.errors
            print_row(
                name,
                threads,
                *(f"{1e3 * seconds[n]:.2f}" if n in seconds else "-" for n in (OURS, *_PEERS)),
                f"{speed.ratio_to_faster_peer:.2f}",
                *(f"{seconds[OURS] / seconds[n]:.2f}" if n in seconds else "-" for n in _PEERS),
                *(f"{errors[n]:.1e}" if n in errors else "-" for n in (OURS, OPENVINO)),
                f"{subject.compile_seconds:.1f}",
                f"{subject.compile_megabytes:.0f}",
            )
            ratios.setdefault(name, {})[threads] = speed.ratio_to_faster_peer
            notes.append((name, threads, *speed.settings.values()))

    for subject in subjects:
        if subject.entry.in_mean:
            measure(subject)
    if len(ratios) > 1:
        name, rows = f"{MEAN} of {len(ratios)}", list(ratios.values())
        ratios[name] = {n: statistics.geometric_mean(row[n] for row in rows) for n in thread_counts}
        for threads, mean in ratios[name].items():
            cells = {"Model": name, "Threads": threads, "Ratio to the faster": f"{mean:.2f}"}
            print_row(*(cells.get(column, "") for column in columns))
    for subject in subjects:
        if not subject.entry.in_mean:
            measure(subject)
    start_table("The fastest settings found for the peers.", "Model", "Threads", *_PEERS)
    for note in notes:
        print_row(*note)
    if chart is not None:
        chart.write_text(ratio_chart(ratios))
