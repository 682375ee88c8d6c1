"""The server's memory, and a normal call's time, beside callers that stall or ask for too much."""

from __future__ import annotations

import io
import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import onnx.parser
from PIL import Image

from benchmarks.serving.load import LoadClient
from benchmarks.serving.process import ServerProcess
from benchmarks.serving.raw_client import INFER, STREAM, RawClient, framed, run_until
from benchmarks.subjects import Subject, photo, status_megabytes
from benchmarks.tables import print_row, start_table
from serving.wire.inference_pb2 import ModelInferRequest

_UPLOAD_BYTES = 150 << 20
# Long enough for whatever stalls to time out, one after another.
_PATIENCE_SECONDS = 120
# For the callers to get as far as they will. Normal calls are timed from then on.
_ONSET_SECONDS = 4.0
_NORMAL_CALLS = 60
_SEGMENTER = """
<ir_version: 9, opset_import: ["": 18]>
segmenter (float[1, 3, H, W] x) => (float[1, 3, H, W] scores) {
    a = Conv <pads = [1, 1, 1, 1]> (x, first)
    b = Relu (a)
    c = Conv <pads = [1, 1, 1, 1]> (b, second)
    d = Relu (c)
    scores = Conv (d, third)
}
"""


class Case(NamedTuple):
    title: str
    method: str
    # What each call sends.
    data: Sequence[bytes | memoryview]
    calls: int
    connections: int = 1
    # Callers that read their replies keep the cores busy, so nothing is timed beside them.
    reads: bool = False


def compile_segmenter(folder: Path) -> Path:
    """Five nodes, with a dynamic height and width."""
    from compiler import compile_model

    model, rng = onnx.parser.parse_model(_SEGMENTER), np.random.default_rng(0)
    for name, shape in ("first", (8, 3, 3, 3)), ("second", (8, 8, 3, 3)), ("third", (3, 8, 1, 1)):
        weights = rng.normal(size=shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, folder / "segmenter.onnx")
    package = folder / "segmenter.sight"
    compile_model(folder / "segmenter.onnx", package, recipe="semantic-segmentation")
    return package


def image_request(model: str, file: bytes, *outputs: str, **parameters: int) -> bytes:
    request = ModelInferRequest(model_name=model)
    request.inputs.add(name="image", datatype="BYTES", shape=[1])
    request.raw_input_contents.append(len(file).to_bytes(4, "little") + file)
    for name in outputs:
        request.outputs.add(name=name)
    for name, value in parameters.items():
        request.parameters[name].int64_param = value
    return framed(request.SerializeToString())


def _saved(image: Image.Image, kind: str, **options: object) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def _cases(detector: str, small_photo: bytes) -> list[Case]:
    large = _saved(Image.fromarray((255 * photo(3000, 4000)).astype(np.uint8)), "JPEG", quality=90)
    photos = [image_request("segmenter", large)] * 20
    upload = memoryview(framed(bytes(_UPLOAD_BYTES)))[: _UPLOAD_BYTES * 95 // 100]
    enlarged = image_request("segmenter", small_photo, input_size=8192)
    blank = _saved(Image.new("RGB", (7168, 7168)), "WEBP", lossless=True)
    return [
        Case(
            "A stream sends 20 photos of 12 MP to a segmenter, and reads no reply",
            STREAM,
            photos,
            1,
        ),
        Case("Four such streams", STREAM, photos, 4, connections=4),
        Case("20 uploads of 150 MiB stall at 95%", INFER, [upload], 20, connections=20),
        Case("A photo with `input_size=8192` to a dynamic model", INFER, [enlarged], 1, reads=True),
        Case(
            "Six tiny WebP files of 51 MP", INFER, [image_request(detector, blank)], 6, reads=True
        ),
        Case("500 calls send nothing", INFER, [], 500),
        Case("1,024 calls send nothing", INFER, [], 1024),
        Case("1,024 streams send nothing", STREAM, [], 1024),
    ]


def report_budget(subject: Subject, corpus: Path, scratch: Path, flags: Sequence[str] = ()) -> None:
    photos = [path.read_bytes() for path in sorted((corpus / "photos" / "eval").iterdir())]
    packages, name = (subject.package, compile_segmenter(scratch)), subject.package.stem
    start_table(
        f"A new server for each row. The normal call is a photo for {subject.entry.name}.",
        *("Callers", "Budget MiB", "Idle / peak MiB", "Growth over budget"),
        *("Normal call over its usual time: median / longest", "The callers' statuses"),
    )
    for case in _cases(name, photos[0]):
        with (
            ServerProcess(*packages, *flags) as server,
            closing(LoadClient(server.address, name, photos)) as normal,
        ):
            _report_case(case, server, partial(_seconds, normal.predict))


def _seconds(call: Callable[[], object]) -> list[float]:
    marks = [time.perf_counter()]
    for _ in range(_NORMAL_CALLS):
        call()
        marks.append(time.perf_counter())
    return list(np.diff(marks))


def _report_case(case: Case, server: ServerProcess, timed: Callable[[], list[float]]) -> None:
    def mebibytes(field: str) -> float:
        return status_megabytes(server.process.pid, field) * 1e6 / 2**20

    budget, idle = server.events("listening")[0]["max_memory_mb"], mebibytes("VmRSS")
    usual, slowdown = median(timed()), ""
    with ExitStack() as stack:
        clients = [stack.enter_context(RawClient(server.address)) for _ in range(case.connections)]
        # Until it has the server's settings, a client limits itself to 100 streams.
        run_until(clients, lambda: False, 0.1)
        for client in itertools.islice(itertools.cycle(clients), case.calls):
            client.reads = case.reads
            client.call(case.method, *case.data)

        def outcomes() -> Counter[str]:
            return Counter(code for one in clients for code, _ in one.outcomes.values())

        def have_ended() -> bool:
            return sum(outcomes().values()) == case.calls

        if not case.reads:
            run_until(clients, have_ended, _ONSET_SECONDS)
            with ThreadPoolExecutor(1) as pool:
                beside = pool.submit(timed)
                run_until(clients, beside.done, _PATIENCE_SECONDS)
            slowdown = f"{median(beside.result()) / usual:.2f} / {max(beside.result()) / usual:.2f}"
        is_idle_stream = case.method == STREAM and not case.data
        run_until(clients, have_ended, _PATIENCE_SECONDS / (3 if is_idle_stream else 1))
    peak, statuses = mebibytes("VmHWM"), outcomes()
    statuses["still open"] = case.calls - sum(statuses.values())
    print_row(
        *(
            case.title,
            budget,
            f"{idle:.0f} / {peak:.0f}",
            f"{(peak - idle) / budget:.2f}",
            slowdown,
        ),
        ", ".join(f"{count:,} {code}" for code, count in statuses.items() if count),
    )
