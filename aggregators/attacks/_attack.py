"""What an attack is, and the factory that puts one in front of an aggregator."""

import abc
import dataclasses
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_integer
from fedjax_core._util._trees import cast_like, select, widen

from .._factory import (
    AggregationFactory,
    Output,
    Surrounding,
    call_text,
    check_is_factory,
    input_types,
    wrap,
)
from .._settings import check_seed, server_key
from .._value_types import check_floating
from .._weights import next_with_weights
from ._attackers import Attackers
from ._view import RoundView, is_like, norm

_OWN_KNOWLEDGE = ("own", "key")
_STATISTICS = ("mean", "std", "honest_count", "attacker_count")


class Attack(abc.ABC):
    """What attackers send in place of their values. Subclass it, and define `forge`.

    Attributes:
      measured: The names of those results of `observe` that are also reported as measurements.
    """

    measured: ClassVar[tuple[str, ...]] = ()

    @property
    @abc.abstractmethod
    def forge(self) -> Callable[..., ArrayTree]:
        """A JAX method that gives one attacker's value. It names what it needs, out of:

        - `own`: the value that this client computed;
        - `key`: a random key for this client and round;
        - `mean`, `std`: by entry, over the round's honest clients, weighted if the aggregator is;
        - `honest_count`, `attacker_count`: in this round;
        - whatever `observe` gives.

        An attack that needs no more than `own` and `key` streams. One that does need more leaves
        a round without honest clients as it is.
        """

    def observe(self, view: RoundView) -> dict[str, Any]:
        """Further arguments of `forge`, by name. It uses intrinsics, and gives server values.

        For example, it may return `{"largest": fc.federated_max(peaks)}`, where `peaks` is mapped
        from `view.value`. `forge` can then have a parameter `largest`.
        """
        return {}

    def wrap(
        self,
        inner: AggregationFactory,
        attackers: Attackers | Iterable[int] | float,
        *,
        seed: int | None = None,
    ) -> AggregationFactory:
        """A factory in which the attackers' values are forged, and then `inner` aggregates.

        It is weighted if `inner` is, and attackers keep their weights. It measures `attacked`
        (the inner measurements), `attacker_count`, `honest_count`, `honest_error` (the L2
        distance from the result to the honest mean) and `honest_norm` (that mean's norm). If
        `inner` reports its clients' weights, `attacker_weight` is the attackers' share of them.

        Without honest clients, `honest_error` is 0 unless the result is NaN or Inf. `upload_bits`
        is that of `inner`, but `fc.communication` also counts the attack's own sums.

        Forged values pass through all of `inner`. To forge what comes out of a step, put that step
        outside, as in `client_momentum_factory(0.9, attack.wrap(rule, attackers))`.

        Args:
          inner: The aggregator under test.
          attackers: Indices into the population, a fraction of it, or `Attackers`.
          seed: For the attack's noise. It has no part in who attacks.
        """
        check_is_factory("inner", inner)
        check_seed(seed)
        for option in _options(self):
            if type(option).observe is Attack.observe:
                option._check_arguments(observed={})
        return _Attacked(self, inner, Attackers(attackers), seed)

    def _parameters(self) -> list[str]:
        parameters = inspect.signature(self.forge).parameters.values()
        return [p.name for p in parameters if p.kind is not p.VAR_KEYWORD]

    def _check_arguments(self, observed: dict[str, Any]) -> None:
        known = (*_OWN_KNOWLEDGE, *_STATISTICS, *observed)
        if unknown := [name for name in self._parameters() if name not in known]:
            raise TypeError(
                f"`{type(self).__name__}.forge` asks for `{unknown[0]}`, but an attacker can know "
                f"only: {', '.join(known)}. Define `observe` to add more."
            )

    def _from_server(self, view: RoundView) -> dict[str, Any]:
        """What the server broadcasts to the attackers. It is empty if they act alone."""
        self._check_arguments(observed := self.observe(view))
        needed = (name for name in self._parameters() if name in _STATISTICS)
        arguments = {name: getattr(view, name) for name in needed} | observed
        return {"arguments": arguments, "honest_count": view.honest_count} if arguments else {}

    def _send(self, own: ArrayTree, shared: dict[str, Any], key: Array | None) -> ArrayTree:
        """One attacker's value, given what `_from_server` made."""
        known = {"own": widen(own), "key": key}
        arguments = {name: x for name, x in known.items() if name in self._parameters()}
        forged = self.forge(**arguments, **shared.get("arguments", {}))
        if jax.tree.map(jnp.shape, forged) != jax.tree.map(jnp.shape, own):
            raise TypeError(
                f"`{type(self).__name__}.forge` must give a value like a client's own, "
                f"{fc.type_of(own)}, but gave {fc.type_of(forged)}."
            )
        return cast_like(select(shared.get("honest_count", 1) > 0, forged, own), own)


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class During(Attack):
    """An attack in chosen rounds only. In the others, the attackers count as honest clients.

    Attributes:
      attack: What the attackers do in those rounds.
      rounds: Counted from 1, as in a history: a `range`, or any whole numbers.
    """

    attack: Attack
    rounds: range | tuple[int, ...]

    def __init__(self, attack: Attack, rounds: Iterable[int]) -> None:
        if not isinstance(attack, Attack) or isinstance(attack, Switch | During):
            raise TypeError(f"During needs a single attack, but got {attack!r}.")
        if not isinstance(rounds, Iterable):
            raise TypeError(f"`rounds` must be such as [5] or range(1, 11), but got {rounds!r}.")
        if not (isinstance(rounds, range) and rounds.step > 0):
            rounds = tuple(sorted({check_integer("rounds", x, 1) for x in rounds}))
        if not rounds:
            raise ValueError("`rounds` must name at least one round.")
        for end in (rounds[0], rounds[-1]):
            check_integer("rounds", end, 1)
        vars(self).update(attack=attack, rounds=rounds, measured=attack.measured)

    @property
    def forge(self) -> Callable[..., ArrayTree]:
        return self.attack.forge

    def observe(self, view: RoundView) -> dict[str, Any]:
        return self.attack.observe(view)

    def acts_in(self, number: Array) -> Array:
        """Whether the round of this number, which may be traced, is among `rounds`."""
        if isinstance(rounds := self.rounds, tuple):
            return jnp.isin(number, np.array(rounds, np.int32))
        is_on_step = (number - rounds[0]) % min(rounds.step, rounds[-1]) == 0
        return (rounds[0] <= number) & (number <= rounds[-1]) & is_on_step

    def __repr__(self) -> str:
        return call_text("During", self.attack, self.rounds)


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Switch(Attack):
    """One of several attacks, picked by the int32 `choice` in the state, which starts at 0.

    The aggregator is compiled once for all of them. Every round gathers what any of them needs.

    The sorted indices in the state's `attackers` say who attacks. You may set both fields between
    rounds.
    """

    options: tuple[Attack, ...]

    def __init__(self, *options: Attack) -> None:
        if not options:
            raise ValueError("Switch needs at least one attack.")
        for option in options:
            if not isinstance(option, Attack) or isinstance(option, Switch):
                raise TypeError(f"Switch needs single attacks, but got {option!r}.")
        object.__setattr__(self, "options", options)

    def forge(self, own: ArrayTree, brief: dict[str, Any], key: Array | None) -> ArrayTree:
        branches = [
            functools.partial(option._send, own, brief.get(f"option_{i}", {}), key)
            for i, option in enumerate(self.options)
        ]
        return jax.lax.switch(brief["choice"], branches)

    _send = forge  # type: ignore[assignment]

    def _from_server(self, view: RoundView) -> dict[str, Any]:
        shared = {f"option_{i}": option._from_server(view) for i, option in enumerate(self.options)}
        return {"choice": view._state["choice"], **{k: v for k, v in shared.items() if v}}

    def __repr__(self) -> str:
        return call_text("Switch", *self.options)


