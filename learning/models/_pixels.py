"""Notices a user's model that is about to train on pixels from 0 to 255."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_core._xla._jaxprs import inputs_reaching, trace

_KEEP_VALUES = ("convert_element_type", "reshape", "transpose", "squeeze", "broadcast_in_dim")
_LAYERS = ("dot_general", "conv_general_dilated")


def warn_of_raw_bytes(function: Callable[[Any, Any], Any], shared: Any, inputs: Any) -> None:
    """Scaling them here would be as silently wrong, for the many models that do it themselves."""
    are_bytes = [x.dtype == jnp.uint8 for x in jax.tree.leaves(inputs)]
    if not any(are_bytes):
        return
    traced = trace(functools.partial(function, shared), inputs)
    if any(
        itertools.compress(inputs_reaching(traced.closed.jaxpr, _LAYERS, _KEEP_VALUES), are_bytes)
    ):
        warnings.warn(
            "The model's first layer gets uint8 values as they are, from 0 to 255. If they are "
            "pixels, divide them by 255, in the model or in the data set.",
            RuntimeWarning,
            stacklevel=2,
        )
