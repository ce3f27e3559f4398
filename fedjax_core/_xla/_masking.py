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
from ._rows import REDUCTIONS, Edit, Edits, RowAnalysis, own_rows_column, row_axis
from ._symbols import Symbols, refusing_open_questions

# `with short_batches(counts):` promises that a short batch has one of these numbers of real rows.
# It is a JAX context, because it has to be a part of jit's cache key.
short_batches = jax.make_user_context(None)

# Beyond so many sizes, one trace with a symbolic size is tried in place of a trace for each.
_FEW_SIZES = 8


class _Plan(NamedTuple):
    """How to run a function on a padded batch."""

    apart: list[int]  # For these numbers of real rows, it is compiled on the short batch itself.
    masked: "_Masked | None"  # For any other. `None` calls the function as it is.


def without_padding(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any, Array], Any]:
    """Turns `function(shared, rows)` into a function of `(shared, rows, mask)`.

    `rows` are arrays with the batch on their first axis, whose real rows come first. The result
    is that of `function` on the real rows alone, with any values in the padding's places.

    A function that treats each row alone is called as it is. Sums and means across the batch, of
    which BatchNorm is made, are masked. Python can do anything with a batch's size, so either way
    is proved right for every size. Where that fails, the function is compiled on the short batch.

    The proof usually takes four traces, one of them with a symbolic batch size. A function that
    needs the size as a Python number, as `len(x)` does, is traced for every size. One that catches
    the error of a symbolic size, or tests `type(n) is int`, can hide a branch from the proof.

    Noise, as in dropout, equals that of the short batch if the rows are on its first axis.
    Otherwise it has the same distribution.
    """
    plans: dict[Hashable, _Plan] = {}

    def unpadded(shared: Any, rows: Any, mask: Array) -> Any:
        size, promised = len(mask), short_batches.value
        counts = tuple(n for n in range(1, size) if promised is None or n in promised)
        if not counts or (not isinstance(mask, jax.core.Tracer) and mask.all()):
            return function(shared, rows)
        traces = _Traces(function, shared, rows, size, with_rules=True)
        # Two fresh traces tell whether a helper of the function has been redefined since.
        key = counts, traces.at(size), traces.at(counts[0])
        if key not in plans:
            plans[key] = _plan(traces, counts)
        apart, masked = plans[key]

        def padded() -> Any:
            if masked is None:
                return function(shared, rows)
            return traces.full.unflatten(masked.run(mask, *jax.tree.leaves((shared, rows))))

        def short(count: int) -> Any:
            result = function(shared, jax.tree.map(lambda x: jnp.asarray(x)[:count], rows))
            return _grown(result, traces.full.results, count)

        if not apart:
            return padded()
        branch = np.zeros(size + 1, np.int32)
        branch[apart] = 1 + np.arange(len(apart))
        shorts = [functools.partial(short, count) for count in apart]
        return lax.switch(jnp.asarray(branch)[mask.sum()], [padded, *shorts])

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
    traces = _Traces(function, shared, rows, size, with_rules=False)
    jaxpr = traces.full.closed.jaxpr
    reads_mask = inputs_reaching(jaxpr, (), outputs=jaxpr.outvars)[-1]
    # A loss that takes only one batch size has no short batch to differ from.
    if reads_mask or traces.at(traces.neighbour) is None:
        return
    try:
        if not RowAnalysis().edits(traces.template()):
            return
        reason = "it sums, counts or indexes them"
    except Unmaskable as error:
        reason = str(error)
    _warn(
        f"The model's loss mixes the rows of a batch ({reason}), but never reads its `mask`, so a "
        "short batch's padding is a part of the result. Leave out the rows whose mask is false, or "
        "use learning.classifier or an adapter, which do that for you."
    )


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)


