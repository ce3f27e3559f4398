"""Chooses each aggregator's learning rate, by runs without attackers on validation data."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

import fedjax_core as fc
from fedjax_core._util._checks import check_above_zero, check_float32
from fedjax_core.aggregators import AggregationFactory, attacks

from .. import data
from .._evaluation import check_eval_data
from .._runs._watching import by_name
from ..data import FederatedDataset
from ._batching import BatchedRound
from ._choices import column_of
from ._grid import run_grid
from ._results import Privacy, Row, Tuning
from ._store import RunStore
from ._training import Study, TrainingRuns

HELD_OUT = 0.2
_CLEAN = column_of("tuning", None)


def checked_rates(rates: Iterable[float], algorithm: Callable[..., Any]) -> list[float]:
    """From the lowest to the highest."""
    if not isinstance(rates, Iterable) or isinstance(rates, str | Mapping):
        raise TypeError(f"`learning_rates` must be a list, such as [0.1, 0.3], but got {rates!r}.")
    listed = list(rates)
    for rate in listed:
        check_above_zero(learning_rates=rate)
        check_float32(learning_rates=rate)
    if not listed or len(set(map(float, listed))) < len(listed):
        raise ValueError(f"`learning_rates` must be distinct and not empty, but got {listed}.")
    try:
        inspect.signature(algorithm).bind(None, aggregator=None, learning_rate=None)
    except TypeError as error:
        raise TypeError(
            f"With `learning_rates`, `algorithm` gets a `learning_rate` too ({error}). Write it as "
            "lambda model, aggregator, learning_rate: "
            "fed_avg(model, optax.sgd(learning_rate), aggregator=aggregator)."
        ) from None
    return sorted(map(float, listed))


def for_validation(study: Study, validation: FederatedDataset | None) -> Study:
    """The study without attacks and without its test data."""
    train = study.train
    if validation is None:
        if train.sizes.max() < 2:
            raise ValueError("No client has an example to spare. Give `validation_data`.")
        train, validation = data.split_examples(train, HELD_OUT)
    else:
        check_eval_data(train, validation, study.model, "validation_data")
        tests = [x for x in by_name(study.eval_data).values() if not callable(x)]
        if any(validation.fingerprint == test.fingerprint for test in tests):
            raise ValueError(
                "`validation_data` is in `eval_data`, and a rate that is chosen on the test data "
                "flatters the result. Leave it out, to tune on a part of `train`."
            )
    changes = {"columns": [_CLEAN], "eval_every": study.rounds, "_attack_evidence": {}}
    return dataclasses.replace(study, train=train, eval_data=validation, **changes)  # type: ignore[arg-type]


def tune(
    study: Study,
    makers: Mapping[str, Callable[[Any], AggregationFactory]],
    rates: list[float],
    measure: str,
    store: RunStore | None,
    progress: bool,
) -> dict[str, Tuning]:
    """By label. `makers` give each aggregator for a rate, and `study` is for validation."""
    at_rate = {rate: study.at_rate(rate) for rate in rates}
    trials = {f"{label} at {rate!r}": (label, rate) for label in makers for rate in rates}

    @functools.lru_cache(maxsize=1)
    def shared_round(label: str) -> _SharedRound:
        return _SharedRound(study, makers[label], rates)

    def make_runs(name: str, factory: AggregationFactory) -> TrainingRuns:
        label, rate = trials[name]
        return _Trials(at_rate[rate], store, name, factory, shared_round(label), rate)

    factories = {name: makers[label](rate) for name, (label, rate) in trials.items()}
    rows = run_grid(make_runs, factories, [_CLEAN], list(study.attackers), progress)
    by_trial = {trials[row.label]: row for row in rows}
    return {x: _chosen({rate: by_trial[x, rate] for rate in rates}, measure) for x in makers}


def _chosen(rows: dict[float, Row], measure: str) -> Tuning:
    """A rate with which any seed failed or diverged is a last resort. The loss breaks ties."""

    def badness(rate: float) -> tuple[float, ...]:
        score, loss = (rows[rate].score(_CLEAN.label, name) for name in (measure, "loss"))
        return score.failed, score.diverged, score.harm(measure), loss.harm("loss")

    scores = {rate: row.score(_CLEAN.label, measure) for rate, row in rows.items()}
    return Tuning(min(rows, key=badness), scores)


class _SharedRound:
    """One aggregator's round with the rate as an argument, so that it is compiled once."""

    def __init__(self, study: Study, make: Callable[[Any], Any], rates: list[float]) -> None:
        def build(rate: Any) -> Any:
            attackers = next(iter(study.attackers.values()))
            attacked = attacks.Switch(_CLEAN.attack).wrap(make(rate), attackers)
            return study.at_rate(rate).process(attacked)

        cohort = study.source(next(iter(study.attackers))).first_cohort()
        self._batched = BatchedRound(build, [{"rate": rate} for rate in rates], 1, cohort)
        self._is_traceable: bool | None = None

    def at(self, rate: float, state: Any, cohort: fc.ClientValues) -> Callable[..., Any] | None:
        """The compiled round, unless the algorithm or the aggregator needs a Python number."""
        step = functools.partial(self._batched.step, self._batched.values([{"rate": rate}]))
        if self._is_traceable is None:
            try:
                jax.block_until_ready(step(state, cohort))
                self._is_traceable = True
            except (TypeError, ValueError):
                self._is_traceable = False
        return step if self._is_traceable else None


class _Trials(TrainingRuns):
    """The runs of one aggregator at one rate."""

    def __init__(
        self,
        study: Study,
        store: RunStore | None,
        label: str,
        factory: AggregationFactory,
        shared: _SharedRound,
        rate: float,
    ) -> None:
        super().__init__(study, store, label, factory)
        self._shared_step = functools.partial(shared.at, rate)

    def costs(self) -> tuple[int, Privacy]:
        return 0, Privacy()

    def _compiled_step(self, process: Any, state: Any, cohort: fc.ClientValues) -> Any:
        return self._shared_step(state, cohort) or super()._compiled_step(process, state, cohort)
