"""Which clients attack."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from fedjax_core._util._checks import check_between, check_count, check_integer

from .._factory import call_text

_STREAM = 0xA77AC  # Keeps the choice apart from whatever else is drawn from the same seed.
_BY_ID = "To name clients by your own ids, use Attackers(ids, among=dataset.client_ids)."


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Attackers:
    """A fixed set of clients. Wherever one is expected, its first argument alone will do.

    >>> Attackers([3, 1]).indices(5)
    array([1, 3], dtype=int32)
    >>> Attackers(["cy"], among=["ann", "bo", "cy"]).indices(3)
    array([2], dtype=int32)

    An index beyond the population is an error wherever the population is known. If you call a
    process yourself, give `population` to `create`, which a fraction needs in any case.

    Args:
      clients: Indices into the population, as in `ClientValues.ids`; or, with `among`, your own
        ids. A float is a `fraction`.
      fraction: The share of the population that attacks, rounded to the nearest whole client.
      among: The population's ids in order: a data set's `client_ids`.
      seed: Fixes which clients a fraction picks. A run's seed does not change it.
    """

    fraction: float | None
    seed: int
    _indices: tuple[int, ...]
    _population: int | None

    def __init__(
        self,
        clients: "Attackers | Iterable[Any] | float | None" = None,
        *,
        fraction: float | None = None,
        among: Iterable[Any] | None = None,
        seed: int = 0,
    ) -> None:
        if (clients is None) == (fraction is None):
            raise ValueError("Attackers needs either `clients` or `fraction`, and not both.")
        if isinstance(clients, Attackers):
            vars(self).update(vars(clients))
            return
        if clients is not None and isinstance(clients, float | np.floating):
            fraction, clients = float(clients), None
        if fraction is not None:
            check_between(0, 1, "[]", fraction=fraction)
        check_integer("seed", seed, 0, 2**32 - 1)
        ids = None if among is None else _listed("among", among)
        chosen = [] if clients is None else _listed("attackers", clients)
        indices = _checked(chosen) if ids is None else _positions(chosen, ids)
        vars(self).update(
            fraction=None if fraction is None else float(fraction),
            seed=int(seed),
            _indices=tuple(sorted(set(indices))),
            _population=None if ids is None else len(ids),
        )

    @property
    def needs_population(self) -> bool:
        """Whether they are known only once the size of the population is."""
        return self.fraction is not None and self._population is None

    def indices(self, population: int | None = None) -> np.ndarray:
        """Their sorted indices into a population of this size."""
        if population is None:
            population = self._population
        else:
            check_count(population=population)
        if self._population not in (None, population):
            raise ValueError(
                f"The attackers are among {self._population} clients, but the population has "
                f"{population}."
            )
        if self.fraction is None:
            if population is not None and self._indices and self._indices[-1] >= population:
                raise ValueError(
                    f"Attacker {self._indices[-1]} is no index into a population of {population}. "
                    + _BY_ID
                )
            return np.array(self._indices, np.int32)
        if population is None:
            raise ValueError(
                "A fraction of attackers needs the size of the population: pass `population=` to "
                "`create`, or `among=dataset.client_ids` to Attackers."
            )
        # RandomState, unlike Generator, promises the same stream in every release of NumPy.
        generator = np.random.RandomState([self.seed, _STREAM])
        count = math.floor(self.fraction * population + 0.5)
        return np.sort(generator.permutation(population)[:count]).astype(np.int32)

    def __repr__(self) -> str:
        if self.fraction is None:
            return call_text("Attackers", list(self._indices))
        return call_text("Attackers", fraction=self.fraction, seed=self.seed or None)


def _listed(name: str, clients: Any) -> list[Any]:
    if isinstance(clients, str | bytes) or not isinstance(clients, Iterable):
        raise TypeError(
            f"`{name}` must be a list of clients, but got {clients!r}. A share of the population "
            "is a float, such as 0.2; the first five clients are range(5)."
        )
    listed = clients.tolist() if hasattr(clients, "tolist") else clients
    return [x.item() if isinstance(x, np.generic) else x for x in listed]


def _checked(indices: list[Any]) -> list[int]:
    for index in indices:
        if type(index) is not int:
            raise TypeError(f"An attacker must be an integer index, but got {index!r}. {_BY_ID}")
        if not 0 <= index < 2**31:
            raise ValueError(f"Attacker {index} is no index into a population. {_BY_ID}")
    return indices


def _positions(chosen: list[Any], ids: list[Any]) -> list[int]:
    position = {id_: index for index, id_ in enumerate(ids)}
    if len(position) != len(ids):
        raise ValueError("`among` must name each client once, as a data set's `client_ids` does.")
    for id_ in chosen:
        if isinstance(id_, bool) or id_ not in position:
            raise ValueError(f"The attacker {id_!r} is not `among` the population's ids.")
    return [position[id_] for id_ in chosen]
