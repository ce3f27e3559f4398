"""A lower bound on epsilon from one run with canary clients (Steinke et al., 2023)."""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_above_zero, check_between, check_float32, check_integer

from .._factory import AggregationFactory, check_is_factory, create_process
from ._accountant import PrivacyAccountant

# The shares of the canaries about which to guess. The first is below 1 because the present ones
# are never exactly half.
_SHARES = (0.9, 1 / 4, 1 / 16, 1 / 64)
_MOST_CANARIES = 2**14  # Their values have this many entries too.


def one_run_bound(
    canaries: int, guesses: int, correct: int, delta: float, confidence: float = 0.95
) -> float:
    """A lower bound on epsilon, by Corollary 5.4 of Steinke, Nasr and Jagielski (2023).

    Args:
      canaries: How many took part or not, each by a fair coin of its own.
      guesses: About how many of them a guess was made. Fix the rule before you see the coins.
      correct: How many of the guesses were right.
      delta: From 0 to 1.
      confidence: The bound passes the true epsilon with a chance of at most 1 minus this.
    """
    from scipy import optimize, special, stats

    canaries = check_integer("canaries", canaries, 1)
    guesses = check_integer("guesses", guesses, 0, min(canaries, 10**7))
    correct = check_integer("correct", correct, 0, guesses)
    check_between(0, 1, "[]", delta=delta)
    check_between(0, 1, "()", confidence=confidence)

    def excess(epsilon: float) -> float:
        """The most chance of so many right guesses under this epsilon, less the chance allowed."""
        wrong = stats.binom(guesses, special.expit(-epsilon))
        near_misses = wrong.pmf(np.arange(guesses - correct + 1, guesses + 1))
        slope = np.max(np.cumsum(near_misses) / np.arange(1, correct + 1), initial=0)
        return wrong.cdf(guesses - correct) + 2 * canaries * delta * slope - (1 - confidence)

    if excess(0) >= 0:
        return 0.0
    high = 1.0
    while excess(high) < 0:
        high += 1
    return float(optimize.brentq(excess, high - 1, high, xtol=1e-9))


@dataclasses.dataclass(frozen=True)
class Audit:
    """What `audit` found.

    Attributes:
      epsilon_lower_bound: The true epsilon is at least this, with that `confidence`.
      claimed_epsilon: The upper bound that the factory states, or Inf if it states none.
      ceiling: The lower bound if every guess had been right. A higher claim cannot be refuted.
      delta: Of all three.
      confidence: Over the canaries' coins and the factory's noise.
      guesses: Of the attack that did best.
      correct: How many of those were right.
    """

    epsilon_lower_bound: float
    claimed_epsilon: float
    ceiling: float
    delta: float
    confidence: float
    guesses: int
    correct: int

    def __str__(self) -> str:
        if self.epsilon_lower_bound > self.claimed_epsilon:
            verdict = "THE CLAIM IS FALSE"
        elif self.claimed_epsilon >= self.ceiling:
            verdict = f"this audit could show no more than {self.ceiling:.2f}"
        else:
            verdict = "not refuted, which is no proof"
        return (
            f"epsilon is at least {self.epsilon_lower_bound:.2f} at delta {self.delta:g}, with "
            f"{100 * self.confidence:g}% confidence ({self.correct} of {self.guesses} guesses "
            f"right), and is claimed to be at most {self.claimed_epsilon:.2f}: {verdict}"
        )


