"""The built-in attacks: those of a fixed strength, and those that search for the most harmful."""

import inspect
import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import (
    check_above_zero,
    check_at_least_zero,
    check_float32,
    check_integer,
    check_number,
)
from fedjax_core._util._trees import cast_like, select, widen

from .._factory import factory_class
from .._norms import clip_by_l2_norm
from ._attack import Attack
from ._view import RoundView, distance, is_like

_STRENGTHS = tuple(tenths / 10 for tenths in range(101))
_SAME_HARM = 1e-5


@factory_class
class Unchanged(Attack):
    """Attackers send what they computed. It is a baseline, and measures an attack on the data."""

    def forge(self, own: ArrayTree) -> ArrayTree:
        return own


@factory_class
class SignFlip(Attack):
    """Each attacker negates its own value (Allen-Zhu et al., 2021)."""

    def forge(self, own: ArrayTree) -> ArrayTree:
        return jax.tree.map(jnp.negative, own)


@factory_class
class Scaling(Attack):
    """Each attacker multiplies its own value by `factor`, which may be negative.

    Attributes:
      factor: The boost. Against a mean of `n` clients, `n` replaces the model with the attacker's.
      max_norm: If given, what it sends is scaled down to this L2 norm, to pass under a bound.
    """

    factor: float | Array = 10.0
    max_norm: float | Array | None = None

    def __post_init__(self) -> None:
        _check_finite("factor", self.factor)
        if self.max_norm is not None:
            check_above_zero(max_norm=self.max_norm)
            check_float32(max_norm=self.max_norm)

    def forge(self, own: ArrayTree) -> ArrayTree:
        if self.max_norm is not None:  # Before the product, which could overflow.
            own = clip_by_l2_norm(own, self.max_norm / jnp.abs(jnp.float32(self.factor)))[0]
        return jax.tree.map(lambda x: x * jnp.asarray(self.factor, x.dtype), own)


@factory_class
class Gaussian(Attack):
    """Each attacker sends fresh normal noise with a mean of 0 (Blanchard et al., 2017)."""

    stddev: float | Array = 1.0

    def __post_init__(self) -> None:
        check_at_least_zero(stddev=self.stddev)
        check_float32(stddev=self.stddev)

    def forge(self, own: ArrayTree, key: Array) -> ArrayTree:
        leaves, tree = jax.tree.flatten(own)
        # One draw for all the leaves, because each draw is slow to compile.
        noise = jax.random.normal(key, (sum(x.size for x in leaves),), jnp.result_type(*leaves))
        pieces = jax.lax.split(noise * jnp.asarray(self.stddev, float), [x.size for x in leaves])
        shaped = [piece.reshape(x.shape) for piece, x in zip(pieces, leaves, strict=True)]
        return jax.tree.unflatten(tree, shaped)


@factory_class
class NaN(Attack):
    """Attackers send NaN in every entry."""

    def forge(self, own: ArrayTree) -> ArrayTree:
        return jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), own)


@factory_class
class InnerProductManipulation(Attack):
    """Attackers send `-strength` times the honest mean (Xie, Koyejo and Gupta, 2019)."""

    strength: float | Array = 2.0

    def __post_init__(self) -> None:
        check_at_least_zero(strength=self.strength)
        check_float32(strength=self.strength)

    def forge(self, mean: ArrayTree) -> ArrayTree:
        return self._at(self.strength, mean)

    @staticmethod
    def _at(strength: float | Array, mean: ArrayTree) -> ArrayTree:
        return jax.tree.map(lambda x: -x * jnp.asarray(strength, x.dtype), mean)


@factory_class
class ALittleIsEnough(Attack):
    """Attackers send the honest mean plus `strength` standard deviations (Baruch et al., 2019).

    The variance is divided by the number of honest clients. `strength` may be negative.
    """

    strength: float | Array = 1.5

    def __post_init__(self) -> None:
        _check_finite("strength", self.strength)

    def forge(self, mean: ArrayTree, std: ArrayTree) -> ArrayTree:
        return self._at(self.strength, mean, std)

    @staticmethod
    def _at(strength: float | Array, mean: ArrayTree, std: ArrayTree) -> ArrayTree:
        return jax.tree.map(lambda m, s: m + s * jnp.asarray(strength, s.dtype), mean, std)


