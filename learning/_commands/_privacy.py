"""The flags for privacy and for the samplers that serve it, and the noise that spends a budget."""

import argparse
import functools
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_core import aggregators
from fedjax_core.aggregators import AggregationFactory
from fedjax_core.aggregators.privacy import DPSGD

from .._runs import CyclicPoisson, MinSeparation
from .._runs._samplers import CohortSource, Sampling
from .._runs._visits import Extremes, VisitCounter
from ._flags import count, rate, strength

SAMPLERS = {"min_separation": MinSeparation, "cyclic_poisson": CyclicPoisson}
LEAST_NOISE, _MOST_NOISE, _TOLERANCE = 0.01, 1e5, 1.001
_KEY_BYTES = range(16, 1025)

Builder = Callable[[float | None], AggregationFactory]


def add_flags(parser: argparse.ArgumentParser) -> Callable[..., Any]:
    """Gives the group's `add_argument`, for a command's own flags."""
    flag = parser.add_argument_group("privacy").add_argument
    text = (
        "the least gap between two rounds of one client (default with min_separation: as "
        "large as the population allows, or 1 with fed_buff). cyclic_poisson needs it, as the "
        "number of its groups"
    )
    flag("--min-separation", type=count(), help=text)
    flag(
        "--example-clip",
        type=rate,
        help=(
            "train by DP-SGD, with this clip on each example's gradient; it needs --local-steps "
            "(default: no DP-SGD)"
        ),
    )
    flag(
        "--example-noise",
        type=strength,
        help=(
            "DP-SGD's noise multiplier (default with train's --epsilon: what each size of client "
            "needs)"
        ),
    )
    text = (
        "a file of 16 to 1,024 random bytes, on which the noise and the cohorts then depend. "
        "The key is never stored, so you need it again to resume (default: only --seed "
        "decides them)"
    )
    flag("--secret-key-file", type=Path, metavar="FILE", help=text)
    return flag


def secret_key(settings: argparse.Namespace) -> bytes | None:
    if (path := settings.secret_key_file) is None:
        return None
    with path.expanduser().open("rb") as file:
        key = file.read(_KEY_BYTES.stop)
    if len(key) not in _KEY_BYTES:
        raise ValueError(
            f"--secret-key-file must hold from {_KEY_BYTES[0]} to {_KEY_BYTES[-1]} bytes, but "
            f"{path} does not. Make one with `head -c 32 /dev/urandom > FILE`."
        )
    return key


def separation(settings: argparse.Namespace) -> int | None:
    """By default, the most that the population allows. It is `None` if nothing keeps it."""
    if settings.sampling in (None, "min_separation"):
        if settings.buffer_size:  # Waiting longer would leave fewer clients at work.
            return settings.min_separation or 1
        return settings.min_separation or settings.clients // settings.clients_per_round
    if settings.sampling not in SAMPLERS and settings.min_separation:
        raise ValueError(f"--min-separation needs --sampling {' or '.join(SAMPLERS)}.")
    if settings.sampling in SAMPLERS and not settings.min_separation:
        raise ValueError(f"--sampling {settings.sampling} needs --min-separation, for its groups.")
    return settings.min_separation


def sampler(settings: argparse.Namespace) -> Sampling:
    apart: Any = separation(settings)
    kind = SAMPLERS.get(settings.sampling)
    return settings.sampling if kind is None else kind(apart)


def fill_sampling(
    settings: argparse.Namespace, factory: AggregationFactory, is_private: bool
) -> None:
    is_protected = is_private or settings.example_clip is not None
    # No client may be twice in a private buffer.
    needs_turns = counts_visits(factory) or (is_protected and settings.buffer_size)
    if settings.sampling is None and (settings.min_separation or needs_turns):
        settings.sampling = "min_separation"
    settings.sampling = settings.sampling or ("poisson" if is_private else "uniform")


def counts_visits(factory: AggregationFactory) -> bool:
    return factory.counts_visits or any(map(counts_visits, factory.inner_factories))


def check_example_flags(settings: argparse.Namespace) -> None:
    has_noise = settings.example_noise is not None
    if settings.example_clip is None:
        if has_noise:
            raise ValueError("--example-noise needs --example-clip.")
    elif not (has_noise or getattr(settings, "epsilon", None)):
        raise ValueError("--example-clip needs --example-noise, or train's --epsilon.")
    elif settings.local_steps is None:
        raise ValueError(
            "--example-clip needs --local-steps: each step draws a Poisson batch of its own, so "
            "there are no epochs."
        )


def example_privacy(settings: argparse.Namespace) -> DPSGD | None:
    if settings.example_clip is None:
        return None
    noise = settings.example_noise
    return DPSGD(dict(settings.noise_multiplier) if noise is None else noise, settings.example_clip)


def noise_for_examples(settings: argparse.Namespace, source: CohortSource) -> list[Any]:
    """Pairs of a client's size and its noise, which is enough for the most visits of the run."""
    visits = max(1, *_participation(source, settings.rounds).most_visits)
    calibrated: Any = DPSGD.calibrated(
        settings.epsilon,
        settings.example_clip,
        delta=settings.delta,
        sizes=source.data.sizes,
        batch_size=settings.batch_size,
        steps=visits * settings.local_steps,
    )
    return list(calibrated.noise_multiplier.items())


def noise_for_visits(
    settings: argparse.Namespace,
    source: CohortSource,
    build: Builder,
    value_type: Any,
    is_uncredited: bool,
) -> float:
    """The least noise that keeps any mechanism within the budget, on the cohorts of this run."""
    source.accountant(build(LEAST_NOISE))  # It says so if no epsilon holds.
    rounds, worst = settings.rounds, _participation(source, settings.rounds)

    def spent(factory: AggregationFactory) -> float:
        analysis: Any = source.accountant
        if is_uncredited:
            analysis = functools.partial(aggregators.PrivacyAccountant, min_separation=1)
        accountant = analysis(factory.create(value_type))
        if accountant.counts_visits:
            limits = worst.min_separation or rounds
            accountant = accountant.for_clients(
                worst.most_visits, min_separation=limits, min_cohort=worst.min_cohort
            )
        return accountant.epsilon(rounds, settings.delta)

    def is_enough(noise: float) -> bool:
        factory = None
        try:
            return spent(factory := build(noise)) <= settings.epsilon
        except ValueError:  # An adaptive clip refuses much noise, and an analysis may need more.
            return factory is None

    low, high = LEAST_NOISE, _MOST_NOISE
    with warnings.catch_warnings(action="ignore"):
        while high > low * _TOLERANCE:
            middle = math.sqrt(low * high)
            low, high = (low, middle) if is_enough(middle) else (middle, high)
        if spent(build(high)) > settings.epsilon:
            raise ValueError(
                f"No noise multiplier up to {_MOST_NOISE:,.0f} keeps --aggregator within --epsilon "
                f"{settings.epsilon:g}. Raise that or --delta, or lower --rounds."
            )
    return high


def noise_for_samples(settings: argparse.Namespace) -> float:
    return aggregators.calibrate_noise(
        epsilon=settings.epsilon,
        delta=settings.delta,
        sampling_rate=settings.clients_per_round / settings.clients,
        rounds=settings.rounds,
        sampling="fixed" if settings.sampling == "uniform" else "poisson",
        population=settings.clients,
    )


def _participation(source: CohortSource, rounds: int) -> Extremes:
    source.check_rounds(rounds)
    return VisitCounter(source, np.zeros(source.population, int)).extremes(rounds)
