import re
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import speed, timing
from benchmarks.catalogue import CATALOGUE, Entry
from benchmarks.matching import error_as_sets
from benchmarks.speed import ONNX_RUNTIME, OPENVINO, OURS, Speed
from benchmarks.subjects import Subject, compile_subject
from benchmarks.tuned_pipeline import SCORE_THRESHOLD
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
    fake_clock = SimpleNamespace(
        sleep=clock.sleep,
        monotonic=lambda: clock.now,
        perf_counter=lambda: clock.now,
        process_time=lambda: clock.used,
    )
    monkeypatch.setattr(timing, "time", fake_clock)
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
    assert calls[:: timing.CALLS_PER_ROUND + 1] == ["spinner", "victim", "victim", "spinner"]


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
    times, memory = (line.strip("| ").split(" | ") for line in lines if "| Synth" in line)
    assert times[1] == "1x3x416x416"
    assert float(times[5]) == pytest.approx(float(times[3]) / float(times[4]), abs=0.02)
    assert len(memory) == 6 and min(map(float, memory[1:])) > 35, "its weights alone take that"


@pytest.mark.full
def test_the_command_compares_three_engines_on_a_given_model(small_classifier):
    command = [sys.executable, "-m", "benchmarks", small_classifier, "--rounds", 1]
    rows = [line.strip("| ").split(" | ") for line in run(*command, cwd=ROOT).splitlines()]
    speeds = [
        [float(cell) for cell in row[1:]] for row in rows if row[0] == "small.onnx" and len(row) > 5
    ]
    assert [row[0] for row in speeds] == [1, 2]
    for *_, to_onnxruntime, to_openvino, our_error, openvino_error, seconds, megabytes in speeds:
        assert min(to_onnxruntime, to_openvino, seconds) > 0
        assert megabytes > 100, "the compiler's imports alone take more"
        assert max(our_error, openvino_error) <= 1e-4
    (held,) = [row for row in rows if row[:2] == ["small.onnx", "held MB"]]
    assert float(held[4]) == pytest.approx(float(held[2]) / float(held[3]), rel=0.05)


def test_a_slow_engine_gets_one_call_a_round_after_its_first(clock):
    durations = iter([9.0, 1.0, 2.0, 3.0])
    assert timing.median_seconds({"slow": lambda: clock.sleep(next(durations))}, 3) == {"slow": 2}


def test_the_mean_and_the_chart_hold_each_ratio_to_the_faster_baseline(
    monkeypatch, capsys, tmp_path
):
    times = {"a & b": (1, 4, 8), "c": (3, 6, 3), "slower": (32, 1, 1)}

    def measured(subject, threads, rounds):
        ours, *baselines = times[subject.entry.name]
        return Speed(
            dict(zip((OURS, ONNX_RUNTIME, OPENVINO), (ours / threads, *baselines))), {}, {}
        )

    monkeypatch.setattr(speed, "measure_speed", measured)
    entries = [Entry(name, None, ()) for name in times]
    subjects = [Subject(entry, None, None, 0, 0) for entry in entries]
    speed.report_speed(subjects, [1, 5], 1, tmp_path / "chart.svg")
    rows = [line[2:].split(" | ") for line in capsys.readouterr().out.splitlines()[5:13]]
    assert [row[0] for row in rows[::2]] == ["a & b", "c", "slower", "Geometric mean of 3"]
    ratios = ["0.25", "0.05", "1.00", "0.20", "32.00", "6.40", "2.00", "0.40"]
    assert [row[5] for row in rows] == ratios
    texts = ElementTree.parse(tmp_path / "chart.svg").findall("{*}text[@font-size='10']")
    assert [text.text for text in texts] == ratios[::2] + ratios[1::2]


def test_each_group_of_models_has_its_own_mean(monkeypatch, capsys):
    def measured(subject, threads, rounds):
        return Speed({OURS: float(subject.entry.name), ONNX_RUNTIME: 1}, {}, {})

    monkeypatch.setattr(speed, "measure_speed", measured)
    groups = {"1": "old", "2": "new", "4": "old", "8": "new", "16": None}
    entries = [Entry(name, None, (), group=group) for name, group in groups.items()]
    speed.report_speed([Subject(entry, None, None, 0, 0) for entry in entries], [1], 1, None)
    means = re.findall(r"Geometric mean of ([\w ]+) \| 1 [ |]+([\d.]+)", capsys.readouterr().out)
    assert means == [("2 old", "2.00"), ("2 new", "4.00"), ("5", "4.00")]


