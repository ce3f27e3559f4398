"""What an aggregator costs in bits and in privacy."""

import numbers
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fedjax_core.aggregators import AggregationFactory, PrivacyAccountant

from ._choices import Column


class Privacy(NamedTuple):
    """An epsilon, the labels of the attacks under which it holds, and what there is to add."""

    epsilon: float | None = None
    holds_under: tuple[str, ...] = ()
    note: str = ""


class Costs(NamedTuple):
    upload_bits: int | None = None
    privacy: Privacy = Privacy()


def privacy_of(
    factory: AggregationFactory, columns: Sequence[Column], account: Callable[[], tuple[float, str]]
) -> Privacy:
    """`account()` gives epsilon and what it assumes, or raises with the reason that none holds."""
    if not factory.is_private:
        return Privacy()
    try:
        epsilon, note = account()
    except (ValueError, ImportError) as error:
        return Privacy(note=" ".join(str(error).split("\n  got:")[0].split()))
    held = tuple(column.label for column in columns if _keeps_privacy(column, factory))
    if lost := [column.label for column in columns if column.label not in held]:
        note += (
            f" No epsilon holds under {', '.join(lost)}: those attackers see the honest clients' "
            "updates, and repeat their influence."
        )
    return Privacy(epsilon, held, note)


def _keeps_privacy(column: Column, factory: AggregationFactory) -> bool:
    try:
        PrivacyAccountant(column.attack.wrap(factory, [0]), sampling_rate=1)
    except (ValueError, TypeError):
        return False
    return True


def check_delta(delta: float) -> float:
    if not isinstance(delta, numbers.Real):
        raise TypeError(f"`delta` must be a number, but got {delta!r}.")
    if not 0 < float(delta) < 1:
        raise ValueError(f"`delta` must be above 0 and below 1, but got {delta}.")
    return float(delta)
