"""The device "dpu": an FPGA's DPU, through AMD's Python modules."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from sdk.accelerators import Accelerator, Arrays, Runner
from sdk.dpu.fingerprint import Reading, read_fingerprints, require_match
from sdk.dpu.installation import load_vart
from sdk.dpu.vart_region import RunningRegion, dpu_subgraphs
from sdk.errors import DeviceError
from sdk.forking import in_forked_child
from sdk.manifest_dpu import DpuPlan
from sdk.scratch import scratch_folder


class Board(Accelerator):
    """``xmodels`` are the compiled files. ``package_name`` and ``target`` are for errors."""

    name = "dpu"

    def __init__(
        self, plan: DpuPlan, xmodels: Sequence[bytes], package_name: str, target: str
    ) -> None:
        self.regions = plan.shapes()
        self._plan, self._package_name, self._target = plan, package_name, target
        xir, self._vart = load_vart()
        # All threads use these graphs, so that VART keeps one copy of the weights.
        self._graphs = _deserialize(xir, xmodels)

    def open(self) -> Runner:
        plan = self._plan
        with _use.lock:
            reading = _use.reading()
            require_match(reading, plan.fingerprint, self._package_name, self._target)
            runner = _BoardRunner(reading, self._graphs)
            _use.runners.add(runner)
            try:
                for number, (region, graph) in enumerate(zip(plan.regions, self._graphs)):
                    label = f"region {number} of {self._package_name}"
                    subgraphs = dpu_subgraphs(graph, plan.fingerprint, label)
                    runner.regions.append(RunningRegion(region, label))
                    runner.regions[-1].start(self._vart, subgraphs)
            except BaseException:
                runner.close()
                raise
        return runner


def board_fingerprints() -> Reading:
    """Return what the DPU says, whether or not models of this process have it open."""
    with _use.lock:
        return _use.reading()


class _BoardRunner(Runner):
    def __init__(self, reading: Reading, graphs: Sequence[Any]) -> None:
        self.reading = reading
        self.regions: list[RunningRegion] = []
        # VART's runners point into them. Set last, so that a collection frees them last.
        self._graphs = graphs

    def run(self, region: int, inputs: Arrays, outputs: Arrays) -> None:
        self.regions[region].run(inputs, outputs)

    def close(self) -> None:
        with _use.lock:
            for region in self.regions:
                region.close()
            self._graphs = ()
            _use.runners.discard(self)


class _Use:
    """This process's use of the DPU."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.runners: WeakSet[_BoardRunner] = WeakSet()
        self._is_inherited = False

    def reading(self) -> Reading:
        if self._is_inherited:
            raise DeviceError(
                "This process was forked while a model had the DPU open, and VART does not "
                "survive that. Use threads, or close the model before the fork."
            )
        # An idle DPU may have been given other firmware. An open one answers no other process.
        readings = [runner.reading for runner in self.runners]
        return readings[0] if readings else read_fingerprints()

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        for runner in self.runners:
            # Never freed here, not even at exit: that would free the parent's memory on the DPU.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(runner))
            self._is_inherited = True


_use = _Use()
in_forked_child(_use.after_fork)


def _deserialize(xir: Any, xmodels: Sequence[bytes]) -> list[Any]:
    """XIR reads only files."""
    graphs = []
    try:
        with scratch_folder() as folder:
            path = folder / "region.xmodel"
            for xmodel in xmodels:
                path.write_bytes(xmodel)
                graphs.append(xir.Graph.deserialize(str(path)))
    except OSError as error:
        raise DeviceError(
            f"Cannot write a temporary xmodel for VART: {error.strerror}. Set TMPDIR to a folder "
            "that has room."
        ) from error
    return graphs
