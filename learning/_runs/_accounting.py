"""The privacy that a run has spent, round by round."""

import bisect
import decimal
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

import fedjax_core as fc
from fedjax_core._util._text import printable
from fedjax_core.aggregators import PrivacyAccountant, private_mechanisms

from ._samplers import CohortSource
from ._visits import Extremes, VisitCounter

_COLUMNS = "epsilon", "hypothetical_epsilon"
_EXACT_ROUNDS = 128
# Later, a PLD is composed for round numbers with this many significant bits: 144, ... 256, 288.
_ROUND_BITS = 4
# The noise follows from keys of 64 bits, and a guess at one is right this often.
_LEAST_DELTA = 2.0**-64


class EpsilonTracker:
    """Gives the epsilon of each round, and the last round that the budget allows.

    It reads the graph of `process.next`, and raises a `ValueError` if no epsilon holds for it.
    `state` is the first state, or its shapes.

    Attributes:
      counts_visits: Whether epsilon follows from who took part, and so holds for this source alone.
      unit: What epsilon protects, a client or an example.
      last_round: The round that the run ends with. If visits count, `affordable` may end it sooner.
    """

    def __init__(
        self,
        process: Any,
        state: Any,
        source: CohortSource,
        rounds: int,
        delta: float,
        target_epsilon: float | None = None,
        hypothetical_population: int | None = None,
    ) -> None:
        source.is_accounted = True
        real = source.accountant(_typed(process, state, source.first_cohort()))
        self._accountants = {"epsilon": real}
        self.counts_visits, self.unit = real.counts_visits, real.unit
        if hypothetical_population is not None:
            self._accountants["hypothetical_epsilon"] = real.hypothetical(hypothetical_population)
        self._source, self._delta, self._target = source, delta, target_epsilon
        self._asked_rounds, self.last_round, self._was_stopped = rounds, rounds, False
        if self.counts_visits:
            sizes = source.data.sizes * (real.unit == "example")
            self._sizes, kinds = np.unique(sizes, return_inverse=True)
            self._counter = VisitCounter(source, kinds)
        self._known = functools.cache(self._computed)
        self._epsilon("epsilon", 1)  # A bad `delta` or a missing extra fails before any training.
        if delta < _LEAST_DELTA:
            raise ValueError(
                f"No epsilon holds at `delta` {delta}: the noise follows from a key of 64 bits, so "
                f"delta must be at least 2**-64, about {_LEAST_DELTA:.2g}."
            )
        population = hypothetical_population and int(hypothetical_population)
        self.settings = {"delta": float(delta), "hypothetical_population": population}
        if target_epsilon is not None:
            self.last_round = self._within(target_epsilon, rounds)

    def _epsilon(self, name: str, rounds: int, later: int | None = None) -> float:
        """After so many rounds, or a bound on that: the same visits, spread over `later` ones."""
        return self._known(name, later or rounds, self._extremes(rounds))

    def _extremes(self, rounds: int) -> Extremes | None:
        return self._counter.extremes(rounds) if self.counts_visits else None

    def _computed(self, name: str, rounds: int, extremes: Extremes | None) -> float:
        return self._accountant(name, rounds, extremes).epsilon(rounds, self._delta)

    def _accountant(
        self, name: str, rounds: int, extremes: Extremes | None, clients: Any = None
    ) -> PrivacyAccountant:
        """For the clients with these visits and sizes, which by default are the worst."""
        if extremes is None:
            return self._accountants[name]
        return self._accountants[name].for_clients(
            *(clients or (extremes.most_visits, self._sizes)),
            min_separation=extremes.min_separation or rounds,
            min_cohort=extremes.min_cohort,
        )

    def _within(self, target: float, rounds: int) -> int:
        if isinstance(target, bool) or not hasattr(target, "__float__"):
            raise TypeError(f"`target_epsilon` must be a number, but got {target!r}.")
        if not target > 0:
            raise ValueError(f"`target_epsilon` must be positive, but got {target}.")
        spent = functools.partial(self._epsilon, "epsilon")
        if spent(1) > target:
            raise ValueError(
                f"One round already spends an epsilon of {round_up(spent(1))}, which is above "
                f"`target_epsilon` {target}. Find the noise with aggregators.calibrate_noise."
            )
        if self.counts_visits or spent(rounds) <= target:
            return rounds
        # Doubling first, because long compositions are slow.
        allowed = 1
        while spent(tried := min(2 * allowed, rounds)) <= target:
            allowed = tried
        return allowed + bisect.bisect_right(range(allowed + 1, tried), target, key=spent)

    def affordable(self, rounds: int, done: int = 0) -> int:
        """How many of the first rounds the budget allows, if it has allowed those `done`.

        If visits count, that is known only once the cohorts are, and a callback may steer those.
        """
        if self._target is None or not self.counts_visits:
            return rounds
        spent = functools.partial(self._epsilon, "epsilon")
        bound = self.spent(rounds, self.last_round)["epsilon"]  # It is known more often.
        if bound <= self._target or spent(rounds) <= self._target:
            return rounds
        return done + bisect.bisect_right(range(done + 1, rounds), self._target, key=spent)

    def spent(self, round_number: int, exact_every: int = 1) -> dict[str, float]:
        """Exact where that is cheap, at multiples of `exact_every`, and in the last round.

        Epsilon grows with the rounds, so elsewhere that of a slightly later round is a bound.
        """
        is_cheap = self._accountants["epsilon"].method == "rdp" or round_number <= _EXACT_ROUNDS
        spacing = 1 if is_cheap else 1 << (round_number.bit_length() - _ROUND_BITS)
        later = min(self.last_round, *(-(-round_number // n) * n for n in (spacing, exact_every)))
        return {name: self._epsilon(name, round_number, later) for name in self._accountants}

    def stop_at(self, round_number: int, *, for_results: bool) -> None:
        """Notes that the run's own results ended it, or else its budget."""
        self._was_stopped, self.last_round = for_results, round_number

    def by_client(self) -> Mapping[Any, float]:
        """Each client's epsilon after the last round, by id."""
        rounds, delta, data = self.last_round, self._delta, self._source.data
        ids, sizes, largest = data.client_ids, data.sizes, self._epsilon("epsilon", rounds)
        if not self.counts_visits:
            return _ByClient(ids, functools.partial(np.full, len(ids), largest))
        clients, extremes = (self._counter.visits(rounds), sizes), self._extremes(rounds)

        def epsilons() -> list[float]:
            accountant = self._accountant("epsilon", rounds, extremes, clients)
            return accountant.epsilon_by_client(rounds, delta)

        return _ByClient(ids, epsilons)

    def statement(self) -> str:
        """The guarantee after the last round, what it assumes, and what it leaves out."""
        rounds, spent = self.last_round, self.spent(self.last_round)
        accountant = self._accountant("epsilon", rounds, self._extremes(rounds))
        secret = "`secret_key`" if self._source.secret else "the seed"
        lines = _guarantee(accountant, spent["epsilon"], rounds, self._delta, secret)
        if self._source.secret:
            lines.append("The state and the checkpoints hold the noise's keys, and are secret too.")
        if self.counts_visits:
            lines.append(
                "It is the largest of any client, for the participation that happened. That may be "
                "public, but must not have depended on the clients' examples or on the training."
            )
        elif self._source.dropout:
            # Clients drop out whatever their data, and then count as zeros, so the analysis of
            # those who were invited holds.
            lines.append("It counts every invited client, and takes no credit for dropout.")
        lines += self._source.caveats
        if fitted := self._source.data.fitted:
            lines.append(
                "These were taken from the data without noise, so this epsilon holds only if they "
                f"are public: {'; '.join(fitted)}."
            )
        if self._was_stopped:
            lines.append(
                "The run was stopped for its results. This epsilon is for a number of rounds that "
                "is fixed in advance: for a run that chooses when to stop, quote that of the most "
                "rounds it could have taken, which holds if the choice used no unprotected metric."
            )
        elif self.last_round < self._asked_rounds:
            lines.append(
                f"The run stopped after {self.last_round} of {self._asked_rounds} rounds, as one "
                f"more would pass `target_epsilon` {self._target}."
            )
        if deployed := self._accountants.get("hypothetical_epsilon"):
            lines.append(
                "Hypothetical, and not true of this run: the larger deployment whose noise it "
                f"imitates would have epsilon {round_up(spent['hypothetical_epsilon'])} "
                f"({deployed})."
            )
        return "\n".join(lines)


class _ByClient(Mapping[Any, float]):
    """Epsilons by id. They are computed when one is first read, which can take a while."""

    def __init__(self, ids: np.ndarray, epsilons: Callable[[], Any]) -> None:
        self._ids, self._epsilons = ids, epsilons

    @functools.cached_property
    def _by_id(self) -> dict[Any, float]:
        return dict(zip(self._ids.tolist(), map(float, self._epsilons()), strict=True))

    def __getitem__(self, client: Any) -> float:
        return self._by_id[client]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._ids.tolist())

    def __len__(self) -> int:
        return len(self._ids)

    def __repr__(self) -> str:
        return repr(self._by_id)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._by_id,)


def statement(accountant: PrivacyAccountant, rounds: int, delta: float) -> str:
    """The guarantee and its caveats, for an aggregator that runs without a data set."""
    return "\n".join(
        _guarantee(accountant, accountant.epsilon(rounds, delta), rounds, delta, "the seed")
    )


def _guarantee(
    accountant: PrivacyAccountant, epsilon: float, rounds: int, delta: float, secret: str
) -> list[str]:
    exact = f" ({printable(', '.join(accountant.unprotected))})" if accountant.unprotected else ""
    return [
        f"epsilon {round_up(epsilon)} at delta {delta:g} after round {rounds} ({accountant}).",
        f"It covers the model, while {secret} is secret. Not protected: training metrics and other "
        f"exact measurements{exact}, and evaluation on training clients.",
    ]


def _typed(process: Any, state: Any, cohort: fc.ClientValues) -> Any:
    """The process as it runs on such cohorts. The run uses the same trace of its round."""
    return SimpleNamespace(initialize=lambda: state, next=process.next.specialize(state, cohort))


def is_private(process: Any, state: Any, cohort: fc.ClientValues) -> bool:
    """Whether a round's graph shows a mechanism behind the new state. That is no guarantee."""
    typed = _typed(process, state, cohort)
    labels = (step.label for step in typed.next.graph.nodes)
    return bool(private_mechanisms(typed)) or any(hasattr(x, "example_event") for x in labels)


def restate_epsilons(
    records: list[dict[str, Any]],
    tracker: EpsilonTracker | None,
    exact_every: int,
    *,
    everywhere: bool,
) -> None:
    """Gives the records the epsilons that `tracker` would have given them.

    A change of the last round alone reaches only the latest records, whose bounds it capped.
    """
    for record in reversed(records):
        old = {name: record[name] for name in _COLUMNS if name in record}
        new = tracker.spent(record["round"], exact_every) if tracker else {}
        if new == old and not everywhere:
            return
        for name in old.keys() - new.keys():
            del record[name]
        record.update(new)


def warn_of_other_divisors(process: Any, state: Any, source: CohortSource) -> None:
    """Warns of each mechanism whose `clients_per_round` is not the size of the cohorts."""
    if (size := source.buffer_size or source.clients_per_round) is None:
        return
    present = source.buffer_size or size * (1 - source.dropout)
    mechanisms = private_mechanisms(_typed(process, state, source.first_cohort()))
    for divisor in {
        float(x.clients_per_round) for x in mechanisms if hasattr(x, "clients_per_round")
    }:
        if divisor != size and not math.isclose(divisor, present):
            warnings.warn(
                f"The private aggregator divides by its `clients_per_round`, {divisor:g}, but "
                f"cohorts have {present:g}, so each update is {present / divisor:.3g} times the "
                "mean. Give both the same number.",
                RuntimeWarning,
                stacklevel=4,
            )


def round_up(epsilon: float) -> str:
    """Four significant digits that do not understate it."""
    if not math.isfinite(epsilon):
        return str(epsilon)
    return f"{decimal.Context(4, decimal.ROUND_CEILING).create_decimal(repr(epsilon)):f}"
