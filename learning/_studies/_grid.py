"""Runs every cell of a grid, and lets none of them end it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .._runs._program import without_addresses
from .._runs._progress import progress_bar
from ._choices import Column, Row
from ._comparison import Comparison
from ._costs import Costs
from ._outcome import Outcome, Store
from ._summary import Entry

_LONGEST_MESSAGE = 600


class Trial(Protocol):
    """Measures one aggregator."""

    def costs(self) -> Costs: ...

    def identity(self, column: Column, seed: int) -> Any:
        """All that decides a run's outcome, or `None` if that cannot be told."""

    def run(self, column: Column, seed: int) -> Outcome: ...


def run_grid(
    make_trial: Callable[[Row], Trial],
    rows: Sequence[Row],
    columns: Sequence[Column],
    seeds: Sequence[int],
    settings: dict[str, Any],
    store: Store | None,
    progress: bool,
) -> Comparison:
    entries, reused = [], 0
    cells = [(column, seed) for column in columns for seed in seeds]
    with progress_bar(total=len(rows) * len(cells), unit="run", disable=not progress) as bar:
        for row in rows:
            outcomes: dict[str, list[Outcome]] = {column.label: [] for column in columns}
            trial = _attempt(make_trial, row)
            costs = trial if isinstance(trial, Outcome) else _attempt(trial.costs)
            for column, seed in cells:
                outcome, was_saved = costs, False
                if not isinstance(costs, Outcome):
                    outcome, was_saved = _outcome(trial, row, column, seed, store)
                outcomes[column.label].append(outcome)
                reused += was_saved
                bar.update()
            costs = Costs() if isinstance(costs, Outcome) else costs
            entries.append(Entry(row.label, without_addresses(row.factory), costs, outcomes))
    attacks = {column.label: column.description for column in columns}
    baseline = next((column.label for column in columns if not column.has_attackers), None)
    return Comparison(entries, attacks, baseline, {**settings, "seeds": list(seeds)}, reused)


def _outcome(
    trial: Trial, row: Row, column: Column, seed: int, store: Store | None
) -> tuple[Outcome, bool]:
    """A run's outcome, and whether it had been saved. A failure is not saved, but tried again."""
    identity = None if store is None else _attempt(trial.identity, column, seed)
    if isinstance(identity, Outcome):
        return identity, False
    if store and identity and (saved := store.load(identity)):
        return saved, True
    outcome = _attempt(trial.run, column, seed)
    if store and identity and outcome.status != "failed":
        store.save(identity, outcome, aggregator=row.label, attack=column.label, seed=seed)
    return outcome, False


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """What the function returns, or a failed outcome."""
    try:
        return function(*arguments)
    except Exception as error:  # A user's rule may raise anything.
        text = f"{type(error).__name__}: {error}".strip()
        if "Traceback (most recent call last)" in text:  # It was raised in a compiled program.
            text = text.splitlines()[-1]
        message = " ".join(text.split())
        if len(message) > _LONGEST_MESSAGE:
            message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
        return Outcome("failed", message)
