"""Times engines in turns, so that a machine's drifting speed falls on all of them alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

CALLS_PER_TURN = 5
# A turn ends early after this long. Waking threads and caches is lost in a call as long as this.
TURN_SECONDS = 0.25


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
            # The first call wakes the engine's threads and takes the caches back.
            waking = _seconds(engines[name])
            turn = [waking] if round_number and min(samples[name]) > TURN_SECONDS else []
            while len(turn) < CALLS_PER_TURN and sum(turn) < TURN_SECONDS:
                turn.append(_seconds(engines[name]))
            samples[name] += turn
    return {name: statistics.median(times) for name, times in samples.items()}


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
