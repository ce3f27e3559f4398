"""Non-trainable state that training changes, such as BatchNorm's statistics.

Clients send it as their `extras`, in which a frozen leaf is `None`. No step computes with such a
leaf, so the round gives back the very array that it got.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import fedjax_core as fc
from fedjax_core._util._trees import is_key


def changed_leaves(non_trainable: Any, chosen: Sequence[bool]) -> Any:
    """The chosen leaves, with `None` for the others. It is `None` if there are none."""
    if not any(chosen):
        return None
    leaves, structure = jax.tree.flatten(non_trainable)
    kept = [x if on else None for x, on in zip(leaves, chosen, strict=True)]
    return jax.tree.unflatten(structure, kept)


def with_changes(non_trainable: Any, extras: Any) -> Any:
    """`non_trainable`, with the leaves that `extras` has in place of its own."""
    leaves = [old if new is None else new for old, new in _pairs(non_trainable, extras)]
    return jax.tree.unflatten(jax.tree.structure(non_trainable), leaves)


def float_changes(extras: Any, received: Any) -> list[Array]:
    """`new - old` for each floating leaf. What stayed as it was gives 0, even a mask's -inf."""
    pairs = _pairs(received, extras)
    return [jnp.where(new == old, 0, new - old) for old, new in pairs if _is_float(new)]


def holds_data(sent: fc.Value | None) -> bool:
    """Whether it has any leaf but keys, which the server never takes from clients."""

    def is_in(type_: fc.Type) -> bool:
        if isinstance(type_, fc.FederatedType):
            return is_in(type_.member)
        return any(map(is_in, type_)) if isinstance(type_, fc.StructType) else not is_key(type_)

    return sent is not None and is_in(sent.type_signature)


def merge_extras(
    current: fc.Value, received: fc.Value, extras: Any, weight: fc.Value, is_valid: fc.Value
) -> fc.Value:
    """The server's new non-trainable state. Its keys stay its own."""
    if not holds_data(extras):
        return current

    def split(extras: Any, received: Any) -> list[Any]:
        # Averaging the changes leaves a float that no client changed exactly as it is.
        changes = iter(float_changes(extras, received))
        sent = [new for _, new in _pairs(received, extras)]
        return [
            [next(changes) if _is_float(x) else None for x in sent],
            [_as_count(x) if _is_count(x) else None for x in sent],
        ]

    def merge(current: Any, changes: Any, counts: Any, total: Array, is_valid: Array) -> Any:
        def merged(old: Array, change: Array | None, count: Array | None) -> Array:
            if change is not None:
                return jnp.where(is_taken, old + change, old)
            return old if count is None else jnp.where(is_taken, count.astype(old.dtype), old)

        is_taken = is_valid & (total != 0)
        leaves, structure = jax.tree.flatten(current)
        return jax.tree.unflatten(structure, map(merged, leaves, changes, counts))

    changes, counts = fc.federated_map(split, (extras, received))
    totals = fc.federated_mean(changes, weight), fc.federated_max(counts), fc.federated_sum(weight)
    return fc.federated_map(merge, (current, *totals, is_valid))


def _pairs(non_trainable: Any, extras: Any) -> list[tuple[Any, Any]]:
    """Each leaf of `non_trainable`, with its new value or `None`."""
    old, new = (jax.tree.leaves(x, lambda x: x is None) for x in (non_trainable, extras))
    if extras is None:
        new *= len(old)
    if len(old) != len(new):
        raise TypeError(
            f"A client's `extras` must be like the non-trainable weights, which have {len(old)} "
            f"leaves, but they have {len(new)}. Give `None` for each leaf that has not changed."
        )
    return [pair for pair in zip(old, new, strict=True) if pair[0] is not None]


def _is_float(x: Array | None) -> bool:
    return x is not None and jnp.issubdtype(x.dtype, jnp.inexact)


def _is_count(x: Array | None) -> bool:
    return x is not None and not _is_float(x) and not is_key(x)


def _as_count(x: Array) -> Array:
    return x.astype(jnp.uint8) if x.dtype == bool else x
