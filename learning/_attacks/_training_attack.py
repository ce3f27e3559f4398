"""What an attack on training is, and the client work in which the attackers carry it out."""

import dataclasses
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_instance
from fedjax_core._util._tracebacks import user_frames
from fedjax_core._util._trees import any_key, cast_like, select
from fedjax_core.aggregators import AggregationFactory
from fedjax_core.aggregators.attacks import Attack, Attackers, During, Unchanged

from .._round import Client, ClientResult, ClientWork, LearningProcess, Server, Trained, compose
from ..data import FederatedDataset

_KNOWLEDGE = "example", "position", "size", "rank", "round", "key"
_BATCHING = "batch_size", "epochs", "local_steps", "shuffle"
_OWN, _NESTED = "attack", "work_under_attack"


class TrainingAttack:
    """Attackers who change their examples, their training and their updates, in chosen rounds.

    Subclass it, and define any of its attributes and methods but `wrap`.

    A `client_step` may be `lambda client: client.replace(epochs=5).train(optax.sgd(0.05))`. It
    starts from the weights that the attacker received, and replaces only the update. That is
    `start - end`, even where honest clients send a gradient. The attacker's weight, metrics and
    kept state come from the algorithm's own training on the poisoned examples. A `client_step` is
    refused if clients get only a part of the model.

    Attributes:
      rounds: In which the attackers act, counted from 1: a `range`, or any whole numbers. In the
        others they are honest. By default they act in all.
      client_step: How an attacker trains on its poisoned examples: a function from a `Client` to
        a `Trained`, whose update is sent. By default it trains as the honest clients do.
      update: An attack from `aggregators.attacks`, which then changes what is sent.
    """

    rounds: Iterable[int] | None = None
    client_step: Callable[[Client], Trained] | None = None
    update: Attack = Unchanged()

    def poison(self, example: Any) -> Any:
        """A JAX method that gives what an attacker trains on in place of one example.

        It names what it needs, out of:

        - `example`: a dict with one row of each column;
        - `position`, `size`: the example's place from 0, among so many of this client;
        - `rank`: the attacker's place among the attackers, from 0;
        - `round`: counted from 1;
        - `key`: a random key for this example and round.
        """
        return example

    def triggered(self, data: FederatedDataset) -> FederatedDataset | None:
        """From a test set, the one on which a model's accuracy is the attack's success, if any."""
        return None

    def check(self, train: FederatedDataset, attackers: np.ndarray) -> None:
        """Raises if the attack does not suit this population, or the attackers at these indices."""

    @user_frames
    def wrap(
        self,
        process: LearningProcess,
        train: FederatedDataset,
        attackers: Attackers | Iterable[int] | float,
    ) -> LearningProcess:
        """The process in which the attackers carry this out, for `simulate` on the clean `train`.

        Its aggregator has the measurements that `Attack.wrap` gives.

        Args:
          process: Any algorithm.
          train: The population, against which the attack is checked.
          attackers: Indices into `train.client_ids`, a fraction of them, or `Attackers`.
        """
        check_instance("process", process, LearningProcess)
        check_instance("train", train, FederatedDataset)
        indices = Attackers(attackers).indices(train.num_clients)
        with jax.ensure_compile_time_eval():  # A sweep builds its process inside a trace.
            self.check(train, indices)
        aggregator = on_updates(self).wrap(process.aggregator, indices)
        return under_attack(process, aggregator, [self], indices)


def on_updates(attack: TrainingAttack) -> Attack:
    """The part of the attack that stands in front of the aggregator."""
    check_instance(f"{type(attack).__name__}.update", attack.update, Attack)
    return attack.update if attack.rounds is None else During(attack.update, attack.rounds)


def needs_key(attack: TrainingAttack) -> bool:
    return attack.client_step is not None or "key" in _parameters(attack)


