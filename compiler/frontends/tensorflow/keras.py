"""Keras models: .keras and .h5 files, and models in memory."""

import hashlib
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from compiler.errors import CompileError
from compiler.frontends.formats import Format, digest_of, identify
from compiler.frontends.frameworks import framework
from compiler.frontends.imported import Imported, Request, Tensors
from compiler.frontends.tensorflow import keras_content
from compiler.frontends.tensorflow.families import keras_metadata
from compiler.frontends.tensorflow.loaded import import_function
from sdk.full_disk import is_disk_full, temporary_failure
from sdk.scratch import scratch_folder
from sdk.text import printable

_SHOWN = 4


def import_keras_file(path: Path, request: Request) -> Imported:
    with framework("tensorflow", "Reading a Keras model", request):
        try:
            model = _load(path, request)
        except (CompileError, ImportError, MemoryError):
            raise
        except Exception as error:
            if is_disk_full(error):
                problem = f"Cannot make a temporary copy of {path.name!r}"
                raise CompileError(f"{problem}: {temporary_failure(error)}") from error
            raise CompileError(
                f"Keras cannot load {path.name!r} ({_cause(error)}): if the file is whole, load it "
                "where it was made, with its own layers, and compile it as a SavedModel."
            ) from error
        return _import(path.name, digest_of([path]), model, request)


def import_keras_model(model: Any, request: Request) -> Imported:
    with framework("tensorflow", "Compiling a Keras model", request):
        if not _is_keras_2(model):
            _keras()
        digest = hashlib.sha256()
        for weight in model.get_weights():
            digest.update(np.ascontiguousarray(weight).tobytes())
        return _import(model.name, digest.hexdigest(), model, request)


def _is_keras_2(model: Any) -> bool:
    return any(kind.__module__.startswith("tf_keras") for kind in type(model).mro())


def _keras() -> Any:
    # This outranks ~/.keras/keras.json, and costs nothing once Keras is imported.
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    import keras

    if keras.backend.backend() != "tensorflow":
        raise CompileError(
            f"Keras runs on its {keras.backend.backend()} backend here: save the model as .keras "
            "and compile that file with KERAS_BACKEND=tensorflow."
        )
    return keras


def _load(path: Path, request: Request) -> Any:
    is_hdf5 = identify(path) is Format.KERAS_H5
    if is_hdf5:
        config, risks, is_keras_2 = keras_content.read_hdf5(path)
    else:
        (config, risks), is_keras_2 = keras_content.read_archive(path), False
    if is_keras_2 and any("OpLambda" in risk or "OpLayer" in risk for risk in risks):
        raise CompileError(
            f"{path.name!r} uses TensorFlow functions as layers, which only Keras 2 can load: "
            'there, call model.save("folder") and compile that SavedModel.'
        )
    if risks and not request.trust_code:
        listed = ", ".join(risks[:_SHOWN]) + (", ..." if risks[_SHOWN:] else "")
        raise CompileError(
            f"Loading {path.name!r} would run code or open files that it names ({listed}): pass "
            "--trust-code if you trust its author."
        )
    keras = _keras()
    with scratch_folder() as folder:
        # Keras goes by the file's extension.
        named = folder / ("model.h5" if is_hdf5 else "model.keras")
        if is_keras_2:
            import h5py

            shutil.copyfile(path, named)
            with h5py.File(named, "r+") as file:
                file.attrs["model_config"] = json.dumps(keras_content.for_keras_3(config))
        else:
            named.symlink_to(path.absolute())
        known = {
            keras_content.KERAS_2_HARD_SIGMOID: lambda x: keras.ops.clip(0.2 * x + 0.5, 0.0, 1.0)
        }
        return keras.saving.load_model(
            named, custom_objects=known, compile=False, safe_mode=not request.trust_code
        )


def _cause(error: BaseException) -> str:
    """Keras wraps a fault in each enclosing layer's whole configuration."""
    while error.__context__ is not None and "Exception encountered" in str(error):
        error = error.__context__
    words = " ".join(str(error).split()).partition(" Full object config")[0]
    return printable(words[:300] or type(error).__name__)


def _import(name: str, sha256: str, model: Any, request: Request) -> Imported:
    import tensorflow as tf

    if request.signature is not None:
        raise CompileError(f"--signature does not apply: {name!r} is a Keras model.")
    specs, structure = _inputs(model, request)
    outputs: list[str] = []

    def forward(*tensors: Any) -> list[Any]:
        results = model(tf.nest.pack_sequence_as(structure, tensors), training=False)
        outputs[:] = _output_names(model, results)
        return list(tf.nest.flatten(results))

    def call(feeds: Tensors) -> Tensors:
        return dict(zip(outputs, forward(*(tf.constant(feeds[key]) for key in specs))))

    try:
        function = tf.function(forward).get_concrete_function(*specs.values())
    except Exception as error:
        raise CompileError(
            f"TensorFlow cannot trace {name!r} ({_cause(error)}): check that the model can be "
            "called on tensors inside a tf.function."
        ) from error
    imported = import_function(name, sha256, function, list(specs), outputs, call, "Keras", request)
    return replace(imported, metadata={**imported.metadata, **keras_metadata(model)})


def _inputs(model: Any, request: Request) -> tuple[dict[str, Any], Any]:
    """A TensorSpec by name, and the list or dictionary in which the model takes them."""
    import tensorflow as tf

    if getattr(model, "inputs", None):
        structure = getattr(model, "_inputs_struct", None)
        structure = (
            getattr(model, "_nested_inputs", model.inputs) if structure is None else structure
        )
        tensors = tf.nest.flatten(structure)
        names = _keys(structure) or [tensor._keras_history[0].name for tensor in tensors]
        specs = {name: tf.TensorSpec(t.shape, t.dtype) for name, t in zip(names, tensors)}
        return specs, structure if len(tensors) > 1 or _keys(structure) else tensors[0]
    # A subclassed model knows at most the shape that it was built for.
    built = (model.get_build_config() or {}).get("input_shape") if model.built else None
    shapes: dict[str, Any] = {
        name: [size if isinstance(size, int) and size > 0 else None for size in shape]
        for name, shape in request.shapes.items()
    }
    if not shapes and built and all(size is None or isinstance(size, int) for size in built):
        shapes = {"input": [None, *built[1:]]}
    if not (shapes and model.built):
        raise CompileError(
            f"The Keras model {model.name!r} does not know its inputs: wrap it as "
            "keras.Model(x, model(x)), with x = keras.Input(shape)."
        )
    specs = {name: tf.TensorSpec(shape, tf.float32) for name, shape in shapes.items()}
    return specs, list(specs) if len(specs) > 1 else next(iter(specs))


def _keys(structure: Any) -> list[str]:
    """Of a flat dictionary, in the order of tf.nest."""
    import tensorflow as tf

    is_flat = isinstance(structure, dict) and not any(map(tf.nest.is_nested, structure.values()))
    return [str(key) for key in sorted(structure)] if is_flat else []


def _output_names(model: Any, results: Any) -> list[str]:
    import tensorflow as tf

    count = len(tf.nest.flatten(results))
    tensors = getattr(model, "outputs", None) or ()
    names = _keys(results) or [tensor._keras_history[0].name for tensor in tensors]
    if len(set(names)) == len(names) == count:
        return names
    return [f"output_{index}" for index in range(count)] if count > 1 else ["output"]