def audit(
    factory: AggregationFactory,
    delta: float = 1e-5,
    *,
    canaries: int = 4096,
    norm: float = 1e4,
    confidence: float = 0.95,
    seed: int = 0,
) -> Audit:
    """Attacks one round with all clients, to find a lower bound on the epsilon of any factory.

    Each client is a canary, which by a fair coin sends zeros or a vector that is orthogonal to all
    the others. The coins are guessed from the result. In a round before it all send zeros, which
    shows any noise that is used twice.

    The attack is made with single entries and with dense vectors, and with four numbers of guesses.
    The best of the eight is reported, and the confidence allows for that choice. The claim is the
    factory's epsilon for a client that takes part in one of two rounds, without sampling.

    Args:
      factory: It gets vectors of float32, with weight 1 if it takes weights.
      delta: Above 0 and below 1.
      canaries: The number of clients, and of entries in a vector: from 64 to 16,384. More raise
        the ceiling a little, and the time grows with their square.
      norm: The L2 norm of a canary. It should be above the clip, and below a bound for zeroing.
      confidence: That the lower bound is one.
      seed: Decides the coins, and the keys in the factory's state.
    """
    from scipy import fft

    check_is_factory("factory", factory)
    count = check_integer("canaries", canaries, 64, _MOST_CANARIES)
    check_between(0, 1, "()", delta=delta, confidence=confidence)
    check_above_zero(norm=norm)
    check_float32(norm=norm)
    value_type, weight_type = f"float32[{count}]", "float32" if factory.is_weighted else None
    process = create_process(factory, value_type, weight_type, population=count)
    start = fc.reseed(process.initialize(), seed)

    @fc.federated_computation
    def run_round(state: fc.Value, settings: fc.Value) -> Any:
        value, weight = fc.federated_map(functools.partial(_canary, count), settings)
        output = process.next(state, value, *[weight] * factory.is_weighted)
        return output.state, output.result

    def release(state: Any, norms: np.ndarray, is_dense: bool) -> tuple[Any, np.ndarray]:
        settings = np.arange(count, dtype=np.int32), np.float32(norms), np.full(count, is_dense)
        state, result = run_round(state, fc.ClientValues(settings))
        result = np.nan_to_num(np.asarray(result)).astype(np.float64)
        return state, fft.dct(result, norm="ortho") if is_dense else result

    coins = np.random.default_rng(seed).random((2, count)) < 0.5
    state, blank = release(start, np.zeros(count), False)
    outcomes = []
    # A single entry suits most mechanisms. A dense vector shows a clip that is taken by entry.
    for is_dense, is_present in zip((False, True), coins, strict=True):
        _, result = release(state, norm * is_present, is_dense)
        earlier = fft.dct(blank, norm="ortho") if is_dense else blank
        outcomes += _guess(result, earlier, is_present)

    # The best of several attacks is reported, so they share the chance of a false alarm.
    each = 1 - (1 - confidence) / len(outcomes)
    bound, guesses, correct = max((one_run_bound(count, *x, delta, each), *x) for x in outcomes)
    ceiling = max(one_run_bound(count, n, n, delta, each) for n, _ in outcomes)
    claimed = _claimed_epsilon(process, count, delta)
    return Audit(bound, claimed, ceiling, delta, confidence, guesses, correct)


def _canary(size: int, index: Array, norm: Array, is_dense: Array) -> tuple[Array, Array]:
    """A vector of the standard basis or of the cosine transform's, and a weight."""
    places = jnp.arange(size, dtype=jnp.int32)
    phases = jnp.float32((2 * places + 1) * index % (4 * size)) * (math.pi / 2 / size)
    cosines = jnp.cos(phases) * jnp.sqrt(jnp.float32(1 + (index > 0)) / size)
    return norm * jnp.where(is_dense, cosines, places == index), jnp.float32(1)


def _guess(
    result: np.ndarray, earlier: np.ndarray, is_present: np.ndarray
) -> list[tuple[int, int]]:
    """Pairs of guesses and right ones. The highest scores are called present, the lowest absent."""
    known = np.stack([earlier, np.ones_like(earlier)], axis=1)
    scores = result - known @ np.linalg.lstsq(known, result)[0]
    ranked = is_present[np.argsort(scores)]
    halves = (math.ceil(share * len(ranked) / 2) for share in _SHARES)
    return [(2 * n, int(ranked[-n:].sum() + (~ranked[:n]).sum())) for n in halves]


def _claimed_epsilon(process: fc.AggregationProcess, population: int, delta: float) -> float:
    """Of a client that is in one of the two rounds. Correlated noise links them."""
    try:
        accountant = PrivacyAccountant(process, population=population, max_participations=1)
    except ValueError:  # No epsilon holds.
        return math.inf
    return accountant.for_clients([1], min_cohort=population).epsilon(2, delta)
