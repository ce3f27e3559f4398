"""From noise to epsilon and back, for a stack of factories or before there is one."""

import copy
import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, Literal, Self

import fedjax_core as fc
from fedjax_core._util._checks import (
    check_above_zero,
    check_at_least_zero,
    check_count,
    check_integer,
)

from .._events import Method, Sampling, describe_noise, epsilon_of, library, undominated
from .._factory import AggregationFactory, accounted_releases, check_is_factory
from .._turns import Turns, analysis_of
from ._gaussian import DifferentiallyPrivateFactory, noise_scale
from ._strategy import Strategy

AnalysisKind = Literal["poisson", "fixed", "cyclic"]

_MOST_MULTIPLIER = 50_000
_TOLERANCE = 1e-4


class PrivacyAccountant:
    """Accounts for all the results of `aggregator`, over rounds whose clients come as stated.

    It reads the graph of a round, in which every path from the clients to the result or the state
    must pass through a mechanism. Otherwise it raises a `ValueError` with the reason. If clients
    keep a state of their own, `"fixed"` sampling earns no credit, and their visits count.

    In a loop of your own, the sampling that you state must be the one that you run. If a wrapper
    declares `per_client=True` and cannot be traced for a vector, its word is taken. To check the
    real thing, give a process, such as `factory.create(value_type)`.

    Each use of a mechanism is paid for. Gaussian mechanisms on one cohort count as a single query.
    Mechanisms of other kinds that share a Poisson sample get no credit for the sampling.

    The graph does not show the inside of a `federated_map`, so each of its outputs counts as
    depending on all its inputs. Compute exact metrics in other calls than the state. Inside such a
    call, it is up to you to keep a mechanism's new state and to leave its key alone.

    Args:
      aggregator: A factory, which is traced for a vector of float32. Or a process whose `next` has
        its types: an aggregation process, or any that gives `(state, metrics)`.
      sampling_rate: The chance that a given client is in a given round.
      sampling: `"poisson"` if each client joins on its own; `"fixed"` for cohorts of one size,
        drawn without replacement. Under `"cyclic"`, `min_separation` fixed groups take turns, and
        each client of a round's group joins on its own with the chance `sampling_rate`.
      population: The number of clients, which `"fixed"` needs.
      method: `"pld"` or `"rdp"`. By default PLD, which is tighter, wherever it applies: that is,
        but for fixed-size samples, a delta below 1e-12 and very long runs.
      min_separation: The least that one client's rounds differ by, so 1 allows every round. With
        this or the next, or with correlated noise, only `"cyclic"` sampling earns credit.
      max_participations: The most rounds of one client. By default, as many as fit.
    """

    def __init__(
        self,
        aggregator: AggregationFactory | fc.IterativeProcess,
        *,
        sampling_rate: float = 1.0,
        sampling: AnalysisKind = "poisson",
        population: int | None = None,
        method: Method | None = None,
        min_separation: int | None = None,
        max_participations: int | None = None,
    ) -> None:
        if not isinstance(getattr(aggregator, "next", None), fc.Computation):
            check_is_factory("aggregator", aggregator)
        releases = accounted_releases(aggregator)
        self._mechanisms, self._unprotected = releases.mechanisms(), releases.unprotected()
        self._example_mechanism, self._is_keyed = releases.example_mechanism(), releases.is_keyed()
        if self._example_mechanism is not None:
            # Its noise is added before the server sees anything, so only the visits count.
            self._mechanisms, min_separation = [], min_separation or 1
        if releases.has_local_state and sampling == "fixed" and sampling_rate < 1:
            # In cohorts of one size, what the others remember can reveal when a client took part.
            min_separation = min_separation or 1
        self._has_local_state = releases.has_local_state
        given = sampling_rate, sampling, population, min_separation, max_participations
        self._sampling = analysis_of(self._mechanisms, *given, releases.value_types())
        self._sampling.check_method(method)
        self._asked_method = method
        self._clients: list[tuple[int, int | None]] | None = None

    def event(self, rounds: int) -> Any:
        """The `dp_accounting.DpEvent` of so many rounds. It holds under `neighbours`."""
        event, *others = undominated(self._worst_events(rounds))
        if others:
            raise ValueError("These clients have different events. Give `for_clients` just one.")
        return event

    def epsilon(self, rounds: int, delta: float) -> float:
        """An upper bound on epsilon after so many rounds. Without noise it is infinite.

        A noise multiplier below 0.001 counts as no noise. A PLD is rounded pessimistically, on a
        grid of 1e-4 or, where the privacy loss is large, on a coarser one.
        """
        events = undominated(self._worst_events(rounds))
        return max(epsilon_of(event, delta, self._asked_method) for event in events)

    @property
    def counts_visits(self) -> bool:
        """Whether it takes no credit for sampling, and goes by how often clients take part.

        A run then accounts for the participation that happened, by `for_clients`.
        """
        return isinstance(self._sampling, Turns) and self._sampling.sampling_rate == 1

    @property
    def unit(self) -> Literal["client", "example"]:
        """What its epsilon protects."""
        return "client" if self._example_mechanism is None else "example"

    def for_clients(
        self,
        visits: Iterable[int],
        sizes: Iterable[int] | None = None,
        *,
        min_separation: int = 1,
        min_cohort: int | None = None,
    ) -> Self:
        """The accountant of clients whose participation is known. Its epsilon is their largest.

        It needs `counts_visits`, and turns that were chosen without a look at the data.

        Args:
          visits: For each client, the rounds in which it took part.
          sizes: For each client, its examples. They are needed if the `unit` is the example.
          min_separation: The least that any client's rounds differed by.
          min_cohort: The fewest clients of a round that had any, for noise that clients share out.
        """
        if not (self.counts_visits and isinstance(self._sampling, Turns)):
            raise ValueError(
                f"The epsilon of {self._sampling} does not go by the visits, which must stay "
                "secret. For one that does, give the accountant `min_separation`."
            )
        check_count(min_separation=min_separation)
        counts = [check_integer("visits", count, 0, None) for count in visits]
        examples: list[Any] = [None] * len(counts)
        if sizes is not None and self.unit == "example":
            examples = [check_integer("sizes", size, 0, None) for size in sizes]
        if not counts or len(examples) != len(counts):
            raise ValueError(
                "`visits` and `sizes` need one number for each client, of one or more."
            )
        known = copy.copy(self)
        known._clients = list(zip(counts, examples, strict=True))
        known._sampling = dataclasses.replace(
            self._sampling,
            min_separation=int(min_separation),
            max_participations=max(counts),
            min_cohort=min_cohort,
        )
        return known

    def epsilon_by_client(self, rounds: int, delta: float) -> list[float]:
        """The epsilon of each client that `for_clients` was given."""
        if self._clients is None:
            raise ValueError("This accountant knows no clients. Call `for_clients` first.")
        found = {
            client: epsilon_of(self._event_of(*client, rounds), delta, self._asked_method)
            # By size, since clients of one size share most of the work.
            for client in sorted(set(self._clients), key=lambda client: client[::-1])
        }
        # The largest is a bound for all, which the rounding of another's may pass.
        largest = self.epsilon(rounds, delta)
        return [min(found[client], largest) for client in self._clients]

    def _worst_events(self, rounds: int) -> list[Any]:
        if self._clients is None and self.unit == "client":
            return [self._sampling.event_of(self._mechanisms, rounds)]
        most = {size: visits for visits, size in sorted(self._clients or [(1, None)])}
        return [self._event_of(visits, size, rounds) for size, visits in most.items()]

    def _event_of(self, visits: int, size: int | None, rounds: int) -> Any:
        if visits == 0 or size == 0:
            return library().NoOpDpEvent()
        if self._example_mechanism is None:
            assert isinstance(self._sampling, Turns)
            own = dataclasses.replace(self._sampling, max_participations=visits)
            return own.event_of(self._mechanisms, rounds)
        if size is None:
            raise ValueError(
                "The epsilon of an example depends on its client's size and visits. Give both to "
                "`for_clients`."
            )
        return self._example_mechanism.example_event(size, min(visits, rounds))

    @property
    def method(self) -> Method:
        """`"rdp"`, which is quick for any number of rounds, or `"pld"` if that is tried first."""
        return self._asked_method or ("rdp" if self._sampling.replaces_clients else "pld")

    @property
    def neighbours(self) -> str:
        """How two populations differ, in words such as `"add or remove one client"`."""
        if self.unit == "example":
            return "add or remove one example"
        if isinstance(self._sampling, Turns):
            return "zero out one client"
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
        if isinstance(real, Turns):
            raise ValueError(
                "A hypothetical epsilon needs independent noise and Poisson or fixed-size samples. "
                "Plan any other deployment with aggregators.epsilon."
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
        names = " and ".join(dict.fromkeys(map(_described, self._mechanisms)))
        if self.unit == "example":
            noise = f"for each example, as declared by {self._example_mechanism}"
        elif isinstance(self._sampling, Turns):
            noise = f"as declared by {names}"
        else:
            noise = f"{describe_noise(self.event(1), self._sampling)}, as declared by {names}"
        if not self._is_keyed:
            noise += ", which has no typed key, so that no seed or secret key decides its noise"
        if self._has_local_state and self.unit == "client":
            noise += "; what a client keeps for itself has no noise, and is not covered"
        has_fallback = self._asked_method is None and self.method == "pld"
        return (
            f"{noise}; {self._sampling}; neighbours {self.neighbours}; "
            f"by {self.method.upper()}{', or RDP where that has no answer' * has_fallback}"
        )

    def __repr__(self) -> str:
        return f"PrivacyAccountant({self})"


def _described(mechanism: AggregationFactory) -> str:
    name = type(mechanism).__name__
    if isinstance(mechanism, DifferentiallyPrivateFactory) and mechanism.strategy is not None:
        return f"{name} with a {type(mechanism.strategy).__name__} strategy"
    return name


def _noise_scale(mechanism: AggregationFactory) -> float:
    if isinstance(mechanism, DifferentiallyPrivateFactory):
        return float(noise_scale(mechanism))
    return 1.0


def epsilon(
    *,
    noise_multiplier: float,
    sampling_rate: float = 1.0,
    rounds: int,
    delta: float,
    sampling: AnalysisKind = "poisson",
    population: int | None = None,
    method: Method | None = None,
    strategy: Strategy | None = None,
    min_separation: int | None = None,
    max_participations: int | None = None,
) -> float:
    """An upper bound on the epsilon of a `DifferentiallyPrivateFactory`, for one client's data.

    Args:
      noise_multiplier: As the factory takes it.
      sampling_rate: The chance that a given client is in a given round.
      rounds: How many rounds are released, at most 10**12.
      delta: Above 0 and below 1; usually well below one over the population.
      sampling: `"poisson"`, `"fixed"` or `"cyclic"`, as in `PrivacyAccountant`.
      population: The number of clients, which `"fixed"` needs.
      method: `"pld"` or `"rdp"`. By default PLD, but for fixed-size samples, a delta
        below 1e-12 and very long runs.
      strategy: That of correlated noise. By default the noise is independent.
      min_separation: The least that one client's rounds differ by, as in `PrivacyAccountant`.
      max_participations: The most rounds of one client, as in `PrivacyAccountant`.
    """
    check_at_least_zero(noise_multiplier=noise_multiplier)
    if strategy is None:
        mechanism = DifferentiallyPrivateFactory.gaussian_fixed(noise_multiplier, 1, 1)
    else:
        mechanism = DifferentiallyPrivateFactory.correlated(strategy, noise_multiplier, 1, 1)
    analysis = analysis_of(
        [mechanism], sampling_rate, sampling, population, min_separation, max_participations
    )
    analysis.check_method(method)
    return epsilon_of(analysis.event_of([mechanism], rounds), delta, method)


_spent = epsilon


def calibrate_noise(
    *,
    epsilon: float,
    sampling_rate: float = 1.0,
    rounds: int,
    delta: float,
    sampling: AnalysisKind = "poisson",
    population: int | None = None,
    method: Method | None = None,
    strategy: Strategy | None = None,
    min_separation: int | None = None,
    max_participations: int | None = None,
) -> float:
    """The least noise multiplier, to about 0.01%, whose epsilon is at most `epsilon`.

    The other arguments are those of `aggregators.epsilon`. It is for the Gaussian mechanism alone,
    and leaves no budget for a noisy bound around that.
    """
    check_above_zero(epsilon=epsilon)
    check_count(rounds=rounds)
    enough = []

    @functools.cache
    def excess(log_multiplier: float) -> float:
        multiplier = math.exp(log_multiplier)
        spent = _spent(
            noise_multiplier=multiplier,
            sampling_rate=sampling_rate,
            rounds=rounds,
            delta=delta,
            sampling=sampling,
            population=population,
            method=method,
            strategy=strategy,
            min_separation=min_separation,
            max_participations=max_participations,
        )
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

    from scipy import optimize  # dp-accounting has loaded it.

    # The root may lie on either side of the budget, but one end of its last bracket is within it.
    optimize.brentq(excess, near, far, xtol=_TOLERANCE)
    return min(enough)
