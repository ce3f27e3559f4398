"""The numbers of a comparison, summed up over seeds and attacks, and their tables as text."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from .._runs._accounting import round_up
from ._choices import Column

Table = list[list[str]]

_TITLES = {
    "accuracy": "Final test accuracy (%)",
    "loss": "Final test loss",
    "error": "Distance from the honest mean, relative to its norm",
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One aggregator under one attack with one seed. What was not measured is `None`.

    Attributes:
      curve: Pairs of a round and the accuracy after it, or the loss if there is no accuracy.
      metrics: The last round's other metrics, by name.
    """

    status: Literal["ok", "diverged", "failed"]
    message: str = ""
    accuracy: float | None = None
    loss: float | None = None
    error: float | None = None
    skipped_rounds: int | None = None
    seconds_per_round: float | None = None
    curve: tuple[tuple[int, float], ...] = ()
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)

    def value(self, measure: str) -> float | None:
        return getattr(self, measure) if measure in _TITLES else self.metrics.get(measure)


class Privacy(NamedTuple):
    """An epsilon, the labels of the attacks under which it holds, and what is to be said of it."""

    epsilon: float | None = None
    holds_under: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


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

    @property
    def is_finite(self) -> bool:
        return self.mean is not None and math.isfinite(self.mean)

    def texts(self, measure: str) -> tuple[str, str]:
        """A cell's main text, and what qualifies it."""
        count = self.failed or self.diverged
        status = self.status if count == self.seeds else f"{count}/{self.seeds} {self.status}"
        if self.mean is None or not self.is_finite:
            return status if count else "inf" if self.mean == math.inf else "unknown", ""
        spread = "" if self.std is None else f"± {_number(self.std, measure)}"
        return _number(self.mean, measure), status if count else spread


class Row(NamedTuple):
    """One aggregator's costs, and its runs: for each attack, one a seed."""

    label: str
    description: str
    outcomes: dict[str, list[Outcome]]
    upload_bits: int | None = None
    privacy: Privacy = Privacy()

    def score(self, attack: str, measure: str) -> Score:
        runs = self.outcomes[attack]
        values: list[Any] = [run.value(measure) for run in runs]
        mean = std = None
        if None not in values:
            mean = statistics.fmean(values) if all(map(math.isfinite, values)) else sum(values)
            if math.isfinite(mean) and len(values) > 1:
                std = statistics.stdev(values)
        statuses = [run.status for run in runs]
        mean = math.nan if mean != mean else mean  # One NaN object, so that equal cells are equal.
        return Score(mean, std, statuses.count("diverged"), statuses.count("failed"), len(runs))

    def worst(self, measure: str) -> Score:
        """The score under the most harmful attack. It is unknown if any run failed."""
        sign = -1 if measure == "accuracy" else 1

        def harm(score: Score) -> tuple[int, float]:
            is_known = score.mean is not None and not math.isnan(score.mean)
            return score.failed, sign * (score.mean or 0) if is_known else math.inf

        return max((self.score(attack, measure) for attack in self.outcomes), key=harm)

    def seconds(self, attacks: Iterable[str]) -> float | None:
        runs = (run for attack in attacks for run in self.outcomes[attack])
        times = [run.seconds_per_round for run in runs if run.seconds_per_round is not None]
        return statistics.median(times) if times else None

    def curves(self, attack: str) -> tuple[list[int], np.ndarray]:
        """The evaluated rounds, and the values by seed and round. Empty if any run failed."""
        curves = [run.curve for run in self.outcomes[attack]]
        if len({len(curve) for curve in curves}) > 1:
            return [], np.zeros((0, 0))
        return [number for number, _ in curves[0]], np.array([[x for _, x in c] for c in curves])


