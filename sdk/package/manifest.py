"""The manifest: the description of a package that ``manifest.json`` holds.

The dataclasses come first. The rules at the end check the JSON and build them from it, so a new
key needs a field, with a default for the packages that lack it, and a rule.
"""

from __future__ import annotations

import json
import math
import sys
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

import numpy as np

from sdk.accelerators import RegionShapes
from sdk.base import versions
from sdk.base.schema import (
    BOOLEAN,
    TEXT,
    any_of,
    integer,
    list_of,
    map_of,
    matching,
    number,
    one_of,
    optional,
    record,
)
from sdk.base.text import counted, printable
from sdk.package.options import (
    DECODER_OPTIONS,
    MAX_SIDE,
    OUTPUT_OPTIONS,
    last_joined_keypoint,
    output_names,
)
from sdk.package.recipe import Interpolation, Preprocess, Recipe, Resize, Sizing

Verification = Literal["verified", "not run on target", "skipped"]
# The limit for all members of a package together, and so for any one tensor or arena.
MAX_PACKAGE_BYTES = 64 << 30
_SHOWN_LAYERS = 4


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a model.

    Attributes:
        name: The tensor's name in the source model.
        dtype: The name of its numpy type, such as "float32".
        shape: A size for each static dimension, and a name for each dynamic one.
    """

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def static_shape(spec: TensorSpec) -> tuple[int, ...]:
    """Return the shape of a tensor whose dimensions are all static."""
    return tuple(int(dimension) for dimension in spec.shape)


def byte_size(spec: TensorSpec) -> int:
    """Return the size of a tensor whose dimensions are all static."""
    return math.prod(static_shape(spec)) * np.dtype(spec.dtype).itemsize


@dataclass(frozen=True)
class GpuPlan:
    """What a variant does on a GPU, and what it leaves to the host."""

    backend: str
    # As in "sm_90"; None for OpenCL.
    architecture: str | None
    precision: str
    # Each kernel's threads per block, by its name. The code refers to a kernel by its position.
    kernels: dict[str, int]
    # The number of sequences of launches, each of which CUDA replays as one graph.
    segments: int
    # The inputs that the host's code reads.
    host_inputs: tuple[str, ...]
    device_steps: int
    # How many steps run on the host, by kernel.
    host_steps: dict[str, int]
    uploads: int
    downloads: int
    # If set, `sightpack check` uses it instead of the reference's tolerance.
    tolerance: float | None = None


@dataclass(frozen=True)
class Variant:
    """One build of the model. ``code``, ``weights`` and the ``gpu_`` fields name members."""

    target: str
    architecture: str
    cpu_features: tuple[str, ...]
    executor: str
    code: str
    weights: str
    arena_bytes: int
    verification: Verification
    relative_error: float | None
    gpu: GpuPlan | None = None
    gpu_source: str | None = None
    gpu_binary: str | None = None
    # Only format version 1 has these apart.
    gpu_weights: str | None = None
    # "dpu" for code that calls the regions of the manifest's DPU plan.
    accelerator: str | None = None
    # The size of the weights once they are packed. Format version 1 stores them packed.
    loaded_bytes: int | None = None

    def member_names(self) -> set[str]:
        """Return the members that hold this variant's code and weights."""
        names = self.code, self.weights, self.gpu_source, self.gpu_binary, self.gpu_weights
        return {name for name in names if name is not None}


