"""Distributed privacy: each client adds a share of the noise, and the server sees only the sum.

The noise is Skellam (Agarwal et al., 2021) or discrete Gaussian (Kairouz et al., 2021).
"""

import dataclasses
import math
import statistics
from collections import OrderedDict
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import Array
from jax.flatten_util import ravel_pytree

import fedjax_core as fc
from fedjax_core._util._checks import (
    check_above_zero,
    check_at_least_zero,
    check_between,
    check_flags,
    check_float32,
    check_integer,
)

from .._compression import DiscreteFourierTransformFactory, HadamardTransformFactory
from .._compression._random import round_randomly
from .._events import Sampling, SamplingKind, library
from .._factory import AggregationFactory, Output, build_process, factory_class, input_types, wrap
from .._norms import clip_by_l2_norm
from .._settings import check_seed, frozen, server_key, split_key
from .._turns import Participation
from .._value_types import check_floating, check_known_sizes, check_value_type, size_of, tensors
from ._integer_bounds import Grid, amplified_epsilon, divergences, event_class
from ._integer_noise import discrete_gaussian, skellam
from ._quantile import move_estimate, share_from_votes

_SAMPLERS = {"distributed_skellam": skellam, "distributed_dgauss": discrete_gaussian}
_ROTATIONS = {"hd": HadamardTransformFactory, "dft": DiscreteFourierTransformFactory}
# As in TFF, an entry of the sum wraps around with the chance 1e-4, and the clip follows the median.
_DEVIATIONS = statistics.NormalDist().inv_cdf(1 - 1e-4 / 2)
_QUANTILE, _LEARNING_RATE, _COUNT_STDDEV_A_CLIENT = 0.5, 0.2, 0.05
_MOST_BITS = 22  # Whole numbers of this size leave float32 a little room.
_VOTE_BITS = 30
# Norms keep this far inside their bounds, which is more than float32 gets them wrong by.
_MARGIN = 1 - 2e-5
_MOST_ROUNDINGS = 64
_ALL_SIZES = [2**power for power in range(30)]  # The samplers count in int32.


