"""The Gaussian mechanism over clipped values (McMahan et al., 2018; Andrew et al., 2021).

Its noise is independent in each round, or is correlated by a strategy.
"""

import dataclasses
import math
import warnings
from collections import OrderedDict
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import (
    check_above_zero,
    check_at_least_zero,
    check_between,
    check_float32,
    check_instance,
)
from fedjax_core._util._trees import widen

from .._events import Sampling, SamplingKind, library
from .._factory import (
    AggregationFactory,
    Output,
    bits_with_parts,
    build_process,
    call_text,
    check_is_factory,
    create_process,
    input_types,
    result_type,
)
from .._means import SUM, SumFactory
from .._norms import clip_by_l2_norm
from .._releases import no_epsilon
from .._settings import changed, check_seed, frozen, server_key
from .._turns import Participation
from .._value_types import cast_to, check_floating, check_value_type
from .._weights import report_equal_weights
from ._correlated import Estimate, correlated_process
from ._noise import normal_noise
from ._quantile import move_estimate, share_from_votes
from ._strategy import Strategy
from ._tree import Tree, leaf_number

# It must serve the callers of `dp_aggregator` too, which has no setting for the count.
_REMEDY = (
    "Use more clients or less noise, or build the aggregator with DifferentiallyPrivateFactory: "
    "gaussian_fixed has no count, and gaussian_adaptive takes a larger `clipped_count_stddev`."
)
_NOT_SET: Any = None


