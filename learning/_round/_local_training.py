"""Client work from one client's function: keys, state, screening and pooled metrics."""

import dataclasses
import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

import fedjax_core as fc
from fedjax_core._util._checks import check_flags, check_instance, check_optimizer
from fedjax_core._util._trees import all_finite, any_key, select
from fedjax_core.aggregators import AggregationFactory
from fedjax_core.aggregators.privacy import DPSGD

from .._scores._sums import pooled
from ..models._model import Model, ModelWeights, as_weights
from ..models._paths import Paths, chosen, completed, excluding, including, listing, paths_of
from . import _sparse
from ._client import Client, Trained
from ._extras import changed_leaves, float_changes, holds_data
from ._optimizers import at_round
from ._parts import ClientResult, ClientWork, Output, Server, stateful_client_work
from ._private_client import check_private_training, map_privately
from ._timing import Timed, with_timing

_CLOCK = "key", "round"


def local_training(
    model: Model,
    optimizer: optax.GradientTransformation | None,
    *,
    batch_size: int = 20,
    epochs: int = 1,
    local_steps: int | None = None,
    shuffle: bool = True,
    client_weighting: Literal["examples", "uniform"] | None = "examples",
    aggregator: AggregationFactory | None = None,
    client_step: Callable[[Client], Trained] | None = None,
    server_step: Callable[[Server], tuple[Any, Any]] | None = None,
    initialize: Callable[[ModelWeights, Any], Mapping[str, Any]] | None = None,
    initialize_client: Callable[[ModelWeights], Any] | None = None,
    shared: Callable[[Any], Any] | None = None,
    upload_like: Callable[[Any], Any] | None = None,
    example_privacy: DPSGD | None = None,
    local: Paths | None = None,
    keep_local: bool = True,
    personalize: Callable[[Client], Client] | None = None,
    sparse: Mapping[str, int] | None = None,
) -> ClientWork:
    """Client work in which each client goes over its batches. By default it is FedAvg's.

    A client is rejected if anything that it sends is NaN or Inf. It then sends zeros
    with weight 0, keeps its old state, and counts in `rejected_clients` and in no other metric.

    Args:
      model: What to train.
      optimizer: The clients' optax optimizer, or `None` if `client_step` needs none.
      batch_size: Examples a step. A pass's last batch may be short.
      epochs: Passes over a client's examples.
      local_steps: In place of `epochs`: every client with examples takes exactly so many steps,
        in as many passes as that needs.
      shuffle: Whether each pass takes the examples in a new random order.
      client_weighting: `"examples"` weighs a client by the examples that it holds, times
        `epochs`, and `"uniform"` gives each client the weight 1. `None` is the first, or the
        second if `aggregator` is unweighted.
      aggregator: The one that `compose` will get, which `client_weighting` must suit.
      client_step: A local function from a `Client` to a `Trained`. By default it is
        `lambda client: client.train(optimizer)`.
      server_step: Is written with intrinsics, and runs between the aggregator and the finalizer.
        From a `Server` it gives the server's new state, and the update for the finalizer.
      initialize: A local function from the initial `ModelWeights` and the number of clients to the
        server's state, a dict. The number is `None` unless clients keep a state.
      initialize_client: A local function from the initial `ModelWeights` to every client's first
        state, which is kept as in `stateful_client_work`.
      shared: From the server's state to the part of it that clients get. By default they get none.
      upload_like: As for `ClientWork`.
      example_privacy: Makes `Client.train` and `Client.gradient` take steps of DP-SGD, and refuses
        any other reading of the examples. It needs `local_steps`.
      local: The weights and running statistics that stay on each client: paths or glob patterns,
        or a function from a path to a bool. They start as the initial model's.
      keep_local: Whether a client keeps them between rounds. If not, it starts them afresh.
      personalize: A local function that prepares a `Client` to be scored: it gives a copy with the
        `weights` to score, and perhaps other `data`. It gets the server's weights with the client's
        local ones, its `state`, and its test examples, which are `None` in `get_model_weights`.
      sparse: For the path of each embedding table, the most rows that one client touches. A client
        downloads, trains and uploads only the rows that the model looks up for its examples.
    """
    check_instance("model", model, Model)
    check_flags(keep_local=keep_local)
    own_paths = _local_paths(model, local)
    keeps_local, limits = (
        keep_local and bool(own_paths),
        _sparse.row_limits(model, sparse, own_paths),
    )
    has_table = keeps_local or initialize_client is not None
    if limits and any(
        x is not None for x in (initialize_client, shared, upload_like, example_privacy)
    ):
        raise ValueError(
            "With `sparse` a client has only some rows of a table, so it goes with none of "
            "`example_privacy`, `initialize_client`, `shared` and `upload_like`."
        )
    new_client = functools.partial(
        Client,
        model,
        batch_size=batch_size,
        epochs=epochs,
        local_steps=local_steps,
        shuffle=shuffle,
        _local=own_paths,
    )
    new_client(None, None, None)  # Checks the settings.
    if example_privacy is not None:
        check_private_training(example_privacy, local_steps)
    is_uniform = _is_uniform(client_weighting, aggregator)
    if client_step is None or optimizer is not None:
        check_optimizer("client_optimizer", optimizer)

    def first_state(weights: ModelWeights, population: int | None = None) -> Any:
        own = {} if initialize is None else initialize(weights, population)
        if not isinstance(own, Mapping) or own.keys() & _CLOCK:
            raise TypeError(
                "`initialize` must give a dict without the names `key` and `round`, which are "
                f"taken, but gave {str(own)[:200]}."
            )
        # The process's seed replaces the key.
        return OrderedDict(key=any_key(), round=jnp.int32(0), **own)

    def first_row(weights: ModelWeights) -> Any:
        state = None if initialize_client is None else initialize_client(weights)
        return _row(weights, state, own_paths) if keeps_local else state

    def scored(weights: ModelWeights, kept: Any, data: Any, key: Any) -> tuple[ModelWeights, Any]:
        if keeps_local:
            weights, kept = completed(kept["local"], weights), kept["state"]
        client = new_client(weights, data, key, state=kept)
        client = client if personalize is None else personalize(client)
        check_instance("personalize(client)", client, Client)
        return client.weights, client.data

    def work(state: fc.Value, kept: Any, weights: Any, data: Any, server: Any = None) -> Output:
        timed = data if isinstance(data, Timed) else Timed(data)
        blank = new_client(None, None, None)  # Its copies share one trace of the model.

        def train_client(given: Any) -> Any:
            return visit(blank.replace(**given))

        def visit(client: Client) -> Any:
            client = client.replace(state=at_round(client.state, client.round))
            trained = client.train(optimizer) if client_step is None else client_step(client)
            _check_step(trained, server_step is not None, initialize_client is not None)
            return _screened(client, trained, is_uniform, keeps_local)

        own = _own(
            state if initialize is None else fc.federated_map(at_round, (state, state.round))
        )
        key = fc.federated_map(jax.random.fold_in, (state.key, state.round))
        given = OrderedDict(weights=weights, data=timed.data, key=fc.federated_split_key(key))
        if limits:
            given["weights"], given["_rows"], rows = _sparse.download(
                model, limits, server, weights, timed.data
            )
        if own_paths:
            start = kept.local if keeps_local else _first_local(server, own_paths)
            given["weights"] = fc.federated_map(completed, (start, given["weights"]))
        given["round"] = fc.federated_broadcast(state.round)
        if shared is not None:
            given["shared"] = fc.federated_broadcast(shared(own))
        if initialize_client is not None:
            given["state"] = kept.state if keeps_local else kept
        given = with_timing(given, timed)
        result, sums, direct, kept_now = (
            fc.federated_map(train_client, (given,))
            if example_privacy is None
            else map_privately(example_privacy, blank, visit, given, key)
        )
        next_state = OrderedDict(key=state.key, round=state.round + 1, **own)
        handed_on = next_state if server_step is None else (next_state, direct)
        metrics = pooled(sums)
        if limits:
            metrics = fc.federated_map(lambda x, n: OrderedDict(x, sparse_rows=n), (metrics, rows))
        return Output(handed_on, (result, kept_now) if has_table else result, metrics)

    def finish(server: Server) -> tuple[Any, Any]:
        assert server_step is not None
        state, direct = server.state["server"] if has_table else server.state
        if server.is_private and holds_data(direct):
            raise ValueError(
                "This algorithm's clients send values that would go around the private aggregator "
                "and reach the model without noise. Send them as part of the update, as mime_lite "
                "does with aggregate_gradients=True, or use another algorithm."
            )
        new, update = server_step(server._replace(state=_own(state), direct=direct))
        new, names = _by_name(new), list(_own(state))
        if not isinstance(new, Mapping) or new.keys() != set(names):
            raise TypeError(
                f"`server_step` must give a dict with `initialize`'s names, {names}, and then "
                f"the update, but the first of its results is {str(new)[:200]}."
            )
        state = OrderedDict(state, **{name: new[name] for name in names})
        return server.state | {"server": state} if has_table else state, update

    scoring = scored if own_paths or personalize is not None else None
    if has_table:
        whole = stateful_client_work(model, work, first_row, first_state, personalize=scoring)
    else:
        whole = ClientWork(model, lambda state, *inputs: work(state, None, *inputs), first_state)
    return dataclasses.replace(
        whole,
        server_step=server_step and finish,
        upload_like=upload_like,
        is_timed=True,
        local=own_paths,
        sparse=limits,
        personalize=scoring,
    )


