"""Stored programs, and the local functions that are made of them when a file is loaded.

A program knows only arrays. Plain rows enter it as their shared columns, a start, a length and a
bound. A lazy view that one function hands to the next enters as the arrays that it holds, and its
code is part of the receiver.

A function's `program` takes its `captured` arrays, and then the arrays of each leaf of its
parameters. `outputs` picks the result's arrays from these and from what the program returns, so an
array that is only handed on is not copied. A captured 64-bit array is part of the program if the
function's signature has no 64-bit type.

A sequence's start and length are int32, and its bound is the shape of an empty `bool[bound,0]`. A
lazy view (`takes_view`, `views`) has an empty `bool[size,0]` for each unknown size before its
arrays. Outside a function, the programs `length`, `element` and `bound` read it.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from .._types._analysis import count_leaves, leaves_of, pack
from .._types._types import SequenceType, StructType, Type
from .._values._conversion import _Relaid, split_leaves
from .._values._sequence import Guarded, Rows, Sequence, _Shuffled, static, view
from ._archive import Json, Reader, Unreadable, Writer

_PLATFORMS = ("cpu", "cuda", "tpu")


def write_program(function: Callable[..., list[Any]], shapes: list[Any], writer: Writer) -> int:
    exported = jax.export.export(jax.jit(function), platforms=_PLATFORMS)(*shapes)
    return writer.blob(exported.serialize())


def _read_program(name: str, blob: int, reader: Reader) -> jax.export.Exported:
    data = bytearray(reader.blob(blob))
    try:
        exported = jax.export.deserialize(data)
        exported.mlir_module()  # Otherwise it is first parsed in the middle of a call.
    except Exception as error:
        raise Unreadable(
            f"JAX {jax.__version__} cannot read the code of `{name}`, which JAX "
            f"{reader.manifest['jax']} wrote ({error!s:.300}). Load it with that version of JAX"
        ) from error
    return exported


class StoredProgram:
    """A stored function that `jit`, `vmap` and `shard_map` can call."""

    def __init__(self, name: str, blob: int, reader: Reader) -> None:
        if blob not in reader.programs:
            reader.programs[blob] = _read_program(name, blob, reader)
        exported = reader.programs[blob]

        def call(*arrays: Any) -> list[Any]:
            try:
                return exported.call(*arrays)
            except ValueError as error:
                raise ValueError(
                    f"The saved function `{name}` cannot take these sizes. A `?` size must be at "
                    "least 1, and sizes that the function combines must be equal."
                ) from error

        def refuse_derivative(*_: Any) -> NoReturn:
            raise TypeError(
                f"`{name}` was loaded from a file, which holds no derivatives. "
                "Differentiate the original computation."
            )

        # An exported function has no batching rule, so lanes take turns.
        batchable = jax.custom_jvp(jax.custom_batching.sequential_vmap(call))
        batchable.defjvp(refuse_derivative)
        self._call = jax.jit(batchable)

    def __call__(self, *arrays: Any) -> list[Any]:
        return self._call(*arrays)


def size_carrier(size: Any) -> Array:
    """An empty array whose shape passes a static number, which may be symbolic, to a program."""
    return jnp.zeros((size, 0), bool)


def plain_rows(sequence: Sequence) -> Rows | None:
    """The sequence as rows, if that takes no computation."""
    if isinstance(sequence, Guarded):
        return plain_rows(sequence.checked())
    if isinstance(sequence, _Relaid) and (rows := plain_rows(sequence.source)) is not None:
        columns = pack(sequence.element, iter(split_leaves(sequence.element, rows.columns, "")))
        return Rows(columns, rows.start, rows.count, rows.limit)
    return sequence if isinstance(sequence, Rows) else None


def to_rows(sequence: Sequence, receiver: str) -> Rows:
    """The sequence as rows. A lazy one is computed up to its bound."""
    if (rows := plain_rows(sequence)) is not None:
        return rows
    if is_shuffled(sequence):
        raise TypeError(
            f"The saved `{receiver}` cannot take a lazily shuffled sequence, since a `repeat` "
            "would no longer reshuffle it. Shuffle inside the computation that you save, or fix "
            "the order with fc.Sequence.from_arrays(sequence.padded()[0], sequence.length)."
        )
    if sequence._bound is None:
        raise TypeError(
            f"The saved `{receiver}` needs a bound on the length of a sequence that is repeated a "
            "traced number of times. End the sequence with take(n)."
        )
    return Rows(sequence.padded()[0], None, sequence.length, None)


def is_shuffled(sequence: Any) -> bool:
    if isinstance(sequence, StoredView):
        return sequence.code.is_shuffled
    source = getattr(sequence, "source", None)
    return isinstance(sequence, _Shuffled) or (source is not None and is_shuffled(source))


def flatten_rows(element: Type, rows: Rows) -> list[Any]:
    start = 0 if rows.start is None else rows.start
    position = [jnp.asarray(x, jnp.int32) for x in (start, rows.count)]
    return [
        *split_leaves(element, rows.columns, "a sequence"),
        *position,
        size_carrier(rows._bound),
    ]


def unflatten_rows(element: Type, arrays: Iterator[Any]) -> Rows:
    *columns, start, count, bound = itertools.islice(arrays, count_leaves(element) + 3)
    return Rows(pack(element, iter(columns)), start, count, bound.shape[0])


def with_a_row(rows: Rows) -> Rows:
    """The same elements in columns that are not empty, as a symbolic size is at least 1."""

    def filled(column: Any) -> Any:
        return jnp.zeros((1, *column.shape[1:]), column.dtype) if column.shape[0] == 0 else column

    bound = jax.core.max_dim(rows._bound, 1)
    return Rows(jax.tree.map(filled, rows.columns), rows.start, rows.count, bound)


class ViewCode(NamedTuple):
    """Programs that read a lazy view from its flat arrays."""

    length: StoredProgram
    element: StoredProgram  # Also takes an index and an epoch.
    bound: StoredProgram | None  # Takes the sizes alone, and is never run: its shape is the answer.
    is_shuffled: bool
    element_type: Type


@view
class StoredView(Sequence):
    """A lazy sequence that a stored function returned."""

    arrays: list[Any]
    sizes: tuple[Any, ...] = static()
    code: ViewCode = static()

    def flat(self) -> list[Any]:
        return [*map(size_carrier, self.sizes), *self.arrays]

    @property
    def length(self) -> Array:
        return self.code.length(*self.flat())[0]

    @property
    def _bound(self) -> Any:
        if self.code.bound is None:
            return None
        carriers = (jax.ShapeDtypeStruct((size, 0), bool) for size in self.sizes)
        with jax.enable_x64(True):  # The bound of a long `repeat` overflows 32 bits.
            return jax.eval_shape(self.code.bound, *carriers)[0].shape[0]

    def _at(self, index: Array, epoch: Array) -> Any:
        where = (jnp.asarray(x, jnp.int32) for x in (index, epoch))
        return pack(self.code.element_type, iter(self.code.element(*where, *self.flat())))


def flatten_view(sequence: Sequence, receiver: str) -> list[Any]:
    """The arrays of a view. The receiver's own code puts its elements in the right containers."""
    while isinstance(sequence, _Relaid | Guarded):
        sequence = sequence.source
    if not isinstance(sequence, StoredView):
        raise TypeError(
            f"The saved `{receiver}` takes only the lazy sequence that the step before it makes."
        )
    return sequence.flat()


