"""Measures an aggregator by training with it."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_core._util._checks import check_instance
from fedjax_core.aggregators import AggregationFactory, PrivacyAccountant, UnweightedMeanFactory
from fedjax_core.aggregators.attacks import Attackers

from .._evaluation import evaluator
from .._round._compose import LearningProcess
from .._round._leaks import check_only_aggregator_learns
from .._round._round import upload_type
from .._runs._accounting import warn_of_other_divisors
from .._runs._sampling import Sampler
from ..data import FederatedDataset
from ..models._model import Model, as_weights
from ._arena import Arena, Errors, first_state, is_built_in
from ._choices import Column, Row
from ._costs import Costs, privacy_of
from ._identity import program_digest, values_digest
from ._outcome import Outcome

_BLOWN_UP = 100  # A run has diverged if its loss ends this many times above where it began.
_SOME_SKIPPED = (
    "The aggregate was not finite in some rounds. Those were skipped, so the accuracy is that of "
    "the other rounds, and says nothing of the aggregator's own robustness."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """What all the cells of a grid share."""

    model: Model
    algorithm: Callable[..., LearningProcess]
    train: FederatedDataset
    eval_data: FederatedDataset
    rounds: int
    clients_per_round: int
    sampling: Any
    eval_every: int
    delta: float
    columns: list[Column]
    attackers: dict[int, np.ndarray]

    def process(self, aggregator: AggregationFactory) -> LearningProcess:
        process = self.algorithm(self.model, aggregator=aggregator)
        check_instance("algorithm(model, aggregator=...)", process, LearningProcess)
        return process.for_population(self.train.num_clients)

    def sampler(self, data: FederatedDataset, seed: int) -> Sampler:
        return Sampler(data, self.clients_per_round, self.sampling, seed)

    def data(self, column: Column, seed: int) -> FederatedDataset:
        if column.poison is None:
            return self.train
        data = column.poison(self.train, Attackers(self.attackers[seed]))
        check_instance("the result of an attack on the data", data, FederatedDataset)
        if not np.array_equal(data.client_ids, self.train.client_ids):
            raise ValueError("An attack on the data must keep the clients, and their ids.")
        return data

    @functools.cached_property
    def evaluators(self) -> dict[int, Callable[[Any], Any]]:
        return {seed: evaluator(self.model, self.eval_data, None, seed) for seed in self.attackers}

    def check(self) -> None:
        """What would fail every cell alike fails here, before any of them."""
        self.sampler(self.train, 0)
        self.process(UnweightedMeanFactory())
        seed, evaluate = next(iter(self.evaluators.items()))
        metrics = evaluate(self.model._initial_weights(jax.random.key(seed)))
        if "accuracy" not in metrics:
            raise ValueError(
                f"A comparison needs the metric `accuracy`, but the model has {list(metrics)}."
            )

    @functools.cached_property
    def identity(self) -> list[Any]:
        def apply(weights: Any, batch: Any, key: Any) -> Any:
            return self.model._apply(weights, batch, jnp.ones(2, bool), key, training=False)

        columns = self.eval_data.columns.items()
        batch = {name: jax.ShapeDtypeStruct((2, *x.shape[1:]), x.dtype) for name, x in columns}
        evaluation = program_digest(apply, as_weights(self.model._shapes), batch, jax.random.key(0))
        schedule = self.rounds, self.clients_per_round, self.sampling, self.eval_every
        # NumPy draws the cohorts.
        releases = version("fedjax-core"), np.__version__
        return [evaluation, self.eval_data.fingerprint, *schedule, *releases]


class Training:
    """One aggregator's runs."""

    def __init__(self, task: Task, row: Row) -> None:
        self._task, self._plain = task, task.process(row.factory)
        self._arena = Arena(task.process, row.factory, task.columns, task.attackers)
        self._compiled: set[LearningProcess] = set()
        self._digests: dict[int, str | None] = {}
        self._sampler = task.sampler(task.train, next(iter(task.attackers)))
        warn_of_other_divisors(row.factory, self._sampler)

    def costs(self) -> Costs:
        parts = self._plain._parts
        bits = parts.aggregator.upload_bits(upload_type(parts.client_work))
        return Costs(bits, privacy_of(parts.aggregator, self._task.columns, self._account))

    def _account(self) -> tuple[float, str]:
        task, parts, sampler = self._task, self._plain._parts, self._sampler
        accountant = PrivacyAccountant(
            parts.aggregator,
            sampling_rate=sampler.rate,
            sampling="poisson" if sampler.kind == "poisson" else "fixed",
            population=sampler.population,
        )
        check_only_aggregator_learns(parts, first_state(self._plain.initialize), sampler.cohort(1))
        note = f"Epsilon is for one run, at delta {task.delta:g} ({accountant})."
        return accountant.epsilon(task.rounds, task.delta), note

    def identity(self, column: Column, seed: int) -> list[Any] | None:
        """It leaves out the grid's other attacks, so that a grid can grow."""
        task, attack = self._task, repr(column.attack)
        parts = [
            *task.identity,
            self._digest(self._plain),
            attack if is_built_in(column) else self._digest(self._arena.process(column)),
            values_digest(first_state(self._plain.initialize, seed)),
            values_digest(task.attackers[seed]) if column.has_attackers else "",
            task.data(column, seed).fingerprint,
            seed,
        ]
        return None if None in parts else parts

    def _digest(self, process: LearningProcess) -> str | None:
        if id(process) not in self._digests:
            state = first_state(process.initialize)
            cohort = self._task.sampler(self._task.train, 0).cohort(1)
            self._digests[id(process)] = program_digest(process.next, state, cohort)
        return self._digests[id(process)]

    def run(self, column: Column, seed: int) -> Outcome:
        task, process = self._task, self._arena.process(column)
        sampler, evaluate = task.sampler(task.data(column, seed), seed), task.evaluators[seed]
        state = self._arena.aimed(first_state(process.initialize, seed), column, seed)
        if process not in self._compiled:
            jax.block_until_ready(process.next(state, sampler.cohort(1)))
            self._compiled.add(process)
        errors, seconds, skipped = Errors(), [], 0
        evaluations = {0: evaluate(process.get_model_weights(state))}
        for number in range(1, task.rounds + 1):
            cohort, started = sampler.cohort(number), time.perf_counter()
            state, metrics = process.next(state, cohort)
            skipped += int(metrics["skipped"])  # This waits for the round.
            seconds.append(time.perf_counter() - started)
            errors.add(metrics["aggregator"])
            if number % task.eval_every == 0 or number == task.rounds:
                evaluations[number] = evaluate(process.get_model_weights(state))
        first, last = (float(evaluations[number]["loss"]) for number in (0, task.rounds))
        problem = _divergence(first, last, errors.non_finite, task.rounds)
        curve = tuple((number, float(x["accuracy"])) for number, x in evaluations.items())
        return Outcome(
            "diverged" if problem else "ok",
            problem or (_SOME_SKIPPED if errors.non_finite else ""),
            accuracy=curve[-1][1],
            loss=last if math.isfinite(last) else math.inf,
            error=errors.relative,
            skipped_rounds=skipped,
            # The median ignores the rare round whose cohort needs a program of its own.
            seconds_per_round=statistics.median(seconds),
            curve=curve,
        )


def _divergence(first_loss: float, last_loss: float, non_finite: int, rounds: int) -> str:
    if 2 * non_finite > rounds:
        return "The aggregate was not finite in most rounds, and those were skipped."
    if not math.isfinite(last_loss):
        return "The test loss is not finite."
    if last_loss > _BLOWN_UP * first_loss > 0:
        return f"The test loss grew more than {_BLOWN_UP} times."
    return ""
