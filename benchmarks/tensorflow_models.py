"""The corpus's TensorFlow graphs: how long they take to compile, and to run beside TensorFlow."""

from __future__ import annotations

import os
from functools import partial

from benchmarks.speed import OURS
from benchmarks.subjects import Subject, photo
from benchmarks.timing import median_seconds
from sdk import load_model

TENSORFLOW = "TensorFlow"
_PHOTO_SIZE = (480, 640)


def compare_with_tensorflow(subject: Subject, threads: int, rounds: int) -> dict[str, float]:
    """TensorFlow runs with its graph optimiser, and with its faster way of using the threads."""
    # Otherwise the first session's number of threads would hold for the whole process.
    os.environ["TF_OVERRIDE_GLOBAL_THREADPOOL"] = "1"
    import tensorflow as tf

    inputs = subject.inputs()
    if "image_tensor" in inputs:
        inputs = {"image_tensor": (photo(*_PHOTO_SIZE)[None] * 255).astype("uint8")}
    with tf.Graph().as_default() as graph:
        graph_def = tf.compat.v1.GraphDef.FromString(subject.source.read_bytes())
        tf.graph_util.import_graph_def(graph_def, name="")
    with load_model(subject.package, threads=threads) as model:
        fetches = [f"{name}:0" for name in model.run(inputs)]
        feeds = {f"{name}:0": array for name, array in inputs.items()}
        engines = {OURS: partial(model.run, inputs)}
        for between in {1, threads}:
            config = tf.compat.v1.ConfigProto(
                intra_op_parallelism_threads=threads,
                inter_op_parallelism_threads=between,
                use_per_session_threads=True,
            )
            session = tf.compat.v1.Session(graph=graph, config=config)
            engines[f"{TENSORFLOW} {between}"] = partial(session.run, fetches, feeds)
        seconds = median_seconds(engines, rounds)
    return {OURS: seconds.pop(OURS), TENSORFLOW: min(seconds.values())}
