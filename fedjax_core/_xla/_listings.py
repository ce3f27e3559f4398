"""Traces of one function at different batch sizes, in a form in which they can be compared.

A `Listing` is a trace as plain data. Two listings, at neighbouring batch sizes, give a template in
which each number that follows the batch size is a `Count`. The template predicts the listing at
any other size, and `same_meaning` says whether the function really traces to that.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from .._util._trees import is_key
from ._jaxprs import ELEMENTWISE, bind, trace

Shape = tuple[Any, ...]


class Unmaskable(Exception):
    """No mask can make a padded batch equal the short one. The message says why."""


@dataclasses.dataclass(frozen=True)
class Count:
    """A number that is `slope * rows + offset`: an axis's length, or the divisor of a mean."""

    slope: int
    offset: float

    def at(self, rows: Any) -> Any:
        return self.slope * rows + self.offset


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """A literal or a captured array. Two are equal if they hold the same entries."""

    value: Any
    dtype: Any

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, Constant) or self.dtype != other.dtype:
            return False
        return self.value is other.value or (
            self.is_known and other.is_known and self.array.tobytes() == other.array.tobytes()
        )

    def __hash__(self) -> int:
        return hash(self.array.tobytes()) if self.is_known and np.size(self.value) == 1 else 0

    @property
    def is_known(self) -> bool:
        return not isinstance(self.value, jax.core.Tracer) and not is_key(self.value)

    @property
    def array(self) -> np.ndarray:
        return np.asarray(self.value, self.dtype)


class Value(NamedTuple):
    """An operand or a result."""

    source: Any  # The name of an input or a result, a `Constant` or a `Count`.
    shape: Shape
    dtype: Any


@dataclasses.dataclass(frozen=True)
class Origin:
    """The equation that a step was listed from. It plays no part in comparisons."""

    equation: JaxprEqn = dataclasses.field(compare=False)


class Step(NamedTuple):
    """One primitive. A call with a derivative rule of its own has the rule as its second body."""

    name: str
    settings: tuple[tuple[str, Any], ...]
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    bodies: tuple["Listing", ...]
    origin: Origin

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.settings)


class Listing(NamedTuple):
    """A trace without unused steps, in which the calls of jitted functions are written out."""

    inputs: tuple[Value, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Value, ...]


def listing_of(jaxpr: Any, with_rules: bool, rows: Any = None) -> Listing:
    """Lists a jaxpr, and `with_rules` also traces and lists its custom derivative rules.

    If its batch size is the symbol `rows`, the result is a template.
    """
    names = map(str, itertools.count())
    steps: dict[Any, Step] = {}

    def new(var: Any, source: Any = None) -> Value:
        shape, dtype = getattr(var.aval, "shape", ()), getattr(var.aval, "dtype", None)
        shape = tuple(_as_count(length, rows) for length in shape)
        return Value(next(names) if source is None else Constant(source, dtype), shape, dtype)

    def add(jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        inner = getattr(jaxpr, "jaxpr", jaxpr)
        constants = map(new, inner.constvars, getattr(jaxpr, "consts", ()))
        values = dict(zip([*inner.constvars, *inner.invars], [*constants, *inputs], strict=True))

        def read(atom: Any) -> Value:
            return new(atom, atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in inner.eqns:
            name, operands = equation.primitive.name, tuple(map(read, equation.invars))
            if name == "jit":
                results: Sequence[Value] = add(equation.params["jaxpr"], operands)
            elif name == "select_n" and _is_never_true(operands[0], steps):
                results = operands[1:2]
            elif name == "dim_as_value":
                count = _as_count(equation.params["dim"], rows)
                results = [new(equation.outvars[0])._replace(source=count)]
            elif name == "convert_element_type" and _is_integer_count(operands[0]):
                results = [operands[0]._replace(dtype=equation.params["new_dtype"])]
            else:
                results = tuple(map(new, equation.outvars))
                key = results[0].source if results else next(names)
                steps[key] = _step(equation, operands, results, with_rules, rows)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, inner.outvars))

    inputs = tuple(map(new, getattr(jaxpr, "jaxpr", jaxpr).invars))
    outputs = tuple(add(jaxpr, inputs))
    return Listing(inputs, _needed(list(steps.values()), outputs), outputs)


def _as_count(number: Any, rows: Any) -> Any:
    if not jax.export.is_symbolic_dim(number):
        return number
    slope, offset = divmod(number, rows)
    if jax.export.is_symbolic_dim(slope) or jax.export.is_symbolic_dim(offset):
        raise Unmaskable("it computes a size that does not grow evenly with the batch")
    return Count(int(slope), int(offset))


def _is_integer_count(value: Value) -> bool:
    return isinstance(value.source, Count) and value.dtype in (np.int32, np.int64)


