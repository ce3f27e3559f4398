"""Tells the user how a run is going: a progress bar, and warnings if it has gone wrong."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fedjax_core._util._text import printable

from ._accounting import round_up
from ._history import EPSILONS, Record, flatten, training_metric

# From a column of losses and a round to the untrained model's loss on the same data, or NaN.
InitialLoss = Callable[[str, int], float]

# A loss has exploded if it ends so many times above where it began.
EXPLOSIVE_GROWTH = 100
# A loss can explode within round 1. From this size, it is worth measuring where it began.
_LARGE_LOSS = 50
_MOST_SHOWN = 6
_CHECK_RATES = "Check the learning rates, and that the loss is defined for every example."
_CHECK_DATA = (
    "The likely cause is the data: labels outside the model's classes, or values that are not "
    "finite."
)


class Advice(NamedTuple):
    """What to tell the user of a number that is not finite, by where it arose."""

    training: str = _CHECK_RATES
    evaluation: str = _CHECK_RATES

    @classmethod
    def for_data(cls, is_train_bad: bool, is_eval_bad: bool) -> "Advice":
        return cls(*(_CHECK_DATA if x else _CHECK_RATES for x in (is_train_bad, is_eval_bad)))


_USUAL_ADVICE = Advice()


def progress_bar(unit: str = "round", **settings: Any) -> Any:
    """A bar on standard error or in the notebook."""
    with warnings.catch_warnings(action="ignore"):  # Without widgets it shows text.
        from tqdm.auto import tqdm
    return tqdm(unit=unit, **settings)


class Progress:
    """Moves the bar, and warns at once of the first number that is not finite.

    Attributes:
      warning: What it has warned of, if anything.
    """

    def __init__(self, rounds: int, has_bar: bool, advice: Advice) -> None:
        self._rounds, self._has_bar, self._advice = rounds, has_bar, advice
        self._bar: Any = None
        self._shown: dict[str, str] = {}
        self.warning: str | None = None

    def show(self, records: Sequence[Record]) -> None:
        """Takes in the newest rounds."""
        if self.warning is None:
            self.warning = _lost_aggregate(records) or _lost_loss(records, self._advice)
            if self.warning is not None:
                warnings.warn(self.warning, RuntimeWarning, stacklevel=8)  # The user's call.
        if not self._has_bar:
            return
        if self._bar is None:  # Only now, so that an error in the first round stands alone.
            self._bar = progress_bar(total=self._rounds, initial=records[0]["round"] - 1)
        for path, value in flatten(records[-1]):  # A block of rounds ends at any evaluation.
            is_main = path.endswith(("loss", "accuracy", "auc")) and path != "train/accuracy"
            label = printable(path.replace("/", " ").replace("_", " "))
            if path in EPSILONS:
                self._shown[label] = round_up(value)
            elif is_main and (label in self._shown or len(self._shown) < _MOST_SHOWN):
                self._shown[label] = f"{value:.4f}" if abs(value) < 1e6 else f"{value:.3g}"
        self._bar.set_postfix(self._shown, refresh=False)
        self._bar.update(len(records))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def problems(
    records: Sequence[Record],
    advice: Advice = _USUAL_ADVICE,
    initial_loss: InitialLoss | None = None,
) -> Iterator[str]:
    """What to warn of at the end of a run."""
    if diverged := divergence(records, advice, initial_loss):
        yield diverged
    trained = [record for record in records if "train" in record and "skipped" in record]
    if rejected := sum(training_metric(record, "rejected_clients") or 0 for record in trained):
        yield f"{rejected} client updates held NaN or Inf and were rejected. {advice.training}"
    if skipped := sum(record["skipped"] == 1 for record in trained):
        yield (
            f"{skipped} of {len(records)} rounds left the model unchanged, because the aggregate "
            "was not finite or no client had any weight."
        )


def divergence(
    records: Sequence[Record],
    advice: Advice = _USUAL_ADVICE,
    initial_loss: InitialLoss | None = None,
) -> str | None:
    """A sentence, if a loss has exploded or is not finite."""
    first: dict[str, float] = {}
    last: dict[str, tuple[int, float]] = {}
    for record in records:
        for path, loss in losses(record):
            if math.isfinite(loss):
                first.setdefault(path, loss)
                last[path] = record["round"], loss
    for path, (number, loss) in last.items():
        start = first[path]
        if initial_loss is not None and loss > min(_LARGE_LOSS, EXPLOSIVE_GROWTH * abs(start)):
            measured = initial_loss(path, number)
            start = measured if math.isfinite(measured) and measured else start
        if loss > EXPLOSIVE_GROWTH * abs(start) > 0:
            return (
                f"The run has diverged: `{printable(path)}` rose from {start:.3g} to {loss:.3g} by "
                f"round {number}. Lower the learning rates, or scale the features."
            )
    return _lost_loss(records, advice)


def losses(record: Record) -> Iterator[tuple[str, float]]:
    """The losses that a round has measured. One without examples has no training loss."""
    found = [("loss", record.get("loss")), *flatten(record.get("eval"), "eval")]
    if training_metric(record, "num_examples") != 0:
        found.insert(0, ("train/loss", training_metric(record, "loss")))
    return ((path, x) for path, x in found if path.endswith("loss") and isinstance(x, float))


def _lost_loss(records: Sequence[Record], advice: Advice) -> str | None:
    for record in records:
        for path, loss in losses(record):
            if not math.isfinite(loss):
                problem = f"`{printable(path)}` is not finite in round {record['round']}"
                cure = advice.evaluation if path.startswith("eval/") else advice.training
                return f"{problem}: it is {loss}. {cure}".rstrip()
    return None


def _lost_aggregate(records: Sequence[Record]) -> str | None:
    for record in records:
        finalizer = record.get("finalizer")
        is_lost = isinstance(finalizer, dict) and finalizer.get("update_non_finite")
        # The mean of no clients is NaN too, but then the aggregator is not at fault.
        if is_lost and training_metric(record, "num_examples") != 0:
            return (
                f"The aggregate of round {record['round']} is not finite, so the server skipped "
                "its step. Check the learning rates and the aggregator. Further such rounds are "
                "counted in `skipped`."
            )
    return None
