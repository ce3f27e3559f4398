"""Types of command-line values, which refuse bad ones before any work starts."""

import argparse
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any


def integer(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def integer(text: str) -> int:  # argparse quotes this name for text that is no number.
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, but got {text}")
        return int(text)

    return integer


def positive(below: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < float(text) < below:
            limit = "finite" if below == math.inf else f"below {below:g}"
            raise argparse.ArgumentTypeError(f"must be positive and {limit}, but got {text}")
        return float(text)

    return number


def fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 0 and below 1, but got {text}")
    return float(text)


def factor(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most 1, but got {text}")
    return float(text)


def one_of(names: Iterable[str]) -> dict[str, Any]:
    """The options of a flag that takes a name, such as `fed_avg`, also as `fed-avg` or `FedAvg`."""

    def bare(name: str) -> str:
        return name.lower().replace("_", "").replace("-", "")

    spellings = {bare(name): name for name in names}
    return {"choices": list(spellings.values()), "type": lambda x: spellings.get(bare(x), x)}


def flag_group(parser: argparse.ArgumentParser, title: str) -> Callable[..., None]:
    """Gives `flag(name, default, text, **options)`, whose help shows the default."""
    group = parser.add_argument_group(title)

    def flag(name: str, default: Any, text: str, **options: Any) -> None:
        shown = text if default in (None, False) else f"{text} (default: {default})"
        group.add_argument(name, default=default, help=shown, **options)

    return flag


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def settle(
    settings: argparse.Namespace, choice: str, defaults: Mapping[str, Mapping[str, Any]]
) -> None:
    """Fills in the defaults of the chosen option, and refuses flags that only the others take."""
    chosen = getattr(settings, choice)
    for name in dict.fromkeys(name for own in defaults.values() for name in own):
        if getattr(settings, name) is None:
            setattr(settings, name, defaults[chosen].get(name))
        elif name not in defaults[chosen]:
            takers = ", ".join(option for option, own in defaults.items() if name in own)
            raise ValueError(
                f"{flag_name(name)} has no effect with {flag_name(choice)} {chosen}. "
                f"It is for: {takers}."
            )


COUNT: dict[str, Any] = {"type": integer(1), "metavar": "N"}
RATE: dict[str, Any] = {"type": positive(), "metavar": "X"}
FACTOR: dict[str, Any] = {"type": factor, "metavar": "X"}
FRACTION: dict[str, Any] = {"type": fraction, "metavar": "X"}
