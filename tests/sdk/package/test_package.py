import hashlib
import json
import os
import stat
import zipfile

import numpy as np
import pytest

from sdk import DeviceError, PackageError, load_model
from sdk.package.archive import PIECE_BYTES
from sdk.package.reading import Package
from sdk.package.recipe import Recipe
from sdk.package.writing import WEIGHTS
from sdk.runtime import native
from tests.sdk.helpers import (
    members_of,
    preprocess,
    rezip,
    run_script,
    variant,
    weights_of,
    with_manifest,
    write,
)

LARGE_WEIGHTS = np.random.default_rng(0).bytes(3 * PIECE_BYTES + 5)


@pytest.fixture(autouse=True)
def no_code_is_loaded(monkeypatch):
    monkeypatch.setattr(native, "load_library", lambda _: pytest.fail("native code was loaded"))


@pytest.fixture
def path(tmp_path):
    other = variant(target="other", architecture="riscv64", code=b"other code", weights=b"w")
    return write(tmp_path / "model.sight", variants=[variant(), other])


def test_everything_written_is_read_back(tmp_path):
    recipe = Recipe(
        "mine", preprocess(), "yolox", {"strides": [8], "iou_threshold": np.float32(0.5)}
    )
    labels = ["猫", "bad\x1b[0m", "\udcff"]
    with Package(write(tmp_path / "m.sight", recipe=recipe, labels=labels)) as package:
        reference = package.read_reference()
    assert package.manifest.recipe == recipe
    assert package.manifest.labels == tuple(labels)
    assert package.manifest.inputs[0].shape == (2,)
    assert reference.inputs["x"].tolist() == [1, 1]
    assert (reference.outputs["y"].shape, reference.outputs["y"]) == ((), 7)


@pytest.mark.parametrize("weights", [b"", LARGE_WEIGHTS[:PIECE_BYTES], LARGE_WEIGHTS], ids=len)
def test_members_are_stored_aligned_with_their_sha256(tmp_path, weights):
    path = write(tmp_path / "m.sight", variants=[variant(weights=weights)])
    members = members_of(path)
    listed = json.loads(members["manifest.json"])["members"]
    assert listed.keys() == members.keys() - {"manifest.json", "manifest.sha256"}
    for name, entry in listed.items():
        assert entry["sha256"] == hashlib.sha256(members[name]).hexdigest()
        assert path.read_bytes().index(members[name]) % 64 == 0
    assert weights_of(path) == weights


def test_equal_weights_are_stored_once(tmp_path):
    variants = [variant(LARGE_WEIGHTS), variant(), variant(LARGE_WEIGHTS, target="b", code=b"b")]
    with Package(write(tmp_path / "m.sight", variants=variants)) as package:
        assert {each.weights for each in package.manifest.variants} == {WEIGHTS}
        assert package.manifest.members[WEIGHTS].size < len(LARGE_WEIGHTS) + 1000


def test_large_code_is_deflated(tmp_path):
    code = b"no code" * 200_000
    with Package(write(tmp_path / "m.sight", variants=[variant(code=code)])) as package:
        (member,) = package.read({package.manifest.variants[0].code}).values()
    assert member.tobytes() == code
    assert (tmp_path / "m.sight").stat().st_size < len(code) / 10