@factory_class
class DistributedFactory(AggregationFactory):
    """The mean of values that each client rotates, clips, rounds and noises, by a modular sum.

    It is unweighted, and simulates the arithmetic of secure aggregation without its cryptography.
    Epsilon depends on the number of entries, and on the clients that really take part. A value that
    holds NaN or Inf becomes zeros before the noise.

    Epsilon comes from the papers' bounds on Rényi divergences, so it is somewhat above that of
    central Gaussian noise. To plan for one model, give `PrivacyAccountant` the process from
    `create`. For the bare factory, its figure holds for any number of entries. Both assume the
    expected cohort, unless you call `for_clients`.

    The scale lets about one entry in 10,000 wrap around the modulus if the expected clients all
    send the same value. That costs accuracy, and not privacy. The server divides by the clients
    that took part, and measures `l2_clip`, `scale_factor` and `actual_num_clients`.

    Attributes:
      noise_multiplier: The deviation of the noise on the sum of the expected clients, over `clip`.
      expected_clients_per_round: Each client adds this share of the noise's variance.
      clip: The largest L2 norm, over all leaves, of one client's value.
      bits: Of each entry that is sent and summed, from 1 to 22.
      mechanism: `"distributed_skellam"`, or `"distributed_dgauss"` for discrete Gaussian noise.
      rotation_type: `"hd"` for the Hadamard transform, or `"dft"` for the Fourier transform.
      beta: Bounds the chance that rounding makes a value too long, so that it is done again. At 0
        none is repeated, so rounding has no bias, but epsilon is larger.
      max_scale: Limits the factor on the values before they are rounded, which is otherwise as
        large as `bits` allow.
      auto_l2_clip: Whether `clip` is only the first, and then follows the median norm. The clients'
        votes on it get their share of the noise too, within `noise_multiplier`.
      seed: Fixes the noise, the rounding and the rotations. By default they are fresh.
    """

    noise_multiplier: float
    expected_clients_per_round: int
    clip: float
    _: dataclasses.KW_ONLY
    bits: int = 20
    mechanism: Literal["distributed_skellam", "distributed_dgauss"] = "distributed_skellam"
    rotation_type: Literal["hd", "dft"] = "hd"
    beta: float = math.exp(-0.5)
    max_scale: float | None = None
    auto_l2_clip: bool = False
    seed: int | None = None

    is_private = True
    counts_visits = True

    def __post_init__(self) -> None:
        for name in ("noise_multiplier", "clip", "beta", "max_scale"):
            object.__setattr__(self, name, frozen(getattr(self, name)))
        check_at_least_zero(noise_multiplier=self.noise_multiplier)
        check_above_zero(clip=self.clip, max_scale=1 if self.max_scale is None else self.max_scale)
        check_float32(noise_multiplier=self.noise_multiplier, clip=self.clip)
        check_between(0, 1, "[)", beta=self.beta)
        check_flags(auto_l2_clip=self.auto_l2_clip)
        check_seed(self.seed)
        clients = check_integer("expected_clients_per_round", self.expected_clients_per_round, 1)
        bits = check_integer("bits", self.bits, 1, _MOST_BITS)
        for name, choices in ("mechanism", [*_SAMPLERS]), ("rotation_type", [*_ROTATIONS]):
            if (given := getattr(self, name)) not in choices:
                raise ValueError(f"`{name}` must be one of {choices}, but got {given!r}.")
        if 2**bits < clients or 4**bits <= clients * _DEVIATIONS**2:
            raise ValueError(f"{bits} `bits` cannot hold the sum of {clients} clients. Use more.")
        multiplier, limit = self.noise_multiplier, 2 * _COUNT_STDDEV_A_CLIENT * clients
        if self.auto_l2_clip and not _is_traced(multiplier) and multiplier >= limit:
            raise ValueError(
                f"An adaptive clip needs `noise_multiplier` ({multiplier}) to be below a tenth of "
                f"`expected_clients_per_round` ({clients}): otherwise the votes alone spend the "
                "whole privacy budget. Use more clients, less noise, or the fixed clip of "
                "privacy.DistributedFactory."
            )

    def participation_event(self, rounds: int, participation: Participation) -> Any:
        """Each visit counts as one in the smallest cohort, or if that is unknown, the expected."""
        return self._event(participation, is_replaced=False)

    def privacy_event(
        self,
        rounds: int,
        *,
        sampling_rate: float,
        sampling: SamplingKind = "poisson",
        population: int | None = None,
    ) -> Any:
        """The server sees who sends, and the noise shows how many, so sampling earns no credit."""
        is_replaced = Sampling(sampling_rate, sampling, population).replaces_clients
        return self._event(Participation(max_participations=rounds), is_replaced)

    def amplified_epsilon(
        self, value_type: Any, *, rounds: int, sampling_rate: float, delta: float
    ) -> float:
        """The papers' figure under Poisson sampling, to compare with theirs. No run here has it.

        It assumes that nobody learns who was drawn, and that every sum has just the expected noise.
        """
        check_between(0, 1, "(]", sampling_rate=sampling_rate)
        check_between(0, 1, "()", delta=delta)
        check_above_zero(noise_multiplier=self.noise_multiplier)
        grid = self._grid(self._size(check_value_type(value_type)))
        curve = divergences(self.mechanism, grid, int(self.expected_clients_per_round))
        return amplified_epsilon(curve, sampling_rate, check_integer("rounds", rounds, 1), delta)

    def _event(self, turns: Participation, is_replaced: bool) -> Any:
        """Without a type, it holds for any number of entries."""
        if self.noise_multiplier == 0:
            return library().GaussianDpEvent(0.0)
        sizes = _ALL_SIZES if turns.value_type is None else [self._size(turns.value_type)]
        clients = turns.min_cohort or int(self.expected_clients_per_round)
        curves = [divergences(self.mechanism, self._grid(n), clients, is_replaced) for n in sizes]
        visit = event_class()(self.mechanism, tuple(np.max(curves, axis=0)))
        return library().SelfComposedDpEvent(visit, turns.max_participations)

    def upload_bits(self, value_type: Any, weight_type: Any = None) -> int:
        size = self._size(check_value_type(value_type))
        return size * int(self.bits) + _VOTE_BITS * bool(self.auto_l2_clip) + 1

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        value_type, *_ = input_types(self, value_type, weight_type)
        check_floating(value_type, type(self).__name__)
        noisy_mean = _NoisyMean(dict(vars(self)), self._grid(self._size(value_type)))

        def flatten(value: ArrayTree) -> Array:
            return jnp.float32(ravel_pytree(value)[0])

        def unflatten(vector: Array) -> ArrayTree:
            like, unravel = ravel_pytree(fc.constant(0, value_type))
            return unravel(vector.astype(like.dtype))

        def step(process: fc.AggregationProcess, state: fc.Value, value: fc.Value) -> Output:
            state, mean, measured = process.next(state, fc.federated_map(flatten, value))
            return Output(state, fc.federated_map(unflatten, mean), measured[self.rotation_type])

        rotated = _ROTATIONS[self.rotation_type](noisy_mean, seed=self.seed)
        vector = fc.TensorType(jnp.float32, [sum(map(size_of, tensors(value_type)))])
        return wrap(rotated, step, inner_type=lambda _: vector).create(value_type)

    def _size(self, value_type: fc.Type) -> int:
        """The entries after the rotation."""
        size = sum(map(size_of, tensors(check_known_sizes(value_type, type(self).__name__))))
        check_integer("the number of entries", size, 1, _ALL_SIZES[-1])
        return _ROTATIONS[self.rotation_type]()._padded_size(size)

    def _grid(self, size: int) -> Grid:
        # A sweep traces these. The accountant never does, and needs float64.
        is_traced = _is_traced(self.noise_multiplier, self.clip, self.beta, self.max_scale)
        xp: Any = jnp if is_traced else np
        clients = int(self.expected_clients_per_round)
        multiplier = xp.asarray(self.noise_multiplier, float)
        count_stddev = _COUNT_STDDEV_A_CLIENT * clients
        if self.auto_l2_clip:  # The votes leave this for the values (Andrew et al., 2021).
            multiplier = multiplier / xp.sqrt(1 - (multiplier / (2 * count_stddev)) ** 2)
        # The modulus spans so many deviations of the sum, if all clients send the same.
        room = math.sqrt(4 ** int(self.bits) - clients * _DEVIATIONS**2) / (2 * _DEVIATIONS)
        clip = xp.minimum(room / xp.sqrt(clients**2 / size + multiplier**2), 2**_MOST_BITS)
        if self.max_scale is not None:
            clip = xp.minimum(clip, xp.asarray(self.max_scale, float) * self.clip)
        # As in Kairouz et al. (2021). The second bound is infinite for a `beta` of 0.
        with np.errstate(divide="ignore"):
            spread = xp.sqrt(-2 * xp.log(xp.asarray(self.beta, float))) * (clip + size**0.5 / 2)
        rounded_norm = xp.minimum(clip + size**0.5, xp.sqrt(clip**2 + size / 4 + spread))
        vote = xp.maximum(multiplier * clip / (2 * count_stddev), 1) if self.auto_l2_clip else 0
        return Grid(size, clip, rounded_norm, multiplier * clip / math.sqrt(clients), vote)


