"""What studies across sites report: baselines beside a run, and each site held out in turn."""

import dataclasses
import html
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import optax

from fedjax_core._util._checks import check_instance, check_integer
from fedjax_core._util._text import printable
from fedjax_core._util._tracebacks import user_frames

from .._algorithms import fed_avg
from .._evaluation import ClientMetrics
from .._round import LearningProcess
from .._runs import Run, simulate
from .._runs._samplers import Sampling
from .._scores._client_metrics import joined
from ..data import FederatedDataset, Preprocessing
from ..data._contents import SCALING
from ..data._fitted import can_be_fitted
from ._comparison import aligned

_MOST_FOLDS, _MOST_SHOWN = 1000, 30


class SideBySide(dict[str, ClientMetrics]):
    """`ClientMetrics` of the same test clients, by name. It prints as a table."""

    def table(self, metric: str | None = None) -> str:
        """A row for each client, and the summaries. The default is the AUC, if there is one."""
        first = next(iter(self.values()))
        metric = metric or next(x for x in ("auc", "accuracy", "loss") if x in first.pooled)

        def row(title: object, size: object, values: Iterator[float]) -> list[str]:
            cells = ("-" if math.isnan(x) else f"{x:.4f}" for x in values)
            return [printable(str(title)), str(size), *cells]

        sizes, columns = first.per_client["num_examples"], self.values()
        lines = [[printable(metric), "examples", *map(printable, self)]]
        for client in sizes if len(sizes) <= _MOST_SHOWN else ():
            lines.append(
                row(client, sizes[client], (x.per_client[metric][client] for x in columns))
            )
        lines.append(row("mean over clients", "", (x.mean_over_clients[metric] for x in columns)))
        lines.append(row("all examples", sum(sizes.values()), (x.pooled[metric] for x in columns)))
        return aligned(lines)

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.table())}</pre>"


def passes_of(run: Run, train: FederatedDataset) -> int:
    """The number of rounds in which a client took part, on average and rounded up."""
    if any(cohort is None for cohort in run.cohorts):
        raise ValueError("This run does not know who took part in all its rounds.")
    return max(math.ceil(sum(map(len, run.cohorts)) / train.num_clients), 1)


@user_frames
def baselines(
    process: LearningProcess,
    run: Run,
    train: FederatedDataset,
    test: FederatedDataset,
    *,
    optimizer: optax.GradientTransformation | None = None,
    rounds: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> SideBySide:
    """A run's test metrics by client, beside those of each client alone and of all data pooled.

    Both baselines have the run's model, batch size and local work, and see each example as often
    as the run did on average. They have no aggregator, no server optimizer and no privacy. What
    the algorithm's `settings` do not state is as in `fed_avg`.

    Args:
      process: The algorithm of the run.
      run: What `simulate` gave.
      train: Its training data.
      test: Test examples of the same clients.
      optimizer: Trains the baselines. By default it is the algorithm's `client_optimizer`.
      rounds: How often each baseline does a client's work of one round. By default, as often as a
        client took part in the run on average, rounded up.
      seed: Give the run's own, and all three start from the same weights.
      progress: As for `simulate`.

    Returns:
      A dict of `ClientMetrics` under "federated", "alone" and "pooled", which prints as a table.
      `table(metric)` gives that table for another metric.
    """
    check_instance("process", process, LearningProcess)
    check_instance("run", run, Run)
    check_instance("train", train, FederatedDataset)
    check_instance("test", test, FederatedDataset)
    stated = process.settings or {}
    if (optimizer := optimizer or stated.get("client_optimizer")) is None:
        raise ValueError("This algorithm states no `client_optimizer`, so give an `optimizer`.")
    rounds = passes_of(run, train) if rounds is None else check_integer("rounds", rounds, 1)
    work = {x: stated[x] for x in ("batch_size", "epochs", "local_steps") if stated.get(x)}

    def trained(data: FederatedDataset, **own: Any) -> ClientMetrics:
        baseline = fed_avg(process.model, optimizer, **work | own)
        options: dict[str, Any] = {"rounds": rounds, "seed": seed, "progress": progress}
        state = simulate(baseline, data, clients_per_round=data.num_clients, **options).state
        return baseline.evaluate_clients(state, test, seed=seed)

    one: dict[str, Any] = {
        "client_ids": np.zeros(1, np.int64),
        "sizes": np.array([train.num_examples]),
    }
    together = train._with(dataclasses.replace(train._contents, **one))
    steps = work.get("local_steps")
    return SideBySide(
        federated=process.evaluate_clients(run.state, test, seed=seed),
        alone=trained(train, local="*"),
        pooled=trained(together, local_steps=steps and steps * train.num_clients),
    )


@user_frames
def leave_one_out(
    make_process: Callable[[FederatedDataset], LearningProcess] | LearningProcess,
    data: FederatedDataset,
    *,
    rounds: int,
    clients_per_round: int | None = None,
    sampling: Sampling = "uniform",
    seed: int = 0,
    progress: bool = True,
) -> ClientMetrics:
    """Tests on each client's examples with a model that was trained on all the other clients.

    Args:
      make_process: A function from the training set to the algorithm, or the algorithm itself. A
        table can give fewer features when a client is left out, so it needs the function.
      data: If it is a table as `data.load` read it, `Preprocessing` is fitted anew each time,
        without the client that is left out. Do not scale it yourself.
      rounds: Of each run.
      clients_per_round: By default, all the other clients.
      sampling: As for `simulate`.
      seed: As for `simulate`.
      progress: As for `simulate`.

    Returns:
      Each client's metrics when it was left out. `pooled` joins the predictions of all the runs.
    """
    check_instance("data", data, FederatedDataset)

    def tested(train: FederatedDataset, test: FederatedDataset) -> ClientMetrics:
        if can_be_fitted(train):
            train, test = map(Preprocessing.fit(train).apply, (train, test))
        process = make_process(train) if callable(make_process) else make_process
        check_instance("make_process(train)", process, LearningProcess)
        check_serves_new_clients(process)
        size = train.num_clients if clients_per_round is None else clients_per_round
        options: dict[str, Any] = {"sampling": sampling, "seed": seed, "progress": progress}
        run = simulate(process, train, rounds=rounds, clients_per_round=size, **options)
        return process.evaluate_clients(run.state, test, seed=seed)

    check_folds(data)
    return left_out_in_turn(data, tested)


def check_folds(data: FederatedDataset, warn: bool = True) -> None:
    if not 2 <= (count := np.count_nonzero(data.sizes)) <= _MOST_FOLDS:
        raise ValueError(
            f"Leaving each client out takes a run for each, and needs from 2 to {_MOST_FOLDS:,} "
            f"clients with examples, but there are {count:,}."
        )
    if warn and SCALING in data.fitted:
        warnings.warn(
            "The data is scaled already, so the client that is left out has had a part in that. "
            "Give the table as it was read.",
            RuntimeWarning,
            stacklevel=4,
        )


def check_serves_new_clients(process: LearningProcess) -> None:
    if process._parts.client_work.keeps_weights:
        raise ValueError(
            "This algorithm's clients keep weights of their own, and one that is left out has "
            "none. Use an algorithm with one model, or fed_recon."
        )


def left_out_in_turn(
    data: FederatedDataset, tested: Callable[[FederatedDataset, FederatedDataset], ClientMetrics]
) -> ClientMetrics:
    """Joins `tested(others, one)` for each client that has examples."""
    ids = data.client_ids[data.sizes > 0]
    return joined([tested(data.select(ids[ids != x]), data.select([x])) for x in ids.tolist()])