@dataclass(frozen=True)
class ArenaPlace:
    """Where a traced run leaves a tensor in the arena. The start and the strides are in bytes."""

    # For the vm executor, which of the numbers that the run returns is added to the start.
    slot: int | None
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class StoredReference:
    """A ``sdk.package.contents.Reference``, with the name of a member in place of each tensor."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    tolerance: float
    target: str | None = None
    tolerances_elsewhere: dict[str, float] = field(default_factory=dict)
    scores: dict[str, str] = field(default_factory=dict)
    score_places: dict[str, dict[str, ArenaPlace]] = field(default_factory=dict)


@dataclass(frozen=True)
class Quantization:
    """Which layers run in int8, and what that cost in accuracy on the calibration inputs."""

    integer_layers: int
    # The names of the layers that were measured to be sensitive, or could not be calibrated.
    float_layers: tuple[str, ...] = ()
    # 0 for a model that arrived quantized.
    calibration_inputs: int = 0
    # These four are as in `Comparison`.
    noise: float | None = None
    results: str | None = None
    agreeing: int = 0
    compared: int = 0

    def describe(self) -> list[str]:
        """Return the sentences of a report."""
        layers = f"Layers in int8: {self.integer_layers}"
        if not self.calibration_inputs:
            return [f"{layers}, as the source quantized them."]
        shown = ", ".join(self.float_layers[:_SHOWN_LAYERS])
        more = ", ..." if len(self.float_layers) > _SHOWN_LAYERS else ""
        kept = f" Kept in float: {len(self.float_layers)} ({shown}{more})." if shown else ""
        lines = [f"{layers}, calibrated on {counted(self.calibration_inputs, 'input')}.{kept}"]
        found = [] if self.noise is None else [f"noise {self.noise:.1%}"]
        if self.compared:
            found.append(f"{self.agreeing:,} of {self.compared:,} {self.results} agree")
        elif self.results is not None:
            found.append(f"there were no {self.results} to compare")
        if found:
            lines.append(f"Against the float model, on calibration inputs: {'; '.join(found)}.")
        return lines


@dataclass(frozen=True)
class RegionTensor:
    """An int8 input or output of a region. Its shape is one item's height, width and channels."""

    name: str
    shape: tuple[int, ...]
    fix_point: int


@dataclass(frozen=True)
class Region:
    """A part of the model that runs on the DPU."""

    inputs: tuple[RegionTensor, ...]
    outputs: tuple[RegionTensor, ...]
    # The members that hold the xmodel that AMD's vai_c_xir reads, and the one that it wrote.
    quantized: str
    compiled: str | None = None


def quantized_member(region: int) -> str:
    """Return the name of the member for a region's quantized xmodel."""
    return f"dpu/region-{region}.xmodel"


def compiled_member(region: int) -> str:
    """Return the name of the member for a region's compiled xmodel."""
    return f"dpu/region-{region}.compiled.xmodel"


@dataclass(frozen=True)
class Comparison:
    """How close a changed model is to the float model, on the calibration inputs."""

    # The error of the last layers' outputs, as a fraction of their standard deviation.
    noise: float
    # What was counted, such as "detections". The float model gave `compared` of them with
    # confidence, and the changed model gave `agreeing` of those too.
    results: str | None = None
    agreeing: int = 0
    compared: int = 0

    @property
    def agreement(self) -> float:
        """The fraction of the results that agree; without any, 1 minus the noise."""
        return self.agreeing / self.compared if self.compared else max(0.0, 1 - self.noise)

    def __str__(self) -> str:
        counts = "" if self.results is None else f"no {self.results} to compare; "
        if self.compared:
            counts = f"{self.agreeing:,} of {self.compared:,} {self.results}; "
        return f"agreement {self.agreement:.1%} ({counts}noise {self.noise:.1%})"


@dataclass(frozen=True)
class Approximation:
    """Something that the DPU can compute in place of what the model asks for."""

    # What --approximate takes.
    name: str
    description: str
    layers: int
    used: bool
    # The effect of this change alone, measured in floats.
    effect: Comparison

    def __str__(self) -> str:
        layers = counted(self.layers, "layer")
        measured = f"{self.description}, in {layers}. Alone, it gives {self.effect}."
        if self.used:
            return f"Approximated: {measured}"
        return f"Not approximated: {measured} To use it, pass --approximate {self.name}."


@dataclass(frozen=True)
class DpuReport:
    """How much of the model runs on the DPU, and what that costs in accuracy."""

    # The multiplications and additions of convolutions and matrix products.
    operations: int
    dpu_operations: int
    convolutions: int
    dpu_convolutions: int
    calibration_inputs: int
    accuracy: Comparison
    approximations: tuple[Approximation, ...] = ()
    # The operators that run on the host, by reason.
    left_out: dict[str, list[str]] = field(default_factory=dict)

    @property
    def share(self) -> float:
        """The fraction of the operations that run on the DPU."""
        return self.dpu_operations / max(self.operations, 1)

    def describe(self) -> list[str]:
        """Return the sentences of a report, without the operators that were left out."""
        inputs = counted(self.calibration_inputs, "input")
        return [
            f"On the DPU: {self.share:.1%} of the operations, and {self.dpu_convolutions} of "
            f"{self.convolutions} convolutions and dense layers.",
            *map(str, self.approximations),
            f"Calibrated on {inputs}. Against the float model: {self.accuracy}.",
        ]


