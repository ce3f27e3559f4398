"""Plans the kernels of a network's step on a CPU: its normalisations, softmaxes and products.

The step is wrapped in one primitive, which means the same and is planned only when it is lowered.
It is read into a graph of views (`_views`), whose sums and products are simplified on the way
(`_algebra`), and the graph is cut into kernels (`_kernels`).

The plan follows sums and products, and knows no layer by name. It changes only the order of
additions, so a formula that was written to avoid cancellation or overflow still does. A step is
left to XLA if it has effects, or if XLA divides it among devices. Attention still stores its whole
matrix of weights.
"""

import collections
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, primitives
from jax.interpreters import ad, batching, mlir

from ._algebra import add_up, map_entries, multiply
from ._depthwise import convolve_depthwise, is_depthwise
from ._jaxprs import ELEMENTWISE, bind, is_plain, needed_for, rewrite, trace, variables
from ._kernels import evaluate, is_apart
from ._views import LARGE, Bound, Call, Kind, Node, View, apply

_planned_p = Primitive("planned_step")
_planned_p.multiple_results = True

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", _planned_p.name)
_IDENTITIES = ("copy", "name", "stop_gradient")


def with_steps_planned(jaxpr: Jaxpr) -> Jaxpr:
    """Wraps each jaxpr, at any depth, that multiplies matrices and normalises large arrays."""
    return rewrite(jaxpr, _wrapped)


def _wrapped(jaxpr: Jaxpr) -> Jaxpr:
    if jaxpr.effects or not _normalises(jaxpr):
        return jaxpr
    steps = list(_through_calls(jaxpr))
    if not any(x.primitive.name.endswith(("dot_general", "conv_general_dilated")) for x in steps):
        return jaxpr
    if not all(_has_fixed_shape(x) for step in steps for x in (*step.invars, *step.outvars)):
        return jaxpr
    # Which inputs are unused, or handed on unchanged, must stay visible.
    needed = needed_for(jaxpr, jaxpr.outvars, with_effects=False)
    given = dict.fromkeys([*jaxpr.constvars, *jaxpr.invars])
    inputs: list[Any]
    inputs = list({x: None for step in needed for x in variables(step.invars) if x in given})
    made = {x: Var(x.aval) for x in variables(jaxpr.outvars) if x not in given}
    debug_info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    inner = Jaxpr([], inputs, list(made), needed, debug_info=debug_info)
    call = jaxpr.eqns[0].replace(
        primitive=_planned_p, invars=inputs, outvars=list(made.values()), params={"jaxpr": inner}
    )
    outputs = [x if isinstance(x, Literal) else made.get(x, x) for x in jaxpr.outvars]
    return jaxpr.replace(eqns=[call], outvars=outputs)


def _body(equation: JaxprEqn) -> Any:
    """The jaxpr of a plain call, whose derivative rules no longer matter once it is lowered."""
    if equation.primitive.name not in _CALLS or is_apart(equation):
        return None
    return equation.params.get("jaxpr", equation.params.get("call_jaxpr"))


def _through_calls(jaxpr: Any) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        body = _body(equation)
        yield from [equation] if body is None else _through_calls(body)


def _has_fixed_shape(atom: Any) -> bool:
    shape = getattr(atom.aval, "shape", None)
    return shape is not None and not any(map(jax.export.is_symbolic_dim, shape))


def _normalises(jaxpr: Jaxpr) -> bool:
    """Whether sums along some axes of a large array go into an array that is as large."""
    summed: dict[Var, int] = {}
    for equation in jaxpr.eqns:
        body = _body(equation)
        steps = [equation] if body is None else _through_calls(body)
        sizes = [_size(x.invars[0]) for x in steps if _is_large_sum(x)]
        sizes += [summed[x] for x in variables(equation.invars) if x in summed]
        if sizes:
            if max(map(_size, equation.outvars), default=0) >= min(sizes):
                return True
            summed.update(dict.fromkeys(equation.outvars, min(sizes)))
    return False


def _size(atom: Any) -> int:
    return math.prod(atom.aval.shape) if _has_fixed_shape(atom) else 0


def _is_large_sum(equation: JaxprEqn) -> bool:
    if equation.primitive is not primitives.reduce_sum_p:
        return False
    return _size(equation.invars[0]) >= LARGE and _size(equation.outvars[0]) > 1


