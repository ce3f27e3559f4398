"""A backdoor's success over one run, and how long it lasts after the attackers have left."""

from collections.abc import Callable
from typing import Any

from ._results import LASTING


class SuccessTracker:
    """Measures the rounds of the curve, and after the attack every round while success lasts.

    Args:
      evaluation: From a state to the metrics on the triggered data. Without it nothing is measured.
      attacked: The rounds in which the attackers act, in order.
      rounds: The length of the run.
      every: The rounds between the points of the curve.
    """

    def __init__(
        self, evaluation: Callable[[Any], Any] | None, attacked: list[int], rounds: int, every: int
    ) -> None:
        self._evaluation, self._rounds, self._last = evaluation, rounds, attacked[-1]
        self._points = sorted({*range(0, rounds, every), attacked[0] - 1, self._last, rounds})
        self._successes: dict[int, float] = dict.fromkeys(self._points, 0.0)
        self._lasts_until = self._last

    def note(self, number: int, state: Any) -> None:
        """To be called with the state after each round, from 0."""
        may_last = number == self._lasts_until + 1
        if self._evaluation is not None and (may_last or number in self._successes):
            self._successes[number] = success = float(self._evaluation(state)["accuracy"])
            self._lasts_until += may_last and success >= LASTING

    def fields(self) -> dict[str, Any]:
        """Those of the run's `Outcome`."""
        if self._evaluation is None:
            return {}
        curve = tuple((number, self._successes[number]) for number in self._points)
        fields = {"attack_success": self._successes[self._rounds], "attack_curve": curve}
        if self._last < self._rounds:
            fields["attack_success_on_leaving"] = self._successes[self._last]
            fields["attack_lifespan"] = self._lasts_until - self._last
        return fields
