"""Samplers, which choose each round's clients, and the record of the cohorts that they chose."""

import array
import contextlib
import copy
import dataclasses
import functools
import hashlib
import inspect
import itertools
import math
import re
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from typing import Any, Literal, Self

import numpy as np

import fedjax_core as fc
from fedjax_core._util._checks import check_between, check_integer
from fedjax_core.aggregators import PrivacyAccountant

from ..data import FederatedDataset
from ..data._client_ids import as_id_array
from ..data._cohorts import capacity_for
from ._secret import Secret

# A cohort may name a client twice, so it can be larger than the population, up to this size.
_LARGEST_COHORT = 2**20
_LONGEST_REPR = 200
_REJECTION_PASSES = _GROWTH = 4


@dataclasses.dataclass(frozen=True)
class SamplingContext:
    """What a `Sampler` knows when it chooses a cohort.

    Attributes:
      round: The round's number, from 1.
      generator: Follows from the seed, the round and any `secret_key` alone.
      data: The population.
      clients_per_round: As it was given to `simulate`, or `None`. Under a `System` it is the number
        that the server asks for: more with over-selection, and an asynchronous one's open places.
      seed: The run's seed, for a choice that holds for all rounds, such as a division into groups.
      earlier: The ids that took part in each earlier round, also before a resume.
      available: From an array of ids to booleans: which of them can be started now. Others that
        the sampler names are left out. It is `None` if all can.
    """

    round: int
    generator: np.random.Generator
    data: FederatedDataset
    clients_per_round: Any
    seed: int
    earlier: Sequence[list[Any]]
    available: Callable[[np.ndarray], np.ndarray] | None = None

    def first_available(self, draw: Callable[[int], np.ndarray], most: int) -> np.ndarray:
        """`clients_per_round` ids that are `available`, or all that there are.

        `draw(size)` gives so many distinct ids in a random order, and can give up to `most`.
        """
        wanted = size = self.clients_per_round
        if self.available is None:
            return draw(wanted)
        chosen: dict[Any, None] = {}
        while True:  # Larger draws, at a cost that follows the cohort and not the population.
            ids = draw(min(size, most))
            chosen.update(dict.fromkeys(ids[self.available(ids)].tolist()))
            if len(chosen) >= wanted or size >= most:
                return np.array(list(chosen)[:wanted], ids.dtype)
            size *= _GROWTH


class Sampler:
    """Chooses each round's clients. A subclass defines `sample`, and may override the rest.

    A resume asks for the finished rounds again, and refuses if it gets other cohorts. It also
    compares the sampler's `repr`, which by default shows the arguments that it was made with.

    Attributes:
      draws_ahead: Whether it may be asked a few rounds early, so that data on the host is packed
        while the device works. That is wrong for a sampler that a callback steers.
      once_a_round: Whether an asynchronous server, which asks whenever a place is open, leaves a
        client idle until it has used the client's update.
    """

    draws_ahead = False
    once_a_round = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        sampler = super().__new__(cls)
        vars(sampler)["_made_with"] = args, kwargs
        return sampler

    def sample(self, context: SamplingContext) -> Iterable[Any]:
        """The ids of the clients that are invited, from `context.data.client_ids`."""
        raise NotImplementedError(f"{type(self).__name__} must define `sample(self, context)`.")

    def accountant(
        self, aggregator: Any, population: int, clients_per_round: Any
    ) -> PrivacyAccountant:
        """The privacy analysis that fits these cohorts. The library cannot check that it does.

        By default there is one only for a mechanism that is accounted by the visits that happen,
        such as correlated noise, and `sample` may then read only the ids in `context.data`. For any
        other, `PrivacyAccountant(aggregator, min_separation=1)` counts the visits too. Both hold
        if no cohort depends on the examples or on the training.

        Args:
          aggregator: What to hand to `PrivacyAccountant` as its first argument.
          population: The number of clients.
          clients_per_round: As it was given to `simulate`, or `None`.
        """
        return _by_visits(
            aggregator, f"{self!r} does not say which analysis fits it, in `accountant`"
        )

    def check(self, data: FederatedDataset, clients_per_round: Any, rounds: int) -> None:
        """Raises, before any training, if it cannot serve such a run."""

    def capacity(self, size: int, population: int, clients_per_round: Any) -> int:
        """The slots for a cohort of `size` clients. Each capacity compiles a program of its own."""
        return clients_per_round or capacity_for(size, None)

    def __repr__(self) -> str:
        args, kwargs = vars(self)["_made_with"]
        bound = inspect.signature(type(self).__init__).bind(self, *args, **kwargs)
        bound.apply_defaults()
        _, *arguments = bound.arguments.items()
        shown = [f"{name}={x!r}" for name, x in arguments if name not in ("args", "kwargs") or x]
        return f"{type(self).__name__}({', '.join(shown)})"


