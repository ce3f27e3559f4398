"""Many runs of one algorithm, from one compilation."""

import contextlib
import dataclasses
import functools
import html
import itertools
import math
import os
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_core as fc
from fedjax_core._util._checks import check_instance, check_integer
from fedjax_core._util._files import check_folder
from fedjax_core._util._optional import require
from fedjax_core._util._tracebacks import user_frames
from fedjax_core._util._trees import is_key

from .._evaluation import check_eval_data, check_training_data, direction, state_evaluator
from .._round import LearningProcess
from .._round._asynchrony import has_versions
from .._runs import History, Run, System
from .._runs._accounting import EpsilonTracker, round_up, warn_of_other_divisors
from .._runs._clock import source_for
from .._runs._history import blank_if_untrained, flatten
from .._runs._identity import describe_data
from .._runs._loop import Plan, drive
from .._runs._progress import divergence, progress_bar
from .._runs._samplers import CohortSource, Sampling
from .._runs._secret import Secret
from .._runs._watching import EvalData, Evaluation, argument_name, by_name, check_interval
from ..data import FederatedDataset
from ._batching import BatchedRound, Build, Point, default_width, metrics_of_run
from ._choices import seeds_of
from ._comparison import aligned
from ._grid import EACH_ALONE

Settings = Mapping[str, Any] | Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepRun(Run):
    """A `Run`, with the `settings` and the `seed` that it had."""

    settings: Point
    seed: int


class Sweep(Sequence[SweepRun]):
    """The runs of a sweep: for each combination of settings in turn, one a seed.

    A run has `settings`, `seed`, `history`, `state`, `cohorts`, `privacy` and `epsilon_by_client`.
    """

    def __init__(self, runs: Iterable[SweepRun]) -> None:
        self._runs = list(runs)

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, index: Any) -> Any:
        return self._runs[index]

    @property
    def table(self) -> list[dict[str, Any]]:
        """A row for each run: its settings and seed, its last round's metrics, and its failures.

        `rejected_clients` and `skipped_rounds` count over all rounds. A training metric is NaN if
        no example was behind it.
        """
        return [{**run.settings, "seed": run.seed, **_outcome(run)} for run in self]

    def best(self, metric: str = "eval/loss", *, higher_is_better: bool | None = None) -> Point:
        """The settings with the best mean over the seeds. One with a NaN run is never the best.

        Args:
          metric: A column of `table`.
          higher_is_better: Not needed for an accuracy, an AUC, a loss or an error.
        """
        rows, is_gain = self.table, direction(metric, higher_is_better)
        if metric not in rows[0]:
            raise KeyError(f"The table has no `{metric}`. It has: {', '.join(rows[0])}.")
        if is_gain is None:
            raise ValueError(f"Say which way `{metric}` is better, with `higher_is_better`.")
        by_point: dict[Any, list[float]] = {}
        for run, row in zip(self, rows, strict=True):
            by_point.setdefault(tuple(run.settings.items()), []).append(row[metric])
        means = {
            point: statistics.fmean(values)
            for point, values in by_point.items()
            if not any(map(math.isnan, values))
        }
        if not means:
            raise ValueError(f"Every setting has a run whose `{metric}` is NaN.")
        return dict((max if is_gain else min)(means, key=means.__getitem__))

    def to_dataframe(self) -> Any:
        """`table` as a pandas DataFrame."""
        return require("pandas", "plot").DataFrame(self.table)

    def _cells(self) -> list[list[str]]:
        rows = self.table
        return [list(rows[0]), *([_text(*item) for item in row.items()] for row in rows)]

    def _statement(self) -> list[str]:
        """Each line of the runs' privacy statements, once. The guarantees come first."""
        statements = [(run.privacy or "").splitlines() for run in self]
        by_position = itertools.chain(*itertools.zip_longest(*statements))
        return list(filter(None, dict.fromkeys(by_position)))

    def __repr__(self) -> str:
        return "\n".join([aligned(self._cells()), *self._statement()])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        head, *body = self._cells()
        rows = "".join(row("td", cells) for cells in body)
        table = f"<table><thead>{row('th', head)}</thead><tbody>{rows}</tbody></table>"
        return table + "".join(f"<p>{html.escape(line)}</p>" for line in self._statement())


