"""A client whose examples can be read only by steps of DP-SGD, and the record of those steps.

An algorithm's `client_step` is any Python code. It never holds the examples or the secret key, so
all that it computes follows from noisy gradients, and keeps their epsilon.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_instance
from fedjax_core._util._trees import wide_zeros
from fedjax_core._xla._jaxprs import inputs_reaching, trace
from fedjax_core._xla._loops import counted_loop, loop_style
from fedjax_core._xla._per_example import current_trace
from fedjax_core.aggregators.privacy import DPSGD

from .._scores._sums import add_sums
from ._client import Client, Trained, _Batch, _Carry
from ._private_gradient import private_gradient
from ._steps import NeedsLoss
from ._timing import steps_done

# It keeps the secret keys apart from those that a `client_step` gets.
_SECRET_DOMAIN = np.uint32(0xD95EC2E7)


@dataclasses.dataclass(frozen=True, eq=False)
class PrivateSteps:
    """Labels all that the clients release in a round, for the accountant.

    Attributes:
      privacy: The noise and the clip.
      batch_size: The largest of any step, whose epsilon bounds the others'.
      steps: Those of one client in one round.
    """

    privacy: DPSGD
    batch_size: int
    steps: int

    def example_event(self, examples: int, visits: int) -> Any:
        """The `dp_accounting.DpEvent` for each example of such a client."""
        sizes = {"examples": examples, "batch_size": self.batch_size}
        return self.privacy.privacy_event(visits * self.steps, **sizes)

    def __str__(self) -> str:
        noise = self.privacy.noise_multiplier
        values: list[Any] = list(noise.values()) if isinstance(noise, dict) else [noise]
        ends = dict.fromkeys(f"{float(x):.4g}" for x in (min(values), max(values)))
        return (
            f"DP-SGD with noise multiplier {' to '.join(ends)} and clip {self.privacy.clip:.4g}; "
            f"{self.steps} step{'s' * (self.steps != 1)} a visit, on Poisson batches of "
            f"{self.batch_size}; the clients' numbers of examples, and who takes part, are taken "
            "as public"
        )


def check_private_training(privacy: Any, local_steps: int | None) -> None:
    check_instance("example_privacy", privacy, DPSGD)
    if local_steps is None:
        raise ValueError(
            "`example_privacy` needs `local_steps`, and not `epochs` or a whole pass: each step "
            "draws a Poisson batch of its own, so there are no passes. For one step on all the "
            "examples, give local_steps=1 and a `batch_size` that no client exceeds."
        )


def map_privately(
    privacy: DPSGD, blank: Client, visit: Callable[[Client], Any], given: Any, key: fc.Value
) -> tuple[fc.Value, ...]:
    """Maps `visit` over the clients that `given` describes, and labels what they release.

    `visit` gives the exact sums of the metrics second, and all else is released. `key` is this
    round's, at the server.
    """
    traced: list[list[tuple[int, int]]] = []

    def train_client(given: Any, secret: Array) -> Any:
        record = _Record(privacy, secret, current_trace(), [])
        traced.append(record.passes)
        fields: dict[str, Any] = vars(blank) | dict(given, data=_Sealed(given["data"]))
        return visit(_PrivateClient(**fields, _record=record))

    secret = fc.federated_map(lambda key: jax.random.fold_in(key, _SECRET_DOMAIN), key)
    result, sums, *rest = fc.federated_map(train_client, (given, fc.federated_split_key(secret)))
    sizes, steps = zip((1, 0), *traced[0], strict=True)
    label = PrivateSteps(privacy, max(sizes), sum(steps))
    result, *rest = fc.federated_label((result, *rest), label)
    return result, sums, *rest


@dataclasses.dataclass(frozen=True)
class _Record:
    """One client's secret key, and the batch size and the steps of each pass so far."""

    privacy: DPSGD
    secret: Array
    trace: Any
    passes: list[tuple[int, int]]

    def key_for(self, batch_size: int, steps: int) -> Array:
        if current_trace() != self.trace:
            raise ValueError(
                "Under `example_privacy`, call `client.train` and `client.gradient` directly in "
                "`client_step`. In a JAX loop or transformation their steps cannot be counted, and "
                "a derivative would read the examples without noise. Use a Python loop."
            )
        self.passes.append((batch_size, steps))
        return jax.random.fold_in(self.secret, len(self.passes))


