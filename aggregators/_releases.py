"""Reads from a process's graph what it releases of the clients' data, and through what noise.

A mechanism's process labels what enters it and what it releases. The analysis walks back from the
state and the result, steps over each mechanism, and must meet nothing that gathers from clients.

A mechanism for single examples, such as DP-SGD, is itself the label on what a client releases. The
walk must then meet the cohort only behind that label.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax

import fedjax_core as fc
from fedjax_core._util._trees import is_key

# The steps of a graph, and the leaves that they read and give.
Step = Any
Leaf = Any


@dataclasses.dataclass(frozen=True, eq=False)
class Release:
    """Labels the new state and the result of a mechanism, which its privacy event covers.

    Attributes:
      mechanism: A copy of the factory, with the settings that the process was created from.
      original: The factory itself.
      value_type: What the process was created for, unless that is only a stand-in.
    """

    mechanism: Any
    original: Any
    value_type: Any


@dataclasses.dataclass(frozen=True)
class Entry:
    """Labels the state, or a value, that a mechanism is given."""

    release: Release


@dataclasses.dataclass(frozen=True)
class Unaccounted:
    """Labels a value that no epsilon covers. The graph may show that too, but not say why."""

    reason: str


class Releases:
    """What one call of `process.next` lets the server keep.

    That is the new state and, of an aggregation process, the result. All else is a measurement.
    Tables that the clients store themselves are no part of it.

    Args:
      process: Its `next` has its types.
      looking_into: A mechanism whose own declaration is ignored, in favour of what it holds.
    """

    def __init__(self, process: Any, looking_into: Any = None) -> None:
        self._process, graph = process, process.next.graph
        self._releases = [
            step
            for step in graph.nodes
            if isinstance(step.label, Release) and step.label.original is not looking_into
        ]
        # A mechanism may measure the very leaves that it releases, such as its new clip.
        self._released_by = {leaf: step for step in self._releases for leaf in step.inputs}
        size = len(list(_paths(graph.type_signature.parameter[0])))
        leaves = list(zip(_paths(graph.type_signature.result), graph.outputs, strict=True))
        self._old_state, self._new_state = graph.inputs[:size], graph.outputs[:size]
        self._cohort = set(graph.inputs[size:])
        self._is_aggregator = isinstance(process, fc.AggregationProcess)
        result = [item for item in leaves if self._is_aggregator and item[0][0] == "result"]
        self._result = [leaf for _, leaf in result] if self._is_aggregator else self._new_state
        self._kept = [(("state", *path[1:]), leaf) for path, leaf in leaves[:size]] + result
        self._measured = leaves[len(self._kept) :]
        # Of a table that the clients store themselves, only the rows that they write matter.
        tables = _local_tables(graph, size)
        self.has_local_state = bool(tables)
        self._writes = {leaf.node for leaf in tables} | {x.node.inputs[-1].node for x in tables}
        self._uses = self._uses_behind(leaf for _, leaf in self._kept)
        self._example_uses = [x for x in graph.nodes if hasattr(x.label, "example_event")]

    def mechanisms(self) -> list[Any]:
        """The mechanisms behind the state and the result, once for each use."""
        return [step.label.mechanism for step in self._uses]

    def value_types(self) -> list[Any]:
        """For each of `mechanisms`, the type of a client's value, if it is known."""
        return [step.label.value_type for step in self._uses]

    def example_mechanism(self) -> Any:
        """The mechanism by which clients protect their examples, or `None`."""
        return self._example_uses[0].label if self._example_uses else None

    def result_mechanisms(self) -> list[Any]:
        """Those behind the result alone. One that only adapts a bound is not among them."""
        return [step.label.mechanism for step in self._uses_behind(self._result)]

    def check(self, doubt: str = "") -> None:
        """Raises a `ValueError` with the reason, unless the mechanisms cover all that is kept.

        `doubt` opens a reason that the graph gives, which cannot name a factory.
        """
        if self._example_uses:
            return self._check_examples()
        if not self._uses:
            raise no_epsilon(
                f"{doubt}no mechanism takes each client's value, bounds its effect and hides it "
                "with noise. Use DifferentiallyPrivateFactory.gaussian_fixed or "
                ".gaussian_adaptive, alone or inside wrappers that treat each client alone."
            )
        seen: set[Step] = set()
        for path, leaf in self._kept:
            for step in self._steps_behind([leaf], seen):
                if isinstance(step.label, Unaccounted):
                    raise no_epsilon(step.label.reason)
                if step not in self._writes and (leak := _leak(step, leaf, ".".join(path[:3]))):
                    subject = "aggregator" if self._is_aggregator else "algorithm"
                    raise no_epsilon(doubt + leak, subject)
        self._check_noise_is_fresh()
        for use in self._uses:
            # Its event is for one release a round, and later ones would share their noise.
            if use.label.mechanism.counts_visits and self._uses_behind(_keys_of(use)):
                raise no_epsilon(
                    "a mechanism whose noise may be correlated goes on from a state that it "
                    "reached in the same round. Call it once a round, or build one for each call."
                )

    def is_keyed(self) -> bool:
        """Whether each mechanism gets a typed key, which a run's seed or secret key replaces."""
        return all(map(_keys_of, self._example_uses or self._uses))

    def unprotected(self) -> tuple[str, ...]:
        """The names of the measurements that epsilon does not cover, outermost first."""
        others = set(self._releases) - set(self._uses)

        def is_exposed(leaf: Leaf) -> bool:
            if self._example_uses:
                return self._reads_examples(leaf, set())
            steps = self._steps_behind([leaf], set())
            return _is_at(leaf.type, fc.CLIENTS) or any(_gathers(x) or x in others for x in steps)

        measured = sorted(self._measured, key=lambda item: len(item[0]))
        return tuple(dict.fromkeys(_name(path) for path, leaf in measured if is_exposed(leaf)))

    def _check_examples(self) -> None:
        if len(self._example_uses) > 1:
            raise no_epsilon(
                "clients release their examples more than once in a round, which may repeat their "
                "noise. Label all that a client releases in one call.",
                "algorithm",
            )
        seen: set[Step] = set()
        for path, leaf in self._kept:
            if self._reads_examples(leaf, seen):
                raise no_epsilon(
                    f"the clients' examples reach `{'.'.join(path[:3])}` by another way than "
                    "through their noise, or are changed before the step that adds it.",
                    "algorithm",
                )
        self._check_noise_is_fresh()

    def _reads_examples(self, leaf: Leaf, seen: set[Step]) -> bool:
        """Whether it follows from the cohort, other than as the mechanism's own step reads it."""
        pending = [leaf]
        while pending:
            if (leaf := pending.pop()) in self._cohort:
                return True
            if (step := leaf.node) not in seen:
                seen.add(step)
                if step not in self._example_uses:
                    pending += step.inputs
                elif self._cohort.isdisjoint(map(_unlabelled, step.inputs)):
                    pending += _sources(step) - self._cohort
                else:
                    return True
        return False

    def _check_noise_is_fresh(self) -> None:
        keys = [set(map(_unlabelled, _keys_of(use))) for use in self._example_uses or self._uses]
        sources = [_leaves_behind(key) for key in set().union(*keys)]
        changing = set(self._old_state) - set(map(_unlabelled, self._new_state))
        if any(map(changing.isdisjoint, sources)):
            raise no_epsilon(
                "a mechanism gets the same key in every round, so it repeats its noise, which can "
                "be cancelled. Split the key in each round, and keep the mechanism's new state."
            )
        is_shared = any(a & b for a, b in itertools.combinations(keys, 2))
        if is_shared or (len(keys) > 1 and self._start_alike(set().union(*sources))):
            raise no_epsilon(
                "two of its mechanisms or bounds draw the same noise, which can be cancelled: "
                "they have one state, one process or one seed. Build one for each use, with a "
                "seed of its own or none."
            )

    def _start_alike(self, wanted: set[Leaf]) -> bool:
        """Whether two of these leaves are equal keys in the first state."""
        keys = filter(is_key, jax.tree.leaves(self._process.initialize()))
        words = [
            jax.device_get(jax.random.key_data(key)).tobytes()
            for leaf, key in zip(filter(_is_key, self._old_state), keys, strict=True)
            if leaf in wanted and isinstance(key, jax.Array)
        ]
        return len(set(words)) < len(words)

    def _uses_behind(self, leaves: Iterable[Leaf]) -> list[Step]:
        found = set(self._steps_behind(leaves, set()))
        return [step for step in self._releases if step in found]

    def _steps_behind(self, leaves: Iterable[Leaf], seen: set[Step]) -> Iterator[Step]:
        """The steps that the leaves follow from, but for those seen and those inside mechanisms."""
        pending = list(leaves)
        while pending:
            leaf = pending.pop()
            step = self._released_by.get(leaf, leaf.node)
            if step not in seen:
                seen.add(step)
                yield step
                for source in _entries(step) if step in self._releases else [step]:
                    pending += source.inputs


