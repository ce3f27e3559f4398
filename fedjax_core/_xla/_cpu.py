"""The operations that are computed another way on a CPU."""

from typing import Any

from jax.extend.core import primitives

from ._convolutions import convolve
from ._pooling import scatter_to_winners
from ._rewriting import Rewriter, Rule
from ._thin_products import is_thin_gradient, multiply_thin

_REWRITER = Rewriter(
    Rule(primitives.conv_general_dilated_p, convolve),
    Rule(primitives.select_and_scatter_add_p, scatter_to_winners),
    Rule(primitives.dot_general_p, multiply_thin, suits=is_thin_gradient),
)


def rewrite_for_cpu(jaxpr: Any) -> Any:
    """Returns an equivalent jaxpr that is fast inside loops on a CPU.

    Results agree up to rounding. Constants and effects are kept, and the result can still be
    differentiated and batched. With nothing to rewrite, `jaxpr` itself is returned.
    """
    return _REWRITER.rewrite(jaxpr)
