"""How much a computation sends between the server and each client."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .._computation import Computation
from .._language._folds import SecureModularSum, SecureSum
from .._language._graph import Graph, dependents_of_inputs
from .._language._nodes import Aggregation, ClientIds, Collect, Constant, Local, Move, Node
from .._language._tables import KEEP
from .._types._analysis import bits_of, known_shape, member_of, placement_of
from .._types._types import CLIENTS, Type


class Communication(NamedTuple):
    """Bits for each client, in one call."""

    broadcast: int
    aggregated: int


def communication(computation: Computation) -> Communication:
    """The bits that one client receives and sends, by the types of the values that travel.

    Booleans count 1 bit and keys 64. A secure sum counts the bits that its range needs; a gather
    or select counts the rows that are read. Constants placed at the clients are not sent.
    """
    graph = computation.graph
    return Communication(_bits(_downloads(graph)), sum(map(_uploaded_bits, graph._steps)))


def _downloads(graph: Graph) -> Iterator[Type]:
    used = {*graph._result.vars, *(var for node in graph._steps for var in node._inputs)}
    variable = dependents_of_inputs(graph)
    for node in graph._steps:
        op = node._op
        if isinstance(op, Local) and op.downloaded is not None:
            yield op.downloaded
        if isinstance(op, Move) and op.is_sent and placement_of(node._result.type) is CLIENTS:
            for source, var in zip(node._inputs, node._outputs, strict=True):
                if var in used and (op.name == "federated_broadcast" or source in variable):
                    yield var.type


def _uploaded_bits(node: Node) -> int:
    if not isinstance(node._op, Aggregation | Collect) or node.name == KEEP:
        return 0
    # The server knows whom it called.
    sent = [var for var in node._arguments[0].vars if not isinstance(var.node._op, ClientIds)]
    if not isinstance(node._op, SecureSum | SecureModularSum):
        return _bits(var.type for var in sent)
    total = 0
    for var, setting in zip(*(argument.vars for argument in node._arguments), strict=True):
        bits = _bits([var.type])
        if isinstance(setting.node._op, Constant):
            bound = setting.node._op.leaves[setting.node._outputs.index(setting)]
            if isinstance(bound, np.ndarray):
                size = math.prod(known_shape(member_of(var.type)) or ())
                bits = min(bits, size * _range_bits(node.name, int(bound)))
        total += bits
    return total


def _range_bits(intrinsic: str, bound: int) -> int:
    if intrinsic == "federated_secure_sum_bitwidth":
        return bound
    return (bound - (intrinsic == "federated_secure_modular_sum")).bit_length()


def _bits(types: Iterable[Type]) -> int:
    total = 0
    for type_ in types:
        if (bits := bits_of(type_)) is None:
            raise ValueError(f"Cannot count the bits of {type_}, whose size is not known.")
        total += bits
    return total
