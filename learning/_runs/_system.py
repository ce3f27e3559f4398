"""`System`: how long clients take, when they can be reached, and how long the server waits."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable
from typing import Any, Literal, Self

import numpy as np

from fedjax_core._util._checks import (
    MAX_SEED,
    check_above_zero,
    check_at_least_zero,
    check_between,
    check_instance,
    check_integer,
    check_positive,
)

from ..data import FederatedDataset
from ._watching import takes

STRAGGLERS = "drop", "wait", "partial"
_DAY = 86_400.0
_DAILY_SPREAD = 4 * 3600.0  # The deviation of the hour at which a client is surest to be online.
_SYSTEM_DOMAIN = 0x5C10C  # No sampler's generator has this third word.
_PARAMETERS = {
    "duration": {1: "(client)", 2: "(client, time)", 3: "(client, time, generator)"},
    "available": {2: "(client, time)"},
}


@dataclasses.dataclass(frozen=True, eq=False)
class System:
    """The clients' devices, by which `simulate` keeps a simulated clock, in seconds from 0.

    A synchronous round lasts as long as its slowest client that counts. Values by client are a
    sequence in the order of `train.client_ids`, a dict by id, or one value for all.

    Attributes:
      duration: The seconds from a client's start to the arrival of its update, by client. Or a
        function of `(client)`, `(client, time)` or `(client, time, generator)`, which is called
        with the id each time that a client starts. The NumPy generator follows from the seed. A
        client with an infinite duration never answers.
      available: Whether a client can be started: booleans by client, or a function of
        `(client, time)`. A client that has started goes on to the end. If no client is available,
        the server looks again each second, and later after a sixteenth of the time that it has
        waited.
      deadline: The most seconds that a client is given.
      stragglers: What becomes of a client that misses the deadline. Under `"drop"` it does not
        count, nor does its time. Under `"wait"` it does not count, but holds the round up until the
        deadline. Under `"partial"` it sends the share `deadline / duration` of its steps then. That
        share is rounded down, but is at least one step. The history counts these clients in
        `clock/stragglers`.
      over_selection: A synchronous round invites so many times `clients_per_round`, rounded up,
        and only the first `clients_per_round` to finish count.
    """

    duration: Any
    available: Any = None
    deadline: float | None = None
    _: dataclasses.KW_ONLY
    stragglers: Literal["drop", "wait", "partial"] = "drop"
    over_selection: float = 1.0

    def __post_init__(self) -> None:
        ByClient("duration", self.duration)
        ByClient("available", True if self.available is None else self.available)
        if self.deadline is not None:
            check_positive(deadline=self.deadline)
        check_between(1, math.inf, "[)", over_selection=self.over_selection)
        if self.stragglers not in STRAGGLERS:
            raise ValueError(
                f"`stragglers` must be 'drop', 'wait' or 'partial', but got {self.stragglers!r}."
            )
        if self.stragglers != "drop" and self.deadline is None:
            raise ValueError(f"stragglers={self.stragglers!r} needs a `deadline`.")

    @classmethod
    def log_normal(
        cls,
        data: FederatedDataset,
        *,
        median: float = 60.0,
        sigma: float = 1.0,
        online: float = 0.5,
        seed: int = 0,
        **rules: Any,
    ) -> Self:
        """Clients with log-normal durations, each of which is online for a part of every day.

        A client keeps its duration, whatever its data. The middles of the clients' hours online
        are normal around time 0 with a deviation of four hours, so that few are online half a day
        later.

        Args:
          data: The population.
          median: The seconds of the median client.
          sigma: The deviation of the durations' logarithm. At 1, a tenth of the clients take over
            3.6 times the median.
          online: The share of the day for which each client is available. 1 is always.
          seed: Fixes the clients' durations and hours.
          rules: `deadline`, `stragglers` and `over_selection`.
        """
        check_instance("data", data, FederatedDataset)
        check_above_zero(median=median)
        check_at_least_zero(sigma=sigma)
        check_between(0, 1, "(]", online=online)
        words = [check_integer("seed", seed, 0, MAX_SEED), 0, _SYSTEM_DOMAIN]
        speeds, hours = np.random.default_rng(words).standard_normal((2, data.num_clients))
        # The last bit of `exp` depends on the processor, and a resume compares the durations.
        durations = median * np.exp(sigma * speeds).astype(np.float32).astype(float)
        if online == 1:
            return cls(durations, **rules)
        starts = (_DAILY_SPREAD * hours - online * _DAY / 2).tolist()
        by_id = dict(zip(data.client_ids.tolist(), starts, strict=True))
        return cls(durations, functools.partial(_is_online, by_id, online * _DAY), **rules)

    def __repr__(self) -> str:
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        for name in _PARAMETERS:
            given[name] = None if given[name] is None else ByClient(name, given[name])
        return f"System({', '.join(f'{name}={value!r}' for name, value in given.items())})"


def decides_cohorts(system: System | None) -> bool:
    """Whether it has a say in who takes part, so that no epsilon can take credit for sampling."""
    if system is None:
        return False
    return system.available is not None or system.deadline is not None or system.over_selection > 1


def _is_online(starts: dict[Any, float], seconds: float, client: Any, time: float) -> bool:
    if client not in starts:
        raise ValueError(f"The system was made for other data, which has no client {client!r}.")
    return (time - starts[client]) % _DAY < seconds


class ByClient:
    """A system's `duration` or `available`, checked.

    Args:
      name: Which of the two it is.
      given: As the user gave it.
      ids: The population's. They are needed to read it.

    Attributes:
      values: One for each client, or `None` if it is a function.
    """

    def __init__(self, name: str, given: Any, ids: np.ndarray | None = None) -> None:
        self._name, self._ids = name, ids
        self.values: np.ndarray | None = None
        if callable(given):
            self._function, self._arity = given, self._arity_of(given)
            return
        named = ids
        if hasattr(given, "keys"):  # A pandas Series is by id too.
            given = dict(given.items())
            named = np.array(list(given), object) if ids is None else ids
            if missing := [x for x in named.tolist() if x not in given]:
                raise ValueError(
                    f"`{name}` is by id, but lacks {len(missing)} of the {len(named)} clients, "
                    f"such as {missing[0]!r}."
                )
            given = [given[x] for x in named.tolist()]
        values = self._as_array(given)
        if ids is not None and values.ndim and len(values) != len(ids):
            raise ValueError(
                f"`{name}` has the length {len(values)}, but the data has {len(ids)} clients. Give "
                "a value for each of `train.client_ids`, in that order, or a dict by id."
            )
        values = self._checked(values, named)
        self.values = values if ids is None else np.broadcast_to(values, ids.shape)

    def __call__(self, positions: np.ndarray, time: float, generator: Any = None) -> np.ndarray:
        """The values of these clients, at this time."""
        if self.values is not None:
            return self.values[positions]
        assert self._ids is not None
        ids, more = self._ids[positions], (time, generator)[: self._arity - 1]
        answers = [self._function(client, *more) for client in ids.tolist()]
        return self._checked(self._as_array(answers), ids)

    def _arity_of(self, function: Callable[..., Any]) -> int:
        forms = _PARAMETERS[self._name]
        for count in forms:
            if takes(function, count):
                return count
        raise TypeError(
            f"A function for `{self._name}` must take {' or '.join(forms.values())}, "
            f"but got {function!r}."
        )

    def _as_array(self, given: Any) -> np.ndarray:
        wanted, kinds = ("seconds", "iuf") if self._name == "duration" else ("a boolean", "biu")
        try:
            values = np.array(given)
        except ValueError:  # It is ragged.
            values = np.array(None)
        if values.ndim > 1 or (values.size and values.dtype.kind not in kinds):
            raise TypeError(
                f"`{self._name}` must give {wanted} for each client, but got {given!r:.100}."
            )
        return values

    def _checked(self, values: np.ndarray, ids: np.ndarray | None) -> np.ndarray:
        is_duration = self._name == "duration"
        is_good = values >= 0 if is_duration else (values == 0) | (values == 1)
        if is_good.all():
            return values.astype(float if is_duration else bool)
        first = int(np.argmin(is_good))
        value, who = values.item(first), ""
        if values.ndim:
            who = f" at position {first}" if ids is None else f" for client {ids.item(first)!r}"
        if not is_duration:
            raise ValueError(f"`available` must be True or False, but is {value}{who}.")
        problem = "NaN" if math.isnan(value) else f"negative, {value},"
        raise ValueError(f"`duration` is {problem}{who or ' for all'}. Give seconds, from 0.")

    def __repr__(self) -> str:
        """It is what a resume compares. A function is compared by the rounds that it gives."""
        if self.values is None:
            return "<a function>"
        digest = hashlib.sha256(self.values.astype("<f8").tobytes()).hexdigest()[:16]
        return f"<{self.values.size} values with the digest {digest}>"
