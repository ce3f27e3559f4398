"""`fedjax-core sweep`: learning rates by seeds, from one compilation."""

import argparse
import contextlib
import time

from .._round._compose import LearningProcess
from .._runs._records import strict_json
from .._studies import sweep
from ._algorithm import add_algorithm_flags, build_model, build_process, settle_algorithm
from ._data import add_data_flags, load_data
from ._flags import flag_group, flag_name, integer
from ._rounds import add_round_flags, build_aggregator, settle_cohort

HELP = "Train with several learning rates and seeds, and find the best rates."
_RATES = "client_lr", "server_lr"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_data_flags(parser)
    add_algorithm_flags(parser, many_rates=True)
    flag = add_round_flags(parser, "the first seed, which also splits the data")
    flag("--seeds", 3, "runs of each pair of rates", type=integer(1, 10_000), metavar="N")
    flag = flag_group(parser, "output")
    flag("--json", False, "print the result as one JSON object", action="store_true")


def run(settings: argparse.Namespace) -> None:
    started = time.perf_counter()
    for name in _RATES:
        if len(rates := getattr(settings, name) or ()) > len(set(rates)):
            raise ValueError(f"{flag_name(name)} has a rate twice.")
    settle_algorithm(settings)
    train, test = load_data(settings)
    settle_cohort(settings)
    model, aggregator = build_model(settings, train, test), build_aggregator(settings)

    def make_process(**rates: float) -> LearningProcess:
        return build_process(argparse.Namespace(**vars(settings) | rates), model, aggregator)

    runs = sweep(
        make_process,
        train,
        settings={name: rates for name in _RATES if (rates := getattr(settings, name))},
        seeds=range(settings.seed, settings.seed + settings.seeds),
        rounds=settings.rounds,
        clients_per_round=settings.clients_per_round,
        sampling=settings.sampling,
        client_dropout=settings.client_dropout,
        eval_data=test,
        progress=not settings.json,
    )
    best = None
    with contextlib.suppress(ValueError):  # Every pair has a NaN, and the table still shows where.
        best = runs.best()
    if settings.json:
        seconds = round(time.perf_counter() - started, 3)
        result = {"runs": runs.table, "best": best, "seconds": seconds, "settings": vars(settings)}
        print(strict_json(result))
    else:
        flags = " ".join(f"{flag_name(name)} {rate}" for name, rate in (best or {}).items())
        print(f"{runs}\n\nLowest mean test loss: {flags or 'none, as every mean is NaN'}")