class _Uniform(Sampler):
    """Draws so many distinct clients."""

    draws_ahead = True
    _analysis: Literal["fixed", "poisson"] = "fixed"

    def sample(self, context: SamplingContext) -> np.ndarray:
        draw = functools.partial(_uniform, context)
        return context.first_available(draw, context.data.num_clients)

    def accountant(
        self, aggregator: Any, population: int, clients_per_round: int
    ) -> PrivacyAccountant:
        rate = clients_per_round / population
        return PrivacyAccountant(
            aggregator, sampling_rate=rate, sampling=self._analysis, population=population
        )

    def check(self, data: FederatedDataset, clients_per_round: Any, rounds: int) -> None:
        _check_enough(self, clients_per_round, data.num_clients)

    def __repr__(self) -> str:
        return "uniform"


def _uniform(context: SamplingContext, size: int) -> np.ndarray:
    ids = context.data.client_ids
    return ids[context.generator.choice(len(ids), size, replace=False)]


class _Poisson(_Uniform):
    """Lets each client join on its own, so that `clients_per_round` join on average."""

    _analysis = "poisson"

    def sample(self, context: SamplingContext) -> np.ndarray:
        # A uniform subset of binomial size is a coin for each client, at the cohort's cost.
        population = context.data.num_clients
        size = context.generator.binomial(population, context.clients_per_round / population)
        return _uniform(context, size)

    def capacity(self, size: int, population: int, clients_per_round: int) -> int:
        rate = clients_per_round / population
        return min(poisson_capacity(size, clients_per_round, rate), population)

    def __repr__(self) -> str:
        return "poisson"


def poisson_capacity(size: int, mean: int, rate: float) -> int:
    """One capacity serves almost every round. Dropping a client would break the analysis."""
    capacity = mean + math.ceil(5 * math.sqrt(mean * (1 - rate))) + 2
    while capacity < size:
        capacity *= 2
    return capacity


class _SizeWeighted(Sampler):
    """Draws one client after another, in proportion to size among those not yet drawn."""

    draws_ahead = True
    _ends: np.ndarray | None = None  # Each run has an instance of its own.

    def sample(self, context: SamplingContext) -> np.ndarray:
        if self._ends is None:
            self._ends = np.cumsum(context.data.sizes)
            self._holders = int(np.count_nonzero(context.data.sizes))
        return context.first_available(functools.partial(self._draw, context), self._holders)

    def _draw(self, context: SamplingContext, size: int) -> np.ndarray:
        assert self._ends is not None
        data, generator = context.data, context.generator
        chosen: dict[int, None] = {}
        for _ in range(_REJECTION_PASSES):  # The owners of random examples, at the cohort's cost.
            rows = generator.integers(self._ends[-1], size=2 * size)
            chosen.update(dict.fromkeys(np.searchsorted(self._ends, rows, "right").tolist()))
            if len(chosen) >= size:
                return data.client_ids[list(chosen)[:size]]
        # A few clients own most examples. A race of the others has the same distribution.
        others = np.setdiff1d(np.flatnonzero(data.sizes), list(chosen))
        times = generator.exponential(size=len(others)) / data.sizes[others]
        return data.client_ids[np.concatenate([list(chosen), others[np.argsort(times)]])[:size]]

    def accountant(self, aggregator: Any, population: int, clients_per_round: Any) -> Any:
        accountant = PrivacyAccountant(aggregator)
        if accountant.unit != "example":  # A guarantee for examples takes the sizes as public.
            raise _no_epsilon("a client's chance of being drawn depends on its data")
        return accountant

    def check(self, data: FederatedDataset, clients_per_round: Any, rounds: int) -> None:
        _check_enough(self, clients_per_round, int(np.count_nonzero(data.sizes)), " with examples")

    def __repr__(self) -> str:
        return "size_weighted"