def _is_never_true(test: Value, steps: dict[Any, Step]) -> bool:
    """Knows the test for negative indices in `x[arange(n), y]`, which would seem to use `n`."""
    if isinstance(test.source, Constant):
        return test.source.is_known and not test.source.array.any()
    step = steps.get(test.source)
    if step is None or step.name != "lt":
        return False
    index, bound = step.operands
    is_iota = index.source in steps and steps[index.source].name == "iota"
    return is_iota and bound.source == Constant(0, bound.dtype)


def _needed(steps: list[Step], outputs: Iterable[Value]) -> tuple[Step, ...]:
    needed, kept = {x.source for x in outputs}, []
    for step in reversed(steps):
        if step.origin.equation.effects or any(x.source in needed for x in step.results):
            kept.append(step)
            needed.update(x.source for x in step.operands if isinstance(x.source, str))
    return tuple(reversed(kept))


def _step(equation: JaxprEqn, operands: Any, results: Any, with_rules: bool, rows: Any) -> Step:
    name, params, bodies = equation.primitive.name, equation.params, []

    def plain(value: Any) -> Any:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            bodies.append(listing_of(value, with_rules, rows))
            return None
        if isinstance(value, tuple):
            return _rebuilt(value, map(plain, value))
        # A float may be NaN, which does not equal itself.
        return repr(value) if isinstance(value, float | np.floating) else _as_count(value, rows)

    # The parameters that are left out hold Python functions, which are new in every trace.
    if name in _RULES:
        params = {"call_jaxpr": params["call_jaxpr"]}
    elif name == "remat2" or name.startswith("debug_"):
        params = {"jaxpr": params.get("jaxpr")}
    settings = tuple((key, plain(value)) for key, value in params.items())
    if name in _RULES and with_rules and differentiable(equation):
        try:
            bodies.append(listing_of(_RULES[name](equation), with_rules=False, rows=rows))
        except Exception as error:
            name = f"{name}, whose rule raises {type(error).__name__},"
    return Step(name, settings, operands, results, tuple(bodies), Origin(equation))


