"""From noise to epsilon and back, for a stack of factories or before there is one."""

import copy
import dataclasses
import functools
import math
from typing import Any, Self

import fedjax_core as fc
from fedjax_core._util._checks import check_above_zero, check_at_least_zero, check_count

from .._events import Method, Sampling, SamplingKind, describe_noise, epsilon_of
from .._factory import AggregationFactory, accounted_releases, check_is_factory
from ._gaussian import DifferentiallyPrivateFactory, noise_scale

_MOST_MULTIPLIER = 50_000
_TOLERANCE = 1e-4


class PrivacyAccountant:
    """Accounts for all the results of `aggregator`, over rounds of freshly sampled clients.

    It reads the graph of a round, in which every path from the clients to the result or the state
    must pass through a mechanism. Otherwise it raises a `ValueError` with the reason.

    Args:
      aggregator: A factory, which is traced for a vector of float32. Or a process whose `next` has
        its types: an aggregation process, or any that gives `(state, metrics)`.
      sampling_rate: The chance that a given client is in a given round.
      sampling: `"poisson"` if each client joins on its own; `"fixed"` for cohorts of one size,
        drawn without replacement.
      population: The number of clients, which `"fixed"` needs.
      method: `"pld"` or `"rdp"`. By default PLD, which is tighter, wherever it applies: that is,
        but for fixed-size samples, a delta below 1e-12 and very long runs.
    """

    def __init__(
        self,
        aggregator: AggregationFactory | fc.IterativeProcess,
        *,
        sampling_rate: float,
        sampling: SamplingKind = "poisson",
        population: int | None = None,
        method: Method | None = None,
    ) -> None:
        if not isinstance(getattr(aggregator, "next", None), fc.Computation):
            check_is_factory("aggregator", aggregator)
        releases = accounted_releases(aggregator)
        self._mechanisms, self._unprotected = releases.mechanisms(), releases.unprotected()
        self._sampling, self._asked_method = Sampling(sampling_rate, sampling, population), method
        self._sampling.check_method(method)

    def event(self, rounds: int) -> Any:
        """The `dp_accounting.DpEvent` of so many rounds. It holds under `neighbours`."""
        return self._sampling.event_of(self._mechanisms, rounds)

    def epsilon(self, rounds: int, delta: float) -> float:
        """An upper bound on epsilon after so many rounds. Without noise it is infinite."""
        return epsilon_of(self.event(rounds), delta, self._asked_method)

    @property
    def method(self) -> Method:
        """`"rdp"`, which is quick for any number of rounds, or `"pld"` if that is tried first."""
        return self._asked_method or ("rdp" if self._sampling.replaces_clients else "pld")

    @property
    def neighbours(self) -> str:
        """How two populations differ: `"add or remove one client"` or `"replace one client"`."""
        return f"{'replace' if self._sampling.replaces_clients else 'add or remove'} one client"

    @property
    def unprotected(self) -> tuple[str, ...]:
        """The names of the measurements that have no noise, and that epsilon does not cover."""
        return self._unprotected

    def hypothetical(self, population: int) -> Self:
        """The accountant of the deployment that `noise_cohort_size` imitates, which did not run.

        Its cohorts are larger by the factor by which the noise was cut, and are sampled in the
        same way from `population` clients.
        """
        check_count(population=population)
        real, scales = self._sampling, {_noise_scale(x) for x in self._mechanisms} - {1.0}
        if len(scales) != 1:
            raise ValueError(
                "A hypothetical epsilon needs a private factory whose `noise_cohort_size` is above "
                "its `clients_per_round`, by one factor if there are several."
            )
        if real.population is None:
            raise ValueError("A hypothetical epsilon needs the accountant's own `population`.")
        cohort = round(real.sampling_rate * real.population / scales.pop())
        if cohort > population:
            raise ValueError(
                f"The noise is as for cohorts of {cohort}, which a hypothetical population of "
                f"{population} cannot fill."
            )
        deployed = copy.copy(self)
        deployed._sampling = Sampling(cohort / population, real.sampling, population)
        deployed._mechanisms = [
            dataclasses.replace(x, clients_per_round=x.noise_cohort_size)
            if _noise_scale(x) < 1
            else x
            for x in self._mechanisms
        ]
        return deployed

    def __str__(self) -> str:
        names = " and ".join(dict.fromkeys(type(x).__name__ for x in self._mechanisms))
        has_fallback = self._asked_method is None and self.method == "pld"
        return (
            f"{describe_noise(self.event(1), self._sampling)}, as declared by {names}; "
            f"{self._sampling}; neighbours {self.neighbours}; "
            f"by {self.method.upper()}{', or RDP where that has no answer' * has_fallback}"
        )

    def __repr__(self) -> str:
        return f"PrivacyAccountant({self})"