def no_epsilon(reason: str, subject: str = "aggregator") -> ValueError:
    return ValueError(f"No epsilon holds for this {subject}: {reason}")


def holds_mechanism(process: fc.AggregationProcess) -> bool:
    return any(isinstance(step.label, Release) for step in process.next.graph.nodes)


def _local_tables(graph: Any, size: int) -> list[Leaf]:
    """The new state's leaves that only a local scatter writes, and only gathers read.

    The state is the first `size` leaves of the graph's inputs and outputs. If one column of a
    scatter is exposed, none of its columns counts.
    """
    readers: dict[Leaf, list[Step]] = collections.defaultdict(list)
    for step in graph.nodes:
        for leaf in step.inputs:
            readers[leaf].append(step)
    given = collections.Counter(graph.outputs)
    successors = dict(zip(graph.inputs[:size], graph.outputs[:size], strict=True))

    def is_hidden(scatter: Step, old: Leaf, new: Leaf) -> bool:
        is_carried = successors.get(old) is new and given[new] == 1 and not given[old]
        others = [step for step in readers[old] if step is not scatter]
        # A gather first moves the table to the clients, in a step of the same name.
        is_gathered = all(step.name == "federated_gather" for step in others)
        return is_carried and is_gathered and not readers[new]

    return [
        leaf
        for step in graph.nodes
        if step.name == "federated_scatter" and step.inputs[-1].node.name == "federated_keep"
        if all(map(is_hidden, itertools.repeat(step), step.inputs, step.outputs))
        for leaf in step.outputs
    ]


