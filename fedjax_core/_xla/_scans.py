"""Moves out of a `scan` the work that need not go step by step, as in a recurrent network.

At each step such a network multiplies its input by a kernel, and its gradient adds a product to
each kernel's gradient. Each of these has only a batch's few rows, and takes a whole kernel through
the cache. Here they become products of all the steps' rows, before and after the loop.

A product moves only if its kernel is larger than what each step must store for the move. Sums over
the steps are then taken in another order, so they round differently.

A `while_loop`, a scan with effects, and the gradient of a cell under `jax.checkpoint` are not
split. To save memory on a long sequence and keep the speed, checkpoint stretches of it that each
have a scan of their own.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, mapped_aval, primitives

from ._fixed_kernels import is_badly_laid_out, multiplier
from ._jaxprs import bind, equations_of, inlined, is_plain, needed_for, rewrite
from ._loops import carry_inputs
from ._scan_plans import CHEAP, Body, Plan, plan

# A shorter loop would not repay the transposing of its kernels.
_FEWEST_STEPS = 4

_Values = dict[Var, Any]


def with_scans_split(jaxpr: Jaxpr) -> Jaxpr:
    """Leaves in each `scan`, at any depth, little more than what its carry needs."""
    return rewrite(jaxpr, _split_each)


def _split_each(jaxpr: Jaxpr) -> Jaxpr:
    equations: list[JaxprEqn] = []
    is_changed = False
    for equation in jaxpr.eqns:
        parts = _split(equation, equations)
        equations += parts or [equation]
        is_changed |= parts is not None
    if not is_changed:
        return jaxpr
    jaxpr = jaxpr.replace(eqns=equations)
    return jaxpr.replace(eqns=needed_for(jaxpr, jaxpr.outvars, with_effects=True))


def _split(scan: JaxprEqn, earlier: list[JaxprEqn]) -> list[JaxprEqn] | None:
    """Equations to stand in for a `scan`, or `None` if there is nothing to gain."""
    if (whole := _body_of(scan)) is None:
        return None
    scan, body = _recomputing(scan, whole, earlier)
    chosen = plan(body)
    stacks_the_same = set(chosen.saved) == set(body.varying(body.ys)) - set(body.xs)
    is_same = body is whole and stacks_the_same and not chosen.hoisted and not chosen.totals
    if is_same and not _with_kernels_to_lay_out(body, body.jaxpr.eqns):
        return None
    settings = {name: scan.params[name] for name in ("length", "reverse", "unroll")}
    return equations_of(functools.partial(_run, body, chosen, settings), scan)


def _body_of(scan: Any) -> Body | None:
    if scan.primitive is not primitives.scan_p or scan.effects:
        return None
    closed, length = scan.params["jaxpr"], scan.params["length"]
    if closed.consts or jax.export.is_symbolic_dim(length) or length < _FEWEST_STEPS:
        return None
    jaxpr: Any = inlined(closed.jaxpr)
    atoms = [*scan.invars, *(x for step in jaxpr.eqns for x in step.outvars)]
    has_product = any(step.primitive is primitives.dot_general_p for step in jaxpr.eqns)
    if not has_product or not all(_can_be_traced(x.aval) for x in atoms):
        return None
    carry = carry_inputs(scan)
    inputs = jaxpr.invars[: carry.start], jaxpr.invars[carry], jaxpr.invars[carry.stop :]
    carried = carry.stop - carry.start
    return Body(jaxpr, length, *inputs, jaxpr.outvars[:carried], jaxpr.outvars[carried:])


def _can_be_traced(aval: Any) -> bool:
    """A function that turns on 64-bit types for itself would lose them in a new trace."""
    return is_plain(aval) and aval.dtype == jax.dtypes.canonicalize_dtype(aval.dtype, True)


def _recomputing(scan: JaxprEqn, body: Body, earlier: list[JaxprEqn]) -> tuple[JaxprEqn, Body]:
    """Has each step compute those of its `xs` that follow cheaply from its others."""
    start = len(body.consts) + len(body.carry)
    pairs: list[Any] = list(zip(scan.invars[start:], body.xs, strict=True))
    rows = {stack: row for stack, row in pairs if isinstance(stack, Var)}
    added = []
    for equation in earlier:
        atoms: list[Any] = equation.invars
        stacks = [x for x in atoms if isinstance(x, Var) or x.aval.shape]
        is_at_hand = all(isinstance(x, Var) and x in rows for x in stacks)
        if equation.primitive.name in CHEAP and stacks and is_at_hand:
            result: Any = equation.outvars[0]
            row = rows.setdefault(result, Var(mapped_aval(body.length, 0, result.aval)))
            operands = [rows[x] if isinstance(x, Var) else x for x in atoms]
            added.append(equation.replace(invars=operands, outvars=[row]))
    computed = {equation.outvars[0] for equation in added}
    kept = [(stack, row) for stack, row in pairs if row not in computed]
    if len(kept) == len(pairs):
        return scan, body
    xs = [row for _, row in kept]
    jaxpr = body.jaxpr.replace(
        invars=[*body.consts, *body.carry, *xs], eqns=[*added, *body.jaxpr.eqns]
    )
    scan = scan.replace(invars=[*scan.invars[:start], *(stack for stack, _ in kept)])
    return scan, dataclasses.replace(body, jaxpr=jaxpr, xs=xs)


def _with_kernels_to_lay_out(body: Body, steps: list[JaxprEqn]) -> list[tuple[JaxprEqn, int]]:
    """The products that are faster with their fixed operand in another order, and its side."""
    sides = ((x, body.kernel_side(x)) for x in steps)
    return [(x, side) for x, side in sides if side is not None and is_badly_laid_out(x, side)]


def _run(body: Body, chosen: Plan, settings: dict[str, Any], *operands: Array) -> list[Array]:
    """The results of the `scan`."""
    known: _Values = dict(zip(body.jaxpr.invars, operands, strict=True))
    start = {x: known.pop(x) for x in body.carry}
    carried = [i for i in range(len(body.carry)) if i not in chosen.totals]
    outputs = [body.next_carry[i] for i in carried], chosen.saved

    def for_all_steps(equation: JaxprEqn, *values: Array) -> list[Array]:
        axes = tuple(0 if body.varying([x]) else None for x in equation.invars)
        function = functools.partial(bind, equation)
        return (jax.vmap(function, axes) if 0 in axes else function)(*values)

    def outside(atom: Any) -> Array:
        """A fixed value, or the stack of a varying one."""
        return _evaluate(body, [atom], known, for_all_steps)[0]

    def stack(atom: Any) -> Array:
        value = outside(atom)
        return value if body.varying([atom]) else lax.broadcast(value, (body.length,))

    inside = body.needed_for([*outputs[0], *outputs[1]], known=chosen.hoisted)
    products = {
        id(x): multiplier(x, side, outside(x.invars[side]))
        for x, side in _with_kernels_to_lay_out(body, inside)
    }
    read = [*body.xs, *chosen.hoisted]
    consts = {x: known[x] for x in body.consts}

    def apply(equation: JaxprEqn, *values: Array) -> list[Array]:
        return products.get(id(equation), functools.partial(bind, equation))(*values)

    def step(carry: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        inputs = [*(body.carry[i] for i in carried), *read]
        values = consts | dict(zip(inputs, [*carry, *rows], strict=True))
        carry, saved = (_evaluate(body, atoms, values, apply) for atoms in outputs)
        return carry, saved

    first = [start[body.carry[i]] for i in carried]
    last, stacks = lax.scan(step, first, list(map(outside, read)), **settings)
    known.update(zip(chosen.saved, stacks, strict=True))

    sums: _Values = {body.carry[i]: start[body.carry[i]] for i in chosen.totals}

    def total(atom: Any) -> Array:
        if not body.varying([atom]):
            return lax.mul(outside(atom), np.array(body.length, atom.aval.dtype))
        return sums[atom] if atom in sums else outside(atom).sum(0)

    for equation in chosen.summed:
        terms = equation.invars[0]
        if equation.primitive is primitives.reduce_sum_p and terms not in sums:
            results = [stack(terms).sum([0, *(axis + 1 for axis in equation.params["axes"])])]
        else:
            results = _sum_over_steps(equation, total, stack)
        sums.update(zip(equation.outvars, results, strict=True))
    ends = dict(zip(carried, last, strict=True))
    carry = [ends[i] if i in ends else total(x) for i, x in enumerate(body.next_carry)]
    return [*carry, *map(stack, body.ys)]


def _evaluate(
    body: Body, atoms: Sequence[Any], values: _Values, apply: Callable[..., list[Array]]
) -> list[Array]:
    """The values of these atoms. What is computed on the way is added to `values`."""

    def read(atoms: Iterable[Any]) -> list[Any]:
        return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

    for equation in body.needed_for(atoms, known=values):
        values.update(zip(equation.outvars, apply(equation, *read(equation.invars)), strict=True))
    return read(atoms)


def _sum_over_steps(
    equation: JaxprEqn, total: Callable[[Any], Array], stack: Callable[[Any], Array]
) -> list[Array]:
    if equation.primitive is primitives.dot_general_p:
        summed, batched = jax.tree.map(lambda axis: axis + 1, equation.params["dimension_numbers"])
        axes = tuple((0, *side) for side in summed), batched
        changed = equation.replace(params=equation.params | {"dimension_numbers": axes})
        return bind(changed, *map(stack, equation.invars))
    if equation.primitive is primitives.scatter_add_p:
        table, *rest = equation.invars

        def add(table: Array, rows: list[Array]) -> tuple[Array, None]:
            return bind(equation, table, *rows)[0], None

        return [lax.scan(add, total(table), list(map(stack, rest)))[0]]
    return bind(equation, *map(total, equation.invars))
