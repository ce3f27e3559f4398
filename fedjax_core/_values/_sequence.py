"""Ragged sequences: lazy views of flat columns, whose lengths are data and not shapes."""

import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._xla._jaxprs import trace
from .._xla._loops import counted_loop, loop_style
from .._xla._traces import with_own_arrays

_MAX_LENGTH = 2**31 - 1


class Sequence:
    """What a local function receives for a value of type `T*`.

    `map`, `shuffle`, `repeat`, `take`, `shard` and `batch` copy nothing; `reduce` does the work.
    Outside a trace a sequence also has `len`, indexing and iteration. Inside one, an index must be
    traced.
    """

    @staticmethod
    def from_arrays(columns: Any, length: Any = None) -> "Sequence":
        """The first `length` rows, by default all, of a pytree of arrays."""
        columns = jax.tree.map(_on_device, columns)
        rows = leading_size(columns, "Sequence.from_arrays")
        length = rows if length is None else _count(length, "from_arrays", 0)
        if isinstance(length, int) and isinstance(rows, int) and length > rows:
            raise ValueError(f"Sequence.from_arrays got length {length}, but only {rows} rows.")
        return Rows(columns, None, jnp.clip(jnp.asarray(length, jnp.int32), 0, rows), None)

    @property
    def length(self) -> Array:
        """The number of elements, as an int32 scalar."""
        raise NotImplementedError

    @property
    def _bound(self) -> Any:
        """A static limit on the length, or `None`."""
        raise NotImplementedError

    @property
    def max_length(self) -> int | None:
        """A limit on the length that is known when tracing, or `None`."""
        return self._bound if isinstance(self._bound, int) else None

    def _at(self, index: Array, epoch: Array) -> Any:
        """One element. `epoch` counts the passes of `repeat`, which reshuffle."""
        raise NotImplementedError

    @property
    def element_spec(self) -> Any:
        """One element, with a `jax.ShapeDtypeStruct` for each of its arrays."""
        return jax.eval_shape(lambda self: self._at(jnp.int32(0), jnp.int32(0)), self)

    def _gather(self, indices: Array, epoch: Array) -> Any:
        return jax.vmap(lambda index: self._at(index, epoch))(indices)

    def reduce(self, zero: Any, op: Callable[[Any, Any], Any]) -> Any:
        """Folds `op(accumulator, element)` over the elements, in order, starting from `zero`."""

        def step(i: Array, accumulator: Any) -> Any:
            return op(accumulator, self._at(i, jnp.int32(0)))

        return counted_loop(self.length, self._bound, step, zero, loop_style.value)

    def map(self, function: Callable[[Any], Any]) -> "Sequence":
        """`function` of each element."""
        closed, shapes = with_own_arrays(trace(function, self.element_spec))
        # What the function captured becomes data, so that the view can leave this trace.
        return _Mapped(self, list(closed.consts), closed.jaxpr, jax.tree.structure(shapes))

    def shuffle(self, key: Array) -> "Sequence":
        """The elements in a random order, which is new on each pass of a later `repeat`."""
        return _Shuffled(self, jax.random.bits(key, (2,), jnp.uint32))

    def repeat(self, n: Any) -> "Sequence":
        """`n` passes over the elements."""
        n = _count(n, "repeat", 0)
        return _Repeated(self, jnp.asarray(n, jnp.int32), n if isinstance(n, int) else None)

    def take(self, n: Any) -> "Sequence":
        """The first `n` elements, or all if there are fewer."""
        n = _count(n, "take", 0)
        return _Taken(self, jnp.asarray(n, jnp.int32), n if isinstance(n, int) else None)

    def shard(self, count: int, index: int) -> "Sequence":
        """Every `count`-th element, from the one at `index`."""
        if not 0 <= operator.index(index) < operator.index(count) <= _MAX_LENGTH:
            raise ValueError(f"shard needs 0 <= index < count, but got {index} and {count}.")
        return _Shard(self, int(count), int(index))

    def batch(self, n: int) -> "Sequence":
        """Pairs `(batch, mask)` of `n` rows. The last batch is filled with masked copies."""
        if isinstance(n, jax.core.Tracer):
            raise TypeError("batch needs a Python int, because the batch size is a shape.")
        return _Batched(self, _count(n, "batch", 1))

    def padded(self) -> tuple[Any, Array]:
        """`(stacked, mask)`: the elements along a leading axis of static size, then zeros."""
        if self._bound is None:
            raise ValueError("padded needs a bound on the length: end the sequence with take(n).")
        positions = jnp.arange(self._bound, dtype=jnp.int32)
        mask = positions < self.length
        stacked = self._stacked(positions)
        if self._is_full:
            return stacked, jnp.ones_like(mask)
        return jax.tree.map(lambda x: where_rows(mask, x, jnp.zeros_like(x)), stacked), mask

    @property
    def _is_full(self) -> bool:
        """Whether the length is known to equal the bound, so that padding needs no copy."""
        return False

    def _stacked(self, positions: Array) -> Any:
        last = jnp.maximum(self.length - 1, 0)
        return self._gather(jnp.minimum(positions, last), jnp.int32(0))

    def __len__(self) -> int:
        if isinstance(self.length, jax.core.Tracer):
            raise TypeError(
                "A sequence's length is not known while its function is traced. Use "
                "`sequence.length` to count it and `sequence.reduce(zero, op)` to loop over it."
            )
        return int(self.length)

    def __iter__(self) -> Iterator[Any]:
        return (self._at(jnp.int32(i), jnp.int32(0)) for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """As for an array, a traced index that is out of range gives the nearest element."""
        if isinstance(index, jax.core.Tracer):
            index, size = _count(index, "An index", 0).astype(jnp.int32), self.length
            place = jnp.minimum(jnp.where(index < 0, index + size, index), size - 1)
            return self._at(jnp.maximum(place, 0), jnp.int32(0))
        return self._at(jnp.int32(range(len(self))[operator.index(index)]), jnp.int32(0))

    def __repr__(self) -> str:
        return f"Sequence(length={self.length})"


def _on_device(column: Any) -> Array:
    array = jnp.asarray(column)
    is_narrowed = isinstance(column, np.ndarray) and column.dtype != array.dtype
    if is_narrowed and column.dtype.kind in "iu" and np.any(column.astype(array.dtype) != column):
        raise ValueError(f"A column holds an integer that does not fit in {array.dtype}.")
    return array


def _count(n: Any, method: str, least: int) -> Any:
    if jax.export.is_symbolic_dim(n):
        return n
    if isinstance(n, jax.core.Tracer):
        if n.ndim != 0 or not jnp.issubdtype(n.dtype, jnp.integer):
            raise TypeError(f"{method} needs an integer scalar, but got {jax.typeof(n)}.")
        return n
    if not least <= operator.index(n) <= _MAX_LENGTH:
        raise ValueError(f"{method} needs a number from {least} to {_MAX_LENGTH}, but got {n}.")
    return operator.index(n)


def leading_size(arrays: Any, caller: str) -> int:
    """The size of the leading axis that a pytree's arrays share."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(arrays)]
    if not shapes or () in shapes or len({shape[0] for shape in shapes}) != 1:
        raise ValueError(
            f"{caller} needs arrays with one leading axis in common, but got shapes {shapes}."
        )
    return shapes[0][0]


def where_rows(mask: Array, yes: Array, no: Array) -> Array:
    """`jnp.where`, with `mask` on the leading axes."""
    spread = jax.lax.broadcast_in_dim(mask, yes.shape, tuple(range(mask.ndim)))
    return jax.lax.select(spread, yes, no)


def static() -> Any:
    return dataclasses.field(metadata={"static": True})


_View = TypeVar("_View", bound=type)


@dataclass_transform(field_specifiers=(static,))
def view(cls: _View) -> _View:
    """Makes a class an immutable pytree."""
    frozen: Any = dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    return jax.tree_util.register_dataclass(frozen)


@view
class Rows(Sequence):
    """`count` rows of `columns`, from `start`. Many clients' views share the same columns."""

    columns: Any
    start: Any  # None for the first row.
    count: Any
    limit: int | None = static()  # None for all the rows.

    @property
    def length(self) -> Array:
        return self.count

    @property
    def _bound(self) -> Any:
        if self.limit is not None:
            return self.limit
        return leading_size(self.columns, "A sequence")

    def _at(self, index: Array, epoch: Array) -> Any:
        row = index if self.start is None else self.start + index

        def read(column: Array) -> Array:
            if column.shape[0] == 0:  # Traced as a loop's body, but never used.
                return jnp.zeros(column.shape[1:], column.dtype)
            return jax.lax.dynamic_index_in_dim(
                column, row, keepdims=False, allow_negative_indices=False
            )

        return jax.tree.map(read, self.columns)

    @property
    def element_spec(self) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self.columns)

    def _stacked(self, positions: Array) -> Any:
        whole = self.start is None and self.limit is None
        return self.columns if whole else super()._stacked(positions)


