"""Tracks a quantile of one number a client, by the geometric rule of Andrew et al. (2021)."""

import dataclasses
from collections import OrderedDict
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

from .._events import Sampling
from .._factory import AggregationFactory, Output, at_server, build_process, call_text
from .._releases import Unaccounted
from .._settings import changed, check_seed, frozen, server_key
from ._noise import normal_noise

# An estimate that reached 0 or Inf could never come back.
_LEAST_ESTIMATE, _MOST_ESTIMATE = 1e-30, 1e30

_EXACT = Unaccounted(
    "a bound adapts to the clients without noise, so one client can change what all the others "
    "send. Use a fixed bound or PrivateQuantileEstimationProcess.gaussian; in dp_aggregator, "
    "zeroing=False."
)


class PrivateQuantileEstimationProcess(fc.EstimationProcess):
    """Follows a quantile of a float32 from each client. Build it with `no_noise` or `gaussian`.

    It reports `multiplier * estimate + increment`. Each round multiplies the estimate by
    `exp(-learning_rate * (share - target_quantile))`, where `share` is the fraction of clients at
    or below it. NaN and Inf count as above. The estimate stays between 1e-30 and 1e30.
    """

    _description = "PrivateQuantileEstimationProcess(...)"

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
        rule = initial_estimate, target_quantile, learning_rate
        options = multiplier, increment, secure_estimation
        process = cls(*_computations(*rule, multiplier, increment, _ExactShare(secure_estimation)))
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

        share = NoisyQuantile(
            secure_estimation, frozen(below_estimate_stddev), clients_per_round, seed
        )
        rule = initial_estimate, target_quantile, learning_rate
        options = multiplier, increment, secure_estimation
        process = cls(*_computations(*rule, multiplier, increment, share))
        process._description = call_text(
            f"{cls.__name__}.gaussian",
            *rule,
            **_given(*options),
            below_estimate_stddev=below_estimate_stddev,
            clients_per_round=clients_per_round,
            seed=seed,
        )
        return process

    def __repr__(self) -> str:
        return self._description


@dataclasses.dataclass(frozen=True)
class _ExactShare(AggregationFactory):
    """The share of clients that send 1, where the others send 0."""

    secure: bool

    def create(self, value_type: Any, weight_type: Any = None, *, population: Any = None) -> Any:
        def step(state: fc.Value, is_below: fc.Value) -> Output:
            share = fc.federated_map(jnp.divide, _counts(is_below, self.secure))
            return Output(state, fc.federated_label(share, _EXACT), ())

        return build_process(tuple, step, [value_type])


@dataclasses.dataclass(frozen=True)
class NoisyQuantile(AggregationFactory):
    """That share with Gaussian noise. It is a mechanism, so the accountant charges for it."""

    secure: bool
    stddev: float
    expected_clients: float
    seed: int | None

    @property
    def is_private(self) -> bool:
        return True

    def privacy_event(self, rounds: int, **sampling: Any) -> Any:
        return Sampling(**sampling).gaussian_event(2 * self.stddev, rounds)

    def create(self, value_type: Any, weight_type: Any = None, *, population: Any = None) -> Any:
        def noisy_share(key: Array, below: Array, clients: Array) -> tuple[Array, Array]:
            key, noise_key = jax.random.split(key)
            noise = self.stddev * normal_noise(noise_key, below)
            return key, share_from_votes(below - clients / 2 + noise, self.expected_clients)

        def step(key: fc.Value, is_below: fc.Value) -> Output:
            key, share = fc.federated_map(noisy_share, (key, *_counts(is_below, self.secure)))
            return Output(key, share, ())

        return build_process(lambda: server_key(self.seed, "quantile"), step, [value_type])


def _counts(is_below: fc.Value, secure: bool) -> tuple[fc.Value, ...]:
    """The clients that send 1, and all clients, as floats at the server."""

    def vote(is_below: Array) -> tuple[Array, Array]:
        return jnp.int32(is_below > 0), jnp.int32(1)

    def as_floats(counts: tuple[Array, Array]) -> tuple[Array, ...]:
        return tuple(map(jnp.float32, counts))

    votes = fc.federated_map(vote, is_below)
    counts = fc.federated_secure_sum(votes, 1) if secure else fc.federated_sum(votes)
    return tuple(fc.federated_map(as_floats, (counts,)))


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
    share_factory: _ExactShare | NoisyQuantile,
) -> tuple[fc.Computation, fc.Computation, fc.Computation]:
    check_above_zero(
        initial_estimate=initial_estimate, learning_rate=learning_rate, multiplier=multiplier
    )
    check_between(0, 1, "[]", target_quantile=target_quantile)
    check_at_least_zero(increment=increment)
    check_float32(initial_estimate=initial_estimate, multiplier=multiplier, increment=increment)
    check_flags(secure_estimation=share_factory.secure)
    share_below = share_factory.create(fc.to_type(jnp.float32))

    def state_of(*fields: fc.Value) -> fc.Value:
        names = "current_estimate", "target_quantile", "learning_rate", "below_estimate_state"
        # TFF keeps the state of its sum in the second field.
        return fc.federated_zip((OrderedDict(zip(names, fields, strict=True)), at_server(())))

    @fc.federated_computation
    def initialize() -> fc.Value:
        rule = (
            at_server(jnp.float32(x)) for x in (initial_estimate, target_quantile, learning_rate)
        )
        return state_of(*rule, share_below.initialize())

    def is_below(value: Array, estimate: Array) -> Array:
        return jnp.float32(value <= estimate)

    def update(estimate: Array, target: Array, rate: Array, share: Array) -> Array:
        return jnp.where(jnp.isnan(share), estimate, move_estimate(estimate, share, target, rate))

    state_type = initialize.type_signature.result

    @fc.federated_computation(state_type, fc.at_clients(jnp.float32))
    def next_fn(state: fc.Value, value: fc.Value) -> fc.Value:
        estimate, target, rate, share_state = state[0]
        below = fc.federated_map(is_below, (value, fc.federated_broadcast(estimate)))
        share_state, share, _ = share_below.next(share_state, below)
        moved = fc.federated_map(update, (estimate, target, rate, share))
        return state_of(moved, target, rate, share_state)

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
