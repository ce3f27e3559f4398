"""Keeps thin matrices transposed inside loops, which makes a batch of runs faster on a CPU.

`vmap` puts the runs first, so a classifier's kernels have the shape (runs, features, classes), and
every step transposes them for its product and back. As (runs, classes, features) they need neither.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, Literal, Var, new_jaxpr_eqn, no_effects, primitives

from .._util._trees import is_key
from ._jaxprs import ELEMENTWISE, map_jaxprs, trace

_THIN, _LONG = 32, 64
_CONTROL_FLOW = ("while", "cond", "jit")
_REDUCTIONS = ("reduce", "reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or")


def with_thin_matrices_transposed(function: Callable[..., Any], weights: Any) -> Callable[..., Any]:
    """The same function, whose loops hold arrays like the thin ones of `weights` transposed."""
    shapes = {x.shape for x in jax.tree.leaves(weights) if x.ndim == 2}
    thin = {shape for shape in shapes if shape[0] >= _LONG and 1 < shape[1] <= _THIN}

    def rewritten(*arguments: Any) -> Any:
        return trace(function, *arguments).rewritten(_Transposer(thin).around_loops)(*arguments)

    return rewritten if thin else function


class _Transposer:
    """Gives each variable of a thin shape a transposed twin."""

    def __init__(self, shapes: set[tuple[int, ...]]) -> None:
        self._shapes = shapes
        self._twins: dict[Var, Var] = {}

    def around_loops(self, jaxpr: Jaxpr) -> Jaxpr:
        """Transposes on the way into each outermost loop, and on the way out."""
        equations = []
        for equation in jaxpr.eqns:
            if equation.primitive.name != "while":
                equations.append(
                    equation.replace(params=map_jaxprs(equation.params, self.around_loops))
                )
                continue
            own = _Transposer(self._shapes)
            before = own._copies(equation.invars, equation, to_twins=True)
            after = own._copies(equation.outvars, equation, to_twins=False)
            equations += [*before, *own._on_twins(equation), *after]
        return jaxpr.replace(eqns=equations)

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
        if name in _CONTROL_FLOW:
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
        return getattr(atom.aval, "shape", None) in self._shapes and not is_key(atom.aval)

    def _twins_of(self, atoms: Any) -> list[Any]:
        return [self._twin(atom) if self._is_thin(atom) else atom for atom in atoms]

    def _twin(self, atom: Any) -> Any:
        aval = atom.aval.update(shape=atom.aval.shape[::-1])
        if isinstance(atom, Literal):
            return Literal(atom.val.T, aval)
        return self._twins.setdefault(atom, Var(aval))

    def _copies(self, atoms: Any, place: Any, to_twins: bool) -> list[Any]:
        thin = dict.fromkeys(x for x in atoms if self._is_thin(x) and isinstance(x, Var))
        pairs = ((x, self._twin(x)) if to_twins else (self._twin(x), x) for x in thin)
        return [_transpose(source, target, place) for source, target in pairs]


def _transpose(source: Var, target: Var, place: Any) -> Any:
    primitive, params = primitives.transpose_p, {"permutation": (1, 0)}
    return new_jaxpr_eqn(
        [source], [target], primitive, params, no_effects, place.source_info, place.ctx
    )
