"""Runs a function of a padded batch as if the batch held only its real rows."""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._jaxprs import Traced, bind, inputs_reaching, trace
from ._listings import (
    Constant,
    Count,
    Listing,
    Step,
    Unmaskable,
    Value,
    differentiable,
    is_inexact,
    listing_of,
    predicted,
    same_meaning,
    template_of,
)
from ._rows import REDUCTIONS, Edit, Edits, RowAnalysis, row_axis

# `with short_batches(counts):` promises that a short batch has one of these numbers of real rows.
# It is a JAX context, because it has to be a part of jit's cache key.
short_batches = jax.make_user_context(None)


class _Plan(NamedTuple):
    """How to run a function on a padded batch."""

    apart: list[int]  # For these numbers of real rows, it is compiled on the short batch itself.
    masked: "_Masked | None"  # For any other. `None` calls the function as it is.


def without_padding(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any, Array], Any]:
    """Turns `function(shared, rows)` into a function of `(shared, rows, mask)`.

    `rows` are arrays with the batch on their first axis, whose real rows come first. The result
    is that of `function` on the real rows alone, with any values in the padding's places.

    A function that treats each row alone is called as it is. Sums and means across the batch, of
    which BatchNorm is made, are masked. Python can do anything with a batch's size, so the
    function is traced at every size, and compiled apart for those at which it does something else.
    """
    plans: dict[Hashable, _Plan] = {}

    def unpadded(shared: Any, rows: Any, mask: Array) -> Any:
        size, promised = len(mask), short_batches.value
        counts = tuple(n for n in range(1, size) if promised is None or n in promised)
        if not counts:
            return function(shared, rows)
        full = trace(function, shared, rows)

        @functools.cache
        def listed(count: int) -> Listing | Exception:
            try:
                traced = full if count == size else _trace_at(function, shared, rows, count)
            except Exception as error:
                return error
            return listing_of(traced.closed, with_rules=True)

        # Two fresh traces tell whether a helper of the function has been redefined since.
        key = (
            counts,
            *(x if isinstance(x, Listing) else None for x in map(listed, (size, counts[0]))),
        )
        if key not in plans:
            plans[key] = _plan(listed, size, counts)
        apart, masked = plans[key]

        def padded() -> Any:
            if masked is None:
                return function(shared, rows)
            return full.unflatten(masked.run(mask, *jax.tree.leaves((shared, rows))))

        def short(count: int) -> Any:
            result = function(shared, jax.tree.map(lambda x: x[:count], rows))
            return _grown(result, full.results, count)

        if not apart:
            return padded()
        branch = np.zeros(size + 1, np.int32)
        branch[apart] = 1 + np.arange(len(apart))
        branches = [padded, *(functools.partial(short, count) for count in apart)]
        return lax.switch(jnp.asarray(branch)[mask.sum()], branches)

    return unpadded


def warn_of_unmasked_rows(
    loss: Callable[..., Any], weights: Any, batch: Any, mask: Array, key: Any
) -> None:
    """Warns if `loss(weights, batch, mask, key)` mixes the rows and never reads the mask."""

    def function(shared: Any, rows: Any) -> Any:
        return loss(shared[0], *rows, shared[1])

    shared, rows, size = (weights, key), (batch, mask), mask.shape[0]
    if jax.export.is_symbolic_dim(size) or size == 1:
        return
    full = trace(function, shared, rows).closed
    if inputs_reaching(full.jaxpr, (), outputs=full.jaxpr.outvars)[-1]:
        return
    try:
        other = _trace_at(function, shared, rows, _neighbour(size)).closed
    except Exception:  # It takes one batch size only, so there is no short batch to differ from.
        return
    try:
        listings = listing_of(full, with_rules=False), listing_of(other, with_rules=False)
        if not RowAnalysis().edits(template_of(*listings, (size, _neighbour(size)))):
            return
        reason = "it sums over the rows, counts them or indexes them"
    except Unmaskable as error:
        reason = str(error)
    _warn(
        f"The model's loss mixes the rows of a batch ({reason}), but never reads its `mask`, so a "
        "short batch's padding is a part of the result. Leave out the rows whose mask is false, or "
        "use learning.classifier or an adapter, which do that for you."
    )


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def _trace_at(function: Callable[[Any, Any], Any], shared: Any, rows: Any, size: int) -> Traced:
    resized = jax.tree.map(lambda x: jax.typeof(x).update(shape=(size, *x.shape[1:])), rows)
    return trace(function, shared, resized)


def _neighbour(size: int) -> int:
    """A size to compare with. It is never 1, for which JAX writes many operations differently."""
    return size - 1 if size > 2 else size + 1


def _plan(listed: Callable[[int], Any], size: int, counts: Sequence[int]) -> _Plan:
    if failed := [n for n in counts if isinstance(listed(n), Exception)]:
        _warn(
            f"The model takes batches of {size}, but not of every size ({failed[-1]} rows: "
            f"{listed(failed[-1])!r:.200}). If it computes anything across the batch, the padding "
            "of such a batch may be a part of that."
        )
    counts = [n for n in counts if n not in failed]
    try:
        template = template_of(listed(size), listed(_neighbour(size)), (size, _neighbour(size)))
        analysis = RowAnalysis()
        edits = analysis.edits(template)
    except Unmaskable as reason:
        if counts:
            _warn(
                f"The model's rows depend on each other: {reason}. To keep a short batch's padding "
                "out, it is compiled for each batch size, which is slow."
            )
        return _Plan(counts, None)
    apart = [n for n in counts if not same_meaning(predicted(template, n), listed(n))]
    return _Plan(apart, _Masked(template, edits, analysis) if edits else None)


