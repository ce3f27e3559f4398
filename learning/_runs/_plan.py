"""What a call of `simulate` asks for, and how far a run has come."""

import dataclasses
from collections.abc import Callable
from typing import Any

from .._round._compose import LearningProcess
from ..data import FederatedDataset
from ._accounting import Ledger
from ._records import Record
from ._sampling import Sampler
from ._watching import Callbacks, Patience


@dataclasses.dataclass(frozen=True)
class Plan:
    """The checked settings. `rounds` is the last round that any privacy budget allows."""

    process: LearningProcess
    sampler: Sampler
    rounds: int
    eval_data: FederatedDataset | None
    evaluate: Callable[[Any], Any] | None
    eval_every: int | None
    ledger: Ledger | None
    callbacks: Callbacks
    patience: Patience | None
    checkpoint_every: int | None

    @property
    def exact_every(self) -> int:
        """Epsilon is exact in evaluated rounds."""
        return self.eval_every or self.rounds

    def is_evaluated(self, round_number: int) -> bool:
        return is_due_or_last(round_number, self.eval_every, self.rounds)

    def is_watched(self, round_number: int) -> bool:
        """Whether the run may have to stop after this round."""
        is_measured = self.patience is not None and is_due(round_number, self.patience.every)
        return is_measured or self.callbacks.are_due(round_number)

    def next_event(self, done: int) -> int:
        """The next round after which something needs the state."""
        watched = self.callbacks.every, self.patience.every if self.patience else None
        intervals = filter(None, (self.eval_every, self.checkpoint_every, *watched))
        return min([self.rounds, *((done // every + 1) * every for every in intervals)])


@dataclasses.dataclass
class Position:
    """A run after some rounds.

    Attributes:
      state: The process's state.
      records: The history.
      cohorts: A digest of who took part in each round.
      owes_callbacks: Whether the callbacks have yet to let the run go on from here.
    """

    state: Any
    records: list[Record] = dataclasses.field(default_factory=list)
    cohorts: str = ""
    owes_callbacks: bool = False

    @property
    def round(self) -> int:
        return len(self.records)


def is_due(round_number: int, every: int | None) -> bool:
    return every is not None and round_number % every == 0


def is_due_or_last(round_number: int, every: int | None, last: int) -> bool:
    return is_due(round_number, every) or round_number == last
