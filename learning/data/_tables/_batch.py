"""Some rows of a table, with what is needed to say where a cell is."""

import dataclasses
from collections.abc import Callable
from typing import Any

from fedjax_core._util._optional import require


def arrow() -> tuple[Any, Any]:
    return require("pyarrow", "data"), require("pyarrow.compute", "data")


@dataclasses.dataclass(frozen=True)
class Batch:
    table: Any
    source: object
    row_number: Callable[[int], int]  # From a position here to the row that the user sees.
    decimal: str | None = None  # None for a format that has types.
    owner: str | None = None  # For a file that is one client.

    def where(self, row: int, column: str) -> str:
        return f"{self.source}, row {self.row_number(int(row))}, column {column!r}"


def counted_from(first: int) -> Callable[[int], int]:
    return lambda row: first + row + 1
