"""Draws each round's clients."""

import functools
import hashlib
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, Literal

import numpy as np

import fedjax_core as fc
from fedjax_core._util._checks import check_integer

from ..data import FederatedDataset
from ..data._client_ids import as_id_array
from ..data._cohorts import capacity_for

Sampling = (
    Literal["uniform", "fixed", "poisson", "size_weighted"]
    | Callable[..., Iterable[Any]]
    | Sequence[Iterable[Any]]
)

_KINDS = {"uniform": "fixed", **{kind: kind for kind in ("fixed", "poisson", "size_weighted")}}
_REJECTION_PASSES = 4


class Sampler:
    """Gives the cohort of any round, from the seed and the round's number alone.

    Attributes:
      kind: `"fixed"`, `"poisson"`, `"size_weighted"` or `"given"`.
    """

    def __init__(
        self,
        data: FederatedDataset,
        clients_per_round: int | None,
        sampling: Sampling,
        seed: int,
        dropout: float = 0.0,
    ) -> None:
        self.data, self.seed, self.population = data, seed, data.num_clients
        self.dropout = _check_dropout(dropout)
        self._given = None if isinstance(sampling, str) else _given_cohorts(sampling)
        self._listed = len(sampling) if isinstance(sampling, list | tuple | np.ndarray) else None
        if isinstance(sampling, str) and sampling not in _KINDS:
            raise _unknown_sampling(sampling)
        self.kind = _KINDS[sampling] if isinstance(sampling, str) else "given"
        if clients_per_round is None and self.kind != "given":
            raise TypeError(f"sampling={sampling!r} needs `clients_per_round`.")
        self.clients_per_round = None
        if clients_per_round is not None:
            self.clients_per_round = self._check_size(clients_per_round)

    def _check_size(self, size: int) -> int:
        size = check_integer("clients_per_round", size, 1)
        by_size = self.kind == "size_weighted"
        most = np.count_nonzero(self.data.sizes) if by_size else self.population
        if size > most and self.kind != "given":
            raise ValueError(
                f"`clients_per_round` is {size}, but the data has only "
                f"{most} client{'s' * int(most != 1)}{' with examples' * by_size}."
            )
        return size

    def check_rounds(self, rounds: int) -> None:
        if self._listed is not None and self._listed < rounds:
            raise ValueError(f"`sampling` lists {self._listed} cohorts, but `rounds` is {rounds}.")

    @property
    def rate(self) -> float:
        """The chance that uniform or Poisson sampling invites a given client to a given round."""
        assert self.clients_per_round is not None
        return self.clients_per_round / self.population

    def cohort(self, round_number: int) -> fc.ClientValues:
        indices = self.draw(round_number)
        return self.data._cohort_at(indices, self.capacity(len(indices)))

    def stream(self, rounds: range) -> Generator[tuple[np.ndarray, fc.ClientValues]]:
        """Each round's indices and cohort. Data on the host is packed ahead."""
        if self.kind == "given":  # Not asked ahead, since callbacks may be steering it.
            for indices in map(self.draw, rounds):
                yield indices, self.data._cohort_at(indices, self.capacity(len(indices)))
            return
        draws, ahead = itertools.tee(map(self.draw, rounds))
        ids = (self.data.client_ids[indices] for indices in ahead)
        yield from zip(draws, self.data.cohorts(ids, capacity=self.capacity), strict=True)

    def draw(self, round_number: int) -> np.ndarray:
        """The indices of the clients that take part."""
        return self._first if round_number == 1 else self._draw(round_number)

    @functools.cached_property
    def _first(self) -> np.ndarray:
        # Checks need it before the run does, and a user's function is asked once a round.
        return self._draw(1)

    def _draw(self, round_number: int) -> np.ndarray:
        # Each round has its own stream, so that a cohort depends on nothing that came before.
        generator = np.random.default_rng([self.seed, round_number])
        invited = self._invite(round_number, generator)
        return invited[generator.random(len(invited)) >= self.dropout] if self.dropout else invited

    def _invite(self, round_number: int, generator: np.random.Generator) -> np.ndarray:
        if self._given is not None:
            return self._indices_of(self._given(round_number, generator), round_number)
        size = self.clients_per_round
        assert size is not None
        if self.kind == "size_weighted":
            return self._by_size(size, generator)
        if self.kind == "poisson":
            # A uniform subset of binomial size is a coin for each client, at the cohort's cost.
            size = int(generator.binomial(self.population, self.rate))
        return generator.choice(self.population, size, replace=False)

    def _indices_of(self, ids: Any, round_number: int) -> np.ndarray:
        try:
            indices = self.data._index.find(as_id_array(ids))
        except (TypeError, ValueError) as error:
            problem = f"`sampling` gave no cohort for round {round_number}. {error}"
            raise type(error)(problem) from error
        if self.clients_per_round is not None and len(indices) > self.clients_per_round:
            raise ValueError(
                f"`sampling` gave {len(indices)} clients for round {round_number}, but "
                f"`clients_per_round` is {self.clients_per_round}. Raise that, or leave it out."
            )
        return indices

    def _by_size(self, size: int, generator: np.random.Generator) -> np.ndarray:
        """One client after another, in proportion to size among those not yet drawn."""
        chosen: dict[int, None] = {}
        for _ in range(_REJECTION_PASSES):  # The owners of random examples, at the cohort's cost.
            rows = generator.integers(self._ends[-1], size=2 * size)
            chosen.update(dict.fromkeys(np.searchsorted(self._ends, rows, "right").tolist()))
            if len(chosen) >= size:
                return np.array(list(chosen)[:size])
        # A few clients own most examples. A race of the others has the same distribution.
        others = np.setdiff1d(np.flatnonzero(self.data.sizes), list(chosen))
        times = generator.exponential(size=len(others)) / self.data.sizes[others]
        return np.concatenate([list(chosen), others[np.argsort(times)]])[:size]

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(self.data.sizes)

    def capacity(self, size: int) -> int:
        """One capacity serves almost every round. Dropping a client would break the accounting."""
        mean = self.clients_per_round
        if mean is None:
            return capacity_for(size, None)
        if self.kind != "poisson":
            return mean
        capacity = mean + math.ceil(5 * math.sqrt(mean * (1 - self.rate))) + 2
        while capacity < size:
            capacity *= 2
        return min(capacity, self.population)


