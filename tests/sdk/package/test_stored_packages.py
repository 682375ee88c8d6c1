"""Packages that an earlier commit compiled must keep opening.

Those in tests/sdk/packages were compiled from `tests.sdk.models.colour_detector`: version 1 by
commit 4481c42, and each later version by the commit that added it. The mock of AMD's compiler
finished the DPU's. They are never rebuilt: if one fails, mend the SDK.
"""

import io

import numpy as np
import pytest
from PIL import Image

from sdk import load_model
from sdk.base.cpu import host_architecture
from sdk.base.versions import FORMAT_VERSION
from sdk.cli import main
from sdk.package.reading import Package
from tests.sdk.helpers import STORED_PACKAGES
from tests.sdk.models import squares
from tests.support.cuda import run_python
from tests.support.gpu import require_opencl


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_package_opens_passes_its_check_and_predicts(version):
    path = STORED_PACKAGES / f"format-{version}.sight"
    with Package(path) as package:
        assert package.manifest.format_version == version
        assert [variant.target for variant in package.manifest.variants] == ["x86-64-v2", "aarch64"]
    assert main(["check", str(path)]) == 0
    image, labels, boxes = squares()
    with load_model(path) as model:
        result = model.predict(image)
        assert model.profile({"images": np.zeros((1, 3, 64, 64), np.float32)}, runs=1).layers
        Image.fromarray(image).save(jpeg := io.BytesIO(), "JPEG")
        assert model.predict(jpeg).to_dict() == model.predict(np.array(Image.open(jpeg))).to_dict()
    assert (result.labels, result.boxes.tolist()) == (labels, boxes)


def test_a_stored_dpu_package_passes_its_check_and_predicts_in_simulation():
    path = STORED_PACKAGES / "format-1-dpu.sight"
    assert main(["check", str(path), "--device", "dpu-sim"]) == 0
    image, labels, boxes = squares()
    with load_model(path, "dpu-sim") as model:
        result = model.predict(image)
    assert (result.labels, result.boxes.tolist()) == (labels, boxes)


GPU_PACKAGE = STORED_PACKAGES / "format-1-gpu.sight"
ON_A_GPU = """
import sys
from sdk import load_model
from sdk.cli import main
from tests.sdk.models import squares

path, device = sys.argv[1:]
assert main(["check", path, "--device", device]) == 0
image, labels, boxes = squares()
result = load_model(path, device).predict(image)
assert (result.labels, result.boxes.tolist()) == (labels, boxes)
"""


@pytest.mark.parametrize("device", ["opencl", "cuda"])
def test_the_plugins_in_a_stored_gpu_package_still_fit_the_sdk(device):
    if host_architecture() != "x86_64":
        pytest.skip("absent hardware: the stored GPU package is for x86-64")
    if device == "opencl":
        require_opencl()
    assert f"on {device}:" in run_python(ON_A_GPU, GPU_PACKAGE, device, packages=[GPU_PACKAGE])
