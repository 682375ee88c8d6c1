"""What a model's package is called when the user names none."""

from __future__ import annotations

import os
import re
from pathlib import Path

HUB_SCHEME = "hf://"
# Any other dot is part of the name, as in mobilenet_v2_1.4_224.
_ENDINGS = re.compile(
    r"(\.(onnx|pb|pbtxt|tflite|lite|keras|h5|hdf5|pt2|ckpt(-\d+)?|meta|index|data-\d+-of-\d+"
    r"|tar|tgz|gz|bz2|xz|zip))+$",
    re.IGNORECASE,
)
# These say what a file is, while the folder around it says which model.
_GENERIC = ("saved_model", "frozen_inference_graph", "checkpoint")


def package_name(model: str) -> str:
    if model.startswith(HUB_SCHEME):
        repository = model.removeprefix(HUB_SCHEME).strip("/").split("/")[:2][-1]
        return f"{repository.partition('@')[0] or 'model'}.sight"
    path = Path(os.path.abspath(model))  # noqa: PTH100  (resolve() would follow links)
    name = _ENDINGS.sub("", path.name)
    if name == path.name and os.path.isfile(path):  # noqa: PTH113
        name = path.stem
    for folder in path.parents:
        if name not in _GENERIC or folder == Path.cwd():
            break
        name = folder.name
    return f"{name or 'model'}.sight"
