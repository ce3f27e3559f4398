"""Checks that a factory keeps the contract that algorithms and executors rely on."""

import contextlib
from collections.abc import Iterator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

import fedjax_core as fc

from ._factory import AggregationFactory, check_is_factory, create_process
from ._value_types import check_known_sizes, check_value_type, named_leaves

__all__ = ["check_factory"]

_FLOATS, _INTEGERS = "<bias=float32,kernel=float32[2,3]>", "<bias=int32,kernel=int32[2,3]>"
_EAGER = fc.EagerExecutor()  # Shared, so that JAX's compiled operations are too.
_POPULATION = 12
# Some clients return and some are new, and no id is its own position.
_COHORTS = ([7, 2, 9, 4, 11], [4, 0, 7, 10, 3], [2, 4, 5, 9, 8])
_CLIENTS = np.arange(5)
_SHUFFLED = np.array([3, 0, 4, 2, 1])
_WITH_GAPS = np.array([-1, 0, 1, -1, 2, 3, -1, 4, -1])


def check_factory(
    factory: AggregationFactory, value_type: Any = None, *, tolerance: float = 1e-5
) -> None:
    """Runs a few rounds on seeded values, and raises `AssertionError` at the first broken promise.

    The process has the types that it was created for. Its state keeps its type. A round follows
    from the state and the inputs alone. The executors agree, on one device and on all. Neither
    empty slots nor the order of the clients matter. A round without clients can be run.

    To cover several devices on a CPU, call `fc.use_cpu_cores(4)` first.

    Args:
      factory: What to check. If it is weighted, the weights are float32.
      value_type: By default a small struct of float32, or of int32 if the factory refuses floats.
      tolerance: The relative and absolute difference allowed between floats.
    """
    check_is_factory("factory", factory)
    types, process = _create(factory, value_type)
    with _promise(factory, "its process has the types that it was created for"):
        _check_types(process, types)
    eager = process.next.with_executor(_EAGER)
    in_turn = process.next.with_executor(fc.Executor(chunk_size=1, devices=1))
    in_chunks = process.next.with_executor(fc.Executor(chunk_size=2))
    first = state = fc.reseed(process.initialize(), 0)

    for seed, ids in enumerate(_COHORTS):
        columns = _random_inputs(types, np.random.default_rng(seed))
        inputs = _cohort(columns, ids, _CLIENTS)
        expected = eager(state, *inputs)
        with _promise(factory, "its state keeps its type from round to round"):
            chex.assert_trees_all_equal_shapes_and_dtypes(_arrays(first), _arrays(expected.state))
        trials = {
            "a round follows from the state and the inputs alone": (eager, inputs),
            "clients run one by one give what the eager executor gives": (in_turn, inputs),
            "clients run in chunks give what the eager executor gives": (in_chunks, inputs),
            "the order of the clients does not matter": (
                in_chunks,
                _cohort(columns, ids, _SHUFFLED),
            ),
            "empty slots do not matter": (in_chunks, _cohort(columns, ids, _WITH_GAPS)),
        }
        for promise, (run, arguments) in trials.items():
            with _promise(factory, promise):
                _assert_close(run(state, *arguments), expected, tolerance)
        state = expected.state

    nobody = _cohort(columns, ids, np.full_like(_WITH_GAPS, -1))
    with _promise(factory, "a round without clients gives the same on every executor"):
        _assert_close(in_chunks(state, *nobody), eager(state, *nobody), tolerance)


def _create(factory: AggregationFactory, value_type: Any) -> tuple[list[fc.Type], Any]:
    def create(spec: Any) -> tuple[list[fc.Type], Any]:
        types = [check_known_sizes(check_value_type(spec), "check_factory")]
        types += [fc.to_type(jnp.float32)] if factory.is_weighted else []
        return types, create_process(factory, *types, population=_POPULATION)

    if value_type is not None:
        return create(value_type)
    try:
        return create(_FLOATS)
    except TypeError as refusal:
        with contextlib.suppress(TypeError):
            return create(_INTEGERS)
        raise refusal


@contextlib.contextmanager
def _promise(factory: AggregationFactory, promise: str) -> Iterator[None]:
    try:
        yield
    except (AssertionError, TypeError, ValueError) as error:
        raise AssertionError(f"{factory!r} breaks the promise that {promise}.\n{error}") from error


def _check_types(process: Any, types: list[fc.Type]) -> None:
    if not isinstance(process, fc.AggregationProcess):
        raise TypeError(f"`create` must return a fc.AggregationProcess, but gave {process!r}.")
    parameters: Any = process.next.type_signature.parameter
    expected = [str(fc.at_clients(type_)) for type_ in types]
    chex.assert_equal([str(type_) for type_ in parameters][1:], expected)


def _random_inputs(types: list[fc.Type], rng: np.random.Generator) -> list[Any]:
    """Each client's value and weight, stacked. Sizes vary, so that bounds catch some clients."""
    sizes = rng.permutation([0.05, 0.3, 1.0, 4.0, 30.0])

    def column(leaf: Any) -> np.ndarray:
        values = np.stack([size * rng.standard_normal(leaf.shape) for size in sizes])
        is_unsigned = jnp.issubdtype(leaf.dtype, jnp.unsignedinteger)
        return (np.abs(values) if is_unsigned else values).astype(leaf.dtype)

    columns = [column(leaf) for _, leaf in named_leaves(types[0])]
    value = jax.tree.unflatten(jax.tree.structure(fc.constant(0, types[0])), columns)
    return [value, rng.uniform(0.5, 3, len(sizes)).astype(np.float32)][: len(types)]


def _cohort(columns: list[Any], ids: list[int], slots: np.ndarray) -> list[fc.ClientValues]:
    """The clients in these slots. A slot of -1 is empty, and holds a value that would show."""
    mask = slots >= 0

    def arrange(column: np.ndarray) -> np.ndarray:
        rows = column[slots]
        rows[~mask] = np.nan if jnp.issubdtype(column.dtype, jnp.inexact) else 101
        return rows

    cohort = {"ids": np.array(ids, np.int32)[slots], "mask": None if mask.all() else mask}
    return [fc.ClientValues(jax.tree.map(arrange, column), **cohort) for column in columns]


def _arrays(tree: Any) -> Any:
    """Keys as their bits, and sequences as their real rows."""

    def plain(x: Any) -> Any:
        if isinstance(x, fc.Sequence):
            return jax.tree.map(lambda rows: plain(rows)[: len(x)], x.padded()[0])
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    return jax.tree.map(plain, tree, is_leaf=lambda x: isinstance(x, fc.Sequence))


def _assert_close(actual: Any, expected: Any, tolerance: float) -> None:
    both = _arrays(actual), _arrays(expected)
    chex.assert_trees_all_equal_shapes_and_dtypes(*both)
    chex.assert_trees_all_close(*both, rtol=tolerance, atol=tolerance)
    exact = jax.tree.map(lambda x: 0 if jnp.issubdtype(x.dtype, jnp.inexact) else x, both)
    chex.assert_trees_all_equal(*exact)
