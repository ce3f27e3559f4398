"""`simulate`: it checks a user's call, has the driver run it, and warns if it has gone wrong."""

import contextlib
import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import jax
import numpy as np

import fedjax_core as fc
from fedjax_core._util._checks import MAX_SEED, check_flags, check_instance, check_integer
from fedjax_core._util._files import check_folder
from fedjax_core._util._tracebacks import user_frames
from fedjax_core._util._trees import is_key

from .._evaluation import check_eval_data, check_training_data, evaluate
from .._round._asynchrony import has_versions, with_rows
from .._round._compose import LearningProcess
from ..data import FederatedDataset
from ._accounting import EpsilonTracker, warn_of_other_divisors
from ._checkpoints import is_writer
from ._clock import source_for
from ._logs import DEFAULT_FORMATS, check_formats
from ._loop import Plan, Run, drive
from ._progress import Advice, Progress, problems
from ._samplers import Sampling
from ._secret import Secret
from ._system import System
from ._watching import (
    Callback,
    Callbacks,
    EarlyStopping,
    EvalData,
    Evaluation,
    Patience,
    argument_name,
    best_criterion,
    by_name,
    check_interval,
    copy_of,
    takes,
)

_MOST_ROUNDS = 10**8  # A round takes about a kilobyte of the history.
_GIVEN_STATE = "It does not cover what `initial_state` had learned before"
_GIVEN_SEED = ", and the seed that made that state must be secret too."


