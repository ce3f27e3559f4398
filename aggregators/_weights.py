"""Lets a rule report the weight that it gave each client, and reads that report from the graph.

A report is a label, so it changes no state or measurement, and costs nothing unless it is read.
"""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array

import fedjax_core as fc

from ._releases import Leaf, Step, _gathers, _paths, _unlabelled

_REPORT = "the clients' weights"


def report_weights(value: Any, weights: Any) -> fc.Value:
    """Gives `value` back, and reports how a rule weighs its clients, for `attacker_weight`.

    Only the ratios of the weights count. A rule that selects gives 1 or 0.

    A rule that streams calls this at the clients, and one that collects calls it at the server. It
    costs nothing without an attack. The report is dropped if a wrapper of your own mixes the
    clients' values first, or adds them to the result in another way.

    The built-in rules report these weights:

    - Means and `DifferentiallyPrivateFactory` report each client's weight in the mean.
    - Krum, Multi-Krum, minimum diameter, MoNNA, SMEA, DnC and FLAME report 1 for a chosen client.
      So does Bulyan for a client that its Krum stage picks.
    - The geometric median reports `1 / max(smoothing, distance)`, at the result.
    - CAF, FoolsGold and FLTrust report the weights that they compute.
    - Bucketing and mixing report each client's part in the values that the inner rule weighs.
    - Clipping, zeroing, compression and momentum leave the inner rule's weights as they are.
    - Sums, centered clipping and the rules that work by coordinate report nothing.

    Args:
      value: At the clients, what the rule goes on to average. At the server, its result.
      weights: At the clients, a scalar. At the server, a vector with an entry for each slot of
        `padded()`, of the sequence that `fc.federated_collect` gave.
    """
    pair = fc.federated_zip((value, weights))
    placed: Any = pair[1].type_signature
    shape = getattr(placed.member, "shape", None)
    if shape is None or len(shape) != (placed.placement is fc.SERVER):
        raise TypeError(
            "report_weights needs `weights` to be a scalar at each client, or a vector by slot at "
            f"the server, but got {placed}."
        )
    return fc.federated_label(pair, _REPORT)[0]


def report_equal_weights(value: fc.Value) -> fc.Value:
    return report_weights(value, fc.federated_value(1.0, fc.CLIENTS))


def next_with_weights(process: fc.AggregationProcess) -> fc.Computation | None:
    """`process.next`, giving `(output, weights)`, if one report explains the result."""
    graph: Any = process.next.graph
    state, result = (len(list(_paths(x))) for x in graph.type_signature.result.types[:2])
    reports = [step for step in graph.nodes if step.label is _REPORT]
    ends = {leaf for step in reports for leaf in (*step.outputs, _unlabelled(step.inputs[-1]))}
    reached = _behind(graph.outputs[state : state + result], ends)
    reports = [step for step in reports if not reached.isdisjoint(step.outputs)]
    # Values may reach the result by another way too, as in a blend of two rules.
    if len(reports) != 1 or not (reached - ends).isdisjoint(graph.inputs[state : state + result]):
        return None
    if _holds_others(*reports):
        return None

    def next_fn(*inputs: fc.Value) -> Any:
        output, (_, weights) = fc.Computation.from_graph(graph.also_giving(*reports))(*inputs)
        return output, weights

    return fc.federated_computation(next_fn, *graph.type_signature.parameter)


def by_slot(weights: Array, places: Array) -> Array:
    """Entries of weights that were reported at the server, whose size is not known in a trace."""
    return jnp.concatenate([weights.astype(jnp.float32), jnp.zeros(1, jnp.float32)])[places]


def _holds_others(report: Step) -> bool:
    """Whether a client's value, as the rule gets it, may have been mixed with those of others."""
    at_clients = report.inputs[:-1]
    if report.inputs[-1].type.placement is fc.SERVER:
        steps = {leaf.node for leaf in _behind(report.inputs)}
        at_clients = [x for step in steps if step.name == "federated_collect" for x in step.inputs]
    return any(_gathers(leaf.node) for leaf in _behind(at_clients))


def _behind(leaves: Iterable[Leaf], ends: Any = frozenset()) -> set[Leaf]:
    """The leaves and all that they follow from, but not by way of `ends`."""
    seen, pending = set(), set(leaves)
    while pending:
        seen |= pending
        pending = {x for leaf in pending - ends for x in _sources(leaf)} - seen
    return seen


def _sources(leaf: Leaf) -> Iterable[Leaf]:
    step = leaf.node
    return step.inputs if step.label is None else [step.inputs[step.outputs.index(leaf)]]
