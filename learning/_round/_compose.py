"""Joins four parts into an algorithm, and shows it in a notebook."""

import html
import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fedjax_core as fc
from fedjax_core._util._checks import MAX_SEED, check_instance, check_integer
from fedjax_core._util._sharing import share
from fedjax_core._util._tracebacks import user_frames
from fedjax_core._util._trees import any_key, is_key
from fedjax_core.aggregators import AggregationFactory, MeanFactory

from .._scores._client_metrics import ClientMetrics
from ..data import FederatedDataset
from ..models._model import Model, ModelVersions, ModelWeights, as_weights
from ._parts import Broadcaster, ClientWork, Finalizer, optimizer_finalizer
from ._population import id_words, rows_of
from ._round import Parts, build_round, refuse_weights, upload_type
from ._scoring import client_scorer
from ._sparse import is_averaged, row_bits

_MOST_ARRAYS = 40
_LEFT = 'style="text-align:left;vertical-align:top;padding-right:1em"'


class LearningProcess:
    """A federated algorithm, as `compose` makes it."""

    def __init__(
        self,
        parts: Parts,
        settings: Mapping[str, Any] | None,
        population: int | None = None,
        _owners: Any = None,
    ) -> None:
        self._parts, self._settings, self._population = parts, settings, population
        self._owners = _owners
        is_complete = population is not None or not self.needs_population
        self._copy: LearningProcess | None = None
        self._versions = ModelVersions(self.model)
        self._computations = self._build() if is_complete else None

    def _build(self) -> tuple[fc.Computation, fc.Computation]:
        return build_round(self._parts, self._population, self._owners, self._versions)

    @property
    def model(self) -> Model:
        """What it trains."""
        return self._parts.client_work.model

    @property
    def aggregator(self) -> AggregationFactory:
        """The factory that aggregates the clients' updates."""
        return self._parts.aggregator

    @property
    def upload_type(self) -> fc.Type:
        """The type of what one client gives the aggregator."""
        return upload_type(self._parts)

    @property
    def upload_bits(self) -> int:
        """The bits of one client's update, as the aggregator counts them, with any sparse rows."""
        tables = self._parts.client_work.sparse if is_averaged(self.aggregator) else None
        rows = row_bits(self.model, tables) if tables else 0
        return self.aggregator.upload_bits(self.upload_type) + rows

    @property
    def settings(self) -> Mapping[str, Any] | None:
        """The settings that were given to `compose`, or `None`."""
        return self._settings

    @property
    def next(self) -> fc.Computation:
        """The computation `next(state, cohort)`, which gives `(state, metrics)`."""
        return self._built()[1]

    @property
    def needs_population(self) -> bool:
        """Whether it keeps a table by client, so that it needs `for_population`."""
        return self._parts.client_work.needs_population or self.aggregator.needs_population

    @property
    def is_personalized(self) -> bool:
        """Whether each client has weights of its own, which `evaluate_clients` scores."""
        return self._parts.client_work.personalize is not None

    def for_population(self, num_clients: int | FederatedDataset) -> "LearningProcess":
        """This process, with its tables by client sized for a population. `simulate` calls it.

        Give the training set, or the number of clients if their ids are 0, 1, 2 and so on. If a
        function that the model calls has been redefined, the round is traced anew.
        """
        ids = num_clients.client_ids if isinstance(num_clients, FederatedDataset) else None
        num_clients = check_integer("num_clients", num_clients if ids is None else len(ids), 1)
        owners = None
        if self._parts.client_work.keeps_weights:
            owners = id_words(np.arange(num_clients) if ids is None else ids)
        return self._sized(num_clients, owners)

    def _sized(self, num_clients: int, owners: Any) -> "LearningProcess":
        def fits(process: LearningProcess) -> bool:
            return num_clients == process._population and np.array_equal(owners, process._owners)

        self.aggregator.check_population(num_clients)
        if self._versions.forget_if_changed():
            self._computations = self._build()
        if not self.needs_population or fits(self):
            return self
        # The copy is kept, so that a second run compiles nothing, or notices a redefinition.
        if self._copy is None or not fits(self._copy):
            self._copy = LearningProcess(self._parts, self._settings, num_clients, owners)
        return self._copy._sized(num_clients, owners)

    def _built(self) -> tuple[fc.Computation, fc.Computation]:
        if self._computations is None:
            part = self.aggregator if self.aggregator.needs_population else "This algorithm"
            given = "train" if self._parts.client_work.keeps_weights else "train.num_clients"
            raise ValueError(
                f"{part} keeps a table by client, so it needs the size of the population. "
                f"Use process = process.for_population({given})."
            )
        return self._computations

    def initialize(self, seed: int = 0) -> OrderedDict[str, Any]:
        """The first state. The initial weights and all later randomness follow from `seed`."""
        if isinstance(seed, jax.core.Tracer):
            return self._built()[0](seed.astype(jnp.uint32))
        state = self._built()[0](np.uint32(check_integer("seed", seed, 0, MAX_SEED)))
        # Any of these may be frozen, and then nothing needs to copy it.
        jax.tree.map(share, self.get_model_weights(state).non_trainable)
        return state

    def get_model_weights(self, state: Any, client: int | str | None = None) -> ModelWeights:
        """The server's model, or the weights of the client with this id.

        The server's copy of weights that are `local` stays as it was at the start.
        """
        work, weights = self._parts.client_work, state["model_weights"]
        if client is None or work.personalize is None:
            return weights
        if not work.keeps_weights:
            raise ValueError(
                "This algorithm's clients keep no weights, but make them from their examples. "
                "Score them with `evaluate_clients`."
            )
        if isinstance(client, bool) or not isinstance(client, int | str | np.integer):
            raise TypeError(f"`client` must be one client's id, but got {client!r}.")
        if (row := rows_of([client], state["population"]["ids"])[0]) < 0:
            raise ValueError(
                f"No training client has the id {client!r}. If you run the rounds by hand, give "
                "the process the ids, with for_population(train)."
            )
        kept = jax.tree.map(lambda column: column[row], self.get_client_states(state))
        return work.personalize(weights, kept, None, any_key())[0]

    @user_frames
    def evaluate_clients(
        self,
        state: Any,
        data: FederatedDataset,
        *,
        batch_size: int | None = None,
        seed: int = 0,
        higher_is_better: Mapping[str, bool] | None = None,
    ) -> ClientMetrics:
        """As `learning.evaluate_clients`, but each client is scored with its own weights.

        If clients keep weights, those of `data` are matched with the training clients by id.
        """
        work = self._parts.client_work
        return client_scorer(work, data, batch_size, seed, higher_is_better)(state)

    def get_client_states(self, state: Any) -> Any:
        """What each client keeps between rounds, with one row for each of `train.client_ids`."""
        work = state["client_work"] if self._parts.client_work.needs_population else None
        if not isinstance(work, Mapping) or "clients" not in work:
            raise ValueError(
                "This algorithm's clients keep no state. Those of `scaffold` and of "
                "`stateful_client_work` do; an aggregator's tables are in state['aggregator']."
            )
        return work["clients"]

    def set_model_weights(self, state: Any, weights: Any) -> OrderedDict[str, Any]:
        """A copy of `state` with these `ModelWeights`, or these trainable parameters.

        The own weights of clients that have not yet trained start from them too.
        """
        if not isinstance(weights, ModelWeights):
            weights = self.get_model_weights(state)._replace(trainable=weights)
        like = fc.type_of(self.get_model_weights(state))
        checked = fc.local_computation(lambda weights: weights, like)(weights)
        state, work = OrderedDict(state, model_weights=checked), self._parts.client_work
        if not work.keeps_weights:
            return state
        has_trained = state["population"]["has_trained"]

        def restarted(old: Any, new: Any) -> Any:
            kept = jnp.expand_dims(has_trained, range(1, old.ndim))
            return old if is_key(old) else jnp.where(kept, old, new)

        fresh = work.initialize(checked, len(has_trained))["clients"]
        table = jax.tree.map(restarted, self.get_client_states(state), fresh)
        return OrderedDict(state, client_work=OrderedDict(state["client_work"], clients=table))

    def __repr__(self) -> str:
        return f"LearningProcess(aggregator={self.aggregator!r})"

    def _repr_html_(self) -> str:
        """It is described from its types, and nothing is run."""
        weights, upload = as_weights(self.model._shapes), self.upload_type
        bits, streams = self.upload_bits, self.aggregator.streams(upload)
        rows = {"Trainable": _arrays(weights.trainable)}
        if jax.tree.leaves(weights.non_trainable):
            rows["Not trainable"] = _arrays(weights.non_trainable)
        rows["Aggregator"] = self.aggregator._repr_html_()
        rows["Upload"] = f"{bits:,} bits a client, to the aggregator"
        rows["Updates"] = "Folded in as they come" if streams else "All held at once"
        if self._computations is None:
            rows["Also keeps"] = "A table by client, which <code>for_population</code> sizes"
        elif kept := _other_state(self._computations[0].type_signature.result):
            rows["Also keeps"] = kept
        cells = (f"<tr><th {_LEFT}>{k}</th><td {_LEFT}>{v}</td></tr>" for k, v in rows.items())
        return f"<div><strong>LearningProcess</strong><table>{''.join(cells)}</table></div>"


