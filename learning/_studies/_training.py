"""The runs of a comparison that train a model."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

import fedjax_core as fc
from fedjax_core._util._checks import check_instance
from fedjax_core._util._trees import any_key
from fedjax_core.aggregators import AggregationFactory, MeanFactory, UnweightedMeanFactory
from fedjax_core.aggregators.attacks import Attackers

from .._attacks._training_attack import poisoned, under_attack
from .._round import LearningProcess
from .._runs._accounting import EpsilonTracker, is_private, warn_of_other_divisors
from .._runs._evidence import Evidence, describe_array, describe_factory, describe_round, traced
from .._runs._history import Record, flatten, to_host
from .._runs._identity import Identity
from .._runs._loop import Plan, drive
from .._runs._progress import EXPLOSIVE_GROWTH
from .._runs._samplers import Cohorts, CohortSource, Sampling
from .._runs._secret import Secret
from .._runs._watching import EvalData, Evaluation, by_name
from .._scores._ranking import RANKING_METRICS
from ..data import FederatedDataset
from ..models._model import Model, as_weights
from ._choices import Column
from ._grid import AggregatorRuns, attacker_weight, first_state, relative_error, were_attacked
from ._results import NOT_ATTACKED, OWN_MEASURES, Outcome, Privacy
from ._store import RunStore
from ._success import SuccessTracker

_SOME_SKIPPED = (
    "The aggregate was not finite in some rounds. Those were skipped, so the accuracy is that of "
    "the other rounds, and says nothing of the aggregator's own robustness."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Study:
    """What all the runs of a comparison share."""

    model: Model
    algorithm: Callable[..., LearningProcess]
    train: FederatedDataset
    eval_data: EvalData
    rounds: int
    clients_per_round: int
    sampling: Sampling
    eval_every: int
    delta: float
    secret: Secret | None
    columns: list[Column]
    attackers: dict[int, np.ndarray]
    # Copies for other learning rates share it, since no attack depends on the rate.
    _attack_evidence: dict[str, Evidence] = dataclasses.field(default_factory=dict)

    def process(self, aggregator: AggregationFactory) -> LearningProcess:
        process = self.algorithm(self.model, aggregator=aggregator)
        check_instance("algorithm(model, aggregator=...)", process, LearningProcess)
        return process.for_population(self.train)

    def attacked(self, aggregator: AggregationFactory, options: Sequence[Column]) -> Any:
        """The process whose attackers also train as one of these attacks says."""
        process, trainings = self.process(aggregator), [x.training for x in options]
        if trainings.count(None) == len(trainings):
            return process
        attackers = next(iter(self.attackers.values()))
        process = under_attack(process, process.aggregator, trainings, attackers)
        return process.for_population(self.train)

    def at_rate(self, rate: Any) -> "Study":
        algorithm = functools.partial(self.algorithm, learning_rate=rate)
        return dataclasses.replace(self, algorithm=algorithm)

    def prepared(self, column: Column) -> Column:
        """Checks an attack on training, and finds the data on which its success is measured."""
        if column.training is None:
            return column
        for attackers in self.attackers.values():
            column.training.check(self.train, attackers)
        test = next(x for x in by_name(self.eval_data).values() if not callable(x))
        if (triggered := column.training.triggered(test)) is not None:
            check_instance(
                f"what {column.label!r} gives as `triggered`", triggered, FederatedDataset
            )
            if "accuracy" not in self.metric_names:
                raise ValueError(
                    f"The success of {column.label!r} is an accuracy on marked examples, but the "
                    "model has no metric `accuracy`."
                )
        column = column._replace(triggered=triggered)
        is_slow = self.attack_evidence(column)["calls_python"]
        return column._replace(shares_program=column.shares_program and not is_slow)

    def source(self, seed: int, poison: Any = None) -> CohortSource:
        """The cohorts of one run, from the data that an attack on the data leaves."""
        train = self.train
        if poison is not None:
            train = poison(train, Attackers(self.attackers[seed]))
            check_instance("the result of an attack on the data", train, FederatedDataset)
            if not np.array_equal(train.client_ids, self.train.client_ids):
                raise ValueError("An attack on the data must keep the clients, and their ids.")
        return CohortSource(train, self.clients_per_round, self.sampling, seed, secret=self.secret)

    def sources(self) -> Iterator[CohortSource]:
        """One for each seed, and for each attack on the data that changes the clients' sizes."""
        for seed in self.attackers:
            yield self.source(seed)
            for poison in filter(None, (column.poison for column in self.columns)):
                try:
                    source = self.source(seed, poison)
                except Exception:  # Its runs fail too, and say why.
                    continue
                if not np.array_equal(source.data.sizes, self.train.sizes):
                    yield source

    def metrics(self, record: Record) -> dict[str, float]:
        """A round's metrics, named as in a history but without `eval/`, and without the counts.

        The loss and the accuracy of the first data set go by their bare names.
        """
        first = next(name for name, x in by_name(self.eval_data).items() if not callable(x))
        found = dict(flatten(record["eval"])) | dict(flatten(record.get("train"), "train"))
        bare = {name: f"eval/{name}" for name in OWN_MEASURES}
        bare |= {f"{first}/{name}": name for name in ("accuracy", "loss")}
        counts = "num_examples", "num_batches", "rejected_clients", "untrained_clients"
        return {
            bare.get(path, path): float(value)
            for path, value in found.items()
            if path.rpartition("/")[2] not in counts
        }

    @functools.cached_property
    def plain(self) -> LearningProcess:
        return self.process(UnweightedMeanFactory())

    @functools.cached_property
    def evaluations(self) -> dict[int, Evaluation]:
        return {
            seed: Evaluation(self.eval_data, self.eval_every, self.plain, self.source(seed))
            for seed in self.attackers
        }

    def success_tracker(self, column: Column, source: CohortSource) -> SuccessTracker:
        key = column.label, source.seed
        if column.triggered is not None and key not in self._on_triggered:
            self._on_triggered[key] = Evaluation(column.triggered, None, self.plain, source)
        evaluation = self._on_triggered.get(key)
        return SuccessTracker(evaluation, column.rounds(self.rounds), self.rounds, self.eval_every)

    @functools.cached_property
    def _on_triggered(self) -> dict[tuple[str, int], Evaluation]:
        return {}

    @functools.cached_property
    def metric_names(self) -> list[str]:
        seed, evaluation = next(iter(self.evaluations.items()))
        first = evaluation(first_state(self.plain.initialize, seed))
        return list(self.metrics({"eval": to_host(first)}))

    @property
    def metrics_of_identity(self) -> list[str]:
        """Without the data sets' AUC, which runs that earlier releases saved do not have."""
        functions = [name for name, x in by_name(self.eval_data).items() if callable(x)]
        return [
            name
            for name in self.metric_names
            if name.rpartition("/")[2] not in RANKING_METRICS or name.partition("/")[0] in functions
        ]

    def attack_evidence(self, column: Column) -> Evidence:
        """What an attack computes in front of a mean, so that a grid can grow by other attacks."""
        if column.label not in self._attack_evidence:
            like, population = as_weights(self.model._shapes).trainable, self.train.num_clients
            attacked = column.attack.wrap(MeanFactory(), [0])
            evidence = describe_factory(attacked, like, population, self.clients_per_round)
            for part in self._training_evidence(column):
                evidence["calls_python"] |= part.get("calls_python", False)
                for name in evidence.keys() & {"digest", "text"}:
                    evidence[name] += f" {part['digest']}"
            self._attack_evidence[column.label] = evidence
        return self._attack_evidence[column.label]

    def _training_evidence(self, column: Column) -> Iterator[Evidence]:
        """As far as they can be, the parts are traced alone, which outlasts an upgrade."""
        if column.training is None:
            return
        example = self.train.cohort(self.train.client_ids[:1])[0].element_spec
        counts = dict.fromkeys(["position", "size", "rank", "round"], np.int32(0))
        known = {**counts, "example": example, "key": any_key()}
        yield traced(functools.partial(poisoned, column.training), known)
        if column.triggered is not None:
            yield {"digest": column.triggered.fingerprint}
        if column.training.client_step is not None:
            process = self.attacked(column.attack.wrap(UnweightedMeanFactory(), [0]), [column])
            state = jax.eval_shape(process.initialize)
            yield describe_round(process, state, self.train, self.clients_per_round)

    @functools.cached_property
    def cohorts(self) -> dict[int, Cohorts]:
        """Who takes part in each round, by seed. This covers whatever a sampler's code does."""
        sources = {seed: self.source(seed) for seed in self.attackers}
        for source in sources.values():
            for number in range(1, self.rounds + 1):
                source.cohorts._append(source.draw(number, source.cohorts))
        return {seed: source.cohorts for seed, source in sources.items()}