def _run_planned(*arrays: Array, jaxpr: Jaxpr) -> list[Array]:
    reader = _Reader()
    results = reader.read(jaxpr, list(map(reader.given, arrays)))
    return evaluate([view.node_in_order() for view in results], reader.values)


class _Reader:
    """Turns a jaxpr into a graph. `values` holds the arrays that the graph starts from."""

    def __init__(self) -> None:
        self.values: dict[Node, Any] = {}
        self._constants: dict[Any, Node] = {}

    def given(self, array: Any) -> View:
        aval: Any = jax.typeof(array)
        node = Node(Kind.OTHER, None, (), aval.shape, aval.dtype)
        self.values[node] = array
        return View.of(node)

    def _literal(self, literal: Any) -> View:
        aval = literal.aval
        if aval.shape or not _is_numeric(literal):
            return self.given(literal.val)
        function = Call(_scalar, (np.asarray(literal.val, aval.dtype).tobytes(), aval.dtype))
        node = Node(Kind.ELEMENTWISE, function, (), (), aval.dtype)
        return View.of(self._constants.setdefault(function, node))

    def read(self, closed: Any, operands: Sequence[View]) -> list[View]:
        jaxpr = closed if isinstance(closed, Jaxpr) else closed.jaxpr
        captured = list(map(self.given, getattr(closed, "consts", ())))
        views = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*captured, *operands], strict=True))

        def view(atom: Any) -> View:
            return self._literal(atom) if isinstance(atom, Literal) else views[atom]

        readers = collections.defaultdict(list)
        for equation in jaxpr.eqns:
            for x in variables(equation.invars):
                readers[x].append(equation)
        for equation in jaxpr.eqns:
            later = [x for result in equation.outvars for x in readers[result]]
            results = self._results(equation, list(map(view, equation.invars)), later)
            views.update(zip(equation.outvars, results, strict=True))
        return list(map(view, jaxpr.outvars))

    def _results(
        self, equation: JaxprEqn, operands: list[View], readers: Sequence[JaxprEqn]
    ) -> list[View]:
        if (body := _body(equation)) is not None:
            return self.read(body, operands)
        if not all(map(_is_numeric, (*equation.invars, *equation.outvars))):
            return _as_it_is(equation, operands)
        name, params = equation.primitive.name, equation.params
        types: list[Any] = [x.aval for x in equation.invars]
        if name.endswith("conv_general_dilated") and is_depthwise(types[0], types[1], params):
            # Its padding can then be a part of the kernel that makes its images.
            traced = trace(functools.partial(convolve_depthwise, **params), *types)
            return self.read(traced.closed, operands)
        if name == "split":
            return _split(operands[0], params["sizes"], params["axis"])
        if len(equation.outvars) == 1 and (view := _result(equation, operands, readers)):
            return [view]
        return _as_it_is(equation, operands)


def _scalar(data: bytes, dtype: Any) -> Any:
    return np.frombuffer(data, dtype)[0]


def _is_numeric(atom: Any) -> bool:
    aval = atom.aval
    return is_plain(aval) and (aval.dtype == bool or jnp.issubdtype(aval.dtype, jnp.number))


def _result(equation: JaxprEqn, operands: list[View], readers: Sequence[JaxprEqn]) -> View | None:
    # These arrays are not sharded, and a sharding that says so would not fit another rank.
    params: dict[str, Any]
    params = {k: None if k.endswith("sharding") else v for k, v in equation.params.items()}
    name = equation.primitive.name
    result: Any = equation.outvars[0].aval
    if name in _IDENTITIES:
        return operands[0]
    if name in ("reshape", "squeeze"):
        order = params["dimensions"] if name == "reshape" else None
        return (operands[0].transpose(order) if order else operands[0]).reshape(result.shape)
    if name == "transpose":
        return operands[0].transpose(params["permutation"])
    if name == "broadcast_in_dim":
        return operands[0].broadcast(result.shape, params["broadcast_dimensions"])
    if name == "reduce_sum":
        return add_up(operands[0], params["axes"])
    if name in ("dot_general", "rewritten_dot_general") and _is_large_product(equation):
        # JAX transposes the products in a gradient, and XLA would do so by a copy.
        orders = [x.params.get("permutation") for x in readers]
        order = orders[0] if len(orders) == 1 and orders[0] else range(result.ndim)
        last = [-1, *(axis for axis in order if result.shape[axis] > 1)][-1]
        return multiply(operands[0], operands[1], params, result.dtype, last)
    if name in ELEMENTWISE:
        return map_entries(Bound(equation.primitive, (*params.items(),)), operands, result)
    if name in ("pad", "slice"):
        function = Bound(equation.primitive, (*params.items(),))
        nodes = [x.node_in_order() for x in operands]
        return View.of(apply(Kind.MOVE, function, nodes, result.shape))
    return None