@user_frames
def compose(
    broadcaster: Broadcaster | None,
    client_work: ClientWork,
    aggregator: AggregationFactory | None,
    finalizer: Finalizer | optax.GradientTransformation | None,
    *,
    settings: Mapping[str, Any] | None = None,
) -> LearningProcess:
    """An algorithm whose round is: broadcast, work on each client, aggregate, finalize.

    The model and the finalizer's state stay as they were, and the metric `skipped` is 1, if the
    aggregate is not finite, there are no clients, or a weighted aggregator gets no weight.
    Under a private aggregator an empty round still steps, on noise alone, and extras are refused.

    Args:
      broadcaster: `None` sends the model as it is.
      client_work: What the clients do, such as `local_training` makes.
      aggregator: `None` is `MeanFactory()`.
      finalizer: A `Finalizer`, or an optax optimizer for `optimizer_finalizer`. `None` is
        `optax.sgd(1.0)`, which subtracts the update.
      settings: Everything that decides the round, by name. By these a checkpoint is recognised
        after an upgrade that changes the traced program, so leave nothing out.
    """
    broadcaster = Broadcaster() if broadcaster is None else broadcaster
    aggregator = MeanFactory() if aggregator is None else aggregator
    check_instance("broadcaster", broadcaster, Broadcaster)
    check_instance("client_work", client_work, ClientWork)
    check_instance("aggregator", aggregator, AggregationFactory)
    if not isinstance(finalizer, Finalizer):
        finalizer = optimizer_finalizer(optax.sgd(1.0) if finalizer is None else finalizer)
    if aggregator.is_private:
        refuse_weights(aggregator)
    if client_work.sparse and broadcaster != Broadcaster():
        raise ValueError(
            "With `sparse`, clients select rows of the server's own weights, which would go "
            "around the broadcaster. Leave one of the two out."
        )
    parts = Parts(broadcaster, client_work, aggregator, finalizer)
    return LearningProcess(parts, None if settings is None else dict(settings))


