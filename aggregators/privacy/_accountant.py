"""The privacy of a stack of factories, under a way of sampling clients."""

import copy
import dataclasses
from typing import Any, Self

from fedjax_core._util._checks import check_count

from .._factory import AggregationFactory, check_is_factory
from ._analysis import Analysis, Method, Sampling
from ._stack import read_stack


class PrivacyAccountant:
    """Accounts for all the results of `aggregator`, over rounds of freshly sampled clients.

    It raises a `ValueError` with the reason if no epsilon holds for the stack.

    Args:
      aggregator: A `DifferentiallyPrivateFactory`, alone or inside built-in wrappers.
      sampling_rate: The chance that a given client is in a given round.
      sampling: `"poisson"` if each client joins on its own; `"fixed"` for cohorts of one size,
        drawn without replacement.
      population: The number of clients, which `"fixed"` needs.
      method: `"pld"` or `"rdp"`. By default PLD, which is tighter, wherever it applies: that is,
        but for fixed-size samples and a delta below 1e-12.
    """

    def __init__(
        self,
        aggregator: AggregationFactory,
        *,
        sampling_rate: float,
        sampling: Sampling = "poisson",
        population: int | None = None,
        method: Method | None = None,
    ) -> None:
        check_is_factory("aggregator", aggregator)
        self._mechanism = read_stack(aggregator)
        multiplier = self._mechanism.noise_multiplier
        self._analysis = Analysis(multiplier, sampling_rate, sampling, population, method)

    def event(self, rounds: int) -> Any:
        """The `dp_accounting.DpEvent` of so many rounds. It holds under `neighbours`."""
        return self._analysis.event(rounds)

    def epsilon(self, rounds: int, delta: float) -> float:
        """An upper bound on epsilon after so many rounds. Without noise it is infinite."""
        return self._analysis.epsilon(rounds, delta)

    @property
    def neighbours(self) -> str:
        """How two populations differ: `"add or remove one client"` or `"replace one client"`."""
        return f"{'replace' if self._analysis.replaces_clients else 'add or remove'} one client"

    @property
    def unprotected(self) -> tuple[str, ...]:
        """The stack's measurements that have no noise, and that epsilon does not cover."""
        return self._mechanism.unprotected

    def hypothetical(self, population: int) -> Self:
        """The accountant of the deployment that `noise_cohort_size` imitates, which did not run.

        Its cohorts are larger by the factor by which the noise was cut, and are sampled in the
        same way from `population` clients.
        """
        check_count(population=population)
        real, scale = self._analysis, self._mechanism.noise_scale
        if scale == 1:
            raise ValueError(
                "A hypothetical epsilon needs a private factory whose `noise_cohort_size` is above "
                "its `clients_per_round`."
            )
        if real.population is None:
            raise ValueError("A hypothetical epsilon needs the accountant's own `population`.")
        cohort = round(real.sampling_rate * real.population / scale)
        if cohort > population:
            raise ValueError(
                f"The noise is as for cohorts of {cohort}, which a hypothetical population of "
                f"{population} cannot fill."
            )
        deployed = copy.copy(self)
        deployed._mechanism = self._mechanism._replace(noise_scale=1.0)
        deployed._analysis = dataclasses.replace(
            real,
            noise_multiplier=deployed._mechanism.noise_multiplier,
            sampling_rate=cohort / population,
            population=population,
        )
        return deployed

    def __str__(self) -> str:
        analysis = self._analysis
        kind = "Poisson" if analysis.sampling == "poisson" else "fixed-size"
        rate = analysis.sampling_rate
        sampled = "every client in every round" if rate == 1 else f"{kind} sampling at {rate:.4g}"
        return (
            f"noise multiplier {analysis.noise_multiplier:.4g}; {sampled}; "
            f"neighbours {self.neighbours}; by {analysis.method}"
        )

    def __repr__(self) -> str:
        return f"PrivacyAccountant({self})"