def _is_traced(*settings: Any) -> bool:
    return any(isinstance(setting, jax.core.Tracer) for setting in settings)


@dataclasses.dataclass(frozen=True)
class _NoisyMean(AggregationFactory):
    """The part of `DistributedFactory` between the rotation and its inverse."""

    settings: dict[str, Any]
    grid: Grid

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        grid, settings = self.grid, self.settings
        sample, is_adaptive = _SAMPLERS[settings["mechanism"]], settings["auto_l2_clip"]
        moduli = [2 ** int(settings["bits"]), *[2**_VOTE_BITS] * bool(is_adaptive)]

        def initialize() -> Any:
            clip = fc.federated_value(jnp.float32(settings["clip"]), fc.SERVER)
            return OrderedDict(clip=clip, key=server_key(settings["seed"], "distributed"))

        def scale_for(clip: Array) -> Array:
            return jnp.float32(grid.clip * _MARGIN) / clip

        def encode(vector: Array, clip: Array, key: Array) -> list[Array]:
            rounding_key, noise_key = jax.random.split(key)
            vector, norm, is_over = clip_by_l2_norm(vector, clip)
            scaled = vector / clip * jnp.float32(grid.clip * _MARGIN)
            integers = _round_within(scaled, jnp.float32(grid.rounded_norm), rounding_key)
            # Zeros abstain. Otherwise the vote would differ from theirs by twice what is accounted.
            vote = jnp.where(is_over, -1, jnp.int32(norm > 0)) * jnp.int32(grid.vote)
            noise = sample(noise_key, grid.size + 1, grid.stddev)
            sent = integers + noise[1:], vote + noise[0]
            return [x % modulus for x, modulus in zip(sent, moduli, strict=False)]

        def decode(totals: list[Array], count: Array, clip: Array) -> tuple[Array, Array]:
            total, *votes = ((x + m // 2) % m - m // 2 for x, m in zip(totals, moduli, strict=True))
            divisor = jnp.float32(jnp.maximum(count, 1))
            mean = jnp.float32(total) / jnp.float32(grid.clip * _MARGIN) * clip / divisor
            if is_adaptive:
                share = share_from_votes(votes[0] / (2 * jnp.int32(grid.vote)), divisor)
                clip = move_estimate(clip, share, _QUANTILE, _LEARNING_RATE)
            return mean, clip

        def step(state: fc.Value, value: fc.Value) -> Output:
            next_key, key = split_key(state.key)
            inputs = value, fc.federated_broadcast(state.clip), fc.federated_split_key(key)
            totals = fc.federated_secure_modular_sum(fc.federated_map(encode, inputs), moduli)
            count = fc.federated_secure_sum_bitwidth(fc.federated_value(1, fc.CLIENTS), 1)
            mean, clip = fc.federated_map(decode, (totals, count, state.clip))
            measured = OrderedDict(
                l2_clip=state.clip,
                scale_factor=fc.federated_map(scale_for, state.clip),
                actual_num_clients=count,
            )
            return Output(OrderedDict(clip=clip, key=next_key), mean, measured)

        return build_process(initialize, step, input_types(self, value_type, weight_type))


def _round_within(vector: Array, bound: Array, key: Array) -> Array:
    """Rounds at random until the norm is within `bound`, or at last rounds towards zero."""

    def fits(integers: Array) -> Array:
        return jnp.sum(jnp.square(integers)) <= _MARGIN * bound**2

    def again(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        integers = round_randomly(vector, jax.random.fold_in(key, carry[0]))
        return carry[0] + 1, fits(integers), integers

    def goes_on(carry: tuple[Array, ...]) -> Array:
        return (carry[0] < _MOST_ROUNDINGS) & ~carry[1]

    first: tuple[Any, ...] = 0, False, vector
    _, is_within, integers = jax.lax.while_loop(goes_on, again, first)
    return jnp.where(is_within, integers, jnp.trunc(vector)).astype(jnp.int32)
