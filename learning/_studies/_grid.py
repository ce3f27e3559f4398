"""Runs each aggregator under each attack with each seed, and lets no run end the others."""

import abc
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import fedjax_core as fc
from fedjax_core._xla._digest import without_addresses
from fedjax_core.aggregators import AggregationFactory, attacks

from .._runs._progress import progress_bar
from ._choices import Column
from ._results import Outcome, Privacy, Row

EACH_ALONE = (
    "Each epsilon is for its run alone. None covers the runs together, or a run that was chosen "
    "for its results: runs with one seed draw the same noise, which can be cancelled between them."
)
_LONGEST_MESSAGE = 600
_Branch = tuple[int, int]


class AggregatorRuns(abc.ABC):
    """One aggregator's runs.

    Who attacks, and how, are fields of the state, so the seeds and the attacks share one program.
    """

    def __init__(
        self, factory: AggregationFactory, columns: list[Column], attackers: dict[int, np.ndarray]
    ) -> None:
        self.factory, self._columns, self._attackers = factory, columns, attackers
        self._shared = {_branch(column): column for column in columns if column.shares_program}
        self._processes: dict[tuple[_Branch, ...], Any] = {}

    @abc.abstractmethod
    def build(self, factory: AggregationFactory, options: Sequence[Column] = ()) -> Any:
        """The process that aggregates with this factory, which chooses among these attacks."""

    @abc.abstractmethod
    def measure(
        self, process: Any, aim: Callable[[Any], Any], column: Column, seed: int
    ) -> Outcome:
        """Runs `process` from `aim(state)`, which has this run's attack and attackers."""

    @abc.abstractmethod
    def costs(self) -> tuple[int, Privacy]:
        """The bits that a client uploads in a round, and the privacy of a run."""

    def run(self, column: Column, seed: int) -> Outcome:
        alone = {_branch(column): column}
        if len(self._shared) == 1 or _branch(column) not in self._shared:
            return self._run_among(alone, column, seed)
        try:
            return self._run_among(self._shared, column, seed)
        except Exception:  # Another attack of the shared program may be at fault.
            outcome = self._run_among(alone, column, seed)
            self._shared = {}
            return outcome

    def _run_among(self, options: dict[_Branch, Column], column: Column, seed: int) -> Outcome:
        key, attackers = tuple(options), self._attackers[seed]
        if key not in self._processes:
            columns = list(options.values())
            switch = attacks.Switch(*(option.attack for option in columns))
            self._processes[key] = self.build(switch.wrap(self.factory, attackers), columns)

        def aim(part: Any) -> Any:
            if not _has("attackers", part):
                return part
            nobody = np.full(part["attackers"].shape, -1, np.int32)
            choice = np.int32(key.index(_branch(column)))
            return part | {
                "attackers": attackers if column.has_attackers else nobody,
                "choice": choice,
            }

        aim_all = functools.partial(jax.tree.map, aim, is_leaf=functools.partial(_has, "attackers"))
        return self.measure(self._processes[key], aim_all, column, seed)

    def privacy(
        self,
        account: Callable[[], tuple[float, str]],
        check: Callable[[AggregationFactory], Any],
    ) -> Privacy:
        """`account()` gives epsilon and its statement. Both functions raise if none holds."""
        try:
            epsilon, statement = account()
        except (ValueError, ImportError) as error:
            return Privacy(notes=(" ".join(str(error).split("\n  got:")[0].split()),))

        def holds(column: Column) -> bool:
            try:
                check(column.attack.wrap(self.factory, [0]))
            except (ValueError, TypeError):
                return False
            return True

        held = tuple(column.label for column in self._columns if holds(column))
        notes = [*statement.splitlines(), EACH_ALONE]
        if lost := [column.label for column in self._columns if column.label not in held]:
            notes.append(
                f"No epsilon holds under {', '.join(lost)}: those attackers see the honest "
                "clients' updates, and repeat their influence."
            )
        return Privacy(epsilon, held, tuple(notes))


def run_grid(
    make_runs: Callable[[str, AggregationFactory], AggregatorRuns],
    factories: Mapping[str, AggregationFactory],
    columns: list[Column],
    seeds: list[int],
    progress: bool,
) -> list[Row]:
    rows, total = [], len(factories) * len(columns) * len(seeds)
    with progress_bar(total=total, unit="run", disable=not progress) as bar:
        for label, factory in factories.items():
            row = Row(label, without_addresses(factory), {column.label: [] for column in columns})
            try:
                runs = make_runs(label, factory)
                rows.append(Row(*row[:3], *runs.costs()))
            except Exception as error:  # A user's rule may raise anything.
                for outcomes in row.outcomes.values():
                    outcomes += [_failure(error)] * len(seeds)
                rows.append(row)
                bar.update(len(columns) * len(seeds))
                continue
            for seed, column in itertools.product(seeds, columns):
                try:
                    row.outcomes[column.label].append(runs.run(column, seed))
                except Exception as error:
                    row.outcomes[column.label].append(_failure(error))
                bar.update()
    return rows


def first_state(initialize: Callable[..., Any], *seed: int) -> Any:
    """Step by step, so that the aggregators share the compiled steps that draw a model."""
    with fc.EagerExecutor():
        return initialize(*seed)


def relative_error(rounds: Iterable[Any]) -> tuple[float, int]:
    """From each round's measurements: the error, and the number of rounds where it is not finite.

    The error is the mean distance from the honest mean over the mean norm of that, so that no
    round with a tiny norm can dominate it.
    """
    errors, norms = [], []
    for measured in map(_of_attack, rounds):
        if "honest_error" not in measured:
            raise TypeError(
                "The round measured no distance from the honest mean. The aggregator must give a "
                "result like one client's update, and the algorithm must use it."
            )
        errors.append(float(measured["honest_error"]))
        norms.append(float(measured["honest_norm"]))
    error, norm = statistics.fmean(errors), statistics.fmean(norms)
    ratio = 0.0 if error == 0 else error / norm if norm > 0 and math.isfinite(error) else math.inf
    return ratio, sum(not math.isfinite(x) for x in errors)


def attacker_weight(rounds: Iterable[Any]) -> float | None:
    """Their mean share in the rounds that they attacked, if the rule tells its clients' weights."""
    attacked = (x for x in map(_of_attack, rounds) if x["attacker_count"])
    shares = [float(x.get("attacker_weight", math.nan)) for x in attacked]
    shares = list(filter(math.isfinite, shares))
    return statistics.fmean(shares) if shares else None


def were_attacked(rounds: Iterable[Any]) -> bool:
    return any(_of_attack(measurements)["attacker_count"] for measurements in rounds)


def _of_attack(measurements: Any) -> dict[str, Any]:
    """The attack's own, wherever an algorithm has put them."""
    is_measured = functools.partial(_has, "attacker_count")
    return next(filter(is_measured, jax.tree.leaves(measurements, is_measured)), {})


def _branch(column: Column) -> _Branch:
    return id(column.attack), id(column.training)


def _failure(error: Exception) -> Outcome:
    text = f"{type(error).__name__}: {error}".strip()
    if "Traceback (most recent call last)" in text:  # It was raised in a compiled program.
        text = text.splitlines()[-1]
    message = " ".join(text.split())
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
    return Outcome("failed", message)


def _has(name: str, part: Any) -> bool:
    return isinstance(part, dict) and name in part
