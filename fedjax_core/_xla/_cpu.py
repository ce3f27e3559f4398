"""The list of rewrites that make a program fast on a CPU.

Symbolic shapes, and arrays that are sharded over an explicit mesh axis, are left to XLA. So are the
operations in `custom_jvp` and `custom_vjp` rules when a whole round is differentiated from outside,
because those rules are traced after the rewrites. Gradients that are taken within the round are not
affected.
"""

from typing import Any

from jax.extend.core import primitives

from ._convolutions import convolve
from ._fusion import with_steps_planned
from ._in_place import with_updates_in_place
from ._jaxprs import Rewrite, map_jaxprs
from ._pooling import POOLING_RULES
from ._products import has_faster_form, multiply
from ._rewriting import Rewriter, Rule
from ._scans import with_scans_split
from ._thin_matrices import with_thin_matrices_transposed

# Each replaces one primitive, wherever it stands.
_RULES = (
    Rule(primitives.conv_general_dilated_p, convolve),
    *POOLING_RULES,
    Rule(primitives.dot_general_p, multiply, suits=has_faster_form),
)

# Each takes the whole program. The rules come last, so that the others see JAX's own primitives.
_PASSES: tuple[Rewrite, ...] = (
    with_scans_split,
    with_thin_matrices_transposed,
    with_updates_in_place,
    with_steps_planned,
    Rewriter(*_RULES).rewrite,
)


def rewrite_for_cpu(jaxpr: Any) -> Any:
    """Returns an equivalent jaxpr that is fast inside loops on a CPU.

    Results agree up to rounding. Constants and effects are kept, and the result can still be
    differentiated and batched. With nothing to rewrite, `jaxpr` itself is returned.
    """
    for rewrite in _PASSES:
        jaxpr = map_jaxprs(jaxpr, rewrite)
    return jaxpr