class _Given(Sampler):
    """Takes the cohorts from a list, or from a function of the round and the generator."""

    def __init__(self, cohorts: Any) -> None:
        self._cohorts = cohorts
        try:
            if callable(cohorts):
                inspect.signature(cohorts).bind(1, None)
        except TypeError:
            raise TypeError(
                "A `sampling` function must take the round's number and a NumPy generator, but "
                f"this one takes {inspect.signature(cohorts)}."
            ) from None

    def sample(self, context: SamplingContext) -> Iterable[Any]:
        if callable(self._cohorts):
            return self._cohorts(context.round, context.generator)
        return self._cohorts[context.round - 1]

    def accountant(self, aggregator: Any, population: int, clients_per_round: Any) -> Any:
        return _by_visits(aggregator, "nothing is known of how the given cohorts were chosen")

    def check(self, data: FederatedDataset, clients_per_round: Any, rounds: int) -> None:
        if not callable(self._cohorts) and (count := len(self._cohorts)) < rounds:
            raise ValueError(f"`sampling` lists {count} cohorts, but `rounds` is {rounds}.")

    def __repr__(self) -> str:
        return "given"


Sampling = (
    Sampler
    | Literal["uniform", "fixed", "poisson", "size_weighted"]
    | Callable[..., Iterable[Any]]
    | Sequence[Iterable[Any]]
)
_BY_NAME = {
    "uniform": _Uniform,
    "fixed": _Uniform,
    "poisson": _Poisson,
    "size_weighted": _SizeWeighted,
}


def as_sampler(sampling: Sampling) -> Sampler:
    """The sampler that a value of `sampling` stands for."""
    if isinstance(sampling, Sampler):
        return sampling
    if isinstance(sampling, type) and issubclass(sampling, Sampler):
        raise TypeError(f"`sampling` needs an instance: write {sampling.__name__}(...).")
    if isinstance(sampling, str):
        if sampling in _BY_NAME:
            return _BY_NAME[sampling]()
    elif callable(sampling) or isinstance(sampling, Sequence | np.ndarray):
        return _Given(sampling)
    raise ValueError(
        "`sampling` must be a Sampler, 'uniform', 'size_weighted', 'fixed' or 'poisson', a list "
        f"of cohorts or a function, but got {sampling!r}."
    )


def _check_enough(sampler: Sampler, size: int | None, available: int, which: str = "") -> None:
    if size is None:
        raise TypeError(f"sampling='{sampler}' needs `clients_per_round`.")
    if size > available:
        raise ValueError(
            f"`clients_per_round` is {size}, but the data has only "
            f"{available} client{'s' * (available != 1)}{which}."
        )


def _no_epsilon(reason: str, others: str = "'poisson' or 'uniform'") -> ValueError:
    return ValueError(
        f"No epsilon holds for this sampling: {reason}. "
        f"Use sampling={others}, or leave `delta` out."
    )


def _by_visits(aggregator: Any, reason: str) -> PrivacyAccountant:
    """The analysis that needs to know nothing of the sampler, if the mechanism has one."""
    accountant = PrivacyAccountant(aggregator)
    if not accountant.counts_visits:
        raise _no_epsilon(reason)
    return accountant


class _Watched:
    """Stands for a data set, and notes what a sampler reads of it besides the ids."""

    def __init__(self, data: FederatedDataset) -> None:
        self._data, self.client_ids, self.num_clients = data, data.client_ids, data.num_clients
        self.read: set[str] = set()

    def __len__(self) -> int:
        return self.num_clients

    def __getattr__(self, name: str) -> Any:
        self.read.add(name)
        return getattr(self._data, name)


class Cohorts(Sequence[Any]):
    """A list of ids for each round: the clients that took part. Index 0 is round 1.

    It takes four bytes for each client of a round. A round is `None` if it was resumed from a
    checkpoint that neither stored its cohort nor lets it be drawn again.

    Attributes:
      ids: The population's ids, after those of any earlier populations of the run.
      members: Positions in `ids`, round after round.
      ends: Where each round ends in `members`.
      unknown: How many rounds at the start are `None`.
    """

    def __init__(
        self, ids: np.ndarray, members: Any = (), ends: Any = (), unknown: int = 0
    ) -> None:
        self.ids, self.unknown = ids, unknown
        self.members = array.array("I", np.asarray(members, np.uint32).tobytes())
        self.ends = array.array("q", np.asarray(ends, np.int64).tobytes())
        self._length = len(self.ends)

    def is_of(self, data: FederatedDataset) -> bool:
        """Whether the latest population is known to have the ids of this one."""
        is_known = self.unknown < len(self)
        return is_known and np.array_equal(self.ids[-data.num_clients :], data.client_ids)

    def positions(self, start: int, stop: int, population: int) -> np.ndarray:
        """Who is in `self[start:stop]`, by position in the latest population, of this size."""
        first, last = (self.ends[i - 1] if i > 0 else 0 for i in (start, stop))
        positions = np.asarray(self.members[first:last], np.int64) - (len(self.ids) - population)
        return positions[positions >= 0]

    def _append(self, positions: np.ndarray) -> None:
        self.members.frombytes(positions.astype(np.uint32).tobytes())
        self.ends.append(len(self.members))
        self._length += 1

    def _until(self, round_number: int) -> Self:
        """The first rounds, without a copy of them."""
        view = copy.copy(self)
        view._length = round_number
        return view

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self._length)[index]
        if isinstance(chosen, range):
            return [self[i] for i in chosen]
        if chosen < self.unknown:
            return None
        start = self.ends[chosen - 1] if chosen else 0
        return self.ids[np.asarray(self.members[start : self.ends[chosen]])].tolist()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"Cohorts({len(self)} rounds)"


