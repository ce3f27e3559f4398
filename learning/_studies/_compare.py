"""Aggregators by attacks by seeds, each a training run."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from typing import Literal

import jax
import optax

import fedjax_core as fc
from fedjax_core._util._checks import check_instance, check_integer
from fedjax_core._util._files import check_folder, occupied

from .. import data, models
from .._algorithms._fed_avg import fed_avg
from .._evaluation._matching import check_eval_data
from .._round._compose import LearningProcess
from ..data import FederatedDataset
from ..models._model import Model, as_weights
from . import _choices
from ._choices import AggregatorChoices, AttackChoices, AttackerChoice
from ._comparison import Comparison
from ._costs import check_delta
from ._grid import run_grid
from ._outcome import Store
from ._training import Task, Training

ROUNDS, CLIENTS = 30, 50
LINEAR_RATE, _OTHER_RATE = 0.5, 0.1
_EVALUATIONS = 10


def compare(
    aggregators: AggregatorChoices | None = None,
    attacks: AttackChoices = None,
    *,
    model: Model | None = None,
    algorithm: Callable[..., LearningProcess] | None = None,
    train: FederatedDataset | None = None,
    eval_data: FederatedDataset | None = None,
    attackers: AttackerChoice = 0.2,
    seeds: int | Iterable[int] = 3,
    rounds: int = ROUNDS,
    clients_per_round: int | None = None,
    sampling: Literal["fixed", "uniform", "poisson"] = "fixed",
    eval_every: int | None = None,
    delta: float = 1e-5,
    out: str | os.PathLike[str] | None = None,
    executor: fc.Executor | fc.EagerExecutor | None = None,
    progress: bool = True,
) -> Comparison:
    """Trains with each aggregator, under each attack, with each seed.

    A seed gives every cell the same initial weights, cohorts and attackers. A run that diverges
    or raises is recorded as that, and the others go on.

    Args:
      aggregators: Factories, or specs for `aggregators.from_spec`, in a list or by label in a
        dict. By default, a set of plain, robust, private and compressing ones.
      attacks: Likewise: objects from `aggregators.attacks`, names such as `"ipm(0.1)"`, `"none"`,
        or functions of a data set and `Attackers` such as `flip_labels`. By default, a set.
      model: It must have the metric `accuracy`. By default, softmax regression.
      algorithm: `algorithm(model, aggregator=factory)` gives the process. By default,
        `functools.partial(fed_avg, client_optimizer=optax.sgd(0.1))`, with a rate of 0.5 for
        the default model.
      train: The population. By default, the built-in digits, split unevenly among 50 clients.
      eval_data: What accuracy is measured on. It is needed with `train`.
      attackers: A fraction of the population, drawn for each seed; or a fixed set, as indices
        into `train.client_ids` or as `Attackers`.
      seeds: How many, counted from 0, or which.
      rounds: The length of each run.
      clients_per_round: By default 50, or all if there are fewer.
      sampling: As for `simulate`. Epsilon is for this sampling.
      eval_every: Rounds between the points of the curves. By default there are ten.
      delta: At which epsilon is given.
      out: A folder for `results.csv`, `report.html` and `heat-map.svg`. Each finished run is saved
        there too, and is reused by any later grid that asks for exactly that run.
      executor: By default, the one that is selected.
      progress: Whether to show a progress bar.
    """
    if jax.process_count() > 1:
        raise ValueError(
            "A comparison runs in one process. Give each host some of the aggregators."
        )
    train, eval_data = _datasets(train, eval_data)
    if algorithm is None:
        optimizer = optax.sgd(LINEAR_RATE if model is None else _OTHER_RATE)
        algorithm = functools.partial(fed_avg, client_optimizer=optimizer)
    model = _linear(train, eval_data) if model is None else model
    check_instance("model", model, Model)
    if not callable(algorithm):
        raise TypeError(
            "`algorithm` must build a process for each aggregator, as functools.partial(fed_avg, "
            f"client_optimizer=optax.sgd(0.1)) does, but got {algorithm!r}."
        )
    if sampling not in ("fixed", "uniform", "poisson"):
        raise ValueError(f"`sampling` must be 'fixed' or 'poisson', but got {sampling!r}.")
    population, rounds = train.num_clients, check_integer("rounds", rounds, 1)
    cohort = min(CLIENTS, population) if clients_per_round is None else clients_per_round
    cohort = check_integer("clients_per_round", cohort, 1, population)
    every = -(-rounds // _EVALUATIONS) if eval_every is None else eval_every
    every, delta = check_integer("eval_every", every, 1), check_delta(delta)
    folder = None if out is None else check_folder("out", out)

    columns, seeds = _choices.columns_of(attacks), _choices.seeds_of(seeds)
    chosen = _choices.attackers_by_seed(attackers, seeds, population, columns)
    count = len(chosen[seeds[0]])
    f = _choices.likely_attackers(count, population, cohort, sampling == "poisson")
    rows = _choices.rows_of(aggregators, cohort, f)
    task = Task(
        model, algorithm, train, eval_data, rounds, cohort, sampling, every, delta, columns, chosen
    )
    settings = {
        "trained": True,
        "population": population,
        "attackers": count,
        "clients_per_round": cohort,
        "sampling": "poisson" if sampling == "poisson" else "fixed",
        "rounds": rounds,
        "size": sum(x.size for x in jax.tree.leaves(as_weights(model._shapes).trainable)),
        "train_examples": train.num_examples,
        "eval_examples": eval_data.num_examples,
        "delta": delta,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(executor or contextlib.nullcontext())
        task.check()
        if folder is not None:
            stack.enter_context(occupied(folder))
            stack.enter_context(occupied(folder / "runs"))
        store = None if folder is None else Store(folder / "runs")
        trial = functools.partial(Training, task)
        comparison = run_grid(trial, rows, columns, seeds, settings, store, progress)
        if folder is not None:
            comparison.save(folder)
    return comparison


def _datasets(
    train: FederatedDataset | None, eval_data: FederatedDataset | None
) -> tuple[FederatedDataset, FederatedDataset]:
    if train is None and eval_data is None:
        pooled, test = (data.load("digits", split=split) for split in ("train", "test"))
        return data.partition_dirichlet(pooled, CLIENTS, alpha=0.5), test
    if train is None or eval_data is None:
        raise ValueError("Give both `train` and `eval_data`, or neither for the built-in digits.")
    check_instance("train", train, FederatedDataset)
    check_eval_data(train, eval_data)
    return train, eval_data


def _linear(*splits: FederatedDataset) -> Model:
    for columns in (split.columns for split in splits):
        if not {"x", "y"} <= columns.keys() or columns["y"].dtype.kind not in "iub":
            raise ValueError(
                "The default model needs a column `x` and classes in `y`. Give `model`."
            )
    highest = max(int(split.columns["y"].max(initial=1)) for split in splits)
    return models.linear(splits[0].columns["x"].shape[1:], highest + 1)
