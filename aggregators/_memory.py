"""Refuses a table by client that the device cannot hold, before it is made."""

import fedjax_core as fc
from fedjax_core._util._checks import check_count

from ._leaves import bytes_of


def check_table_fits(who: str, population: int, row_type: fc.Type, remedy: str) -> None:
    """For a table in the state, with one row for each client."""
    check_count(population=population)
    row_bytes = bytes_of(row_type)
    table_bytes, memory = int(population) * row_bytes, fc.device_memory()
    if 2 * table_bytes > memory:
        raise ValueError(
            f"{who} needs a table of {table_bytes / 1e9:,.1f} GB, for "
            f"{population:,} clients of {row_bytes:,} bytes. A round holds the old table and the "
            f"new one, and the device has {memory / 1e9:,.1f} GB. {remedy}"
        )
