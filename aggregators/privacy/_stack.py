"""Reads a stack of factories, and finds the Gaussian mechanism that it amounts to."""

import math
from typing import NamedTuple

from .._factory import AggregationFactory, name_of
from ._gaussian import DifferentiallyPrivateFactory
from ._quantile import PrivateQuantileEstimationProcess

_BUILT_IN = __name__.partition(".privacy")[0] + "."


class Mechanism(NamedTuple):
    """All that a stack releases with noise in one round."""

    value_multiplier: float  # As it is stated, before `noise_scale`.
    noise_scale: float = 1.0  # Below 1 if the noise is as for a larger cohort.
    count_multipliers: tuple[float, ...] = ()  # Of the estimators around the mechanism.
    unprotected: tuple[str, ...] = ()

    @property
    def noise_multiplier(self) -> float:
        """Gaussian queries of one cohort are a single query (McMahan et al., 2018, section 3)."""
        multiplier = self.value_multiplier * self.noise_scale
        if multiplier == 0 or not self.count_multipliers:
            return multiplier
        return 1 / math.hypot(*(1 / z for z in (multiplier, *self.count_multipliers)))


def read_stack(stack: AggregationFactory) -> Mechanism:
    """Raises a `ValueError` with the reason if no epsilon holds for `stack`."""

    def refusal(reason: str) -> ValueError:
        return ValueError(f"No epsilon holds for this aggregator: {reason}\n  got: {stack!r}")

    if not stack.is_private:
        raise refusal(
            "it has no mechanism that bounds a client's effect and hides it with noise. "
            "Use DifferentiallyPrivateFactory.gaussian_fixed or .gaussian_adaptive."
        )
    if stack.uses_weights:
        raise refusal(
            "it is weighted, and nothing bounds or hides the weights. Use the private factory "
            "without a weighted one around it: it already gives a mean."
        )
    factory, unprotected = stack, []
    noisy: list[PrivateQuantileEstimationProcess] = []
    while type(factory) is not DifferentiallyPrivateFactory:
        name = name_of(factory)
        disclosure = getattr(factory, "_disclosure", None)
        # A subclass inherits the disclosure, but need not keep its promise.
        if disclosure is None or not type(factory).__module__.startswith(_BUILT_IN):
            raise refusal(
                f"`{name}` is not known to keep the sensitivity bounded: it could mix clients, or "
                "let their values reach the result around the noise. Only built-in wrappers that "
                "treat each client alone, such as clipping_factory, may surround the mechanism."
            )
        if disclosure.keeps_client_state:
            raise refusal(
                f"`{name}` keeps each client's values in the state without noise, and carries "
                "them into later rounds."
            )
        for estimator in disclosure.estimators:
            if type(estimator) is not PrivateQuantileEstimationProcess or (
                estimator._count_stddev == 0
            ):
                raise refusal(
                    f"the bound of `{name}` adapts to the clients without noise, so one client "
                    "can change what all the others send. Use a fixed bound or "
                    "PrivateQuantileEstimationProcess.gaussian; in dp_aggregator, zeroing=False."
                )
            if any(_share_noise(estimator, other) for other in noisy):
                raise refusal(
                    "two of its bounds draw the same noise, which can be cancelled: they are one "
                    "estimation process, or have one seed. Build one for each bound, with a seed "
                    "of its own or none."
                )
            noisy.append(estimator)
        unprotected += disclosure.released
        factory = factory.inner  # type: ignore[attr-defined]
    return Mechanism(
        float(factory.noise_multiplier),
        float(factory._noise_scale),
        tuple(2 * float(estimator._count_stddev) for estimator in noisy),
        tuple(dict.fromkeys(unprotected)),
    )


def _share_noise(a: PrivateQuantileEstimationProcess, b: PrivateQuantileEstimationProcess) -> bool:
    return a is b or (a._seed is not None and a._seed == b._seed)
