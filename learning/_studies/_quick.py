"""Compares aggregators on updates alone, without training."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

import fedjax_core as fc
from fedjax_core._util._checks import check_between, check_integer
from fedjax_core._util._tracebacks import user_frames
from fedjax_core.aggregators import AggregationFactory, PrivacyAccountant, private_mechanisms

from .._runs._accounting import statement
from . import _choices
from ._choices import AggregatorChoices, AttackChoices, AttackerChoice, Column
from ._compare import CLIENTS
from ._comparison import Comparison
from ._grid import AggregatorRuns, attacker_weight, first_state, relative_error, run_grid
from ._results import Outcome, Privacy, Results

SIZE = 10_000
_NEED_TRAINING = "label flip", "backdoor"
_TIMED_CALLS, _TIMED_SECONDS = 9, 1.0


@user_frames
def compare_on_updates(
    aggregators: AggregatorChoices | None = None,
    attacks: AttackChoices = None,
    *,
    updates: Any = None,
    weights: ArrayLike | None = None,
    clients: int | None = None,
    size: int | None = None,
    attackers: AttackerChoice = 0.2,
    seeds: int | Iterable[int] = 3,
    rounds: int = 1,
    delta: float = 1e-5,
    executor: fc.Executor | fc.EagerExecutor | None = None,
    progress: bool = True,
) -> Comparison:
    """Each aggregator's error against the honest mean, its bits and its time, with no training.

    Args:
      aggregators: As for `compare`.
      attacks: As for `compare`, but for attacks on the data.
      updates: A list with one pytree a client, `fc.ClientValues`, or arrays whose first axis runs
        over the clients. By default each seed draws them: one normal vector that all share, plus
        one for each client, both with a norm of about 1.
      weights: One for each client, for weighted aggregators. By default, equal.
      clients: How many updates to draw. By default, 50.
      size: How many numbers each drawn update has. By default, 10,000.
      attackers: As for `compare`. Indices are positions among the updates.
      seeds: How many, counted from 0, or which.
      rounds: How often the same updates are aggregated, for aggregators that learn as they go.
      delta: At which epsilon is given.
      executor: By default, the one that is selected.
      progress: Whether to show a progress bar.
    """
    if updates is not None and (clients, size) != (None, None):
        raise ValueError("`clients` and `size` are for drawn updates. Leave them or `updates` out.")
    stacked = _drawn(clients, size) if updates is None else _given(updates)
    default = {k: x for k, x in _choices.DEFAULT_ATTACKS.items() if k not in _NEED_TRAINING}
    columns, seeds = _choices.columns_of(attacks, default), _choices.seeds_of(seeds)
    for column in columns:
        if column.poison is not None or column.training is not None:
            raise ValueError(f"{column.label!r} acts on the data, so it needs a run that trains.")
    population = len(fc.ClientValues(stacked(seeds[0])))
    chosen = _choices.attackers_by_seed(attackers, seeds, population, columns)
    count = len(chosen[seeds[0]])
    rounds = check_integer("rounds", rounds, 1)
    _choices.check_rounds(columns, rounds)
    defaults = {"clients_per_round": population, "total_rounds": rounds, "min_separation": 1}
    labelled = _choices.labelled_aggregators(aggregators).items()
    factories = {label: _choices.factory_of(x, None, f=count, **defaults) for label, x in labelled}
    check_between(0, 1, "()", delta=delta)
    settings = {
        "trained": False,
        "population": population,
        "attackers": count,
        "size": sum(x[0].size for x in jax.tree.leaves(stacked(seeds[0]))),
        "rounds": rounds,
        "delta": float(delta),
        "seeds": seeds,
    }
    checked = _checked_weights(weights, population)

    def make_runs(label: str, factory: AggregationFactory) -> AggregatorRuns:
        return _RunsOnUpdates(factory, columns, chosen, stacked, checked, settings)

    with executor or contextlib.nullcontext():
        rows = run_grid(make_runs, factories, columns, seeds, progress)
    return Comparison(Results(rows, columns, "error", settings), 0)


class _RunsOnUpdates(AggregatorRuns):
    """Measures an aggregator on the updates that `stacked(seed)` gives, with a row a client."""

    def __init__(
        self,
        factory: AggregationFactory,
        columns: list[Column],
        attackers: dict[int, np.ndarray],
        stacked: Callable[[int], Any],
        weights: np.ndarray,
        settings: dict[str, Any],
    ) -> None:
        super().__init__(factory, columns, attackers)
        self._stacked, self._weights, self._first_seed = stacked, weights, settings["seeds"][0]
        self._rounds, self._delta = settings["rounds"], settings["delta"]
        self._type = fc.type_of(jax.tree.map(lambda x: x[0], stacked(self._first_seed)))
        self._plain = self.build(factory)

    def build(self, factory: AggregationFactory, options: Sequence[Column] = ()) -> Any:
        types = (self._type, jnp.float32) if factory.is_weighted else (self._type,)
        tables = {"population": len(self._weights)} if factory.needs_population else {}
        return factory.create(*types, **tables)

    def costs(self) -> tuple[int, Privacy]:
        bits = self.factory.upload_bits(self._type)
        if not (self.factory.is_private or private_mechanisms(self._plain)):
            return bits, Privacy()
        accountant = functools.partial(PrivacyAccountant, sampling_rate=1)

        def account() -> tuple[float, str]:
            own, run = accountant(self._plain), (self._rounds, self._delta)
            if own.counts_visits:  # There may be fewer clients than the mechanism expects.
                own = own.for_clients([self._rounds], min_cohort=len(self._weights))
            return own.epsilon(*run), statement(own, *run)

        return bits, self.privacy(account, accountant)

    def measure(
        self, process: Any, aim: Callable[[Any], Any], column: Column, seed: int
    ) -> Outcome:
        state, measured = aim(fc.reseed(first_state(process.initialize), seed)), []
        inputs = self._inputs(seed)
        for _ in range(self._rounds):
            state, _, measurements = process.next(state, *inputs)
            measured.append(measurements)
        error, non_finite = relative_error(measured)
        return Outcome(
            "diverged" if non_finite else "ok",
            "The aggregate is not finite." if non_finite else "",
            error=error,
            seconds_per_round=self._seconds,
            attacker_weight=attacker_weight(measured),
        )

    def _inputs(self, seed: int) -> list[fc.ClientValues]:
        weights = [self._weights] if self.factory.is_weighted else []
        return [fc.ClientValues(x) for x in (self._stacked(seed), *weights)]

    @functools.cached_property
    def _seconds(self) -> float:
        """Of the aggregator alone, with no attack around it, once it is compiled."""
        inputs = first_state(self._plain.initialize), *self._inputs(self._first_seed)
        jax.block_until_ready(self._plain.next(*inputs))
        times: list[float] = []
        while len(times) < _TIMED_CALLS and sum(times) < _TIMED_SECONDS:
            started = time.perf_counter()
            jax.block_until_ready(self._plain.next(*inputs))
            times.append(time.perf_counter() - started)
        return statistics.median(times)


def _drawn(clients: int | None, size: int | None) -> Callable[[int], Any]:
    count = check_integer("clients", CLIENTS if clients is None else clients, 1)
    length = check_integer("size", SIZE if size is None else size, 1)
    # The host draws them, and the device holds the updates and what the attackers make of them.
    if 3 * (needed := 4 * count * length) > fc.device_memory():
        raise ValueError(
            f"{count:,} `clients` with updates of `size` {length:,} take {needed / 1e9:,.1f} GB, "
            f"which must fit three times in the device's {fc.device_memory() / 1e9:,.1f} GB."
        )

    @functools.lru_cache(maxsize=4)
    def stacked(seed: int) -> Any:
        noise = np.random.default_rng(seed).standard_normal((1 + count, length), np.float32)
        return jnp.asarray((noise[0] + noise[1:]) / np.float32(math.sqrt(length)))

    return stacked


def _given(updates: Any) -> Callable[[int], Any]:
    def is_numbers(part: Any) -> bool:
        return isinstance(part, list) and all(np.isscalar(x) or is_numbers(x) for x in part)

    if isinstance(updates, list | fc.ClientValues):
        if not len(updates):
            raise ValueError("`updates` must hold at least one client.")
        updates = jax.tree.map(lambda *rows: np.stack(rows), *updates, is_leaf=is_numbers)

    def checked(leaf: Any) -> Any:
        array = np.asarray(leaf)
        if array.dtype.kind in "iu":
            array = array.astype(np.float32)
        if not jnp.issubdtype(array.dtype, jnp.floating) or not array.ndim or not array.size:
            raise ValueError(
                "`updates` must be real numbers with one row a client, but got an array of "
                f"{array.dtype} and shape {array.shape}."
            )
        on_device = jnp.asarray(array)
        if not np.isfinite(np.asarray(on_device)).all():
            raise ValueError(
                f"`updates` holds NaN, or numbers too large for {on_device.dtype}, so they have "
                "no honest mean. To see what NaN does, choose the attack 'nan'."
            )
        return on_device

    stacked = jax.tree.map(checked, updates, is_leaf=is_numbers)
    return lambda seed: stacked


def _checked_weights(weights: ArrayLike | None, population: int) -> np.ndarray:
    array = np.asarray(np.ones(population) if weights is None else weights, np.float32)
    if array.shape != (population,) or not np.all(np.isfinite(array) & (array >= 0)):
        raise ValueError(f"`weights` must be {population} finite numbers, none of them negative.")
    if not array.any():
        raise ValueError("`weights` must not all be 0.")
    return array
