"""Exported JAX functions, from a flat list of arrays to another."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax

from ._archive import Reader, Unreadable, Writer

PLATFORMS = ("cpu", "cuda", "tpu")


def write_program(function: Callable[..., list[Any]], shapes: list[Any], writer: Writer) -> int:
    exported = jax.export.export(jax.jit(function), platforms=PLATFORMS)(*shapes)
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


class Program:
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