class TrainingRuns(AggregatorRuns):
    """Measures an aggregator by training with it."""

    def __init__(
        self, study: Study, store: RunStore | None, label: str, factory: AggregationFactory
    ) -> None:
        super().__init__(factory, study.columns, study.attackers)
        self._study, self._store, self._label = study, store, label
        self._plain = study.process(factory)
        self._source = study.source(next(iter(study.attackers)))
        # A seed's runs follow each other, and start from the plain state or the attacked one.
        self._first_state = functools.lru_cache(2)(lambda x, seed: first_state(x.initialize, seed))
        self._state = self._first_state(self._plain, self._source.seed)
        self._compiled: set[LearningProcess] = set()

    def build(self, factory: AggregationFactory, options: Sequence[Column] = ()) -> Any:
        return self._study.attacked(factory, options)

    def costs(self) -> tuple[int, Privacy]:
        study, plain, state, source = self._study, self._plain, self._state, self._source
        bits = plain.upload_bits
        if not (plain.aggregator.is_private or is_private(plain, state, source.first_cohort())):
            return bits, Privacy()
        warn_of_other_divisors(plain, state, source)

        @functools.cache
        def tracker(source: CohortSource) -> EpsilonTracker:
            return EpsilonTracker(plain, state, source, study.rounds, study.delta)

        def account() -> tuple[float, str]:
            sources = study.sources() if tracker(source).counts_visits else [source]
            if any(len(set(x)) < len(x) for cohorts in study.cohorts.values() for x in cohorts):
                raise ValueError("No epsilon holds for this sampling: it draws a client twice.")
            trackers = map(tracker, sources)
            return max((x.spent(study.rounds)["epsilon"], x.statement()) for x in trackers)

        def check(attacked: AggregationFactory) -> None:
            # Under DP-SGD an attacker sees updates that have their noise already.
            if tracker(source).unit == "client":
                source.accountant(self.build(attacked).aggregator)

        return bits, self.privacy(account, check)

    def measure(
        self, process: Any, aim: Callable[[Any], Any], column: Column, seed: int
    ) -> Outcome:
        study, source = self._study, self._study.source(seed, column.poison)
        state = aim(self._first_state(process, seed))
        state = study.secret.rekeyed(state) if study.secret else state
        train = functools.partial(self._train, process, state, source, column)
        if self._store is None:
            return train()
        attack, drawn = study.attack_evidence(column), study.cohorts[seed]
        settings = source.settings | {
            "rounds": study.rounds,
            "eval_every": study.eval_every,
            "metrics": study.metrics_of_identity,
            "cohorts": [describe_array(x) for x in (drawn.members, drawn.ends)],
            "attackers": describe_array(study.attackers[seed]) if column.has_attackers else None,
        }
        plain_state = self._first_state(self._plain, seed)
        identity = self._identity.varied(process, plain_state, source.data, settings)
        if attack["calls_python"] or identity.record["round"]["calls_python"]:
            return train()  # The code of a host callback cannot be compared.

        def is_same(saved: dict[str, Any]) -> bool:
            changes = identity.changes_since(
                saved, state, lambda _: source.first_cohort(), warn=False
            )
            return not changes.all

        labels = {"aggregator": self._label, "attack": column.label, "seed": seed}
        noted = functools.partial(train, identity.note_first_round)
        return self._store.outcome(identity, attack, labels, is_same, noted)

    @functools.cached_property
    def _identity(self) -> Identity:
        """The evaluation is also compared as a function, since part of it is not traced."""
        evaluation, source = self._study.evaluations[self._source.seed], self._source
        sets = {name: x for name, x in evaluation.named.items() if not callable(x)}
        return Identity(
            self._plain,
            self._state,
            initialize=None,
            train=source.data,
            capacity=source.first_capacity,
            settings={},
            evaluations=sets | {"/": evaluation},
        )

    def _compiled_step(self, process: Any, state: Any, cohort: fc.ClientValues) -> Any:
        """The function that runs a round. It has run once, so that no time includes compiling."""
        if process not in self._compiled:
            jax.block_until_ready(process.next(state, cohort))
            self._compiled.add(process)
        return process.next

    def _train(
        self,
        process: LearningProcess,
        state: Any,
        source: CohortSource,
        column: Column,
        after_first_round: Callable[[Any], None] = lambda state: None,
    ) -> Outcome:
        study, evaluation = self._study, self._study.evaluations[source.seed]
        step, seconds = self._compiled_step(process, state, source.first_cohort()), list[float]()
        success = study.success_tracker(column, source)
        success.note(0, state)

        def timed(state: Any, cohort: fc.ClientValues) -> Any:
            started = time.perf_counter()
            state, metrics = jax.block_until_ready(step(state, cohort))
            seconds.append(time.perf_counter() - started)
            if len(seconds) == 1:
                after_first_round(state)
            success.note(len(seconds), state)
            return state, metrics

        start = {"round": 0, "eval": to_host(evaluation(state))}
        plan = Plan(SimpleNamespace(next=timed), source, study.rounds, state, evaluation=evaluation)
        history = drive(plan).history
        measured = [record["aggregator"] for record in history]
        error, non_finite = relative_error(measured)
        is_missed = column.has_attackers and not were_attacked(measured)
        evaluated = {x["round"]: study.metrics(x) for x in (start, *history) if "eval" in x}
        last = dict(evaluated[study.rounds])
        accuracy, loss = last.pop("accuracy", None), last.pop("loss")
        problem = _divergence(evaluated[0]["loss"], loss, non_finite, study.rounds)
        name = "loss" if accuracy is None else "accuracy"
        return Outcome(
            "diverged" if problem else "ok",
            problem or (_SOME_SKIPPED if non_finite else NOT_ATTACKED * is_missed),
            accuracy=accuracy,
            loss=loss if math.isfinite(loss) else math.inf,
            error=error,
            skipped_rounds=sum(record["skipped"] for record in history),
            # The median ignores the rare round whose cohort needs a program of its own.
            seconds_per_round=statistics.median(seconds),
            curve=tuple((number, metrics[name]) for number, metrics in evaluated.items()),
            metrics={name: x if math.isfinite(x) else math.nan for name, x in last.items()},
            attacker_weight=attacker_weight(measured),
            **success.fields(),
        )


def _divergence(first_loss: float, last_loss: float, non_finite: int, rounds: int) -> str:
    if 2 * non_finite > rounds:
        return "The aggregate was not finite in most rounds, and those were skipped."
    if not math.isfinite(last_loss):
        return "The test loss is not finite."
    if last_loss > EXPLOSIVE_GROWTH * first_loss > 0:
        return f"The test loss grew more than {EXPLOSIVE_GROWTH} times."
    return ""
