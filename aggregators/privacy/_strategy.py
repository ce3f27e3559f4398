"""What a strategy for correlated noise is."""

import abc
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fedjax_core._util._checks import check_count, check_integer

# The analysis of a strategy holds a few numbers for each round.
_MOST_ROUNDS = 10**7
_MOST_MEASURED_ROUNDS = 10**5  # It takes a step for each pair of rounds.


class Strategy(abc.ABC):
    """Correlates noise over rounds, so that much of it cancels in the sum of the rounds' results.

    A strategy is a matrix C. The results x of all rounds are released as C x + z, with independent
    normal z, and each round's noisy result is estimated from what has been released by then.

    A subclass defines `buffers`, `next` and `sensitivity`. Nothing checks the sensitivity against
    the noise. If C is banded, also define `bands`, so that `CyclicPoisson` sampling earns credit.
    """

    @property
    @abc.abstractmethod
    def buffers(self) -> int:
        """How many copies of the value it keeps between rounds."""

    @property
    def bands(self) -> float:
        """How many rounds' releases one round's result reaches. By default, all later ones."""
        return math.inf

    @abc.abstractmethod
    def sensitivity(
        self, rounds: int, min_separation: int = 1, max_participations: int | None = None
    ) -> float:
        """The most that a client can move C x in L2 norm, with values of norm 1, or a bound on it.

        Args:
          rounds: How many rounds are released. Raise a `ValueError` if it cannot serve so many.
          min_separation: A client's rounds differ by at least this, so 1 allows every round.
          max_participations: The most rounds of one client. By default, as many as fit.
        """

    @abc.abstractmethod
    def next(self, buffers: Array, normal: Array, round: Array) -> tuple[Array, Array]:
        """One round's noise for z of deviation 1, and the new buffers. It is traced by JAX.

        Args:
          buffers: A row for each of `self.buffers`, like `normal`. They start as zeros.
          normal: A vector of fresh standard normals.
          round: The number of the round, from 0.
        """

    def prefix_errors(self, rounds: int) -> np.ndarray:
        """For each round, the variance of the sum of the noise so far, for z of deviation 1.

        By default it is measured in float32 from `next`, which must be linear in its arrays.
        """
        rounds = check_integer("rounds", rounds, 1, _MOST_MEASURED_ROUNDS)

        # Entry i follows the normal of round i alone.
        def step(carry: tuple[Array, Array], round: Array) -> tuple[tuple[Array, Array], Array]:
            normal = jnp.float32(jnp.arange(rounds) == round)
            noise, buffers = self.next(carry[0], normal, round)
            total = carry[1] + noise
            return (buffers, total), jnp.sum(total**2)

        zeros = jnp.zeros((self.buffers, rounds), jnp.float32), jnp.zeros(rounds, jnp.float32)
        return np.asarray(jax.lax.scan(step, zeros, jnp.arange(rounds))[1], float)


def check_rounds(rounds: int) -> int:
    return check_integer("rounds", rounds, 1, _MOST_ROUNDS)


def checked_pattern(
    rounds: int, min_separation: int, max_participations: int | None
) -> tuple[int, int, int]:
    """The same as plain integers, with no more separation and participations than fit."""
    rounds = check_rounds(rounds)
    check_count(min_separation=min_separation)
    separation = min(int(min_separation), rounds)
    fitting = -(-rounds // separation)
    if max_participations is None:
        return rounds, separation, fitting
    check_count(max_participations=max_participations)
    return rounds, separation, min(int(max_participations), fitting)
