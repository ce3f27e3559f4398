"""The types of flags, which refuse a bad value before any work starts."""

import argparse
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fedjax_core._util._checks import MAX_SEED, check_between, check_float32

_MAX_INT32 = 2**31 - 1


def _number(kind: str, parse: type, low: float, high: float, ends: str) -> Callable[[str], Any]:
    """A type for an interval. The help shows `kind`, and a rate must also fit in float32."""

    def checked(text: str) -> Any:
        value = parse(text)
        try:
            check_between(low, high, ends, **{kind: value})
            if kind == "rate":
                check_float32(rate=value)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error).removeprefix(f"`{kind}` ")) from None
        return value

    checked.__name__ = kind
    return checked


def count(most: int = _MAX_INT32) -> Callable[[str], int]:
    return _number("count", int, 1, most, "[]")


def integer(most: int = _MAX_INT32) -> Callable[[str], int]:
    return _number("integer", int, 0, most, "[]")


seed = integer(MAX_SEED)
rate = _number("rate", float, 0, math.inf, "()")
positive = _number("number", float, 0, math.inf, "()")
strength = _number("rate", float, 0, math.inf, "[)")
fraction = _number("fraction", float, 0, 1, "[)")
share = _number("fraction", float, 0, 1, "()")
factor = _number("factor", float, 0, 1, "(]")


def one_of(names: Iterable[str]) -> dict[str, Any]:
    """The options of a flag that takes a name, such as `fed_avg`, also as `fed-avg` or `FedAvg`."""

    def bare(name: str) -> str:
        return name.lower().replace("_", "").replace("-", "")

    spellings = {bare(name): name for name in names}
    return {"choices": list(spellings.values()), "type": lambda x: spellings.get(bare(x), x)}


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def fill_defaults(
    settings: argparse.Namespace,
    choice: str,
    defaults: Mapping[str, Mapping[str, Any]],
    otherwise: Mapping[str, Any] | None = None,
) -> None:
    """Fills in the defaults of the chosen option, and refuses flags that only the others take."""
    chosen = getattr(settings, choice)
    own = defaults.get(chosen, otherwise or {})
    for name in dict.fromkeys(name for flags in defaults.values() for name in flags):
        if getattr(settings, name) is None:
            setattr(settings, name, own.get(name))
        elif name not in own:
            takers = ", ".join(option for option, flags in defaults.items() if name in flags)
            raise ValueError(
                f"{flag_name(name)} has no effect with {flag_name(choice)} {chosen}. "
                f"It is for: {takers}."
            )
