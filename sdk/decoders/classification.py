"""The best classes of a classifier."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from sdk.decoders.base import Decoded, Settings, main_output
from sdk.decoders.calibration import calibrated
from sdk.recipe import Preprocess


def decode(outputs: Mapping[str, Any], settings: Settings, preprocess: Preprocess) -> Decoded:
    values = main_output(outputs, settings).ravel()
    values = calibrated(values, np.arange(values.size), settings)
    # Ranked before the softmax, which rounds distinct small values to the same zero.
    count = min(settings["top_k"], values.size)
    cutoff = -np.partition(-values, count - 1)[count - 1]
    contenders = np.flatnonzero(~(values < cutoff))
    best = contenders[np.argsort(-values[contenders], kind="stable")[:count]]
    scores = values[best]
    if settings.get("activation") == "softmax":
        scores = np.exp(scores - scores[0]) / np.exp(values - scores[0]).sum()
    elif settings.get("activation") == "sigmoid":
        scores = np.exp(-np.logaddexp(0, -scores))
    if settings["score_threshold"] is not None:
        passing = scores >= settings["score_threshold"]
        best, scores = best[passing], scores[passing]
    return Decoded(best, scores)
