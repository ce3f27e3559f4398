"""The privacy that a run has spent, round by round."""

import bisect
import decimal
import functools
import math
import warnings
from types import SimpleNamespace
from typing import Any

import fedjax_core as fc
from fedjax_core._util._text import printable
from fedjax_core.aggregators import PrivacyAccountant, private_mechanisms

from ._samplers import CohortSource

_COLUMNS = "epsilon", "hypothetical_epsilon"
_EXACT_ROUNDS = 128
# Later, a PLD is composed for round numbers with this many significant bits: 144, ... 256, 288.
_ROUND_BITS = 4


class EpsilonTracker:
    """Gives the epsilon of each round, and the last round that the budget allows.

    It reads the graph of `process.next`, and raises a `ValueError` if no epsilon holds for it.
    `state` is the first state, or its shapes.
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
        real = source.accountant(_typed(process, state, source.first_cohort()))
        self._accountants = {"epsilon": real}
        if hypothetical_population is not None:
            self._accountants["hypothetical_epsilon"] = real.hypothetical(hypothetical_population)
        self._source, self._delta, self._target = source, delta, target_epsilon
        self._asked_rounds, self._was_stopped = rounds, False
        self._epsilon = functools.cache(lambda name, n: self._accountants[name].epsilon(n, delta))
        self._epsilon("epsilon", 1)  # A bad `delta` or a missing extra fails before any training.
        population = hypothetical_population and int(hypothetical_population)
        self.settings = {"delta": float(delta), "hypothetical_population": population}
        self.last_round = rounds if target_epsilon is None else self._within(target_epsilon, rounds)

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
        if spent(rounds) <= target:
            return rounds
        # Doubling first, because long compositions are slow.
        allowed = 1
        while spent(tried := min(2 * allowed, rounds)) <= target:
            allowed = tried
        return allowed + bisect.bisect_right(range(allowed + 1, tried), target, key=spent)

    def spent(self, round_number: int, exact_every: int = 1) -> dict[str, float]:
        """Exact where that is cheap, at multiples of `exact_every`, and in the last round.

        Epsilon grows with the rounds, so elsewhere that of a slightly later round is a bound.
        """
        is_cheap = self._accountants["epsilon"].method == "rdp" or round_number <= _EXACT_ROUNDS
        spacing = 1 if is_cheap else 1 << (round_number.bit_length() - _ROUND_BITS)
        later = min(self.last_round, *(-(-round_number // n) * n for n in (spacing, exact_every)))
        return {name: self._epsilon(name, later) for name in self._accountants}

    def stop_at(self, round_number: int) -> None:
        """Notes that the run's own results ended it."""
        self._was_stopped, self.last_round = True, round_number

    def statement(self) -> str:
        """The guarantee after the last round, what it assumes, and what it leaves out."""
        spent = self.spent(self.last_round)
        lines = _guarantee(
            self._accountants["epsilon"], spent["epsilon"], self.last_round, self._delta
        )
        # Clients drop out whatever their data, and then count as zeros, so the analysis of those
        # who were invited holds.
        if self._source.dropout:
            lines.append("It counts every invited client, and takes no credit for dropout.")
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


def statement(accountant: PrivacyAccountant, rounds: int, delta: float) -> str:
    """The guarantee and its caveats, for an aggregator that runs without a data set."""
    return "\n".join(_guarantee(accountant, accountant.epsilon(rounds, delta), rounds, delta))


def _guarantee(
    accountant: PrivacyAccountant, epsilon: float, rounds: int, delta: float
) -> list[str]:
    exact = f" ({printable(', '.join(accountant.unprotected))})" if accountant.unprotected else ""
    return [
        f"epsilon {round_up(epsilon)} at delta {delta:g} after round {rounds} ({accountant}).",
        "It covers the model, while the seed is secret. Not protected: training metrics and other "
        f"exact measurements{exact}, and evaluation on training clients.",
    ]


def _typed(process: Any, state: Any, cohort: fc.ClientValues) -> Any:
    """The process as it runs on such cohorts. The run uses the same trace of its round."""
    return SimpleNamespace(initialize=lambda: state, next=process.next.specialize(state, cohort))


def is_private(process: Any, state: Any, cohort: fc.ClientValues) -> bool:
    """Whether a round's graph shows a mechanism behind the new state. That is no guarantee."""
    return bool(private_mechanisms(_typed(process, state, cohort)))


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
    if source.clients_per_round is None:
        return
    present = source.clients_per_round * (1 - source.dropout)
    mechanisms = private_mechanisms(_typed(process, state, source.first_cohort()))
    for divisor in {
        float(x.clients_per_round) for x in mechanisms if hasattr(x, "clients_per_round")
    }:
        if divisor != source.clients_per_round and not math.isclose(divisor, present):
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