@dataclass(frozen=True)
class StoredDpuReference:
    """A ``sdk.package.contents.DpuReference``, with a member's name in place of each tensor."""

    inputs: dict[str, str]
    region_inputs: dict[str, str]
    outputs: dict[str, str]
    tolerance: float


@dataclass(frozen=True)
class DpuPlan:
    """The regions that run on a Vitis AI DPU, and the DPU that they are for."""

    # As in "DPUCZDX8G_ISA1_B4096".
    name: str
    # In hexadecimal, because many JSON readers cannot hold a 64-bit integer.
    fingerprint: str
    regions: tuple[Region, ...]
    report: DpuReport
    reference: StoredDpuReference | None = None

    @property
    def is_finished(self) -> bool:
        """Whether AMD's compiler has compiled every region."""
        return all(region.compiled is not None for region in self.regions)

    def shapes(self) -> list[RegionShapes]:
        """Return each region's tensors in the form that an accelerator describes them."""
        return [
            RegionShapes(
                {tensor.name: tensor.shape for tensor in region.inputs},
                {tensor.name: tensor.shape for tensor in region.outputs},
            )
            for region in self.regions
        ]

    def member_names(self) -> set[str]:
        """Return the members that hold the xmodels and the reference tensors."""
        names = {name for each in self.regions for name in (each.quantized, each.compiled) if name}
        if stored := self.reference:
            for tensors in (stored.inputs, stored.region_inputs, stored.outputs):
                names.update(tensors.values())
        return names


@dataclass(frozen=True)
class Member:
    """A member's size and SHA-256. A large one also has a SHA-256 for each of its pieces."""

    size: int
    sha256: str
    piece_sha256: tuple[str, ...] = ()


@dataclass(frozen=True)
class Versions:
    """What a package was built with. The defaults are this release's."""

    sightpack: str = versions.SIGHTPACK_VERSION
    tvm: str = versions.TVM_VERSION
    tvm_ffi: str = versions.TVM_FFI_VERSION
    runtime_functions: int = versions.RUNTIME_FUNCTIONS_VERSION


@dataclass(frozen=True)
class UndecidedRecipe:
    """Why a package has no recipe although one could fit, and the flags of each candidate."""

    question: str
    candidates: tuple[str, ...]

    def lines(self) -> list[str]:
        """Return the question and the candidates, to show to the user."""
        advice = f"{self.question} Compile again with one of these added, the likeliest first:"
        return [printable(advice), *(f"  {printable(flags)}" for flags in self.candidates)]


