"""A sampled Gaussian mechanism, as dp-accounting analyses it."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from fedjax_core._util._checks import check_between, check_count, check_integer

Sampling = Literal["poisson", "fixed"]
Method = Literal["pld", "rdp"]

_FINEST_GRID = 1e-4  # dp-accounting's default.
_COARSEST_GRID = 100.0
_MOST_POINTS = 200_000
_PAST_OVERFLOW = 750.0
# Below this one round's epsilon is above 100,000, and its distribution outgrows memory.
_LEAST_MULTIPLIER = 1e-3
# Each composition of PLDs gives up 1e-15 of the mass, which a smaller delta would notice.
_LEAST_PLD_DELTA = 1e-12
_MOST_STEPWISE_ROUNDS = 128


def _library() -> Any:
    try:
        return importlib.import_module("dp_accounting")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Privacy accounting needs dp-accounting. Run: pip install 'fedjax-core[privacy]'",
            name=error.name,
        ) from error


def _pld_epsilon(distribution: Any, delta: float) -> float:
    # The library's search overflows to Inf just where exp(-epsilon) is subnormal: 709 to 745.
    with np.errstate(over="ignore"):
        epsilon = float(distribution.get_epsilon_for_delta(delta))
    if math.isinf(epsilon) and distribution.get_delta_for_epsilon(_PAST_OVERFLOW) <= delta:
        return _PAST_OVERFLOW
    return epsilon


@dataclasses.dataclass(frozen=True)
class Analysis:
    """Rounds of Gaussian noise, `noise_multiplier` times the most that one client can send."""

    noise_multiplier: float
    sampling_rate: float
    sampling: Sampling
    population: int | None
    asked_method: Method | None

    def __post_init__(self) -> None:
        check_between(0, 1, "(]", sampling_rate=self.sampling_rate)
        if self.sampling not in ("poisson", "fixed"):
            raise ValueError(f"`sampling` must be 'poisson' or 'fixed', but got {self.sampling!r}.")
        if self.asked_method not in ("pld", "rdp", None):
            raise ValueError(f"`method` must be 'pld' or 'rdp', but got {self.asked_method!r}.")
        if self.population is not None:
            check_count(population=self.population)
        if self.sampling == "fixed":
            if self.population is None:
                raise ValueError("sampling='fixed' needs `population`, the number of clients.")
            cohort = self.sampling_rate * self.population
            if not math.isclose(cohort, round(cohort), rel_tol=1e-6):
                raise ValueError(
                    "sampling='fixed' needs a whole number of clients a round, but "
                    f"`sampling_rate` times `population` is {cohort}."
                )
        if self.asked_method == "pld" and self.replaces_clients:
            raise ValueError(
                "dp-accounting has no PLD analysis of fixed-size cohorts. "
                "Leave `method` out, or sample with 'poisson'."
            )

    @property
    def replaces_clients(self) -> bool:
        """Whether neighbours differ by a replaced client. A cohort of everyone is not a sample."""
        return self.sampling == "fixed" and self.sampling_rate < 1

    @property
    def method(self) -> str:
        """In words."""
        if self.asked_method is None and not self.replaces_clients:
            return "PLD, or RDP where that has no answer"
        return (self.asked_method or "rdp").upper()

    def event(self, rounds: int) -> Any:
        check_integer("rounds", rounds, 0, None)
        dp = _library()
        return (
            dp.SelfComposedDpEvent(self._round_event(), int(rounds)) if rounds else dp.NoOpDpEvent()
        )

    def epsilon(self, rounds: int, delta: float) -> float:
        check_integer("rounds", rounds, 0, None)
        check_between(0, 1, "()", delta=delta)
        if rounds == 0:
            return 0.0
        if self.noise_multiplier < _LEAST_MULTIPLIER:
            return math.inf
        if self.asked_method != "rdp" and not self.replaces_clients:
            if delta >= _LEAST_PLD_DELTA:
                epsilon = _pld_epsilon(self._pld(int(rounds)), float(delta))
                if math.isfinite(epsilon):
                    return epsilon
            if self.asked_method == "pld":
                raise ValueError(
                    f"PLD has no answer at delta {delta}: it cuts off the tails, and needs a delta "
                    f"of at least {_LEAST_PLD_DELTA}. Leave `method` out, or pass 'rdp'."
                )
        orders, divergences = self._round_rdp
        return float(_library().rdp.compute_epsilon(orders, rounds * divergences, float(delta))[0])

    def _pld(self, rounds: int) -> Any:
        if rounds > _MOST_STEPWISE_ROUNDS:
            return self._round_pld.self_compose(rounds)
        return self._stepwise_pld(rounds)

    @functools.cached_property
    def _stepwise_pld(self) -> Callable[[int], Any]:
        """Composes by binary digits: round after round, that is one cheap step each.

        The steps follow from the number alone, so a plan and a run agree to the last bit.
        """
        one_round = self._round_pld

        @functools.lru_cache(maxsize=16)
        def composed(rounds: int) -> Any:
            if rounds == 1:
                return one_round
            last = min(rounds & -rounds, rounds // 2)
            return composed(rounds - last).compose(composed(last))

        return composed

    def _gaussian(self) -> Any:
        # A replaced client moves the sum by up to twice the clip.
        sensitivity = 2 if self.replaces_clients else 1
        return _library().GaussianDpEvent(self.noise_multiplier / sensitivity)

    def _round_event(self) -> Any:
        dp, gaussian = _library(), self._gaussian()
        if self.replaces_clients and self.population is not None:
            cohort = round(self.sampling_rate * self.population)
            return dp.SampledWithoutReplacementDpEvent(self.population, cohort, gaussian)
        if self.sampling_rate == 1:
            return gaussian
        return dp.PoissonSampledDpEvent(float(self.sampling_rate), gaussian)

    @functools.cached_property
    def _round_rdp(self) -> tuple[Any, Any]:
        dp = _library()
        relation = "REPLACE_ONE" if self.replaces_clients else "ADD_OR_REMOVE_ONE"
        sampled, unsampled = (
            dp.rdp.RdpAccountant(neighboring_relation=dp.NeighboringRelation[relation]).compose(e)
            for e in (self._round_event(), self._gaussian())
        )
        # Sampling never costs privacy, but the bound for large fixed-size samples is loose. And a
        # divergence that rounding made negative would be read as an epsilon of 0.
        is_useful = (sampled.rdp >= 0) & (sampled.rdp < unsampled.rdp)
        return sampled.orders, np.where(is_useful, sampled.rdp, unsampled.rdp)

    @functools.cached_property
    def _round_pld(self) -> Any:
        return _library().pld.privacy_loss_distribution.from_gaussian_mechanism(
            self.noise_multiplier,
            pessimistic_estimate=True,
            sampling_prob=float(self.sampling_rate),
            value_discretization_interval=self._grid(),
        )

    def _grid(self) -> float:
        """About a hundredth of the spread of one round's loss. Any grid gives an upper bound."""
        rate, precision = float(self.sampling_rate), self.noise_multiplier**-2
        with_much_noise = rate**2 * math.expm1(min(precision, 100))
        with_little_noise = rate * (precision + precision**2 / 4)
        spread = math.sqrt(min(with_much_noise, with_little_noise))
        extent = precision / 2 + 10 / self.noise_multiplier
        return min(max(spread / 100, extent / _MOST_POINTS, _FINEST_GRID), _COARSEST_GRID)