@user_frames
def simulate(
    process: LearningProcess | fc.IterativeProcess,
    train: FederatedDataset,
    *,
    rounds: int,
    clients_per_round: int | None = None,
    sampling: Sampling = "uniform",
    client_dropout: float = 0.0,
    seed: int = 0,
    eval_data: EvalData | None = None,
    eval_every: int | None = None,
    delta: float | None = None,
    target_epsilon: float | None = None,
    hypothetical_population: int | None = None,
    callbacks: Iterable[Callback] = (),
    callback_every: int = 1,
    early_stopping: EarlyStopping | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    log_formats: Sequence[str] = DEFAULT_FORMATS,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    executor: fc.Executor | fc.EagerExecutor | None = None,
    progress: bool = True,
    initial_state: Any = None,
    keep_best: str | tuple[str, Literal["min", "max"]] | None = None,
    allow_changes: bool = False,
    secret_key: bytes | None = None,
    system: System | None = None,
) -> Run:
    """Runs a process for some rounds, each on a fresh sample of the clients.

    Args:
      process: A learning algorithm, or any iterative process whose `next(state, cohort)` gives
        `(state, metrics)`. Metrics that have no names, or that are called `round`, `eval` or
        `epsilon`, go under `metrics` in the history.
      train: The population.
      rounds: The round to end with. Those in a checkpoint count.
      clients_per_round: The size of a cohort, or its mean under Poisson sampling. For cohorts that
        you give it is optional, and the most that one may have. Under an asynchronous algorithm, it
        is the number of clients at work.
      sampling: `"uniform"` (or `"fixed"`) draws that many clients without replacement, and
        `"size_weighted"` does so in proportion to their examples. Under `"poisson"` each client
        joins each round on its own. Or give a `Sampler`, or each round's ids: as a list of lists,
        or as a function of the round (from 1) and a NumPy generator that is seeded for it.
      client_dropout: The chance that a sampled client does not report, and counts in nothing.
      seed: Fixes the initial weights, the cohorts and all other randomness. If the process's
        `initialize` takes no seed, `fc.reseed` replaces the keys in its state.
      eval_data: What to measure after the last round: a data set for the model, a function of the
        state that gives numbers by name, or a dict of such data sets and functions.
      eval_every: Also evaluates after every so many rounds. With `keep_best` on an evaluation it
        is 1 by default.
      delta: Puts `epsilon` in the history: an upper bound for the rounds so far, under the sampling
        that ran. It needs a private aggregator, and raises if no epsilon holds for the algorithm. A
        round without clients still adds noise and is accounted, since skipping it would show that
        it was empty.
      target_epsilon: Stops after the last round whose epsilon is at most this. If that is before
        `rounds`, the run's `privacy` says so.
      hypothetical_population: With a private aggregator's `noise_cohort_size`, also records
        `hypothetical_epsilon`: that of the larger cohorts, drawn from so many clients.
      callbacks: Functions of a round's record and the state after it. If one returns `True`, the
        run ends there.
      callback_every: Calls them after every so many rounds.
      early_stopping: Ends the run when a metric has stopped improving.
      log_dir: A folder for logs, written as the run goes. Another run's logs are never replaced.
      log_formats: Some of `"csv"`, `"jsonl"` and `"tensorboard"`.
      checkpoint_dir: A folder for checkpoints. If it has one of this run, the run goes on from
        there; one of a different run is refused. Evaluation functions and the code behind
        `jax.pure_callback` cannot be traced, so they are compared by their results after round 1,
        to three digits. Under `jax.distributed` the folder must be shared, and only process 0
        writes.
      checkpoint_every: Saves after every so many rounds; by default, about every 10 seconds. The
        first round and the last, also on Ctrl-C, are always saved.
      executor: By default, the one that is selected.
      progress: Whether to show a progress bar, on standard error or in the notebook.
      initial_state: The state to start from, in place of `process.initialize`'s. It is copied.
      keep_best: A column of the history, such as `"eval/loss"`. The run's `best` has the round in
        which it was best, and the weights after it. Unless the name ends in `loss`, `error`,
        `accuracy`, `auc` or `average_precision`, give `(column, "min")` or `(column, "max")`.
      allow_changes: Resumes a checkpoint whose settings differ, and records that in the run's
        `changes`. After a change to the training, the run has no epsilon. Early stopping starts
        with fresh patience, and asynchronous clients that were at work are given up.
      secret_key: At least 16 random bytes, on which the noise, the cohorts and the batches then
        depend, so that `seed` may be public. It is never stored, and a resume needs it again. The
        initial weights still follow from `seed` alone.
      system: The clients' durations and availability, and a deadline. The history then has `time`,
        the simulated seconds at the end of each round.
    """
    _check_process(process)
    check_instance("train", train, FederatedDataset)
    check_flags(allow_changes=allow_changes)
    rounds = check_integer("rounds", rounds, 1)
    seed = check_integer("seed", seed, 0, MAX_SEED)
    secret = None if secret_key is None else Secret(secret_key)
    drawn = clients_per_round, sampling, seed, client_dropout, secret
    source = source_for(process, system, train, *drawn)
    source.check_rounds(rounds)
    evaluated = by_name(eval_data)
    eval_every = check_interval("eval_every", eval_every, "eval_data", eval_data)
    criterion = None if keep_best is None else best_criterion(keep_best)
    if criterion and criterion.is_on_evaluation:
        eval_every = check_interval("keep_best", eval_every or 1, "eval_data", eval_data)
    saves = check_interval("checkpoint_every", checkpoint_every, "checkpoint_dir", checkpoint_dir)
    formats = check_formats(log_formats)
    if log_dir is None and formats != DEFAULT_FORMATS:
        raise ValueError("`log_formats` needs `log_dir`.")
    if delta is None and (target_epsilon is not None or hypothetical_population is not None):
        raise ValueError("`target_epsilon` and `hypothetical_population` need `delta`.")
    if isinstance(process, LearningProcess):
        process = process.for_population(train)
        if clients_per_round is not None:
            process.aggregator.check_cohort(source.first_capacity)
    initialize = _seeded_initialize(process, seed)
    plan = Plan(
        process,
        source,
        rounds,
        state=None,
        initialize=initialize if initial_state is None else None,
        callbacks=Callbacks(callbacks, callback_every),
        patience=None if early_stopping is None else Patience(early_stopping, eval_every),
        keep_best=criterion,
        checkpoint_dir=_check_folder("checkpoint_dir", checkpoint_dir),
        checkpoint_every=saves,
        allow_changes=bool(allow_changes),
        log_dir=_check_folder("log_dir", log_dir),
        log_formats=formats,
    )

    # A huge `rounds` is a way to say "until it stops", or "until I interrupt it".
    ways_out = plan.callbacks.every, early_stopping, target_epsilon, checkpoint_dir, log_dir
    if rounds > _MOST_ROUNDS and not any(ways_out):
        raise ValueError(
            f"`rounds` is {rounds:,}, and the history of over {_MOST_ROUNDS:,} rounds would not "
            "fit in memory. Give fewer, or something that stops the run."
        )

    with executor or contextlib.nullcontext():
        plan.state = initialize()
        if initial_state is not None:
            plan.state = _given_state(process, initial_state, plan.state, delta is not None)
        if secret:
            plan.state = secret.rekeyed(plan.state)
        if delta is not None:
            _check_choices_are_private(plan)
            budget = delta, target_epsilon, hypothetical_population
            plan.tracker = EpsilonTracker(process, plan.state, source, rounds, *budget)
            plan.rounds = plan.tracker.last_round
        advice = Advice("", "")
        if isinstance(process, LearningProcess):
            is_eval_bad = False
            for name, data in evaluated.items():
                if isinstance(data, FederatedDataset):
                    is_eval_bad |= check_eval_data(train, data, process.model, argument_name(name))
            advice = Advice.for_data(check_training_data(process, train), is_eval_bad)
        warn_of_other_divisors(process, plan.state, source)
        if eval_data is not None:
            plan.evaluation = Evaluation(eval_data, eval_every, process, source)

        with contextlib.closing(Progress(plan.rounds, progress and is_writer(), advice)) as shown:
            plan.on_records = shown.show
            run = drive(plan)
        first_state = initialize if initial_state is None else lambda: initial_state
        initial_loss = functools.partial(_initial_loss, plan, run, first_state)
        found = list(problems(run.history, advice, initial_loss))
    if not found and not run.is_finite:
        found.append(f"The trained weights are not finite. {advice.training}")
    for problem in found:
        if problem != shown.warning:
            warnings.warn(problem, RuntimeWarning, stacklevel=3)
    if run.privacy and initial_state is not None:
        return dataclasses.replace(
            run, privacy=f"{run.privacy}\n{_GIVEN_STATE}{'.' if secret else _GIVEN_SEED}"
        )
    return run


