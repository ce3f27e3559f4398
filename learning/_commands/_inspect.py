"""`fedjax-core inspect`: what a source holds."""

import argparse
import dataclasses
import json

from fedjax_core._util._checks import MAX_SEED

from ..data._dataset import from_contents
from ..data._display import facts, summary
from ..data._load import read
from ..data._preprocessing import as_classes
from ..data._sources import find_column
from ..data._storage import Text
from ._data import in_terms_of_flags, partitioned, reading_options, usual_label
from ._data_flags import PARTITION_DEFAULTS, add_partition_flags, add_reading_flags
from ._flags import integer

HELP = "Report the clients, columns, sizes and label skew of a data set."


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a name, a file or a folder", metavar="PATH")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--seed", default=0, help="of a partition", type=integer(0, MAX_SEED), metavar="N"
    )
    add_partition_flags(parser)
    add_reading_flags(parser)


def run(settings: argparse.Namespace) -> None:
    with in_terms_of_flags():
        dataset = read(settings.path, reading_options(settings))
        columns = dict(dataset._contents.columns)
        if settings.label_column is not None:
            label = find_column(settings.label_column, columns, "label_column", settings.path)
        else:
            label = usual_label(columns) or ""
        if label and not isinstance(columns[label], Text):
            columns[label] = as_classes(columns[label], label)
            dataset = from_contents(dataclasses.replace(dataset._contents, columns=columns))
        flags = ["partition", "clients", *(name for name, _ in PARTITION_DEFAULTS.values())]
        if any(getattr(settings, name) is not None for name in flags):
            dataset = partitioned(dataset, settings, dataset.num_clients > 1, label or "y")
    report = summary(dataset._contents, label)
    if settings.json:
        print(json.dumps(report))
        return
    for heading, text in facts(report).items():
        print(f"{heading:<12}{text}")
    if not label and report["labels"] is None:
        print("For the label skew, name the labels with --label-column.")
