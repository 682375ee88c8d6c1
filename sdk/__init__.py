"""Sightpack's runtime: load a compiled vision model and get labels, boxes and masks.

>>> from sdk import load_model
>>> result = load_model("yolox.sight").predict("street.jpg")
"""

from sdk.errors import DeviceError, InputError, PackageError, SightpackError
from sdk.manifest import TensorSpec
from sdk.model import Model, load_model
from sdk.results import Result
from sdk.versions import SIGHTPACK_VERSION

__version__ = SIGHTPACK_VERSION

__all__ = [
    "DeviceError",
    "InputError",
    "Model",
    "PackageError",
    "Result",
    "SightpackError",
    "TensorSpec",
    "load_model",
]
