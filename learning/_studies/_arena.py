"""Puts a grid's attacks in front of one aggregator, in as few programs as will do."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np

import fedjax_core as fc
from fedjax_core.aggregators import AggregationFactory, attacks

from ._choices import Column

# These cost little and cannot fail. A search or a user's attack gets a program of its own.
_SHARED = (
    attacks.Unchanged,
    attacks.SignFlip,
    attacks.Scaling,
    attacks.Gaussian,
    attacks.NaN,
    attacks.InnerProductManipulation,
    attacks.ALittleIsEnough,
    attacks.Mimic,
)

Process = TypeVar("Process")


class Arena(Generic[Process]):
    """Who attacks, and how, are fields of the state, so seeds and attacks share a program."""

    def __init__(
        self,
        build: Callable[[AggregationFactory], Process],
        factory: AggregationFactory,
        columns: Sequence[Column],
        attackers: dict[int, np.ndarray],
    ) -> None:
        self._build, self._factory, self._attackers = build, factory, attackers
        self._shared = {repr(c.attack): c.attack for c in columns if is_built_in(c)}
        self._processes: dict[int | None, Process] = {}

    def process(self, column: Column) -> Process:
        key = None if is_built_in(column) else id(column.attack)
        if key not in self._processes:
            options = self._shared.values() if key is None else [column.attack]
            indices = next(iter(self._attackers.values()))
            self._processes[key] = self._build(
                attacks.Switch(*options).wrap(self._factory, indices)
            )
        return self._processes[key]

    def aimed(self, state: Any, column: Column, seed: int) -> Any:
        """The state with this column's attack and this seed's attackers."""
        choice = list(self._shared).index(repr(column.attack)) if is_built_in(column) else 0

        def aim(part: Any) -> Any:
            if not _has(part, "attackers"):
                return part
            nobody = np.full(part["attackers"].shape, -1, np.int32)
            indices = self._attackers[seed] if column.has_attackers else nobody
            return part | {"attackers": indices, "choice": np.int32(choice)}

        return jax.tree.map(aim, state, is_leaf=lambda part: _has(part, "attackers"))


def first_state(initialize: Callable[..., Any], *seed: int) -> Any:
    """Step by step, so that the aggregators share the compiled steps that draw a model."""
    with fc.EagerExecutor():
        return initialize(*seed)


def is_built_in(column: Column) -> bool:
    """Whether its attack is of a fixed strength, and is told from others by how it prints."""
    return type(column.attack) in _SHARED


class Errors:
    """Adds up the distances from the honest mean, round by round."""

    def __init__(self) -> None:
        self._errors: list[float] = []
        self._norms: list[float] = []

    def add(self, measurements: Any) -> None:
        parts = jax.tree.leaves(measurements, is_leaf=lambda part: _has(part, "honest_error"))
        measured = next((part for part in parts if _has(part, "honest_error")), None)
        if measured is None:
            raise TypeError(
                "The round measured no distance from the honest mean. The aggregator must give a "
                "result like one client's update, and the algorithm must use it."
            )
        self._errors.append(float(measured["honest_error"]))
        self._norms.append(float(measured["honest_norm"]))

    @property
    def non_finite(self) -> int:
        return sum(not math.isfinite(error) for error in self._errors)

    @property
    def relative(self) -> float:
        """The mean distance over the mean norm, which no round with a tiny norm can dominate."""
        error, norm = statistics.fmean(self._errors), statistics.fmean(self._norms)
        if error == 0:
            return 0.0
        return error / norm if norm > 0 and math.isfinite(error) else math.inf


def _has(part: Any, name: str) -> bool:
    return isinstance(part, dict) and name in part