def chain_digest(digest: str, indices: np.ndarray) -> str:
    """A digest of the cohorts so far, after one more."""
    return hashlib.sha256(digest.encode() + indices.astype("<i8").tobytes()).hexdigest()


def _check_dropout(chance: Any) -> float:
    if isinstance(chance, bool) or not isinstance(chance, numbers.Real):
        raise TypeError(f"`client_dropout` must be a number, but got {chance!r}.")
    if not 0 <= float(chance) < 1:
        raise ValueError(f"`client_dropout` must be at least 0 and below 1, but got {chance}.")
    return float(chance)


def _given_cohorts(sampling: Any) -> Callable[[int, np.random.Generator], Any]:
    if isinstance(sampling, list | tuple | np.ndarray):
        return lambda round_number, generator: sampling[round_number - 1]
    if not callable(sampling):
        raise _unknown_sampling(sampling)
    try:
        inspect.signature(sampling).bind(1, None)
    except TypeError:
        raise TypeError(
            "A `sampling` function must take the round's number and a NumPy generator, but "
            f"this one takes {inspect.signature(sampling)}."
        ) from None
    return sampling


def _unknown_sampling(sampling: Any) -> ValueError:
    return ValueError(
        "`sampling` must be 'uniform', 'size_weighted', 'fixed' or 'poisson', a list of cohorts "
        f"or a function, but got {sampling!r}."
    )
