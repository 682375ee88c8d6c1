"""Compact forms survive a package, and malformed ones are refused."""

import numpy as np
import pytest

from sdk import PackageError
from sdk.package.compact.pattern import Pattern
from sdk.package.compact.sketch import Sketch
from sdk.package.contents import Reference
from sdk.package.reading import Package
from tests.sdk.helpers import write

TENSOR = np.linspace(0, 1, 6000, dtype=np.float32).reshape(60, 100)


def read_back(path, pattern, sketch):
    reference = Reference({"x": TENSOR}, {"y": sketch}, 1e-4, patterns={"x": pattern})
    with Package(write(path / "m.sight", reference=reference)) as package:
        return package.read_reference()


@pytest.mark.parametrize("answer", [TENSOR, TENSOR > 0.5], ids=["floats", "booleans"])
def test_a_pattern_is_read_as_its_tensor_and_a_sketch_as_itself(answer, tmp_path):
    pattern = Pattern.resembling(TENSOR, 100)
    reference = read_back(tmp_path, pattern, Sketch.of(answer, 100))
    assert reference.inputs["x"].tobytes() == pattern.tensor().tobytes()
    assert reference.outputs["y"].error(answer) == 0
    assert reference.outputs["y"].error(answer[::-1]) > 0.1


@pytest.mark.parametrize(
    ("form", "field", "value"),
    [
        (0, "shape", (1 << 40, 1 << 40)),
        (0, "shape", (-60, 100)),
        (0, "shape", 5),
        (0, "noise", np.nan),
        (0, "palette", np.ones(3)),
        (0, "palette", np.full(256, "a")),
        (1, "scale", 0),
        (1, "sums", np.ones(0)),
    ],
)
def test_a_malformed_form_is_refused(form, field, value, tmp_path):
    forms = Pattern.resembling(TENSOR, 100), Sketch.of(TENSOR, 100)
    object.__setattr__(forms[form], field, value)
    with pytest.raises(PackageError, match="damaged"):
        read_back(tmp_path, *forms)


def test_a_form_in_anothers_place_is_refused(tmp_path):
    with pytest.raises(PackageError, match="unknown kind"):
        read_back(tmp_path, Sketch.of(TENSOR, 100), TENSOR)
