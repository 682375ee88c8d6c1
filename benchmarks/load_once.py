"""Loads one model and prints what that cost, as JSON. Run as a script, in a fresh process."""

import importlib
import json
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def main(module: str, path: str, inputs_file: str, threads: int) -> None:
    inputs = dict(np.load(inputs_file))
    start = time.perf_counter()
    runtime = importlib.import_module(module)
    imported = time.perf_counter()
    if module == "sdk":
        run = runtime.load_model(path, threads=threads).run
    else:
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads
        run = partial(runtime.InferenceSession(path, options).run, None)
    loaded = time.perf_counter()
    run(inputs)
    answered = time.perf_counter()
    for _ in range(3):
        run(inputs)
    figures = {
        "load ms": 1000 * (loaded - imported),
        "import and load ms": 1000 * (loaded - start),
        "first answer ms": 1000 * (answered - start),
        "held MB": megabytes("VmRSS"),
        "peak MB": megabytes("VmHWM"),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]))
