"""`fedjax-core sweep`: a grid of runs over settings and seeds."""

import argparse
import functools
import time
import warnings
from pathlib import Path

from fedjax_core._util._files import check_folder

from ... import learning
from .._runs._history import strict_json
from . import _algorithm, _privacy
from ._data import add_data_flags, load_data
from ._flags import count, flag_name, share
from ._train import print_lines

_RATES = "client_lr", "server_lr"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_data_flags(parser)
    _algorithm.add_algorithm_flags(parser, many_rates=True)
    flag = _algorithm.add_round_flags(parser, "the first seed, which also splits the data")
    flag(
        "--seeds",
        default=3,
        type=count(_algorithm.MAX_SEEDS),
        help="runs of each pair (default: 3)",
    )
    flag = _privacy.add_flags(parser)
    flag("--delta", type=share, help="report each run's epsilon at this delta")
    flag = parser.add_argument_group("output").add_argument
    text = "a folder for checkpoints; repeat the command to resume, or to add rounds or seeds"
    flag("--out", type=Path, metavar="DIR", help=text)
    flag("--json", action="store_true", help="print the result as one JSON object")


def sweep(settings: argparse.Namespace) -> None:
    """Train with several learning rates and seeds, and find the best rates."""
    started = time.perf_counter()
    size = settings.seeds
    for name in _RATES:
        if len(rates := getattr(settings, name) or [None]) > len(set(rates)):
            raise ValueError(f"{flag_name(name)} has a rate twice.")
        size *= len(rates)
    _algorithm.check_rounds(settings.rounds, size)
    has_default_rate = _algorithm.fill_algorithm_defaults(settings)
    train, test = load_data(settings)
    _algorithm.fill_cohort_size(settings)
    model = _algorithm.build_model(settings, train, test)
    aggregator = _algorithm.aggregator_builder(settings)(None)
    _privacy.fill_sampling(settings, aggregator, aggregator.is_private)
    if has_default_rate:
        train = _algorithm.fit_regression_rates(settings, train, is_private=aggregator.is_private)
    runs = learning.sweep(
        functools.partial(_algorithm.process_builder(settings), model, aggregator),
        train,
        settings={name: rates for name in _RATES if (rates := getattr(settings, name))},
        seeds=range(settings.seed, settings.seed + settings.seeds),
        rounds=settings.rounds,
        clients_per_round=settings.clients_per_round,
        sampling=_privacy.sampler(settings),
        client_dropout=settings.client_dropout,
        delta=settings.delta,
        secret_key=_privacy.secret_key(settings),
        eval_data=test,
        checkpoint_dir=None if settings.out is None else check_folder("--out", settings.out),
        progress=not settings.json,
    )
    diverged = [run.settings for run in runs if not run.is_finite]
    finite = [run for run in runs if run.settings not in diverged]
    best = learning.Sweep(finite).best() if finite else None
    if settings.json:
        seconds = round(time.perf_counter() - started, 3)
        result = {"runs": runs.table, "best": best, "seconds": seconds, "settings": vars(settings)}
        statements = {"privacy": [run.privacy for run in runs]} if settings.delta else {}
        print(strict_json(result | statements))
    else:
        flags = " ".join(f"{flag_name(name)} {rate}" for name, rate in (best or {}).items())
        print_lines(f"{runs}\n\nLowest mean test loss: {flags or 'none'}")
    if not finite:
        raise ValueError("Every pair of rates has a run that is not finite. Try lower rates.")
    if diverged:
        warnings.warn(f"{len(diverged)} of {len(runs)} runs are not finite.", stacklevel=1)
