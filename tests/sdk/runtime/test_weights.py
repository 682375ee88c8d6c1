"""Loading stored weights: what it frees, and what it refuses."""

import hashlib
import json
import zlib

import numpy as np
import pytest

from sdk import DeviceError, PackageError, load_model
from sdk.base import memory
from sdk.package.weights import join_tensors, split_tensors
from sdk.package.writing import WEIGHTS
from tests.sdk.helpers import STORED_PACKAGES, members_of, rezip, run_script, with_manifest
from tests.support.graphs import Graph

PACKAGE = STORED_PACKAGES / "format-2.sight"


def with_weights(path, member):
    """Copy the package with other weights, and with checksums to match."""
    rezip(path, {**members_of(PACKAGE), WEIGHTS: member})
    entry = {"size": len(member), "sha256": hashlib.sha256(member).hexdigest()}
    return with_manifest(path, path, lambda manifest: manifest["members"].update({WEIGHTS: entry}))


def with_index(index):
    text = json.dumps(index).encode()
    return len(text).to_bytes(8, "little") + text + bytes(256)


def changed(change):
    tensors = split_tensors(memory.as_bytes(members_of(PACKAGE)[WEIGHTS]))
    return join_tensors({name: memory.as_bytes(change(t)) for name, t in tensors.items()}).tobytes()


@pytest.mark.parametrize(
    ("member", "reason"),
    [
        (lambda: b"", "malformed"),
        (lambda: b"\xff" * 100, "malformed"),
        (lambda: with_index({"a": [-64, 4]}), "malformed"),
        (lambda: with_index({"a": [0, 1 << 40]}), "where none can be"),
        (lambda: with_index({"a": [1, 4]}), "where none can be"),
        (lambda: with_index({"a": [0, 4]}), "missing"),
        (lambda: changed(lambda tensor: tensor[:-1]), "another size"),
        (lambda: changed(lambda _: zlib.compress(bytes(1 << 20))), "another size"),
    ],
)
def test_weights_that_do_not_fit_the_code_are_refused(tmp_path, member, reason):
    with pytest.raises(PackageError, match=f"do not fit its code: .*{reason}"):
        load_model(with_weights(tmp_path / "m.sight", member()))


@pytest.fixture(scope="module")
def large_package(compiled):
    """Its 8 layers of float16 take 17 MB stored, and 34 MB loaded."""
    g = Graph()
    x = g.input(1, 1024)
    for _ in range(8):
        x = g.Tanh(g.MatMul(x, g.Cast(g.weights(1024, 1024, dtype=np.float16), to=1)))
    return compiled(g.output(x), recipe="raw", verify=False)


@pytest.mark.slow
def test_stored_weights_are_given_back_as_they_are_packed(large_package):
    script = """
        import sys
        from pathlib import Path
        from sdk import load_model

        def megabytes(field):
            return int(Path("/proc/self/status").read_text().split(field)[1].split()[1]) / 1e3

        load_model(sys.argv[2]).close()
        before = megabytes("VmRSS")
        model = load_model(sys.argv[1])
        print(megabytes("VmRSS") - before, megabytes("VmHWM") - before)
    """
    held, peak = map(float, run_script(script, large_package, PACKAGE).split())
    assert 30 < held < 40
    assert peak < 48


@pytest.mark.slow
def test_weights_that_would_not_fit_in_memory_are_refused(large_package, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10_000_000)
    with pytest.raises(DeviceError, match=r"need another 2\d MB, and 10 MB are free"):
        load_model(large_package)
