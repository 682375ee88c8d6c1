"""An exported file that the user has edited is the user's."""

import pytest

from sdk import InputError
from sdk.dpu.vendor_export import export_regions
from tests.sdk.dpu.vendor_cases import OLDER_FINGERPRINT, write_dpu_package


@pytest.fixture
def package(tmp_path):
    package = write_dpu_package(tmp_path / "m.sight")
    export_regions(package, tmp_path / "out")
    return package


@pytest.mark.parametrize("name", ["compile.sh", "arch.json", "quantized/region-0-*"])
def test_an_edited_file_is_not_replaced(package, tmp_path, name):
    (path,) = (tmp_path / "out").glob(name)
    before = path.read_bytes()
    path.write_bytes(
        edited := before.replace(b"0x1", b"0x2") if name == "arch.json" else before * 2
    )
    with pytest.raises(InputError, match=f"{path.name} is not as an export wrote it"):
        export_regions(package, tmp_path / "out")
    assert path.read_bytes() == edited != before


def test_an_edited_region_of_another_compile_is_not_removed(package, tmp_path):
    edited, untouched = sorted((tmp_path / "out" / "quantized").iterdir())
    edited.write_text("mine")
    (tmp_path / "out" / "compile.sh").chmod(0o700)
    write_dpu_package(package, 1, fingerprint=OLDER_FINGERPRINT)
    export_regions(package, tmp_path / "out")
    assert (edited.read_text(), untouched.exists()) == ("mine", False)
    assert (tmp_path / "out" / "compile.sh").stat().st_mode & 0o777 == 0o700
