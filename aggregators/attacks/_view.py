"""What attackers can learn about a round, in the federated language."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

import fedjax_core as fc
from fedjax_core._util._trees import widen

from .._norms import global_norm
from .._settings import split_key
from .._weights import by_slot

_FEW_ATTACKERS = 1024


class RoundView:
    """What `Attack.observe` sees of a round, as values of the federated language.

    A statistic joins the graph only when it is read.

    Attributes:
      value: What each client computed, before any attack.
      weight: The clients' weights in a tuple, which is empty if the aggregator takes none.
      is_attacker: A flag at each client.
      honest_weight: At each client, its weight in the statistics. It is 0 for an attacker.
      process: The process of the aggregator under attack.
      inner_state: That process's state.
    """

    def __init__(
        self,
        process: fc.AggregationProcess,
        state: Any,
        value: fc.Value,
        weight: tuple[fc.Value, ...],
        uses_weights: bool,
        attackers: fc.Value | None = None,
    ) -> None:
        attackers = state["attackers"] if attackers is None else attackers
        self.process, self.value, self.weight = process, value, weight
        self._state, self._next_key, self.inner_state = state, state["key"], state["inner_agg"]
        self.is_attacker = fc.federated_map(
            _is_among, (fc.federated_client_ids(), fc.federated_broadcast(attackers))
        )
        counted = weight if uses_weights else ()
        self.honest_weight = fc.federated_map(_honest_weight, (self.is_attacker, *counted))

    @functools.cached_property
    def key(self) -> fc.Value:
        """This round's random key, at the server."""
        # The state's key advances only if it is used, because random numbers are slow to compile.
        self._next_key, key = split_key(self._state["key"])
        return key

    @functools.cached_property
    def attacker_count(self) -> fc.Value:
        """The number of attackers in this round."""
        return _count(self.is_attacker)

    @functools.cached_property
    def honest_count(self) -> fc.Value:
        """The number of honest clients, without those of weight 0."""
        return _count(self.honest_weight)

    @functools.cached_property
    def mean(self) -> fc.Value:
        """The honest clients' mean."""
        return self.average(fc.federated_map(widen, self.value), self.honest_weight)

    @functools.cached_property
    def std(self) -> fc.Value:
        """The honest clients' standard deviation, by entry."""
        # A second pass, because a mean of squares cancels when updates are nearly equal.
        squares = fc.federated_map(_squared_offset, (self.value, fc.federated_broadcast(self.mean)))
        return fc.federated_map(_square_root, self.average(squares, self.honest_weight))

    def average(self, value: fc.Value, weight: fc.Value) -> fc.Value:
        """A mean over some honest clients, which is zero if the round has none."""

        def or_zeros(mean: ArrayTree, count: Array) -> ArrayTree:
            return jax.tree.map(lambda x: jnp.where(count > 0, x, 0), mean)

        return fc.federated_map(or_zeros, (fc.federated_mean(value, weight), self.honest_count))

    def _attacker_share(self, weights: Any) -> fc.Value:
        """Of the weights that a rule reported. It is 0 if they all are."""

        def parts(weight: Array, is_attacker: Array) -> Array:
            return jnp.where(
                jnp.stack([is_attacker, ~is_attacker]), jnp.abs(jnp.float32(weight)), 0
            )

        def totals(weights: Array, collected: fc.Sequence) -> Array:
            is_attacker, is_real = collected.padded()
            weights = jnp.where(is_real, by_slot(weights, jnp.arange(is_real.size)), 0)
            return parts(weights, is_attacker).sum(axis=1)

        if weights.type_signature.placement is fc.CLIENTS:
            sums = fc.federated_sum(fc.federated_map(parts, (weights, self.is_attacker)))
        else:
            sums = fc.federated_map(totals, (weights, fc.federated_collect(self.is_attacker)))
        return fc.federated_map(lambda x: jnp.where(x[0] == 0, 0, x[0] / x.sum()), sums)

    def _error(self, result: fc.Value) -> fc.Value:
        """The distance from the honest mean. Without one it is 0, unless attackers made it Inf."""

        def error(result: ArrayTree, mean: ArrayTree, honest: Array, attackers: Array) -> Array:
            length = distance(result, mean)
            return jnp.where((honest > 0) | ((attackers > 0) & jnp.isinf(length)), length, 0)

        return fc.federated_map(error, (result, self.mean, self.honest_count, self.attacker_count))


def is_like(value: Any, result: fc.Type) -> bool:
    """Whether such a result can be compared with a client's value, as a sample cannot."""
    return fc.at_server(value.type_signature.member).is_assignable_from(result)


def _count(marked: fc.Value) -> fc.Value:
    return fc.federated_sum(fc.federated_map(lambda x: jnp.int32(x != 0), marked))


def distance(a: ArrayTree, b: ArrayTree) -> Array:
    """It is Inf if either holds NaN."""
    return norm(list(map(jnp.subtract, jax.tree.leaves(a), jax.tree.leaves(b))))


def norm(value: ArrayTree) -> Array:
    # As one vector, it is a few kernels however many leaves there are.
    entries = jnp.concatenate([x.ravel() for x in jax.tree.leaves(widen(value))])
    return global_norm(entries, 2).astype(jnp.float32)


def _is_among(client: Array, attackers: Array) -> Array:
    if len(attackers) <= _FEW_ATTACKERS:
        return jnp.any(attackers == client)
    return attackers.at[jnp.searchsorted(attackers, client)].get(mode="clip") == client


def _honest_weight(is_attacker: Array, weight: Any = 1) -> Array:
    return jnp.where(is_attacker, 0, jnp.float32(weight))


def _squared_offset(value: ArrayTree, mean: ArrayTree) -> ArrayTree:
    return jax.tree.map(lambda x, centre: jnp.square(x - centre), widen(value), mean)


def _square_root(variance: ArrayTree) -> ArrayTree:
    # The square root has no finite gradient at 0.
    return jax.tree.map(lambda v: jnp.where(v == 0, 0, jnp.sqrt(jnp.where(v == 0, 1, v))), variance)
