"""Loading TVM's runtime library and a package's compiled code, without importing TVM."""

from __future__ import annotations

import ctypes
import importlib.util
import itertools
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from sdk.base.cpu import allowed_cpus
from sdk.base.errors import DeviceError
from sdk.base.forking import no_fork
from sdk.base.memory import BytesLike, as_bytes
from sdk.base.text import printable
from sdk.base.versions import TVM_FFI_VERSION, TVM_VERSION, release_numbers

_LIBRARY = "libtvm_runtime.so"
_CPU_DEVICE, _NAIVE_ALLOCATOR, _SHARE_ALL_CORES = 1, 1, -3
_POOL_SETTINGS = {
    # Let threads inherit the caller's affinity. TVM would pin every model to the same first cores.
    "TVM_BIND_THREADS": "0",
    # An idle thread polls for a few milliseconds before it sleeps, which bridges the gaps between
    # the kernels of one call. TVM's default burns 0.3 s of each core after the last kernel.
    "TVM_THREAD_POOL_SPIN_COUNT": "5000",
}
_load_numbers = itertools.count(1)


def find_runtime() -> Path:
    """Return the path of TVM's runtime library.

    An installed TVM's copy comes before our own, because loading both would abort the process.
    """
    spec = importlib.util.find_spec("tvm")
    for folder in map(Path, (spec and spec.submodule_search_locations) or ()):
        if (folder / "lib" / _LIBRARY).is_file():
            version = _tvm_version(folder)
            if version != TVM_VERSION:
                raise DeviceError(
                    f"apache-tvm {version} is installed, and Sightpack runs on {TVM_VERSION} only. "
                    f"Run `pip install apache-tvm=={TVM_VERSION}`, or uninstall apache-tvm."
                )
            return folder / "lib" / _LIBRARY
    bundled = Path(__file__).parents[1] / "_lib" / _LIBRARY
    if not bundled.is_file():
        raise DeviceError(
            f"TVM's runtime library is missing from {bundled.parent}. The build puts it there: "
            "install Sightpack with `pip install PATH_OR_GIT_URL`."
        )
    return bundled


def load_runtime() -> Any:
    """Load the runtime, once, and return the ``tvm_ffi`` module."""
    with no_fork:
        return _load_runtime()


@contextmanager
def _keeping_the_crash_handler() -> Iterator[None]:
    """Restore the handler of SIGSEGV, which tvm-ffi takes from faulthandler or a crash reporter."""
    sigaction, saved = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(1024)
    sigaction(signal.SIGSEGV, None, saved)
    try:
        yield
    finally:
        sigaction(signal.SIGSEGV, saved, None)


@cache
def _load_runtime() -> Any:
    if not sys.platform.startswith("linux"):
        raise DeviceError(f"Sightpack runs on Linux only, and this is {sys.platform}.")
    library = find_runtime()
    fix = f"Run `pip install apache-tvm-ffi=={TVM_FFI_VERSION}`."
    try:
        with _keeping_the_crash_handler():
            import tvm_ffi
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(f"Cannot import tvm_ffi: {error}. {fix}") from error
    if release_numbers(tvm_ffi.__version__) != release_numbers(TVM_FFI_VERSION):
        raise DeviceError(f"apache-tvm-ffi {tvm_ffi.__version__} is the wrong version. {fix}")
    try:
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise DeviceError(
            f"Cannot load TVM's runtime library: {error}. Install Sightpack again on this machine."
        ) from error
    return tvm_ffi


def load_library(code: BytesLike) -> Any:
    """Load a shared library from memory. It is unloaded when nothing refers to it any more."""
    load = load_runtime().get_global_func("ffi.Module.load_from_file.so")
    places: list[Callable[[], Any]] = [_memory_file]
    places += [partial(_temporary_file, folder) for folder in (None, "/dev/shm", "~")]
    failures = []
    for place in places:
        try:
            with no_fork, place() as path:
                Path(path).write_bytes(as_bytes(code).data)
                return load(_unique_spelling(path), "so")
        except Exception as error:  # TVM's error classes depend on what else is imported.
            failures.append(str(error).strip().splitlines()[-1])
    raise DeviceError(
        f"Cannot load the model's code: {printable(failures[0])}. If this system forbids running "
        "code from memory, set TMPDIR to a folder that is not mounted noexec."
    )


def start_virtual_machine(library: Any) -> Any:
    """Return a new Relax VM for the library. Only one thread may use it."""
    machine = library["vm_load_executable"]()
    machine["vm_initialization"](_CPU_DEVICE, 0, _NAIVE_ALLOCATOR)
    return machine


def start_thread_pool(threads: int) -> None:
    """Give the calling thread, which must not have run a kernel yet, a pool of this size."""
    for name, value in _POOL_SETTINGS.items():
        os.environ.setdefault(name, value)
    # The length of this list, not the count before it, sizes the pool.
    cpus = itertools.islice(itertools.cycle(allowed_cpus()), threads)
    configure = _load_runtime().get_global_func("runtime.config_threadpool")
    configure(_SHARE_ALL_CORES, threads, [str(cpu) for cpu in cpus])


def _tvm_version(folder: Path) -> str:
    file = folder / "_version.py"
    found = file.is_file() and re.search(r"__version__ = .*?['\"](.+?)['\"]", file.read_text())
    return found[1] if found else "of an unknown version"


def _unique_spelling(path: str) -> str:
    """Spell a path in a new way each time, by mixing "./" and "/" into it.

    dlopen returns the library that it already holds under a name, whatever the file now contains,
    and descriptor numbers repeat.
    """
    folder, name = os.path.split(path)
    filler = "".join("./" if bit == "1" else "/" for bit in f"{next(_load_numbers):b}")
    return f"{folder}/{filler}{name}"


@contextmanager
def _memory_file() -> Iterator[str]:
    """Yield the path of a new file in memory.

    The path goes through a second descriptor, so that it leads nowhere once both are closed.
    tvm-ffi opens every library again for its first backtrace. It would otherwise map whatever file
    had got the descriptor's number by then, and an empty one ends the process.
    """
    with ExitStack() as opened:
        descriptor = os.memfd_create("sightpack-model")
        opened.callback(os.close, descriptor)
        folder = os.open("/proc/self/fd", os.O_RDONLY | os.O_DIRECTORY)
        opened.callback(os.close, folder)
        yield f"/proc/self/fd/{folder}/{descriptor}"


@contextmanager
def _temporary_file(folder: str | None) -> Iterator[str]:
    import tempfile

    parent = Path(folder).expanduser() if folder else None
    with tempfile.NamedTemporaryFile(prefix="sightpack-", suffix=".so", dir=parent) as file:
        yield file.name
