"""Finds where a function mixes the rows of a batch.

The function is traced for three batch sizes. An axis whose length differs between the traces runs
over rows, and a literal that differs is a count of rows, such as the divisor of a mean.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

# An axis of these can be masked, with the value that leaves the result as it is.
REDUCTIONS = {
    **dict.fromkeys(["reduce_sum", "psum", "reduce_or", "dot_general"], "zero"),
    **dict.fromkeys(["reduce_prod", "reduce_and"], "one"),
    **dict.fromkeys(["reduce_max", "pmax"], "lowest"),
    **dict.fromkeys(["reduce_min", "pmin"], "highest"),
}
CALLS = ("jit", "closed_call", "remat2", "checkpoint")
# Parameters that only restate a shape, and so may differ between the traces.
_SHAPE_PARAMETERS = ("shape", "new_sizes", "limit_indices", "slice_sizes", "sizes")


class Unmaskable(Exception):
    """The rows are mixed in a way that no mask can undo. The message says where."""


class Edit(NamedTuple):
    """What one equation needs, so that it sees only the real rows."""

    masked_axes: dict[int, int]  # By operand.
    slopes: dict[int, Any]  # By operand: how much that literal grows with each row.
    inner: "dict[int, Edit]"  # For the equations of the function that it calls.


class RowAnalysis:
    """Compares traces of one function, the first of which is the one that runs."""

    def __init__(self, batch_sizes: Sequence[int]) -> None:
        self._sizes = batch_sizes
        # A reshape can merge the rows with other axes. By the merged axis's length: how many
        # neighbouring positions belong to one row.
        self.strides = {batch_sizes[0]: 1}

    def edits(self, jaxprs: Sequence[Any]) -> dict[int, Edit]:
        """By the equation's position. There are none if the function treats each row alone."""
        names = [[equation.primitive for equation in jaxpr.eqns] for jaxpr in jaxprs]
        is_constant = all(
            self._slope(atoms) is None for atoms in zip(*(j.outvars for j in jaxprs), strict=True)
        )
        if not is_constant or any(other != names[0] for other in names):
            raise Unmaskable("its steps depend on the batch size")
        check_constants([getattr(jaxpr, "consts", ()) for jaxpr in jaxprs])
        found = map(self._edit, zip(*(jaxpr.eqns for jaxpr in jaxprs), strict=True))
        return {position: edit for position, edit in enumerate(found) if any(edit)}

    def _edit(self, equations: Sequence[Any]) -> Edit:
        equation, name = equations[0], equations[0].primitive.name
        operands = list(zip(*(e.invars for e in equations), strict=True))
        results = list(zip(*(e.outvars for e in equations), strict=True))
        inputs, outputs = ([self._row_axis(x, name) for x in xs] for xs in (operands, results))
        slopes = {i: s for i, x in enumerate(operands) if (s := self._slope(x)) is not None}
        called = list(zip(*(jaxprs_in_params(e.params) for e in equations), strict=True))
        if name in CALLS:
            check_constants([getattr(callee(e), "consts", ()) for e in equations])
            return Edit({}, slopes, self.edits(called[0]))
        if any(map(self.edits, called)) or not _same_parameters(equations):
            raise Unmaskable(f"it uses the whole batch in a `{name}`")
        mixed = {
            i: axis
            for i, axis in enumerate(inputs)
            if axis is not None and axis in _mixed_axes(equation, i)
        }
        if name == "gather" and mixed and operands[0][0].aval.shape[mixed[0]] == self._sizes[0]:
            # As in `logits[arange(n), y]`. Its indices are those of the short batch, so real rows.
            mixed = {}
        has_rows = any(axis is not None for axis in inputs)
        loses_rows = has_rows and None in outputs and name not in ("scan", "while", "cond")
        if mixed and name in REDUCTIONS:
            if any(equation.invars[i].aval.shape[a] not in self.strides for i, a in mixed.items()):
                raise Unmaskable(f"it takes a `{name}` over an axis that follows the batch size")
            return Edit(mixed, slopes, {})
        # A call with rules of its own was looked into above.
        if mixed or (loses_rows and not called):
            raise Unmaskable(f"it applies `{name}` along the batch")
        if name == "reshape" and has_rows:
            self._follow_reshape(equation, inputs[0], outputs[0])
        return Edit({}, slopes, {})

    def _row_axis(self, atoms: Sequence[Any], name: str) -> int | None:
        shapes = [getattr(atom.aval, "shape", ()) for atom in atoms]
        if all(shape == shapes[0] for shape in shapes):
            return None
        if len(set(map(len, shapes))) == 1:
            axes = [(i, n) for i, n in enumerate(zip(*shapes, strict=True)) if len(set(n)) > 1]
            axis, lengths = axes[0]
            each = lengths[0] // self._sizes[0]
            if len(axes) == 1 and lengths == tuple(each * size for size in self._sizes):
                return axis
        raise Unmaskable(f"a `{name}` pairs or shifts the rows")

    def _slope(self, atoms: Sequence[Any]) -> Any:
        """`None` unless these are literals that differ."""
        if not any(isinstance(atom, Literal) for atom in atoms):
            return None
        if all(isinstance(atom, Literal) for atom in atoms):
            values = [np.asarray(atom.val) for atom in atoms]
            if all(_equal(value, values[0]) for value in values):
                return None
            if all(value.ndim == 0 and value.dtype.kind in "iuf" for value in values):
                rises = [float(value) - float(values[0]) for value in values[1:]]
                runs = [size - self._sizes[0] for size in self._sizes[1:]]
                slope = rises[0] / runs[0]
                if slope.is_integer() and rises == [slope * run for run in runs]:
                    return int(slope)
        raise Unmaskable("it computes a constant from the batch size")

    def _follow_reshape(self, equation: Any, before: Any, after: Any) -> None:
        old, new = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
        if old[before] not in self.strides:
            return  # An array such as noise, that no reshape of the rows gave.
        span = self.strides[old[before]] * math.prod(old[before + 1 :])
        stride, rest = divmod(span, max(math.prod(new[after + 1 :]), 1))
        fits = stride and not rest and new[after] % (stride * self._sizes[0]) == 0
        is_plain = equation.params["dimensions"] is None
        if not (fits and is_plain) or self.strides.setdefault(new[after], stride) != stride:
            raise Unmaskable("a `reshape` rearranges the rows")


