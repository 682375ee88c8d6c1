"""One version of a model, loaded and warm."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sdk.decoders.plugins import DecoderError
from sdk.errors import InputError, PackageError
from sdk.loading import load_executor
from sdk.package import Package
from sdk.pixels import Pixels
from sdk.prediction import Predictor
from sdk.results import Result
from sdk.streaming.lanes import lane_count
from serving import logs
from serving.budget import Budget
from serving.errors import ServerError
from serving.execution.instances import Instances
from serving.execution.scheduler import Scheduler
from serving.execution.statistics import Statistics
from serving.execution.work import PictureWork
from serving.models import trials
from serving.models.catalogue import Key
from serving.settings import Settings


class ServedModel:
    def __init__(
        self,
        key: Key,
        path: Path,
        settings: Settings,
        threads: int,
        statistics: Statistics,
        budget: Budget,
    ) -> None:
        self.name, self.version = key
        self.budget = budget
        self.statistics, self._most_pixels = statistics, settings.max_megapixels * 10**6
        with ExitStack() as on_failure:
            with Package(path, settings.trusted_keys) as package:
                self.manifest = package.manifest
                executor, self.target = load_executor(
                    package, threads, settings.device_of(key.name)
                )
                self._executor = on_failure.enter_context(executor)
                self.inputs, self.device = executor.inputs, executor.device
                self._usual = self._usual_predictor()
                inputs = trials.sample_inputs(package, executor, self._usual)
            trials.warm_up(executor, self._usual, inputs)
            self.batches_tensors = (
                settings.max_batch > 1
                and inputs is not None
                and trials.has_open_batch(self.manifest)
                and trials.rows_are_independent(executor, inputs)
            )
            self._batches_pictures = (
                settings.max_batch > 1
                and self._usual is not None
                and trials.pictures_are_independent(self._usual)
            )
            self.instances = Instances(executor, settings.instances or lane_count(executor))
            for instance in self.instances.shares:
                if instance is not executor:
                    trials.warm_up(instance, self._usual, inputs)
            self.scheduler = Scheduler(self.instances, settings, statistics, budget)
            on_failure.pop_all()

    @property
    def takes_pictures(self) -> bool:
        return self._usual is not None

    def predictor(self, options: Mapping[str, Any]) -> Predictor:
        if self.manifest.recipe is None:
            raise InputError(
                f"The model '{self.name}' has no recipe, so it takes tensors and not pictures. "
                "Send its tensors, or compile it again with --recipe."
            )
        if self._usual is None:
            raise ServerError(
                "FAILED_PRECONDITION",
                f"The model '{self.name}' takes only tensors here. The server's log says why.",
            )
        return self._with(options) if options else self._usual

    def picture_work(
        self,
        predictor: Predictor,
        image: bytes | memoryview | Pixels,
        encode: Callable[[Result], Any],
    ) -> PictureWork:
        work = PictureWork(predictor, image, self._most_pixels, self._batches_pictures, encode)
        # An image may go over the budget for its own size, but not for a caller's input_size.
        assert self._usual is not None
        work.may_exceed_budget = predictor.input_pixels <= self._usual.input_pixels
        return work

    def close(self) -> None:
        """Answer the requests that were accepted, then free the model."""
        self.scheduler.close()
        self._executor.close()

    def _with(self, options: Mapping[str, Any]) -> Predictor:
        assert self.manifest.recipe is not None
        return Predictor(self._executor, self.manifest.recipe, self.manifest.labels or (), options)

    def _usual_predictor(self) -> Predictor | None:
        try:
            return None if self.manifest.recipe is None else self._with({})
        except (DecoderError, InputError, PackageError) as error:
            logs.warning("tensors_only", model=self.name, version=self.version, reason=str(error))
            return None
