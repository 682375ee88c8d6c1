"""All the passes, in order."""

from collections.abc import Callable

import onnx_ir as ir

from compiler.errors import CompileError
from compiler.passes import (
    rewrite_elementwise,
    rewrite_movements,
    rewrite_normalizations,
    rewrite_open_forms,
    rewrite_products,
    rewrite_sequences,
    split_sequences,
)
from compiler.passes.fold_constants import fold_constants
from compiler.passes.fold_focus import fold_focus
from compiler.passes.fold_pads import fold_pads
from compiler.passes.fold_scales import fold_scales
from compiler.passes.make_explicit import make_explicit
from compiler.passes.merge_duplicates import merge_duplicates
from compiler.passes.merge_groups import merge_groups
from compiler.passes.merge_views import merge_views
from compiler.passes.mix_before_averaging import mix_before_averaging
from compiler.passes.mix_before_enlarging import mix_before_enlarging
from compiler.passes.operators import CORE
from compiler.passes.remove_dead_nodes import remove_dead_nodes
from compiler.passes.rewrite_volumes import rewrite_volumes
from compiler.passes.sink_transposes import sink_transposes
from compiler.passes.upgrade_operators import upgrade_operators
from compiler.passes.widen_floats import widen_floats
from compiler.shapes import DOMAIN
from sdk.errors import SightpackError
from sdk.text import printable

PASSES: list[Callable[[ir.Model], None]] = [
    # One opset, with every type and shape known.
    upgrade_operators,
    fold_constants,
    widen_floats,
    # Core operators only, each spelled one way.
    rewrite_movements.rewrite_movements,
    rewrite_elementwise.rewrite_elementwise,
    rewrite_normalizations.rewrite_normalizations,
    rewrite_products.rewrite_products,
    rewrite_volumes,
    rewrite_movements.rewrite_movements,
    fold_constants,
    make_explicit,
    # Less work.
    sink_transposes,
    merge_views,
    merge_duplicates,
    fold_pads,
    merge_groups,
    fold_scales,
    fold_focus,
    mix_before_averaging,
    mix_before_enlarging,
    merge_duplicates,
]

# Operators outside the core that the passes express in it.
REWRITTEN = (
    frozenset({"CastLike", "Upsample", "Scatter", "Scan", "SequenceMap"}).union(
        rewrite_sequences.RULES,
        split_sequences.RULES,
        rewrite_movements.RULES,
        rewrite_elementwise.RULES,
        rewrite_normalizations.RULES,
        rewrite_products.RULES,
        rewrite_open_forms.RULES,
    )
    - CORE
    - {f"{DOMAIN}.CropAndResize", f"{DOMAIN}.JoinSequence"}  # only our own front ends write them
)


def simplify(model: ir.Model) -> None:
    """Bring the model to core operators, in place. What cannot be brought there stays as it is."""
    for run_pass in PASSES:
        try:
            # Passes count a value's users, and dead ones would mislead them.
            remove_dead_nodes(model)
            run_pass(model)
        except SightpackError:
            raise
        except Exception as error:
            raise CompileError(
                f"The graph pass {run_pass.__name__} failed: {printable(str(error))}. If "
                "onnx.checker accepts the model, this is a fault in Sightpack: please report it."
            ) from error
    remove_dead_nodes(model)