def differentiable(equation: JaxprEqn) -> list[int]:
    """The positions of the operands that a custom rule gives derivatives for."""
    positions = range(equation.params["num_consts"], len(equation.invars))
    return [i for i in positions if is_inexact(equation.invars[i].aval)]


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _of_differentiable(equation: JaxprEqn, operands: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The equation as a function of its differentiable operands alone, and these."""
    positions = differentiable(equation)

    def call(*chosen: Any) -> tuple[list[Any], list[Any]]:
        replaced = dict(zip(positions, chosen, strict=True))
        results = bind(equation, *(replaced.get(i, x) for i, x in enumerate(operands)))
        return list(filter(is_inexact, results)), results

    return call, [operands[i] for i in positions]


def _forward_rule(equation: JaxprEqn) -> ClosedJaxpr:
    def rule(operands: list[Any], tangents: list[Any]) -> Any:
        return jax.jvp(*_of_differentiable(equation, operands), tangents, has_aux=True)

    types = [x.aval for x in equation.invars]
    return trace(rule, types, [types[i] for i in differentiable(equation)]).closed


def _backward_rule(equation: JaxprEqn) -> ClosedJaxpr:
    """From the operands and the results' cotangents to the results and the operands' cotangents."""

    def rule(operands: list[Any], cotangents: list[Any]) -> Any:
        call, chosen = _of_differentiable(equation, operands)
        _, pull_back, results = jax.vjp(call, *chosen, has_aux=True)
        return results, pull_back(cotangents)

    types = [x.aval for x in equation.invars]
    return trace(rule, types, [x.aval for x in equation.outvars if is_inexact(x.aval)]).closed


_RULES = {"custom_jvp_call": _forward_rule, "custom_vjp_call": _backward_rule}


def _rebuilt(like: tuple[Any, ...], items: Iterable[Any]) -> Any:
    return getattr(like, "_make", tuple)(items)


def template_of(first: Any, second: Any, sizes: tuple[int, int]) -> Any:
    """The template that two listings suggest. Their batch sizes differ by one."""
    if first == second:
        return first
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        return _rebuilt(first, map(functools.partial(template_of, sizes=sizes), first, second))
    if isinstance(first, int | np.integer) and isinstance(second, int | np.integer):
        return _count(int(first), int(second), sizes)
    if not isinstance(first, Constant) or not isinstance(second, Constant):
        raise Unmaskable("its steps depend on the batch size")
    if first.is_known and second.is_known:
        common = tuple(map(slice, map(min, first.array.shape, second.array.shape)))
        if common and first.array[common].tobytes() == second.array[common].tobytes():
            return first  # As for `np.arange(n)`, a short batch has the first entries.
        if not common and first.array.dtype.kind in "iuf":
            return _count(first.array.item(), second.array.item(), sizes)
    raise Unmaskable("it computes a constant from the batch size")


def _count(first: float, second: float, sizes: tuple[int, int]) -> Count:
    slope = (first - second) * (sizes[0] - sizes[1])
    if not float(slope).is_integer():
        raise Unmaskable("it computes a constant from the batch size")
    return Count(int(slope), first - int(slope) * sizes[0])


def predicted(template: Any, rows: int) -> Any:
    """What a template, or a part of one, is for a batch of so many rows."""
    if isinstance(template, Count):
        return template.at(rows)
    if isinstance(template, Value):
        source, shape = template.source, predicted(template.shape, rows)
        if isinstance(source, Count):
            source = Constant(np.array(source.at(rows)).astype(template.dtype), template.dtype)
        elif isinstance(source, Constant) and shape != template.shape:
            source = Constant(source.array[*map(slice, shape)], template.dtype)
        return Value(source, shape, template.dtype)
    if isinstance(template, tuple):
        return _rebuilt(template, [predicted(item, rows) for item in template])
    return template


def same_meaning(first: Listing, second: Listing) -> bool:
    """Whether two listings compute the same entries, in the same order.

    JAX writes many operations in another way for an axis of length 1, as in a batch of one row. So
    such axes count for nothing here, nor does a step that leaves the entries in their order.
    """
    numbers: dict[Hashable, int] = {}

    def number(description: Hashable) -> int:
        return numbers.setdefault(description, len(numbers))

    return _meaning(first, number) == _meaning(second, number)


def _meaning(listing: Listing, number: Callable[[Hashable], int]) -> Hashable:
    """Numbers each value by how it is computed, and gives those of the outputs and effects."""
    known, effects = {x.source: number(i) for i, x in enumerate(listing.inputs)}, []

    def read(values: Iterable[Value]) -> tuple[int, ...]:
        return tuple(
            known[x.source] if isinstance(x.source, str) else number(x.source) for x in values
        )

    for step in listing.steps:
        if _keeps_order(step):
            known[step.results[0].source] = read(step.operands)[0]
            continue
        bodies = tuple(_meaning(body, number) for body in step.bodies)
        whole = number((step.name, read(step.operands), _form(step), bodies))
        known.update((x.source, number((whole, i))) for i, x in enumerate(step.results))
        effects += [whole] if step.origin.equation.effects else []
    return read(listing.outputs), tuple(effects)


def _keeps_order(step: Step) -> bool:
    if step.name == "transpose":
        order = _without_units(step.params["permutation"], step.operands[0].shape)
        return list(order) == sorted(order)
    if step.name in ("broadcast_in_dim", "slice", "squeeze"):
        order = step.params.get("broadcast_dimensions", ())
        is_whole = _squeezed(step.operands[0].shape) == _squeezed(step.results[0].shape)
        return is_whole and list(order) == sorted(order)
    return step.name == "reshape" and step.params["dimensions"] is None


def _form(step: Step) -> Hashable:
    """A step's parameters and shapes, without axes of length 1 where JAX treats those apart."""
    params, shapes = step.params, [x.shape for x in step.operands]
    result = step.results[0].shape if step.results else ()
    if step.name in ELEMENTWISE:
        axes = [axis for axis, length in enumerate(result) if length != 1]
        return step.settings, *(tuple(x[axis] if x else 1 for axis in axes) for x in shapes)
    if step.name == "broadcast_in_dim":
        kept = itertools.compress(params["broadcast_dimensions"], (n != 1 for n in shapes[0]))
        params = {"axes": _without_units(kept, result)}
    elif step.name == "transpose":
        params = {"axes": _without_units(params["permutation"], shapes[0])}
    elif step.name == "dot_general":
        roles = params["dimension_numbers"]
        params["dimension_numbers"] = tuple(tuple(map(_without_units, x, shapes)) for x in roles)
    elif step.name == "gather":
        numbers = params["dimension_numbers"]
        params["slice_sizes"] = tuple(
            itertools.compress(params["slice_sizes"], (n != 1 for n in shapes[0]))
        )
        params["dimension_numbers"] = (
            _without_units(numbers.offset_dims, result),
            _without_units(numbers.operand_batching_dims, shapes[0]),
            _without_units(numbers.start_indices_batching_dims, shapes[1]),
            *(_without_units([axis], shapes[0]) for axis in numbers.start_index_map),
        )
    else:
        return step.settings, *shapes
    return tuple(params.items()), *map(_squeezed, [*shapes, result])


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _without_units(axes: Iterable[int], shape: Shape) -> tuple[int, ...]:
    """The numbers that these axes would have if those of length 1 were taken out."""
    return tuple(len(_squeezed(shape[:axis])) for axis in axes if shape[axis] != 1)
