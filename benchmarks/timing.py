"""Times engines in turns, so that a machine's drifting speed falls on all of them alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

CALLS_PER_TURN = 5


def wait_until_idle(limit_seconds: float = 5.0) -> None:
    """Thread pools spin for a while after a call, and would take a core from the next engine."""
    window = 0.02
    deadline = time.monotonic() + limit_seconds
    while time.monotonic() < deadline:
        used = time.process_time()
        time.sleep(window)
        if time.process_time() - used < 0.1 * window:
            return
    raise SystemExit("An engine's threads never stop spinning, so the timings would be unfair.")


def median_seconds(engines: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    names = list(engines)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for round_number in range(rounds):
        first = round_number % len(names)
        for name in names[first:] + names[:first]:
            wait_until_idle()
            engines[name]()  # Wakes its threads and takes the caches back.
            for _ in range(CALLS_PER_TURN):
                start = time.perf_counter()
                engines[name]()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}