def _check_process(process: Any) -> None:
    if isinstance(process, LearningProcess):
        return
    if not isinstance(process, fc.IterativeProcess):
        raise TypeError(
            "`process` must be a LearningProcess or an fc.IterativeProcess, but got a "
            f"{type(process).__name__}."
        )
    signature = process.next.type_signature
    is_pair = isinstance(signature.result, fc.StructType) and len(signature.result) == 2
    is_state_alone = process.state_type.is_assignable_from(signature.result)
    if not takes(process.next, 2) or not is_pair or is_state_alone:
        raise TypeError(
            "`simulate` needs a process whose `next(state, cohort)` gives `(state, metrics)`, but "
            f"this one is {str(signature)[:500]}. If there are no metrics, return `state, ()`."
        )


def _check_folder(name: str, folder: Any) -> Any:
    return None if folder is None else check_folder(name, folder)


def _seeded_initialize(process: Any, seed: int) -> Callable[[], Any]:
    if not isinstance(process.initialize, fc.Computation) and takes(process.initialize, 1):
        return lambda: process.initialize(seed)
    # An aggregator without a seed has new keys whenever it is built, and no run could be repeated.
    return lambda: fc.reseed(process.initialize(), seed)


def _given_state(process: Any, given: Any, fresh: Any, is_accounted: bool) -> Any:
    """A copy of the user's state, in the types and the containers of the process's own."""
    is_learning = isinstance(process, LearningProcess)
    if has_versions(given):  # No client of the new run has started from the old versions.
        given = with_rows(given, 1)
    like = fc.at_server(fc.type_of(fresh)) if is_learning else process.state_type
    state = copy_of(fc.federated_computation(lambda initial_state: initial_state, like)(given))
    if is_learning and "population" in state:
        own, ids = state["population"], fresh["population"]["ids"]
        if own["has_trained"].any() and not np.array_equal(own["ids"], ids):
            raise ValueError(
                "`initial_state` holds the weights of other clients than those of `train`. To go "
                "on from the shared weights alone, use `set_model_weights` on a new state."
            )
        own["ids"] = ids
    if not is_accounted:
        return state
    # A mechanism's state may hold settings, and shows whether it has released anything.
    pair = [state, fresh]
    if is_learning:
        pair = [(x["round"], x["aggregator"]) for x in pair]
    leaves = zip(*map(jax.tree.leaves, pair), strict=True)
    if not all(is_key(a) or np.array_equal(a, b) for a, b in leaves):
        raise ValueError(
            "No epsilon holds from this `initial_state`, which has done rounds or is of another "
            "aggregator. To go on with a private run, resume its `checkpoint_dir`. To start from "
            "public weights, give process.set_model_weights(process.initialize(seed), weights)."
        )
    return state


def _check_choices_are_private(plan: Plan) -> None:
    choices = {"stops": plan.patience and plan.patience.criterion, "keeps the best": plan.keep_best}
    for verb, criterion in choices.items():
        if criterion and not criterion.is_on_evaluation:
            raise ValueError(
                f"No epsilon holds if the run {verb} by `{criterion.metric}`, which may have no "
                "noise. Go by a metric of `eval_data`, or leave `delta` out."
            )


def _initial_loss(
    plan: Plan, run: Run, first_state: Callable[[], Any], column: str, round_number: int
) -> float:
    """The initial model's loss on the data behind this entry of the history, or NaN."""
    process, source = plan.process, plan.source
    named = plan.evaluation.named if plan.evaluation else {}
    data = {f"eval/{name}/loss".replace("//", "/"): x for name, x in named.items()}.get(column)
    if not isinstance(process, LearningProcess):
        return math.nan
    # A model's evaluation may not suit its training data, which must not cost the user the run.
    with contextlib.suppress(LookupError, TypeError, ValueError):
        if column == "train/loss":
            data = source.data.select(run.cohorts[round_number - 1])
        if isinstance(data, FederatedDataset):
            weights = process.get_model_weights(first_state())
            return float(evaluate(process.model, weights, data, seed=source.seed)["loss"])
    return math.nan
