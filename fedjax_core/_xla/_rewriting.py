"""Swaps primitives in a jaxpr for twins that mean the same but compile to faster code."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir


class Rule(NamedTuple):
    """Other ways to compute a primitive that has one result, from its operands and parameters.

    They never get empty arrays, symbolic shapes or explicit shardings.
    """

    primitive: Primitive
    on_cpu: Callable[..., Array] | None = None
    in_lanes: Callable[..., Array] | None = None  # For a `vmap` over all of its operands.
    suits: Callable[..., bool] = lambda *types, **params: True


class Rewriter:
    """Replaces some primitives, at any depth of a jaxpr, by twins that follow a `Rule`.

    A twin borrows its types, derivatives and batching from the original, and rewrites what
    those rules produce. So `grad` or `vmap` of a rewritten function is rewritten too, and JAX
    never has to differentiate an implementation.
    """

    def __init__(self, *rules: Rule) -> None:
        self._twins = {rule.primitive: (rule.suits, self._make_twin(rule)) for rule in rules}

    def rewrite(self, closed: ClosedJaxpr) -> ClosedJaxpr:
        """Returns `closed` itself if it holds nothing to replace."""
        return self._rewrite_value(closed, {})

    def _rewrite_value(self, value: Any, done: dict[int, Any]) -> Any:
        """Rewrites the jaxprs in an equation's parameter, and leaves anything else as it is."""
        if isinstance(value, (tuple, list)):
            items = [self._rewrite_value(item, done) for item in value]
            rebuild = getattr(value, "_make", type(value))  # Named tuples take separate fields.
            return value if _identical(items, value) else rebuild(items)
        if not isinstance(value, (Jaxpr, ClosedJaxpr)):
            return value
        # A jaxpr with several callers must stay one object, or it is lowered once for each.
        if id(value) not in done:
            done[id(value)] = self._rewrite_jaxpr(value, done)
        return done[id(value)]

    def _rewrite_jaxpr(self, jaxpr: Any, done: dict[int, Any]) -> Any:
        # Jaxpr is tested first because newer JAX has one class for both.
        if isinstance(jaxpr, Jaxpr):
            eqns = [self._rewrite_equation(eqn, done) for eqn in jaxpr.eqns]
            return jaxpr if _identical(eqns, jaxpr.eqns) else jaxpr.replace(eqns=eqns)
        inner = self._rewrite_value(jaxpr.jaxpr, done)
        return jaxpr if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)

    def _rewrite_equation(self, eqn: JaxprEqn, done: dict[int, Any]) -> JaxprEqn:
        if eqn.primitive in self._twins:
            suits, twin = self._twins[eqn.primitive]
            is_suited = suits(*(x.aval for x in eqn.invars), **eqn.params)
            return eqn.replace(primitive=twin) if is_suited else eqn
        params = {name: self._rewrite_value(value, done) for name, value in eqn.params.items()}
        if _identical(list(params.values()), list(eqn.params.values())):
            return eqn
        return eqn.replace(params=params)

    def _call_rewritten(self, function: Callable[..., Any], *args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        closed = self.rewrite(closed)
        results = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def _make_twin(self, rule: Rule) -> Primitive:
        original = rule.primitive
        twin = Primitive(f"rewritten_{original.name}")

        @functools.lru_cache(maxsize=256)
        def compiled(**params: Any) -> Callable[..., Array]:
            return jax.jit(functools.partial(twin.bind, **params))

        def run_eagerly(*operands: Array, **params: Any) -> Array:
            with jax.disable_jit(False):
                return compiled(**params)(*operands)

        def if_plain(implementation: Any, *operands: Array, **params: Any) -> Array:
            types = [jax.typeof(x) for x in operands]
            result, _ = original.abstract_eval(*types, **params)
            suitable = implementation is not None and all(map(_is_plain, [*types, result]))
            return (implementation if suitable else original.bind)(*operands, **params)

        def jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
            moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

            def push_forward(primals: Sequence[Array], moving: dict[int, Array]) -> Any:
                def apply(chosen: dict[int, Array]) -> Array:
                    return original.bind(*_overlay(primals, chosen), **params)

                return jax.jvp(apply, ({i: primals[i] for i in moving},), (moving,))

            return self._call_rewritten(push_forward, primals, moving)

        def transpose(cotangent: Any, *operands: Any, **params: Any) -> list[Any]:
            linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
            fixed = [None if i in linear else x for i, x in enumerate(operands)]

            def pull_back(cotangent: Array, fixed: Sequence[Any]) -> Any:
                def apply(chosen: dict[int, Array]) -> Array:
                    return original.bind(*_overlay(fixed, chosen), **params)

                return jax.linear_transpose(apply, linear)(cotangent)[0]

            pulled = self._call_rewritten(pull_back, ad.instantiate_zeros(cotangent), fixed)
            return _overlay([None] * len(operands), pulled)

        def batch(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
            implementation = None if None in axes else rule.in_lanes
            mapped = jax.vmap(functools.partial(if_plain, implementation, **params), tuple(axes))
            return self._call_rewritten(mapped, *operands), 0

        twin.def_impl(run_eagerly)
        twin.def_effectful_abstract_eval(original.abstract_eval)
        ad.primitive_jvps[twin] = jvp
        ad.primitive_transposes[twin] = transpose
        batching.primitive_batchers[twin] = batch
        mlir.register_lowering(twin, mlir.lower_fun(original.bind, multiple_results=False))
        lower_for_cpu = functools.partial(if_plain, rule.on_cpu)
        mlir.register_lowering(
            twin, mlir.lower_fun(lower_for_cpu, multiple_results=False), platform="cpu"
        )
        return twin


def _is_plain(aval: Any) -> bool:
    """Whether an array has a known size other than 0, and is not sharded over an explicit axis."""
    sized = all(not jax.export.is_symbolic_dim(size) and size > 0 for size in aval.shape)
    return sized and not any(aval.sharding.spec)


def _identical(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def _overlay(values: Sequence[Any], replacements: dict[int, Any]) -> list[Any]:
    return [replacements.get(i, value) for i, value in enumerate(values)]