def test_the_file_gets_the_permissions_that_the_umask_gives(tmp_path):
    previous = os.umask(0o027)
    try:
        path = write(tmp_path / "m.sight")
    finally:
        os.umask(previous)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_a_failed_write_leaves_the_old_package_and_nothing_else(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(PackageError, match=r"Cannot write .*No space left"):
        write(path, labels=["new"])
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_writing_goes_through_a_link_and_never_replaces_a_special_file(path, tmp_path):
    link, pipe = tmp_path / "link.sight", tmp_path / "pipe"
    link.symlink_to(path)
    write(link, variants=[variant(weights=b"new")])
    assert weights_of(path) == b"new"
    os.mkfifo(pipe)
    for special in (pipe, tmp_path):
        with pytest.raises(PackageError, match="not a regular file"):
            write(special)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("folder", ["", "model/"])
def test_a_package_zipped_again_still_opens(tmp_path, compression, folder):
    path = write(tmp_path / "m.sight", variants=[variant(weights=LARGE_WEIGHTS)])
    members = {folder + name: data for name, data in reversed(members_of(path).items())}
    rezip(path, {f"{folder}variants/": b"", ".DS_Store": b"?", **members}, compression)
    assert weights_of(path) == LARGE_WEIGHTS


def test_a_truncated_package_is_refused(path):
    whole = path.read_bytes()
    for size in [0, 1, *range(2, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(PackageError, match="damaged"):
            load_model(path)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_any_altered_or_missing_member_is_refused(path, compression):
    members = members_of(path)
    assert len(members) == 7
    for name, data in members.items():
        altered = data.replace(b"model", b"Model") if name == "manifest.json" else b"~" + data[1:]
        with pytest.raises(PackageError, match="does not match its checksum"):
            load_model(rezip(path, {**members, name: altered}, compression))
        with pytest.raises(PackageError, match=name):
            load_model(rezip(path, {key: members[key] for key in members if key != name}))


@pytest.mark.parametrize("position", [0, PIECE_BYTES, len(LARGE_WEIGHTS) - 1])
def test_one_wrong_bit_in_large_weights_is_refused(tmp_path, position):
    path = write(tmp_path / "m.sight", variants=[variant(weights=LARGE_WEIGHTS)])
    data = bytearray(path.read_bytes())
    data[data.index(LARGE_WEIGHTS[:32]) + position] ^= 1
    path.write_bytes(data)
    with pytest.raises(PackageError, match=r"weights\.bin does not match"):
        load_model(path)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_wrong_byte_anywhere_is_refused_or_harmless(path, compression):
    whole, expected = rezip(path, members_of(path), compression).read_bytes(), weights_of(path)
    random, refused = np.random.default_rng(0), 0
    for position in range(0, len(whole), 3):
        data = bytearray(whole)
        data[position] ^= int(random.integers(1, 256))
        path.write_bytes(data)
        try:
            assert weights_of(path) == expected
        except PackageError:
            refused += 1
    assert refused > len(whole) // 6


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(format_version=3), "format version 3, newer.*Upgrade"),
        (lambda manifest: manifest["versions"].update(tvm="0.100.0"), "TVM version 0.100.0"),
        (lambda manifest: manifest["versions"].update(tvm_ffi="1.0.0"), "tvm-ffi version 1.0.0"),
        (lambda manifest: manifest["versions"].update(runtime_functions=99), "runtime functions"),
        (lambda manifest: manifest.pop("inputs"), "malformed"),
        (lambda manifest: manifest["members"].pop(WEIGHTS), "malformed"),
    ],
)
def test_a_manifest_that_this_release_cannot_follow_is_refused(path, edit, message):
    with pytest.raises(PackageError, match=message):
        load_model(with_manifest(path, path, edit))


def test_unknown_manifest_keys_are_ignored(path):
    with_manifest(path, path, lambda manifest: manifest["variants"][0].update(added_later=1))
    assert weights_of(path) == b"weights" * 9


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "riscv64"}, "is for riscv64"),
        ({"cpu_features": ("avx9000",)}, "missing: 'avx9000'"),
        ({"executor": "quantum"}, "executor 'quantum'"),
    ],
)
def test_a_package_for_another_machine_is_refused(tmp_path, changes, message):
    with pytest.raises(DeviceError, match=f"{message}.*--target"):
        load_model(write(tmp_path / "m.sight", variants=[variant(**changes)]))


def test_what_is_not_a_package_is_named_as_such(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"\x08\x07\x12\x07pytorch" * 20)
    (tmp_path / "lfs.sight").write_text("version https://git-lfs.github.com/spec/v1\n")
    rezip(tmp_path / "model.pt", {"data.pkl": b""})
    rezip(tmp_path / "app.zip", {"manifest.json": b"[]"})
    os.mkfifo(tmp_path / "pipe")
    for name, message in {
        "model.onnx": "not a Sightpack package.*sightpack compile",
        "model.pt": "a zip without manifest.json",
        "app.zip": "no valid format version",
        "lfs.sight": "git lfs pull",
        ".": "a folder",
        "pipe": "not a regular file",
        "absent.sight": "No such file",
    }.items():
        with pytest.raises(PackageError, match=message):
            load_model(tmp_path / name)
    with pytest.raises(PackageError, match="Expected the path"):
        load_model(None)


def test_a_large_package_is_read_after_the_main_thread_has_ended(tmp_path):
    path = write(tmp_path / "m.sight", variants=[variant(weights=LARGE_WEIGHTS)])
    script = """
        import sys, threading
        from sdk.package.reading import Package

        def read():
            threading.main_thread().join()
            with Package(sys.argv[1]) as package:
                print(package.read(()))

        threading.Thread(target=read).start()
    """
    assert run_script(script, path) == "{}"
