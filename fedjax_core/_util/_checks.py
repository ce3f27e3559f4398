"""Checks of the settings that users give."""

import math
from typing import Any

import jax
import numpy as np

MAX_SEED = 2**32 - 1


def check_integer(name: str, value: Any, least: int, most: int | None = 2**31 - 1) -> int:
    """Returns `value` as a Python int, in which arithmetic cannot wrap."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"`{name}` must be an integer, but got {value!r}.")
    if value < least:
        raise ValueError(f"`{name}` must be at least {least}, but got {value}.")
    if most is not None and value > most:
        raise ValueError(f"`{name}` must be at most {most}, but got {value}.")
    return int(value)


def check_optimizer(name: str, optimizer: Any) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"`{name}` must be an optax optimizer, such as optax.sgd(0.1), but got {optimizer!r}."
        )


def check_instance(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"`{name}` must be a {kind.__name__}, but got a {type(value).__name__}.")


def check_number(name: str, value: Any) -> bool:
    """The setting is a real number. Returns whether it is known, and not traced."""
    if isinstance(value, jax.core.Tracer):
        return False
    if type(value) is not int and (np.ndim(value) or np.asarray(value).dtype.kind not in "iuf"):
        raise TypeError(f"`{name}` must be a number, but got {value!r}.")
    return True


def check_positive(**settings: Any) -> None:
    """Each setting is a real number above zero. Traced ones cannot be checked, and pass."""
    for name, value in settings.items():
        if check_number(name, value) and not value > 0:
            raise ValueError(f"`{name}` must be positive, but got {value}.")


def check_between(low: float, high: float, ends: str, **settings: Any) -> None:
    """Each setting is in the interval, whose `ends` are written as `"(]"`. Traced ones pass."""
    for name, value in settings.items():
        if not check_number(name, value):
            continue
        is_above = value > low if ends[0] == "(" else value >= low
        is_below = value < high if ends[1] == ")" else value <= high
        if not (is_above and is_below):
            lower = f"{'above' if ends[0] == '(' else 'at least'} {low}"
            upper = f"{'below' if ends[1] == ')' else 'at most'} {high}"
            need = f"{lower} and {'finite' if high == math.inf else upper}"
            raise ValueError(f"`{name}` must be {need}, but got {value}.")


def check_above_zero(**settings: Any) -> None:
    check_between(0, math.inf, "()", **settings)


def check_at_least_zero(**settings: Any) -> None:
    check_between(0, math.inf, "[)", **settings)


def check_float32(**settings: Any) -> None:
    """Each number keeps its meaning in float32: it does not become 0 or Inf there."""
    least, most = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
    for name, value in settings.items():
        if not check_number(name, value):
            continue
        size = abs(value if isinstance(value, int) else float(value))
        if 0 < size < least or most < size < math.inf:
            raise ValueError(
                f"`{name}` must be within float32's range, {least:.2g} to {most:.2g}, "
                f"but got {value}."
            )


def check_count(**settings: Any) -> None:
    for name, value in settings.items():
        check_integer(name, value, 1, None)


def check_flags(**settings: Any) -> None:
    for name, value in settings.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"`{name}` must be True or False, but got {value!r}.")