def _is_large_product(equation: JaxprEqn) -> bool:
    """Whether it is large, and treats both operands alike, so that they may change places."""
    dtypes = {getattr(x.aval, "dtype", None) for x in equation.invars}
    is_alike = len(dtypes) == 1 and isinstance(equation.params["precision"], tuple | None)
    return is_alike and max(map(_size, (*equation.invars, *equation.outvars))) >= LARGE


def _split(view: View, sizes: Sequence[int], axis: int) -> list[View]:
    node, parts = view.node_in_order(), []
    for end, size in zip(np.cumsum(sizes).tolist(), map(int, sizes), strict=True):
        function = Call(lax.slice_in_dim, (end - size, end, 1, axis))
        shape = (*node.shape[:axis], size, *node.shape[axis + 1 :])
        parts.append(View.of(apply(Kind.MOVE, function, [node], shape)))
    return parts


def _as_it_is(equation: JaxprEqn, operands: Sequence[View]) -> list[View]:
    inputs = tuple(x.node_in_order() for x in operands)
    kind = Kind.LOOKUP if equation.primitive.name in ("gather", "dynamic_slice") else Kind.OTHER
    call = Node(kind, functools.partial(bind, equation), inputs, (), None)
    types: list[Any] = [x.aval for x in equation.outvars]
    return [
        View.of(Node(Kind.OTHER, operator.itemgetter(i), (call,), x.shape, x.dtype))
        for i, x in enumerate(types)
    ]


def _run(*arrays: Array, jaxpr: Jaxpr) -> list[Array]:
    return jax.core.eval_jaxpr(jaxpr, [], *arrays)


def _run_with(jaxpr: Jaxpr, operands: Sequence[Any], chosen: dict[int, Array]) -> list[Array]:
    return _run(*(chosen.get(i, x) for i, x in enumerate(operands)), jaxpr=jaxpr)


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Jaxpr) -> Any:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    run = functools.partial(_run_with, jaxpr, primals)
    return jax.jvp(run, ({i: primals[i] for i in moving},), (moving,))


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: Jaxpr) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    pull_back = jax.linear_transpose(functools.partial(_run_with, jaxpr, operands), linear)
    (pulled,) = pull_back(list(map(ad.instantiate_zeros, cotangents)))
    return list(map(pulled.get, range(len(operands))))


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[Any], *, jaxpr: Jaxpr) -> Any:
    if all(axis is None for axis in axes):
        return _planned_p.bind(*operands, jaxpr=jaxpr), [None] * len(jaxpr.outvars)
    mapped = jax.vmap(functools.partial(_run, jaxpr=jaxpr), tuple(axes))
    results = trace(mapped, *operands).rewritten(with_steps_planned)(*operands)
    return results, [0] * len(results)


def _lower_for_cpu(context: Any, *arrays: Any, jaxpr: Jaxpr) -> Any:
    # Where XLA shards the arrays itself, joining two axes could make it gather them.
    is_partitioned = getattr(context.module_context.axis_context, "num_devices", 1) > 1
    return mlir.lower_fun(_run if is_partitioned else _run_planned)(context, *arrays, jaxpr=jaxpr)


_planned_p.def_impl(_run)
_planned_p.def_abstract_eval(lambda *types, jaxpr: [x.aval for x in jaxpr.outvars])
ad.primitive_jvps[_planned_p] = _differentiate
ad.primitive_transposes[_planned_p] = _transpose
batching.fancy_primitive_batchers[_planned_p] = _batch
mlir.register_lowering(_planned_p, mlir.lower_fun(_run))
mlir.register_lowering(_planned_p, _lower_for_cpu, platform="cpu")
