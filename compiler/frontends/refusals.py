"""Files that are taken for models but cannot be compiled: what each is, and the way out.

Each sentence follows the file's name. Pickles are searched as bytes, never loaded.
"""

import zipfile

UNKNOWN = (
    "is not a whole model of a known format (it is truncated, damaged, or another kind of file): "
    "download or export it again."
)
EMPTY_GRAPH = (
    "holds an empty graph, which happens when a model is saved before it is built: export it "
    "again from the graph or session that holds the model."
)
_EXPORT = 'torch.export.save(torch.export.export(model, (example,)), "model.pt2")'
_PICKLE = (
    "is a pickled PyTorch checkpoint, which needs its model's Python code and is never unpickled "
    f"here: load the model yourself and compile the result of `{_EXPORT}`."
)
_ULTRALYTICS = (
    "is an Ultralytics checkpoint, a pickle that needs Ultralytics' own code: run `yolo export "
    "model=FILE.pt format=onnx` and compile the ONNX file."
)
_YOLOV5 = (
    "is a YOLOv5 or YOLOv7 checkpoint, a pickle that needs its repository's code: run `python "
    "export.py --weights FILE.pt --include onnx` there and compile the ONNX file."
)
_TORCHSCRIPT = (
    "is a TorchScript file, which cannot be compiled: from the original module, compile the "
    f"result of `{_EXPORT}` or of torch.onnx.export."
)
_SEARCHED_BYTES = 1 << 20


def for_placeholder(head: bytes) -> str | None:
    """What a failed download leaves in a model's place."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "is empty: download or export it again."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model itself: fetch it with `git lfs pull`."
    if text.startswith((b"<!doctype", b"<html", b"<head")):
        return "is a web page (HTML), not a model: download the raw file instead."
    return None


def for_foreign(head: bytes) -> str | None:
    if head[4:8] == b"ORTM":
        return "is in ONNX Runtime's own format: compile the ONNX file that it was made from."
    if head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return _for_pickle(head)
    if head[8:10] == b'{"' and head[4:8] == bytes(4):
        return (
            "is a safetensors file, which holds weights but no graph: compile its Hub repository "
            f"(hf://owner/name), or load it into its model and compile the result of `{_EXPORT}`."
        )
    return None


def for_zip(archive: zipfile.ZipFile) -> str | None:
    members = archive.namelist()
    if "manifest.json" in members:
        return "looks like a compiled package already: use it with `sightpack run`."
    pickles = [name for name in members if name.partition("/")[2] == "data.pkl"]
    if not pickles:
        return None
    if pickles[0].replace("data.pkl", "constants.pkl") in members:
        return _TORCHSCRIPT
    with archive.open(pickles[0]) as file:
        return _for_pickle(file.read(_SEARCHED_BYTES))


def _for_pickle(start: bytes) -> str:
    if b"ultralytics.nn" in start:
        return _ULTRALYTICS
    return _YOLOV5 if b"models.yolo" in start else _PICKLE
