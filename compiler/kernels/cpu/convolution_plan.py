"""Chooses the block sizes of a direct convolution.

The work is blocked for each level of the memory hierarchy:

- A *tile* of pixels by vectors of filters is accumulated in registers.
- A *panel* is the filters (output channels) of one tile.
- A *chunk* is the input channels whose weights, for one panel, stay in L1.
- A *band* is the rectangle of output pixels whose input stays in L2.
"""

from __future__ import annotations

from dataclasses import dataclass

from compiler.graph.dims import Dim, estimate, is_static, product
from compiler.kernels.cpu.input_packing import BandAxis, line_planes, plan_band
from compiler.kernels.cpu.microkernel import fits_in_registers
from compiler.kernels.views import View
from compiler.kernels.window import POINTWISE, Window2D, window_area
from compiler.targets import Target

# Two FMAs can start in each cycle, and each takes four or five cycles.
_FMA_PER_CYCLE = 2
_FMA_LATENCY = 4.5
# Two loads can start in each cycle too, but loops that need nearly so many run far slower.
_LOADS_PER_CYCLE = 1.5
# Up to this share of padding among the filters is computed, which keeps the code small.
_TOLERATED_PADDING = 0.035
_MAX_TILE_PIXELS = 16
# A tile of one vector loads a value for each FMA. More pixels only make LLVM spill.
_MAX_THIN_TILE_PIXELS = 8
_MAX_TILE_VECTORS = 8
_PIXELS_FOR_LARGE_WEIGHTS = 60
# An input of so few channels is usually the image itself.
_MAX_IMAGE_CHANNELS = 4


@dataclass(frozen=True)
class ConvolutionPlan:
    """The block sizes of one convolution. A tile is ``pixels`` by ``vectors`` accumulators."""

    lanes: int
    vectors: int
    pixels: int
    # The vectors that are computed in the last panel, where the rest would be padding.
    last_vectors: int
    chunk: int
    band: tuple[BandAxis, BandAxis]
    packs_input: bool
    # If whole lines of the input are packed at once, the planes that it has. Otherwise 0.
    planes: int
    # Whether the weights are small enough that more and smaller bands cost little.
    splits_bands: bool
    # Which operands are too large for L1, and are therefore prefetched.
    streams_weights: bool
    streams_source: bool
    streams_output: bool
    # Whether the weights are read at several places at once. A single tile uses each weight only
    # once, and memory delivers a few streams nearly twice as fast as one that is prefetched.
    spreads_weights: bool

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors


