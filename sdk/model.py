"""Loading a package and calling it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, Union, overload

from sdk import native
from sdk.devices import require_variant, resolve_device
from sdk.errors import InputError, SightpackError
from sdk.executor import Executor, Tensors, thread_count
from sdk.images import ImageSource
from sdk.manifest import Manifest, TensorSpec
from sdk.package import Package
from sdk.prediction import Predictor
from sdk.profiling import Profile, measure_profile
from sdk.recipe import Recipe
from sdk.results import Result
from sdk.tensors import selected_outputs
from sdk.text import printable

Option = Union[float, tuple[int, int], None]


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
    def predict(self, image: ImageSource, **options: Option) -> Result: ...

    @overload
    def predict(self, image: list[Any] | tuple[Any, ...], **options: Option) -> list[Result]: ...

    def predict(self, image: Any, **options: Option) -> Result | list[Result]:
        """Return the result for a picture, or a list of results for a list of pictures.

        Args:
            image: A path, encoded bytes, a binary file, a PIL image or an RGB uint8 array.
            **options: ``score_threshold``, ``iou_threshold`` and ``max_detections`` for detectors;
                ``top_k`` and ``score_threshold`` for classifiers; ``input_size``, one side or a
                height and a width, for models that leave those open.
        """
        predictor = Predictor(self._executor, self._recipe(), self._manifest.labels or (), options)
        # Files are iterators too, over their lines.
        if isinstance(image, (list, tuple, Iterator)) and not hasattr(image, "read"):
            return predictor.predict(list(image))
        return predictor.predict([image])[0]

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

    def profile(self, inputs: Mapping[str, Any], runs: int = 10) -> Profile:
        """Time each layer of ``run(inputs)``, as the median of this many calls."""
        return measure_profile(self._executor, inputs, runs)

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
        return recipe
