"""Keeps thin matrices transposed inside loops, which makes small models faster on a CPU.

XLA's products vectorise along a matrix's last axis. In a classifier's kernel, of shape (features,
classes), that axis fills only part of a vector. The kernel's gradient also comes out transposed.

Users' code still sees the weights in their own layout. Only chunks of one client are rewritten.
"""

import functools
from typing import Any

from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params, primitives

from .._util._trees import is_key
from ._jaxprs import ELEMENTWISE, equations, expand_equations, is_plain, map_jaxprs, new_equation

_VECTOR, _THIN, _LONG = 16, 32, 64
_LOOPS = ("while", "scan")
_CONTROL_FLOW = (*_LOOPS, "cond", "jit")
_REDUCTIONS = ("reduce", "reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or")


def with_thin_matrices_transposed(jaxpr: Jaxpr) -> Jaxpr:
    """Transposes on the way into each outermost loop that trains one, and on the way out."""

    def expand(step: JaxprEqn) -> list[JaxprEqn]:
        if step.primitive.name in _LOOPS:
            if not (shapes := _trained_shapes(step)):
                return [step]
            if (transposer := _Transposer(shapes)).can_enter(step):
                return transposer.around(step)
        params = map_jaxprs(step.params, with_thin_matrices_transposed)
        return [step if params is step.params else step.replace(params=params)]

    return expand_equations(jaxpr, expand)


def _trained_shapes(loop: JaxprEqn) -> set[tuple[int, ...]]:
    """The shapes of the thin matrices that this loop, or one inside it, multiplies and changes."""
    steps = [loop, *(x for inner in jaxprs_in_params(loop.params) for x in equations(inner))]

    def shapes(names: Any, atoms: Any) -> set[tuple[int, ...]]:
        found = (x.aval for step in steps if step.primitive.name in names for x in atoms(step))
        return {x.shape for x in found if is_plain(x) and x.dtype == "float32"}

    changed = shapes(_LOOPS, lambda step: step.invars) & shapes(_LOOPS, lambda step: step.outvars)
    multiplied = shapes(["dot_general"], lambda step: step.invars)
    # Looking up a table's rows would have to transpose it back.
    looked_up = shapes(["gather", "dynamic_slice"], lambda step: step.invars[:1])
    return set(filter(_is_thin, changed & multiplied - looked_up))


def _is_thin(shape: tuple[int, ...]) -> bool:
    if len(shape) != 2 or shape[0] < max(_LONG, 2 * shape[1]) or shape[1] == 1:
        return False
    return shape[1] <= _THIN or shape[1] % _VECTOR != 0


class _Transposer:
    """Gives each variable of a thin shape a transposed twin."""

    def __init__(self, shapes: set[tuple[int, ...]]) -> None:
        self._shapes = shapes
        self._twins: dict[Var, Var] = {}

    def can_enter(self, call: Any) -> bool:
        """Whether its operands and results are thin where its body's are. A `scan` stacks some."""
        if call.primitive.name != "scan":
            return call.primitive.name in _CONTROL_FLOW
        body = call.params["jaxpr"].jaxpr
        pairs = zip([*call.invars, *call.outvars], [*body.invars, *body.outvars], strict=True)
        return all(self._is_thin(outer) == self._is_thin(inner) for outer, inner in pairs)

    def around(self, loop: JaxprEqn) -> list[Any]:
        before = self._copies(loop.invars, loop, to_twins=True)
        after = self._copies(loop.outvars, loop, to_twins=False)
        return [*before, *self._on_twins(loop), *after]

    def _throughout(self, place: Any, jaxpr: Jaxpr) -> Jaxpr:
        """The jaxpr on twins alone. Each use has its own, as a jaxpr may have several callers."""
        own = _Transposer(self._shapes)
        equations = own._copies(jaxpr.constvars, place, to_twins=True)
        for equation in jaxpr.eqns:
            equations += own._on_twins(equation)
        inputs, outputs = map(own._twins_of, (jaxpr.invars, jaxpr.outvars))
        return jaxpr.replace(invars=inputs, outvars=outputs, eqns=equations)

    def _on_twins(self, equation: Any) -> list[Any]:
        """Equations from the twins of its operands to the twins of its results."""
        if not any(map(self._is_thin, [*equation.invars, *equation.outvars])):
            return [equation]
        if (params := self._params_for_twins(equation)) is not None:
            operands, results = map(self._twins_of, (equation.invars, equation.outvars))
            return [equation.replace(invars=operands, outvars=results, params=params)]
        # It needs its operands as they were. XLA cancels and shares what transposes it can.
        plain = [Var(x.aval) if self._is_thin(x) else x for x in equation.invars]
        sources = zip(self._twins_of(equation.invars), plain, strict=True)
        before = [_transpose(twin, x, equation) for twin, x in sources if twin is not x]
        after = self._copies(equation.outvars, equation, to_twins=True)
        return [*before, equation.replace(invars=plain), *after]

    def _params_for_twins(self, equation: Any) -> dict[str, Any] | None:
        """`None` unless the primitive can work on transposed arrays."""
        name, params, operands = equation.primitive.name, equation.params, equation.invars
        if self.can_enter(equation):
            return map_jaxprs(params, functools.partial(self._throughout, equation))
        are_thin = list(map(self._is_thin, operands))
        gives_thin = any(map(self._is_thin, equation.outvars))
        is_uniform = all(t or not x.aval.shape for t, x in zip(are_thin, operands, strict=True))
        if name in ELEMENTWISE and is_uniform:
            return params
        if name in _REDUCTIONS and is_uniform and not equation.outvars[0].aval.shape:
            return params
        if name == "broadcast_in_dim" and gives_thin and not operands[0].aval.shape:
            return params | {"shape": params["shape"][::-1]}
        if name == "dot_general" and not gives_thin:
            summed, batched = params["dimension_numbers"]
            if len(summed[0]) == 1 and not batched[0]:
                axes = [(1 - a if t else a,) for (a,), t in zip(summed, are_thin, strict=True)]
                return params | {"dimension_numbers": (tuple(axes), batched)}
        return None

    def _is_thin(self, atom: Any) -> bool:
        aval = atom.aval
        return getattr(aval, "shape", None) in self._shapes and is_plain(aval) and not is_key(aval)

    def _twins_of(self, atoms: Any) -> list[Any]:
        return [self._twin(atom) if self._is_thin(atom) else atom for atom in atoms]

    def _twin(self, atom: Any) -> Any:
        aval = atom.aval.update(shape=atom.aval.shape[::-1])
        if isinstance(atom, Literal):
            return Literal(atom.val.T, aval)
        return self._twins.setdefault(atom, Var(aval))

    def _copies(self, atoms: Any, place: Any, to_twins: bool) -> list[Any]:
        read = (x for x in atoms if not isinstance(x, Literal | DropVar))
        thin = dict.fromkeys(filter(self._is_thin, read))
        pairs = ((x, self._twin(x)) if to_twins else (self._twin(x), x) for x in thin)
        return [_transpose(source, target, place) for source, target in pairs]


def _transpose(source: Var, target: Var, place: Any) -> Any:
    return new_equation(primitives.transpose_p, [source], target, place, permutation=(1, 0))
