"""Sums the runs of a grid up over seeds and over attacks."""

import dataclasses
import math
import statistics
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ._costs import Costs
from ._outcome import Outcome


class Score(NamedTuple):
    """A measure over the seeds. Runs that diverged count, and one that failed leaves no mean."""

    mean: float | None
    std: float | None
    diverged: int
    failed: int
    seeds: int

    @property
    def status(self) -> str:
        return "failed" if self.failed else "diverged" if self.diverged else "ok"


class Entry(NamedTuple):
    """One aggregator's runs: for each attack, one a seed."""

    label: str
    description: str
    costs: Costs
    outcomes: dict[str, list[Outcome]]

    def score(self, attack: str, measure: str) -> Score:
        runs = self.outcomes[attack]
        statuses, values = [run.status for run in runs], [getattr(run, measure) for run in runs]
        mean = None if None in values else statistics.fmean(values)
        has_spread = mean is not None and math.isfinite(mean) and len(values) > 1
        std = statistics.stdev(values) if has_spread else None
        return Score(mean, std, statuses.count("diverged"), statuses.count("failed"), len(runs))

    def worst(self, measure: str) -> Score:
        """That of the most harmful attack. It is unknown if any run failed."""
        sign = 1 if measure == "error" else -1

        def harm(score: Score) -> tuple[int, float]:
            is_known = score.mean is not None and not math.isnan(score.mean)
            return score.failed, sign * (score.mean or 0) if is_known else math.inf

        return max((self.score(attack, measure) for attack in self.outcomes), key=harm)

    def seconds(self, attacks: Iterable[str]) -> float | None:
        runs = (run for attack in attacks for run in self.outcomes[attack])
        times = [run.seconds_per_round for run in runs if run.seconds_per_round is not None]
        return statistics.median(times) if times else None

    def curves(self, attack: str) -> tuple[list[int], np.ndarray]:
        """The evaluated rounds, and the accuracy by seed and round. Empty if any run failed."""
        curves = [run.curve for run in self.outcomes[attack]]
        if len({len(curve) for curve in curves}) > 1:
            return [], np.zeros((0, 0))
        return [number for number, _ in curves[0]], np.array([[x for _, x in c] for c in curves])


@dataclasses.dataclass(frozen=True)
class Grid:
    """All that the tables and the charts show."""

    entries: list[Entry]
    attacks: dict[str, str]  # By label, what each is.
    baseline: str | None  # The label of the column without attackers.
    settings: dict[str, Any]

    @property
    def measure(self) -> str:
        """What the aggregators are ranked by."""
        return "accuracy" if self.settings["trained"] else "error"

    def seconds(self, entry: Entry) -> float | None:
        """The time a round, without attackers if the grid has such a column."""
        return entry.seconds(self.attacks if self.baseline is None else [self.baseline])

    def epsilon(self, entry: Entry) -> float | None:
        """The aggregator's, if it holds in any column."""
        return entry.costs.privacy.epsilon if entry.costs.privacy.holds_under else None

    def cell(self, entry: Entry, attack: str) -> dict[str, Any]:
        accuracy, error = (entry.score(attack, measure) for measure in ("accuracy", "error"))
        privacy, runs = entry.costs.privacy, entry.outcomes[attack]
        is_private = attack in privacy.holds_under and not error.failed
        return {
            "aggregator": entry.label,
            "attack": attack,
            "status": error.status,
            "accuracy": accuracy.mean,
            "accuracy_std": accuracy.std,
            "worst_accuracy": entry.worst("accuracy").mean,
            "error": error.mean,
            "error_std": error.std,
            "upload_bits": entry.costs.upload_bits,
            "epsilon": privacy.epsilon if is_private else None,
            "delta": self.settings["delta"] if is_private else None,
            "seconds_per_round": entry.seconds([attack]),
            "seeds": error.seeds,
            "diverged_seeds": error.diverged,
            "failed_seeds": error.failed,
            "message": " ".join(dict.fromkeys(run.message for run in runs if run.message)),
            "factory": entry.description,
        }
