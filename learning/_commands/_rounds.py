"""The flags that `train` and `sweep` share for their rounds."""

import argparse
from collections.abc import Callable

from fedjax_core import aggregators
from fedjax_core._util._checks import MAX_SEED

from ._flags import COUNT, FRACTION, flag_group, integer, one_of

_DEFAULT_COHORT = 10


def add_round_flags(parser: argparse.ArgumentParser, seed_text: str) -> Callable[..., None]:
    """Gives the group's `flag`, for a command's own."""
    flag = flag_group(parser, "rounds")
    flag("--rounds", 200, "rounds of training", **COUNT)
    cohort = f"cohort size (default: {_DEFAULT_COHORT}, or all if fewer)"
    flag("--clients-per-round", None, cohort, **COUNT)
    kinds = one_of(["uniform", "poisson", "size_weighted"])
    flag("--sampling", None, "of cohorts (default: uniform, or poisson if private)", **kinds)
    flag("--client-dropout", 0.0, "the chance that a sampled client does not report", **FRACTION)
    stack = "a stack, such as 'clipping(1) | mean' (default: mean)"
    flag("--aggregator", None, stack, metavar="SPEC")
    flag("--seed", 0, f"{seed_text} (default: 0)", type=integer(0, MAX_SEED), metavar="N")
    return flag


def settle_cohort(settings: argparse.Namespace) -> None:
    """To be called once the data is loaded."""
    if settings.clients_per_round is None:
        settings.clients_per_round = min(_DEFAULT_COHORT, settings.clients)
    if settings.clients_per_round > settings.clients:
        raise ValueError(
            f"--clients-per-round is {settings.clients_per_round}, but --clients is only "
            f"{settings.clients}."
        )


def build_aggregator(
    settings: argparse.Namespace, noise: float | None = None
) -> aggregators.AggregationFactory:
    """It also fills in the sampling that suits the aggregator."""
    if settings.aggregator is None:
        settings.aggregator = "mean"
    factory = aggregators.from_spec(
        settings.aggregator, noise_multiplier=noise, clients_per_round=settings.clients_per_round
    )
    settings.sampling = settings.sampling or ("poisson" if factory.is_private else "uniform")
    return factory
