"""One round as unplaced parts, which any MapReduce system can drive."""

import dataclasses
from typing import Any

import jax

from .._computation import Computation, federated_computation
from .._language._aggregations import (
    federated_aggregate,
    federated_secure_modular_sum,
    federated_secure_sum,
    federated_secure_sum_bitwidth,
)
from .._language._intrinsics import federated_broadcast, federated_client_ids, federated_map
from .._language._value import Value
from .._types._analysis import may_fit, member_of
from .._types._types import StructType, Type, at_clients, at_server


@dataclasses.dataclass(frozen=True)
class MapReduceForm:
    """The parts of a round, each a local computation with declared types.

    Attributes:
      prepare: From the state to what is broadcast.
      work: `work(data, broadcast)` gives a client's four parts: one to accumulate, and one for
        each secure sum, in the order below. If the round uses client ids, as
        `federated_split_key` does, the client's int32 id is a third argument.
      zero: Gives the empty accumulator.
      accumulate: Adds the first part of a client's work to an accumulator.
      merge: Joins two accumulators.
      report: From the last accumulator to the aggregate.
      secure_sum_bitwidth: Gives the bit widths of the second part.
      secure_sum_max_input: Gives the largest inputs of the third part.
      secure_modular_sum_modulus: Gives the moduli of the fourth part.
      update: `update(state, (aggregate, *the three secure sums))` gives the round's result.
    """

    prepare: Computation
    work: Computation
    zero: Computation
    accumulate: Computation
    merge: Computation
    report: Computation
    secure_sum_bitwidth: Computation
    secure_sum_max_input: Computation
    secure_modular_sum_modulus: Computation
    update: Computation

    def __post_init__(self) -> None:
        for name, part in vars(self).items():
            if not isinstance(part, Computation) or part._graph is None:
                raise TypeError(
                    f"MapReduceForm needs `{name}` to be a local computation with declared "
                    f"types, but got {part!r}."
                )

    def __str__(self) -> str:
        return "\n".join(f"{name}: {part.type_signature}" for name, part in vars(self).items())


def from_map_reduce_form(form: MapReduceForm) -> Computation:
    """The federated computation of `(state, data)` that runs these parts."""
    (state_type,), (data_type, *others) = (
        form.prepare._declared.values(),
        form.work._declared.values(),
    )

    def map_reduce(state: Value, data: Value) -> Any:
        broadcast = federated_broadcast(federated_map(form.prepare, (state,)))
        ids = [federated_client_ids()] if len(others) == 2 else []
        plain, *secure = federated_map(form.work, (data, broadcast, *ids))
        totals = (
            federated_aggregate(plain, form.zero(), form.accumulate, form.merge, form.report),
            federated_secure_sum_bitwidth(secure[0], form.secure_sum_bitwidth()),
            federated_secure_sum(secure[1], form.secure_sum_max_input()),
            federated_secure_modular_sum(secure[2], form.secure_modular_sum_modulus()),
        )
        return _unzip_state(federated_map(form.update, (state, totals)), state_type)

    return federated_computation(map_reduce, at_server(state_type), at_clients(data_type))


def _unzip_state(result: Value, state_type: Type) -> Any:
    """A result that starts with the new state is a struct of placed values, as a process's is."""
    struct = member_of(result.type_signature)
    if isinstance(struct, StructType) and len(struct) > 1 and may_fit(state_type, struct[0]):
        return jax.tree.unflatten(struct._container, list(result))
    return result
