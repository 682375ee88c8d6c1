"""Loading a package and calling it."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Union, overload
from weakref import WeakValueDictionary

from sdk.devices import resolve_device
from sdk.errors import InputError, PackageError
from sdk.executor import Executor, Tensors, thread_count
from sdk.forking import no_fork
from sdk.images import ImageSource
from sdk.keys import TrustedKeys
from sdk.loading import load_executor
from sdk.manifest import Manifest, TensorSpec
from sdk.package import Package
from sdk.prediction import Predictor
from sdk.profiling import Profile, measure_profile
from sdk.results import Result
from sdk.streaming.frames import SourceError
from sdk.streaming.pipeline import stream_results
from sdk.streaming.sources import StreamSource, frames_of
from sdk.tensors import selected_outputs
from sdk.text import printable
from sdk.worker import closed_error

# A decoder of the user's own may have options of any kind that TOML has.
Option = Union[float, str, Sequence[Any], Mapping[str, Any], None]
Pictures = Union[list[Any], tuple[Any, ...], Iterator[Any]]


class _Identity(NamedTuple):
    """What another process needs to get the same model."""

    token: bytes
    path: Path | None
    manifest: Manifest
    device: str
    target: str
    threads: int


_living: WeakValueDictionary[bytes, Model] = WeakValueDictionary()
# A pool sends the model with every task, and drops it after each.
_received: deque[Model] = deque(maxlen=8)


def load_model(
    path: str | os.PathLike[str],
    device: str = "auto",
    threads: int | None = None,
    *,
    trusted_keys: TrustedKeys | None = None,
) -> Model:
    """Check a ``.sight`` package and load the best variant of it that this machine can run.

    Args:
        path: The package. It holds native code: load only what you would run as a program.
        device: "cpu", "cuda[:N]", "opencl[:N]", "dpu" or "dpu-sim". "auto" takes the first of a
            DPU, CUDA, an OpenCL GPU and the CPU that is present and that the package has a variant
            for, and never the simulation.
        threads: How many threads each call uses; by default, all that this process may use.
        trusted_keys: Ed25519 public keys. The package must then be signed by one of them.
    """
    device, threads = resolve_device(device), thread_count(threads)
    manifest, executor, target = _load(path, threads, device, trusted_keys)
    return Model(manifest, executor, executor.device, target, Path(path).absolute())


def _load(
    path: str | os.PathLike[str],
    threads: int,
    device: str,
    trusted_keys: TrustedKeys | None,
    expected: Manifest | None = None,
) -> tuple[Manifest, Executor, str]:
    with Package(path, trusted_keys) as package:
        manifest = package.manifest
        # It holds every member's checksum, so a signature that was checked once still stands.
        if expected is not None and manifest != expected:
            raise PackageError(
                f"{package.name} was replaced after the model that was sent to this process had "
                "been loaded from it. Call load_model() again."
            )
        return manifest, *load_executor(package, threads, device)


class Model:
    """A loaded package, made by ``load_model``. Any thread or child process may call it."""

    def __init__(
        self,
        manifest: Manifest,
        executor: Executor,
        device: str,
        target: str,
        path: Path | None = None,
    ) -> None:
        self._identity = _Identity(os.urandom(16), path, manifest, device, target, executor.threads)
        self._loaded: Executor | None = executor
        self._closed = False
        _living[self._identity.token] = self

    @property
    def _manifest(self) -> Manifest:
        return self._identity.manifest

    @property
    def _executor(self) -> Executor:
        """An unpickled model loads on its first call: a pool hangs if unpickling fails."""
        if self._loaded is None:
            with no_fork:
                path = self._identity.path
                if self._closed or path is None:
                    raise closed_error()
                if self._loaded is None:
                    self._loaded = _load(path, self.threads, self.device, None, self._manifest)[1]
        return self._loaded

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
        """The device that the model runs on, such as "cpu", "cuda:0", "opencl:0" or "dpu"."""
        return self._identity.device

    @property
    def target(self) -> str:
        """The target of the variant that was chosen."""
        return self._identity.target

    @property
    def threads(self) -> int:
        """How many threads each call uses."""
        return self._identity.threads

    @overload
    def predict(self, image: ImageSource, **options: Option) -> Result: ...

    @overload
    def predict(self, image: Pictures, **options: Option) -> list[Result]: ...

    def predict(self, image: Any, **options: Option) -> Result | list[Result]:
        """Return the result for a picture, or a list of results for a list of pictures.

        Args:
            image: A path, encoded bytes, a binary file, a PIL image or an RGB array.
            **options: ``score_threshold``, ``iou_threshold`` and ``max_detections`` for detectors;
                ``top_k`` and ``score_threshold`` for classifiers; ``input_size``, one side or a
                height and a width, for models that leave those open; ``bgr=True`` for OpenCV's
                arrays; ``reduce``, whether to shrink pictures by averaging blocks first; ``bits``,
                the depth of the data in 16-bit images and uint16 arrays, such as 12.
        """
        predictor = self._predictor(options)
        if is_several(image):
            return predictor.predict(image)
        return predictor.predict([image])[0]

    __call__ = predict

    @overload
    async def predict_async(self, image: ImageSource, **options: Option) -> Result: ...

    @overload
    async def predict_async(self, image: Pictures, **options: Option) -> list[Result]: ...

    async def predict_async(self, image: Any, **options: Option) -> Any:
        """``predict`` for asyncio. The event loop goes on meanwhile."""
        with no_fork:
            import asyncio

        return await asyncio.to_thread(self.predict, image, **options)

    def stream(
        self,
        source: StreamSource,
        *,
        every: int = 1,
        on_error: Callable[[SourceError], object] | None = None,
        **options: Option,
    ) -> Generator[Result, None, None]:
        """Yield a result for each picture or frame, in order, decoding ahead of the network.

        Args:
            source: A folder, a glob, a picture, a video file, a camera's number or address, or
                an iterable of these or of anything that ``predict`` takes.
            every: Takes only every n-th frame of videos and cameras.
            on_error: Gets the error for each bad file, which is skipped. By default such errors
                are logged as warnings, and one is raised only if nothing at all could be read.
            **options: Those of ``predict``.
        """
        frames = frames_of(source, every, bgr=bool(options.get("bgr")))
        return stream_results(frames, self._predictor(options), on_error)

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None) -> Tensors:
        """Run the source model's own tensors: a dict of arrays in, a dict of new arrays out.

        Args:
            inputs: An array for every input, by name. A model on CUDA also takes tensors that are
                on its GPU, through DLPack.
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
        self._closed = True
        if self._loaded is not None:
            self._loaded.close()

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

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._identity,)

    def _predictor(self, options: Mapping[str, Option]) -> Predictor:
        recipe = self._manifest.recipe
        if recipe is None:
            raise InputError(
                "This package has no recipe, so it takes tensors and not pictures. "
                "Call run(), or compile the model again with --recipe."
            )
        return Predictor(self._executor, recipe, self._manifest.labels or (), options)


def is_several(image: object) -> bool:
    """Whether ``predict`` answers with a list. Files are iterators too, over their lines."""
    return isinstance(image, (list, tuple, Iterator)) and not hasattr(image, "read")


def _receive(identity: _Identity) -> Model:
    """Return the model itself where it lives, as in a forked child, or else one that loads it."""
    model = _living.get(identity.token)
    if model is None or model._closed:
        model = _living[identity.token] = Model.__new__(Model)
        model._identity, model._loaded, model._closed = identity, None, False
        _received.append(model)
    return model