def _leak(step: Step, kept: Leaf, name: str) -> str | None:
    """How a step outside all mechanisms exposes clients, if a leaf that is kept follows it."""
    if step.name == "federated_scatter" or _is_at(kept.type, fc.CLIENTS):
        return (
            f"`{name}` keeps each client's values without noise, and carries them into later "
            "rounds."
        )
    if _gathers(step):
        return (
            f"a `{step.name}` outside the aggregator's mechanism brings what clients send into "
            f"`{name}`, around the noise or by way of other clients' values. Send it through the "
            "mechanism, and treat each client alone before that."
        )
    return None


def _entries(release: Step) -> set[Step]:
    """The steps at which this use of a mechanism got its state and its values."""
    entries: set[Step] = set()
    seen, pending = set(), {release}
    while pending:
        seen |= pending
        entries |= {step for step in pending if Entry(release.label) == step.label}
        pending = {leaf.node for step in pending - entries for leaf in step.inputs} - seen
    return entries


def _keys_of(use: Step) -> set[Leaf]:
    """The typed keys that this use of a mechanism is given."""
    if isinstance(use.label, Release):
        return {leaf for entry in _entries(use) for leaf in entry.inputs if _is_key(leaf)}
    return set(filter(_is_key, _sources(use)))


def _sources(label: Step) -> set[Leaf]:
    """What the steps read whose results have this label."""
    return {_unlabelled(x) for leaf in label.inputs for x in _unlabelled(leaf).node.inputs}


def _unlabelled(leaf: Leaf) -> Leaf:
    while leaf.node.label is not None:
        leaf = leaf.node.inputs[leaf.node.outputs.index(leaf)]
    return leaf


def _leaves_behind(leaf: Leaf) -> set[Leaf]:
    """The leaf, and all that it follows from."""
    seen, pending = set(), {leaf}
    while pending:
        seen |= pending
        steps = {leaf.node for leaf in pending}
        pending = {_unlabelled(leaf) for step in steps for leaf in step.inputs} - seen
    return seen


def _gathers(step: Step) -> bool:
    signature = step.type_signature
    return _is_at(signature.parameter, fc.CLIENTS) and _is_at(signature.result, fc.SERVER)


def _is_at(type_: fc.Type | None, placement: Any) -> bool:
    if isinstance(type_, fc.StructType):
        return any(_is_at(field, placement) for field in type_)
    return isinstance(type_, fc.FederatedType) and type_.placement is placement


def _is_key(leaf: Leaf) -> bool:
    return isinstance(leaf.type, fc.FederatedType) and is_key(leaf.type.member)


def _paths(type_: fc.Type, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The fields that lead to each leaf, by name or position."""
    if isinstance(type_, fc.FederatedType):
        yield from _paths(type_.member, path)
    elif isinstance(type_, fc.StructType):
        for i, (name, field) in enumerate(zip(type_.names, type_, strict=True)):
            yield from _paths(field, (*path, name or str(i)))
    else:
        yield path


def _name(path: tuple[str, ...]) -> str:
    return next((name for name in reversed(path) if not name.isdigit()), "metrics")
