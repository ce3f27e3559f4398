"""Callbacks and early stopping: what watches a run, and may end it."""

import copy
import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np

from fedjax_core._util._checks import check_instance, check_integer

from ._records import Record, flatten
from ._stepping import copy_of

Callback = Callable[[Record, Any], Any]


@dataclasses.dataclass(frozen=True)
class EarlyStopping:
    """Ends a run when a metric has stopped improving. The run keeps its last state, not its best.

    Attributes:
      metric: A column of the history.
      patience: How many measurements in a row may fail to improve on the best before it stops.
      min_delta: A measurement improves only if it is better by more than this.
      mode: Whether `"min"` or `"max"` is best. By default a loss or an error is minimized, and an
        accuracy is maximized.
    """

    metric: str = "eval/loss"
    patience: int = 5
    min_delta: float = 0.0
    mode: Literal["min", "max"] | None = None

    def __post_init__(self) -> None:
        check_instance("metric", self.metric, str)
        check_integer("patience", self.patience, 1)
        if isinstance(self.min_delta, bool) or not isinstance(self.min_delta, numbers.Real):
            raise TypeError(f"`min_delta` must be a number, but got {self.min_delta!r}.")
        if not 0 <= self.min_delta < math.inf:
            raise ValueError(
                f"`min_delta` must be finite and at least 0, but got {self.min_delta}."
            )
        if self.mode is None and self.metric.endswith(("loss", "error", "accuracy")):
            object.__setattr__(self, "mode", "max" if self.metric.endswith("accuracy") else "min")
        if self.mode not in ("min", "max"):
            raise ValueError(
                f"Early stopping on `{self.metric}` needs `mode` to be 'min' or 'max', but got "
                f"{self.mode!r}."
            )

    @property
    def _is_on_evaluation(self) -> bool:
        return self.metric.startswith("eval/")


class Patience:
    """The state of early stopping. It follows from the history, so a resume replays that."""

    def __init__(self, rule: EarlyStopping, eval_every: int | None) -> None:
        check_instance("early_stopping", rule, EarlyStopping)
        if rule._is_on_evaluation and eval_every is None:
            raise ValueError(
                f"Early stopping on `{rule.metric}` needs `eval_data` and `eval_every`."
            )
        self.every = eval_every if rule._is_on_evaluation and eval_every else 1
        self._rule, self._best, self._failures = rule, math.inf, 0

    def runs_out(self, record: Record) -> bool:
        """Takes in the next round, and says whether to stop after it."""
        rule, row = self._rule, dict(flatten(record))
        if record["round"] % self.every or (rule._is_on_evaluation and "eval" not in record):
            return False
        if rule.metric not in row:
            raise ValueError(
                f"Early stopping watches `{rule.metric}`, but the history has: {', '.join(row)}."
            )
        if rule.metric.startswith("train/") and row.get("train/num_examples") == 0:
            return False  # An empty round's loss of 0 would never be beaten.
        value = row[rule.metric] if rule.mode == "min" else -row[rule.metric]
        if value < self._best - rule.min_delta:
            self._best, self._failures = value, 0
        else:
            self._failures += 1
        return self._failures >= rule.patience


class Callbacks:
    def __init__(self, functions: Iterable[Callback], every: int) -> None:
        if not isinstance(functions, Iterable) or isinstance(functions, str):
            raise TypeError(f"`callbacks` must be a list of functions, but got {functions!r}.")
        self._functions = [_check_callback(function) for function in functions]
        every = check_integer("callback_every", every, 1)
        self.every = every if self._functions else None

    def are_due(self, round_number: int) -> bool:
        return self.every is not None and round_number % self.every == 0

    def ask_to_stop(self, record: Record, state: Any) -> bool:
        """Calls them all, with copies that they may keep: the next rounds use up the state."""
        state = copy_of(state)
        answers = [function(copy.deepcopy(record), state) for function in self._functions]
        return any(map(_is_true, answers))


def _check_callback(function: Any) -> Callback:
    if isinstance(function, EarlyStopping):
        raise TypeError("Pass an EarlyStopping as `early_stopping`, and not in `callbacks`.")
    try:
        inspect.signature(function).bind(None, None)
    except ValueError:  # Some built-in functions have no signature.
        pass
    except TypeError:
        raise TypeError(
            f"A callback must take a round's record and the state, but got {function!r}."
        ) from None
    return function


def _is_true(answer: Any) -> bool:
    """Only a boolean stops a run, and not the count that `file.write` happens to return."""
    is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
    return is_boolean and bool(answer)