@view
class AllRows(Rows):
    """Every row of `columns`."""

    @property
    def _is_full(self) -> bool:
        return True


@view
class Elementwise(Sequence):
    """A view that is as long as its source."""

    source: Sequence

    @property
    def length(self) -> Array:
        return self.source.length

    @property
    def _bound(self) -> Any:
        return self.source._bound

    @property
    def _is_full(self) -> bool:
        return self.source._is_full


@view
class Guarded(Elementwise):
    """Notices `jax.tree.map`, which would compute on a view's positions as on its data."""

    canary: Any

    @classmethod
    def of(cls, source: Sequence) -> "Guarded":
        return cls(source, np.zeros(0, bool))

    def checked(self) -> Sequence:
        if self.canary.dtype != bool:  # Arithmetic promotes it.
            raise TypeError("jax.tree.map does not map a sequence's elements. Use sequence.map.")
        return self.source

    @property
    def length(self) -> Array:
        return self.checked().length

    @property
    def element_spec(self) -> Any:
        return self.checked().element_spec

    def _at(self, index: Array, epoch: Array) -> Any:
        return self.source._at(index, epoch)

    def _stacked(self, positions: Array) -> Any:
        return self.source._stacked(positions)


@view
class _Mapped(Elementwise):
    captured: list[Array]
    jaxpr: Any = static()
    tree: Any = static()

    def _at(self, index: Array, epoch: Array) -> Any:
        element = jax.tree.leaves(self.source._at(index, epoch))
        results = jax.core.eval_jaxpr(self.jaxpr, self.captured, *element)
        return self.tree.unflatten([jnp.asarray(x, jax.typeof(x).dtype) for x in results])