def under_attack(
    process: LearningProcess,
    aggregator: AggregationFactory,
    options: Sequence[TrainingAttack | None],
    attackers: np.ndarray,
) -> LearningProcess:
    """The process with this aggregator, whose attackers follow one of the `options`.

    As in `attacks.Switch`, the fields `choice` and `attackers` of the state say which, and who.
    """
    broadcaster, work, _, finalizer = process._parts
    stated = process.settings or {}
    batching = {name: stated[name] for name in _BATCHING if name in stated}
    blank = Client(work.model, None, None, None, **batching)
    work = _AttackedWork(work, options, attackers, blank).as_client_work()
    settings = None
    if process.settings is not None:
        settings = {**stated, "aggregator": aggregator}
        settings |= {f"attack {i}": option for i, option in enumerate(options)}
    return compose(broadcaster, work, aggregator, finalizer, settings=settings)


class _AttackedWork:
    """Poisons the attackers' examples before `work`, and may replace their updates after it."""

    def __init__(
        self,
        work: ClientWork,
        options: Sequence[TrainingAttack | None],
        attackers: np.ndarray,
        blank: Client,
    ) -> None:
        self._work, self._blank = work, blank
        self._attacks = {i: option for i, option in enumerate(options) if option is not None}
        self._schedules = {i: on_updates(attack) for i, attack in self._attacks.items()}
        self._attackers = attackers if len(attackers) else np.array([-1], np.int32)
        # A key in the state changes the keys that follow it, so there is one only if it is used.
        self._has_key = any(map(needs_key, self._attacks.values()))

    def as_client_work(self) -> ClientWork:
        finish = self._work.server_step and self._server_step
        return dataclasses.replace(
            self._work, next=self._next, initialize=self._initialize, server_step=finish
        )

    def _initialize(self, *inputs: Any) -> Any:
        own = OrderedDict(attackers=self._attackers, choice=jnp.int32(0), round=jnp.int32(0))
        own |= {"key": any_key()} if self._has_key else {}
        inner = self._work.initialize(*inputs)
        # The process finds its clients' states by their name, so that stays where it is.
        is_open = isinstance(inner, OrderedDict) and not inner.keys() & {_OWN, _NESTED}
        return (inner if is_open else OrderedDict({_NESTED: inner})) | {_OWN: own}

    def _next(self, state: Any, weights: fc.Value, data: Any, *whole: fc.Value) -> Any:
        names = [name for name in state.type_signature.member.names if name != _OWN]
        is_nested = names == [_NESTED]
        own = fc.federated_map(lambda own: own | {"round": own["round"] + 1}, state[_OWN])
        ids, public = fc.federated_client_ids(), (own.attackers, own.choice, own["round"])
        role = {"role": fc.federated_map(self._role, (ids, *map(fc.federated_broadcast, public)))}
        if self._has_key:
            key = fc.federated_map(jax.random.fold_in, (own.key, own["round"]))
            role["key"] = fc.federated_split_key(key)
        is_timed = isinstance(data, tuple)  # The examples then come with what the clock says.
        examples = fc.federated_map(self._poisoned, (data.data if is_timed else data, role))
        data = data._replace(data=examples) if is_timed else examples

        inner = state[_NESTED] if is_nested else OrderedDict((x, state[x]) for x in names)
        inner, result, measured = self._work.next(fc.federated_zip(inner), weights, data, *whole)
        if any(attack.client_step is not None for attack in self._attacks.values()):
            if whole:
                raise ValueError(
                    "An attacker's own `client_step` trains the whole model, but this algorithm's "
                    "clients get only a part of it. Leave `client_step` out, so that the attackers "
                    "train as the others do."
                )
            update, *rest = result
            update = fc.federated_map(self._own_update, (update, weights, examples, role))
            result = ClientResult(update, *rest)

        def joined(inner: Any) -> Any:
            fields = [(_NESTED, inner)] if is_nested else [(x, inner[x]) for x in names]
            return OrderedDict([*fields, (_OWN, own)])

        # The round hands this state to the server's step as it is, if there is such a step.
        state = joined(inner) if self._work.server_step is None else (inner, joined)
        return fc.MeasuredProcessOutput(state, result, measured)

    def _server_step(self, server: Server) -> tuple[Any, Any]:
        assert self._work.server_step is not None
        inner, joined = server.state
        inner, update = self._work.server_step(server._replace(state=inner))
        return joined(inner), update

    def _role(self, client: Array, attackers: Array, choice: Array, round: Array) -> Any:
        """The option that this client follows in this round, which is -1 if it is honest."""
        rank = jnp.searchsorted(attackers, client, method="compare_all").astype(jnp.int32)
        acts = attackers.at[rank].get(mode="clip") == client
        for i, schedule in self._schedules.items():
            if isinstance(schedule, During):
                acts &= (choice != i) | schedule.acts_in(round)
        return {"option": jnp.where(acts, choice, -1), "rank": rank, "round": round}

    def _poisoned(self, data: fc.Sequence, given: Any) -> fc.Sequence:
        """A view of the examples, so that one loop trains the honest clients and the attackers."""
        role = given["role"]

        def example_at(position: Array) -> Any:
            example = clean = data[position]
            known = {**role, "example": clean, "position": position, "size": data.length}
            if self._has_key:
                known["key"] = jax.random.fold_in(jax.random.split(given["key"])[0], position)
            for i, attack in self._attacks.items():
                example = select(role["option"] == i, poisoned(attack, known), example)
            return example

        if data.max_length is None:
            raise ValueError("An attack on training needs cohorts as a data set makes them.")
        positions = jnp.arange(max(data.max_length, 1), dtype=jnp.int32)
        return fc.Sequence.from_arrays(positions, data.length).map(example_at)

    def _own_update(self, update: Any, weights: Any, data: fc.Sequence, given: Any) -> Any:
        role, key = given["role"], jax.random.split(given["key"])[1]
        client = self._blank.replace(weights=weights, key=key, round=role["round"] - 1)
        for i, attack in self._attacks.items():
            if attack.client_step is not None:
                # Clients that run side by side take both branches, and the honest must not linger.
                own = data.take(jnp.where(role["option"] == i, data.length, 0))
                train = functools.partial(_trained_update, attack, client.replace(data=own))
                update = jax.lax.cond(role["option"] == i, train, lambda x: x, update)
        return update


