"""TensorFlow 1 checkpoints: a graph in one file, and its variables in others."""

import re
from pathlib import Path

from compiler.errors import CompileError
from compiler.frontends.formats import Format, digest_of, identify, read_file
from compiler.frontends.frameworks import framework
from compiler.frontends.imported import Imported, Request
from compiler.frontends.refusals import EMPTY_GRAPH
from compiler.frontends.tensorflow.messages import parse

_PART = re.compile(r"\.(meta|index|data-\d+-of-\d+)$")


def import_checkpoint(path: Path, request: Request) -> Imported:
    """`path` is any of a checkpoint's files, their common prefix, or the file "checkpoint"."""
    prefix = path.with_name(_PART.sub("", path.name))
    if path.name == "checkpoint" and not Path(f"{path}.meta").exists():
        prefix = newest_in(path.parent) or prefix
    meta = Path(f"{prefix}.meta")
    if path.is_file() and identify(path) is Format.META_GRAPH:
        meta = path
    if not meta.is_file():
        raise CompileError(
            f"{prefix.name!r} is a checkpoint without its graph (no {meta.name!r} lies beside it), "
            "as TF-Slim's are: build its network and freeze it, as examples/freeze_slim.py does."
        )
    weights = prefix if meta != prefix and files_of(prefix) else None
    # A training run may keep one graph for the weights of many steps.
    if weights is None and (weights := newest_in(meta.parent)):
        request.say(f"The weights come from {weights.name!r}.")
    with framework("tensorflow", "Reading a TensorFlow checkpoint", request):
        from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

        from compiler.frontends.tensorflow.restoring import import_with_weights

        graph = parse(MetaGraphDef(), meta.name, read_file(meta)).graph_def
        if not graph.node:
            raise CompileError(f"{meta.name!r} {EMPTY_GRAPH}")
        digest = digest_of([meta, *(files_of(weights) if weights else ())])
        return import_with_weights(meta.name, digest, graph, weights, request)


def files_of(prefix: Path) -> list[Path]:
    """The files of its weights. The oldest checkpoints are one file, named as the prefix."""
    names = re.compile(re.escape(prefix.name) + r"(\.index|\.data-\d+-of-\d+)?")
    beside = prefix.parent.iterdir() if prefix.parent.is_dir() else ()
    return sorted(path for path in beside if names.fullmatch(path.name) and path.is_file())


def newest_in(folder: Path) -> Path | None:
    """The prefix of the highest step, provided that the folder's checkpoints are of one run."""
    steps = {}
    for path in [*folder.glob("*.index"), *filter(Path.is_file, folder.glob("*.ckpt"))]:
        run, step = re.findall(r"^(.*?)(?:-(\d+))?(?:\.index)?$", path.name, re.DOTALL)[0]
        steps[path.with_name(path.name.removesuffix(".index"))] = run, int(step or -1)
    is_one_run = len({run for run, _ in steps.values()}) == 1
    return max(steps, key=steps.__getitem__) if is_one_run else None
