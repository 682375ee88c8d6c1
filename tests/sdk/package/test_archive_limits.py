"""Packages whose zip, manifest or arrays claim more than they may."""

import hashlib
import io
import json
import shutil
import struct
import subprocess
import tracemalloc
import zipfile

import numpy as np
import pytest

from sdk import DeviceError, PackageError, load_model
from sdk.base import memory
from sdk.package import archive
from sdk.package.reading import Package
from sdk.runtime import native
from tests.sdk.helpers import members_of, rezip, variant, weights_of, with_manifest, write

CODE, WEIGHTS, INPUT = "variants/0/code.so", "weights.bin", "reference/input-0.npy"
# Offsets in an entry of the zip directory.
FLAGS, PACKED_SIZE, SIZE, HEADER_OFFSET = 8, 20, 24, 42


@pytest.fixture(autouse=True)
def no_code_is_loaded(monkeypatch):
    monkeypatch.setattr(native, "load_library", lambda _: pytest.fail("native code was loaded"))


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "m.sight")


def patch_directory(path, name, fields):
    data = bytearray(path.read_bytes())
    for offset, value in fields.items():
        struct.pack_into("<I", data, data.rindex(name.encode()) - 46 + offset, value)
    path.write_bytes(data)
    return path


def relist(path, name, **entry):
    return with_manifest(path, path, lambda manifest: manifest["members"][name].update(entry))


@pytest.mark.parametrize(
    "name", ["../x", "a/../../x", "a/..", "/tmp/x", "..\\x", "\\x", "C:\\x", "../\x1b[2J"]
)
def test_a_name_that_escapes_is_refused(path, name):
    with pytest.raises(PackageError, match="leads out of the package") as refusal:
        load_model(rezip(path, {**members_of(path), name: b"x"}))
    assert "\x1b" not in str(refusal.value)


@pytest.mark.parametrize("name", ["..x", "x..", "a/.../b", "猫.txt"])
def test_a_name_that_only_looks_odd_is_fine(path, name):
    with Package(rezip(path, {**members_of(path), name: b"x"})) as package:
        assert package.unlisted_members() == [name]


def test_a_name_cannot_escape_in_the_members_own_header_alone(path):
    rezip(path, {**members_of(path), "ab/notes": b"x"})
    path.write_bytes(path.read_bytes().replace(b"ab/notes", b"../notes", 1))
    with pytest.raises(PackageError, match="disagrees with the zip directory"):
        load_model(path)


def test_a_link_is_refused(path):
    link = zipfile.ZipInfo("link")
    link.external_attr = 0o120777 << 16
    with pytest.raises(PackageError, match="is a link"):
        load_model(rezip(path, {**members_of(path), link: b"../elsewhere"}))


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_two_members_of_one_name_are_refused(path):
    with pytest.raises(PackageError, match="two members named"):
        load_model(rezip(path, {zipfile.ZipInfo(WEIGHTS): b"other", **members_of(path)}))


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_methods_whose_output_has_no_bound_are_refused(path, method):
    with pytest.raises(PackageError, match="other than deflate"):
        load_model(rezip(path, members_of(path), method))


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        (WEIGHTS, {HEADER_OFFSET: 0}, "overlaps"),
        (WEIGHTS, {SIZE: 200, PACKED_SIZE: 200}, "overlaps"),
        (WEIGHTS, {SIZE: 1 << 30}, "two different sizes"),
        (WEIGHTS, {SIZE: 1 << 30, PACKED_SIZE: 1 << 30}, "past the end"),
        (WEIGHTS, {FLAGS: 1}, "encrypted"),
    ],
)
def test_a_directory_that_misplaces_a_member_is_refused(path, name, fields, message):
    with pytest.raises(PackageError, match=message):
        load_model(patch_directory(path, name, fields))


