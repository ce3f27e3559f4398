"""Lets a factory see the server's model."""

from collections import OrderedDict
from typing import Any, NamedTuple

import jax

import fedjax_core as fc


class ServerModel(NamedTuple):
    """A place in a factory's state that a round of training fills with the server's weights.

    A factory asks for the model by putting one anywhere in its first state, with zeros of the
    weights' type. In each round it then holds the weights from before that round's step, however
    deep the factory lies in wrappers.

    The weights are then part of the aggregator's state, so a checkpoint holds a second copy.

    Attributes:
      trainable: Like the model's trainable weights, or `None` to do without them.
      non_trainable: Like its other weights, or `None` to do without them.
    """

    trainable: Any = None
    non_trainable: Any = None

    def put_in(self, state: Any) -> Any:
        """An aggregator's `state` for its `next`, with these weights in each `ServerModel`.

        The state and the weights are both arrays, or both values at the server.
        """
        if isinstance(state, fc.Value):
            return self._put_in_value(state)
        return jax.tree.map(
            lambda node: self._as_asked(node, fc.type_of) if _asks(node) else node,
            state,
            is_leaf=_asks,
        )

    def _put_in_value(self, state: fc.Value) -> Any:
        """Only regroups, so that the graph still shows where each other leaf comes from."""
        struct = _member_type(state)
        if not isinstance(struct, fc.StructType):
            return state
        if struct.python_container is ServerModel:
            return self._as_asked(state, _member_type)
        old = list(state)
        new = [self._put_in_value(field) for field in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return state
        return (
            tuple(new) if None in struct.names else OrderedDict(zip(struct.names, new, strict=True))
        )

    def _as_asked(self, asked: Any, type_of: Any) -> "ServerModel":
        fields = []
        for name, old, new in zip(self._fields, asked, self, strict=True):
            wanted = type_of(old)
            is_wanted = not isinstance(wanted, fc.StructType) or len(wanted) > 0
            if is_wanted and not wanted.is_assignable_from(type_of(new)):
                raise TypeError(
                    f"The aggregator asks for the server's `{name}` weights as {wanted}, but they "
                    f"are {type_of(new)}. Make its ServerModel from the model's weights: a wrapper "
                    "may have given it values of another type."
                )
            fields.append(new if is_wanted else old)
        return ServerModel(*fields)


def _asks(node: Any) -> bool:
    return isinstance(node, ServerModel)


def _member_type(value: Any) -> fc.Type:
    type_ = value.type_signature if isinstance(value, fc.Value) else fc.type_of(value)
    return type_.member if isinstance(type_, fc.FederatedType) else type_