def plan_convolution(
    target: Target, source: View, output: View, window: Window2D
) -> ConvolutionPlan:
    """Choose the block sizes. Both views are ``(*batch, height, width, channels)``."""
    channels, filters = source.shape[-1], max(estimate(output.shape[-1]), 1)
    height, width = output.shape[-3:-1]
    kernel_area = window_area(window)
    itemsize = source.itemsize
    is_image = is_static(channels) and channels <= _MAX_IMAGE_CHANNELS and window != POINTWISE

    lanes = target.vector_bytes // itemsize
    while lanes * itemsize > 16 and lanes >= 2 * filters:
        lanes //= 2
    filter_vectors = -(-filters // lanes)
    pixels, vectors = _choose_tile(target, width, filter_vectors, filters % lanes > 0)
    trims = is_static(output.shape[-1]) and _trims_last_panel(filter_vectors, vectors)
    panel_bytes = lanes * vectors * itemsize
    weight_bytes = kernel_area * estimate(channels) * filters * itemsize
    single_tile = estimate(height * width) <= pixels

    chunk = channels
    if not single_tile:
        chunk = _choose_chunk(channels, target.l1_bytes // 2 // (kernel_area * panel_bytes))

    # Small weights stay cached, so the band can be small too. Large ones are reread for each band.
    band_bytes = min(max(weight_bytes * 2, target.l1_bytes), target.l2_bytes // 4)
    pixel_bytes = max(estimate(channels) * itemsize, 1)
    pixel_budget = min(band_bytes // pixel_bytes, target.l2_bytes // 8 // panel_bytes)
    if weight_bytes > target.l2_bytes:
        # Rereading such weights from memory costs more than a band that overflows L2.
        wanted = _PIXELS_FOR_LARGE_WEIGHTS * window[0].stride * window[1].stride
        pixel_budget = max(pixel_budget, min(wanted, 2 * target.l2_bytes // pixel_bytes))
    if is_image:
        # An image is copied and prefetched line by line, which is fastest with whole lines.
        pixel_budget = target.l2_bytes // 8 // pixel_bytes
    band = plan_band(window, (height, width), pixels, pixel_budget)
    return ConvolutionPlan(
        lanes=lanes,
        vectors=vectors,
        pixels=pixels,
        last_vectors=filter_vectors % vectors if trims else vectors,
        chunk=chunk,
        band=band,
        packs_input=_needs_packing(source, output, window, single_tile),
        planes=line_planes(source) if is_image and not band[1].unfolded else 0,
        splits_bands=weight_bytes <= target.l2_bytes // 2,
        streams_weights=weight_bytes > target.l1_bytes and not single_tile,
        spreads_weights=weight_bytes > target.l1_bytes and single_tile,
        streams_source=estimate(source.size) * itemsize > target.l1_bytes,
        streams_output=estimate(output.size) * itemsize > target.l1_bytes,
    )


def _choose_tile(target: Target, width: Dim, filter_vectors: int, ragged: bool) -> tuple[int, int]:
    """Return the tile that fits the registers and covers a row in the fewest estimated cycles.

    ``ragged`` says that the filters end in part of a vector.
    """

    def spills(pixels: int, vectors: int) -> bool:
        # LLVM keeps an epilogue's constants in registers if a loop over panels needs them at two
        # widths. A tile that leaves no register free then runs at half speed.
        is_full = (pixels + 1) * vectors + 1 == target.vector_registers
        return is_full and ragged and filter_vectors > 2 * vectors

    def step_cycles(pixels: int, vectors: int) -> float:
        loads = pixels + vectors
        busiest = max(pixels * vectors / _FMA_PER_CYCLE, loads / _LOADS_PER_CYCLE, _FMA_LATENCY)
        # Loads still cost a little, especially those of weights, which stream through the cache.
        return busiest + 0.08 * pixels + 0.25 * vectors + 0.2

    def row_cycles(pixels: int, vectors: int) -> float:
        whole, rest = divmod(width, pixels) if is_static(width) else (1 / pixels, 0)
        row = whole * step_cycles(pixels, vectors) + (step_cycles(rest, vectors) if rest else 0)
        return float(row)

    def cycles(tile: tuple[int, int]) -> float:
        pixels, vectors = tile
        whole, rest = divmod(filter_vectors, vectors)
        last = vectors if rest and not _trims_last_panel(filter_vectors, vectors) else rest
        return whole * row_cycles(pixels, vectors) + (row_cycles(pixels, last) if last else 0)

    max_pixels = min(max(width, 1), _MAX_TILE_PIXELS) if is_static(width) else 8
    tiles = [
        (pixels, vectors)
        for vectors in range(1, min(filter_vectors, _MAX_TILE_VECTORS) + 1)
        for pixels in range(1, max_pixels + 1)
        if fits_in_registers(target, pixels, vectors)
        and not spills(pixels, vectors)
        and (vectors > 1 or pixels <= _MAX_THIN_TILE_PIXELS)
    ]
    return min(tiles, key=cycles)


def _trims_last_panel(filter_vectors: int, vectors: int) -> bool:
    """Return whether the last panel has so much padding that code of its own pays."""
    return -filter_vectors % vectors > _TOLERATED_PADDING * filter_vectors


def _choose_chunk(channels: Dim, limit: int) -> Dim:
    if not is_static(channels) or channels <= max(limit, 16):
        return channels
    divisors = [size for size in range(8, max(limit, 16) + 1, 4) if channels % size == 0]
    return max(divisors, default=channels)


def _needs_packing(source: View, output: View, window: Window2D, single_tile: bool) -> bool:
    if window != POINTWISE or source.shape[-3:-1] != output.shape[-3:-1]:
        return True
    if single_tile or not is_static(source.shape[-1]):
        return False
    # Pixels a large power of two apart map to the same cache sets. Packing them pays off if many
    # filters read them.
    pitch = estimate(product([source.strides[-2], source.itemsize]))
    aliases = pitch % 512 == 0 or source.strides[-1] != 1
    return aliases and estimate(output.shape[-1]) >= 128
