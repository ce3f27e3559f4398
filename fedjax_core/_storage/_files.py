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
