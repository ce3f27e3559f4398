"""Aggregators by attacks by seeds, each a run of the driver."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
import optax

import fedjax_core as fc
from fedjax_core._util._checks import check_between, check_instance, check_integer
from fedjax_core._util._files import check_folder, occupied
from fedjax_core._util._tracebacks import user_frames
from fedjax_core.aggregators import AggregationFactory

from .. import data, models
from .._algorithms import fed_avg
from .._evaluation import check_eval_data, check_training_data
from .._round import LearningProcess
from .._runs import CyclicPoisson, MinSeparation
from .._runs._samplers import CohortSource, Sampling
from .._runs._secret import Secret
from .._runs._watching import EvalData, argument_name, by_name
from ..data import FederatedDataset
from ..models._model import Model, as_weights
from . import _choices, _tuning
from ._choices import DEFAULT_ATTACKS, AggregatorChoices, AttackChoices, AttackerChoice
from ._comparison import Comparison
from ._grid import run_grid
from ._results import Results
from ._store import RunStore
from ._training import Study, TrainingRuns

ROUNDS, CLIENTS = 30, 50
LINEAR_RATE, _OTHER_RATE = 0.5, 0.1
_EVALUATIONS = 10
_WITHOUT_BACKDOOR = {label: x for label, x in DEFAULT_ATTACKS.items() if label != "backdoor"}


@user_frames
def compare(
    aggregators: AggregatorChoices | None = None,
    attacks: AttackChoices = None,
    *,
    model: Model | None = None,
    algorithm: Callable[..., LearningProcess] | None = None,
    train: FederatedDataset | None = None,
    eval_data: EvalData | None = None,
    attackers: AttackerChoice = 0.2,
    seeds: int | Iterable[int] = 3,
    rounds: int = ROUNDS,
    clients_per_round: int | None = None,
    sampling: Sampling = "fixed",
    eval_every: int | None = None,
    delta: float = 1e-5,
    out: str | os.PathLike[str] | None = None,
    executor: fc.Executor | fc.EagerExecutor | None = None,
    progress: bool = True,
    secret_key: bytes | None = None,
    learning_rates: Iterable[float] | None = None,
    validation_data: FederatedDataset | None = None,
) -> Comparison:
    """Trains with each aggregator, under each attack, with each seed.

    A seed gives every cell the same initial weights, cohorts and attackers. A run that diverges
    or raises is recorded as that, and the others go on.

    A run is the one that `simulate` makes with that seed. An aggregator's seeds and attacks share
    one compiled program, so its rounds take longer than in `simulate`. A slow attack, such as a
    search, gets a program of its own.

    A spec that leaves out `f` gets the number of attackers if all clients take part. Otherwise it
    gets their mean in a cohort plus two standard deviations, lowered to what Krum allows but never
    below the mean.

    The best of the `learning_rates` has the highest mean accuracy, and the loss breaks ties. A rate
    with which a run failed or diverged is a last resort. After the tuning, the grid trains on all
    of `train`.

    A run in `out` is made again if it failed, was interrupted or has a damaged file. After an
    upgrade of a library, or if `eval_data` has a function, a saved run's first round is repeated
    and must agree. Runs that call host code through `jax.pure_callback` are never saved.

    Args:
      aggregators: Factories, or specs for `aggregators.from_spec`, in a list or by label in a
        dict. By default, a set of plain, robust, private and compressing ones.
      attacks: Likewise: objects from `aggregators.attacks`, a `Backdoor` or another
        `TrainingAttack`, names such as `"ipm(0.1)"` or `"none"`, or functions of a data set and
        `Attackers` such as `flip_labels`. By default, a set.
      model: By default, softmax regression. All its metrics are reported. The aggregators are
        ranked by `accuracy`, or by the loss if it has no such metric.
      algorithm: `algorithm(model, aggregator=factory)` gives the process. By default,
        `functools.partial(fed_avg, client_optimizer=optax.sgd(0.1))`, with a rate of 0.5 for
        the default model.
      train: The population. By default, the built-in digits, split unevenly among 50 clients.
      eval_data: As for `simulate`, with at least one data set. The first gives `accuracy` and
        `loss`. It is needed with `train`.
      attackers: A fraction of the population, drawn for each seed; or a fixed set, as indices
        into `train.client_ids` or as `Attackers`.
      seeds: How many, counted from 0, or which.
      rounds: The length of each run.
      clients_per_round: By default 50, or all if there are fewer.
      sampling: As for `simulate`. Epsilon is for this sampling. If it follows from the visits, it
        is the largest of any seed.
      eval_every: Rounds between the points of the curves. By default there are ten.
      delta: At which epsilon is given.
      out: A folder for what `Comparison.save` writes. Each finished run is saved there too, and is
        reused by any later grid that asks for exactly that run.
      executor: By default, the one that is selected.
      progress: Whether to show a progress bar.
      secret_key: As for `simulate`.
      learning_rates: Each aggregator gets the one of these that is best on the validation data,
        without attackers. `algorithm` then takes a `learning_rate` too, and an aggregator may be
        given as a function of the rate.
      validation_data: For that choice. By default, a fifth of each client's examples is held out
        while the rates are tried.
    """
    if jax.process_count() > 1:
        raise ValueError(
            "A comparison runs in one process. Give each host some of the aggregators."
        )
    train, eval_data, tests = _datasets(train, eval_data)
    if algorithm is None:
        rate = LINEAR_RATE if model is None else _OTHER_RATE
        algorithm = functools.partial(_fed_avg, learning_rate=rate)
    model = _linear(train, *tests.values()) if model is None else model
    check_instance("model", model, Model)
    for name, test in tests.items():
        check_eval_data(train, test, model, argument_name(name))
    if not callable(algorithm):
        raise TypeError(
            "`algorithm` must build a process for each aggregator, as functools.partial(fed_avg, "
            f"client_optimizer=optax.sgd(0.1)) does, but got {algorithm!r}."
        )
    population, rounds = train.num_clients, check_integer("rounds", rounds, 1)
    cohort = min(CLIENTS, population) if clients_per_round is None else clients_per_round
    cohort = check_integer("clients_per_round", cohort, 1, population)
    secret = None if secret_key is None else Secret(secret_key)
    source = CohortSource(train, cohort, sampling, 0)
    source.check_rounds(rounds)
    drawn = source.settings["sampling"]
    every = -(-rounds // _EVALUATIONS) if eval_every is None else eval_every
    every = check_integer("eval_every", every, 1)
    check_between(0, 1, "()", delta=delta)
    folder = None if out is None else check_folder("out", out)

    if learning_rates is None and validation_data is not None:
        raise ValueError("`validation_data` needs `learning_rates`.")
    rates = [] if learning_rates is None else _tuning.checked_rates(learning_rates, algorithm)

    columns = _choices.columns_of(attacks, _WITHOUT_BACKDOOR, train)
    _choices.check_rounds(columns, rounds)
    seeds = _choices.seeds_of(seeds)
    chosen = _choices.attackers_by_seed(attackers, seeds, population, columns)
    count = len(chosen[seeds[0]])
    groups = sampling.groups if isinstance(sampling, CyclicPoisson) else None
    make_factory = functools.partial(
        _choices.factory_of,
        f=_choices.likely_attackers(count, population, cohort, drawn == "poisson" or bool(groups)),
        clients_per_round=cohort,
        total_rounds=rounds,
        min_separation=sampling.rounds if isinstance(sampling, MinSeparation) else groups,
    )
    labelled = _choices.labelled_aggregators(aggregators)
    makers = {label: functools.partial(make_factory, x) for label, x in labelled.items()}
    factories = {label: make(rates[0] if rates else None) for label, make in makers.items()}
    plan = rounds, cohort, sampling, every, delta, secret
    study = Study(model, algorithm, train, eval_data, *plan, columns, chosen)
    study = study.at_rate(rates[0]) if rates else study
    validation = _tuning.for_validation(study, validation_data) if rates else None
    settings = {
        "trained": True,
        "population": population,
        "attackers": count,
        "clients_per_round": cohort,
        "sampling": "fixed" if drawn == "uniform" else drawn,
        "rounds": rounds,
        "size": sum(x.size for x in jax.tree.leaves(as_weights(model._shapes).trainable)),
        "train_examples": train.num_examples,
        "eval_examples": next(iter(tests.values())).num_examples,
        "delta": float(delta),
        "seeds": seeds,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(executor or contextlib.nullcontext())
        # What would fail every cell alike fails here, before any of them.
        check_training_data(study.plain, train)
        if aggregators is not None:  # A default rule that needs more clients only fails its row.
            _check_cohorts(study, factories)
        _prepare_attacks(study, adds_backdoor=attacks is None)
        measure = "accuracy" if "accuracy" in study.metric_names else "loss"
        store = None
        if folder is not None:
            stack.enter_context(occupied(folder))
            stack.enter_context(occupied(folder / "runs"))
            store = RunStore(folder / "runs", needs_replay=len(tests) < len(by_name(eval_data)))

        tunings, studies = {}, dict.fromkeys(factories, study)
        if validation is not None:
            trials = None if folder is None else RunStore(folder / "runs", needs_replay=False)
            tunings = _tuning.tune(validation, makers, rates, measure, trials, progress)
            at_rate = functools.cache(study.at_rate)
            studies = {label: at_rate(tuning.rate) for label, tuning in tunings.items()}
            factories = {label: makers[label](tuning.rate) for label, tuning in tunings.items()}
            examples = validation.eval_data.num_examples  # type: ignore[union-attr]
            settings |= {"learning_rates": rates, "validation_examples": examples}

        def make_runs(label: str, factory: AggregationFactory) -> TrainingRuns:
            return TrainingRuns(studies[label], store, label, factory)

        rows = run_grid(make_runs, factories, study.columns, seeds, progress)
        rows = [row._replace(tuning=tunings.get(row.label)) for row in rows]
        results = Results(rows, study.columns, measure, settings)
        comparison = Comparison(results, store.reused if store else 0)
        if folder is not None:
            comparison.save(folder)
    return comparison


def _fed_avg(model: Model, aggregator: AggregationFactory, learning_rate: Any) -> LearningProcess:
    return fed_avg(model, optax.sgd(learning_rate), aggregator=aggregator)


def _prepare_attacks(study: Study, adds_backdoor: bool) -> None:
    columns = list(map(study.prepared, study.columns))
    if adds_backdoor:
        # The default attacks must run on any data, also where a backdoor has no meaning.
        with contextlib.suppress(TypeError, ValueError):
            default = {"backdoor": DEFAULT_ATTACKS["backdoor"]}
            columns += map(study.prepared, _choices.columns_of(None, default, study.train))
    study.columns[:] = columns


def _check_cohorts(study: Study, factories: Mapping[str, AggregationFactory]) -> None:
    """A round without clients is skipped, but a rule may need more than a few, or not too many."""
    sizes = np.concatenate([np.diff(x.ends, prepend=0) for x in study.cohorts.values()])
    sizes = np.unique(sizes[sizes > 0])
    for label, factory in factories.items():
        for size in (*sizes[:1], *sizes[1:][-1:]):
            try:
                factory.check_cohort(int(size))
            except ValueError as error:
                raise ValueError(f"The aggregator {label!r} cannot run: {error}") from error


def _datasets(
    train: FederatedDataset | None, eval_data: EvalData | None
) -> tuple[FederatedDataset, EvalData, dict[str, FederatedDataset]]:
    """The population, `eval_data`, and the data sets in that by name."""
    if train is None and eval_data is None:
        pooled, eval_data = (data.load("digits", split=split) for split in ("train", "test"))
        train = data.partition_dirichlet(pooled, CLIENTS, alpha=0.5)
    if train is None or eval_data is None:
        raise ValueError("Give both `train` and `eval_data`, or neither for the built-in digits.")
    check_instance("train", train, FederatedDataset)
    if not (tests := {name: x for name, x in by_name(eval_data).items() if not callable(x)}):
        raise ValueError(
            "A comparison ranks the aggregators on a data set. Give one beside your function, as "
            "eval_data={'test': test, 'mine': function}."
        )
    return train, eval_data, tests


def _linear(*splits: FederatedDataset) -> Model:
    for columns in (split.columns for split in splits):
        if not {"x", "y"} <= columns.keys() or columns["y"].dtype.kind not in "iub":
            raise ValueError(
                "The default model needs a column `x` and classes in `y`. Give `model`."
            )
    highest = max(int(split.columns["y"].max(initial=1)) for split in splits)
    return models.linear(splits[0].columns["x"].shape[1:], highest + 1)
