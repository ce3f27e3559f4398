"""From noise to epsilon and back, before anything runs."""

import functools
import math

from fedjax_core._util._checks import check_above_zero, check_at_least_zero, check_count

from ._analysis import Analysis, Method, Sampling

_MOST_MULTIPLIER = 50_000
_TOLERANCE = 1e-4


def epsilon(
    *,
    noise_multiplier: float,
    sampling_rate: float,
    rounds: int,
    delta: float,
    sampling: Sampling = "poisson",
    population: int | None = None,
    method: Method | None = None,
) -> float:
    """An upper bound on the epsilon of a `DifferentiallyPrivateFactory`, for one client's data.

    Args:
      noise_multiplier: As the factory takes it.
      sampling_rate: The chance that a given client is in a given round.
      rounds: How many rounds are released.
      delta: Above 0 and below 1; usually well below one over the population.
      sampling: `"poisson"`, or `"fixed"` for cohorts of one size, as in `PrivacyAccountant`.
      population: The number of clients, which `"fixed"` needs.
      method: `"pld"` or `"rdp"`. By default PLD, but for fixed-size samples and a delta
        below 1e-12.
    """
    check_at_least_zero(noise_multiplier=noise_multiplier)
    analysis = Analysis(float(noise_multiplier), sampling_rate, sampling, population, method)
    return analysis.epsilon(rounds, delta)


def calibrate_noise(
    *,
    epsilon: float,
    sampling_rate: float,
    rounds: int,
    delta: float,
    sampling: Sampling = "poisson",
    population: int | None = None,
    method: Method | None = None,
) -> float:
    """The least noise multiplier, to about 0.01%, whose epsilon is at most `epsilon`.

    The other arguments are those of `aggregators.epsilon`.
    """
    check_above_zero(epsilon=epsilon)
    check_count(rounds=rounds)
    enough = []

    @functools.cache
    def excess(log_multiplier: float) -> float:
        multiplier = math.exp(log_multiplier)
        spent = Analysis(multiplier, sampling_rate, sampling, population, method).epsilon(
            rounds, delta
        )
        if spent <= epsilon:
            enough.append(multiplier)
        # On logarithmic axes the curve is nearly straight. It is cut off where it is not finite.
        return math.log(min(max(spent / epsilon, 1e-9), 1e9))

    is_short = excess(0.0) > 0
    near, far = 0.0, 0.7 if is_short else -0.7
    while (excess(far) > 0) == is_short:
        if math.exp(far) > _MOST_MULTIPLIER:
            raise ValueError(
                f"No noise multiplier up to {_MOST_MULTIPLIER:,} reaches epsilon {epsilon} at "
                f"delta {delta} under this analysis. Raise `epsilon` or `delta`."
            )
        near, far = far, 2 * far

    from scipy import optimize  # type: ignore[import-untyped]  # dp-accounting has loaded it.

    # The root may lie on either side of the budget, but one end of its last bracket is within it.
    optimize.brentq(excess, near, far, xtol=_TOLERANCE)
    return min(enough)
