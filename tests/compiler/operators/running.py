"""Compiling a test graph and running it through the public interface."""

import pytest

from compiler import compile_model
from compiler.targets import TARGETS
from sdk import load_model


def require_target(name):
    if not TARGETS[name].runs_here():
        pytest.skip(f"absent hardware: this CPU cannot run {name}")


def compile_and_run(model, feeds, folder, target="cpu", threads=2):
    """Unverified, so that the test itself can say which outputs are wrong."""
    package = folder / "model.sight"
    compile_model(model, package, target=target, recipe="raw", verify=False, progress=None)
    with load_model(package, threads=threads) as compiled:
        return compiled.run(feeds)