def _refuse_reading(reader: str) -> NoReturn:
    raise ValueError(
        f"Under `example_privacy` only the noisy steps may read a client's examples, but {reader} "
        "would read them without noise. Use `client.train`, `client.gradient`, "
        "`client.data.length` and `client.data.map`, or leave `example_privacy` out."
    )


class _Sealed:
    """Stands for a client's `fc.Sequence`, and tells only its length and its type."""

    max_length = None

    def __init__(self, examples: fc.Sequence) -> None:
        self._examples, self.length = examples, examples.length
        self.element_spec = examples.element_spec

    def map(self, function: Callable[[Any], Any]) -> "_Sealed":
        return _Sealed(self._examples.map(function))

    def __getitem__(self, index: Any) -> NoReturn:
        _refuse_reading("an index or a loop over `client.data`")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(fc.Sequence, name):
            raise AttributeError(f"A client's data has no `{name}`.")
        _refuse_reading(f"`client.data.{name}`")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _PrivateClient(Client):
    _record: _Record = dataclasses.field(kw_only=True)

    def train(
        self,
        optimizer: optax.GradientTransformation,
        *,
        gradient: Callable[..., Any] | None = None,
        **options: Any,
    ) -> Trained:
        def checked(plain: Any, trainable: Any, batch: Any, mask: Array, key: Array) -> Any:
            assert gradient is not None
            hook = trace(lambda *rows: gradient(plain, trainable, *rows, key), batch, mask)
            if any(inputs_reaching(hook.closed.jaxpr, (), outputs=hook.closed.jaxpr.outvars)):
                _refuse_reading("a `gradient=` function that uses its batch")
            return hook(batch, mask)

        try:
            return super().train(optimizer, gradient=gradient and checked, **options)
        except NeedsLoss:
            raise ValueError(
                "This optimizer needs the loss, which has no noise, so it would undo "
                "`example_privacy`. Use one that needs only gradients, such as optax.sgd."
            ) from None

    def gradient(self) -> Trained:
        def advance(_: None, total: Any, batch: _Batch) -> tuple[None, Any]:
            return None, jax.tree.map(jnp.add, total, batch.gradient)

        # The batches count alike, since their sizes are secret.
        end = self._loop(advance, None, wide_zeros(self.weights.trainable))
        steps = steps_done(self.local_steps, self.progress)
        mean = jax.tree.map(lambda total: total / steps, end.state)
        return self._sending_gradient(end, mean)

    def sum(self, function: Any) -> NoReturn:
        _refuse_reading("`client.sum`")

    def _loop(self, advance: Callable[..., Any], trainable: Any, state: Any) -> _Carry:
        record, steps = self._record, self.local_steps
        check_private_training(record.privacy, steps)
        if not isinstance(self.data, _Sealed):
            raise ValueError(
                "Under `example_privacy` a client trains on its own `data`, or on a `map` of it."
            )
        assert steps is not None
        data, secret = self.data._examples, record.key_for(self.batch_size, steps)
        noisy = private_gradient(record.privacy, self.model, self.weights, data, self.batch_size)
        if any(self._probe(self.model, *data.batch(1).element_spec)[0]):
            raise ValueError(
                "`example_privacy` protects only the gradients, but the model also changes its "
                "non-trainable state, such as running statistics, which would hold the examples "
                "without noise. Use a model whose non-trainable state is frozen."
            )

        def step(number: Array, carry: _Carry) -> _Carry:
            key = jax.random.fold_in(self.key, number)
            gradient, sums = noisy(self._weights_in(carry), key, jax.random.fold_in(secret, number))
            # A hook is proved not to use the batch, and gets zeros in any case.
            mask = jnp.zeros(self.batch_size, bool)
            rows = jax.tree.map(
                lambda x: jnp.zeros(mask.shape + x.shape, x.dtype), data.element_spec
            )
            batch = _Batch((rows, mask, key), jnp.int32(0), gradient, None)
            trainable, state = advance(carry.trainable, carry.state, batch)
            return _Carry(trainable, None, state, add_sums(carry.sums, sums))

        zeros = jax.tree.map(
            jnp.zeros_like, jax.eval_shape(noisy, self.weights, self.key, secret)[1]
        )
        first = _Carry(trainable, None, state, zeros)
        count = jnp.where(data.length > 0, steps_done(steps, self.progress), 0)
        return counted_loop(count, steps, step, first, loop_style.value)
