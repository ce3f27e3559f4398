"""The flags that `train`, `compare` and `inspect` share for their data."""

import argparse
from typing import Any

from ._flags import integer, positive


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _shape(text: str) -> list[int]:
    return [integer(1)(size) for size in text.split(",")]


def _delimiter(text: str) -> str:
    return "\t" if text in ("tab", r"\t") else text


_ONE, _MANY = {"metavar": "NAME"}, {"type": _names, "metavar": "A,B"}
# Each is the keyword of `load` with the same name.
TABLE_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "split": ("the split to read (default: train, or the only one)", _ONE),
    "client_column": ("the column that says who owns each row", _ONE),
    "label_column": ("the column to predict (default: y or label)", _ONE),
    "split_column": ("the column that names each row's split", _ONE),
    "drop_columns": ("columns to leave out", _MANY),
    "class_columns": ("columns of categories that look like numbers", _MANY),
    "text_columns": ("columns to keep as text", _MANY),
    "drop_missing": ("leave out rows that lack a value", {"action": "store_true"}),
    "column_names": ("the columns of a file without a header", _MANY),
    "delimiter": ("between cells (default: , ; | or tab)", {"type": _delimiter, "metavar": "C"}),
    "decimal": ("the decimal mark (default: as the numbers show)", {"metavar": "C"}),
    "encoding": ("of a text file (default: utf-8)", _ONE),
    "skip_rows": ("lines above the header", {"type": integer(0), "metavar": "N"}),
}
PARTITION_DEFAULTS: dict[str, tuple[str, Any]] = {
    "dirichlet": ("alpha", 0.5),
    "shards": ("shards_per_client", 2),
    "labels": ("labels_per_client", 2),
    "lognormal": ("sigma", 1.0),
}


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("data").add_argument
    flag(
        "--data",
        default="digits",
        help="a name, a file or a folder (default: digits)",
        metavar="NAME_OR_PATH",
    )
    flag("--test-data", help="test on this, and not on a split of --data", metavar="NAME_OR_PATH")
    flag("--test-split", help="the split to test on (default: test)", metavar="NAME")
    flag(
        "--test-fraction",
        help="the share to hold out if there is no test split (default: 0.2)",
        type=positive(1),
        metavar="X",
    )
    flag("--input-shape", help="reshape flat examples, as to 28,28", type=_shape, metavar="H,W")
    add_partition_flags(parser)
    add_reading_flags(parser)


def add_partition_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("clients").add_argument
    count: dict[str, Any] = {"type": integer(1), "metavar": "N"}
    number: dict[str, Any] = {"type": positive(), "metavar": "X"}
    flag(
        "--partition",
        help="how examples are dealt to clients (default: the data's own, or else dirichlet)",
        choices=["natural", "iid", *PARTITION_DEFAULTS],
    )
    flag("--clients", help="clients that a partition makes (default: 50)", **count)
    flag("--alpha", help="dirichlet: smaller is more skewed (default: 0.5)", **number)
    flag("--shards-per-client", help="shards: of label-sorted examples (default: 2)", **count)
    flag("--labels-per-client", help="labels: classes that a client holds (default: 2)", **count)
    flag("--sigma", help="lognormal: the spread of the sizes (default: 1)", **number)


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading files")
    for name, (text, options) in TABLE_FLAGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", help=text, **options)
