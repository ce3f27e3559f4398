"""The loop over clients: chunks by `vmap`, devices by `shard_map`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from .._language._nodes import Fold
from .._xla._jaxprs import Traced, bytes_of, trace, without_meshes
from .._xla._lane_convolutions import rewrite_for_lanes
from .._xla._loops import counted_loop, with_narrowing
from ._accumulators import AXIS, Accumulator, Stack, accumulator_for, merge_devices
from ._assignment import assign
from ._schedule import Schedule


class Work(NamedTuple):
    """A stage's work for the client in one slot, and what to do with its results."""

    # From a slot to a list of leaves for each fold, and then the list of arrays to stack.
    for_slot: Traced
    folds: list[Fold]
    costs: Array | None  # Each slot's share of the time, if the work is ragged.

    @property
    def kept(self) -> list[jax.ShapeDtypeStruct]:
        return self.for_slot.results[-1]

    def lane_bytes(self) -> int:
        totals = (x for fold in self.folds for x in fold.zero)
        return bytes_of(self.for_slot) + sum(x.size * x.dtype.itemsize for x in totals)

    def run(self, slots: Array, narrower: list[int]) -> list[list[Any]]:
        """The results of a chunk, whose ragged loops go on at `narrower` widths as lanes end."""
        for_slot = self.for_slot
        if narrower:
            for_slot = for_slot.rewritten(lambda jaxpr: with_narrowing(jaxpr, narrower))
        if len(slots) > 1:
            return jax.vmap(lambda slot: for_slot(slot))(slots)
        # `vmap` would turn each ragged loop's exit test into a select over its whole carry.
        return jax.tree.map(lambda x: jnp.asarray(x)[None], for_slot(slots[0]))


def run_clients(
    work: Work, capacity: int, mask: Any, own: Any, schedule: Schedule
) -> tuple[list[list[Any]], int]:
    """Each fold's total over the real clients, then the stacked arrays; and the chunks' width.

    If this process has the rows of only some slots, `own` marks them.
    """
    if capacity == 0:
        empty = [jnp.zeros((0, *x.shape), x.dtype) for x in work.kept]
        return [*(fold.zero for fold in work.folds), empty], 0
    in_order = any(fold.merge is None for fold in work.folds)
    devices = 1 if in_order else len(schedule.devices)
    per_device = -(-capacity // devices)
    lane_bytes = work.lane_bytes()
    width = min(schedule.width(lane_bytes, work.costs is not None, per_device), capacity)
    narrower = schedule.narrower(width, lane_bytes)
    if width > 1 and schedule.devices[0].platform == "gpu":
        work = work._replace(for_slot=work.for_slot.rewritten(rewrite_for_lanes))
    sharing = devices
    if own is not None and work.costs is not None:
        mask, sharing = own, len(schedule.local_devices)
    plan = assign(capacity, mask, None if in_order else work.costs, width, sharing)
    parts: list[Accumulator] = [accumulator_for(f, width, plan.max_trips) for f in work.folds]
    parts.append(Stack(work.kept, capacity))

    def on_device() -> list[list[Any]]:
        device = jax.lax.axis_index(AXIS) if sharing > 1 else 0
        device = device % sharing if sharing < devices else device

        def step(trip: Array, states: list[Any]) -> list[Any]:
            slots, live = plan.lanes(device, trip)
            results = work.run(slots, narrower)
            return [
                part.add(state, leaves, slots, live)
                for part, state, leaves in zip(parts, states, results, strict=True)
            ]

        # A dense loop can afford static trips, so `grad` works on it without being asked for.
        style = "static" if schedule.differentiable or work.costs is None else "dynamic"
        start = [part.start() for part in parts]
        if plan.is_static:
            states = jax.lax.fori_loop(0, plan.max_trips, lambda i, s: step(jnp.int32(i), s), start)
        else:
            states = counted_loop(plan.trips(device), plan.max_trips, step, start, style)
        return merge_devices(parts, states, devices)

    return on_device() if devices == 1 else _on_each_device(on_device, schedule.mesh), width


def _on_each_device(function: Callable[[], Any], mesh: Mesh) -> Any:
    """Runs `function` on all devices, which each get all that it captured."""
    traced = trace(function, axis_env=[(AXIS, mesh.size)]).rewritten(without_meshes)
    everywhere = PartitionSpec()
    # With checking on, a client's gradient of broadcast weights would be summed over devices.
    on_each = jax.shard_map(
        traced.flat, mesh=mesh, in_specs=everywhere, out_specs=everywhere, check_vma=False
    )
    return traced.unflatten(on_each(traced.captured))
