"""Checks what a sweep varies."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedjax_core._util._checks import MAX_SEED, check_integer

Point = dict[str, float]
Settings = Mapping[str, Any] | Sequence[Mapping[str, Any]]


def points_of(settings: Settings | None) -> list[Point]:
    """Each combination of the settings, as Python numbers."""
    if settings is None:
        return [{}]
    if isinstance(settings, Mapping):
        axes = (_listed(f"settings[{name!r}]", values) for name, values in settings.items())
        settings = [dict(zip(settings, row, strict=True)) for row in itertools.product(*axes)]
    rows = _listed("settings", settings)
    if not all(isinstance(row, Mapping) and row.keys() == rows[0].keys() for row in rows):
        raise TypeError(
            "`settings` must be a dict of lists, or a list of dicts with the same names, "
            f"but got {settings!r}."
        )
    if "seed" in rows[0]:
        raise ValueError("`seed` is not a setting. Pass `seeds=`.")
    points = [{name: _number(name, row[name]) for name in rows[0]} for row in rows]
    _check_distinct("settings", points)
    return points


def seeds_of(seeds: Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        raise TypeError(f"`seeds` must be a list, such as range(3), but got {seeds!r}.")
    checked = [check_integer("seeds", seed, 0, MAX_SEED) for seed in _listed("seeds", seeds)]
    _check_distinct("seeds", checked)
    return checked


def _listed(name: str, values: Any) -> list[Any]:
    is_one = not isinstance(values, Iterable) or isinstance(values, str)
    items = [values] if is_one or getattr(values, "ndim", 1) == 0 else list(values)
    if not items:
        raise ValueError(f"`{name}` is empty, so there is nothing to run.")
    return items


def _number(name: str, value: Any) -> float:
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iuf":
        raise TypeError(
            f"A sweep varies numbers, but the setting `{name}` is {value!r}. For anything else, "
            "call `sweep` once for each choice."
        )
    if math.isnan(value):
        raise ValueError(f"The setting `{name}` is NaN.")
    return np.asarray(value).item()


def _check_distinct(name: str, items: list[Any]) -> None:
    for i, item in enumerate(items):
        if item in items[:i]:
            raise ValueError(f"`{name}` has {item} twice, which would count one run as two.")