@user_frames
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
    eval_data: EvalData | None = None,
    eval_every: int | None = None,
    delta: float | None = None,
    runs_at_once: int | None = None,
    executor: fc.Executor | None = None,
    progress: bool = True,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    secret_key: bytes | None = None,
    system: System | None = None,
) -> Sweep:
    """Runs each combination of numeric settings with each seed, and compiles only once.

    Each run equals `simulate(make_process(**its_settings), train, seed=its_seed, ...)` within
    rounding. Arguments that are not described here are those of `simulate`.

    Args:
      make_process: `make_process(**settings)` gives the algorithm. It is called with each
        combination's numbers, which checks them, and then with traced floats. Without `settings`,
        the process itself will do.
      settings: A dict of lists, for all their combinations, or a list of dicts. A setting with one
        value is never traced. The others cannot fix a size, decide an `if`, go into the text of an
        aggregator's spec, or be a privacy budget.
      seeds: Each fixes a run's initial weights, cohorts and other randomness.
      delta: Puts `epsilon` in each history. It holds for that run alone, and not for the sweep.
      runs_at_once: How many runs of one seed share one `vmap`; 1 runs them one after
        another. By default, as many as is faster for the model's size.
      checkpoint_dir: A folder with a subfolder of checkpoints for each seed and batch of runs. The
        same call goes on from there, also with more rounds or seeds. Any other is refused.
        `load_weights` does not read these checkpoints. Repeat the call, and read each run's
        `state`.
    """
    check_instance("train", train, FederatedDataset)
    if not isinstance(seeds, Iterable):
        raise TypeError(f"`seeds` must be a list, such as range(3), but got {seeds!r}.")
    rounds = check_integer("rounds", rounds, 1)
    points, seeds = _points_of(settings), seeds_of(seeds)
    secret = None if secret_key is None else Secret(secret_key)
    evaluated = by_name(eval_data)
    eval_every = check_interval("eval_every", eval_every, "eval_data", eval_data)
    saves = check_interval("checkpoint_every", checkpoint_every, "checkpoint_dir", checkpoint_dir)
    folder = None if checkpoint_dir is None else check_folder("checkpoint_dir", checkpoint_dir)
    if isinstance(executor, fc.EagerExecutor):
        raise TypeError("A sweep is compiled. To debug a run eagerly, use `simulate`.")
    build = _builder(make_process, points[0], train)
    processes = [_checked(build, point) for point in points]
    model, drawn = processes[0].model, (processes[0], system, train, clients_per_round, sampling)
    new_source = functools.partial(source_for, *drawn, dropout=client_dropout, secret=secret)
    first_source = new_source(seeds[0])
    first_source.check_rounds(rounds)

    runs: dict[tuple[int, int], SweepRun] = {}
    with executor or contextlib.nullcontext(), contextlib.ExitStack() as stack:
        check_training_data(processes[0], train)
        fingerprints = {}
        for name, test in evaluated.items():
            if isinstance(test, FederatedDataset):  # If it does not suit the model, this fails now.
                check_eval_data(train, test, model, argument_name(name))
                state_evaluator(processes[0], test, train, 0, argument_name(name))
                fingerprints[argument_name(name)] = describe_data(test)
        tracker_for = functools.partial(_tracker, rounds=rounds, delta=delta)
        trackers = [tracker_for(process, first_source) for process in processes]
        batched = _batched_round(build, points, processes[0], first_source, runs_at_once)
        evaluators = {name: batched.evaluator(x, model) for name, x in evaluated.items()}
        total = len(points) * len(seeds) * rounds
        bar = stack.enter_context(progress_bar(total=total, disable=not progress))
        for seed, start in itertools.product(seeds, range(0, len(points), batched.width)):
            members = slice(start, start + batched.width)
            batch = _Batch(batched, points[members], processes[members], seed)
            source = new_source(seed) if runs else first_source
            source.is_accounted = delta is not None
            plan = Plan(batch, source, rounds, batch.first_state(secret), batch.initialize)
            plan.settings = {"settings": batch.points, "runs_at_once": batched.width} | fingerprints
            plan.checkpoint_dir = folder and folder / f"seed-{seed}-from-{start}"
            plan.shares_parent, plan.has_run_axis = True, batched.width > 1
            plan.checkpoint_every, plan.on_records = saves, functools.partial(batch.count, bar)
            if evaluators:
                plan.evaluation = Evaluation(
                    batch.bound(evaluators, evaluated, train), eval_every, batch, source
                )
            for i, run in enumerate(batch.split(drive(plan)), start):
                tracker = trackers[i]
                if tracker and tracker.counts_visits and source is not first_source:
                    tracker = tracker_for(processes[i], source)  # Each seed has its own visits.
                runs[i, seed] = _accounted(run, tracker, eval_every or rounds)
            bar.update(len(runs) * rounds - bar.n)  # These rounds were in a checkpoint.
    result = Sweep(runs[i, seed] for i in range(len(points)) for seed in seeds)
    _warn_of_failures(result)
    return result


