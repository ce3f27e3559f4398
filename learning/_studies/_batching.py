"""The programs that all of a sweep's runs share, with the settings as arguments."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import fedjax_core as fc

from .._evaluation import Pieces, pool, pooled_evaluation
from .._round import LearningProcess
from .._runs._watching import Evaluated
from ..data import FederatedDataset
from ..models._model import Model

Point = dict[str, float]
Build = Callable[..., LearningProcess]

# On a CPU, runs in a batch share their reads of the data and the loop's overhead. That pays while
# all their weights stay in the cache.
_CPU_WEIGHT_BYTES = 1 << 19
# On an accelerator every client of a chunk has weights of its own.
_ACCELERATOR_WEIGHT_BYTES = 1 << 28
_STATE_BYTES = 1 << 30
# In a batch's metrics, a dict with this key holds one value for each run.
_BY_RUN = "<by run>"


def default_width(weights: Any, state: Any, cohort_size: int, versions: int = 0) -> int:
    """How many runs are worth batching."""

    def size(tree: Any) -> int:
        return max(sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)), 1)

    if jax.default_backend() != "cpu":
        width = _ACCELERATOR_WEIGHT_BYTES // (size(weights) * cohort_size)
    elif any(x.ndim > 2 for x in jax.tree.leaves(weights)):
        width = 1  # A convolution's cost is its arithmetic, which runs cannot share.
    else:
        width = _CPU_WEIGHT_BYTES // size(weights)
    return max(min(width, _STATE_BYTES // (size(state) + versions * size(weights))), 1)


class BatchedRound:
    """Runs `width` points at once, on one seed's cohorts.

    The metrics of a batch have a leading axis over its points, and so has each leaf of its state
    that they can affect. The rest is shared, so that keys, shuffles and batches are computed once.
    """

    def __init__(
        self,
        build: Build,
        points: Sequence[Point],
        width: int,
        cohort: fc.ClientValues,
        weights: Any = None,
    ) -> None:
        self.width = width
        self._varied = [name for name in points[0] if len({point[name] for point in points}) > 1]

        def traced(values: dict[str, Array]) -> LearningProcess:
            # Of a weak type, like the Python numbers that they stand for.
            weak = {name: jax.lax.full_like(0.0, value) for name, value in values.items()}
            try:
                return build(**points[0] | weak)
            except (TypeError, ValueError) as error:
                error.add_note(
                    f"A sweep compiles once, with {', '.join(self._varied)} as traced floats. Such "
                    "a setting cannot fix a size or a count, decide an `if`, or go into a text "
                    "such as an aggregator's spec. Hand it to a factory as a number, or call "
                    "`sweep` once for each value."
                )
                raise

        def initialize(values: Any, seed: Array) -> Any:
            return traced(values).initialize(seed)  # type: ignore[arg-type]

        def step(values: Any, state: Any, cohort: fc.ClientValues) -> Any:
            return traced(values).next(state, cohort)

        def pick(state: Any, i: Array) -> Any:
            return jax.tree.map(lambda x, axis: x if axis is None else x[i], state, self._axes)

        self._traced, self._pick = traced, fc.jit(pick)
        if width == 1:
            self.initialize, self.step = fc.jit(initialize), fc.jit(step)
            return
        # They are jitted so that each is traced once, however often it is batched. Unless they
        # were inlined, frozen weights would become program text, and be copied by every round.
        first, later = jax.jit(initialize, inline=True), jax.jit(step, inline=True)
        self._axes = axes = _state_axes(first, later, self.values(points[:width]), cohort)

        def step_all(*arguments: Any) -> Any:
            state, metrics = jax.vmap(later, (0, axes, None), (axes, 0))(*arguments)
            return state, _by_run(metrics)

        self.initialize, self.step = fc.jit(jax.vmap(first, (0, None), axes)), fc.jit(step_all)

    def values(self, points: Sequence[Point]) -> dict[str, Array]:
        """The argument for these points. A short batch is filled with its last."""
        filled = [*points, *[points[-1]] * (self.width - len(points))]
        columns = {name: np.array([p[name] for p in filled], float) for name in self._varied}
        return {name: jnp.asarray(x if self.width > 1 else x[0]) for name, x in columns.items()}

    def evaluator(self, evaluated: Evaluated, model: Model) -> Callable[..., Any]:
        """A function of the values, the seed, the number of points and the state of a batch."""
        if not isinstance(evaluated, FederatedDataset):

            def call_on_each(values: Any, seed: Any, count: int, state: Any) -> Any:
                return self.call_each([evaluated] * count, state)

            return call_on_each
        pieces = Pieces(evaluated, None, model)

        def evaluate(values: Any, state: Any, cohort: fc.ClientValues, seed: Array) -> Any:
            process = self._traced(values)
            computation = pooled_evaluation(process.model, pieces)
            return computation(process.get_model_weights(state), cohort, seed)

        is_batched = self.width > 1
        compiled = fc.jit(
            jax.vmap(evaluate, (0, self._axes, None, None)) if is_batched else evaluate
        )

        def pooled(values: Any, seed: Any, count: int, state: Any) -> Any:
            metrics = pool(pieces, lambda cohort: compiled(values, state, cohort, seed))
            return _by_run(metrics) if is_batched else metrics

        return pooled

    def call_each(self, functions: Sequence[Callable[[Any], Any]], state: Any) -> Any:
        """Measures each point's state with that point's function."""
        pairs = zip(functions, self.states_of(state, len(functions)), strict=True)
        return {_BY_RUN: [copy.copy(function(own)) for function, own in pairs]}

    def states_of(self, state: Any, count: int) -> list[Any]:
        return (
            [state] if self.width == 1 else [self._pick(state, np.int32(i)) for i in range(count)]
        )


def metrics_of_run(metrics: Any, index: int) -> Any:
    """One run's part of a batch's record in the history."""
    if isinstance(metrics, dict):
        if _BY_RUN in metrics:
            return metrics[_BY_RUN][index]
        return {name: metrics_of_run(field, index) for name, field in metrics.items()}
    if isinstance(metrics, list | tuple):
        return getattr(metrics, "_make", type(metrics))(metrics_of_run(x, index) for x in metrics)
    return metrics


def _by_run(metrics: Any) -> Any:
    # A count over several cohorts of evaluation data is one number for all.
    return jax.tree.map(lambda x: {_BY_RUN: x} if x.ndim else x, metrics)


def _state_axes(initialize: Any, step: Any, values: Any, cohort: fc.ClientValues) -> Any:
    """For each leaf of the state, 0 if it may ever differ between the points, or else `None`."""
    width = len(next(iter(values.values())))
    state, differs = _batched_outputs(initialize, (0, None), values, np.uint32(0))
    leaves, tree = jax.tree.flatten(state)
    # Most floats come to differ, and guessing so saves a pass. A frozen one must stay shared.
    maybe_frozen = set(map(id, jax.tree.leaves(state["model_weights"].non_trainable)))
    differs = [
        d or (jnp.issubdtype(x.dtype, jnp.inexact) and id(x) not in maybe_frozen)
        for d, x in zip(differs, leaves, strict=True)
    ]
    while True:
        axes = jax.tree.unflatten(tree, [0 if d else None for d in differs])
        shapes = (
            jax.ShapeDtypeStruct((width,) * d + x.shape[1:], x.dtype)
            for d, x in zip(differs, leaves, strict=True)
        )
        batched = jax.tree.unflatten(tree, shapes)
        _, after = _batched_outputs(step, (0, axes, None), values, batched, cohort)
        grown = [a or b for a, b in zip(differs, after[: len(differs)], strict=True)]
        if grown == differs:
            return axes
        differs = grown


def _batched_outputs(function: Any, axes: Any, *arguments: Any) -> tuple[Any, list[bool]]:
    """The shapes that `vmap` gives, and for each leaf whether it depends on a mapped argument."""
    found: list[bool] = []

    @jax.custom_batching.custom_vmap
    def probe(mapped: Any, outputs: Any) -> Any:
        return outputs

    @probe.def_vmap
    def note(size: int, are_batched: Any, mapped: Any, outputs: Any) -> Any:
        found[:] = map(bool, jax.tree.leaves(are_batched[1]))
        return outputs, are_batched[1]

    probed = jax.vmap(lambda *arguments: probe(arguments[0], function(*arguments)), axes)
    return jax.eval_shape(probed, *arguments), found