class _Adaptation(NamedTuple):
    target_quantile: float
    learning_rate: float
    count_stddev_was_given: bool


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class DifferentiallyPrivateFactory(AggregationFactory):
    """Clips each value, sums, adds Gaussian noise and divides by a fixed `clients_per_round`.

    Build it with `gaussian_fixed` or `gaussian_adaptive`, or for noise that is correlated over
    rounds with `correlated`, `tree_aggregation` or `tree_adaptive`. It is unweighted. A value that
    holds NaN or Inf becomes zeros. In a copy from `dataclasses.replace`, the noise follows the new
    settings. Half precision is clipped, summed and noised in float32.

    Without a seed, fresh entropy is drawn once, when a process is created. So every `initialize()`
    of that process starts the same noise, unless `fc.reseed` replaces the keys.

    Attributes:
      noise_multiplier: Of the whole mechanism: what the accountant is given.
      clients_per_round: The divisor, whatever the real number of clients.
      value_noise_multiplier: The deviation of the noise on the sum, over the clip. It follows
        from the other settings.
      clipped_count_stddev: The deviation of the noise on the count that moves an adaptive clip.
      noise_cohort_size: If it is set, both deviations are scaled by `clients_per_round` over this.
      strategy: How the noise is correlated over rounds, or `None`.
    """

    noise_multiplier: float
    clients_per_round: float
    value_noise_multiplier: float = _NOT_SET
    clipped_count_stddev: float | None
    noise_cohort_size: float | None
    _clip: float
    _adaptation: _Adaptation | None
    _seed: int | None
    # Tells a multiplier that `dataclasses.replace` carried over from one that was given.
    _derived_multiplier: float = _NOT_SET
    strategy: Strategy | None = None
    _summation: AggregationFactory | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, frozen(getattr(self, field.name)))
        _check_shared(
            self.noise_multiplier, self.clients_per_round, self.noise_cohort_size, self._seed
        )
        _check_count_noise(self.noise_multiplier, self.clipped_count_stddev, self._adaptation)
        if self.strategy is not None:
            # Only a tree has restarts, at which the clip can change.
            check_instance("strategy", self.strategy, Tree if self._adaptation else Strategy)
        object.__setattr__(self, "counts_visits", self.strategy is not None)
        given, derived = self.value_noise_multiplier, _value_multiplier(self)
        is_known = given is not _NOT_SET and not _is_traced(given, derived)
        if is_known and given != self._derived_multiplier and not math.isclose(given, derived):
            raise ValueError(
                f"`value_noise_multiplier` follows from `noise_multiplier`, and must be {derived}, "
                f"but got {given}. Change `noise_multiplier` alone."
            )
        object.__setattr__(self, "value_noise_multiplier", derived)
        object.__setattr__(self, "_derived_multiplier", derived)

    @classmethod
    def gaussian_fixed(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        clip: float,
        *,
        noise_cohort_size: float | None = None,
        seed: int | None = None,
    ) -> Self:
        """Clips to a fixed norm.

        Args:
          noise_multiplier: The deviation of the noise on the sum, over `clip`.
          clients_per_round: The expected number of clients, by which the sum is divided.
          clip: The largest L2 norm, over all leaves, of one client's value.
          noise_cohort_size: Gives the mean only the noise that a cohort of this larger size would
            have. It predicts a deployment's accuracy; the run itself is far less private.
          seed: Fixes the noise. By default it comes from fresh entropy.
        """
        check_above_zero(clip=clip)
        check_float32(clip=clip)
        return cls(
            noise_multiplier=noise_multiplier,
            clients_per_round=clients_per_round,
            clipped_count_stddev=None,
            noise_cohort_size=noise_cohort_size,
            _clip=clip,
            _adaptation=None,
            _seed=seed,
        )

    @classmethod
    def gaussian_adaptive(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        initial_l2_norm_clip: float = 0.1,
        target_unclipped_quantile: float = 0.5,
        learning_rate: float = 0.2,
        clipped_count_stddev: float | None = None,
        *,
        noise_cohort_size: float | None = None,
        seed: int | None = None,
    ) -> Self:
        """Clips to a privately estimated quantile of the norms. It measures the next round's clip.

        With the noise multiplier z and the count's deviation s, the sum gets the multiplier
        `(z**-2 - (2 * s)**-2)**-0.5`. The measurement is `dp_query_metrics/clip`.

        Args:
          noise_multiplier: For the sum and the count together. The sum gets a little more noise
            than under `gaussian_fixed`, so that both have the same epsilon.
          clients_per_round: The expected number of clients, by which the sum is divided.
          initial_l2_norm_clip: The first round's clip.
          target_unclipped_quantile: The share of clients that the clip should leave alone.
          learning_rate: How fast the logarithm of the clip moves.
          clipped_count_stddev: The deviation of the noise on the count. It must be above
            `noise_multiplier / 2`. By default it is a twentieth of the cohort, or 0 without noise.
          noise_cohort_size: As in `gaussian_fixed`.
          seed: Fixes the noise. By default it comes from fresh entropy.
        """
        _check_shared(noise_multiplier, clients_per_round, noise_cohort_size, seed)
        check_above_zero(initial_l2_norm_clip=initial_l2_norm_clip)
        check_float32(initial_l2_norm_clip=initial_l2_norm_clip)
        check_between(0, 1, "[]", target_unclipped_quantile=target_unclipped_quantile)
        check_at_least_zero(learning_rate=learning_rate)
        cohort = clients_per_round if noise_cohort_size is None else noise_cohort_size
        count_stddev = clipped_count_stddev
        if count_stddev is None:
            count_stddev = cohort / 20 * (noise_multiplier > 0)
        return cls(
            noise_multiplier=noise_multiplier,
            clients_per_round=clients_per_round,
            clipped_count_stddev=count_stddev,
            noise_cohort_size=noise_cohort_size,
            _clip=initial_l2_norm_clip,
            _adaptation=_Adaptation(
                target_unclipped_quantile, learning_rate, clipped_count_stddev is not None
            ),
            _seed=seed,
        )

    @classmethod
    def correlated(
        cls,
        strategy: Strategy,
        noise_multiplier: float,
        clients_per_round: float,
        clip: float,
        *,
        seed: int | None = None,
    ) -> Self:
        """Clips to a fixed norm, and adds noise that largely cancels over rounds (DP-FTRL).

        Args:
          strategy: Such as `privacy.Tree()` or `privacy.BLT.optimized(...)`.
          noise_multiplier: The deviation of the strategy's independent noise z, over `clip`.
          clients_per_round: The expected number of clients, by which the sum is divided.
          clip: The largest L2 norm, over all leaves, of one client's value.
          seed: Fixes the noise. By default it comes from fresh entropy.
        """
        check_instance("strategy", strategy, Strategy)
        plain = cls.gaussian_fixed(noise_multiplier, clients_per_round, clip, seed=seed)
        return dataclasses.replace(plain, strategy=strategy)

    @classmethod
    def tree_aggregation(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        l2_norm_clip: float,
        record_specs: Any = None,
        noise_seed: int | None = None,
        use_efficient: bool = True,
        record_aggregation_factory: AggregationFactory | None = None,
    ) -> Self:
        """`correlated` with `privacy.Tree(use_efficient)`, under TFF's names.

        Args:
          noise_multiplier: The deviation of the noise at each node, over `l2_norm_clip`.
          clients_per_round: The expected number of clients, by which the sum is divided.
          l2_norm_clip: The largest L2 norm, over all leaves, of one client's value.
          record_specs: It is not needed, since `create` gets the value's type.
          noise_seed: Fixes the noise. By default it comes from fresh entropy.
          use_efficient: Whether to use Honaker's estimator, which has less error.
          record_aggregation_factory: An unweighted factory that sums the clipped values. Only the
            default, `SumFactory()`, is known to keep the sensitivity, and so has an epsilon.
        """
        check_above_zero(l2_norm_clip=l2_norm_clip)
        summation = record_aggregation_factory
        if summation is not None:
            check_is_factory("record_aggregation_factory", summation, unweighted=True)
        plain = cls.correlated(
            Tree(use_efficient), noise_multiplier, clients_per_round, l2_norm_clip, seed=noise_seed
        )
        is_plain = summation is None or type(summation) is SumFactory
        return plain if is_plain else dataclasses.replace(plain, _summation=summation)

    @classmethod
    def tree_adaptive(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        record_specs: Any = None,
        initial_l2_norm_clip: float = 0.1,
        restart_warmup: int | None = 128,
        restart_frequency: int = 1024,
        target_unclipped_quantile: float = 0.5,
        clip_learning_rate: float = 0.2,
        clipped_count_stddev: float | None = None,
        noise_seed: int | None = None,
    ) -> Self:
        """Tree noise, with a clip that takes up a private quantile of the norms at each restart.

        It measures the next round's `current_clip`, and the quantile's `estimate_clip`. The names
        are TFF's, and the other arguments are as in `gaussian_adaptive` and `tree_aggregation`.

        Args:
          restart_warmup: The rounds of the first tree. They are at most `restart_frequency`.
          restart_frequency: The rounds of each later tree.
          clip_learning_rate: How fast the logarithm of the estimate moves.
        """
        check_at_least_zero(clip_learning_rate=clip_learning_rate)
        tree = Tree(restart_frequency=restart_frequency, restart_warmup=restart_warmup)
        rule = initial_l2_norm_clip, target_unclipped_quantile, clip_learning_rate
        plain = cls.gaussian_adaptive(
            noise_multiplier, clients_per_round, *rule, clipped_count_stddev, seed=noise_seed
        )
        return dataclasses.replace(plain, strategy=tree)

    @property
    def is_private(self) -> bool:
        return True

    def privacy_event(
        self,
        rounds: int,
        *,
        sampling_rate: float,
        sampling: SamplingKind = "poisson",
        population: int | None = None,
    ) -> Any:
        cohorts = Sampling(sampling_rate, sampling, population)
        if self.strategy is None or rounds == 0:
            return cohorts.gaussian_event(self._real_multiplier(), rounds)
        # Nothing keeps a client out of any round, and a replaced one moves the sum twice as far.
        sensitivity = self.strategy.sensitivity(rounds) * (2 if cohorts.replaces_clients else 1)
        return library().GaussianDpEvent(self._real_multiplier() / sensitivity)

    def participation_event(self, rounds: int, participation: Participation) -> Any:
        if (strategy := self.strategy) is None:
            return super().participation_event(rounds, participation)
        multiplier, rate = self._real_multiplier(), participation.sampling_rate
        separation, turns = participation.min_separation, participation.max_participations
        if rate < 1 and strategy.bands <= separation:
            # No two turns reach the same release, so each is a sampled Gaussian query of its own
            # (Choquette-Choo et al., 2023).
            one_turn = multiplier / strategy.sensitivity(rounds, separation, 1)
            return Sampling(rate, "poisson", None).gaussian_event(one_turn, turns)
        sensitivity = strategy.sensitivity(rounds, separation, turns)
        return library().GaussianDpEvent(multiplier / sensitivity)

    def _real_multiplier(self) -> float:
        if self._summation is not None:
            raise no_epsilon(
                f"its `record_aggregation_factory`, {self._summation!r}, is not known to give the "
                "exact sum and to keep nothing else of the values. Leave it out."
            )
        return float(self.noise_multiplier) * float(noise_scale(self))

    def upload_bits(self, value_type: Any, weight_type: Any = None) -> int:
        declared = check_value_type(value_type)
        wide = result_type(widen, declared)
        if self._summation is not None:
            return bits_with_parts(self, declared, weight_type, [(self._summation, wide, None)])
        bits = super().upload_bits(value_type, weight_type)
        return bits - SUM.upload_bits(wide) + SUM.upload_bits(declared)

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        if weight_type is not None:
            raise TypeError(
                f"{self!r} takes no weights, because a heavy client would move the sum by more "
                "than the clip that the noise hides. Call create(value_type)."
            )
        types = input_types(self, value_type, None)
        check_floating(types[0], type(self).__name__)

        # The graph may be traced again later, so it reads no attribute.
        first_clip, seed, adaptation = self._clip, self._seed, self._adaptation
        divisor, scale = self.clients_per_round, noise_scale(self)
        multiplier, count_stddev = _value_multiplier(self), self.clipped_count_stddev

        def move(estimate: Array, noisy_votes: Array) -> Array:
            assert adaptation is not None
            share = share_from_votes(noisy_votes, divisor)
            return move_estimate(
                estimate, share, adaptation.target_quantile, adaptation.learning_rate
            )

        if (strategy := self.strategy) is not None:
            estimate = None
            if count_stddev is not None and isinstance(strategy, Tree):
                estimate = Estimate(
                    count_stddev * scale, move, lambda round: leaf_number(strategy, round) == 1
                )
            wide = result_type(widen, types[0])
            return correlated_process(
                types[0],
                create_process(self._summation or SUM, wide, population=population),
                strategy,
                multiplier=multiplier * scale,
                divisor=divisor,
                first_clip=first_clip,
                estimate=estimate,
                seed=seed,
            )

        def initialize() -> Any:
            clip = fc.federated_value(jnp.float32(first_clip), fc.SERVER)
            return OrderedDict(clip=clip, key=server_key(seed, "gaussian"))

        def clip_and_vote(value: ArrayTree, clip: Array) -> tuple[ArrayTree, Any]:
            # Widened first: rounding back to half precision could pass the clip.
            value, _, is_over = clip_by_l2_norm(widen(value), clip)
            return value, () if adaptation is None else 0.5 - jnp.float32(is_over)

        def release(state: Any, totals: tuple[ArrayTree, Array]) -> tuple[Any, ArrayTree]:
            (total, votes), clip = totals, state["clip"]
            key, noise_key = jax.random.split(state["key"])
            noise, count_noise = normal_noise(noise_key, totals)
            stddev = multiplier * scale * clip
            means = jax.tree.map(lambda x, n: (x + stddev * n) / divisor, total, noise)
            if count_stddev is not None:
                clip = move(clip, votes + count_stddev * scale * count_noise)
            return OrderedDict(clip=clip, key=key), cast_to(types[0], means)

        def step(state: fc.Value, value: fc.Value) -> Output:
            value = report_equal_weights(value)
            records = fc.federated_map(clip_and_vote, (value, fc.federated_broadcast(state.clip)))
            state, mean = fc.federated_map(release, (state, fc.federated_sum(records)))
            metrics = () if adaptation is None else OrderedDict(clip=state.clip)
            return Output(state, mean, OrderedDict(dp_query_metrics=metrics, dp=()))

        return build_process(initialize, step, types)

    def __repr__(self) -> str:
        name, shared = type(self).__name__, (self.noise_multiplier, self.clients_per_round)
        options = {"noise_cohort_size": self.noise_cohort_size, "seed": self._seed}
        tree_options = {"noise_cohort_size": self.noise_cohort_size, "noise_seed": self._seed}
        if self._summation is not None:
            tree_options |= changed(use_efficient=(self.strategy != Tree(False), True))
            summation = {"record_aggregation_factory": self._summation}
            return call_text(
                f"{name}.tree_aggregation", *shared, self._clip, **tree_options, **summation
            )
        if self._adaptation is None and self.strategy is not None:
            return call_text(f"{name}.correlated", self.strategy, *shared, self._clip, **options)
        if self._adaptation is None:
            return call_text(f"{name}.gaussian_fixed", *shared, self._clip, **options)
        quantile, rate, is_given = self._adaptation
        cohort = (
            self.clients_per_round if self.noise_cohort_size is None else self.noise_cohort_size
        )
        default_stddev = None if is_given else cohort / 20 * (self.noise_multiplier > 0)
        settings = changed(
            initial_l2_norm_clip=(self._clip, 0.1),
            target_unclipped_quantile=(quantile, 0.5),
            **{"clip_learning_rate" if self.strategy else "learning_rate": (rate, 0.2)},
            clipped_count_stddev=(self.clipped_count_stddev, default_stddev),
        )
        if isinstance(tree := self.strategy, Tree):
            settings |= changed(
                restart_warmup=(tree.restart_warmup or tree.restart_frequency, 128),
                restart_frequency=(tree.restart_frequency, 1024),
            )
            return call_text(f"{name}.tree_adaptive", *shared, **settings, **tree_options)
        return call_text(f"{name}.gaussian_adaptive", *shared, **settings, **options)


