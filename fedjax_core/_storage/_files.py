"""`save` and `load`."""

import os
from typing import Any

import jax

from .._computation import Computation
from .._types._types import Type
from .._util._text import printable
from .._util._tracebacks import user_frames
from ._archive import Reader, Unreadable, writing
from ._data_format import TypeReader, TypeWriter, read_value, write_value
from ._graph_format import GraphReader, GraphWriter


@user_frames
def save(computation: Any, path: str | os.PathLike[str]) -> None:
    """Writes a computation, a type or a value to a file that `load` reads in any process.

    A computation needs declared types, or `.specialize(*arguments)`. If saving fails, a file
    that was at `path` stays as it was.

    Captured arrays, seeds and JAX's settings are fixed when you save. Default arguments, the
    docstring, `with_executor` and labels are not kept. The code is exported for CPU, CUDA and TPU,
    but has been tested only on CPUs. It includes the paths of your source files, unless JAX's
    option `jax_traceback_in_locations_limit` is 0.

    One program must serve every `?` size, so a function may compute with `x.shape[0]` but not
    branch on it or call `len(x)`. `save` also compares the program with the function at a few
    sizes, unless the function takes or returns a lazy sequence. Declare the sizes of a function
    that tests `type(n) is int`, catches the error of a symbolic size, or reads
    `Sequence.max_length`, which is `None` while it is saved.

    A value keeps its bits, ids and mask. Of a cohort, only its own rows are stored. Strings are
    refused, so make a type with `to_type` to save it.

    Raises:
      TypeError: The computation has a host callback, a traced value, a parameter of unknown rank,
        Python code that depends on an unknown size, or an operation that JAX cannot export.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"fc.save takes the path second, but got a {type(path).__name__} there.")
    with writing(os.fspath(path)) as writer, jax.core.eval_context():
        if isinstance(computation, Computation):
            writer.manifest("computation", GraphWriter(writer).write(computation.graph))
        elif isinstance(computation, Type):
            types = TypeWriter()
            types(computation)
            writer.manifest("type", types.table)
        else:
            writer.manifest("value", write_value(computation, writer))


def load(path: str | os.PathLike[str]) -> Any:
    """The computation, type or value that `save` wrote.

    A computation's file holds compiled code, so load only files from a source that you trust.

    A loaded computation runs on every executor, under `jit` and `vmap`, and inside other
    computations. It differs from the original in these ways:

    - It cannot be differentiated, although gradients inside it are kept.
    - The clients of a chunk run one after another, and `print` and `pdb` do not reach its
      functions.
    - No `?` size may be 0, and sizes that a function combines must be equal.
    - A lazy sequence that you pass must have a bound, and must not be shuffled.
    - It runs with the static fields that it was saved with, and ignores those of an argument.

    No class is stored. Tuples, lists, dicts and `Struct`s come back as they were. A named tuple
    comes back as one of the class `Fields`, and any other pytree node as a `Struct`. The leaves
    keep their order, so `jax.tree.unflatten` restores your own classes. A 64-bit array comes back
    in NumPy if `jax.enable_x64` is off.

    Raises:
      ValueError: The file is empty, truncated, damaged, foreign or of a newer format, or it
        stands for far more than its size.
    """
    with open(os.fspath(path), "rb") as file, jax.core.eval_context():
        try:
            return _read(Reader(file))
        except Unreadable as error:
            reason = str(error)
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # A zip, JSON or a constructor may object in any way.
            reason = f"it is truncated or damaged ({type(error).__name__}: {error!s:.300})"
    # The first error is not chained, since it may quote the file's text as it is.
    raise ValueError(printable(f"Cannot load {path}: {reason}."))


def _read(reader: Reader) -> Any:
    content = reader.manifest["content"]
    match reader.manifest["kind"]:
        case "computation":
            return Computation.from_graph(GraphReader(content, reader).read())
        case "type":
            return TypeReader(content, reader)[-1]
        case "value":
            return read_value(content, reader)
    raise ValueError(f"there is no kind of file {reader.manifest['kind']!r}")