def _local_paths(model: Model, local: Any) -> frozenset[str]:
    """Frozen weights are the same on all clients, so they need no copies."""
    if local is None:
        return frozenset()
    is_listed = isinstance(local, list | tuple) and all(isinstance(x, str) for x in local)
    if not (is_listed or isinstance(local, str) or callable(local)):
        raise TypeError(
            "`local` must be a path such as 'head*', a list of paths, or a function from a path to "
            f"a bool, but got {local!r}."
        )
    names = [name for name in paths_of(as_weights(model._shapes)) if name not in model.frozen]
    if not (found := chosen(names, local, "local")):
        raise ValueError(f"`local` is {local!r}, which matches no parameter. {listing(names)}")
    return frozenset(found)


def _first_local(server: fc.Value, paths: frozenset[str]) -> fc.Value:
    """The server never changes its copy of the local weights."""
    return fc.federated_broadcast(fc.federated_map(lambda w: including(w, paths), (server,)))


def _row(weights: ModelWeights, state: Any, paths: frozenset[str]) -> Any:
    return OrderedDict(local=including(weights, paths), state=state)


def _is_uniform(weighting: str | None, aggregator: AggregationFactory | None) -> bool:
    if weighting not in ("examples", "uniform", None):
        raise ValueError(
            f"`client_weighting` must be 'examples' or 'uniform', but got {weighting!r}."
        )
    if aggregator is None:
        return weighting == "uniform"
    check_instance("aggregator", aggregator, AggregationFactory)
    if weighting == "examples" and not aggregator.is_weighted:
        raise ValueError(
            f"client_weighting='examples' needs a weighted aggregator, but {aggregator!r} is "
            "unweighted. Pass client_weighting=None, or use MeanFactory()."
        )
    return weighting == "uniform" or not aggregator.is_weighted


