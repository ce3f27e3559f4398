"""Error feedback: what compression leaves out of one upload is added to the client's next."""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

import fedjax_core as fc
from fedjax_core._util._trees import all_finite, select

from .._factory import AggregationFactory, Output, factory_class
from .._value_types import check_table_fits
from ._compressor import CodedLeaf, Compressor, Link, chain_of, check_chain_is_whole
from ._sparsification import RandomKFactory


@factory_class
class ErrorFeedbackFactory(Compressor):
    """Adds each client's residual to its value, and keeps what compression then loses, by id.

    The residual is the error of all the compressors that are nested directly inside. A client of
    weight 0, or whose error is not finite, keeps its old residual. The residuals are a table in
    the state, so `create` needs `population`. Put it outside `MeanFactory`, where it sees weights.

    The table, `state["residuals"]`, holds a float32 copy of the value for each client. A call of
    `next` makes a second table, whereas `simulate` overwrites the table in place.

    Attributes:
      inner_agg_factory: Any `Compressor`, such as `TopKFactory(0.01, MeanFactory())`.
    """

    inner_agg_factory: AggregationFactory

    is_lossy = False
    is_random = False
    keeps_client_state = True
    needs_population = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.inner, Compressor):
            raise TypeError(
                f"ErrorFeedbackFactory needs a compressor directly inside it, but got "
                f"{self.inner!r}. Write, for example, "
                "ErrorFeedbackFactory(TopKFactory(0.01, MeanFactory())). For a compressor of your "
                "own, subclass aggregators.Compressor."
            )
        for part in chain_of(self.inner)[0]:
            if isinstance(part, ErrorFeedbackFactory):
                raise ValueError("Two ErrorFeedbackFactory in one chain send each error twice.")
            if isinstance(part, RandomKFactory) and part.rescale:
                raise ValueError(
                    "Rescaling can make the error of RandomKFactory larger than the value, so "
                    "that residuals grow without bound. Pass rescale=False to it."
                )
        check_chain_is_whole(self)

    @property
    def uses_weights(self) -> bool:
        return self.is_weighted

    def compress(self, value: ArrayTree, keys: ArrayTree) -> ArrayTree:
        """With its residual added, a value is dense again."""
        return jax.tree.map(lambda leaf: CodedLeaf.of(leaf.values), value)

    def link(self, value_type: fc.Type, inner: Link, population: int | None) -> Link:
        if population is None:
            raise TypeError(
                "ErrorFeedbackFactory keeps a residual for each client, so it needs their number: "
                "call create(..., population=n)."
            )
        remedy = (
            "Use fewer clients, or an unbiased compressor without error feedback, such as "
            "UniformQuantizationFactory."
        )
        check_table_fits("ErrorFeedbackFactory", population, value_type, remedy)

        initialize_inner, inner_step = inner

        def no_residuals() -> ArrayTree:
            row = fc.constant(0, value_type)
            return jax.tree.map(lambda x: jnp.broadcast_to(x, (population, *x.shape)), row)

        def initialize() -> Any:
            residuals = fc.federated_eval(no_residuals, fc.SERVER)
            return OrderedDict(residuals=residuals, inner_agg_process=initialize_inner())

        def step(state: Any, value: Any, kept: Any, *weight: Any) -> tuple[Output, fc.Value]:
            residual = fc.federated_gather(state.residuals)
            owed = value + residual
            output, decoded = inner_step(state.inner_agg_process, owed, None, *weight)
            residual = fc.federated_map(_next_residual, (residual, owed - decoded, *weight))
            residuals = fc.federated_scatter(state.residuals, residual)
            state = OrderedDict(residuals=residuals, inner_agg_process=output.state)
            measured = OrderedDict(error_feedback=output.measurements)
            return Output(state, output.result, measured), decoded

        return initialize, step


@jax.jit
def _next_residual(old: ArrayTree, error: ArrayTree, weight: Array | float = 1.0) -> ArrayTree:
    return select(all_finite(error) & (weight != 0), error, old)
