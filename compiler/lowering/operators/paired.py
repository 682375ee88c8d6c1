"""Chooses the paired product for wide layers with constant weights, and prepares those weights."""

from __future__ import annotations

import numpy as np

from compiler.graph.dims import is_static
from compiler.graph.shapes import known_shape
from compiler.kernels.builder import Address, Kernel
from compiler.kernels.cpu.paired_product import PairedWeights, paired_product, plan_paired
from compiler.kernels.cpu.paired_weights import Balance, balance_weights, find_balance
from compiler.kernels.epilogue import Epilogue
from compiler.kernels.views import View, collapse
from compiler.kernels.window import Window2D
from compiler.lowering.context import Lowering
from compiler.lowering.operators.winograd import needs_direct
from compiler.lowering.packing import pack_panels
from sdk.base import cpu
from sdk.runtime.weights import HAS_ADDERS


def try_paired(
    lowering: Lowering,
    source: View,
    weights: View,
    window: Window2D,
    epilogue: Epilogue,
    gates: View | None = None,
) -> bool:
    """Launch the paired product if it is faster, and return whether it did.

    The operands are as for `launch_direct`.
    """
    if not _may_pair(lowering) or any(size != 1 for size in weights.shape[:-4]):
        return False
    weights = weights.transpose(range(weights.rank - 4, weights.rank))
    views = collapse(epilogue.views, 0, epilogue.output.rank - 1)
    if source.dtype != "float32" or views[0].rank != 2 or not is_static(*weights.shape):
        return False
    plan = plan_paired(lowering.host, views[0].shape[0], weights.shape, _is_batched(lowering))
    known = lowering.array(weights) if plan else None
    if plan is None or known is None or needs_direct(known):
        return False
    keys = [(field, weights, plan.panel) for field in PairedWeights._fields]
    if keys[0] not in lowering.packed:
        if (balance := find_balance(known)) is None:
            return False
        made = _prepare(lowering, weights, balance, plan.panel)
        lowering.packed.update(zip(keys, made, strict=True))
    prepared = PairedWeights(*(lowering.packed[key] for key in keys))
    pixels, rows = epilogue.output.shape[:-1], epilogue.with_views(views)
    lowering.launch(
        paired_product(lowering.host, plan, source, prepared, window, pixels, rows, gates)
    )
    return True


def _may_pair(lowering: Lowering) -> bool:
    """Return whether this build may hold the identity.

    It rounds more, so only a machine that runs it, and can therefore verify it, puts it there.
    """
    target = lowering.target
    suits_target = target.architecture == "x86_64" and target.has_fma
    is_plain_cpu = target.gpu is None and not target.fp16
    is_scheduled = lowering.schedule.winograd is not None
    return suits_target and is_plain_cpu and is_scheduled and cpu.has_separate_adders()


def _is_batched(lowering: Lowering) -> bool:
    """Return whether the layer may see several images, as far as its graph's inputs show."""
    graph = lowering.group.nodes[0].graph
    assert graph is not None
    return {size for value in graph.inputs for size in (known_shape(value) or (None,))[:1]} != {1}


def _prepare(lowering: Lowering, weights: View, balance: Balance, panel: int) -> PairedWeights:
    packed = pack_panels(lowering, weights, panel)
    filter_scales = np.pad(balance.filter_scales, (0, -len(balance.filter_scales) % panel))
    flag = View.allocate("uint8", (1,))
    paired = PairedWeights(
        panels=View.allocate(packed.dtype, packed.shape),
        channel_scales=lowering.constant(balance.channel_scales),
        filter_scales=lowering.constant(filter_scales),
        least_share=lowering.constant(np.array([balance.least_share], np.float32)),
        filter_terms=View.allocate(packed.dtype, (packed.shape[0], 2, panel)),
        has_adders=flag,
    )
    with lowering.at_load():
        lowering.launch(balance_weights(lowering.target.host, packed, paired))
        place = Address(flag.storage, 0, 1)
        lowering.launch(Kernel(HAS_ADDERS, None, (place,), writes=frozenset([flag.storage])))
    return paired
