"""Decides which layers `separable` fuses, and chooses its block sizes.

- A *panel* is the channels of one register tile of the expansion.
- A *group* is the panels that move down the image together.
- A *section* is a thread's rows. Threads split an image by rows, as most layers do, so that each
  finds its input in its own cache. If sections would be too small, they split the groups instead.
- A *strip* is a range of output columns, which is computed from top to bottom.
- A *band* is the output rows of one step down a strip.
"""

from __future__ import annotations

from dataclasses import dataclass

from compiler.graph.dims import Dim, ceil_div, estimate, is_static
from compiler.kernels.cpu.input_packing import expected_width
from compiler.kernels.cpu.microkernel import fits_in_registers
from compiler.kernels.epilogue import Epilogue
from compiler.kernels.views import View
from compiler.kernels.window import Window2D, WindowAxis
from compiler.targets import Target

_ITEMSIZE = 4
_CACHE_LINE = 64
_MIN_LANES = 4
_MAX_KERNEL_SIZE = 9
_MAX_SPAN = 17
_MAX_DEPTHWISE_PIXELS = 14
# Each pixel of a pointwise tile takes a general register for its address.
_MAX_POINTWISE_PIXELS = 10
_MAX_POINTWISE_VECTORS = 5
# This many weights of a window row may be read from memory, to make room for accumulators.
_WEIGHTS_IN_MEMORY = 2
# This many multiply-adds must be independent for a core to start two in every cycle.
_FMAS_IN_FLIGHT = 9
# The cost of a load in multiply-adds, in a tile that has about as many of each.
_LOAD_COST = 1.4
# A band has about this many pixels, so that its last tile wastes little.
_BAND_PIXELS = 112
# A whole image is one band if a panel of it fills at most this many L1 caches.
_WHOLE_IMAGE_CACHES = 2.25
# An expansion of more channels is faster in a kernel of its own, sooner so if they are planes.
_MAX_EXPANDED_CHANNELS, _MAX_EXPANDED_PLANES = 120, 32
_MIN_GROUP_CHANNELS = 64
_MIN_DYNAMIC_STRIP = 56
# A section has at least this many pixels, and this many rows for each that it expands again.
_SECTION_PIXELS, _SECTION_ROWS = 64, 3
# Each thread expands again the rows that it shares with the thread above, so those must be few.
_MIN_ROWS_PER_SHARED_ROW = 20


@dataclass(frozen=True)
class Layer:
    """One of the fused convolutions, between ``(batch, height, width, channels)`` views.

    Weights are ``(filters, channels per group, rows, columns)`` until they are packed.
    """

    source: View
    weights: View
    window: Window2D
    epilogue: Epilogue


@dataclass(frozen=True)
class Block:
    """A depthwise layer, and the pointwise layers that are fused with it."""

    depthwise: Layer
    expand: Layer | None = None
    project: Layer | None = None


@dataclass(frozen=True)
class Tile:
    """A register tile of pixels by vectors of filters."""

    pixels: int
    vectors: int
    lanes: int

    @property
    def panel(self) -> int:
        return self.vectors * self.lanes


@dataclass(frozen=True)
class SeparablePlan:
    """The block sizes. The expansion's tile sets the panel, even if there is no expansion."""

    group: int
    section: int
    strip: int
    band: int
    depthwise_pixels: int
    expand_tile: Tile
    project_tile: Tile
    # Whether a band's rows lie end to end in the output and in the operands of its epilogue.
    joins_rows: bool


def is_supported(depthwise: Layer) -> bool:
    """Return whether the kernel can compute this depthwise layer."""
    return depthwise.source.shape[-1] >= _MIN_LANES and all(
        axis.kernel_size <= _MAX_KERNEL_SIZE and axis.stride <= axis.span(1) <= _MAX_SPAN
        for axis in depthwise.window
    )


def is_worth_expanding(expand: Layer) -> bool:
    """Return whether the kernel can fuse this layer before a depthwise one, and gains by it."""
    source = expand.source
    is_same_everywhere = all(view.strides[1:3] == (0, 0) for view in expand.epilogue.operands)
    most = _MAX_EXPANDED_CHANNELS if source.strides[-1] == 1 else _MAX_EXPANDED_PLANES
    return is_same_everywhere and source.shape[-1] <= most


def is_worth_projecting(target: Target, block: Block, project: Layer) -> bool:
    """Return whether fusing the pointwise layer after a block is faster than storing its input.

    Every band then reads all the weights, so they must be small compared with that tensor.
    """
    weights = project.weights.size + (block.expand.weights.size if block.expand else 0)
    return bool(
        project.weights.shape[0] >= _MIN_LANES
        and weights * _ITEMSIZE <= target.l2_bytes // 4
        and 2 * weights <= estimate(project.source.size)
        and _min_groups(block) == 1
    )


