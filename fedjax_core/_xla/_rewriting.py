"""Swaps primitives in a jaxpr for twins that mean the same but compile to faster code.

It reaches inside `jit`, loops, `cond`, `checkpoint`, `shard_map` and custom derivatives. The result
can still be differentiated and batched.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from ._jaxprs import is_whole, map_equations, rewrite, trace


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

    def rewrite(self, jaxpr: Any) -> Any:
        """Takes an open or a closed jaxpr, and returns that very one if nothing is replaced."""
        return rewrite(jaxpr, lambda inner: map_equations(inner, self._replace))

    def _replace(self, equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive not in self._twins:
            return equation
        suits, twin = self._twins[equation.primitive]
        is_suited = suits(*(x.aval for x in equation.invars), **equation.params)
        return equation.replace(primitive=twin) if is_suited else equation

    def _call_rewritten(self, function: Callable[..., Any], *args: Any) -> Any:
        return trace(function, *args).rewritten(self.rewrite)(*args)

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
            suitable = implementation is not None and all(map(is_whole, [*types, result]))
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

        def batch(_: Any, operands: Sequence[Array], axes: Sequence[Any], **params: Any) -> Any:
            if all(axis is None for axis in axes):
                return twin.bind(*operands, **params), None
            implementation = None if None in axes else rule.in_lanes
            mapped = jax.vmap(functools.partial(if_plain, implementation, **params), tuple(axes))
            return self._call_rewritten(mapped, *operands), 0

        twin.def_impl(run_eagerly)
        twin.def_effectful_abstract_eval(original.abstract_eval)
        ad.primitive_jvps[twin] = jvp
        ad.primitive_transposes[twin] = transpose
        batching.fancy_primitive_batchers[twin] = batch
        mlir.register_lowering(twin, mlir.lower_fun(original.bind, multiple_results=False))
        lower_for_cpu = functools.partial(if_plain, rule.on_cpu)
        mlir.register_lowering(
            twin, mlir.lower_fun(lower_for_cpu, multiple_results=False), platform="cpu"
        )
        return twin


def _overlay(values: Sequence[Any], replacements: dict[int, Any]) -> list[Any]:
    return [replacements.get(i, value) for i, value in enumerate(values)]
