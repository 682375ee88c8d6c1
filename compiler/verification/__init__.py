"""Compares a build with the source model, and finds the node at which a wrong answer starts.

``verdict`` runs the whole. ``samples`` gives it the inputs, with ``valid_inputs`` for models that
have no recipe. ``comparison`` compares the tensors and ``predictions`` the decoded results, using
``tracing`` to read the intermediate values that ``selections`` finds. ``scores`` stores some of
those for ``sightpack check``, and ``not_finite`` refuses a model that gives NaN. Quantized models
have their own rules: ``layers`` for one that arrived quantized, and ``kernels`` for
``--precision int8``. ``compaction`` makes the stored input and answer small.
"""

from compiler.verification.comparison import TOLERANCE
from compiler.verification.verdict import Verdict, verify

__all__ = ["TOLERANCE", "Verdict", "verify"]
