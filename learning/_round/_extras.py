"""Merges the clients' non-trainable state, such as BatchNorm statistics."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import fedjax_core as fc
from fedjax_core._util._trees import select


def merge_extras(current: fc.Value, received: fc.Value, extras: Any, weight: fc.Value) -> fc.Value:
    """The server's new non-trainable state. Keys are the server's own."""
    if extras is None or extras.type_signature.member == fc.to_type(()):
        return current

    def split(extras: Any, received: Any) -> tuple[list[Array], list[Array]]:
        counts = [
            x.astype(jnp.uint8) if x.dtype == bool else x for x in _leaves_of(extras, _is_count)
        ]
        return float_changes(extras, received), counts

    def merge(current: Any, changes: list[Array], counts: list[Array], total: Array) -> Any:
        change, count = iter(changes), iter(counts)

        def merged(old: Array) -> Array:
            if _is_float(old):
                return old + next(change)
            return next(count).astype(old.dtype) if _is_count(old) else old

        return select(total != 0, jax.tree.map(merged, current), current)

    changes, counts = fc.federated_map(split, (extras, received))
    totals = fc.federated_mean(changes, weight), fc.federated_max(counts), fc.federated_sum(weight)
    return fc.federated_map(merge, (current, *totals))


def float_changes(new: Any, old: Any) -> list[Array]:
    """Averaging these leaves frozen floats exactly as they are, even the -inf of a mask."""
    pairs = zip(_leaves_of(new, _is_float), _leaves_of(old, _is_float), strict=True)
    return [jnp.where(a == b, 0, a - b) for a, b in pairs]


def _leaves_of(tree: Any, is_wanted: Callable[[Array], bool]) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_wanted(leaf)]


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _is_count(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == bool
