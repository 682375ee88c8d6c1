"""The interface between the pipeline and a back end, which compiles for one family of devices.

This module must import on Python 3.9 and without the ``compile`` extra.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from compiler.options import Options
from compiler.progress import Progress
from compiler.targets import Target

if TYPE_CHECKING:
    from compiler.dump import Dump
    from compiler.frontends import Source
    from sdk.package.contents import BuiltVariant, Reference
    from sdk.package.manifest import UndecidedRecipe
    from sdk.package.recipe import Preprocess, Recipe
    from sdk.runtime.executor import Tensors


@dataclass(frozen=True)
class Job:
    """What every stage of one compile works from."""

    options: Options
    progress: Progress
    dump: Dump
    source: Source
    # The rest are filled in after `Backend.plan`, when the recipe is chosen.
    recipe: Recipe | None = None
    # The recipe's preprocessing. A model that takes images and has no recipe gets the likeliest
    # one, which is good enough to verify with.
    preprocess: Preprocess | None = None
    # Why there is no recipe, where the evidence leaves several open.
    undecided: UndecidedRecipe | None = None
    # The sets of input tensors from `--inputs`.
    given_inputs: Sequence[Tensors] = ()


@dataclass(frozen=True)
class Contents:
    """What a back end puts into the package."""

    variants: list[BuiltVariant]
    # The input and the answer that `sightpack check` replays.
    reference: Reference | None = None
    # Further keyword arguments of `write_package`, such as an accelerator's own files.
    sections: Mapping[str, Any] = field(default_factory=dict)

    def merged(self, later: Contents) -> Contents:
        """Return the contents of both back ends. The later one's reference is preferred."""
        return Contents(
            self.variants + later.variants,
            later.reference or self.reference,
            {**self.sections, **later.sections},
        )


class Backend(ABC):
    """Compiles a simplified graph for one family of devices.

    An instance holds the targets and the checked options of one compile. A subclass's module is
    imported for ``--help``, so it imports its stages, which need TVM, only inside ``plan``.
    """

    # The heading of its flags in `compile --help`, and any text under that heading.
    title: ClassVar[str]
    description: ClassVar[str | None] = None
    # The target names to show in help and in errors.
    target_names: ClassVar[Sequence[str]]
    # Its own arguments of `compile_model`, each with the argparse settings of its flag.
    flags: ClassVar[Mapping[str, Mapping[str, Any]]]
    # Whether the front end should make dynamic dimensions static where it can guess them.
    needs_static_shapes: ClassVar[bool] = False
    # Whether the passes may split a convolution into a sum of several, to save multiplications.
    splits_layers: ClassVar[bool] = True

    @staticmethod
    @abstractmethod
    def parse_target(name: str) -> Target | None:
        """Return the target of this name, or None if the name belongs to another back end."""

    @classmethod
    @abstractmethod
    def checked(
        cls, targets: Sequence[Target], options: Options, arguments: Mapping[str, Any]
    ) -> Backend | None:
        """Check the ``arguments`` that ``flags`` names, before any work starts.

        ``targets`` are those that this back end parsed. If there are none, it refuses arguments
        that would be ignored, and returns None.
        """

    @abstractmethod
    def plan(self, job: Job) -> Callable[[Job], Contents]:
        """Refuse a model that cannot be compiled, and return the function that compiles it.

        This runs before the recipe is chosen, so that an unsupported operator is the first error
        that a user sees. The function is called once, with the job that has the recipe.
        """

    def required_shapes(self, job: Job) -> Mapping[str, Sequence[int | str]] | None:
        """Return the input shapes with which the model must be read again, if there are any."""
        return None