class _Batch:
    """The runs of one seed that are `vmap`ped together, as one process for the driver.

    Attributes:
      settings: Each run's own process, by which a resume knows the batch after an upgrade.
    """

    def __init__(
        self,
        batched: BatchedRound,
        points: list[Point],
        processes: list[LearningProcess],
        seed: int,
    ) -> None:
        self.points, self.settings = points, {f"run {i}": x for i, x in enumerate(processes)}
        self._batched, self._values, self._seed = batched, batched.values(points), seed

    def initialize(self) -> Any:
        return self._batched.initialize(self._values, np.uint32(self._seed))

    def first_state(self, secret: Secret | None) -> Any:
        """Each run gets the keys that `simulate` would give it."""
        state = self.initialize()
        if secret is None:
            return state
        one = secret.rekeyed(self._batched.states_of(state, 1)[0])
        return jax.tree.map(
            lambda old, new: jnp.broadcast_to(new, old.shape) if is_key(old) else old, state, one
        )

    def next(self, state: Any, cohort: fc.ClientValues) -> Any:
        return self._batched.step(self._values, state, cohort)

    def bound(
        self,
        evaluators: dict[str, Callable[..., Any]],
        evaluated: Mapping[str, Any],
        train: FederatedDataset,
    ) -> EvalData:
        """The evaluators as functions of this batch's state."""
        given = self._values, np.uint32(self._seed), len(self.points)
        functions = {name: functools.partial(x, *given) for name, x in evaluators.items()}
        processes = list(self.settings.values())
        for name, data in evaluated.items():
            # A run's own settings may decide how its clients' weights are made.
            if processes[0].is_personalized and isinstance(data, FederatedDataset):
                own = [state_evaluator(x, data, train, self._seed, name) for x in processes]
                functions[name] = functools.partial(self._batched.call_each, own)
        return functions.get("", functions)

    def count(self, bar: Any, records: list[Any]) -> None:
        bar.update(len(self.points) * len(records))

    def split(self, run: Run) -> Iterator[SweepRun]:
        for i, state in enumerate(self._batched.states_of(run.state, len(self.points))):
            history = History([blank_if_untrained(metrics_of_run(x, i)) for x in run.history])
            settings = dict(self.points[i])
            yield SweepRun(state, history, cohorts=run.cohorts, settings=settings, seed=self._seed)


