"""The training loop: sample a cohort, run a round, evaluate, record."""

import contextlib
import dataclasses
import html
import os
import secrets
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import fedjax_core as fc
from fedjax_core._util._checks import MAX_SEED, check_instance, check_integer
from fedjax_core._util._files import check_folder, occupied

from .._evaluation import evaluator
from .._evaluation._matching import check_eval_data
from .._round._compose import LearningProcess
from .._round._leaks import check_only_aggregator_learns
from ..data import FederatedDataset
from ._accounting import Ledger, warn_of_other_divisors
from ._history import History
from ._hosts import is_writer
from ._logs import DEFAULT_FORMATS, Logs, check_formats
from ._loop import Loop
from ._plan import Plan, Position
from ._progress import Progress, problems
from ._resuming import Keeper
from ._sampling import Sampler, Sampling
from ._watching import Callback, Callbacks, EarlyStopping, Patience


@dataclasses.dataclass(frozen=True)
class Run:
    """The outcome of `simulate`.

    Attributes:
      state: The state after the last round.
      history: The metrics of all rounds.
      privacy: If `delta` was given: the guarantee, what it assumes and what it omits, in words.
    """

    state: Any = dataclasses.field(repr=False)
    history: History
    privacy: str | None = dataclasses.field(default=None, repr=False)

    def _repr_html_(self) -> str:
        lines = (self.privacy or "").splitlines()
        privacy = "".join(f"<p>{html.escape(line)}</p>" for line in lines)
        return f"<div>{self.history._repr_html_()}{privacy}</div>"


def simulate(
    process: LearningProcess,
    train: FederatedDataset,
    *,
    rounds: int,
    clients_per_round: int | None = None,
    sampling: Sampling = "uniform",
    client_dropout: float = 0.0,
    seed: int = 0,
    eval_data: FederatedDataset | None = None,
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
) -> Run:
    """Trains for some rounds, each on a fresh sample of the clients.

    Args:
      process: The algorithm.
      train: The population.
      rounds: The round to end with. Those in a checkpoint count.
      clients_per_round: The size of a cohort, or its mean under Poisson sampling. For cohorts that
        you give it is optional, and the most that one may have.
      sampling: `"uniform"` (or `"fixed"`) draws that many clients without replacement, and
        `"size_weighted"` does so in proportion to their examples. Under `"poisson"` each client
        joins each round on its own. Or give each round's ids: as a list of lists, or as a function
        of the round (from 1) and a NumPy generator that follows from the seed and the round.
      client_dropout: The chance that a sampled client does not report, and counts in nothing.
      seed: Fixes the initial weights, the cohorts and all other randomness.
      eval_data: The model is evaluated on all of it after the last round.
      eval_every: Also evaluates after every so many rounds.
      delta: Puts `epsilon` in the history: an upper bound for the rounds so far, under the sampling
        that ran. It needs a private aggregator, and raises if no epsilon holds for the algorithm.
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
        there; one of a different run is refused.
      checkpoint_every: Saves after every so many rounds; by default, about every 10 seconds. The
        first round and the last, also on Ctrl-C, are always saved.
      executor: By default, the one that is selected.
      progress: Whether to show a progress bar, on standard error or in the notebook.
    """
    check_instance("process", process, LearningProcess)
    check_instance("train", train, FederatedDataset)
    rounds = check_integer("rounds", rounds, 1)
    seed = check_integer("seed", seed, 0, MAX_SEED)
    sampler = Sampler(train, clients_per_round, sampling, seed, client_dropout)
    eval_every = _check_interval("eval_every", eval_every, "eval_data", eval_data)
    saves = _check_interval("checkpoint_every", checkpoint_every, "checkpoint_dir", checkpoint_dir)
    kept = None if checkpoint_dir is None else check_folder("checkpoint_dir", checkpoint_dir)
    logged = None if log_dir is None else check_folder("log_dir", log_dir)
    formats = check_formats(log_formats)
    if logged is None and formats != DEFAULT_FORMATS:
        raise ValueError("`log_formats` needs `log_dir`.")
    watchers = Callbacks(callbacks, callback_every)
    patience = None if early_stopping is None else Patience(early_stopping, eval_every)

    process = process.for_population(train.num_clients)
    aggregator, ledger = process._parts.aggregator, None
    if delta is not None:
        ledger = Ledger(aggregator, sampler, rounds, delta, target_epsilon, hypothetical_population)
        rounds = ledger.last_round
        _check_stops_privately(early_stopping)
    elif target_epsilon is not None or hypothetical_population is not None:
        raise ValueError("`target_epsilon` and `hypothetical_population` need `delta`.")
    sampler.check_rounds(rounds)
    warn_of_other_divisors(aggregator, sampler)
    evaluate = None
    if eval_data is not None:
        check_eval_data(train, eval_data)
        evaluate = evaluator(process.model, eval_data, None, seed)
    plan = Plan(
        process, sampler, rounds, eval_data, evaluate, eval_every, ledger, watchers, patience, saves
    )

    with executor or contextlib.nullcontext(), contextlib.ExitStack() as stack:
        position = Position(process.initialize(seed))
        if ledger:
            check_only_aggregator_learns(process._parts, position.state, sampler.cohort(1))
        keeper, logs = Keeper(kept, plan, position.state) if kept else None, None
        for folder in {kept, logged} if is_writer() else ():
            if folder is not None:
                stack.enter_context(occupied(folder))
        if keeper:
            keeper.resume(position)
        if logged and is_writer():
            name = keeper.name if keeper else secrets.token_hex(8)
            logs = Logs(logged, formats, name, position.records)
            stack.callback(logs.close)
        bar = stack.enter_context(contextlib.closing(Progress(rounds, progress and is_writer())))
        Loop(plan, position, keeper, logs, bar).run()
    for problem in problems(position.records):
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
    return Run(position.state, History(position.records), ledger.statement() if ledger else None)


def _check_interval(name: str, every: int | None, needed: str, given: Any) -> int | None:
    if every is not None and given is None:
        raise ValueError(f"`{name}` needs `{needed}`.")
    return None if every is None else check_integer(name, every, 1)


def _check_stops_privately(rule: EarlyStopping | None) -> None:
    if rule is not None and not rule._is_on_evaluation:
        raise ValueError(
            f"No epsilon holds if the run stops by `{rule.metric}`, which may have no noise. Stop "
            "by a metric of `eval_data`, or leave `delta` out."
        )
