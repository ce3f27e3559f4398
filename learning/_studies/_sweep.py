"""Many runs of one algorithm, from one compilation."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

import fedjax_core as fc
from fedjax_core._util._checks import check_instance, check_integer

from .._evaluation import evaluator
from .._evaluation._matching import check_eval_data
from .._evaluation._pieces import Pieces
from .._round._compose import LearningProcess
from .._round._leaks import check_only_aggregator_learns
from .._runs import History
from .._runs._accounting import Ledger, warn_of_other_divisors
from .._runs._plan import is_due_or_last
from .._runs._progress import progress_bar
from .._runs._records import Record, to_host
from .._runs._sampling import Sampler, Sampling
from ..data import FederatedDataset
from ._sweep_grid import Point, Settings, points_of, seeds_of
from ._sweep_program import Build, Program, default_width
from ._sweep_results import ALONE, Sweep, SweepRun

# A round's metrics are read this many rounds later, so that the device never waits for the host.
_ROUNDS_IN_FLIGHT = 2


def sweep(
    make_process: Build | LearningProcess,
    train: FederatedDataset,
    *,
    rounds: int,
    clients_per_round: int | None = None,
    settings: Settings | None = None,
    seeds: Iterable[int] = (0,),
    sampling: Sampling = "uniform",
    client_dropout: float = 0.0,
    eval_data: FederatedDataset | None = None,
    eval_every: int | None = None,
    delta: float | None = None,
    runs_at_once: int | None = None,
    executor: fc.Executor | None = None,
    progress: bool = True,
) -> Sweep:
    """Runs each combination of numeric settings with each seed, and compiles only once.

    Each run equals `simulate(make_process(**its_settings), train, seed=its_seed, ...)` within
    rounding. Arguments that are not described here are those of `simulate`.

    Args:
      make_process: `make_process(**settings)` gives the algorithm. It is called with each
        combination's numbers, which checks them, and then with traced floats. Without `settings`,
        the process itself will do.
      settings: A dict of lists, for all their combinations, or a list of dicts.
      seeds: Each fixes a run's initial weights, cohorts and other randomness.
      delta: Puts `epsilon` in each history. It holds for that run alone, and not for the sweep.
      runs_at_once: How many runs of one seed are `vmap`ped together; 1 runs them one after
        another. By default, as many as is faster for the model's size.
    """
    check_instance("train", train, FederatedDataset)
    rounds = check_integer("rounds", rounds, 1)
    points, seeds = points_of(settings), seeds_of(seeds)
    samplers = [Sampler(train, clients_per_round, sampling, seed, client_dropout) for seed in seeds]
    samplers[0].check_rounds(rounds)
    if eval_every is not None and eval_data is None:
        raise ValueError("`eval_every` needs `eval_data`.")
    every = rounds if eval_every is None else check_integer("eval_every", eval_every, 1)
    if isinstance(executor, fc.EagerExecutor):
        raise TypeError("A sweep is compiled. To debug a run eagerly, use `simulate`.")
    build = _builder(make_process, points[0], train.num_clients)
    processes = [_checked(build, point) for point in points]
    ledgers = []
    for process in processes:
        aggregator = process._parts.aggregator
        warn_of_other_divisors(aggregator, samplers[0])
        if delta is not None:
            ledgers.append(Ledger(aggregator, samplers[0], rounds, delta, None, None))
    if eval_data is not None:  # Data that does not suit the model fails now, and not at the end.
        check_eval_data(train, eval_data)
        evaluator(processes[0].model, eval_data, None, 0)

    def is_evaluated(number: int) -> bool:
        return eval_data is not None and is_due_or_last(number, every, rounds)

    runs: dict[tuple[int, int], SweepRun] = {}
    with executor or contextlib.nullcontext(), contextlib.ExitStack() as stack:
        cohort, state = samplers[0].cohort(1), jax.eval_shape(processes[0].initialize)
        if ledgers:
            check_only_aggregator_learns(processes[0]._parts, state, cohort)
        weights = processes[0].get_model_weights(state).trainable
        if runs_at_once is None:
            runs_at_once = default_width(weights, state, cohort.capacity)
        batches = -(-len(points) // check_integer("runs_at_once", runs_at_once, 1))
        pieces = None if eval_data is None else Pieces(eval_data, None)
        program = Program(build, points, -(-len(points) // batches), cohort, pieces, weights)
        total = len(points) * len(seeds) * rounds
        bar = stack.enter_context(progress_bar(total=total, disable=not progress))
        for sampler in samplers:
            for start in range(0, len(points), program.width):
                batch = points[start : start + program.width]
                results = _run_batch(program, batch, sampler, rounds, is_evaluated, bar.update)
                for i, (state, records) in enumerate(results, start):
                    runs[i, sampler.seed] = SweepRun(
                        state,
                        *_accounted(records, ledgers[i] if ledgers else None, every),
                        settings=dict(points[i]),
                        seed=sampler.seed,
                    )
    result = Sweep(runs[i, seed] for i in range(len(points)) for seed in seeds)
    if failed := sum(
        bool(row["rejected_clients"] or row["skipped_rounds"]) for row in result.table
    ):
        warnings.warn(
            f"{failed} of {len(result)} runs rejected updates that held NaN or Inf, or skipped "
            "rounds. See `rejected_clients` and `skipped_rounds` in the table.",
            RuntimeWarning,
            stacklevel=2,
        )
    return result


def _builder(make_process: Any, point: Point, population: int) -> Build:
    if not callable(make_process) and (point or not isinstance(make_process, LearningProcess)):
        raise TypeError(
            f"`make_process` must be a function of ({', '.join(point)}) that gives a "
            f"LearningProcess, but got {make_process!r}."
        )

    def build(**settings: Any) -> LearningProcess:
        process = make_process(**settings) if callable(make_process) else make_process
        check_instance("make_process(...)", process, LearningProcess)
        return process.for_population(population)

    return build


def _checked(build: Build, point: Point) -> LearningProcess:
    try:
        return build(**point)
    except (TypeError, ValueError) as error:
        error.add_note(f"The sweep's settings were {point}.")
        raise


def _run_batch(
    program: Program,
    points: Sequence[Point],
    sampler: Sampler,
    rounds: int,
    is_evaluated: Callable[[int], bool],
    count_rounds: Callable[[int], Any],
) -> Iterator[tuple[Any, list[Record]]]:
    """Each point's last state and its records."""
    values, seed = program.values(points), np.uint32(sampler.seed)
    state = program.initialize(values, seed)
    records: list[list[Record]] = [[] for _ in points]
    pending: collections.deque[Any] = collections.deque()
    for number in range(1, rounds + 1):
        state, metrics = program.step(values, state, sampler.cohort(number))
        if is_evaluated(number):
            metrics["eval"] = program.evaluate(values, state, seed)
        pending.append(metrics)
        while len(pending) > (_ROUNDS_IN_FLIGHT if number < rounds else 0):
            measured = program.metrics_of(pending.popleft(), len(points))
            for own, metrics in zip(records, measured, strict=True):
                own.append({"round": len(own) + 1, **to_host(metrics)})
            count_rounds(len(points))
    return zip(program.states_of(state, len(points)), records, strict=True)


def _accounted(
    records: list[Record], ledger: Ledger | None, every: int
) -> tuple[History, str | None]:
    if ledger is None:
        return History(records), None
    spent = (record | ledger.spent(record["round"], every) for record in records)
    return History(spent), f"{ledger.statement()}\n{ALONE}"