class CohortSource:
    """Asks a sampler for the cohorts of one run, checks them, applies dropout and records them.

    Attributes:
      cohorts: Those drawn so far, which may be ahead of the rounds that are done.
      is_accounted: Whether the run has an epsilon, so that a cohort may not name a client twice.
        It must be set before the first cohort is drawn.
      buffer_size: The updates in each round of an asynchronous run, or `None`.
      is_left_to_sampler: Whether no simulated system has a say in who takes part.
    """

    buffer_size: int | None = None
    is_left_to_sampler = True

    def __init__(
        self,
        data: FederatedDataset,
        clients_per_round: int | None,
        sampling: Sampling,
        seed: int,
        dropout: float = 0.0,
        secret: Secret | None = None,
    ) -> None:
        check_between(0, 1, "[)", client_dropout=dropout)
        self.data, self.seed, self.population = data, seed, data.num_clients
        self.sampler, self.dropout = as_sampler(sampling), float(dropout)
        if clients_per_round is not None:
            clients_per_round = check_integer("clients_per_round", clients_per_round, 1)
        self.clients_per_round = clients_per_round
        self.cohorts = Cohorts(data.client_ids)
        self._largest = max(self.population, _LARGEST_COHORT)
        self.is_accounted, self.secret = False, secret
        self._watched = _Watched(data)

    @property
    def settings(self) -> dict[str, Any]:
        """What decides the cohorts, under the names of `simulate`'s arguments."""
        with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
            text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(self.sampler))
        if len(text) > _LONGEST_REPR:
            text = f"{text[:_LONGEST_REPR]}... {hashlib.sha256(text.encode()).hexdigest()[:16]}"
        return {
            "seed": self.seed,
            "sampling": text,
            "clients_per_round": self.clients_per_round,
            "client_dropout": self.dropout,
        } | ({"secret_key": self.secret.fingerprint} if self.secret else {})

    def check_rounds(self, rounds: int) -> None:
        """To be called before any cohort is drawn. It raises if the run cannot be served."""
        self.sampler.check(self.data, self.clients_per_round, rounds)
        check_integer("clients_per_round", self.clients_per_round or 1, 1, self._largest)

    def accountant(self, aggregator: Any) -> PrivacyAccountant:
        """The sampler's analysis.

        Clients drop out whatever their data, and then count as zeros, so the analysis of those
        who were invited holds under dropout too.
        """
        return self.sampler.accountant(aggregator, self.population, self.clients_per_round)

    @property
    def caveats(self) -> list[str]:
        """What a statement of privacy must add."""
        return []

    def record(self, number: int) -> dict[str, Any]:
        """What the history says of a round that has been drawn, besides the process's metrics."""
        return {}

    def timed(self, number: int, cohort: fc.ClientValues) -> Any:
        """What `next` gets for this cohort, which is that of a round that has been drawn."""
        return cohort

    def rows(self, number: int, last_round: int) -> int:
        """The versions of the model that an asynchronous process needs by this round."""
        raise ValueError("An asynchronous algorithm needs the clock of `simulate` or `sweep`.")

    def restart(self, done: int, records: Sequence[dict[str, Any]]) -> None:
        """Goes on after so many of these rounds, which other settings may have given."""

    @property
    def first_capacity(self) -> int:
        return self._capacity(len(self._first))

    def first_cohort(self) -> fc.ClientValues:
        return self.data._cohort_at(self._first, self.first_capacity)

    def cohort(self, ids: Sequence[Any]) -> fc.ClientValues:
        return self.data.cohort(ids, capacity=self._capacity(len(ids)))

    def positions(self, number: int) -> np.ndarray:
        """The clients of this round, by position. Rounds up to it are drawn and recorded, once."""
        while len(self.cohorts) < number:
            indices = self.draw(len(self.cohorts) + 1, self.cohorts)
            self.cohorts._append(indices + len(self.cohorts.ids) - self.population)
        return self.cohorts.positions(number - 1, number, self.population)

    def stream(self, done: int, last_round: int) -> Generator[Any]:
        """What `next` gets in the rounds that follow those that are done."""
        draws = map(self.positions, range(done + 1, last_round + 1))
        if self.sampler.draws_ahead and not self.data.on_device:
            ids = (self.data.client_ids[indices] for indices in draws)
            cohorts: Any = self.data.cohorts(ids, capacity=self._capacity)
        else:
            cohorts = (self.data._cohort_at(x, self._capacity(len(x))) for x in draws)
        with contextlib.closing(cohorts):
            yield from map(self.timed, itertools.count(done + 1), cohorts)

    def repeats(self, saved: Cohorts, records: Sequence[Any], after_round: int) -> bool:
        """Whether the saved cohorts and times come again, from the round after this one."""
        return all(
            self.data.client_ids[self.draw(number, saved)].tolist() == saved[number - 1]
            and self.record(number).items() <= records[number - 1].items()
            for number in range(after_round + 1, len(saved) + 1)
        )

    def resume(self, saved: Cohorts) -> None:
        """Goes on after these cohorts, which may be of another population."""
        if not saved.is_of(self.data):
            saved.ids = np.concatenate([saved.ids, self.data.client_ids])
        self.cohorts = saved

    def draw(self, number: int, earlier: Cohorts) -> np.ndarray:
        """The positions in the data set of the clients that take part in this round."""
        indices = self._first if number == 1 else self._draw(number, earlier._until(number - 1))
        if self.is_accounted and len(set(indices.tolist())) < len(indices):
            twice = f"round {number} names a client twice"
            if self.buffer_size:
                raise _no_epsilon(f"the buffer of {twice}", "learning.MinSeparation(1)")
            raise _no_epsilon(f"the cohort of {twice}")
        if self._watched.read:
            raise _no_epsilon(
                f"{self.sampler!r} reads `data.{min(self._watched.read)}`, and does not say in "
                "`accountant` which analysis fits it"
            )
        return indices

    @functools.cached_property
    def _first(self) -> np.ndarray:
        # Checks need it before the run does, and a user's sampler is asked once a round.
        return self._draw(1, Cohorts(self.data.client_ids))

    def _draw(self, number: int, earlier: Sequence[Any]) -> np.ndarray:
        generator = self.generator(number)
        invited = self.invite(number, generator, earlier, self.clients_per_round)
        self.check_size(invited, number, self.clients_per_round)
        return invited[self.reports(generator, len(invited))]

    def generator(self, number: int) -> np.random.Generator:
        """All that is random in the choice of this round's clients."""
        hidden = [self.secret.for_cohorts] if self.secret else []
        return np.random.default_rng([self.seed, number, *hidden])

    def invite(
        self,
        number: int,
        generator: np.random.Generator,
        earlier: Sequence[Any],
        size: int | None,
        reachable: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> np.ndarray:
        """Asks the sampler for so many clients. `reachable` and the answer go by position."""
        is_declared = type(self.sampler).accountant is not Sampler.accountant
        is_watched = self.is_accounted and not (is_declared and self.is_left_to_sampler)
        data: Any = self._watched if is_watched else self.data
        available = reachable and (lambda ids: reachable(self._find(ids, number)))
        context = SamplingContext(number, generator, data, size, self.seed, earlier, available)
        return self._find(self.sampler.sample(context), number)

    def check_size(self, invited: np.ndarray, number: int, size: int | None) -> None:
        if len(invited) > self.sampler.capacity(len(invited), self.population, size):
            raise ValueError(
                f"`sampling` gave {len(invited)} clients for round {number}, but "
                f"`clients_per_round` is {self.clients_per_round}. Raise that, or leave it out."
            )

    def reports(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """For each of so many clients, whether it does not drop out."""
        return generator.random(count) >= self.dropout if self.dropout else np.ones(count, bool)

    def _find(self, ids: Any, number: int) -> np.ndarray:
        if isinstance(ids, Iterator):  # It may never end.
            ids = list(itertools.islice(ids, self._largest + 1))
        try:
            if isinstance(ids, Sized) and len(ids) > self._largest:
                raise ValueError(f"A cohort can have at most {self._largest:,} clients.")
            return self.data._index.find(as_id_array(ids))
        except (TypeError, ValueError) as error:
            raise type(error)(f"`sampling` gave no cohort for round {number}. {error}") from error

    def _capacity(self, size: int) -> int:
        return self.buffer_size or self.sampler.capacity(
            size, self.population, self.clients_per_round
        )
