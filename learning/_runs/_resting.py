"""Samplers that keep each client's rounds apart, as correlated noise needs."""

import functools
import math
from typing import Any

import numpy as np

from fedjax_core._util._checks import check_integer
from fedjax_core.aggregators import PrivacyAccountant

from ..data import FederatedDataset
from ._samplers import Cohorts, Sampler, SamplingContext, poisson_capacity


class MinSeparation(Sampler):
    """Draws `clients_per_round` clients uniformly from those that have rested long enough.

    Its epsilon follows from the visits that happen, and takes no credit for sampling.

    Args:
      rounds: The least that one client's rounds differ by, so 1 allows every round.
    """

    draws_ahead = once_a_round = True

    def __init__(self, rounds: int) -> None:
        self.rounds = check_integer("rounds", rounds, 1)

    def sample(self, context: SamplingContext) -> np.ndarray:
        ids, earlier = context.data.client_ids, context.earlier
        start = max(0, len(earlier) - self.rounds + 1)
        if isinstance(earlier, Cohorts):  # It has them as positions already.
            resting = np.unique(earlier.positions(start, len(earlier), len(ids)))
        else:
            resting = np.flatnonzero(np.isin(ids, [x for past in earlier[start:] for x in past]))
        rested = len(ids) - len(resting)

        def draw(size: int) -> np.ndarray:
            # Ranks among the rested become positions, at a cost that is not the population's.
            ranks = context.generator.choice(rested, size, replace=False)
            return ids[ranks + np.searchsorted(resting - np.arange(len(resting)), ranks, "right")]

        return context.first_available(draw, rested)

    def accountant(
        self, aggregator: Any, population: int, clients_per_round: int
    ) -> PrivacyAccountant:
        return PrivacyAccountant(aggregator, population=population, min_separation=self.rounds)

    def check(self, data: FederatedDataset, clients_per_round: Any, rounds: int) -> None:
        _check_enough(self, data, clients_per_round, min(self.rounds, rounds))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rounds={self.rounds})"


class CyclicPoisson(Sampler):
    """Divides the clients into groups that take turns, and samples each round's group by Poisson.

    The groups follow from the seed. A client joins in its group's rounds with the chance
    `groups * clients_per_round / population`. That amplifies the privacy of independent noise, and
    of a Toeplitz strategy with at most `groups` bands (Choquette-Choo et al., 2023). Any other
    strategy is accounted by the visits that happen.

    Args:
      groups: How many there are. Their sizes differ by at most one.
    """

    draws_ahead = True

    def __init__(self, groups: int) -> None:
        self.groups = check_integer("groups", groups, 1)

    def sample(self, context: SamplingContext) -> np.ndarray:
        ids, generator = context.data.client_ids, context.generator
        group = _shuffled(len(ids), context.seed)[(context.round - 1) % self.groups :: self.groups]
        size = generator.binomial(len(group), self._rate(len(ids), context.clients_per_round))
        return ids[group[generator.choice(len(group), size, replace=False)]]

    def _rate(self, population: int, clients_per_round: int) -> float:
        return self.groups * clients_per_round / population

    def accountant(
        self, aggregator: Any, population: int, clients_per_round: int
    ) -> PrivacyAccountant:
        return PrivacyAccountant(
            aggregator,
            sampling_rate=self._rate(population, clients_per_round),
            sampling="cyclic",
            population=population,
            min_separation=self.groups,
        )

    def check(self, data: FederatedDataset, clients_per_round: Any, rounds: int) -> None:
        _check_enough(self, data, clients_per_round, self.groups)

    def capacity(self, size: int, population: int, clients_per_round: int) -> int:
        rate, largest = self._rate(population, clients_per_round), -(-population // self.groups)
        return min(poisson_capacity(size, math.ceil(rate * largest), rate), largest)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(groups={self.groups})"


@functools.lru_cache(maxsize=1)
def _shuffled(population: int, seed: int) -> np.ndarray:
    # No round has the number 0, so this generator is no cohort's.
    return np.random.default_rng([seed, 0]).permutation(population)


def _check_enough(sampler: Sampler, data: FederatedDataset, size: int | None, turns: int) -> None:
    if size is None:
        raise TypeError(f"{sampler} needs `clients_per_round`.")
    if size * turns > data.num_clients:
        raise ValueError(
            f"{sampler} needs {size * turns} clients, for {turns} rounds of {size} with nobody in "
            f"two of them, but the data has only {data.num_clients}."
        )
