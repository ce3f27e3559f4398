"""The loop over clients: chunks by `vmap`, devices by `shard_map`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from .._language._nodes import Fold
from .._values._loops import counted_loop
from .._xla._lane_convolutions import rewrite_for_lanes
from ._accumulators import AXIS, Accumulator, Stack, accumulator_for, merge_devices
from ._assignment import assign
from ._meshes import without_meshes
from ._ragged import with_narrowing
from ._schedule import Schedule, bytes_of


class Work(NamedTuple):
    """A stage's work for the client in one slot, and what to do with its results."""

    jaxpr: Any  # From a slot to the flat leaves of `tree`.
    tree: Any  # A list of leaves for each fold, then the list of arrays to stack.
    folds: list[Fold]
    kept: list[jax.ShapeDtypeStruct]
    costs: Array | None  # Each slot's share of the time, if the work is ragged.

    def lane_bytes(self) -> int:
        totals = (x for fold in self.folds for x in fold.zero)
        return bytes_of(self.jaxpr.jaxpr) + sum(x.size * x.dtype.itemsize for x in totals)

    def run(self, slots: Array, narrower: list[int]) -> list[list[Any]]:
        """The results of a chunk, whose ragged loops go on at `narrower` widths as lanes end."""
        jaxpr = with_narrowing(self.jaxpr.jaxpr, narrower) if narrower else self.jaxpr.jaxpr
        for_slot = functools.partial(jax.core.eval_jaxpr, jaxpr, self.jaxpr.consts)
        if len(slots) > 1:
            return self.tree.unflatten(jax.vmap(for_slot)(slots))
        # `vmap` would turn each ragged loop's exit test into a select over its whole carry.
        return self.tree.unflatten([jnp.asarray(x)[None] for x in for_slot(slots[0])])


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
        work = work._replace(jaxpr=rewrite_for_lanes(work.jaxpr))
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
    closed, shapes = jax.make_jaxpr(function, axis_env=[(AXIS, mesh.size)], return_shape=True)()
    everywhere = PartitionSpec()
    # With checking on, a client's gradient of broadcast weights would be summed over devices.
    results = jax.shard_map(
        functools.partial(jax.core.eval_jaxpr, without_meshes(closed)),
        mesh=mesh,
        in_specs=everywhere,
        out_specs=everywhere,
        check_vma=False,
    )(list(closed.consts))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