@dataclass(frozen=True)
class Manifest:
    """Everything about a package except its code, weights and reference tensors."""

    format_version: int
    versions: Versions
    source_name: str
    source_sha256: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    recipe: Recipe | None
    labels: tuple[str, ...] | None
    variants: tuple[Variant, ...]
    reference: StoredReference | None
    members: dict[str, Member]
    quantization: Quantization | None = None
    dpu: DpuPlan | None = None
    undecided: UndecidedRecipe | None = None

    def recipe_advice(self) -> str:
        """Return how to get a recipe, for the error when a package without one is given images."""
        if self.undecided is None:
            return "To pass images, compile the model again with --recipe."
        return "\n".join(self.undecided.lines())

    def to_json(self) -> bytes:
        """Return the content of ``manifest.json``."""
        return json.dumps(asdict(self), indent=1, allow_nan=False, default=_plain_number).encode()

    @staticmethod
    def from_dict(data: dict[str, Any]) -> Manifest:
        """Check parsed JSON and build a manifest; raises KeyError, TypeError or ValueError."""
        manifest: Manifest = _MANIFEST.parse(data)
        manifest._check_names()
        manifest._check_tensors()
        return manifest

    def _check_names(self) -> None:
        """Check that every member, input and output that one part refers to exists."""
        named = {name for variant in self.variants for name in variant.member_names()}
        if self.reference:
            named.update(self.reference.inputs.values(), self.reference.outputs.values())
            named.update(self.reference.scores.values())
        if self.dpu:
            named |= self.dpu.member_names()
        if not named <= self.members.keys():
            raise ValueError(f"no checksum for {sorted(named - self.members.keys())}")
        inputs = {spec.name for spec in self.inputs}
        for variant in self.variants:
            if variant.accelerator == "dpu" and not (self.dpu and self.dpu.regions):
                raise ValueError("a DPU variant has no regions")
            lacks_weights = self.format_version == 1 and variant.gpu_weights is None
            if variant.gpu and (variant.gpu_source is None or lacks_weights):
                raise ValueError("a GPU variant lacks its source or its weights")
            if variant.gpu and not inputs.issuperset(variant.gpu.host_inputs):
                raise ValueError("a GPU variant reads an input that the model does not have")
        options = self.recipe.options if self.recipe else {}
        for name in (name for key in OUTPUT_OPTIONS for name in output_names(options.get(key))):
            if all(spec.name != name for spec in self.outputs):
                raise ValueError(f"there is no output {name!r}, which the recipe reads")
        if last_joined_keypoint(options) >= len(options.get("keypoint_names", ())) > 0:
            raise ValueError("the recipe's skeleton joins a keypoint that it does not have")

    def _check_tensors(self) -> None:
        for spec in self.inputs + self.outputs:
            dtype = np.dtype(spec.dtype)
            if dtype.kind not in "biuf":
                raise ValueError(f"a tensor has the type {spec.dtype!r}")
            static = [size for size in spec.shape if isinstance(size, int)]
            if math.prod(static) * dtype.itemsize > MAX_PACKAGE_BYTES:
                raise ValueError(f"a tensor {spec} is larger than {MAX_PACKAGE_BYTES >> 30} GiB")
        is_dynamic = any(isinstance(size, str) for spec in self.outputs for size in spec.shape)
        if is_dynamic and any(variant.executor == "graph" for variant in self.variants):
            raise ValueError("an output of the graph executor has a dynamic dimension")


def _plain_number(value: object) -> object:
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} cannot be stored in a manifest")


# The type and range of every value. The annotations above cannot serve for this: they hold no
# ranges, and Python 3.9 cannot evaluate them.

_MAX_RANK = 64
_MAX_BLOCK_THREADS = 1 << 16
_MAX_SEGMENTS = 1 << 20
_MAX_FIX_POINT = 127

