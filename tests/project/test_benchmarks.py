import sys
from types import SimpleNamespace

import pytest

from benchmarks import timing
from tests import ROOT
from tests.project.commands import run


class Clock:
    """Stands in for the time module. Until `busy_until`, a thread of this process is spinning."""

    def __init__(self):
        self.now = self.used = self.busy_until = 0.0

    def sleep(self, seconds):
        self.used += min(seconds, max(0, self.busy_until - self.now))
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    stand_in = SimpleNamespace(
        sleep=clock.sleep,
        monotonic=lambda: clock.now,
        perf_counter=lambda: clock.now,
        process_time=lambda: clock.used,
    )
    monkeypatch.setattr(timing, "time", stand_in)
    return clock


def test_engines_take_turns_and_none_runs_while_another_spins(clock):
    calls = []

    def spinner():
        calls.append("spinner")
        clock.now += 0.001
        clock.busy_until = clock.now + 0.3

    def victim():
        calls.append("victim")
        clock.now += 0.004 if clock.now < clock.busy_until else 0.002

    medians = timing.median_seconds({"spinner": spinner, "victim": victim}, rounds=2)
    assert medians == pytest.approx({"spinner": 0.001, "victim": 0.002})
    assert calls[:: timing.CALLS_PER_TURN + 1] == ["spinner", "victim", "victim", "spinner"]


def test_threads_that_never_rest_stop_the_benchmark(clock):
    clock.busy_until = float("inf")
    with pytest.raises(SystemExit, match="never stop spinning"):
        timing.wait_until_idle()


def test_the_command_compares_three_engines_on_a_given_model(small_classifier):
    command = [sys.executable, "-m", "benchmarks", small_classifier, "--rounds", 1]
    rows = [line.strip("| ").split(" | ") for line in run(*command, cwd=ROOT).splitlines()]
    speeds = [
        [float(cell) for cell in row[1:]] for row in rows if row[0] == "small.onnx" and len(row) > 4
    ]
    assert [row[0] for row in speeds] == [1, 2]
    for *_, to_onnxruntime, to_openvino, our_error, openvino_error, compile_seconds in speeds:
        assert min(to_onnxruntime, to_openvino, compile_seconds) > 0
        assert max(our_error, openvino_error) <= 1e-4
    (held,) = [row for row in rows if row[0] == "held MB"]
    assert float(held[3]) == pytest.approx(float(held[1]) / float(held[2]), rel=0.05)
