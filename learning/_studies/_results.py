"""The numbers of a comparison, summed up over seeds and attacks."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from ._choices import Column

SUCCESS_MEASURES = "attack_success", "attack_success_on_leaving", "attack_lifespan"
OWN_MEASURES = "error", "attacker_weight", *SUCCESS_MEASURES  # No model gives these.
NOT_ATTACKED = "No attacker was drawn in any of the attack's rounds, so nothing was attacked."
LASTING = 0.5  # A backdoor lasts while its success is at least this.


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One aggregator under one attack with one seed. What was not measured is `None`.

    Attributes:
      curve: Pairs of a round and the accuracy after it, or the loss if there is no accuracy.
      metrics: The last round's other metrics, by name.
      attacker_weight: The attackers' share of the aggregate, over the rounds that they attacked.
      attack_success: After the last round. `attack_curve` has it by round.
      attack_success_on_leaving: After the attack's last round, if the run goes on from there.
      attack_lifespan: For how many rounds in a row after that the success was still `LASTING`.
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
    attacker_weight: float | None = None
    attack_success: float | None = None
    attack_success_on_leaving: float | None = None
    attack_lifespan: int | None = None
    attack_curve: tuple[tuple[int, float], ...] = ()

    def value(self, measure: str) -> float | None:
        is_field = measure in ("accuracy", "loss", *OWN_MEASURES)
        return getattr(self, measure) if is_field else self.metrics.get(measure)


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

    def harm(self, measure: str) -> float:
        """It is higher for a worse score, and highest for an unknown one."""
        if self.mean is None or math.isnan(self.mean):
            return math.inf
        return -self.mean if measure == "accuracy" else self.mean


class Tuning(NamedTuple):
    """The learning rate that an aggregator got, and the validation score of each that was tried."""

    rate: float
    scores: dict[float, Score]


class Row(NamedTuple):
    """One aggregator's costs, and its runs: for each attack, one a seed."""

    label: str
    description: str
    outcomes: dict[str, list[Outcome]]
    upload_bits: int | None = None
    privacy: Privacy = Privacy()
    tuning: Tuning | None = None

    def score(self, attack: str, measure: str) -> Score:
        runs = self.outcomes[attack]
        measured = runs
        if measure == "attacker_weight":
            measured = [run for run in runs if run.message != NOT_ATTACKED] or runs
        values: list[Any] = [run.value(measure) for run in measured]
        mean = std = None
        if None not in values:
            mean = statistics.fmean(values) if all(map(math.isfinite, values)) else sum(values)
            if math.isfinite(mean) and len(values) > 1:
                std = statistics.stdev(values)
        statuses = [run.status for run in runs]
        mean = math.nan if mean != mean else mean  # One NaN object, so that equal cells are equal.
        return Score(mean, std, statuses.count("diverged"), statuses.count("failed"), len(runs))

    def worst_attack(self, measure: str, attacks: Iterable[str]) -> str:
        """The most harmful of these, or one under which a run failed."""
        scores = {attack: self.score(attack, measure) for attack in attacks}
        return max(scores, key=lambda x: (scores[x].failed, scores[x].harm(measure)))

    def seconds(self, attacks: Iterable[str]) -> float | None:
        runs = (run for attack in attacks for run in self.outcomes[attack])
        times = [run.seconds_per_round for run in runs if run.seconds_per_round is not None]
        return statistics.median(times) if times else None

    def curves(self, attack: str, measure: str) -> tuple[list[int], np.ndarray]:
        """The evaluated rounds, and the values by seed and round. Empty if any run failed."""
        is_success = measure == "attack_success"
        curves = [run.attack_curve if is_success else run.curve for run in self.outcomes[attack]]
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

    @property
    def backdoors(self) -> list[Column]:
        """The attacks whose success is measured."""
        return [column for column in self.columns if column.triggered is not None]

    def attacks_with(self, measure: str) -> list[str]:
        """The labels of the attacks under which this measure has a meaning."""
        if measure in SUCCESS_MEASURES:
            return [column.label for column in self.backdoors]
        return [x.label for x in self.columns if x.has_attackers or measure != "attacker_weight"]

    def worst(self, row: Row, measure: str) -> Score:
        """The score under the most harmful attack. It is unknown if any run failed."""
        if not (attacks := self.attacks_with(measure)):
            return Score(None, None, 0, 0, len(self.settings["seeds"]))
        return row.score(row.worst_attack(measure, attacks), measure)

    def rounds_left(self, column: Column) -> int:
        """How many rounds follow the attack's last."""
        return self.settings["rounds"] - column.rounds(self.settings["rounds"])[-1]

    def costs(self, row: Row) -> dict[str, Any]:
        """The time is that without attackers, if the grid has such a column."""
        epsilon = row.privacy.epsilon if row.privacy.holds_under else None
        timed = self.attacks if self.baseline is None else [self.baseline]
        return {
            "upload_bits": row.upload_bits,
            "epsilon": epsilon,
            "delta": None if epsilon is None else self.settings["delta"],
            "seconds_per_round": row.seconds(timed),
        }

    def overview(self, row: Row) -> dict[str, Any]:
        """One aggregator's worst cases and costs."""
        measure, attack = self.measure, row.worst_attack(self.measure, self.attacks)
        scores = {
            f"clean_{measure}": None
            if self.baseline is None
            else row.score(self.baseline, measure),
            f"worst_{measure}": row.score(attack, measure),
            "worst_attack_success": self.worst(row, "attack_success"),
        }
        fields = {"aggregator": row.label, "learning_rate": row.tuning and row.tuning.rate}
        for name, score in scores.items():
            fields |= {name: score and score.mean, f"{name}_std": score and score.std}
        return fields | {"worst_attack": attack} | self.costs(row)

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
            "worst_accuracy": self.worst(row, "accuracy").mean,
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
            "learning_rate": row.tuning and row.tuning.rate,
        }
        for name in (*SUCCESS_MEASURES, "attacker_weight", *self.metrics):
            mean, std, *_ = row.score(attack, name)
            add_metric(cell, name, mean)
            add_metric(cell, f"{name}_std", std)
        return cell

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
            for note in (*row.privacy.notes, *_tuning_notes(row)):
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


def _tuning_notes(row: Row) -> Iterator[str]:
    if row.tuning is None:
        return
    rate, scores = row.tuning
    if scores[rate].status != "ok":
        yield "With every learning rate, some run of the tuning failed or diverged."
    elif len(scores) > 1 and rate in (min(scores), max(scores)):
        end = "lowest" if rate == min(scores) else "highest"
        yield f"The best learning rate is the {end} that was tried, so one beyond it may be better."
    if row.privacy.epsilon is not None and len(scores) > 1:
        yield "Epsilon does not cover the tuning, whose runs read the clients' data too."


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