def _options(attack: Attack) -> tuple[Attack, ...]:
    return attack.options if isinstance(attack, Switch) else (attack,)


def _at_work(attack: Attack, state: dict[str, Any]) -> Array:
    """The attackers of the round after `state["round"]`. No client has the index -1."""
    number = state["round"] + 1
    acts = [x.acts_in(number) if isinstance(x, During) else True for x in _options(attack)]
    return jnp.where(jnp.array(acts)[state.get("choice", 0)], state["attackers"], -1)


def _sent(attack: Attack, view: RoundView, shared: dict[str, Any]) -> fc.Value:
    """What each client sends: its own value if it is honest, and otherwise the attack's."""

    def send(is_attacker: Array, known: dict[str, Any]) -> ArrayTree:
        own, shared, key = known["own"], known.get("shared", {}), known.get("key")
        return jax.lax.cond(is_attacker, lambda: attack._send(own, shared, key), lambda: own)

    known = {"own": view.value}
    if shared:
        known["shared"] = fc.federated_broadcast(shared)
    if any("key" in option._parameters() for option in _options(attack)):
        known["key"] = fc.federated_split_key(view.key)
    return fc.federated_map(send, (view.is_attacker, known))


@dataclasses.dataclass(frozen=True, repr=False)
class _Attacked(Surrounding):
    attack: Attack
    inner: AggregationFactory
    attackers: Attackers
    seed: int | None

    @property
    def needs_population(self) -> bool:
        return self.attackers.needs_population or self.inner.needs_population

    def check_population(self, population: int) -> None:
        self.attackers.indices(population)
        self.inner.check_population(population)

    def upload_bits(self, value_type: Any, weight_type: Any = None) -> int:
        """Those of the inner factory: what attackers overhear is no part of the protocol."""
        return self.inner.upload_bits(value_type, weight_type)

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        types = input_types(self, value_type, weight_type)
        check_floating(types[0], type(self.attack).__name__)
        # `streams` and `upload_bits` trace a round for a nominal population of one.
        is_nominal = population == 1 and not self.attackers.needs_population
        indices = self.attackers.indices(None if is_nominal else population)

        # A caller may change these fields of the state.
        fields: dict[str, Any] = {
            "attackers": indices if len(indices) else np.array([-1], np.int32)
        }
        if isinstance(self.attack, Switch):
            fields["choice"] = np.int32(0)
        if any(isinstance(option, During) for option in _options(self.attack)):
            fields["round"] = np.int32(0)

        def initialize(process: fc.AggregationProcess) -> OrderedDict[str, Any]:
            return OrderedDict(
                inner_agg=process.initialize(),
                key=server_key(self.seed, "attack"),
                **{name: fc.federated_value(x, fc.SERVER) for name, x in fields.items()},
            )

        def step(process: fc.AggregationProcess, state: Any, value: Any, *weight: Any) -> Output:
            kept, attackers = {name: state[name] for name in fields}, state["attackers"]
            if "round" in kept:
                attackers = fc.federated_map(functools.partial(_at_work, self.attack), kept)
                kept["round"] += 1
            view = RoundView(process, state, value, weight, self.uses_weights, attackers)
            shared = self.attack._from_server(view)
            inputs = view.inner_state, _sent(self.attack, view, shared), *weight
            reporting = next_with_weights(process)
            output, weights = reporting(*inputs) if reporting else (process.next(*inputs), None)
            measured = OrderedDict(
                attacked=output.measurements,
                attacker_count=view.attacker_count,
                honest_count=view.honest_count,
            )
            if weights is not None:
                measured["attacker_weight"] = view._attacker_share(weights)
            if is_like(value, output.result.type_signature):
                measured["honest_error"] = view._error(output.result)
                measured["honest_norm"] = fc.federated_map(norm, view.mean)
            measured |= {name: shared["arguments"][name] for name in self.attack.measured}
            state = OrderedDict(inner_agg=output.state, key=view._next_key, **kept)
            return Output(state, output.result, measured)

        # Attackers who see an honest client repeat its influence, beyond any one client's clip.
        act_alone = all(
            set(option._parameters()) <= set(_OWN_KNOWLEDGE) for option in _options(self.attack)
        )
        factory = wrap(
            self.inner, step, initialize=initialize, description=repr(self), per_client=act_alone
        )
        return factory.create(*types, population=population)

    def __repr__(self) -> str:
        return call_text(f"{self.attack!r}.wrap", self.inner, self.attackers, seed=self.seed)
