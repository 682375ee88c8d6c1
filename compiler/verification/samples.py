"""The inputs that a build is verified on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from compiler import dims, shapes
from compiler.errors import CompileError
from compiler.frontends import Source
from compiler.options import ImageFile
from compiler.verification.valid_inputs import (
    SizeClues,
    find_valid_inputs,
    make_inputs,
    may_hold_settings,
    size_guesses,
)
from sdk.executor import Executor, Tensors
from sdk.feeding import prepare_pictures
from sdk.manifest import TensorSpec
from sdk.picture_input import fixed_batch, sides_of, with_input_size
from sdk.preprocess import stage
from sdk.recipe import Preprocess, Recipe
from sdk.text import printable

MOST_PICTURES = 16
_GENERATED = 2
# The height and width of the first picture for a model that takes each at its own size.
_OWN_SIZE = (416, 416)
# Heights and widths to try after the default: uneven ones, then multiples of 32 and of 64.
_OTHER_SIZES = ((171, 229), (160, 224), (320, 192), (192, 192))
# And one more for each megabyte of weights.
_LOOP_SECONDS = 4.0
_HINTING_NODES, _MOST_HINTS = 50, 12

_Item = TypeVar("_Item")


def samples(
    executor: Executor,
    inputs: Sequence[TensorSpec],
    recipe: Recipe | None,
    pictures: Sequence[ImageFile],
    say: Callable[[str], None],
    source: Source | None = None,
) -> Iterator[tuple[str, Tensors]]:
    """Named inputs. The first is always generated: it goes into the package, as no photo should.

    Open dimensions get two sizes where the source runs at two. There is no sample at all if it
    refuses every input that is tried.
    """
    if recipe is None:
        if pictures:
            say("--images is not used: without a recipe, a picture cannot become an input.")
        generated = _tensor_samples(inputs, source)
    else:
        generated = _picture_samples(executor, recipe.preprocess, source, second=not pictures)
    for feeds in generated:
        yield f"a generated input{_describe_sizes(inputs, feeds)}", feeds
    if recipe is None:
        return
    if len(pictures) > MOST_PICTURES:
        say(f"Using {MOST_PICTURES} of the {len(pictures)} pictures.")
    for file in spread(pictures, MOST_PICTURES):
        yield printable(file.path.name), picture_inputs(executor, recipe.preprocess, file)


def spread(items: Sequence[_Item], most: int) -> list[_Item]:
    """At most this many, evenly spaced."""
    count = min(len(items), most)
    return [items[index * len(items) // count] for index in range(count)]


def picture_inputs(executor: Executor, preprocess: Preprocess, file: ImageFile) -> Tensors:
    spec = executor.inputs[preprocess.input]
    staged = stage(preprocess, spec, file.path, bits=file.bits)
    return prepare_pictures(executor, [staged] * (fixed_batch(spec) or 1))


def _describe_sizes(inputs: Sequence[TensorSpec], feeds: Tensors) -> str:
    open_shapes = [feeds[spec.name].shape for spec in inputs if _is_open(spec)]
    return " of " * bool(open_shapes) + ", ".join("x".join(map(str, s)) for s in open_shapes)


def _is_open(spec: TensorSpec) -> bool:
    return any(isinstance(size, str) for size in spec.shape)


def _tensor_samples(inputs: Sequence[TensorSpec], source: Source | None) -> Iterator[Tensors]:
    clues = _size_clues(source.model.graph, inputs) if source else SizeClues()
    patience = _patience(source.model.graph) if source else None
    if source is None or not (patience or any(map(may_hold_settings, inputs))):
        for seed in range(_GENERATED):
            yield make_inputs(inputs, size_guesses(inputs, clues, seed == 0)[0], seed)
        return
    run = partial(source.run_reference, patience=patience)
    first = find_valid_inputs(inputs, size_guesses(inputs, clues, True), 0, run)
    if first is None:
        return
    sizes, feeds = first
    yield feeds
    others = [guess for guess in size_guesses(inputs, clues, False) if guess != sizes]
    second = find_valid_inputs(inputs, others, 1, run) or find_valid_inputs(inputs, [sizes], 1, run)
    if second is not None:
        yield second[1]


def _patience(graph: ir.Graph) -> float | None:
    """A loop that waits for its data to converge may never end on made-up data."""
    if not any(node.op_type == "Loop" for node in graph.all_nodes()):
        return None
    weights = (value.const_value for value in graph.initializers.values())
    return _LOOP_SECONDS + sum(tensor.nbytes for tensor in filter(None, weights)) / 1e6


def _size_clues(graph: ir.Graph, inputs: Sequence[TensorSpec]) -> SizeClues:
    typical, exported = {}, {}
    for spec, value in zip(inputs, graph.inputs, strict=True):
        shape, names = shapes.known_shape(value) or (), value.meta.get(shapes.EXPORTED_NAMES)
        for axis, (name, dim) in enumerate(zip(spec.shape, shape, strict=True)):
            if isinstance(name, str):
                typical[name] = dims.estimate(dim)
                exported[name] = (names and names[axis]) or name
    nodes = itertools.islice(graph, _HINTING_NODES)
    values = [value for node in nodes for value in (*node.inputs, *node.outputs) if value]
    sizes = [size for value in values for size in shapes.known_shape(value) or ()]
    hints = dict.fromkeys(size for size in sizes if isinstance(size, int) and size > 1)
    return SizeClues(typical, exported, list(hints)[:_MOST_HINTS])


def _picture_samples(
    executor: Executor, preprocess: Preprocess, source: Source | None, second: bool
) -> Iterator[Tensors]:
    spec = executor.inputs[preprocess.input]
    declared = sides_of(spec, preprocess.layout)

    def at_size(height: int, width: int) -> Preprocess:
        wanted = height, height if declared[0] == declared[1] else width
        sides = [side if isinstance(side, int) else n for side, n in zip(declared, wanted)]
        return with_input_size(preprocess, spec, sides)

    def generate(how: Preprocess, open_batch: int, seed: int) -> Tensors:
        random = np.random.default_rng(seed)
        # Each place of a batch gets its own picture, or a mix-up between them would not show.
        places = range(fixed_batch(spec) or open_batch)
        batch = [stage(how, spec, _picture(random, how.height, how.width)) for _ in places]
        return prepare_pictures(executor, batch)

    usual = at_size(*_OWN_SIZE) if preprocess.sizing == "own" else preprocess
    yield generate(usual, 1, seed=0)
    batch = min(2, preprocess.largest_batch)
    if any(isinstance(side, str) for side in declared):
        for size in _OTHER_SIZES:
            feeds = generate(at_size(*size), batch, seed=1)
            if source is None or _accepts(source, feeds):
                yield feeds
                return
    if second or _is_open(spec):
        yield generate(usual, batch, seed=1)


def _accepts(source: Source, feeds: Tensors) -> bool:
    try:
        source.run_reference(feeds)
    except CompileError:
        return False
    return True


def _picture(random: np.random.Generator, height: int, width: int) -> NDArray[np.uint8]:
    """Overlapping rectangles of every size: edges and flat areas, as in a photo."""
    picture = np.empty((height, width, 3), np.uint8)
    picture[:] = random.integers(0, 256, 3)
    for count in range(1, 400):
        top, left = random.integers(0, (height, width))
        rows, columns = (1 + random.random(2) * (height, width) / count**0.5).astype(int)
        picture[top : top + rows, left : left + columns] = random.integers(0, 256, 3)
    return picture