@dataclasses.dataclass(frozen=True)
class Results:
    """All that the tables and the charts of a comparison show.

    Attributes:
      measure: What the aggregators are ranked by: `"accuracy"`, `"loss"` or `"error"`.
    """

    rows: list[Row]
    columns: list[Column]
    measure: str
    settings: dict[str, Any]

    @property
    def attacks(self) -> list[str]:
        return [column.label for column in self.columns]

    @property
    def baseline(self) -> str | None:
        """The label of the column without attackers, if there is one."""
        return next((column.label for column in self.columns if not column.has_attackers), None)

    @functools.cached_property
    def metrics(self) -> list[str]:
        """The names of the loss and of all other metrics that the runs have."""
        runs = [run for row in self.rows for runs in row.outcomes.values() for run in runs]
        names = dict.fromkeys(name for run in runs for name in run.metrics)
        return ["loss", *names] if self.settings["trained"] else []

    def cell(self, row: Row, attack: str) -> dict[str, Any]:
        accuracy, error = (row.score(attack, measure) for measure in ("accuracy", "error"))
        runs, is_private = row.outcomes[attack], attack in row.privacy.holds_under
        is_private = is_private and not error.failed
        cell = {
            "aggregator": row.label,
            "attack": attack,
            "status": error.status,
            "accuracy": accuracy.mean,
            "accuracy_std": accuracy.std,
            "worst_accuracy": row.worst("accuracy").mean,
            "error": error.mean,
            "error_std": error.std,
            "upload_bits": row.upload_bits,
            "epsilon": row.privacy.epsilon if is_private else None,
            "delta": self.settings["delta"] if is_private else None,
            "seconds_per_round": row.seconds([attack]),
            "seeds": error.seeds,
            "diverged_seeds": error.diverged,
            "failed_seeds": error.failed,
            "message": " ".join(dict.fromkeys(run.message for run in runs if run.message)),
            "factory": row.description,
        }
        for name in self.metrics:
            mean, std, *_ = row.score(attack, name)
            add_metric(cell, name, mean)
            add_metric(cell, f"{name}_std", std)
        return cell

    def scores(self, row: Row, measure: str) -> list[Score]:
        """One for each attack, and then the worst if the aggregators are ranked by this measure."""
        scores = [row.score(attack, measure) for attack in self.attacks]
        return [*scores, row.worst(measure)] if measure == self.measure else scores

    def table(self, measure: str) -> Table:
        """A header, and a line for each aggregator."""

        def text(score: Score) -> str:
            main, more = score.texts(measure)
            if score.diverged and more:
                return f"{main} ({more})"
            return main if measure == "error" else f"{main} {more}".strip()

        header = ["", *self.attacks, *["worst case"] * (measure == self.measure)]
        return [header, *([row.label, *map(text, self.scores(row, measure))] for row in self.rows)]

    def costs(self) -> Table:
        """The time is that without attackers, if the grid has such a column."""
        table = [["", "upload bits", "epsilon", "ms a round"]]
        for row in self.rows:
            bits, (epsilon, holds_under, _) = row.upload_bits, row.privacy
            seconds = row.seconds(self.attacks if self.baseline is None else [self.baseline])
            texts = [
                "-" if bits is None else f"{bits:,}",
                round_up(epsilon) if epsilon is not None and holds_under else "-",
                "-" if seconds is None else f"{1000 * seconds:,.{2 * (seconds < 0.1)}f}",
            ]
            table.append([row.label, *texts])
        return table

    def summary(self) -> str:
        """One sentence on what ran."""
        given = self.settings
        clients = _counted(given["population"], "client")
        if self.attacks != [self.baseline]:
            clients += f" ({_counted(given['attackers'], 'attacker')})"
        rounds, seeds = _counted(given["rounds"], "round"), _counted(len(given["seeds"]), "seed")
        if not given["trained"]:
            return f"No training: {clients}, {given['size']:,} numbers each, {rounds}, {seeds}."
        cohort, sampling = given["clients_per_round"], given["sampling"]
        drawn = f"a cohort from the sampling `{sampling}`"
        if sampling in ("fixed", "poisson"):
            about = "a Poisson sample of about " * (sampling == "poisson")
            drawn = "all" if cohort == given["population"] else f"{about}{cohort:,}"
        return f"{clients}, {drawn} in each of {rounds}; {seeds}."

    def notes(self) -> Iterator[str]:
        """Why runs failed, diverged or skipped rounds, and what each epsilon means."""
        troubled: dict[tuple[str, str], dict[str, list[str]]] = {}
        remarks: dict[str, list[str]] = {}
        for row in self.rows:
            for attack, runs in row.outcomes.items():
                for problem in dict.fromkeys((x.status, x.message) for x in runs if x.message):
                    troubled.setdefault(problem, {}).setdefault(row.label, []).append(attack)
            for note in row.privacy.notes:
                remarks.setdefault(note, []).append(row.label)
        for (status, message), cells in troubled.items():
            places = (
                label if len(under) == len(self.attacks) else f"{label} under {', '.join(under)}"
                for label, under in cells.items()
            )
            kind = "Caution" if status == "ok" else status.capitalize()
            yield f"{kind}: {'; '.join(places)}. {message}"
        for note, labels in remarks.items():
            yield f"{', '.join(labels)}: {note}"


def add_metric(fields: dict[str, Any], name: str, value: Any) -> None:
    """A metric whose name is taken, such as a model's own `error`, gets its full path."""
    fields[f"eval/{name}" if name in fields else name] = value


def title(measure: str) -> str:
    return _TITLES.get(measure, f"Final {measure}")


def _number(value: float, measure: str) -> str:
    if measure == "accuracy":
        return f"{100 * value:.1f}"
    if measure != "error":
        return f"{value:.3g}"
    if value < 1e-5:  # So small an error is rounding alone.
        return "0"
    return f"{value:.2g}" if value < 0.01 or value >= 1e4 else f"{value:.{2 * (value < 100)}f}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