@factory_class
class Mimic(Attack):
    """Attackers all copy one honest client (Karimireddy, He and Jaggi, 2022).

    Attributes:
      target: That client's index into the population. By default, and in a round in which it is
        absent or not honest, they copy the honest client with the lowest index.
    """

    target: int | None = None

    def __post_init__(self) -> None:
        if self.target is not None:
            check_integer("target", self.target, 0, 2**31 - 1)

    def forge(self, copied: ArrayTree) -> ArrayTree:
        return copied

    def observe(self, view: RoundView) -> dict[str, Any]:
        def rank(client: Array, honest_weight: Array) -> Array:
            preferred = (
                client if self.target is None else jnp.where(client == self.target, -1, client)
            )
            return jnp.where(honest_weight != 0, preferred, jnp.iinfo(jnp.int32).max)

        ranks = fc.federated_map(rank, (fc.federated_client_ids(), view.honest_weight))
        first = fc.federated_broadcast(fc.federated_min(ranks))
        is_copied = fc.federated_map(lambda a, b: jnp.float32(a == b), (ranks, first))
        return {"copied": view.average(fc.federated_map(widen, view.value), is_copied)}


def _check_finite(name: str, value: Any) -> None:
    if check_number(name, value) and not -math.inf < value < math.inf:
        raise ValueError(f"`{name}` must be finite, but got {value}.")
    check_float32(**{name: value})


@factory_class
class _Searching(Attack):
    strengths: Sequence[float] | Array = _STRENGTHS

    measured = ("strength",)
    _fixed: ClassVar[Any]  # The attack at one strength.

    def __post_init__(self) -> None:
        if self.strengths is _STRENGTHS or isinstance(self.strengths, jax.core.Tracer):
            return
        if not isinstance(self.strengths, Iterable):
            raise TypeError(f"`strengths` must be a list of numbers, but got {self.strengths!r}.")
        listed = getattr(self.strengths, "tolist", lambda: self.strengths)()
        strengths = tuple(self._fixed(strength).strength for strength in listed)
        if not strengths:
            raise ValueError("`strengths` must hold at least one number.")
        object.__setattr__(self, "strengths", strengths)

    def forge(self, strength: Array, **honest: ArrayTree) -> ArrayTree:
        return self._fixed._at(strength, **honest)

    def observe(self, view: RoundView) -> dict[str, Any]:
        output: Any = view.process.next.type_signature.result
        if not is_like(view.value, output["result"]):
            raise TypeError(
                f"{type(self).__name__} needs an aggregator whose result is like one client's "
                f"value, but got a result of {output['result']}."
            )
        aggregate = view.process.next.with_executor(fc.Executor(devices=1))

        def search(state: Any, key: Array, honest: Any, count: Array, cohort: fc.Sequence) -> Array:
            (ids, is_attacker, values, *weight), mask = cohort.padded()
            # Attackers know the server's state but not its coins: trials have noise of their own.
            state = fc.reseed(state, key)

            def harm(strength: Array) -> Array:
                def send(own: ArrayTree, is_attacker: Array) -> ArrayTree:
                    forged = cast_like(self.forge(strength, **honest), own)
                    return select(is_attacker & (count > 0), forged, own)

                inputs = jax.vmap(send)(values, is_attacker), *weight
                tried = aggregate(state, *(fc.ClientValues(x, ids=ids, mask=mask) for x in inputs))
                return distance(tried.result, honest["mean"])

            strengths = jnp.asarray(self.strengths, jnp.float32)
            harms = jax.lax.stop_gradient(jax.lax.map(harm, strengths))
            return strengths[jnp.argmax(harms >= harms.max() * (1 - _SAME_HARM))]

        statistics = inspect.signature(self._fixed().forge).parameters
        honest = {name: getattr(view, name) for name in statistics}
        clients = fc.federated_client_ids(), view.is_attacker, view.value, *view.weight
        inputs = (
            view.inner_state,
            view.key,
            honest,
            view.honest_count,
            fc.federated_collect(clients),
        )
        return {**honest, "strength": fc.federated_map(search, inputs)}


@factory_class
class SearchingInnerProductManipulation(_Searching):
    """`InnerProductManipulation`, at the strength that moves each round's result the furthest.

    Trials start from the aggregator's state and leave it as it was. They draw noise of their own.
    The strength that was used is measured as `strength`.

    Attributes:
      strengths: Those to try, by default 0, 0.1, ... 10. Each costs one more aggregation a round.
        Of equally harmful ones, the first is used.
    """

    _fixed = InnerProductManipulation


@factory_class
class SearchingALittleIsEnough(_Searching):
    """`ALittleIsEnough`, with the search and setting of `SearchingInnerProductManipulation`."""

    _fixed = ALittleIsEnough