@pytest.mark.parametrize(
    ("count", "length", "message"),
    [(10_000, 5, "the limit is 10,000"), (5000, 1000, "larger than 4 MiB"), (1, 1025, "longer")],
)
def test_too_large_a_directory_is_refused(path, count, length, message):
    many = {f"{number:0{length}}": b"" for number in range(count)}
    with pytest.raises(PackageError, match=message):
        load_model(rezip(path, {**members_of(path), **many}))


def test_declared_sizes_are_held_to_the_ratio_and_the_total(path):
    padding = {f"pad{number:02}": b"" for number in range(17)}
    rezip(path, {**members_of(path), **padding}, zipfile.ZIP_DEFLATED)
    with pytest.raises(PackageError, match="inflate to 1,074 MB, more than 100 times"):
        load_model(patch_directory(path, WEIGHTS, {SIZE: 1 << 30}))
    for name in padding:
        patch_directory(path, name, {SIZE: 0xFFFFFFF0})
    with pytest.raises(PackageError, match="more than 64 GiB"):
        load_model(path)


@pytest.mark.parametrize("name", ["manifest.json", WEIGHTS])
def test_a_member_is_never_inflated_beyond_its_declared_size(path, name):
    members = members_of(path)
    rezip(path, {**members, name: bytes(32 << 20)}, zipfile.ZIP_DEFLATED)
    patch_directory(path, name, {SIZE: len(members[name])})
    tracemalloc.start()
    try:
        with pytest.raises(PackageError, match="damaged"), Package(path) as package:
            package.read({WEIGHTS})
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_zeros_may_inflate_a_thousandfold_if_they_fit_in_memory(path, monkeypatch):
    write(path, variants=[variant(code=bytes(8 << 20))])
    with Package(rezip(path, members_of(path), zipfile.ZIP_DEFLATED)) as package:
        assert package.read({CODE})[CODE].size > 500 * path.stat().st_size
    monkeypatch.setattr(memory, "available_bytes", lambda: 4_000_000)
    with pytest.raises(DeviceError, match="inflates to 8 MB, and 4 MB are free"):
        load_model(path)


def test_a_package_that_could_not_be_opened_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_MEMBERS", 3)
    with pytest.raises(PackageError, match=r"Cannot write .* 6 members"):
        write(tmp_path / "m.sight")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not shutil.which("zip"), reason="needs the zip command")
@pytest.mark.parametrize("flags", ["-r", "-r0", "-r -fz", "-r -fd"])
def test_what_the_zip_command_writes_opens(path, tmp_path, flags):
    shutil.unpack_archive(path, tmp_path / "modèle", "zip")
    (tmp_path / "__MACOSX/modèle").mkdir(parents=True)
    (tmp_path / "__MACOSX/modèle/._manifest.json").write_bytes(b"\0\5\x16\7")
    command = ["zip", "-q", *flags.split(), "again.zip", "modèle", "__MACOSX"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert weights_of(tmp_path / "again.zip") == weights_of(path)


def npy(descr="<f4", shape=(2,)):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue() + bytes(8)


@pytest.mark.parametrize(
    "content",
    [
        npy(shape=(1 << 40,)),
        npy(shape=(1 << 70, 0))[:-8],
        npy(shape=(-1, -2)),
        npy("|O", (1,)),
        npy("<U1"),
        npy(()),
        npy().replace(b"}", b"("),
        b"PK\3\4",
        b"",
    ],
    ids=range(9),
)
def test_a_reference_array_must_be_what_its_header_says(path, content):
    rezip(path, {**members_of(path), INPUT: content})
    relist(path, INPUT, size=len(content), sha256=hashlib.sha256(content).hexdigest())
    with Package(path) as package, pytest.raises(PackageError, match="damaged"):
        package.read_reference()


def test_a_manifest_nested_without_end_is_refused(path):
    text = json.dumps({"format_version": 1})[:-1] + ', "a": ' + "[" * 100_000
    with pytest.raises(PackageError, match="damaged"):
        load_model(rezip(path, {**members_of(path), "manifest.json": text}))