def _noise_scale(mechanism: AggregationFactory) -> float:
    if isinstance(mechanism, DifferentiallyPrivateFactory):
        return float(noise_scale(mechanism))
    return 1.0


def epsilon(
    *,
    noise_multiplier: float,
    sampling_rate: float,
    rounds: int,
    delta: float,
    sampling: SamplingKind = "poisson",
    population: int | None = None,
    method: Method | None = None,
) -> float:
    """An upper bound on the epsilon of a `DifferentiallyPrivateFactory`, for one client's data.

    Args:
      noise_multiplier: As the factory takes it.
      sampling_rate: The chance that a given client is in a given round.
      rounds: How many rounds are released, at most 10**12.
      delta: Above 0 and below 1; usually well below one over the population.
      sampling: `"poisson"`, or `"fixed"` for cohorts of one size, as in `PrivacyAccountant`.
      population: The number of clients, which `"fixed"` needs.
      method: `"pld"` or `"rdp"`. By default PLD, but for fixed-size samples, a delta
        below 1e-12 and very long runs.
    """
    check_at_least_zero(noise_multiplier=noise_multiplier)
    cohorts = Sampling(sampling_rate, sampling, population)
    cohorts.check_method(method)
    return epsilon_of(cohorts.gaussian_event(noise_multiplier, rounds), delta, method)


def calibrate_noise(
    *,
    epsilon: float,
    sampling_rate: float,
    rounds: int,
    delta: float,
    sampling: SamplingKind = "poisson",
    population: int | None = None,
    method: Method | None = None,
) -> float:
    """The least noise multiplier, to about 0.01%, whose epsilon is at most `epsilon`.

    The other arguments are those of `aggregators.epsilon`.
    """
    check_above_zero(epsilon=epsilon)
    check_count(rounds=rounds)
    cohorts, enough = Sampling(sampling_rate, sampling, population), []
    cohorts.check_method(method)

    @functools.cache
    def excess(log_multiplier: float) -> float:
        multiplier = math.exp(log_multiplier)
        spent = epsilon_of(cohorts.gaussian_event(multiplier, rounds), delta, method)
        if spent <= epsilon:
            enough.append(multiplier)
        # On logarithmic axes the curve is nearly straight. It is cut off where it is not finite.
        return math.log(min(max(spent / epsilon, 1e-9), 1e9))

    is_short = excess(0.0) > 0
    near, far = 0.0, 0.7 if is_short else -0.7
    while (excess(far) > 0) == is_short:
        if math.exp(far) > _MOST_MULTIPLIER:
            raise ValueError(
                f"No noise multiplier up to {_MOST_MULTIPLIER:,} reaches epsilon {epsilon} at "
                f"delta {delta} in {rounds:,} rounds. Raise `epsilon` or `delta`, or run fewer."
            )
        near, far = far, 2 * far

    from scipy import optimize  # type: ignore[import-untyped]  # dp-accounting has loaded it.

    # The root may lie on either side of the budget, but one end of its last bracket is within it.
    optimize.brentq(excess, near, far, xtol=_TOLERANCE)
    return min(enough)
