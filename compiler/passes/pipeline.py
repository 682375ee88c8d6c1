"""The order of the graph passes, and `simplify`, which runs them."""

from collections.abc import Callable

import onnx_ir as ir

from compiler.errors import CompileError
from compiler.graph.dead_nodes import remove_dead_nodes
from compiler.graph.operators import CORE
from compiler.graph.shapes import DOMAIN
from compiler.graph.values import HAS_REWRITE, kind_of
from compiler.passes.decompose import (
    data_movement,
    elementwise,
    matrix_products,
    normalizations,
    windows_3d,
)
from compiler.passes.decompose.canonicalize import canonicalize
from compiler.passes.optimize.chain_concats import chain_concats
from compiler.passes.optimize.fold_focus import fold_focus
from compiler.passes.optimize.fold_pads import fold_pads
from compiler.passes.optimize.fold_scales import fold_scales
from compiler.passes.optimize.hoist_activations import hoist_activations
from compiler.passes.optimize.hoist_conv_above_pool import hoist_conv_above_pool
from compiler.passes.optimize.hoist_conv_above_resize import hoist_conv_above_resize
from compiler.passes.optimize.merge_activations import merge_activations
from compiler.passes.optimize.merge_duplicates import merge_duplicates
from compiler.passes.optimize.merge_grouped_convs import merge_grouped_convs
from compiler.passes.optimize.merge_linear_layers import merge_linear_layers
from compiler.passes.optimize.merge_token_moves import merge_token_moves
from compiler.passes.optimize.merge_views import merge_views
from compiler.passes.optimize.sink_attention_scales import sink_attention_scales
from compiler.passes.optimize.sink_transposes import sink_transposes
from compiler.passes.optimize.split_conv_at_resize import split_conv_at_resize
from compiler.passes.resolve.rewrites import (
    activations,
    attention,
    control_flow,
    dynamic_operands,
    fused,
    fused_attention,
    grids,
    integer_products,
    packed_weights,
    positions,
    qlinear,
    recurrent,
    scalers,
    sequences,
    statistics,
)
from compiler.passes.resolve.shape_inference import InferenceRewrites, ShapeInference
from compiler.passes.resolve.upgrade_operators import ALIASES, upgrade_operators
from compiler.passes.resolve.widen_floats import widen_floats
from sdk.base.errors import SightpackError
from sdk.base.text import printable

# A pass changes the model in place.
Pass = Callable[[ir.Model], None]

# These operators are rewritten during shape inference. They need no shape rule of their own,
# because their output shapes follow from the operators that replace them.
INFERENCE_REWRITES = InferenceRewrites(
    control_flow=control_flow.RULES,
    sequences=sequences.RULES,
    tensors={
        **dynamic_operands.RULES,
        **attention.RULES,
        **grids.RULES,
        **recurrent.RULES,
        **integer_products.RULES,
        **qlinear.RULES,
        **packed_weights.RULES,
        **fused.RULES,
        **fused_attention.RULES,
        **activations.RULES,
        **scalers.RULES,
        **positions.RULES,
        **statistics.RULES,
    },
)


def infer_shapes(model: ir.Model) -> None:
    """Infer types and shapes, fold constants, and apply `INFERENCE_REWRITES`.

    Needs the compiler's opset and typed model inputs. Ensures that every tensor has a type and a
    static or symbolic shape, except at and after a node that is unknown or marked with `REFUSAL`.
    """
    ShapeInference(model.graph, INFERENCE_REWRITES).run()


PHASES: dict[str, list[Pass]] = {
    # Afterwards the model uses one opset, and every type and shape is known.
    "resolve": [
        upgrade_operators,
        infer_shapes,
        widen_floats,
    ],
    # Afterwards only core operators remain, each in its canonical form.
    "decompose": [
        data_movement.decompose_data_movement,
        elementwise.decompose_elementwise,
        normalizations.decompose_normalizations,
        matrix_products.decompose_matrix_products,
        windows_3d.decompose_windows_3d,
        # These two run again for the nodes and constants that the passes above introduce.
        data_movement.decompose_data_movement,
        infer_shapes,
        canonicalize,
    ],
    # Afterwards the graph is still canonical, and computes the same results with less work.
    "optimize": [
        sink_transposes,
        merge_views,
        merge_duplicates,
        merge_activations,
        fold_pads,
        merge_grouped_convs,
        fold_scales,
        sink_attention_scales,
        fold_focus,
        hoist_conv_above_pool,
        split_conv_at_resize,
        hoist_conv_above_resize,
        merge_linear_layers,
        hoist_activations,
        merge_token_moves,
        merge_duplicates,
        chain_concats,
    ],
}

# The ONNX operators outside the core that the passes express in core operators.
REWRITTEN = (
    frozenset({"CastLike", "Upsample", "Scatter"}).union(
        ALIASES,
        INFERENCE_REWRITES.control_flow,
        INFERENCE_REWRITES.sequences,
        INFERENCE_REWRITES.tensors,
        data_movement.RULES,
        elementwise.RULES,
        normalizations.RULES,
        matrix_products.RULES,
    )
    - CORE
    - {f"{DOMAIN}.CropAndResize", f"{DOMAIN}.JoinSequence"}  # Only our front ends write these.
)


def simplify(
    model: ir.Model,
    after_phase: Callable[[str, ir.Model], None] | None = None,
    split_layers: bool = True,
) -> None:
    """Rewrite the model in place into core operators whose shapes are all known.

    Nodes that cannot be rewritten stay as they are, so that lowering can report them all at once.

    Args:
        model: A model from a front end.
        after_phase: Called with the phase's name and the model after each of `PHASES`. It must
            not change the model.
        split_layers: Whether a convolution may become a sum of several.

    Raises:
        CompileError: A node does not fit the shapes of its inputs, or a pass failed.
    """
    # Passes count a value's users, and dead nodes would mislead them.
    _run(remove_dead_nodes, model)
    for name, passes in PHASES.items():
        for graph_pass in passes:
            if graph_pass is split_conv_at_resize and not split_layers:
                continue
            _run(graph_pass, model)
            _run(remove_dead_nodes, model)
        if after_phase is not None:
            after_phase(name, model)
    for node in model.graph.all_nodes():
        if kind_of(node) in REWRITTEN:
            node.meta[HAS_REWRITE] = True


def _run(graph_pass: Pass, model: ir.Model) -> None:
    try:
        graph_pass(model)
    except SightpackError:
        raise
    except Exception as error:
        raise CompileError(
            f"The graph pass {graph_pass.__name__} failed: {printable(str(error))}. If "
            "onnx.checker accepts the model, this is a fault in Sightpack: please report it."
        ) from error