_COUNT = integer()
_SIDE = integer(1, MAX_SIDE)
_SHA256 = matching("a SHA-256", "[0-9a-f]{64}")
_VERSION = matching("a version", "[ -~]{1,100}")
_TENSOR = record(
    TensorSpec,
    name=TEXT,
    dtype=matching("the name of a numpy type", "[a-z]+[0-9]*"),
    shape=list_of(any_of("a size or a name", _COUNT, TEXT), range(_MAX_RANK + 1)),
)
_PREPROCESS = record(
    Preprocess,
    input=TEXT,
    height=_SIDE,
    width=_SIDE,
    layout=one_of("NCHW", "NHWC"),
    channels=one_of("RGB", "BGR", "L"),
    resize=one_of(*get_args(Resize)),
    interpolation=one_of(*get_args(Interpolation)),
    mean=list_of(number()),
    std=list_of(number()),
    pad_value=number(),
    crop_fraction=number(1 / MAX_SIDE),
    sizing=one_of(*get_args(Sizing)),
    stride=_SIDE,
    largest_batch=integer(1),
    size_input=optional(TEXT),
    mask_input=optional(TEXT),
    longest_edge=optional(_COUNT),
    crop_rounding=one_of("nearest", "down"),
    pads_with_mean=BOOLEAN,
)
_RECIPE = record(
    Recipe,
    name=TEXT,
    preprocess=_PREPROCESS,
    decoder=TEXT,
    options=DECODER_OPTIONS,
    decoder_source=optional(TEXT),
)
_GPU_PLAN = record(
    GpuPlan,
    backend=TEXT,
    architecture=optional(TEXT),
    precision=TEXT,
    kernels=map_of(integer(1, _MAX_BLOCK_THREADS), matching("named as in C", r"(?a)[^\W\d]\w*")),
    segments=integer(0, _MAX_SEGMENTS),
    host_inputs=list_of(TEXT),
    device_steps=_COUNT,
    host_steps=map_of(_COUNT),
    uploads=_COUNT,
    downloads=_COUNT,
    tolerance=optional(number(0)),
)
_VARIANT = record(
    Variant,
    target=TEXT,
    architecture=TEXT,
    cpu_features=list_of(TEXT),
    executor=TEXT,
    code=TEXT,
    weights=TEXT,
    arena_bytes=integer(0, MAX_PACKAGE_BYTES),
    verification=TEXT,
    relative_error=optional(number(0)),
    gpu=optional(_GPU_PLAN),
    gpu_source=optional(TEXT),
    gpu_binary=optional(TEXT),
    gpu_weights=optional(TEXT),
    accelerator=optional(TEXT),
    loaded_bytes=optional(_COUNT),
)
_ARENA_PLACE = record(
    ArenaPlace,
    slot=optional(_COUNT),
    start=_COUNT,
    shape=list_of(_COUNT),
    strides=list_of(integer(-sys.maxsize)),
)
_REFERENCE = record(
    StoredReference,
    inputs=map_of(TEXT),
    outputs=map_of(TEXT),
    tolerance=number(0),
    target=optional(TEXT),
    tolerances_elsewhere=map_of(number(0)),
    scores=map_of(TEXT),
    score_places=map_of(map_of(_ARENA_PLACE)),
)
_QUANTIZATION = record(
    Quantization,
    integer_layers=_COUNT,
    float_layers=list_of(TEXT),
    calibration_inputs=_COUNT,
    noise=optional(number()),
    results=optional(TEXT),
    agreeing=_COUNT,
    compared=_COUNT,
)
_REGION_TENSOR = record(
    RegionTensor,
    name=TEXT,
    shape=list_of(_SIDE, range(4)),
    fix_point=integer(-_MAX_FIX_POINT, _MAX_FIX_POINT),
)
_REGION = record(
    Region,
    inputs=list_of(_REGION_TENSOR),
    outputs=list_of(_REGION_TENSOR),
    quantized=TEXT,
    compiled=optional(TEXT),
)
_COMPARISON = record(
    Comparison, noise=number(0), results=optional(TEXT), agreeing=_COUNT, compared=_COUNT
)
_APPROXIMATION = record(
    Approximation, name=TEXT, description=TEXT, layers=_COUNT, used=BOOLEAN, effect=_COMPARISON
)
_DPU_REPORT = record(
    DpuReport,
    operations=_COUNT,
    dpu_operations=_COUNT,
    convolutions=_COUNT,
    dpu_convolutions=_COUNT,
    calibration_inputs=_COUNT,
    accuracy=_COMPARISON,
    approximations=list_of(_APPROXIMATION),
    left_out=map_of(list_of(TEXT, into=list)),
)
_DPU_REFERENCE = record(
    StoredDpuReference,
    inputs=map_of(TEXT),
    region_inputs=map_of(TEXT),
    outputs=map_of(TEXT),
    tolerance=number(0),
)
_DPU_PLAN = record(
    DpuPlan,
    name=TEXT,
    fingerprint=matching("a fingerprint", "0x[0-9a-f]{1,16}"),
    regions=list_of(_REGION),
    report=_DPU_REPORT,
    reference=optional(_DPU_REFERENCE),
)
_MANIFEST = record(
    Manifest,
    format_version=integer(1),
    versions=record(
        Versions, sightpack=_VERSION, tvm=_VERSION, tvm_ffi=_VERSION, runtime_functions=_COUNT
    ),
    source_name=TEXT,
    source_sha256=TEXT,
    inputs=list_of(_TENSOR),
    outputs=list_of(_TENSOR),
    recipe=optional(_RECIPE),
    labels=optional(list_of(TEXT)),
    variants=list_of(_VARIANT),
    reference=optional(_REFERENCE),
    members=map_of(record(Member, size=_COUNT, sha256=_SHA256, piece_sha256=list_of(_SHA256))),
    quantization=optional(_QUANTIZATION),
    dpu=optional(_DPU_PLAN),
    undecided=optional(record(UndecidedRecipe, question=TEXT, candidates=list_of(TEXT))),
)
