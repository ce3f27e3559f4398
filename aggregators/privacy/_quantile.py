"""Tracks a quantile of one number a client, by the geometric rule of Andrew et al. (2021)."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import (
    check_above_zero,
    check_at_least_zero,
    check_between,
    check_flags,
    check_float32,
)

from .._factory import at_server, call_text
from .._seeds import check_seed, server_key
from .._settings import changed

# An estimate that reached 0 or Inf could never come back.
_LEAST_ESTIMATE, _MOST_ESTIMATE = 1e-30, 1e30

# From its own state, the clients at or below the estimate and all clients, to the new state and
# the share below.
_Share = Callable[[Any, Array, Array], tuple[Any, Array]]


class PrivateQuantileEstimationProcess(fc.EstimationProcess):
    """Follows a quantile of a float32 from each client. Build it with `no_noise` or `gaussian`.

    It reports `multiplier * estimate + increment`. Each round multiplies the estimate by
    `exp(-learning_rate * (share - target_quantile))`, where `share` is the fraction of clients at
    or below it. NaN and Inf count as above.
    """

    _description = "PrivateQuantileEstimationProcess(...)"
    _count_stddev = 0.0
    _seed: int | None = None

    @classmethod
    def no_noise(
        cls,
        initial_estimate: float,
        target_quantile: float,
        learning_rate: float,
        multiplier: float = 1.0,
        increment: float = 0.0,
        secure_estimation: bool = False,
    ) -> Self:
        """Uses the exact share, so it is not private. A round without clients changes nothing.

        Args:
          initial_estimate: Positive.
          target_quantile: From 0 to 1.
          learning_rate: Positive.
          multiplier: Scales the report.
          increment: Is added to the report.
          secure_estimation: Whether clients are counted by a secure sum.
        """

        def exact_share(state: Any, below: Array, clients: Array) -> tuple[Any, Array]:
            return state, below / clients

        rule = initial_estimate, target_quantile, learning_rate
        options = multiplier, increment, secure_estimation
        process = cls(*_computations(*rule, *options, lambda: at_server(()), exact_share))
        process._description = call_text(f"{cls.__name__}.no_noise", *rule, **_given(*options))
        return process

    @classmethod
    def gaussian(
        cls,
        initial_estimate: float,
        target_quantile: float,
        learning_rate: float,
        multiplier: float = 1.0,
        increment: float = 0.0,
        secure_estimation: bool = False,
        *,
        below_estimate_stddev: float,
        clients_per_round: float,
        seed: int | None = None,
    ) -> Self:
        """Adds Gaussian noise to the count of clients. The other arguments are `no_noise`'s.

        Args:
          below_estimate_stddev: The deviation of the noise. One client moves the count by 1/2, so
            the noise multiplier is twice this.
          clients_per_round: The expected number of clients, by which the count is divided.
          seed: Fixes the noise. By default it comes from fresh entropy.
        """
        check_at_least_zero(below_estimate_stddev=below_estimate_stddev)
        check_above_zero(clients_per_round=clients_per_round)
        check_seed(seed)

        def share(key: Array, below: Array, clients: Array) -> tuple[Array, Array]:
            key, noise_key = jax.random.split(key)
            noise = below_estimate_stddev * jax.random.normal(noise_key, dtype=jnp.float32)
            return key, share_from_votes(below - clients / 2 + noise, clients_per_round)

        rule = initial_estimate, target_quantile, learning_rate
        options = multiplier, increment, secure_estimation
        process = cls(*_computations(*rule, *options, lambda: server_key(seed, "quantile"), share))
        process._description = call_text(
            f"{cls.__name__}.gaussian",
            *rule,
            **_given(*options),
            below_estimate_stddev=below_estimate_stddev,
            clients_per_round=clients_per_round,
            seed=seed,
        )
        process._count_stddev, process._seed = below_estimate_stddev, seed
        return process

    def __repr__(self) -> str:
        return self._description


def share_from_votes(votes: Array, expected_clients: float) -> Array:
    """The share of clients below an estimate, from the sum of +1/2 for below and -1/2 for above."""
    return jnp.clip(0.5 + votes / expected_clients, 0, 1)


def move_estimate(estimate: Array, share: Array, target: Any, learning_rate: Any) -> Array:
    moved = estimate * jnp.exp(-learning_rate * (share - target))
    return jnp.clip(moved, _LEAST_ESTIMATE, _MOST_ESTIMATE).astype(estimate.dtype)


def _computations(
    initial_estimate: float,
    target_quantile: float,
    learning_rate: float,
    multiplier: float,
    increment: float,
    secure_estimation: bool,
    initial_share_state: Callable[[], fc.Value],
    share_below: _Share,
) -> tuple[fc.Computation, fc.Computation, fc.Computation]:
    check_above_zero(
        initial_estimate=initial_estimate, learning_rate=learning_rate, multiplier=multiplier
    )
    check_between(0, 1, "[]", target_quantile=target_quantile)
    check_at_least_zero(increment=increment)
    check_float32(initial_estimate=initial_estimate, multiplier=multiplier, increment=increment)
    check_flags(secure_estimation=secure_estimation)

    @fc.federated_computation
    def initialize() -> fc.Value:
        rule = OrderedDict(
            current_estimate=at_server(jnp.float32(initial_estimate)),
            target_quantile=at_server(jnp.float32(target_quantile)),
            learning_rate=at_server(jnp.float32(learning_rate)),
            below_estimate_state=initial_share_state(),
        )
        # TFF keeps the state of its sum in the second field.
        return fc.federated_zip((rule, at_server(())))

    def vote(value: Array, estimate: Array) -> tuple[Array, Array]:
        return jnp.int32(value <= estimate), jnp.int32(1)

    def update(state: Any, counts: tuple[Array, Array]) -> Any:
        estimate, target, rate, share_state = state[0].values()
        share_state, share = share_below(share_state, *map(jnp.float32, counts))
        moved = jnp.where(jnp.isnan(share), estimate, move_estimate(estimate, share, target, rate))
        return OrderedDict(state[0], current_estimate=moved, below_estimate_state=share_state), ()

    state_type = initialize.type_signature.result

    @fc.federated_computation(state_type, fc.at_clients(jnp.float32))
    def next_fn(state: fc.Value, value: fc.Value) -> fc.Value:
        votes = fc.federated_map(vote, (value, fc.federated_broadcast(state[0].current_estimate)))
        counts = fc.federated_secure_sum(votes, 1) if secure_estimation else fc.federated_sum(votes)
        return fc.federated_map(update, (state, counts))

    def affine(estimate: Array) -> Array:
        return jnp.float32(multiplier) * estimate + jnp.float32(increment)

    @fc.federated_computation(state_type)
    def report(state: fc.Value) -> fc.Value:
        return fc.federated_map(affine, state[0].current_estimate)

    return initialize, next_fn, report


def _given(multiplier: float, increment: float, secure_estimation: bool) -> dict[str, Any]:
    """The options that differ from their defaults."""
    return changed(
        multiplier=(multiplier, 1),
        increment=(increment, 0),
        secure_estimation=(secure_estimation, 0),
    )
