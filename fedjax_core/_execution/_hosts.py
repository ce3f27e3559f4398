"""Several processes: which clients each runs, and that they all run the same thing.

A process reads only the rows of its own clients. It needs every row if the computation returns or
collects sequences, uses `federated_reduce`, or runs under `jit`. The first call of each program
compares its arguments across the processes, and raises if they differ.
"""

import heapq
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from .._util._trees import is_key
from .._values._clients import Cohort, Stacked, is_stacked
from .._values._sequence import Rows
from ._schedule import CLIENT_ROWS


def check_agreement(name: str, arrays: Sequence[Any], may_differ: Sequence[Any]) -> None:
    """Copies that differ would give a result that none of the processes asked for."""
    digest, skipped = 0, set(map(id, may_differ))
    for x in arrays:
        x = jax.random.key_data(x) if is_key(x) else x
        digest = zlib.crc32(repr(np.shape(x)).encode(), digest)
        if id(x) not in skipped:
            digest = zlib.crc32(np.ravel(np.asarray(x)).view(np.uint8).data, digest)
    digests = multihost_utils.process_allgather(np.uint32(digest))
    if others := np.flatnonzero(digests != digests[0]).tolist():
        raise ValueError(
            f"Every process must call `{name}` with the same values, but those of process "
            f"{others[0]} differ from those of process 0. Check that all load the same data and "
            "use the same settings, and give every random part a seed."
        )


def divide_rows(inputs: list[Any], cohort: Cohort) -> tuple[list[Any], Any, list[Any]]:
    """Keeps, of the sequences that are still on the host, only the rows of this process's clients.

    Returns the inputs, the mask of this process's slots (`None` if there is nothing to divide),
    and the arrays that now differ between processes.
    """
    on_host = {i: rows for i, x in enumerate(inputs) if (rows := _host_rows(x)) is not None}
    if not on_host:
        return inputs, None, []
    occupied = np.asarray(cohort.occupied())
    lengths = {i: np.where(occupied, rows.count, 0) for i, rows in on_host.items()}
    owners = _owners(sum(lengths.values()), occupied)
    own = owners == jax.process_index()
    inputs, differing = list(inputs), [own]
    for i, rows in on_host.items():
        # All processes must compile one program, so all take the size that the fullest needs.
        fullest = int(np.bincount(owners[occupied], lengths[i][occupied], minlength=1).max())
        columns, starts = _pack(rows, np.where(own, lengths[i], 0), _capacity(fullest))
        inputs[i] = Stacked.ragged(columns, starts, rows.count, rows._bound)
        differing += [*jax.tree.leaves(columns), starts]
    return inputs, own, differing


def _host_rows(value: Any) -> Rows | None:
    rows = value.unstack(lambda x: x) if is_stacked(value) else None
    is_host = isinstance(rows, Rows) and all(
        isinstance(x, np.ndarray) for x in jax.tree.leaves(rows.columns)
    )
    return rows if is_host else None


def _owners(lengths: Any, occupied: np.ndarray) -> np.ndarray:
    """Each slot's process, or -1: the longest client first, to the one with the fewest rows."""
    owners = np.full(len(lengths), -1)
    loads = [(0, process) for process in range(jax.process_count())]
    for slot in np.argsort(-lengths, kind="stable"):
        if occupied[slot]:
            load, owners[slot] = loads[0]
            heapq.heapreplace(loads, (load + int(lengths[slot]) + CLIENT_ROWS, loads[0][1]))
    return owners


def _capacity(rows: int) -> int:
    """A power of two, so that rounds share a few programs."""
    return 1 << max(rows - 1, 1023).bit_length()


def _pack(rows: Rows, lengths: np.ndarray, capacity: int) -> tuple[Any, np.ndarray]:
    starts = np.cumsum(lengths) - lengths
    taken = np.arange(lengths.sum()) + np.repeat(np.asarray(rows.start) - starts, lengths)

    def packed(column: np.ndarray) -> np.ndarray:
        block = np.zeros((capacity, *column.shape[1:]), column.dtype)
        block[: len(taken)] = column[taken]
        block.flags.writeable = False  # This tells the call that it need not wait.
        return block

    return jax.tree.map(packed, rows.columns), starts.astype(np.int32)