def _batched_round(
    build: Build,
    points: list[Point],
    first: LearningProcess,
    source: CohortSource,
    runs_at_once: int | None,
) -> BatchedRound:
    """Its batches are as even as they can be, since a short one costs as much as a full one."""
    cohort, state = source.first_cohort(), jax.eval_shape(first.initialize)
    weights = first.get_model_weights(state).trainable
    if runs_at_once is None:
        # An asynchronous run may come to hold a version of the model for each client at work.
        versions = source.clients_per_round if has_versions(state) else None
        runs_at_once = default_width(weights, state, cohort.capacity, versions or 0)
    batches = -(-len(points) // check_integer("runs_at_once", runs_at_once, 1))
    return BatchedRound(build, points, -(-len(points) // batches), source.timed(1, cohort))


def _tracker(
    process: LearningProcess, source: CohortSource, rounds: int, delta: float | None
) -> EpsilonTracker | None:
    if delta is None and not process.aggregator.is_private:
        return None  # Reading the round's graph would cost a trace for each combination.
    state = jax.eval_shape(process.initialize)
    warn_of_other_divisors(process, state, source)
    return None if delta is None else EpsilonTracker(process, state, source, rounds, delta)


def _accounted(run: SweepRun, tracker: EpsilonTracker | None, exact_every: int) -> SweepRun:
    if tracker is None:
        return run
    history = History([x | tracker.spent(x["round"], exact_every) for x in run.history])
    privacy, by_client = f"{tracker.statement()}\n{EACH_ALONE}", tracker.by_client()
    return dataclasses.replace(run, history=history, privacy=privacy, epsilon_by_client=by_client)


def _warn_of_failures(runs: Sweep) -> None:
    failed = sum(
        bool(row["rejected_clients"] or row["skipped_rounds"] or divergence(run.history))
        for run, row in zip(runs, runs.table, strict=True)
    )
    if failed:
        warnings.warn(
            f"{failed} of {len(runs)} runs diverged, rejected updates that held NaN or Inf, or "
            "skipped rounds. See the losses, `rejected_clients` and `skipped_rounds` in the table.",
            RuntimeWarning,
            stacklevel=4,
        )


def _builder(make_process: Any, point: Point, train: FederatedDataset) -> Build:
    if not callable(make_process) and (point or not isinstance(make_process, LearningProcess)):
        raise TypeError(
            f"`make_process` must be a function of ({', '.join(point)}) that gives a "
            f"LearningProcess, but got {make_process!r}."
        )

    def build(**settings: Any) -> LearningProcess:
        process = make_process(**settings) if callable(make_process) else make_process
        check_instance("make_process(...)", process, LearningProcess)
        return process.for_population(train)

    return build


def _checked(build: Build, point: Point) -> LearningProcess:
    try:
        return build(**point)
    except (TypeError, ValueError) as error:
        error.add_note(f"The sweep's settings were {point}.")
        raise


def _points_of(settings: Settings | None) -> list[Point]:
    """Each combination of the settings, as Python numbers."""
    if settings is None:
        return [{}]
    if isinstance(settings, Mapping):
        axes = (_listed(f"settings[{name!r}]", values) for name, values in settings.items())
        settings = [dict(zip(settings, row, strict=True)) for row in itertools.product(*axes)]
    rows = _listed("settings", settings)
    if not all(isinstance(row, Mapping) and row.keys() == rows[0].keys() for row in rows):
        raise TypeError(
            "`settings` must be a dict of lists, or a list of dicts with the same names, "
            f"but got {settings!r}."
        )
    if "seed" in rows[0]:
        raise ValueError("`seed` is not a setting. Pass `seeds=`.")
    points = [{name: _number(name, row[name]) for name in rows[0]} for row in rows]
    for values, count in Counter(tuple(point.items()) for point in points).items():
        if count > 1:
            raise ValueError(
                f"`settings` has {dict(values)} twice, which would count one run as two."
            )
    return points


def _listed(name: str, values: Any) -> list[Any]:
    is_one = not isinstance(values, Iterable) or isinstance(values, str)
    items = [values] if is_one or getattr(values, "ndim", 1) == 0 else list(values)
    if not items:
        raise ValueError(f"`{name}` is empty, so there is nothing to run.")
    return items


def _number(name: str, value: Any) -> float:
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iuf":
        raise TypeError(
            f"A sweep varies numbers, but the setting `{name}` is {value!r}. For anything else, "
            "call `sweep` once for each choice."
        )
    if math.isnan(value):
        raise ValueError(f"The setting `{name}` is NaN.")
    return np.asarray(value).item()


def _outcome(run: Run) -> dict[str, Any]:
    counts = ("/num_examples", "/num_batches", "/rejected_clients")
    shown = {
        path: value
        for path, value in flatten(run.history[-1])
        if path.split("/")[0] in ("train", "eval", "epsilon", "time") and not path.endswith(counts)
    }
    trained = [record["train"] for record in run.history if isinstance(record["train"], dict)]
    return shown | {
        "rejected_clients": sum(metrics.get("rejected_clients", 0) for metrics in trained),
        "skipped_rounds": sum(record["skipped"] for record in run.history),
    }


def _text(name: str, value: Any) -> str:
    if name == "epsilon":
        return round_up(value)
    return f"{value:.4g}" if isinstance(value, float) else str(value)
