"""Runs node tests in worker processes, so that a crash or a hang is one case's outcome."""

import faulthandler
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from compiler import compile_model
from compiler.errors import CompileError, UnsupportedOperatorError
from sdk import load_model

PASSED, REFUSED, WRONG, CRASHED = "passed", "refused", "wrong", "crashed"

_LONGEST_SECONDS = 300
# The compiler wraps its own faults in a CompileError too. Those are not refusals.
_FAULT = re.compile(r"(The graph pass|Lowering) .* failed|fault in Sightpack")


class Outcome(NamedTuple):
    kind: str
    reason: str = ""


def run_cases(cases, workers=2):
    """The outcomes, by name."""
    waiting, outcomes = list(cases), {}

    def serve():
        while waiting:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
                while case := _take(waiting):
                    try:
                        outcomes[case.name] = worker.submit(_run_with_deadline, case).result()
                    except BrokenProcessPool:
                        outcomes[case.name] = Outcome(CRASHED, "the process died or hung")
                        break

    with ThreadPoolExecutor(workers) as threads:
        for thread in [threads.submit(serve) for _ in range(workers)]:
            thread.result()
    return dict(sorted(outcomes.items()))


def _take(waiting):
    try:
        return waiting.pop()
    except IndexError:
        return None


def _run_with_deadline(case):
    faulthandler.dump_traceback_later(_LONGEST_SECONDS, exit=True)
    try:
        return run_case(case)
    except Exception as error:
        return Outcome(CRASHED, f"{type(error).__name__}: {error}")
    finally:
        faulthandler.cancel_dump_traceback_later()


def run_case(case):
    """The model is compiled as it is: every input of the test stays an input."""
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder) / "case.sight"
        try:
            compile_model(case.model, package, recipe="raw", verify=False, progress=None)
        except CompileError as error:
            return Outcome(CRASHED if _FAULT.search(str(error)) else REFUSED, _reason(error))
        names = [value.name for value in case.model.graph.input]
        with load_model(package, threads=1) as model:
            for inputs, expected in case.data_sets:
                actual = model.run(dict(zip(names, map(_as_array, inputs), strict=True)))
                if difference := _compare(case, actual, map(_as_array, expected)):
                    return Outcome(WRONG, difference)
    return Outcome(PASSED)


def _as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def _compare(case, actual, expected):
    for value, wanted in zip(case.model.graph.output, expected, strict=True):
        got = actual[value.name]
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return f"{value.name}: {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
        right = got == wanted
        if wanted.dtype.kind == "f":
            right = np.isclose(got, wanted, case.rtol, case.atol, equal_nan=True)
        if not right.all():
            return f"{value.name}: {got[~right][:4]}, not {wanted[~right][:4]}"
    return None


def _reason(error):
    """Without the names of nodes and tensors, so that cases share their reasons."""
    if isinstance(error, UnsupportedOperatorError):
        return "; ".join(sorted({re.sub(r": nodes? '.*", "", line) for line in error.problems}))
    return re.sub(r" '[^']*'", "", str(error).split(". ")[0])