def plan_separable(target: Target, block: Block) -> SeparablePlan:
    """Choose the block sizes."""
    depthwise = block.depthwise
    _, height, width, channels = depthwise.source.shape
    if block.expand:
        expand_tile = _pointwise_tile(target, height * width, channels)
    else:
        lanes = _lanes(target, channels)
        expand_tile = Tile(1, ceil_div(min(_CACHE_LINE // _ITEMSIZE, channels), lanes), lanes)
    group, strip, band = _cache_blocks(target, block, expand_tile.panel)

    epilogue = (block.project or depthwise).epilogue
    _, _, outputs, filters = epilogue.output.shape
    joins_rows = 1 < strip == outputs and all(view.can_merge(1) for view in epilogue.views)
    row = strip if is_static(outputs) else outputs
    return SeparablePlan(
        group=group,
        section=_min_section(block),
        strip=strip,
        band=band,
        depthwise_pixels=_depthwise_pixels(target, row, depthwise.window[1]),
        expand_tile=expand_tile,
        project_tile=_pointwise_tile(target, row * band if joins_rows else row, filters),
        joins_rows=joins_rows,
    )


def _cache_blocks(target: Target, block: Block, panel: int) -> tuple[int, int, int]:
    """Return the panels of a group, the columns of a strip and the rows of a band."""
    depthwise = block.depthwise
    rows, columns = depthwise.window
    _, height, width, channels = depthwise.epilogue.output.shape
    panels, budget = ceil_div(channels, panel), target.l2_bytes * 3 // 8
    strip = width if is_static(width) else max(2 * estimate(width), _MIN_DYNAMIC_STRIP)

    def column_bytes(band: int) -> int:
        return ring_rows(rows, band, depthwise.source.shape[1]) * panel * _ITEMSIZE

    def ring_bytes(band: int) -> int:
        return int(column_bytes(band) * columns.span(min(strip, expected_width(width))))

    band = expected_width(height)
    if not block.project and ring_bytes(band) <= target.l1_bytes * _WHOLE_IMAGE_CACHES:
        return 1, strip, band
    least = panels if block.project else min(ceil_div(_MIN_GROUP_CHANNELS, panel), panels)
    widest = max(budget // (column_bytes(1) * columns.stride * least), _MAX_DEPTHWISE_PIXELS)
    strip = _even(width, min(strip, widest))
    band = min(max(_BAND_PIXELS // min(strip, expected_width(width)), 1), band)
    while band > 1 and ring_bytes(band) * least > budget:
        band -= 1
    band = _even(height, band)
    most = min(max(budget // ring_bytes(band), least), ceil_div(panels, _min_groups(block)))
    return _even(panels, most), strip, band


def _min_groups(block: Block) -> int:
    """Return the fewest groups with which many threads expand few rows twice."""
    height = expected_width(block.depthwise.source.shape[1])
    return int(max(ceil_div(_shared_rows(block) * _MIN_ROWS_PER_SHARED_ROW, height), 1))


def _min_section(block: Block) -> int:
    """Return the fewest rows of a section."""
    depthwise = block.depthwise
    width, stride = expected_width(depthwise.epilogue.output.shape[2]), depthwise.window[0].stride
    expanded = ceil_div(_shared_rows(block) * _SECTION_ROWS, stride)
    return int(max(ceil_div(_SECTION_PIXELS, width), expanded))


def _shared_rows(block: Block) -> int:
    """Return the rows that both of two threads must expand, if they split an image."""
    rows = block.depthwise.window[0]
    return int(rows.span(1) - rows.stride) if block.expand else 0


def ring_rows(rows: WindowAxis, band: int, height: Dim) -> int:
    """Return the most input rows that a band reads, in an input of this height."""
    return int(min(rows.span(band), max(height, 1)) if is_static(height) else rows.span(band))


def _even(total: Dim, limit: int) -> int:
    """Return the size of the fewest equal parts of ``total`` that are at most ``limit``."""
    return int(ceil_div(total, ceil_div(total, limit))) if is_static(total) else limit


def _tiles(pixels: Dim, tile: int) -> float:
    """Return the tiles that cover the pixels. With a dynamic number, half a tile is wasted."""
    return float(ceil_div(pixels, tile) if is_static(pixels) else estimate(pixels) / tile + 0.5)


def _lanes(target: Target, channels: int) -> int:
    # LLVM keeps a vector in registers only if its length is a power of two.
    return min(target.vector_bytes // _ITEMSIZE, 1 << channels.bit_length() - 1)


def _depthwise_pixels(target: Target, width: Dim, columns: WindowAxis) -> int:
    taps = columns.kernel_size

    def cycles(pixels: int) -> float:
        return _tiles(width, pixels) * (max(pixels, _FMAS_IN_FLIGHT) * taps + 2 * pixels + taps)

    # One register holds the input value; without FMA another holds each product.
    free = target.vector_registers - (1 if target.has_fma else 2)
    most = min(free - max(taps - _WEIGHTS_IN_MEMORY, 1), _MAX_DEPTHWISE_PIXELS)
    return min(range(1, max(most, 1) + 1), key=cycles)


def _pointwise_tile(target: Target, pixels: Dim, filters: int) -> Tile:
    lanes = _lanes(target, filters)
    vectors = ceil_div(filters, lanes)

    def cycles(tile: Tile) -> float:
        loads = _LOAD_COST * (tile.pixels + tile.vectors)
        busiest = max(tile.pixels * tile.vectors, loads, _FMAS_IN_FLIGHT)
        steps = _tiles(pixels, tile.pixels) * ceil_div(vectors, tile.vectors)
        return float(steps * (busiest + 0.16 * tile.pixels + tile.vectors / 2))

    def fits(count: int, width: int) -> bool:
        # NEON multiplies by one lane of a register, and LLVM loads all of a step's pixels ahead.
        loaded = count + width + 2 if target.architecture == "aarch64" else 0
        is_roomy = count * width + loaded <= target.vector_registers
        return is_roomy and fits_in_registers(target, count, width)

    tiles = [
        Tile(count, width, lanes)
        for width in range(1, min(vectors, _MAX_POINTWISE_VECTORS) + 1)
        for count in range(1, _MAX_POINTWISE_PIXELS + 1)
        if fits(count, width)
    ]
    return min(tiles, key=cycles)