def _arrays(tree: Any) -> str:
    leaves = jax.tree.leaves_with_path(tree)
    lines = [
        f"{jax.tree_util.keystr(path, simple=True, separator='/')}  {fc.type_of(leaf)}".strip()
        for path, leaf in leaves[:_MOST_ARRAYS]
    ]
    if len(leaves) > _MOST_ARRAYS:
        lines.append(f"and {len(leaves) - _MOST_ARRAYS:,} more")
    listing = html.escape("\n".join(lines))
    numbers = _counted(sum(math.prod(leaf.shape) for _, leaf in leaves), "number")
    heading = f"{numbers} in {_counted(len(leaves), 'array')}"
    return f"<details><summary>{heading}</summary><pre>{listing}</pre></details>"


def _other_state(state: Any) -> str:
    names = "broadcaster", "client_work", "aggregator", "finalizer"
    sizes = {name: _size(state.member[name]) for name in names}
    return ", ".join(f"{name}: {_counted(n, 'number')}" for name, n in sizes.items() if n)


def _size(type_: Any) -> int:
    """The numbers in its arrays. Scalars, which are mostly counters and keys, are left out."""
    if isinstance(type_, fc.StructType):
        return sum(map(_size, type_))
    shape = type_.shape if isinstance(type_, fc.TensorType) else None
    return math.prod(n or 0 for n in shape) if shape else 0


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
