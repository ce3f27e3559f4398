"""Joins four parts into an algorithm."""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_core as fc
from fedjax_core._util._checks import MAX_SEED, check_instance, check_integer
from fedjax_core.aggregators import AggregationFactory

from ..models._model import Model, ModelWeights
from ._display import as_html
from ._parts import Broadcaster, ClientWork, Finalizer
from ._round import Parts, build_round


class LearningProcess:
    """A federated algorithm, as `compose` makes it."""

    def __init__(self, parts: Parts, population: int | None = None) -> None:
        self._parts, self._population = parts, population
        is_complete = population is not None or not self._has_tables
        self._computations = build_round(parts, population) if is_complete else None

    @property
    def model(self) -> Model:
        return self._parts.client_work.model

    @property
    def _has_tables(self) -> bool:
        return self._parts.client_work._sized is not None or self._parts.aggregator.needs_population

    @property
    def next(self) -> fc.Computation:
        """The computation `next(state, cohort)`, which gives `(state, metrics)`."""
        return self._built()[1]

    def for_population(self, num_clients: int) -> "LearningProcess":
        """This process, with its tables by client sized for `num_clients`. `simulate` calls it."""
        num_clients = check_integer("num_clients", num_clients, 1)
        self._parts.aggregator.check_population(num_clients)
        if not self._has_tables or num_clients == self._population:
            return self
        work = self._parts.client_work
        work = work if work._sized is None else work._sized(num_clients)
        return LearningProcess(self._parts._replace(client_work=work), num_clients)

    def _built(self) -> tuple[fc.Computation, fc.Computation]:
        if self._computations is None:
            keeper = "This algorithm" if self._parts.client_work._sized else self._parts.aggregator
            raise ValueError(
                f"{keeper} keeps a table by client, so it needs the size of the population. "
                "Use process = process.for_population(train.num_clients)."
            )
        return self._computations

    def initialize(self, seed: int = 0) -> OrderedDict[str, Any]:
        """The first state. The initial weights and all later randomness follow from `seed`."""
        if isinstance(seed, jax.core.Tracer):
            return self._built()[0](seed.astype(jnp.uint32))
        return self._built()[0](np.uint32(check_integer("seed", seed, 0, MAX_SEED)))

    def get_model_weights(self, state: Any) -> ModelWeights:
        return state["model_weights"]

    def get_client_states(self, state: Any) -> Any:
        """What each client keeps between rounds, with one row for each of `train.client_ids`."""
        if self._parts.client_work._sized is None:
            raise ValueError(
                "This algorithm's clients keep no state. Those of `scaffold` and of "
                "`stateful_client_work` do; an aggregator's tables are in state['aggregator']."
            )
        return state["client_work"]["clients"]

    def set_model_weights(self, state: Any, weights: Any) -> OrderedDict[str, Any]:
        """A copy of `state` with these `ModelWeights`, or these trainable parameters."""
        if not isinstance(weights, ModelWeights):
            weights = self.get_model_weights(state)._replace(trainable=weights)
        like = fc.type_of(self.get_model_weights(state))
        checked = fc.local_computation(lambda weights: weights, like)(weights)
        return OrderedDict(state, model_weights=checked)

    def __repr__(self) -> str:
        return f"LearningProcess(aggregator={self._parts.aggregator!r})"

    def _repr_html_(self) -> str:
        return as_html(self._parts, self._computations[0] if self._computations else None)


def compose(
    broadcaster: Broadcaster,
    client_work: ClientWork,
    aggregator: AggregationFactory,
    finalizer: Finalizer,
) -> LearningProcess:
    """An algorithm whose round is: broadcast, work on each client, aggregate, finalize.

    The model and the finalizer's state stay as they were, and the metric `skipped` is 1, if the
    aggregate is not finite, there are no clients, or a weighted aggregator gets no weight.
    Under a private aggregator an empty round still steps, on noise alone, and extras are refused.
    """
    check_instance("broadcaster", broadcaster, Broadcaster)
    check_instance("client_work", client_work, ClientWork)
    check_instance("aggregator", aggregator, AggregationFactory)
    check_instance("finalizer", finalizer, Finalizer)
    if aggregator.is_private and aggregator.uses_weights:
        raise ValueError(
            "A private aggregator cannot be weighted, because nothing bounds or hides the weights. "
            "Use the private factory without a weighted one around it: it already gives a mean."
            f"\n  got: {aggregator!r}"
        )
    return LearningProcess(Parts(broadcaster, client_work, aggregator, finalizer))
