"""What looks at a run between rounds: evaluation, early stopping, `keep_best` and callbacks."""

import copy
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from fedjax_core._util._checks import check_at_least_zero, check_instance, check_integer
from fedjax_core._util._sharing import is_shared
from fedjax_core._util._text import printable

from .._evaluation import direction, state_evaluator
from ..data import FederatedDataset
from ._history import Record, flatten, training_metric
from ._samplers import CohortSource

Callback = Callable[[Record, Any], Any]
Evaluated = FederatedDataset | Callable[[Any], Any]
EvalData = Evaluated | Mapping[str, Evaluated]


def copy_of(state: Any) -> Any:
    """Arrays that outlive the next round. No round overwrites a shared one, such as a base."""
    leaves, structure = jax.tree.flatten(state)
    copies = iter(_copies([x for x in leaves if not is_shared(x)]))
    return jax.tree.unflatten(structure, [x if is_shared(x) else next(copies) for x in leaves])


@jax.jit
def _copies(arrays: list[Any]) -> list[Any]:
    """`jax.device_put` would share the buffers of keys."""
    return list(map(jnp.copy, arrays))


def is_due(round_number: int, every: int | None) -> bool:
    return every is not None and round_number % every == 0


def check_interval(name: str, every: int | None, needed: str, given: Any) -> int | None:
    """Checks a number of rounds that has a meaning only if the argument `needed` is given."""
    if every is not None and given is None:
        raise ValueError(f"`{name}` needs `{needed}`.")
    return None if every is None else check_integer(name, every, 1)


def weights_of(process: Any, state: Any) -> Any:
    """The model's weights, or the whole state of a process that has no model."""
    return process.get_model_weights(state) if hasattr(process, "get_model_weights") else state


def best_part(process: Any, state: Any) -> Any:
    """What `keep_best` keeps. The server's weights alone would lack the clients' own."""
    is_personalized = getattr(process, "is_personalized", False)
    return state if is_personalized else weights_of(process, state)


def by_name(eval_data: EvalData | None) -> dict[str, Evaluated]:
    """The data sets and functions in `eval_data`. One that stands alone has the name ""."""
    if eval_data is None:
        return {}
    if not isinstance(eval_data, Mapping):
        named = {"": eval_data}
    elif eval_data and all(isinstance(name, str) and name for name in eval_data):
        named = dict(eval_data)
    else:
        raise ValueError(f"`eval_data` needs names that are text, but has {list(eval_data)}.")
    for name, value in named.items():
        if not isinstance(value, FederatedDataset) and not takes(value, 1):
            raise TypeError(
                f"`{argument_name(name)}` must be a FederatedDataset or a function of the state, "
                f"but got {value!r:.100}."
            )
    return named


def argument_name(name: str) -> str:
    return f"eval_data[{name!r}]" if name else "eval_data"


class Evaluation:
    """Measures a state with each data set and function of `eval_data`.

    Attributes:
      named: As `by_name` gives them.
      every: The rounds between evaluations. The last round is evaluated in any case.
    """

    def __init__(
        self, eval_data: EvalData, every: int | None, process: Any, source: CohortSource
    ) -> None:
        self.named, self.every = by_name(eval_data), every
        self._evaluators = {}
        for name, data in self.named.items():
            if not isinstance(data, FederatedDataset):
                continue
            if not hasattr(process, "model"):
                raise TypeError(
                    f"`{argument_name(name)}` is a data set, but the process has no model to "
                    "evaluate on it. Give a function of the state."
                )
            self._evaluators[name] = state_evaluator(
                process, data, source.data, source.seed, argument_name(name)
            )

    def __call__(self, state: Any) -> Any:
        """The metrics, which the device may still be computing."""
        # A function may keep or return a part of the state, whose arrays the next round reuses.
        own = copy_of(state) if len(self._evaluators) < len(self.named) else None
        metrics = {}
        for name, given in self.named.items():
            if isinstance(given, FederatedDataset):
                metrics[name] = self._evaluators[name](state)
                continue
            metrics[name] = copy.copy(given(own))  # It may fill the same dict again.
            if metrics[name] is None:
                raise TypeError(f"`{argument_name(name)}` must give numbers by name, not None.")
        return metrics.get("", metrics)


@dataclasses.dataclass(frozen=True)
class Criterion:
    """A column of the history, and whether its least or its greatest value is best."""

    metric: str
    mode: str

    @classmethod
    def checked(cls, what: str, metric: str, mode: str | None, advice: str = "") -> "Criterion":
        check_instance("metric", metric, str)
        if mode is None and (is_gain := direction(metric, None)) is not None:
            mode = "max" if is_gain else "min"
        if mode not in ("min", "max"):
            raise ValueError(
                f"{what} on `{metric}` needs `mode` to be 'min' or 'max', but got {mode!r}.{advice}"
            )
        return cls(metric, mode)

    @property
    def is_on_evaluation(self) -> bool:
        return self.metric.partition("/")[0] == "eval"

    def is_in(self, record: Record) -> bool:
        """Whether a round has the column. One from before a resume may have been without."""
        return self.metric in dict(flatten(record))

    def value(self, record: Record) -> float | None:
        """The metric, or `None` if this round did not measure it."""
        if self.is_on_evaluation and "eval" not in record:
            return None
        row = dict(flatten(record))
        if self.metric not in row:
            columns = printable(", ".join(row))
            raise ValueError(f"The run watches `{self.metric}`, but the history has: {columns}.")
        is_empty = self.metric.startswith("train/") and training_metric(record, "num_examples") == 0
        return None if is_empty else row[self.metric]

    def beats(self, value: float, best: float | None, margin: float = 0.0) -> bool:
        """NaN beats nothing."""
        sign = 1 if self.mode == "min" else -1
        return sign * value < (math.inf if best is None else sign * best - margin)


