"""The process that adds a strategy's noise to the sum of clipped values, as in DP-FTRL."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array
from jax.flatten_util import ravel_pytree

import fedjax_core as fc
from fedjax_core._util._trees import widen

from .._factory import Output, build_process, result_type
from .._norms import clip_by_l2_norm
from .._settings import server_key
from .._value_types import cast_to
from .._weights import report_equal_weights
from ._noise import normal_noise
from ._strategy import Strategy


class Estimate(NamedTuple):
    """How an adaptive clip is found.

    Attributes:
      count_stddev: The deviation of z on the sum of the votes.
      move: From the estimate and the noisy sum of the votes to the next estimate.
      is_adopted: From the number of a round to whether the estimate becomes the clip before it.
    """

    count_stddev: float
    move: Callable[[Array, Array], Array]
    is_adopted: Callable[[Array], Array]


def correlated_process(
    value_type: fc.Type,
    summation: fc.AggregationProcess,
    strategy: Strategy,
    *,
    multiplier: float,
    divisor: float,
    first_clip: float,
    estimate: Estimate | None,
    seed: int | None,
) -> fc.AggregationProcess:
    """`summation` adds up the clipped values, which are at least float32."""
    # The noise for the votes of an adaptive clip is one more entry of the vector.
    vote_type = () if estimate is None else jnp.float32
    flat: Any = result_type(lambda x: ravel_pytree(widen(x))[0], (value_type, vote_type))
    bound_names = ["clip"] if estimate is None else ["clip", "estimate"]

    def initialize() -> Any:
        def empty() -> Array:
            return jnp.zeros((strategy.buffers, *flat.shape), flat.dtype)

        clip = fc.federated_value(jnp.float32(first_clip), fc.SERVER)
        own = OrderedDict(
            bounds=OrderedDict.fromkeys(bound_names, clip),
            key=server_key(seed, "correlated"),
            round=fc.federated_value(jnp.int32(0), fc.SERVER),
            buffers=fc.federated_eval(empty, fc.SERVER),
        )
        return OrderedDict(noise=own, summation=summation.initialize())

    def clip_and_vote(value: ArrayTree, bounds: Any) -> tuple[ArrayTree, Any]:
        value, norm, _ = clip_by_l2_norm(widen(value), bounds["clip"])
        return value, () if estimate is None else jnp.float32(norm <= bounds["estimate"]) - 0.5

    def release(state: Any, totals: tuple[ArrayTree, Any]) -> tuple[Any, ArrayTree]:
        (total, votes), bounds, next_round = totals, state["bounds"], state["round"] + 1
        key, noise_key = jax.random.split(state["key"])
        vector, unravel = ravel_pytree(totals)
        normal = normal_noise(noise_key, vector)
        correlated, buffers = strategy.next(state["buffers"], normal, state["round"])
        noise, count_noise = unravel(correlated)
        stddev = multiplier * bounds["clip"]
        means = jax.tree.map(lambda x, n: (x + stddev * n) / divisor, total, noise)
        if estimate is not None:
            moved = estimate.move(bounds["estimate"], votes + estimate.count_stddev * count_noise)
            clip = jnp.where(estimate.is_adopted(next_round), moved, bounds["clip"])
            bounds = OrderedDict(clip=clip, estimate=moved)
        state = OrderedDict(bounds=bounds, key=key, round=next_round, buffers=buffers)
        return state, cast_to(value_type, means)

    def step(state: fc.Value, value: fc.Value) -> Output:
        value = report_equal_weights(value)
        bounds = fc.federated_broadcast(state.noise.bounds)
        clipped, votes = fc.federated_map(clip_and_vote, (value, bounds))
        summed = summation.next(state.summation, clipped)
        totals = summed.result, fc.federated_sum(votes)
        own, mean = fc.federated_map(release, (state.noise, totals))
        metrics = () if estimate is None else _clips(*own.bounds)
        measured = OrderedDict(dp_query_metrics=metrics, dp=summed.measurements)
        return Output(OrderedDict(noise=own, summation=summed.state), mean, measured)

    return build_process(initialize, step, [value_type])


def _clips(clip: fc.Value, estimate: fc.Value) -> OrderedDict[str, fc.Value]:
    """Under TFF's names."""
    return OrderedDict(current_clip=clip, estimate_clip=estimate)
