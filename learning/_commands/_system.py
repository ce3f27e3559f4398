"""The flags of the simulated clock, and the `System` that they describe."""

import argparse
import dataclasses
from typing import Any

from .._runs import History, System
from .._runs._system import STRAGGLERS
from .._runs._system import decides_cohorts as decides_cohorts
from ..data import FederatedDataset
from . import _plugins
from ._flags import factor, fill_defaults, flag_name, one_of, positive, strength

_READY_MADE = "log_normal"
_CLIENTS = {"median_duration": 60.0, "duration_sigma": 1.0, "online": 0.5}
DEFAULTS = {_READY_MADE: _CLIENTS}
_RULES = "deadline", "stragglers", "over_selection"
FLAGS = "system", *_CLIENTS, *_RULES  # Those that can decide who takes part.


def add_flags(parser: argparse.ArgumentParser, *, many: bool = False) -> None:
    """`many` makes --over-selection a list, for a command that compares its values."""
    lists: dict[str, Any] = {"nargs": "+", "action": "extend"} if many else {}
    flag = parser.add_argument_group("simulated clock").add_argument
    text = (
        f"the clients' speeds and hours: {_READY_MADE}, or FILE.py:NAME for a learning.System "
        "or a function of the training set that makes one (default: no clock)"
    )
    flag("--system", type=one_of([_READY_MADE])["type"], metavar="NAME", help=text)
    flag(
        "--median-duration",
        type=positive,
        help="log_normal: the median client's seconds (default: 60)",
    )
    text = "log_normal: the standard deviation of the durations' logarithm (default: 1)"
    flag("--duration-sigma", type=strength, help=text)
    text = "log_normal: the share of the day for which a client is available (default: 0.5)"
    flag("--online", type=factor, help=text)
    flag(
        "--deadline",
        type=positive,
        help="the most seconds that a client is given (default: the system's; none for log_normal)",
    )
    flag(
        "--stragglers",
        **one_of(STRAGGLERS),
        help=(
            "a late client is dropped, is dropped after the round has waited until the deadline, "
            "or sends partial work (default: the system's; drop for log_normal)"
        ),
    )
    text = (
        "invite so many times --clients-per-round, and count the first to finish (default: "
        "the system's; 1 for log_normal)"
    )
    flag("--over-selection", type=positive, **lists, help=text)
    text = (
        "report the simulated time at which a test first reaches this accuracy, such as 0.9 "
        "(default: no target)"
    )
    flag("--target-accuracy", type=factor, help=text)


def build_system(settings: argparse.Namespace, train: FederatedDataset) -> System | None:
    """It fills in the flags' defaults. `settings.over_selection` must be one number, or `None`."""
    if settings.system is None:
        for name in (*_CLIENTS, *_RULES, "target_accuracy"):
            if getattr(settings, name) is not None:
                raise ValueError(f"{flag_name(name)} needs --system, such as {_READY_MADE}.")
        return None
    if settings.system != _READY_MADE and not _plugins.is_reference(settings.system):
        raise ValueError(
            f"--system must be {_READY_MADE} or FILE.py:NAME, but is {settings.system!r}."
        )
    fill_defaults(settings, "system", DEFAULTS)
    if settings.system == _READY_MADE:
        system = System.log_normal(
            train,
            median=settings.median_duration,
            sigma=settings.duration_sigma,
            online=settings.online,
            seed=settings.seed,
        )
    else:
        system = _own_system(settings.system, train)
    rules = {name: x for name in _RULES if (x := getattr(settings, name)) is not None}
    if rules.get("over_selection", 1) < 1:
        raise ValueError("--over-selection must be at least 1. To invite 30% more, give 1.3.")
    if "stragglers" in rules and rules.get("deadline", system.deadline) is None:
        raise ValueError("--stragglers needs --deadline.")
    return dataclasses.replace(system, **rules)


def times(history: History, settings: argparse.Namespace) -> dict[str, float | None]:
    """The simulated seconds of the whole run, and to --target-accuracy if a test reached it."""
    if settings.system is None:
        return {}
    found = {"time": history[-1]["time"]}
    if settings.target_accuracy is not None:
        if "eval/accuracy" not in history.columns:
            raise ValueError("--target-accuracy needs a model that reports an accuracy.")
        found["time_to_target"] = history.time_to("eval/accuracy", settings.target_accuracy)
    return found


def in_words(times: dict[str, Any], settings: argparse.Namespace) -> str:
    """A line for what `times` gave, or nothing."""
    if not times:
        return ""
    text = f"The run took {times['time']:,.1f} simulated seconds."
    if "time_to_target" not in times:
        return text
    target, seconds = f"{100 * settings.target_accuracy:g}% accuracy", times["time_to_target"]
    if seconds is None:
        return f"{text} No test reached {target}."
    return f"{text} A test first reached {target} after {seconds:,.1f}."


def _own_system(reference: str, train: FederatedDataset) -> System:
    found = _plugins.load_object(reference)
    system = _plugins._called(reference, lambda: found(train)) if callable(found) else found
    if not isinstance(system, System):
        raise TypeError(
            f"`{reference}` must be a learning.System, or a function of the training set that "
            f"makes one, but it gives a {type(system).__name__}."
        )
    return system
