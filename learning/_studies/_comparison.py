"""The result of a comparison."""

import csv
import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fedjax_core._util._files import check_folder, replacing

from ._heat_map import heat_map
from ._report import document, fragment
from ._summary import Entry, Grid
from ._text import as_text

# What a spreadsheet would read as a formula, a number, a date or a truth value.
_NOT_TEXT = re.compile(
    r"[\s\x00-\x1f]*([=+\-@＝＋－＠].*|[\d\s.,:/%$()e+-]*\d[\s.%)]*|true|false)|[\t\r\n].*",  # noqa: RUF001
    re.IGNORECASE | re.DOTALL,
)


class Comparison:
    """What `compare` and `compare_on_updates` give. It prints as tables, and shows in a notebook.

    `comparison["median", "sign_flip"]` is the one of its `cells` that has these labels.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        attacks: dict[str, str],
        baseline: str | None,
        settings: dict[str, Any],
        reused: int,
    ) -> None:
        self._grid = Grid(list(entries), attacks, baseline, settings)
        self._reused = reused

    @property
    def settings(self) -> dict[str, Any]:
        """What all the cells share, and `reused_runs`: how many were read from the folder."""
        return {**self._grid.settings, "reused_runs": self._reused}

    @property
    def cells(self) -> list[dict[str, Any]]:
        """A dict for each aggregator and attack: the rows of `results.csv`, or of a DataFrame."""
        grid = self._grid
        return [grid.cell(entry, attack) for entry in grid.entries for attack in grid.attacks]

    @property
    def runs(self) -> list[dict[str, Any]]:
        """A dict for each aggregator, attack and seed, with a `curve` of round and accuracy."""
        return [
            {"aggregator": entry.label, "attack": attack, "seed": seed, **dataclasses.asdict(run)}
            for entry in self._grid.entries
            for attack, outcomes in entry.outcomes.items()
            for seed, run in zip(self._grid.settings["seeds"], outcomes, strict=True)
        ]

    def __getitem__(self, labels: tuple[str, str]) -> dict[str, Any]:
        for cell in self.cells:
            if (cell["aggregator"], cell["attack"]) == labels:
                return cell
        raise KeyError(
            f"No cell is {labels!r}. Name one of {[entry.label for entry in self._grid.entries]} "
            f"and one of {list(self._grid.attacks)}."
        )

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes `results.csv`, `report.html` and `heat-map.svg`, in place of any earlier ones."""
        path = check_folder("folder", folder)
        path.mkdir(parents=True, exist_ok=True)
        _write(path / "results.csv", self._write_csv)
        _write(path / "report.html", lambda file: file.write(document(self._grid)))
        _write(path / "heat-map.svg", lambda file: file.write(heat_map(self._grid) + "\n"))

    def _write_csv(self, file: Any) -> None:
        cells = self.cells
        # Quoted text is not split by a spreadsheet that also takes `;` as a separator.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(cells[0])
        writer.writerows(map(_kept_as_text, cell.values()) for cell in cells)

    def __repr__(self) -> str:
        return as_text(self._grid)

    def _repr_html_(self) -> str:
        return fragment(self._grid)


def _kept_as_text(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _NOT_TEXT.fullmatch(value) else value


def _write(path: Path, write: Callable[[Any], Any]) -> None:
    with (
        replacing(path) as partial,
        open(partial, "w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        write(file)
