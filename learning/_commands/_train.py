"""`fedjax-core train`: a federated run from one command."""

import argparse
import dataclasses
import time
from pathlib import Path
from typing import Any

from fedjax_core import aggregators

from .._runs import EarlyStopping, simulate
from .._runs._hosts import is_writer
from .._runs._logs import DEFAULT_FORMATS, FORMATS
from ._algorithm import add_algorithm_flags, build_model, build_process, settle_algorithm
from ._by_client import add_client_flags, clients_to_test, measure_clients
from ._data import add_data_flags, load_data
from ._flags import COUNT, RATE, flag_group, flag_name, positive
from ._out_folder import check_same_command, claimed, has_same_budget, write_settings
from ._output import report
from ._rounds import add_round_flags, build_aggregator, settle_cohort

HELP = "Train a model with a federated algorithm, or resume its training."
_DELTA = 1e-5
_PRIVATE_SPEC = "gaussian_fixed(clip=0.2)"
_STANDARDIZED = (
    "The features were standardized by the training data's exact means and deviations. Those reach "
    "the model without noise, so this epsilon holds only if they are public."
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_data_flags(parser)
    add_algorithm_flags(parser)

    flag = add_round_flags(parser, "fixes all randomness")
    flag("--eval-every", 10, "rounds between evaluations on the test split", **COUNT)
    flag("--patience", None, "stop after so many evaluations without a lower loss", **COUNT)
    add_client_flags(parser)

    flag = flag_group(parser, "privacy")
    flag("--epsilon", None, "train privately, within this budget", **RATE)
    delta = f"report epsilon at this delta (with --epsilon: {_DELTA})"
    flag("--delta", None, delta, type=positive(1), metavar="X")

    flag = flag_group(parser, "output")
    folder = "a folder for logs, settings and checkpoints; repeat the command to resume"
    flag("--out", None, folder, type=Path, metavar="DIR")
    flag("--checkpoint-every", None, "rounds between checkpoints (default: by the clock)", **COUNT)
    flag("--tensorboard", False, "also log for TensorBoard", action="store_true")
    flag("--json", False, "print the result as one JSON object", action="store_true")


def run(settings: argparse.Namespace) -> None:
    started = time.perf_counter()
    for name in ("checkpoint_every", "tensorboard"):
        if getattr(settings, name) and settings.out is None:
            raise ValueError(f"{flag_name(name)} needs --out.")
    settle_algorithm(settings)
    train, test = load_data(settings)
    _complete(settings)
    model = build_model(settings, train, test)
    test_clients = clients_to_test(settings, test)
    with claimed(settings.out) as saved:
        process = build_process(settings, model, _aggregator(settings, saved))
        if saved is not None:
            check_same_command(saved, settings)
        write_settings(settings, only_if_new=True)
        outcome = simulate(
            process,
            train,
            rounds=settings.rounds,
            clients_per_round=settings.clients_per_round,
            sampling=settings.sampling,
            client_dropout=settings.client_dropout,
            seed=settings.seed,
            eval_data=test,
            eval_every=settings.eval_every,
            delta=settings.delta,
            target_epsilon=settings.epsilon,
            early_stopping=settings.patience and EarlyStopping(patience=settings.patience),
            log_dir=settings.out,
            log_formats=FORMATS if settings.tensorboard else DEFAULT_FORMATS,
            checkpoint_dir=settings.out,
            checkpoint_every=settings.checkpoint_every,
            progress=not settings.json,
        )
        if outcome.privacy is not None and train.feature_names:
            outcome = dataclasses.replace(outcome, privacy=f"{outcome.privacy}\n{_STANDARDIZED}")
        weights = process.get_model_weights(outcome.state)
        by_client = measure_clients(settings, model, weights, test_clients)
        if is_writer():
            report(outcome, by_client, settings, time.perf_counter() - started)
        write_settings(settings)


def _complete(settings: argparse.Namespace) -> None:
    """Fills in the defaults that depend on other flags and on the data."""
    settle_cohort(settings)
    if settings.epsilon is not None:
        if settings.aggregator is None:
            settings.aggregator = _PRIVATE_SPEC
        settings.delta = settings.delta or _DELTA
        settings.sampling = settings.sampling or "poisson"


def _aggregator(
    settings: argparse.Namespace, saved: dict[str, Any] | None
) -> aggregators.AggregationFactory:
    noise = None
    if saved is not None and has_same_budget(saved, settings):
        noise = saved["noise_multiplier"]  # Another release might find it a few bits away.
    elif settings.epsilon is not None:
        noise = aggregators.calibrate_noise(
            epsilon=settings.epsilon,
            delta=settings.delta,
            sampling_rate=settings.clients_per_round / settings.clients,
            rounds=settings.rounds,
            sampling="fixed" if settings.sampling == "uniform" else "poisson",
            population=settings.clients,
        )
    factory = build_aggregator(settings, noise)
    settings.noise_multiplier, settings.aggregator_built = noise, repr(factory)
    return factory