@dataclasses.dataclass(frozen=True)
class EarlyStopping:
    """Ends a run when a metric has stopped improving. `keep_best` keeps the best weights.

    Attributes:
      metric: A column of the history.
      patience: How many measurements in a row may fail to improve on the best before it stops.
      min_delta: A measurement improves only if it is better by more than this.
      mode: Whether `"min"` or `"max"` is best. By default a loss or an error is minimized, and an
        accuracy, an `auc` or an `average_precision` is maximized.
    """

    metric: str = "eval/loss"
    patience: int = 5
    min_delta: float = 0.0
    mode: Literal["min", "max"] | None = None

    def __post_init__(self) -> None:
        check_integer("patience", self.patience, 1)
        check_at_least_zero(min_delta=self.min_delta)
        mode = Criterion.checked("Early stopping", self.metric, self.mode).mode
        object.__setattr__(self, "mode", mode)


class Patience:
    """The state of early stopping. It follows from the history, so a resume replays that."""

    def __init__(self, rule: EarlyStopping, eval_every: int | None) -> None:
        check_instance("early_stopping", rule, EarlyStopping)
        self.criterion = Criterion(rule.metric, str(rule.mode))
        if self.criterion.is_on_evaluation and eval_every is None:
            raise ValueError(
                f"Early stopping on `{rule.metric}` needs `eval_data` and `eval_every`."
            )
        self.every = eval_every if self.criterion.is_on_evaluation else 1
        self._rule, self._failures = rule, 0
        self._best: float | None = None

    def runs_out(self, record: Record) -> bool:
        """Takes in the next round, and says whether to stop after it."""
        value = self.criterion.value(record) if is_due(record["round"], self.every) else None
        if value is None:
            return False
        if self.criterion.beats(value, self._best, self._rule.min_delta):
            self._best, self._failures = value, 0
        else:
            self._failures += 1
        return self._failures >= self._rule.patience


@dataclasses.dataclass(frozen=True)
class Best:
    """The round that `keep_best` chose: the first with the best value.

    Attributes:
      round: Its number.
      value: The metric in it.
      weights: The `ModelWeights` after it, or the whole state if the process has no model or is
        personalized.
    """

    round: int
    value: float
    weights: Any = dataclasses.field(repr=False)


def best_criterion(keep_best: Any) -> Criterion:
    """Reads `keep_best`, which is a column, or a column and a mode."""
    is_pair = isinstance(keep_best, tuple | list) and len(keep_best) == 2
    metric, mode = keep_best if is_pair else (keep_best, None)
    check_instance("keep_best", metric, str)
    advice = f" Give keep_best=({metric!r}, 'min') or ({metric!r}, 'max')."
    return Criterion.checked("`keep_best`", metric, mode, advice)


class Callbacks:
    """The user's callbacks. `every` is `None` if there are none."""

    def __init__(self, functions: Iterable[Callback] = (), every: int = 1) -> None:
        if not isinstance(functions, Iterable) or isinstance(functions, str):
            raise TypeError(f"`callbacks` must be a list of functions, but got {functions!r}.")
        self._functions = list(functions)
        for function in self._functions:
            if isinstance(function, EarlyStopping):
                raise TypeError("Pass an EarlyStopping as `early_stopping`, not in `callbacks`.")
            if not takes(function, 2):
                raise TypeError(
                    f"A callback must take a round's record and the state, but got {function!r}."
                )
        every = check_integer("callback_every", every, 1)
        self.every = every if self._functions else None

    def ask_to_stop(self, record: Record, state: Any) -> bool:
        """Calls them all, with copies that they may keep."""
        state = copy_of(state)
        answers = [function(copy.deepcopy(record), state) for function in self._functions]
        stops = any(map(_is_true, answers))
        if jax.process_count() == 1:
            return stops
        # A callback may go by its own host's clock, but all must stop after the same round.
        return bool(multihost_utils.process_allgather(np.array(stops)).any())


def takes(function: Any, count: int) -> bool:
    """Whether it can be called with so many arguments."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except ValueError:  # Some built-in functions have no signature.
        pass
    except TypeError:
        return False
    return True


def _is_true(answer: Any) -> bool:
    """Only a boolean stops a run, and not the count that `file.write` happens to return."""
    is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
    return is_boolean and bool(answer)