def _parameters(attack: TrainingAttack) -> list[str]:
    names = list(inspect.signature(attack.poison).parameters)
    if unknown := [name for name in names if name not in _KNOWLEDGE]:
        raise TypeError(
            f"`{type(attack).__name__}.poison` asks for `{unknown[0]}`, but an attacker can know "
            f"only: {', '.join(_KNOWLEDGE)}."
        )
    return names


def poisoned(attack: TrainingAttack, known: dict[str, Any]) -> Any:
    """The example that `attack.poison` gives, from all that it may ask for."""
    clean = known["example"]
    # A copy, as the method may well assign to it.
    known = known | {"example": jax.tree.map(lambda x: x, clean)}
    result = attack.poison(**{name: known[name] for name in _parameters(attack)})
    return _like(clean, result, f"`{type(attack).__name__}.poison` must give an example")


def _trained_update(attack: TrainingAttack, client: Client, honest: Any) -> Any:
    assert attack.client_step is not None
    trained, name = attack.client_step(client), f"`{type(attack).__name__}.client_step`"
    if not isinstance(trained, Trained):
        raise TypeError(f"{name} must return what `client.train` gives, but got {trained!r:.200}.")
    return _like(honest, trained.update, f"{name} must send an update")


def _like(honest: Any, forged: Any, demand: str) -> Any:
    """`forged`, in the containers and the dtypes of `honest`."""
    if isinstance(honest, dict) and isinstance(forged, dict) and honest.keys() == forged.keys():
        forged = type(honest)((name, forged[name]) for name in honest)
    forged = jax.tree.map(jnp.asarray, forged)
    if jax.tree.map(jnp.shape, forged) != jax.tree.map(jnp.shape, honest):
        raise TypeError(
            f"{demand} like an honest client's, {fc.type_of(honest)!s:.300}, but gave "
            f"{fc.type_of(forged)!s:.300}."
        )
    return cast_like(forged, honest)
