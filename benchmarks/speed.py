"""One model's call time in Sightpack and in each peer at its fastest settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from benchmarks.matching import error_as_sets
from benchmarks.peers import Engine, onnxruntime_engines, openvino_engines
from benchmarks.subjects import Subject
from benchmarks.timing import median_seconds
from sdk import load_model

OURS, ONNX_RUNTIME, OPENVINO = "Sightpack", "ONNX Runtime", "OpenVINO"
Call = TypeVar("Call", bound=Callable[[], object])


@dataclass(frozen=True)
class Speed:
    seconds: dict[str, float]
    # Against ONNX Runtime's answer.
    errors: dict[str, float]
    # The settings that each peer ran with, or why it did not run.
    settings: dict[str, str]

    @property
    def ratio_to_faster_peer(self) -> float:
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
    """A heat of its own, whose lucky samples do not enter the final figures."""
    if len(candidates) == 1:
        return next(iter(candidates.items()))
    seconds = median_seconds(candidates, -(-rounds // 4))
    best = min(seconds, key=seconds.__getitem__)
    return best, candidates[best]
