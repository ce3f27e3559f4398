"""What the simulated clock says of each client, on its way from the driver to the client's step."""

from collections import OrderedDict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import fedjax_core as fc

# `fold_in(key, i)` equals `split(key)[i]`, which the client's first visit may have used.
_REPEAT_DOMAIN = np.uint32(0x2E9EA7ED)
# A third of three steps is one step, though float32 holds a little less than a third.
_SLACK = 1 + 1e-6
_OF_BUFFER = "age", "repeat", "row"


class TimedCohort(NamedTuple):
    """What the driver gives `next` in place of a cohort.

    Attributes:
      clients: For each client, the fields of `Timed` that apply.
      newest_row: As in `Timed`.
    """

    clients: fc.ClientValues
    newest_row: Any

    @classmethod
    def of(cls, cohort: fc.ClientValues, newest_row: int, **columns: np.ndarray) -> "TimedCohort":
        """Each column has an entry for each of the cohort's clients, which fill its first slots."""
        fields = OrderedDict(data=cohort.stacked)
        for name, column in columns.items():
            fields[name] = np.zeros(cohort.capacity, column.dtype)
            fields[name][: len(column)] = column
        clients = fc.ClientValues(fields, ids=cohort.ids, mask=cohort.mask)
        return cls(clients, np.array(newest_row, np.int32))


class Timed(NamedTuple):
    """A cohort inside a round. What does not apply to the run is `None`.

    Attributes:
      data: The clients' examples.
      progress: The share of its steps that each client has done by the deadline.
      age: The server's steps since each client started.
      repeat: How often the same client is in the buffer before this update.
      row: Where the server keeps the version of the model from which each client started.
      newest_row: Where it is to keep its present model. This one is at the server.
    """

    data: Any
    progress: Any = None
    age: Any = None
    repeat: Any = None
    row: Any = None
    newest_row: Any = None

    @classmethod
    def of(cls, cohort: fc.Value, is_asynchronous: bool) -> "Timed":
        """Reads the argument of `next`. The clients of a plain cohort have only just started."""
        type_ = cohort.type_signature
        if isinstance(type_, fc.StructType) and tuple(type_.names) == TimedCohort._fields:
            clients: Any = cohort.clients
            fields = dict(zip(clients.type_signature.member.names, clients, strict=True))
            return cls(**fields, newest_row=cohort.newest_row)
        if not is_asynchronous:
            return cls(cohort)
        zeros = dict.fromkeys(_OF_BUFFER, fc.federated_value(np.int32(0), fc.CLIENTS))
        return cls(cohort, **zeros, newest_row=fc.federated_value(np.int32(0), fc.SERVER))

    @property
    def is_plain(self) -> bool:
        return self.progress is None and self.age is None


def with_timing(given: OrderedDict[str, Any], timed: Timed) -> OrderedDict[str, Any]:
    """The attributes of each `Client`, as the clock has them."""
    if timed.progress is not None:
        given = OrderedDict(given, progress=timed.progress)
    if timed.age is None:
        return given
    if "shared" in given:
        raise ValueError(
            "An asynchronous algorithm cannot use `shared`: the server keeps old versions of the "
            "model alone, so a client would get values from after it started."
        )
    key = fc.federated_map(_key_of_visit, (given["key"], timed.repeat))
    started = fc.federated_map(jnp.subtract, (given["round"], timed.age))
    return OrderedDict(given, key=key, round=started, age=timed.age)


def _key_of_visit(key: Array, repeat: Array) -> Array:
    """A client's first update in a buffer has the key that it would have in a cohort."""
    later = jax.random.fold_in(jax.random.fold_in(key, _REPEAT_DOMAIN), repeat)
    return jnp.where(repeat == 0, key, later)


def steps_done(steps: Any, progress: Array | None) -> Any:
    """The whole steps within this share of them, and at least one."""
    if progress is None:
        return steps
    done = jnp.floor(steps * progress * _SLACK).astype(jnp.int32)
    return jnp.minimum(jnp.maximum(done, 1), steps)