@view
class _Shuffled(Elementwise):
    seed: Array

    def _at(self, index: Array, epoch: Array) -> Any:
        return self.source._at(_permute(index, self.length, self.seed, epoch), epoch)


@view
class _Repeated(Sequence):
    source: Sequence
    passes: Array
    max_passes: int | None = static()

    @property
    def length(self) -> Array:
        # Saturates, so that `repeat(huge).take(n)` does not overflow.
        size = self.source.length
        return size * jnp.clip(self.passes, 0, _MAX_LENGTH // jnp.maximum(size, 1))

    @property
    def _bound(self) -> Any:
        bound, passes = self.source._bound, self.max_passes
        if bound is None or passes is None:
            return None
        return jax.core.min_dim(bound, _MAX_LENGTH // max(passes, 1)) * passes

    def _at(self, index: Array, epoch: Array) -> Any:
        size = jnp.maximum(self.source.length, 1).astype(jnp.int32)
        done, position = jax.lax.div(index, size), jax.lax.rem(index, size)
        return self.source._at(position, epoch * self.passes + done)


@view
class _Taken(Sequence):
    source: Sequence
    limit: Array
    max_limit: int | None = static()

    @property
    def length(self) -> Array:
        return jnp.clip(self.limit, 0, self.source.length)

    @property
    def _bound(self) -> Any:
        bound, limit = self.source._bound, self.max_limit
        if bound is None or limit is None:
            return limit if bound is None else bound
        return jax.core.min_dim(bound, limit)

    def _at(self, index: Array, epoch: Array) -> Any:
        return self.source._at(index, epoch)


@view
class _Shard(Sequence):
    source: Sequence
    count: int = static()
    first: int = static()

    @property
    def length(self) -> Array:
        return -((self.first - self.source.length) // self.count)

    @property
    def _bound(self) -> Any:
        bound = self.source._bound
        return None if bound is None else -(-bound // self.count)

    def _at(self, index: Array, epoch: Array) -> Any:
        # An empty shard's masked batch must not reach into the next client's rows.
        last = jnp.maximum(self.source.length - 1, 0)
        return self.source._at(jnp.minimum(self.first + index * self.count, last), epoch)


@view
class _Batched(Sequence):
    source: Sequence
    size: int = static()

    @property
    def length(self) -> Array:
        return -(-self.source.length // self.size)

    @property
    def _bound(self) -> Any:
        bound = self.source._bound
        return None if bound is None else -(-bound // self.size)

    def _at(self, index: Array, epoch: Array) -> Any:
        rows = self.source.length
        positions = index * self.size + jnp.arange(self.size, dtype=jnp.int32)
        # Copies of the client's own last row: a neighbour's NaN would survive the mask in `grad`.
        inside = jnp.minimum(positions, jnp.maximum(rows - 1, 0))
        return self.source._gather(inside, epoch), positions < rows


# An index stays in place in a round with probability 1/2, so the bias halves with each round.
_ROUNDS = 24
_GOLDEN = np.uint32(0x9E3779B9)


def _mix(x: Array) -> Array:
    """MurmurHash3's finalizer. Threefry would cost more than a small model's training step."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


@jax.jit
def _permute(index: Array, length: Array, seed: Array, epoch: Array) -> Array:
    """Where `index` goes. `seed` is two random uint32; each epoch has its own permutation.

    A client's length is data and not a shape, so no array can hold its permutation. This is the
    swap-or-not shuffle of Hoang, Morris and Rogaway (CRYPTO 2012), which suits every length.
    """
    size = jnp.maximum(length, 1).astype(jnp.uint32)
    rounds = jnp.arange(1, _ROUNDS + 1, dtype=jnp.uint32) * _GOLDEN
    salts = _mix(_mix(seed[0] + epoch.astype(jnp.uint32) * _GOLDEN) + rounds)
    pivots = _mix(salts ^ seed[1]) % size

    def swap_or_not(x: Array, secrets: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = secrets
        partner = jnp.where(pivot >= x, pivot - x, pivot + size - x)
        swap = _mix(jnp.maximum(x, partner) * _GOLDEN + salt) >> 31
        return jnp.where(swap == 1, partner, x), None

    def run(unroll: bool) -> Array:
        start = index.astype(jnp.uint32)
        return jax.lax.scan(swap_or_not, start, (pivots, salts), unroll=unroll)[0]

    # A CPU compiles the loop sooner; an accelerator would launch a kernel for every round.
    moved = jax.lax.platform_dependent(cpu=lambda: run(False), default=lambda: run(True))
    return moved.astype(jnp.int32)