def _by_name(state: Any) -> Any:
    """A dict as it is, or the fields of a placed struct as a dict."""
    if not isinstance(state, fc.Value):
        return state
    struct = getattr(state.type_signature, "member", state.type_signature)
    return (
        OrderedDict(zip(struct.names, state, strict=True))
        if isinstance(struct, fc.StructType)
        else state
    )


def _own(state: Any) -> OrderedDict[str, fc.Value]:
    """The part of the server's state that `initialize` made."""
    return OrderedDict((name, x) for name, x in _by_name(state).items() if name not in _CLOCK)


def _check_step(trained: Any, has_server_step: bool, has_table: bool) -> None:
    if not isinstance(trained, Trained):
        raise TypeError(
            "`client_step` must return what `client.train` gives, or that result's `send(...)`, "
            f"but returned a {type(trained).__name__}."
        )
    if trained._direct is not None and not has_server_step:
        raise TypeError("The clients send `direct` values, but no `server_step` receives them.")
    if trained._state is not None and not has_table:
        raise TypeError("The clients keep a `state`, so local_training needs `initialize_client`.")


def _screened(
    client: Client, trained: Trained, is_uniform: bool, keeps_local: bool
) -> tuple[Any, ...]:
    """The `ClientResult`, the sums of the metrics, the direct values and the client's row."""
    own = including(trained.weights.trainable, client._local)
    if jax.tree.leaves(own) and trained.optimizer_state is None:
        raise ValueError(
            "These clients take no step, so their `local` weights would never be trained. Keep "
            "only running statistics local, or use fed_avg."
        )
    weight = trained._weight
    if weight is None:
        weight = 1 if is_uniform else trained._examples
    checked = trained._update
    if checked is None:
        # XLA would store an update that two steps read, so the check reads its negative.
        checked = jax.tree.map(jnp.subtract, trained.weights.trainable, trained._start.trainable)
    extras, received = _changed_state(client, trained)
    changes = float_changes(extras, received)
    is_finite = all_finite((checked, trained._weight, trained._direct, changes, own))
    sent = trained.update, jnp.float32(weight), trained._sums, trained._direct
    old, new = client.state, client.state if trained._state is None else trained._state
    if keeps_local:
        old, new = (
            _row(client.weights, old, client._local),
            _row(trained.weights, new, client._local),
        )
    extras, received = (excluding(x, client._local) for x in (extras, received))
    rejected = jax.tree.map(jnp.zeros_like, sent), (received, old)
    (update, weight, sums, direct), (extras, state) = select(
        is_finite, (sent, (extras, new)), rejected
    )
    sums = OrderedDict(sums, rejected_clients=jnp.int32(~is_finite))
    if client._rows is not None:
        update = _sparse.as_rows(update, client._rows)
    return ClientResult(update, weight, extras), sums, direct, state


def _changed_state(client: Client, trained: Trained) -> tuple[Any, Any]:
    """The non-trainable leaves that are no longer those that the client received, and those."""
    if not trained._has_extras:
        return None, None
    new, old = trained.weights.non_trainable, client.weights.non_trainable
    changes = list(map(operator.is_not, jax.tree.leaves(new), jax.tree.leaves(old)))
    return changed_leaves(new, changes), changed_leaves(old, changes)
