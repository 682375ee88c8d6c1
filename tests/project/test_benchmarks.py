import sys
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import timing
from benchmarks.matching import error_as_sets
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


def test_detections_may_come_in_another_order_but_not_differ():
    boxes, classes = np.float32([[0, 0, 9, 9], [0, 0, 9, 9], [5, 5, 8, 8]]), np.int64([1, 2, 1])
    expected = [boxes, classes, np.float32([0.9, 0.8, 0.7])]
    assert error_as_sets([array[[2, 1, 0]] for array in expected], expected) == 0
    assert error_as_sets([array[:0] for array in expected], [array[:0] for array in expected]) == 0
    assert error_as_sets([array[[0, 0, 2]] for array in expected], expected) == np.inf
    assert error_as_sets([array[:2] for array in expected], expected) == np.inf
    assert error_as_sets([boxes, classes, expected[2][::-1]], expected) > 0.1
    indices = np.int32([[[0, 3, 7], [0, 3, 2]]])
    assert error_as_sets([indices[:, ::-1]], [indices]) == 0
    assert error_as_sets([indices[:, :, ::-1]], [indices]) == np.inf


@pytest.mark.full
def test_the_command_measures_open_sizes():
    options = "--built-in tiny-yolov3 --only symbolic memory --rounds 1 --sizes 10 --threads 1"
    lines = run(sys.executable, "-m", "benchmarks", *options.split(), cwd=ROOT).splitlines()
    times, memory = (line.strip("| ").split(" | ") for line in lines if "| Tiny" in line)
    assert times[1] == "1x3x416x416"
    assert float(times[5]) == pytest.approx(float(times[3]) / float(times[4]), abs=0.02)
    assert len(memory) == 6 and min(map(float, memory[1:])) > 35, "its weights alone take that"


def test_the_command_compares_three_engines_on_a_given_model(small_classifier):
    command = [sys.executable, "-m", "benchmarks", small_classifier, "--rounds", 1]
    rows = [line.strip("| ").split(" | ") for line in run(*command, cwd=ROOT).splitlines()]
    speeds = [
        [float(cell) for cell in row[1:]] for row in rows if row[0] == "small.onnx" and len(row) > 4
    ]
    assert [row[0] for row in speeds] == [1, 2]
    for *_, to_onnxruntime, to_openvino, our_error, openvino_error, seconds, megabytes in speeds:
        assert min(to_onnxruntime, to_openvino, seconds) > 0
        assert megabytes > 100, "the compiler's imports alone take more"
        assert max(our_error, openvino_error) <= 1e-4
    (held,) = [row for row in rows if row[0] == "held MB"]
    assert float(held[3]) == pytest.approx(float(held[1]) / float(held[2]), rel=0.05)
