"""Semantic segmentation: a class for every cell of a grid over the input."""

from __future__ import annotations

import numpy as np

from sdk.class_maps import Segmentation
from sdk.decoders.base import Outputs, Settings
from sdk.recipe import Preprocess


def decode(outputs: Outputs, settings: Settings, preprocess: Preprocess) -> Segmentation:
    values = np.asarray(outputs[settings["output"]])
    if values.ndim == 4 or (values.ndim == 3 and settings["layout"] == "NHW"):
        values = values[0]
    if settings["layout"] == "NHWC":
        values = values.transpose(2, 0, 1)
    if settings["holds"] == "ids":
        values = values.reshape(values.shape[-2:])
    return Segmentation(values, (0, 0, preprocess.width, preprocess.height))