def _grown(result: Any, like: Any, count: int) -> Any:
    """A short batch's result, padded to the shapes of a full one's."""
    if jax.tree.structure(result) != jax.tree.structure(like):
        raise ValueError(
            f"The model's results must have one structure at every batch size, but for {count} "
            f"rows it is {jax.tree.structure(result)}, and not {jax.tree.structure(like)}."
        )

    def grow(x: Array, like: Any) -> Array:
        x = x if jnp.ndim(x) == like.ndim else jnp.reshape(x, (-1, *like.shape[1:]))
        missing = [(0, full - size) for size, full in zip(jnp.shape(x), like.shape, strict=True)]
        return jnp.pad(x, missing, mode="edge") if jnp.shape(x) != like.shape else x

    return jax.tree.map(grow, result, like)


class _Masked(NamedTuple):
    """A template, with the edits that keep the padding out."""

    template: Listing
    edits: Edits
    analysis: RowAnalysis

    def run(self, mask: Array, *arguments: Any) -> list[Any]:
        values = dict(zip((x.source for x in self.template.inputs), arguments, strict=True))

        def read(value: Value) -> Any:
            if isinstance(value.source, Count):
                return value.source.at(mask.sum()).astype(value.dtype)
            return (
                value.source.value if isinstance(value.source, Constant) else values[value.source]
            )

        for position, step in enumerate(self.template.steps):
            operands = list(map(read, step.operands))
            if position in self.edits:
                results = self._run_edited(step, self.edits[position], mask, operands)
            else:
                results = bind(step.origin.equation, *operands)
            values.update(zip((x.source for x in step.results), results, strict=True))
        return list(map(read, self.template.outputs))

    def _run_edited(self, step: Step, edit: Edit, mask: Array, operands: list[Any]) -> list[Any]:
        equation = step.origin.equation
        bodies = [_Masked(*x, self.analysis) for x in zip(step.bodies, edit.inner, strict=True)]
        if step.name == "remat2":
            return jax.checkpoint(bodies[0].run, policy=equation.params["policy"])(mask, *operands)
        if step.name == "custom_vjp_call" and len(bodies) == 2:
            return self._run_with_rule(step, *bodies, mask, operands)
        if step.name == "gather" and edit.axes:
            return self._gather(step, edit.axes[0], mask, *operands)
        for i in edit.axes:
            operands[i] = self._filled(operands[i], step.operands[i], mask, REDUCTIONS[step.name])
        return bind(equation, *operands)

    def _run_with_rule(
        self, step: Step, call: "_Masked", rule: "_Masked", mask: Array, operands: list[Any]
    ) -> list[Any]:
        """A `custom_vjp` whose backward rule neither reads the padding nor gives it a gradient."""
        equation, count = step.origin.equation, len(step.results)
        captured = operands[: equation.params["num_consts"]]

        def forward(mask: Array, *given: Any) -> Any:
            zeros = [jnp.zeros_like(x.aval) for x in equation.outvars if is_inexact(x.aval)]
            return rule.run(mask, *captured, *given, *zeros)[:count], (mask, given)

        def backward(saved: Any, cotangents: list[Any]) -> Any:
            mask, given = saved
            pulled = rule.run(mask, *captured, *given, *filter(is_inexact, cotangents))[count:]
            masked = {
                i: self._filled(x, step.operands[i], mask, "zero")
                for i, x in zip(differentiable(equation), pulled, strict=True)
            }
            return None, *map(masked.get, range(len(captured), len(operands)))

        function = jax.custom_vjp(lambda mask, *given: call.run(mask, *captured, *given))
        function.defvjp(forward, backward)
        return function(mask, *operands[len(captured) :])

    def _gather(self, step: Step, axis: int, mask: Array, x: Array, indices: Array) -> list[Array]:
        """An index past the real rows is out of bounds. If it is clipped, it reads the last one."""
        x, indices = map(self._repeat_last_row, (x, indices), step.operands, (mask, mask))
        indices = indices.astype(jnp.promote_types(indices.dtype, jnp.int32))
        is_row = np.equal(step.params["dimension_numbers"].start_index_map, axis)
        is_past = indices >= step.operands[0].shape[axis].at(mask.sum())
        indices = jnp.where(
            is_past & np.broadcast_to(is_row, is_past.shape), x.shape[axis], indices
        )
        equation = step.origin.equation
        promises = {"unique_indices": False, "indices_are_sorted": False}
        return bind(equation.replace(params=equation.params | promises), x, indices)

    def _filled(self, x: Array, like: Value, mask: Array, neutral: str) -> Array:
        """`x`, with a neutral value in the padding."""
        if (axis := row_axis(like)) is None:
            return x
        if x.shape[axis] != len(mask):
            mask = mask[
                np.arange(x.shape[axis]) // self.analysis.stride(like.shape[axis]) % len(mask)
            ]
        lowest, highest = _limits(x.dtype)
        fill = {"zero": 0, "one": 1, "lowest": lowest, "highest": highest}[neutral]
        return lax.select(lax.broadcast_in_dim(mask, x.shape, (axis,)), x, jnp.full_like(x, fill))

    def _repeat_last_row(self, x: Array, like: Value, mask: Array) -> Array:
        """`x`, with copies of the last real row in the padding."""
        if (axis := row_axis(like)) is None:
            return x
        positions, stride = np.arange(x.shape[axis]), self.analysis.stride(like.shape[axis])
        beyond = jnp.maximum(positions // stride % len(mask) - (mask.sum() - 1), 0)
        return jnp.take(x, positions - beyond * stride, axis, mode="clip")


def _limits(dtype: Any) -> tuple[Any, Any]:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return (False, True) if dtype == np.bool_ else (-np.inf, np.inf)
