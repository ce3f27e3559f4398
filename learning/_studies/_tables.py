"""The tables of a comparison, as text."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._runs._accounting import round_up
from ._choices import Column
from ._results import LASTING, Results, Row, Score

_TITLES = {
    "accuracy": "Final test accuracy (%)",
    "loss": "Final test loss",
    "error": "Distance from the honest mean, relative to its norm",
    "attack_success": "Final attack success (%)",
    "attacker_weight": "The attackers' weight in the aggregate (%)",
}
PERCENTAGES = "accuracy", "attack_success", "attack_success_on_leaving", "attacker_weight"
_SPREAD = "A cell is the mean ± the sample standard deviation over the seeds."
_SUCCESS = (
    "Attack success is the share of marked test examples, not of the target class, that get the "
    "target label."
)
_CAPTIONS = {
    "error": "The L2 distance from the aggregate to the mean of the honest clients' updates, "
    "averaged over the rounds, over the average norm of that mean.",
    "attack_success": _SUCCESS,
    "attacker_weight": "It is averaged over the rounds in which they attacked. A dash marks a rule "
    "that gives a client no single weight, such as the median.",
}


class Table(NamedTuple):
    """Its `lines` are a header, and then one for each aggregator."""

    title: str
    lines: list[list[str]]
    caption: str = ""


def title(measure: str) -> str:
    return _TITLES.get(measure, f"Final {measure}")


def tables(results: Results) -> dict[str, Table]:
    """All of them by name, the main one first."""
    found = {results.measure: _by_attack(results, results.measure)}
    found |= {f"attack/{x.label}": _of_backdoor(results, x) for x in results.backdoors}
    if len(results.backdoors) > 1:
        found["attack_success"] = _by_attack(results, "attack_success")
    found["summary"] = _summary(results)
    if "learning_rates" in results.settings:
        found["tuning"] = _tuning(results)
    weights = (row.score(x, "attacker_weight") for row in results.rows for x in results.attacks)
    others = ["attacker_weight"] * any(score.is_finite for score in weights)
    for name in (*others, "error", *results.metrics):
        if name != results.measure:  # A user's metric may have any name.
            found[f"eval/{name}" if name in found else name] = _by_attack(results, name)
    return found


def scores(results: Results, row: Row, measure: str) -> dict[str, Score]:
    """By attack."""
    return {attack: row.score(attack, measure) for attack in results.attacks_with(measure)}


def texts(score: Score, measure: str) -> tuple[str, str]:
    """A cell's main text, and what qualifies it."""
    count = score.failed or score.diverged
    status = score.status if count == score.seeds else f"{count}/{score.seeds} {score.status}"
    if score.mean is None:
        return status if score.failed else "-", ""
    if not score.is_finite:
        return status if count else "inf" if score.mean == math.inf else "unknown", ""
    spread = "" if score.std is None else f"± {_number(score.std, measure, score.mean)}"
    return _number(score.mean, measure), status if count else spread


def _text(score: Score, measure: str) -> str:
    main, more = texts(score, measure)
    return f"{main} ({more})" if score.diverged and more else f"{main} {more}".strip()


def _by_attack(results: Results, measure: str) -> Table:
    has_worst = measure in (results.measure, "attack_success")
    lines = [["", *results.attacks_with(measure), *["worst case"] * has_worst]]
    for row in results.rows:
        own = [*scores(results, row, measure).values(), *[results.worst(row, measure)] * has_worst]
        lines.append([row.label, *(_text(score, measure) for score in own)])
    if measure != results.measure:
        return Table(title(measure), lines, _CAPTIONS.get(measure, ""))
    shared = "initial weights, cohorts" if results.settings["trained"] else "updates"
    caption = (
        f"{_SPREAD} A seed gives every cell the same {shared} and attackers. The worst case is the "
        "row's worst mean. Runs that diverged count in the mean."
    )
    return Table(title(measure), lines, caption)


