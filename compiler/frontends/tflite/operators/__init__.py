"""A rule for each TFLite operator. Importing this fills `scope.RULES`."""

from compiler.frontends.tflite.operators import (
    arithmetic,
    control,
    detection,
    layers,
    movement,
    resizing,
)

__all__ = ["arithmetic", "control", "detection", "layers", "movement", "resizing"]