def noise_scale(factory: DifferentiallyPrivateFactory) -> float:
    """The part of the stated noise that is really added."""
    cohort = factory.noise_cohort_size
    return 1.0 if cohort is None else factory.clients_per_round / cohort


def _value_multiplier(factory: DifferentiallyPrivateFactory) -> float:
    """What the count leaves for the sum (Andrew et al., 2021, Theorem 1)."""
    multiplier, count_stddev = factory.noise_multiplier, factory.clipped_count_stddev
    if count_stddev is None:
        return multiplier
    # The count's deviation may be 0 only if the multiplier is, and then their ratio is 0.
    ratio = multiplier / (2 * count_stddev + (multiplier == 0))
    return multiplier / (1 - ratio**2) ** 0.5


def _check_shared(multiplier: float, clients: float, cohort: float | None, seed: Any) -> None:
    check_at_least_zero(noise_multiplier=multiplier)
    check_above_zero(clients_per_round=clients)
    check_seed(seed)
    if cohort is not None:
        check_above_zero(noise_cohort_size=cohort)
        if not _is_traced(clients, cohort) and cohort < clients:
            raise ValueError(
                f"`noise_cohort_size` must be at least `clients_per_round` ({clients}), "
                f"but got {cohort}."
            )


def _check_count_noise(multiplier: Any, count_stddev: Any, adaptation: _Adaptation | None) -> None:
    if adaptation is None:
        if count_stddev is not None:
            raise ValueError("A fixed clip has no `clipped_count_stddev`. Use gaussian_adaptive.")
        return
    check_at_least_zero(clipped_count_stddev=count_stddev)
    if not _is_traced(multiplier, count_stddev) and multiplier > 0:
        if multiplier >= 2 * count_stddev:
            raise ValueError(
                f"Adaptive clipping needs `noise_multiplier` ({multiplier}) to be below twice "
                f"`clipped_count_stddev` ({count_stddev}; by default a twentieth of the cohort): "
                f"otherwise the count alone spends the whole privacy budget. {_REMEDY}"
            )
        if multiplier >= 3**0.5 * count_stddev:
            warnings.warn(
                f"With `clipped_count_stddev` {count_stddev}, the count spends so much of the "
                f"privacy budget that the noise on the values at least doubles. {_REMEDY}",
                stacklevel=5,
            )


def _is_traced(*settings: Any) -> bool:
    return any(isinstance(setting, jax.core.Tracer) for setting in settings)