def test_a_kept_package_is_made_again_only_when_its_source_or_options_change(monkeypatch, tmp_path):
    compiles = []

    def compile_anew(entry, source, package, arguments):
        package.touch()
        compiles.append(arguments)
        return len(compiles), 0

    def number_of_build(contents, shapes=None):
        (tmp_path / "m.onnx").write_bytes(contents)
        files = tmp_path / "m.onnx", tmp_path / "m.sight"
        return compile_subject(Entry("m", None, ()), *files, shapes).compile_seconds

    monkeypatch.setattr("benchmarks.subjects._compile", compile_anew)
    assert [number_of_build(contents) for contents in (b"a", b"a", b"b", b"b")] == [1, 1, 2, 2]
    assert number_of_build(b"b", {"x": [8]}) == 3


@pytest.mark.full
def test_the_command_measures_the_server_and_no_request_fails(corpus, tmp_path):
    options = "--built-in yolox --only serving --rounds 1".split()
    command = [sys.executable, "-m", "benchmarks", *options, "--corpus", corpus, "--keep", tmp_path]
    lines = run(*command, cwd=ROOT).splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if re.match(r"\| \d", line)]
    _, *overloads, reloads = rows
    assert [(int(row[2]) > 0, row[3]) for row in overloads] == [(True, "0")] * 3
    assert int(reloads[0]) > 0 and reloads[1] == "0"


@pytest.mark.full
def test_the_command_measures_the_servers_memory_and_every_caller_has_its_outcome(corpus, tmp_path):
    options = "--built-in yolox --only budget".split()
    command = [sys.executable, "-m", "benchmarks", *options, "--corpus", corpus, "--keep", tmp_path]
    lines = run(*command, cwd=ROOT).splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if re.search(r"\| \d+ / \d+ \|", line)]
    assert [row[-1] for row in rows if "still open" in row[-1]] == ["1,024 still open"]
    assert (len(rows), rows[3][-1], rows[4][-1]) == (8, "1 RESOURCE_EXHAUSTED", "6 OK")


@pytest.mark.full
def test_the_command_measures_whole_pipelines_and_scaling(corpus, tmp_path):
    options = "--built-in yolox --only pipeline scaling --rounds 1 --threads 2".split()
    command = [sys.executable, "-m", "benchmarks", *options, "--corpus", corpus, "--keep", tmp_path]
    lines = run(*command, cwd=ROOT).splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if "| YOLOX" in line]
    scaled = rows[5:]
    for whole in rows[:5]:
        assert float(whole[5]) == pytest.approx(float(whole[3]) / float(whole[4]), abs=0.02)
    assert [row[1] for row in scaled] == ["1x3x416x416", "8x3x416x416", "1x3x1312x1312"]
    assert [row[5] for row in scaled] == ["1.00", "8.00", "9.95"]


@pytest.mark.parametrize("key", ["yolox", "yolov8"])
def test_the_tuned_pipeline_finds_what_the_plain_one_does(corpus, key):
    entry = CATALOGUE[key]
    plain = entry.plain_pipeline(entry.source(corpus, None))
    careful = entry.tuned_pipeline(plain.session)
    for photo in sorted((corpus / "photos" / "eval").iterdir())[:6]:
        found, expected = careful(photo.read_bytes()), plain(photo)
        for ours, theirs in zip(found, expected):
            np.testing.assert_allclose(ours, theirs[expected[1] > SCORE_THRESHOLD], atol=0.01)


@pytest.mark.full
def test_the_decoding_command_prints_a_row_for_each_thread_count():
    package = ROOT / "tests" / "sdk" / "packages" / "format-1.sight"
    printed = run(sys.executable, "-m", "benchmarks.decoding", package, "--rounds", "1", cwd=ROOT)
    assert re.findall(r"\| format-1 \| \w+ \| \d+ \| (\d) \|", printed) == ["1", "2"]


@pytest.mark.slow
def test_the_tiling_benchmark_tells_right_boxes_from_duplicates_and_ignores_crowds():
    import supervision

    from benchmarks.tiling import Mosaic, tally

    truth = np.array([[0, 0, 10, 10], [20, 0, 30, 10], [0, 50, 90, 90]], float)
    mosaic = Mosaic(None, truth, np.array(["cat"] * 3), np.array([False, False, True]))
    boxes = np.array([[0, 0, 10, 10], [0, 0, 4, 10], [20, 0, 30, 10], [5, 55, 15, 65]], float)
    names = {"class_name": np.array(["cat", "cat", "dog", "cat"])}
    found = supervision.Detections(boxes, confidence=np.array([0.9, 0.8, 0.7, 0.6]), data=names)
    assert tally(found, mosaic) == (2, 1, 2, 1)
