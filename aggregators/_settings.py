"""Checks of factories' settings."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_core as fc

NORMS = fc.at_clients(jnp.float32)


def check_fraction(fraction: Any) -> None:
    if isinstance(fraction, bool) or not isinstance(fraction, int | float | np.floating):
        raise TypeError(f"`fraction` must be a plain number, but got {fraction!r}.")
    if not 0 < fraction <= 1:
        raise ValueError(
            f"`fraction`, the share to keep, must be above 0 and at most 1, but got {fraction}."
        )


def check_estimator(name: str, estimator: fc.EstimationProcess) -> None:
    """It is fed a float32 from each client, and reports one."""
    inputs, report = estimator.next.type_signature.parameter, estimator.report.type_signature.result
    takes_norms = isinstance(inputs, fc.StructType) and inputs.types[1:] == (NORMS,)
    if not takes_norms or report != fc.at_server(jnp.float32):
        raise TypeError(
            f"`{name}` must be fed {NORMS} and report float32@SERVER, "
            f"but its next takes {inputs} and it reports {report}."
        )


def changed(**settings: tuple[Any, Any]) -> dict[str, Any]:
    """From pairs of a value and its default, the values that are not the default."""
    return {
        name: value
        for name, (value, default) in settings.items()
        if isinstance(value, jax.core.Tracer) or value != default
    }


def frozen(setting: Any) -> Any:
    """A NumPy array of one number as that number, which nobody can change in place."""
    return setting[()] if isinstance(setting, np.ndarray) else setting
