"""What a comparison gives: its numbers, and its tables for a terminal, a paper or a folder."""

import dataclasses
import os
import textwrap
import unicodedata
import warnings
from collections.abc import Callable
from typing import Any

from fedjax_core._util._files import check_folder, replacing
from fedjax_core._util._text import printable

from . import _charts, _report
from ._formats import as_csv, as_latex, as_markdown, markdown_text
from ._results import Results, add_metric
from ._tables import Table, tables


class Comparison:
    """What `compare` and `compare_on_updates` give. It prints as tables, and shows in a notebook.

    `comparison["median", "sign_flip"]` is the one of its `cells` that has these labels.
    """

    def __init__(self, results: Results, reused: int) -> None:
        self._results, self._reused = results, reused

    @property
    def settings(self) -> dict[str, Any]:
        """What all the cells share, and `reused_runs`: how many were read from the folder."""
        return {**self._results.settings, "reused_runs": self._reused}

    @property
    def cells(self) -> list[dict[str, Any]]:
        """A dict for each aggregator and attack: the rows of `results.csv`, or of a DataFrame.

        Every metric has its mean over the seeds, and their sample standard deviation under its name
        with `_std`. The names are those of a history without `eval/`, unless the name is taken.
        `worst_accuracy` is the aggregator's lowest accuracy under any attack.

        `error` is the L2 distance from the aggregate to the honest clients' mean, averaged over the
        rounds and divided by the average norm of that mean. It is infinite if any aggregate was not
        finite. `attacker_weight` is averaged over the rounds in which someone attacked.

        A backdoor's success is measured on the first data set of `eval_data`. Clients that keep
        weights of their own are scored with those, attackers included.
        """
        results = self._results
        return [results.cell(row, attack) for row in results.rows for attack in results.attacks]

    @property
    def summary(self) -> list[dict[str, Any]]:
        """A dict for each aggregator, with its worst cases and costs: the rows of `summary.csv`."""
        return list(map(self._results.overview, self._results.rows))

    @property
    def runs(self) -> list[dict[str, Any]]:
        """A dict for each aggregator, attack and seed, with its metrics and its `curve`."""
        runs = []
        for row in self._results.rows:
            for attack, outcomes in row.outcomes.items():
                for seed, outcome in zip(self.settings["seeds"], outcomes, strict=True):
                    run = {"aggregator": row.label, "attack": attack, "seed": seed}
                    run |= dataclasses.asdict(outcome)
                    run["learning_rate"] = row.tuning and row.tuning.rate
                    for name, value in run.pop("metrics").items():
                        add_metric(run, name, value)
                    runs.append(run)
        return runs

    def __getitem__(self, labels: tuple[str, str]) -> dict[str, Any]:
        results = self._results
        for row in results.rows:
            for attack in results.attacks:
                if (row.label, attack) == labels:
                    return results.cell(row, attack)
        raise KeyError(
            f"No cell is {labels!r}. Name one of {[row.label for row in results.rows]} "
            f"and one of {results.attacks}."
        )

    def to_csv(self, table: str = "cells") -> str:
        """The `cells`, or the `summary`, with all their digits.

        A label that a spreadsheet would read as a formula or a number gets an apostrophe before it.
        pandas reads the label `nan` as a missing value, unless you pass `keep_default_na=False` and
        `na_values=[""]` to `read_csv`.
        """
        if table not in ("cells", "summary"):
            raise ValueError(f"`table` must be 'cells' or 'summary', but got {table!r}.")
        rows = getattr(self, table)
        return as_csv([rows[0], *map(dict.values, rows)])

    def to_markdown(self, table: str | None = None) -> str:
        """One table, such as `"accuracy"` or `"summary"`. By default, all of them and the notes.

        Each metric has a table of aggregators by attacks, as do `"error"` and `"attacker_weight"`.
        `"attack/LABEL"` shows the backdoor with that label, `"attack_success"` compares several
        backdoors, and `"tuning"` has the validation score at each learning rate.
        """
        notes = "".join(f"- {markdown_text(note)}\n" for note in self._results.notes())
        more = f"\n### Notes\n\n{notes}" if notes and table is None else ""
        return self._formatted(as_markdown, table) + more

    def to_latex(self, table: str | None = None) -> str:
        """One table, such as `"accuracy"` or `"summary"`. By default, all of them.

        The names are those of `to_markdown`. Labels are escaped, and the LaTeX needs no package.
        """
        return self._formatted(as_latex, table)

    def _formatted(self, write: Callable[[Table], str], name: str | None) -> str:
        known = tables(self._results)
        if name is not None and name not in known:
            raise ValueError(f"`table` must be one of {list(known)}, but got {name!r}.")
        return "\n".join(write(table) for key, table in known.items() if name in (None, key))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the tables and the report, in place of any earlier ones.

        The files are `results.csv`, `summary.csv`, `tables.md`, `tables.tex`, `report.html` and
        `heat-map.svg`. The charts need the `plot` extra. Without it the report has tables alone.
        """
        path = check_folder("folder", folder)
        path.mkdir(parents=True, exist_ok=True)

        def write(name: str, text: str) -> None:
            with replacing(path / name) as partial:
                partial.write_bytes(text.encode(errors="backslashreplace"))

        write("results.csv", self.to_csv())
        write("summary.csv", self.to_csv("summary"))
        write("tables.md", self.to_markdown())
        write("tables.tex", self.to_latex())
        try:
            heat_map = _charts.heat_map(self._results)
            write("heat-map.svg", f"{heat_map}\n")
        except ModuleNotFoundError as error:
            heat_map = None
            (path / "heat-map.svg").unlink(missing_ok=True)  # It would show earlier results.
            message = f"The results are saved, but without heat-map.svg and the charts. {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        write("report.html", _report.document(self._results, heat_map))

    def __repr__(self) -> str:
        results = self._results
        parts = [printable(results.summary())]
        for name, table in tables(results).items():
            if name == results.measure or not (name == "loss" or name.startswith("train/")):
                parts.append(f"{printable(table.title)}\n{aligned(table.lines)}")
        notes = [textwrap.fill(printable(x), 100, subsequent_indent="  ") for x in results.notes()]
        return "\n\n".join([*parts, "\n".join(notes)] if notes else parts)

    def _repr_html_(self) -> str:
        try:
            heat_map = _charts.heat_map(self._results)
        except ModuleNotFoundError:
            heat_map = None
        return _report.notebook_view(self._results, heat_map)


def aligned(table: list[list[str]]) -> str:
    """For a terminal. The first column is flush left, and the others are flush right."""

    def width(text: str) -> int:
        wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
        return len(text) + wide - sum(unicodedata.combining(c) > 0 for c in text)

    def line(texts: list[str]) -> str:
        gaps = [" " * (most - width(text)) for text, most in zip(texts, widths, strict=True)]
        return "  ".join([texts[0] + gaps[0], *map(str.__add__, gaps[1:], texts[1:])])

    table = [list(map(printable, texts)) for texts in table]
    widths = [max(map(width, column)) for column in zip(*table, strict=True)]
    return "\n".join(map(line, table))