class _Traces:
    """A function's traces at any batch size. Each is made when it is first needed."""

    def __init__(
        self, function: Callable[..., Any], shared: Any, rows: Any, size: int, with_rules: bool
    ) -> None:
        self._function, self._shared, self._rows = function, shared, rows
        self._size, self._with_rules = size, with_rules
        self._listings: dict[int, Listing | None] = {}
        self.full = trace(function, shared, rows)
        self.errors: dict[int, Exception] = {}
        # The size to compare with is never 1, for which JAX writes many operations differently.
        self.neighbour = size - 1 if size > 2 else size + 1

    def at(self, count: int) -> Listing | None:
        """`None` if the function raises an error for so many rows."""
        if count not in self._listings:
            try:
                traced = self.full if count == self._size else self._trace(count)
            except Exception as error:
                self._listings[count], self.errors[count] = None, error
            else:
                self._listings[count] = listing_of(traced.closed, self._with_rules)
        return self._listings[count]

    def template(self) -> Listing:
        sizes = self._size, self.neighbour
        return template_of(self.at(sizes[0]), self.at(sizes[1]), sizes)

    def holds_for_any_size(self, masked: "_Masked | None") -> bool:
        """Whether one trace with a symbolic size shows that all sizes can be run in this way."""
        symbols = Symbols()
        size = symbols.fresh()
        try:
            with refusing_open_questions(symbols):
                general = listing_of(self._trace(size).closed, self._with_rules, size)
            # JAX indexes in another way for a symbol, so only a masked function must keep its form.
            if masked is None:
                return not RowAnalysis().edits(general)
            return same_meaning(general, masked.template)
        except Exception:  # The function asked something about the size, if only by `len(x)`.
            return False

    def _trace(self, count: Any) -> Traced:
        def resized(x: Array) -> Any:
            return jax.typeof(x).update(shape=(count, *x.shape[1:]))

        return trace(self._function, self._shared, jax.tree.map(resized, self._rows))


def _plan(traces: _Traces, counts: Sequence[int]) -> _Plan:
    try:
        template, analysis = traces.template(), RowAnalysis()
        edits = analysis.edits(template)
    except Unmaskable as reason:
        if apart := list(_accepted(traces, counts)):
            _warn(
                f"The model's rows depend on each other: {reason}. To keep a short batch's padding "
                "out, it is compiled for each batch size, which is slow."
            )
        return _Plan(apart, None)
    masked = _Masked(template, edits, analysis) if edits else None
    if len(counts) > _FEW_SIZES and traces.holds_for_any_size(masked):
        counts = [n for n in counts if n == 1]  # JAX itself tells this size apart, in `squeeze`.
    listings = _accepted(traces, counts)
    apart = [n for n in listings if not same_meaning(predicted(template, n), listings[n])]
    return _Plan(apart, masked)


def _accepted(traces: _Traces, counts: Sequence[int]) -> dict[int, Listing]:
    """The listings for those of these batch sizes that the function takes."""
    listings = {n: listing for n in counts if (listing := traces.at(n)) is not None}
    if refused := [n for n in counts if n not in listings]:
        _warn(
            f"The model takes full batches, but not of every size. For {refused[-1]} rows "
            f"it raises {traces.errors[refused[-1]]!r:.200}. If it computes anything across the "
            "batch, the padding of such a batch may be a part of that."
        )
    return listings


