"""The handlers of TensorFlow's operators. Importing them fills `nodes.HANDLERS`."""

from compiler.frontends.tensorflow.operators import (  # noqa: F401
    arithmetic,
    arrays,
    control,
    filters,
    images,
    layers,
    movement,
    quantization,
    slicing,
    suppression,
)
