"""The flags of `train` that add baselines, and validation that leaves each site out."""

import argparse
from collections.abc import Callable

from ... import learning
from .. import ClientMetrics, LearningProcess, Run
from .._studies._sites import (
    SideBySide,
    check_folds,
    check_serves_new_clients,
    left_out_in_turn,
    passes_of,
)
from ..data import FederatedDataset
from . import _algorithm
from ._data import prepared, read_examples

Trainer = Callable[
    [argparse.Namespace, FederatedDataset, FederatedDataset], tuple[LearningProcess, Run]
]


def check_flags(
    settings: argparse.Namespace, process: LearningProcess, train: FederatedDataset
) -> None:
    """To be called before any training."""
    if not settings.leave_one_site_out:
        return
    if settings.partition != "natural":
        raise ValueError(
            "--leave-one-site-out needs the data's own clients, as by --client-column."
        )
    if settings.patience:
        raise ValueError(
            "With --leave-one-site-out, --patience would choose the last round by the site that is "
            "left out. Give a fixed number of --rounds."
        )
    check_serves_new_clients(process)
    check_folds(train, warn=False)


def baselines(
    settings: argparse.Namespace,
    process: LearningProcess,
    run: Run,
    train: FederatedDataset,
    test: FederatedDataset,
) -> SideBySide:
    # Over the baselines' rounds, the rate decays as far as it did over those of the run.
    decay = (settings.client_lr_decay or 1) ** (len(run.history) / passes_of(run, train))
    return learning.baselines(
        process,
        run,
        train,
        _algorithm.own_test_clients(settings, train, test),
        optimizer=_algorithm.client_optimizer(settings, decay),
        seed=settings.seed,
        progress=not settings.json,
    )


def left_out(given: argparse.Namespace, trained: Trainer) -> ClientMetrics:
    """Each run starts from the flags as `given`, so that no default comes from its test site."""

    def tested(train: FederatedDataset, test: FederatedDataset) -> ClientMetrics:
        size = given.clients_per_round and min(given.clients_per_round, train.num_clients)
        own = {"clients": train.num_clients, "clients_per_round": size, "partition": "natural"}
        unused = dict.fromkeys(["out", "checkpoint_every", "tensorboard"])
        settings = argparse.Namespace(**vars(given) | own | unused | {"allow_changes": False})
        train, test, _ = prepared(train, test, settings)
        process, run = trained(settings, train, test)
        return process.evaluate_clients(run.state, test, seed=settings.seed)

    whole = read_examples(given)[0]
    check_folds(whole)
    return left_out_in_turn(whole, tested)
