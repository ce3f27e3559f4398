"""Notices a user's model that is about to train on pixels from 0 to 255."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

_KEEP_VALUES = ("convert_element_type", "reshape", "transpose", "squeeze", "broadcast_in_dim")
_LAYERS = ("dot_general", "conv_general_dilated")


def warn_of_raw_bytes(function: Callable[[Any, Any], Any], shared: Any, inputs: Any) -> None:
    """Scaling them here would be as silently wrong, for the many models that do it themselves."""
    leaves = jax.tree.leaves(inputs)
    if not any(x.dtype == jnp.uint8 for x in leaves):
        return
    jaxpr = jax.make_jaxpr(lambda inputs: function(shared, inputs))(inputs).jaxpr
    if _reaches_layer(jaxpr, (var for var in jaxpr.invars if var.aval.dtype == jnp.uint8)):
        warnings.warn(
            "The model's first layer gets uint8 values as they are, from 0 to 255. If they are "
            "pixels, divide them by 255, in the model or in the data set.",
            RuntimeWarning,
            stacklevel=2,
        )


def _reaches_layer(jaxpr: Any, sources: Iterable[Any]) -> bool:
    raw = set(sources)
    for equation in jaxpr.eqns:
        is_raw = [not isinstance(x, Literal) and x in raw for x in equation.invars]
        name = equation.primitive.name
        if any(is_raw) and name in _KEEP_VALUES:
            raw.update(equation.outvars)
        elif any(is_raw) and name in _LAYERS:
            return True
        elif any(is_raw) and name == "jit":
            (inner,) = jaxprs_in_params(equation.params)
            if _reaches_layer(inner, (x for x, r in zip(inner.invars, is_raw, strict=True) if r)):
                return True
    return False
