"""From pictures to results: in batches through the model, then each through the decoder."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from typing import Any

import numpy as np

from sdk.class_maps import ClassMasks, Segmentation, class_map, classes_by_area
from sdk.classes import Classes
from sdk.decoders import find_decoder, settings_for
from sdk.decoders.base import Decoded, Indices, Outputs, dequantized
from sdk.decoders.counting import class_count
from sdk.decoders.plugins import OWN_OPTIONS
from sdk.depth import UnknownDepthError, checked_bits
from sdk.errors import InputError
from sdk.executor import Executor
from sdk.feeding import run_pictures
from sdk.geometry import Placement
from sdk.images import snapshot
from sdk.masks import SoftMasks
from sdk.originals import Original
from sdk.picture_input import batch_limit, fixed_batch, with_input_size
from sdk.preprocess import StagedPicture, stage
from sdk.recipe import Recipe
from sdk.results import Result
from sdk.text import printable, quoted


class Predictor:
    """A recipe with one call's options. ``bits`` is for callers that never mean a decoder's."""

    def __init__(
        self,
        executor: Executor,
        recipe: Recipe,
        labels: Sequence[str],
        options: Mapping[str, Any],
        bits: int | None = None,
    ) -> None:
        preprocess = recipe.preprocess
        filled = {preprocess.input, preprocess.size_input, preprocess.mask_input} - {None}
        if executor.inputs.keys() != filled:
            raise InputError(
                f"A picture cannot fill all of the inputs {quoted(executor.inputs)}. Call run()."
            )
        options = dict(options)
        self.executor = executor
        self._labels = labels
        self._spec = executor.inputs[preprocess.input]
        self._preprocess = with_input_size(preprocess, self._spec, options.pop("input_size", None))
        self._bgr, self._reduce = bool(switch(options, "bgr")), switch(options, "reduce")
        # A decoder's own option of this name goes to the decoder.
        self._is_bits_taken = "bits" in recipe.options.get(OWN_OPTIONS, {})
        self._bits = bits if self._is_bits_taken else checked_bits(options.pop("bits", bits))
        self._decoder, self._decoder_name = find_decoder(recipe), recipe.decoder
        self._settings = settings_for(recipe, options)

    def on(self, executor: Executor) -> Predictor:
        """Return the same for a twin of the executor."""
        other = copy.copy(self)
        other.executor = executor
        return other

    @property
    def fixed_batch(self) -> int:
        """How many pictures cost no more than one."""
        return fixed_batch(self._spec) or 1

    @property
    def input_pixels(self) -> int:
        """The area of the model's input, at this call's ``input_size``."""
        return self._preprocess.height * self._preprocess.width

    def predict(self, images: Iterable[Any]) -> list[Result]:
        """Pictures are read one by one, so only a batch of them is ever decoded at a time."""
        results = []
        for result, original in self.results(self._staged(images)):
            original.hand_over()
            results.append(result)
        return results

    def stage(self, image: Any) -> StagedPicture:
        rgbx = self.executor.takes_rgbx
        how = rgbx, self._bgr, self._reduce, self._bits
        try:
            return stage(self._preprocess, self._spec, image, *how)
        except UnknownDepthError as error:
            if not self._is_bits_taken:
                raise
            raise InputError(
                f"{error} This model's decoder has an option of its own called bits, so first "
                "rename that in the recipe and compile the model again."
            ) from None

    def results(self, staged: Iterable[StagedPicture]) -> Iterator[tuple[Result, Original]]:
        for pictures in self._batches(staged):
            for picture, outputs in zip(pictures, self.run(pictures)):
                original = Original(picture.origin, self._bgr)
                yield self.decode(picture, outputs, original), original

    def batch_limit(self, picture: StagedPicture) -> int:
        """Return how many pictures of this one's input size ``run`` takes."""
        return batch_limit(picture.preprocess, self._spec)

    def run(self, pictures: Sequence[StagedPicture]) -> list[Outputs]:
        """Return each picture's part of one batch's outputs. No option bears on them."""
        outputs = run_pictures(self.executor, pictures)
        outputs = dequantized(outputs, self._settings.get("quantization", {}))
        batch = fixed_batch(self._spec) or len(pictures)
        if batch == 1:
            return [outputs]
        return [self._decoder.item(outputs, self._settings, n, batch) for n in range(len(pictures))]

    def decode(
        self, picture: StagedPicture, outputs: Outputs, original: Original | None = None
    ) -> Result:
        decoded = self._decoder.decode(outputs, self._settings, picture.preprocess)
        total = len(self._labels) or class_count(self._decoder_name, outputs, self._settings)
        classes = Classes(self._labels, total)
        make = partial(Result, picture=original, bits=self._bits, classes=classes)
        return self._result(decoded, picture.placement, make)

    def _staged(self, images: Iterable[Any]) -> Iterator[StagedPicture]:
        is_lazy = isinstance(images, Iterator)
        for index, image in enumerate(images):
            try:
                picture = self.stage(snapshot(image) if is_lazy else image)
            except InputError as error:
                if isinstance(images, Sized) and len(images) == 1:
                    raise
                raise InputError(f"Item {index} of the list: {error}") from error
            yield picture

    def _batches(self, staged: Iterable[StagedPicture]) -> Iterator[list[StagedPicture]]:
        """Only neighbours of one input size share a batch, so none changes another's answer."""
        batch: list[StagedPicture] = []
        for picture in staged:
            if batch and batch[0].preprocess != picture.preprocess:
                yield batch
                batch = []
            batch.append(picture)
            if len(batch) == self.batch_limit(picture):
                yield batch
                batch = []
        if batch:
            yield batch

    def _result(
        self, decoded: Decoded | Segmentation, placement: Placement, make: Callable[..., Result]
    ) -> Result:
        size = placement.width, placement.height
        if isinstance(decoded, Segmentation):
            classes = class_map(decoded, placement)
            present, shares = classes_by_area(classes)
            build = ClassMasks(classes, present)
            names = self._names(present)
            return make(present, names, shares, None, size, build, classes)
        class_ids, scores, boxes, masks = decoded
        build_masks = None
        if boxes is not None:
            if self._preprocess.size_input is not None:
                placement = Placement(*placement[:2], *placement[:2], top=0, left=0)
            boxes = placement.to_picture(boxes)
            # A box that lay wholly in the padding has been clipped to nothing.
            inside = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
            class_ids, scores, boxes = class_ids[inside], scores[inside], boxes[inside]
            if masks is not None:
                build_masks = SoftMasks([masks[i] for i in inside.tolist()], placement)
        names = self._names(class_ids)
        return make(class_ids, names, scores, boxes, size, build_masks)

    def _names(self, class_ids: Indices) -> list[str]:
        names = self._labels
        return [names[i] if i < len(names) else str(i) for i in class_ids.tolist()]


def switch(options: dict[str, Any], name: str) -> bool | None:
    """Take an option that is True or False out of the others."""
    value = options.pop(name, None)
    if value is not None and not isinstance(value, (bool, np.bool_)):
        raise InputError(f"{name} must be True or False; got {printable(repr(value))}.")
    return None if value is None else bool(value)