def _grown(result: Any, like: Any, count: int) -> Any:
    """A short batch's result, padded to the shapes of a full one's."""
    trees: list[Any] = [jax.tree.structure(x) for x in (result, like)]
    if trees[0] != trees[1]:
        raise ValueError(
            f"The model's results must have one structure at every batch size, but for {count} "
            f"rows it is {trees[0]}, and not {trees[1]}."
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
            if isinstance(value.source, Constant):
                return self._repeat_last_row(value.source.value, value, mask)
            return values[value.source]

        for position, step in enumerate(self.template.steps):
            operands = list(map(read, step.operands))
            if (column := own_rows_column(step)) is not None:
                operands[1] = self._with_own_rows(operands[1], step.operands[1], mask, column)
            if position in self.edits:
                results = self._run_edited(step, self.edits[position], mask, operands)
            else:
                results = bind(step.origin.equation, *operands)
            # Padding that numbers itself as the last real row stays finite in
            # `1 / (n - arange(n))`, and so out of the gradient.
            if step.name in ("iota", "slice") and all(row_axis(x) is None for x in step.operands):
                results = [self._repeat_last_row(results[0], step.results[0], mask)]
            values.update(zip((x.source for x in step.results), results, strict=True))
        return list(map(read, self.template.outputs))

    def _run_edited(self, step: Step, edit: Edit, mask: Array, operands: list[Any]) -> list[Any]:
        equation = step.origin.equation
        bodies = [_Masked(*x, self.analysis) for x in zip(step.bodies, edit.inner, strict=True)]
        if step.name == "remat2":
            return jax.checkpoint(bodies[0].run, policy=equation.params["policy"])(mask, *operands)
        if step.name == "scan" and edit.inner[0]:
            return _scan(step, functools.partial(bodies[0].run, mask), operands)
        if step.name == "custom_vjp_call" and len(bodies) == 2:
            return self._run_with_rule(step, bodies[0], bodies[1], mask, operands)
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
        types: list[Any] = [x.aval for x in equation.outvars]

        def forward(mask: Array, *given: Any) -> Any:
            zeros = map(jnp.zeros_like, filter(is_inexact, types))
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
        is_past &= np.broadcast_to(is_row, is_past.shape)
        indices = jnp.where(is_past, x.shape[axis], indices)
        equation = step.origin.equation
        promises = {"unique_indices": False, "indices_are_sorted": False}
        return bind(equation.replace(params=equation.params | promises), x, indices)

    def _with_own_rows(self, indices: Array, like: Value, mask: Array, column: int) -> Array:
        """A scatter's indices with the padding's true numbers, so that it spares the last row."""
        axis = row_axis(like) or 0
        rows = self._row_numbers(like.shape[axis], len(mask)).astype(indices.dtype)
        own = lax.broadcast_in_dim(rows, indices.shape[:-1], (axis,))
        return jnp.asarray(indices).at[..., column].set(own)

    def _row_numbers(self, length: Count, size: int) -> np.ndarray:
        """The row that each position on an axis of this length belongs to, in a full batch."""
        return np.arange(length.slope * size) // self.analysis.stride(length) % size

    def _filled(self, x: Array, like: Value, mask: Array, neutral: str) -> Array:
        """`x`, with a neutral value in the padding."""
        if (axis := row_axis(like)) is None:
            return x
        if x.shape[axis] != len(mask):
            mask = mask[self._row_numbers(like.shape[axis], len(mask))]
        lowest, highest = _limits(x.dtype)
        fill = {"zero": 0, "one": 1, "lowest": lowest, "highest": highest}[neutral]
        return lax.select(lax.broadcast_in_dim(mask, x.shape, (axis,)), x, jnp.full_like(x, fill))

    def _repeat_last_row(self, x: Array, like: Value, mask: Array) -> Array:
        """`x`, with copies of the last real row in the padding."""
        if (axis := row_axis(like)) is None:
            return x
        length = like.shape[axis]
        beyond = jnp.maximum(self._row_numbers(length, len(mask)) - (mask.sum() - 1), 0)
        positions = np.arange(x.shape[axis]) - beyond * self.analysis.stride(length)
        return jnp.take(x, positions, axis, mode="clip")


def _scan(step: Step, run_body: Callable[..., list[Any]], operands: list[Any]) -> list[Any]:
    """A `scan` with another body. What it slices or stacks has one more axis than in the body."""

    def count_whole(outer: Sequence[Value], inner: Sequence[Value]) -> int:
        return sum(len(a.shape) == len(b.shape) for a, b in zip(outer, inner, strict=True))

    whole = count_whole(step.operands, step.bodies[0].inputs)
    carried = count_whole(step.results, step.bodies[0].outputs)

    def body(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run_body(*operands[: whole - carried], *carry, *slices)
        return results[:carried], results[carried:]

    options = {name: step.params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(body, operands[whole - carried : whole], operands[whole:], **options)
    return [*carry, *stacked]


def _limits(dtype: Any) -> tuple[Any, Any]:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return (False, True) if dtype == np.bool_ else (-np.inf, np.inf)