def check_constants(constants: Sequence[Sequence[Any]]) -> None:
    """The arrays that the traces captured are the same, as far as the shorter one goes."""
    if len(set(map(len, constants))) > 1 or not all(
        _equal(same[0], other) for same in zip(*constants, strict=True) for other in same[1:]
    ):
        raise Unmaskable("it builds a NumPy array from the batch size")


def callee(equation: Any) -> Any:
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def _equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    try:
        first, second = np.asarray(first), np.asarray(second)
    except TypeError:  # Tracers and keys.
        return False
    common = tuple(slice(min(pair)) for pair in zip(first.shape, second.shape, strict=False))
    return first.ndim == second.ndim and first[common].tobytes() == second[common].tobytes()


def _same_parameters(equations: Sequence[Any]) -> bool:
    def numbers(equation: Any) -> Iterator[tuple[str, Any]]:
        for name, value in equation.params.items():
            if name not in _SHAPE_PARAMETERS:
                items = value if isinstance(value, tuple) else (value,)
                yield name, [item for item in items if isinstance(item, int | float)]

    return all(dict(numbers(other)) == dict(numbers(equations[0])) for other in equations[1:])


def _mixed_axes(equation: Any, operand: int) -> Sequence[Any]:
    """The operand's axes along which one position can affect another."""
    name, params = equation.primitive.name, equation.params
    rank = equation.invars[operand].aval.ndim
    numbers = params.get("dimension_numbers")
    if name == "dot_general":
        return numbers[0][operand]
    if name == "conv_general_dilated":
        return numbers.rhs_spec if operand else numbers.lhs_spec[1:]
    if name == "gather":
        return () if operand else numbers.start_index_map
    if name.startswith("scatter"):
        return () if operand else numbers.scatter_dims_to_operand_dims
    if name == "fft":
        return range(rank - len(params["fft_lengths"]), rank)
    if name == "tile":
        return [axis for axis, count in enumerate(params["reps"]) if count > 1]
    if name == "pad":
        return [axis for axis, amounts in enumerate(params["padding_config"]) if any(amounts)]
    if "window_dimensions" in params:
        return [axis for axis, size in enumerate(params["window_dimensions"]) if size > 1]
    if name == "stack":  # Its axis is the result's.
        return ()
    for key in ("axes", "axis", "dimension", "dimensions"):
        if (axes := params.get(key)) is not None:
            return axes if isinstance(axes, tuple) else (axes,)
    return ()
