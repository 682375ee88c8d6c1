"""Loading a package and calling it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, overload

import numpy as np

from sdk import native
from sdk.decoders import find_decoder, settings_for
from sdk.decoders.base import Decoded, Settings
from sdk.devices import require_variant, resolve_device
from sdk.errors import InputError, SightpackError
from sdk.executor import Executor, Tensors, thread_count
from sdk.geometry import Placement
from sdk.images import ImageSource
from sdk.manifest import Manifest, TensorSpec
from sdk.package import Package
from sdk.preprocess import batch_size, stage
from sdk.recipe import Recipe
from sdk.results import Result
from sdk.tensors import selected_outputs
from sdk.text import printable, quoted


def load_model(
    path: str | os.PathLike[str], device: str = "auto", threads: int | None = None
) -> Model:
    """Check a ``.sight`` package and load the best variant of it that this machine can run.

    Args:
        path: The package. It holds native code: load only what you would run as a program.
        device: "auto" or "cpu".
        threads: How many threads each call uses; by default, all that this process may use.
    """
    device, threads = resolve_device(device), thread_count(threads)
    with Package(path) as package:
        manifest = package.manifest
        package.require_compatible_runtime()
        variant = require_variant(package.name, manifest.variants)
        data = package.read({variant.code, variant.weights}, meanwhile=native.load_runtime)
    executor = Executor(
        variant.executor,
        data[variant.code],
        data[variant.weights],
        variant.arena_bytes,
        manifest.inputs,
        manifest.outputs,
        threads,
    )
    return Model(manifest, executor, device, variant.target)


class Model:
    """A loaded package, made by ``load_model``. Any thread, and any forked child, may call it."""

    def __init__(self, manifest: Manifest, executor: Executor, device: str, target: str) -> None:
        self._manifest = manifest
        self._executor = executor
        self._device = device
        self._target = target

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each input, in the source model's order."""
        return self._manifest.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each output, in the order that ``run`` returns them."""
        return self._manifest.outputs

    @property
    def labels(self) -> list[str] | None:
        """The names of the classes, if the package has them."""
        return None if self._manifest.labels is None else list(self._manifest.labels)

    @property
    def device(self) -> str:
        """The device that the model runs on."""
        return self._device

    @property
    def target(self) -> str:
        """The target of the variant that was chosen."""
        return self._target

    @property
    def threads(self) -> int:
        """How many threads each call uses."""
        return self._executor.threads

    @overload
    def predict(self, image: ImageSource, **options: float | None) -> Result: ...

    @overload
    def predict(
        self, image: list[Any] | tuple[Any, ...], **options: float | None
    ) -> list[Result]: ...

    def predict(self, image: Any, **options: float | None) -> Result | list[Result]:
        """Return the result for a picture, or a list of results for a list of pictures.

        Args:
            image: A path, encoded bytes, a binary file, a PIL image or an RGB uint8 array.
            **options: ``score_threshold``, ``iou_threshold`` and ``max_detections`` for detectors;
                ``top_k`` and ``score_threshold`` for classifiers.
        """
        recipe = self._recipe()
        settings = settings_for(recipe, options)
        # Files are iterators too, over their lines.
        if isinstance(image, (list, tuple, Iterator)) and not hasattr(image, "read"):
            return self._predict_all(list(image), recipe, settings)
        return self._predict_all([image], recipe, settings)[0]

    __call__ = predict

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None) -> Tensors:
        """Run the source model's own tensors: a dict of arrays in, a dict of new arrays out.

        Args:
            inputs: An array for every input, by name.
            outputs: The outputs to return, in this order; by default all.
        """
        if outputs is None:
            return self._executor.run(inputs)
        names = selected_outputs(outputs, self.outputs)
        tensors = self._executor.run(inputs)
        return {asked: tensors[name] for name, asked in names.items()}

    def close(self) -> None:
        """Let running calls finish, then free the model's threads and memory."""
        self._executor.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        recipe = self._manifest.recipe
        return printable(
            f"<Model {self._manifest.source_name}: recipe {recipe.name if recipe else 'raw'}, "
            f"device {self.device}, target {self.target}, threads {self.threads}>"
        )

    def __reduce__(self) -> NoReturn:
        raise SightpackError(
            "A loaded model cannot be pickled or copied. Pass the package's path instead, "
            "and call load_model() where it is needed."
        )

    def _recipe(self) -> Recipe:
        recipe = self._manifest.recipe
        if recipe is None:
            raise InputError(
                "This package has no recipe, so it takes tensors and not pictures. "
                "Call run(), or compile the model again with --recipe."
            )
        if len(self.inputs) != 1:
            names = quoted(spec.name for spec in self.inputs)
            raise InputError(f"A picture cannot fill all of the inputs {names}. Call run().")
        return recipe

    def _predict_all(self, images: list[Any], recipe: Recipe, settings: Settings) -> list[Result]:
        preprocess, decode = recipe.preprocess, find_decoder(recipe).decode
        batch = batch_size(preprocess, self.inputs[0])
        results = []
        for start in range(0, len(images), batch):
            pictures = []
            for index, image in enumerate(images[start : start + batch], start):
                try:
                    pictures.append(stage(preprocess, image))
                except InputError as error:
                    if len(images) == 1:
                        raise
                    raise InputError(f"Item {index} of the list: {error}") from error
            outputs = self._executor.run_pictures(preprocess, pictures)
            for index, picture in enumerate(pictures):
                own = outputs if batch == 1 else _batch_item(outputs, index, batch)
                results.append(self._result(decode(own, settings, preprocess), picture.placement))
        return results

    def _result(self, decoded: Decoded, placement: Placement) -> Result:
        class_ids, scores, boxes = decoded
        if boxes is not None:
            boxes = placement.to_picture(boxes)
            # A box that lay wholly in the padding has been clipped to nothing.
            inside = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
            class_ids, scores, boxes = class_ids[inside], scores[inside], boxes[inside]
        names = self._manifest.labels or ()
        labels = [names[i] if i < len(names) else str(i) for i in class_ids.tolist()]
        return Result(class_ids, labels, scores, boxes, (placement.width, placement.height))


def _batch_item(outputs: Tensors, index: int, batch: int) -> Tensors:
    return {
        name: tensor[index : index + 1] if np.shape(tensor)[:1] == (batch,) else tensor
        for name, tensor in outputs.items()
    }
