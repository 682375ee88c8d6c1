"""What a Keras file holds, read as data before Keras acts on it."""

import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compiler.errors import CompileError

_LARGEST_CONFIG = 64 * 2**20
_PLAIN_MODULES = re.compile(
    r"keras|builtins|(tf_)?keras(\.src)?\.(activations|constraints|dtype_policies|engine"
    r"|initializers|layers|legacy\.layers|mixed_precision|models|ops|regularizers|applications)"
    r"(\.\w+)*"
)
_CODE_LAYERS = (
    *("Lambda", "__lambda__", "TensorFlowOpLayer", "TFOpLambda", "SlicingOpLambda"),
    *("TFSMLayer", "KerasLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"),
)
# Keras 2 wrote these, and Keras 3 rejects them. None changes what a layer computes.
_UNUSED_BY_SEPARABLE = ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint")
_DROPPED_OPTIONS = {
    "DepthwiseConv1D": _UNUSED_BY_SEPARABLE,
    "DepthwiseConv2D": _UNUSED_BY_SEPARABLE,
    "SeparableConv1D": _UNUSED_BY_SEPARABLE,
    "SeparableConv2D": _UNUSED_BY_SEPARABLE,
    "Conv1DTranspose": ("groups",),
    "Conv2DTranspose": ("groups",),
    "Conv3DTranspose": ("groups",),
    "SpatialDropout2D": ("noise_shape", "trainable"),
}
KERAS_2_HARD_SIGMOID = "keras_2_hard_sigmoid"


def read_archive(path: Path) -> tuple[Any, list[str]]:
    """A .keras file's configuration, and whatever in it would run code or open files."""
    import h5py

    with zipfile.ZipFile(path) as archive:
        if archive.getinfo("config.json").file_size > _LARGEST_CONFIG:
            raise ValueError("its configuration is too large")
        config = json.loads(archive.read("config.json"))
        risks = list(_code_in(config))
        for name in (name for name in archive.namelist() if name.endswith(".h5")):
            with archive.open(name) as file, h5py.File(file, "r") as weights:
                risks += _other_files_in(weights)
    return config, risks


def read_hdf5(path: Path) -> tuple[Any, list[str], bool]:
    """The same of an .h5 file, and whether Keras 2 wrote it."""
    import h5py

    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise CompileError(
                f"{path.name!r} holds weights but no architecture: build the model in Keras, call "
                'its load_weights, then save("model.keras") and compile that.'
            )
        config = json.loads(file.attrs["model_config"])
        version = file.attrs.get("keras_version", "2")
        is_keras_2 = (version.decode() if isinstance(version, bytes) else version).startswith("2")
        return config, [*_code_in(config), *_other_files_in(file)], is_keras_2


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict):
        yield config
        config = [value for key, value in config.items() if key != "compile_config"]
    if isinstance(config, list):
        for item in config:
            yield from _objects(item)


def _code_in(config: Any) -> Iterator[str]:
    for item in _objects(config):
        kind, module, options = item.get("class_name"), item.get("module"), item.get("config")
        name = options.get("name") if isinstance(options, dict) else options
        if kind in _CODE_LAYERS:
            yield f"the {kind} layer {name!r}" if isinstance(name, str) else "a Python function"
        elif module and not _PLAIN_MODULES.fullmatch(str(module)):
            yield f"{kind!r} of the module {module!r}"
        elif isinstance(item.get("vocabulary"), str):
            yield f"the vocabulary file of {item.get('name')!r}"


def _other_files_in(group: Any) -> list[str]:
    import h5py

    found = []

    def look(name: str, link: Any) -> None:
        item = group[name] if isinstance(link, h5py.HardLink) else None
        is_elsewhere = isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)
        if is_elsewhere or isinstance(link, h5py.ExternalLink):
            found.append(f"the weight {name!r}, which lies in another file")

    group.visititems_links(look)
    return found


def for_keras_3(config: Any) -> Any:
    """A Keras 2 configuration in the form that means the same to Keras 3."""
    names = [item["name"] for item in _objects(config) if isinstance(item.get("name"), str)]
    renamed = {name: name.replace("/", "__") for name in names if "/" in name}

    def rewritten(value: Any, key: str = "") -> Any:
        if isinstance(value, list):
            return [rewritten(item) for item in value]
        if isinstance(value, dict):
            return {name: rewritten(item, name) for name, item in value.items()}
        # Keras 3 gave the name to a function of another slope.
        if value == "hard_sigmoid" and key.endswith("activation"):
            return KERAS_2_HARD_SIGMOID
        return renamed.get(value, value) if isinstance(value, str) else value

    config = rewritten(config)
    for item in _objects(config):
        kind, options = item.get("class_name"), item.get("config")
        if isinstance(kind, str) and isinstance(options, dict):
            # With this, Keras 3 takes the object for one that it wrote itself.
            item.pop("module", None)
            for option in _DROPPED_OPTIONS.get(kind, ()):
                if option != "groups" or options.get(option) == 1:
                    options.pop(option, None)
            axis = options.get("axis")
            if kind == "BatchNormalization" and isinstance(axis, list) and len(axis) == 1:
                options["axis"] = axis[0]
            if "layers" in options:
                _count_nested_calls_from_0(options)
    return config


def _count_nested_calls_from_0(model: dict[str, Any]) -> None:
    """Keras 2 counted the making of a nested model as its first call."""
    calls = list(_references([layer.get("inbound_nodes") for layer in model["layers"]]))
    results = list(_references(model.get("output_layers")))
    for layer in (layer for layer in model["layers"] if "layers" in layer["config"]):
        # Keras 3 allows for that in one place: where a functional model gives an output.
        counted = calls + results if layer["class_name"] == "Sequential" else calls
        own = [reference for reference in counted if reference[0] == layer["config"]["name"]]
        if all(reference[1] > 0 for reference in own):
            for reference in own:
                reference[1] -= 1


def _references(item: Any) -> Iterator[list[Any]]:
    """Each is a layer's name, which call of it, and which of its results."""
    if isinstance(item, list) and len(item) > 2 and isinstance(item[0], str):
        yield item
    elif isinstance(item, list | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from _references(part)
