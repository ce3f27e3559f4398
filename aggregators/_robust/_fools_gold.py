"""FoolsGold, against sybils that push the model the same way."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import fedjax_core as fc
from fedjax_core._util._checks import check_above_zero, check_float32
from fedjax_core._util._trees import widen

from .._factory import factory_class, result_type
from .._value_types import check_table_fits
from ._products import cosine_distances, inner_products
from ._rows import Layout, Rows, saturated
from ._server import Applied, Collected, Pairwise, ServerStep, applied

# Histories this close point the same way, and what tells them apart is rounding.
_SAME_DIRECTION = 1e-6


@factory_class
class FoolsGoldFactory(Pairwise):
    """Weighs down clients whose updates have added up to similar directions (Fung et al., 2020).

    Each client gets a weight from 0 to 1, and the weighted sum is divided by the number of clients.
    The sums of past updates are a table by id in the state, so `create` needs `population`.

    It compares the clients of one round, and also weighs down honest clients whose data is alike.
    If all of them point the same way, the result is zeros.

    Attributes:
      confidence: The paper's kappa, which multiplies the logit of each weight.
    """

    confidence: float = 1.0

    needs_population = True

    def __post_init__(self) -> None:
        check_above_zero(confidence=self.confidence)
        check_float32(confidence=self.confidence)

    def _server_step(self, layout: Layout, weight_type: Any, population: int | None) -> ServerStep:
        if population is None:
            raise TypeError(
                "FoolsGoldFactory keeps a history for each client, so it needs their number: "
                "call create(..., population=n)."
            )
        row: Any = result_type(lambda value: layout.flatten(widen(value)), layout.value_type)
        check_table_fits("FoolsGoldFactory", population, row, "Use fewer clients.")
        table = fc.at_server(fc.TensorType(row.dtype, [population, *row.shape]))

        def apply(histories: Array, cohort: Collected) -> Applied:
            rows = cohort.rows
            histories = _with_round(histories, cohort.ids, rows)
            weights = _weights(histories, cohort.ids, rows, self.confidence * 1.0)
            mean = rows.weighted_sum(weights / jnp.maximum(rows.count, 1))
            return applied(histories, mean, rows, layout)

        return ServerStep(lambda: fc.constant(0, table), apply)


@jax.jit
def _with_round(histories: Array, ids: Array, rows: Rows) -> Array:
    def add(slot: Array, histories: Array) -> Array:
        update = jnp.where(rows.usable[slot], rows.values[slot], 0)
        history = saturated(histories[ids[slot]] + update)
        return lax.dynamic_update_index_in_dim(histories, history, ids[slot], 0)

    return lax.fori_loop(0, ids.size, add, histories)


@jax.jit
def _weights(histories: Array, ids: Array, rows: Rows, confidence: Array) -> Array:
    def of_cohort(block: Array, start: Array) -> Array:
        size = block.shape[1]
        return jax.vmap(
            lambda id_: lax.dynamic_slice(histories, (id_, start.astype(id_.dtype)), (1, size))[0]
        )(ids)

    usable = rows.usable
    cosines = 1 - cosine_distances(inner_products(rows.values, usable, of_cohort))
    cosines = jnp.where(jnp.eye(usable.size, dtype=bool), 0, cosines)
    highest = cosines.max(axis=1)
    # A client is pardoned for resembling one that resembles others more.
    pardons = jnp.where(highest[:, None] < highest, highest[:, None] / highest, 1)
    novelty = 1 - (cosines * pardons).max(axis=1)
    is_novel = usable & (novelty > _SAME_DIRECTION)
    novelty = jnp.minimum(novelty / novelty.max(where=is_novel, initial=0), 1)
    weights = confidence * (jax.scipy.special.logit(novelty) + 0.5)
    return jnp.where(is_novel, jnp.clip(weights, 0, 1), 0)