class StoredFunction:
    """Takes and gives values in their containers, as the original did."""

    def __init__(self, spec: Json, parameters: StructType, result: Type, reader: Reader) -> None:
        self._name, self._parameters, self._result = spec["name"], parameters, result
        self._program = StoredProgram(self._name, spec["program"], reader)
        self._captured = [reader.array(array) for array in spec["captured"]]
        self._outputs = list(spec["outputs"])
        self._takes = list(zip(leaves_of(parameters), spec["takes_view"], strict=True))
        self._gives = [
            (leaf, view, view and _read_view(self._name, view, leaf, reader))
            for leaf, view in zip(leaves_of(result), spec["views"], strict=True)
        ]

    def __call__(self, *arguments: Any) -> Any:
        arrays = list(self._captured)
        values = split_leaves(self._parameters, arguments, self._name)
        for (leaf, is_view), value in zip(self._takes, values, strict=True):
            if is_view:
                arrays += flatten_view(value, self._name)
            elif isinstance(leaf, SequenceType):
                arrays += flatten_rows(leaf.element, with_a_row(to_rows(value, self._name)))
            else:
                arrays.append(value)
        arrays += self._program(*arrays)
        outputs = (arrays[i] for i in self._outputs)
        return pack(self._result, (_unflatten(*form, outputs) for form in self._gives))


def _read_view(name: str, spec: Json, leaf: Any, reader: Reader) -> ViewCode:
    length, element = (StoredProgram(name, spec[part], reader) for part in ("length", "element"))
    bound = None if spec["bound"] is None else StoredProgram(name, spec["bound"], reader)
    return ViewCode(length, element, bound, spec["shuffled"], leaf.element)


def _unflatten(leaf: Type, view: Json, code: ViewCode | None, arrays: Iterator[Any]) -> Any:
    if code is not None:
        sizes = tuple(carrier.shape[0] for carrier in itertools.islice(arrays, view["sizes"]))
        return StoredView(list(itertools.islice(arrays, view["arrays"])), sizes, code)
    return unflatten_rows(leaf.element, arrays) if isinstance(leaf, SequenceType) else next(arrays)
