"""Factories' settings: checks of them, and the keys that a seed gives."""

import secrets
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import MAX_SEED, check_integer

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


def check_seed(seed: Any) -> None:
    if seed is not None and not isinstance(seed, jax.core.Tracer):
        check_integer("seed", seed, 0, MAX_SEED)


def server_key(seed: int | None, use: str) -> fc.Value:
    """A key for the state, where `fc.reseed` can replace it. Without a seed it is fresh entropy.

    One seed gives independent keys for different uses.
    """
    words = [secrets.randbits(32), secrets.randbits(32)] if seed is None else [0, seed]

    def first_key() -> Array:
        data = jnp.stack([jnp.uint32(word) for word in words])
        key = jax.random.wrap_key_data(data, impl="threefry2x32")
        return jax.random.fold_in(key, np.uint32(zlib.crc32(use.encode())))

    return fc.federated_eval(first_key, fc.SERVER)


def split_key(key: fc.Value) -> fc.Value:
    """The next round's key and this round's, at the server."""

    def advance(key: Array) -> tuple[Array, ...]:
        return tuple(jax.random.split(key))

    return fc.federated_map(advance, key)
