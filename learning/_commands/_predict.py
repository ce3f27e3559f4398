"""`fedjax-core predict`: a CSV of predictions for new rows."""

import argparse
import csv
import re
import sys
from pathlib import Path

from ... import learning
from .._runs._history import csv_cell
from ._data import add_new_rows_flags, in_terms_of_flags, new_rows_keywords


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="the --out of train")
    parser.add_argument("rows", type=str, metavar="TABLE", help="new rows, with named columns")
    flag = parser.add_argument_group("if the clients keep weights of their own").add_argument
    text = "the column that names each row's client (default: as in training)"
    flag("--client-column", type=str, metavar="NAME", help=text)
    flag(
        "--client",
        type=str,
        metavar="ID",
        help="one client for all the rows, in place of --client-column",
    )
    add_new_rows_flags(parser)


def predict(settings: argparse.Namespace) -> None:
    """Predict for new rows of a table with a trained run, and print a CSV."""
    with in_terms_of_flags():
        columns = learning.predict(
            settings.folder,
            settings.rows,
            client=settings.client,
            client_column=settings.client_column,
            **new_rows_keywords(settings),
        )
    cells = [column.tolist() for column in columns.values()]
    if isinstance(cells[0][0], str):
        safe = {name: _cell(name) for name in set(cells[0])}
        cells[0] = [safe[name] for name in cells[0]]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows(zip(*cells, strict=True))


def _cell(text: str) -> str:
    """A class such as -1 is a number and no formula. Some spreadsheets split a cell at `;`."""
    if re.fullmatch(r"-\d+(\.\d+)?", text, re.ASCII):
        return text
    return re.sub(r';(?=[\s"]*[=+\-@])', ";'", csv_cell(text))