def _of_backdoor(results: Results, column: Column) -> Table:
    attack, left = column.label, results.rounds_left(column)

    def fields(row: Row) -> Iterator[tuple[str, str]]:
        def text(measure: str, attack: str = attack) -> str:
            return _text(row.score(attack, measure), measure)

        yield "", row.label
        if results.baseline is not None:
            yield "accuracy, no attack", text("accuracy", results.baseline)
        yield "clean accuracy", text("accuracy")
        yield "attack success", text("attack_success")
        if left:
            yield "success on leaving", text("attack_success_on_leaving")
            outlasts = any(run.attack_lifespan == left for run in row.outcomes[attack])
            yield "rounds it lasts", "≥ " * outlasts + text("attack_lifespan")
        yield "attackers' weight", text("attacker_weight")

    caption = _SUCCESS
    if left:
        caption += (
            f" The attackers leave after round {results.settings['rounds'] - left}. The backdoor "
            f"lasts while its success is at least {LASTING:.0%}, and ≥ marks one that did so to "
            "the end of some run."
        )
    return Table(
        f"Clean accuracy and attack success under {attack} (%)", _lines(results, fields), caption
    )


def _summary(results: Results) -> Table:
    measure = results.measure

    def fields(row: Row) -> Iterator[tuple[str, str]]:
        overview = results.overview(row)
        yield "", row.label
        if row.tuning is not None:
            yield "learning rate", f"{row.tuning.rate:g}"
        yield f"worst {measure}", _text(results.worst(row, measure), measure)
        yield "under", overview["worst_attack"]
        if results.backdoors:
            yield "worst attack success", _text(results.worst(row, "attack_success"), "accuracy")
        bits, epsilon, time = (overview[x] for x in ("upload_bits", "epsilon", "seconds_per_round"))
        yield "upload bits", "-" if bits is None else f"{bits:,}"
        yield "epsilon", "-" if epsilon is None else round_up(epsilon)
        yield "ms a round", "-" if time is None else f"{1000 * time:,.{2 * (time < 0.1)}f}"

    timed = "a whole round, attack included" if results.settings["trained"] else "the rule alone"
    caption = (
        "Bits are those that one client sends to the aggregator in a round. The time is the median "
        f"for {timed}, without compilation. Epsilon is at delta {results.settings['delta']:g}, and "
        "need not hold under every attack."
    )
    return Table("Worst case and costs", _lines(results, fields), caption)


def _tuning(results: Results) -> Table:
    measure = results.measure

    def fields(row: Row) -> Iterator[tuple[str, str]]:
        assert row.tuning is not None
        yield "", row.label
        yield from ((f"{rate:g}", _text(x, measure)) for rate, x in row.tuning.scores.items())
        yield "chosen", f"{row.tuning.rate:g}"

    caption = (
        f"Runs without attackers, scored on {results.settings['validation_examples']:,} validation "
        "examples. The test data has no part in the choice."
    )
    heading = f"Validation {measure}{' (%)' * (measure == 'accuracy')} by learning rate"
    return Table(heading, _lines(results, fields), caption)


def _lines(results: Results, fields: Any) -> list[list[str]]:
    """`fields(row)` gives pairs of a heading and a text."""
    rows = [list(fields(row)) for row in results.rows]
    return [[heading for heading, _ in rows[0]], *([text for _, text in row] for row in rows)]


def _number(value: float, measure: str, beside: float = 0) -> str:
    """A deviation gets no more decimals than the mean that it stands `beside`."""
    if measure in PERCENTAGES:
        return f"{100 * value:.1f}"
    if measure == "attack_lifespan":
        return f"{value:,.1f}"
    if measure != "error":
        return f"{value:.3g}"
    if value < 1e-5:  # So small an error is rounding alone.
        return "0"
    return (
        f"{value:.2g}"
        if max(value, beside) < 0.01 or value >= 1e4
        else f"{value:.{2 * (value < 100)}f}"
    )
