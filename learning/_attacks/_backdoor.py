"""Backdoors: plain, boosted, held within a norm, and split among the attackers."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fedjax_core._util._checks import check_between, check_instance, check_integer
from fedjax_core._xla._digest import without_addresses
from fedjax_core.aggregators.attacks import Attack, During, Scaling

from .._round import Client, Trained
from ..data import FederatedDataset
from ._patterns import Pattern
from ._training_attack import TrainingAttack

Trigger = Callable[[Any], Any]

_ROWS_AT_ONCE = 1024
_GOLDEN_RATIO = 0.618034


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Backdoor(TrainingAttack):
    """Attackers teach the model to give the label `target` to whatever bears a trigger.

    With a `boost` it is the model replacement of Bagdasaryan et al. (2020), and with several
    triggers it is the distributed backdoor of Xie et al. (2020). The data needs the columns `x`
    and `y`, with one class an example.

    One attacker among `n` equal clients replaces their mean with a boost of `n`. Epsilon holds
    under a backdoor, since each attacker acts alone. With `example_privacy` it covers the honest
    clients' examples.

    A trigger that needs NumPy also works. It runs on the host, which is slower, and `compare` does
    not save its runs.

    `compare` also takes the names `backdoor` and `dba`. For images, their trigger is the default
    `pixel_pattern` at the data's largest value. For a table, it sets the first four features to
    their largest values. Both names take `target` (0, or a class's name), `fraction`, `boost`,
    `max_norm`, `first_round`, `last_round`, `value`, `channels_first` and `parts`, which is 4 for
    `dba`. With `learning_rate`, and optionally `epochs`, the attackers train with their own SGD.

    Attributes:
      trigger: `trigger(x)` gives the marked copy of one example's `x`. With a list of them, the
        attackers take one each in turn, and a test example gets them all.
      target: The class that marked examples get.
      fraction: The share of its examples that an attacker marks. They change with the round.
      boost: Multiplies each attacker's update.
      max_norm: Holds the boosted update within this L2 norm.
      rounds: As for `TrainingAttack`.
      client_step: As for `TrainingAttack`.
    """

    trigger: Trigger | Sequence[Trigger]
    target: int
    fraction: float = 0.5
    boost: float = 1.0
    _: dataclasses.KW_ONLY
    max_norm: float | None = None
    rounds: Iterable[int] | None = None
    client_step: Callable[[Client], Trained] | None = None

    def __post_init__(self) -> None:
        if not self._parts or not all(map(callable, self._parts)):
            raise TypeError(
                "`trigger` must be a function from an example's `x` to the marked one, such as "
                f"pixel_pattern(), or a list of such functions, but got {self.trigger!r:.200}."
            )
        if not (self.client_step is None or callable(self.client_step)):
            raise TypeError(
                "`client_step` must be such as lambda client: client.train(optax.sgd(0.1)), but "
                f"got {self.client_step!r:.200}."
            )
        check_integer("target", self.target, 0)
        check_between(0, 1, "[]", fraction=self.fraction)
        check_between(0, float(np.finfo(np.float32).max), "(]", boost=self.boost)
        update = self.update  # It checks `max_norm`.
        if self.rounds is not None:
            vars(self)["rounds"] = During(update, self.rounds).rounds

    @property
    def update(self) -> Attack:  # type: ignore[override]
        return Scaling(self.boost, self.max_norm)

    @property
    def settings(self) -> dict[str, Any] | None:
        """By these a checkpoint is recognised after an upgrade. Only a pattern can be stated."""
        if type(self) is not Backdoor or not all(type(x) is Pattern for x in self._parts):
            return None
        return vars(self) | {"trigger": repr(self._parts), "rounds": repr(self.rounds)}

    @property
    def _parts(self) -> list[Trigger]:
        trigger: Any = self.trigger
        return list(trigger) if isinstance(trigger, list | tuple) else [trigger]

    def poison(  # type: ignore[override]
        self, example: Any, position: Array, rank: Array, round: Array
    ) -> Any:
        x, y, count = example["x"], example["y"], len(self._parts)
        marks = [_marked(part, x).astype(x.dtype) for part in self._parts]
        # Evenly spaced examples give the share to within one, and need no random numbers.
        spaced = (round * _GOLDEN_RATIO) % 1 + position * jnp.float32(self.fraction) % 1
        is_marked = spaced % 1 < self.fraction
        x = jnp.where(is_marked, jax.lax.select_n(rank % count, *marks), x)
        return {**example, "x": x, "y": jnp.where(is_marked, self.target, y)}

    def triggered(self, data: FederatedDataset) -> FederatedDataset:
        """The examples of other classes than `target`, with the trigger and with that label."""
        if (_labels(data) == self.target).all():
            raise ValueError(
                f"Attack success needs test examples of another class than `target`, {self.target}."
            )
        others = data.filter(lambda rows: rows["y"].ravel() != self.target)
        mark = _on_rows(self._parts)
        _check_changes(mark, others, "The trigger changes no test example")

        def relabelled(rows: dict[str, Any]) -> dict[str, Any]:
            return rows | {"x": mark(rows["x"]), "y": np.full_like(rows["y"], self.target)}

        return others.map(relabelled, batch_size=_ROWS_AT_ONCE)

    def check(self, train: FederatedDataset, attackers: np.ndarray) -> None:
        classes = max(len(train.classes.get("y", ())), int(_labels(train).max(initial=0)) + 1)
        if self.target >= classes:
            raise ValueError(
                f"`target` must be one of the classes, 0 to {classes - 1}, but got {self.target}."
            )
        if 0 < len(attackers) < len(self._parts):
            raise ValueError(
                f"The trigger has {len(self._parts)} parts, but only {len(attackers)} of the "
                "clients attack, so some parts would never be learned. Use fewer parts."
            )
        for i, part in enumerate(self._parts):
            name = "The trigger" if len(self._parts) == 1 else f"Part {i} of the trigger"
            _check_changes(_on_rows([part]), train, f"{name} changes no training example")

    def __repr__(self) -> str:
        texts = [getattr(x, "__name__", None) or without_addresses(x) for x in self._parts]
        texts = [texts[0] if len(texts) == 1 else f"[{', '.join(texts)}]"]
        for field in dataclasses.fields(self)[1:]:
            if (value := getattr(self, field.name)) is not None:
                texts.append(f"{field.name}={getattr(value, '__name__', value)}")
        return f"{type(self).__name__}({', '.join(texts)})"


def _labels(data: FederatedDataset) -> np.ndarray:
    check_instance("data", data, FederatedDataset)
    columns = data._contents.columns
    if not all(isinstance(columns.get(name), np.ndarray) for name in "xy"):
        raise ValueError(
            f"A backdoor needs numbers in the columns `x` and `y`, but the data is {data!r}."
        )
    labels = np.asarray(columns["y"])
    if labels.dtype.kind not in "iub" or labels.size != len(labels):
        raise ValueError(
            "A backdoor's `target` is a class, so `y` must hold one class an example, but it "
            f"holds {labels.dtype}{list(labels.shape[1:])}."
        )
    return labels


def _marked(trigger: Trigger, x: Array) -> Array:
    """Inside a trace. A trigger that JAX cannot trace runs on the host, on NumPy arrays."""
    try:
        return _same_shape(x, jnp.asarray(trigger(x)))
    except (TypeError, AttributeError, NotImplementedError, jax.errors.JAXIndexError) as error:
        traced = f"{type(error).__name__}: {error}".splitlines()[0]
    try:
        result = _same_shape(x, np.asarray(trigger(np.zeros(x.shape, x.dtype))))
    except (TypeError, AttributeError, IndexError) as error:
        raise TypeError(
            f"The trigger fails on an example of shape {x.shape}, both as a JAX array ({traced}) "
            f"and as a NumPy array ({type(error).__name__}: {error})."
        ) from error
    if result.dtype.kind not in "iubf":
        raise TypeError(f"The trigger must return the marked example, but gave {result!r:.100}.")
    like = jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(result.dtype))

    def on_host(rows: Any) -> np.ndarray:
        copies = np.array(rows).reshape(-1, *x.shape)
        return np.array([trigger(row) for row in copies], like.dtype).reshape(rows.shape)

    return jax.pure_callback(on_host, like, x, vmap_method="expand_dims")


def _same_shape(x: Any, marked: Any) -> Any:
    if marked.shape != x.shape and marked.dtype != object:
        raise ValueError(
            f"The trigger must keep an example's shape, {x.shape}, but gave {marked.shape}. It "
            "gets one example's `x`, without an axis for the batch."
        )
    return marked


def _on_rows(parts: list[Trigger]) -> Callable[[np.ndarray], np.ndarray]:
    """Marks a batch with all these parts, and checks what they give."""
    whole = jax.vmap(lambda x: functools.reduce(lambda x, part: _marked(part, x), parts, x))

    def mark(rows: np.ndarray) -> np.ndarray:
        marked = np.asarray(whole(rows))
        if (np.isfinite(rows) & ~np.isfinite(marked)).any():
            raise ValueError("The trigger gives NaN or Inf, on which no client can train.")
        kept = marked.astype(rows.dtype)
        if rows.dtype.kind in "iub" and (kept != marked).any():
            raise ValueError(
                f"The trigger gives {marked[kept != marked][0]}, which `x` cannot hold, as it is "
                f"{rows.dtype}."
            )
        return kept

    return mark


def _check_changes(mark: Callable[..., np.ndarray], data: FederatedDataset, problem: str) -> None:
    def batches(x: Any) -> Iterator[np.ndarray]:
        return (x[i : i + _ROWS_AT_ONCE] for i in range(0, len(x), _ROWS_AT_ONCE))

    columns = data._contents.columns
    if all(np.array_equal(mark(x), x, equal_nan=True) for x in batches(columns["x"])):
        raise ValueError(
            f"{problem}, so nothing would tell a marked example from a clean one. It must return "
            "the marked copy. JAX ignores an index that is out of range."
        )
