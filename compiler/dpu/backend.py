"""The DPU's side of the back-end interface: its target names, its flags and its stages.

This module must import on Python 3.9 and without the ``compile`` extra.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from compiler.backend import Backend, Contents, Job
from compiler.dpu.options import (
    ANY_BOARD,
    APPROXIMATIONS,
    BOARDS,
    DEFAULT_MIN_AGREEMENT,
    DEFAULT_MIN_PIXEL_AGREEMENT,
    NO_APPROXIMATION,
    DpuOptions,
    board_target,
)
from compiler.options import Options
from compiler.targets import Target


@dataclass(frozen=True)
class DpuBackend(Backend):
    """Compiles regions of the graph for a Vitis AI DPU, and the rest for the board's Arm cores."""

    dpu_options: DpuOptions

    title = "boards with a DPU"
    description = (
        "A board's name may be followed by its Vitis AI release or by its DPU, as in kv260:2.5, "
        "kv260:3.0, kv260:0xFINGERPRINT or kv260:arch.json."
    )
    target_names = (*BOARDS, f"{ANY_BOARD}:0xFINGERPRINT")
    needs_static_shapes = True
    # The DPU would round each term to 8 bits, and it applies few activations after a sum.
    splits_layers = False
    flags: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "min_agreement": {
            "type": float,
            "metavar": "SHARE",
            "help": "fail unless int8 gives at least this share of the float model's confident "
            f"results, from 0 to 1 (default: {DEFAULT_MIN_AGREEMENT}, or "
            f"{DEFAULT_MIN_PIXEL_AGREEMENT} for depth, mattes and images)",
        },
        "approximate": {
            "action": "append",
            "metavar": "NAME",
            "help": "let the DPU approximate an operation even if that costs accuracy: "
            f"{', '.join(APPROXIMATIONS)}; can be repeated. Harmless approximations are used "
            f"anyway, unless you pass --approximate {NO_APPROXIMATION}",
        },
        "keep_on_cpu": {
            "action": "append",
            "metavar": "NODE",
            "help": "run this layer on the Arm cores, in floats; * matches any text; can be "
            "repeated",
        },
    }

    @staticmethod
    def parse_target(name: str) -> Target | None:
        return board_target(name)

    @classmethod
    def checked(
        cls, targets: Sequence[Target], options: Options, arguments: Mapping[str, Any]
    ) -> DpuBackend | None:
        own = {name: arguments[name] for name in cls.flags}
        checked = DpuOptions.checked(targets, options.verify, **own)
        return cls(checked) if checked else None

    def plan(self, job: Job) -> Callable[[Job], Contents]:
        from compiler.dpu.stages import compile_for_boards, require_float_model

        require_float_model(job.source)
        return lambda with_recipe: compile_for_boards(with_recipe, self.dpu_options)

    def required_shapes(self, job: Job) -> Mapping[str, Sequence[int | str]] | None:
        from compiler.dpu.stages import shapes_from_recipe

        return shapes_from_recipe(job)
