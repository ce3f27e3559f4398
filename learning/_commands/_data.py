"""The flags that say which data to use, the training and test sets they give, and `inspect`."""

import argparse
import contextlib
import dataclasses
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import data
from ..data import FederatedDataset
from ..data._contents import CLASS_LISTS
from ..data._display import LABEL_NAMES, facts, summary
from ..data._folder import MANIFEST
from ..data._load import arranged, read
from ..data._named import is_name
from ..data._preprocessing import as_classes
from ..data._sources import MissingSplit, Options, find_column, match_column
from ._flags import count, flag_name, integer, positive, seed, share

Pair = tuple[FederatedDataset, FederatedDataset]

_DEFAULT_CLIENTS = 50
_TEST_FRACTION = 0.2
_MAX_CLASSES = 100_000
# Each partition's own setting, with its default.
_PARTITIONS: dict[str, tuple[str, Any]] = {
    "dirichlet": ("alpha", 0.5),
    "shards": ("shards_per_client", 2),
    "labels": ("labels_per_client", 2),
    "lognormal": ("sigma", 1.0),
}


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _shape(text: str) -> list[int]:
    return list(map(count(), text.split(",")))


def _delimiter(text: str) -> str:
    return "\t" if text in ("tab", r"\t") else text


_ONE, _MANY = {"type": str, "metavar": "NAME"}, {"type": _names, "metavar": "A,B"}
# Each is the keyword of `load` with the same name.
_READING_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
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
    "decimal": ("the decimal mark (default: as the numbers show)", {"type": str, "metavar": "C"}),
    "encoding": ("of a text file (default: utf-8)", _ONE),
    "skip_rows": ("lines above the header", {"type": integer()}),
}


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    flag, source = parser.add_argument_group("data").add_argument, "NAME_OR_PATH"
    flag("--data", default="digits", type=str, metavar=source, help="to train on (default: digits)")
    flag("--test-data", type=str, metavar=source, help="test on this, and not on --data")
    flag("--test-split", type=str, metavar="NAME", help="the split to test on (default: test)")
    flag("--test-fraction", type=share, help="to hold out if there is no test split (default: 0.2)")
    flag("--input-shape", type=_shape, metavar="H,W", help="reshape flat examples, as to 28,28")
    _add_source_flags(parser)


def add_inspect_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=str, metavar="PATH", help="a name, a file or a folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--seed", default=0, type=seed, help="of a partition")
    _add_source_flags(parser)


def _add_source_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("clients").add_argument
    text = "how examples are dealt to clients (default: the data's own, or else dirichlet)"
    flag("--partition", type=str, choices=["natural", "iid", *_PARTITIONS], help=text)
    flag("--clients", type=count(), help="clients that a partition makes (default: 50)")
    flag("--alpha", type=positive, help="dirichlet: smaller is more skewed (default: 0.5)")
    flag("--shards-per-client", type=count(), help="shards: of label-sorted examples (default: 2)")
    flag("--labels-per-client", type=count(), help="labels: classes of a client (default: 2)")
    flag("--sigma", type=positive, help="lognormal: the spread of the sizes (default: 1)")
    flag = parser.add_argument_group("reading files").add_argument
    for name, (text, options) in _READING_FLAGS.items():
        flag(flag_name(name), help=text, **options)


def inspect(settings: argparse.Namespace) -> None:
    """Report the clients, columns, sizes and label skew of a data set."""
    with in_terms_of_flags():
        dataset = read(settings.path, _reading_options(settings))
        columns = dict(dataset._contents.columns)
        if settings.label_column is not None:
            label = find_column(settings.label_column, columns, "label_column", settings.path)
        else:
            label = _usual_label(columns) or ""
        if label and isinstance(columns[label], np.ndarray):
            columns[label] = as_classes(columns[label], label)
            dataset = dataset._with(dataclasses.replace(dataset._contents, columns=columns))
        flags = ["partition", "clients", *(name for name, _ in _PARTITIONS.values())]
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


def load_data(settings: argparse.Namespace) -> Pair:
    """The training and test sets, with the columns `x` and `y`.

    It fills in `settings.clients`, `settings.partition` and that partition's own setting.
    """
    with in_terms_of_flags():
        options = _reading_options(settings)
        raw = read(settings.data, options)
        has_clients = raw.num_clients > 1 or options.client_column is not None
        train, test = _examples(raw, settings.data, options), _test_set(raw, settings, options)
        if test is None:
            train, test = _held_out(train, settings)
        elif settings.test_fraction is not None:
            raise ValueError("--test-fraction does not apply, as there is a test set already.")
        shapes = [row_shape(split, "x") for split in (train, test)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"The training examples of {settings.data} have shape {shapes[0]}, but its test "
                f"examples have shape {shapes[1]}."
            )
        if train.feature_names:
            train, test = data.standardize(train, test)
            if not _is_regression(settings):
                train, test = _numbered_from_zero(train, test)
        if not (_is_regression(settings) or "y" in train.classes or is_name(settings.data)):
            train = with_fitted(train, "the number of classes")  # It decides the model's shape.
        return partitioned(train, settings, has_clients), test


def _is_regression(settings: argparse.Namespace) -> bool:
    return getattr(settings, "model", None) == "linear_regression"


def _reading_options(settings: argparse.Namespace) -> Options:
    options = Options(**{name: getattr(settings, name) for name in _READING_FLAGS})
    options.shapes = {"x": settings.input_shape} if getattr(settings, "input_shape", None) else None
    return options


@contextlib.contextmanager
def in_terms_of_flags() -> Iterator[None]:
    """Errors name the keywords of `load`, but here the user has flags."""
    names = "|".join([*_READING_FLAGS, *(name for name, _ in _PARTITIONS.values())])
    try:
        yield
    except ValueError as error:
        message = re.sub(f"`({names})`", lambda match: flag_name(match[1]), str(error))
        raise ValueError(message) from None


def _examples(raw: FederatedDataset, source: str, options: Options) -> FederatedDataset:
    columns = raw._contents.columns
    is_numeric = {name: isinstance(column, np.ndarray) for name, column in columns.items()}
    if options.label_column is None:
        if is_text(raw):
            return raw
        if "snippets" in columns or not is_numeric.get("x", True):
            return data.encode_characters(raw, "snippets" if "snippets" in columns else "x")
        if (label := _usual_label(columns)) is None:
            raise ValueError(f"Say with --label-column which of {list(columns)} to predict.")
        options = dataclasses.replace(options, label_column=label)
    return arranged(raw, source, options)


def _usual_label(columns: Collection[str]) -> str | None:
    """The one column that is named as labels usually are."""
    found = list(filter(None, (match_column(name, columns) for name in LABEL_NAMES)))
    return found[0] if len(found) == 1 else None


def _test_set(
    raw: FederatedDataset, settings: argparse.Namespace, options: Options
) -> FederatedDataset | None:
    if settings.test_data is not None:
        source = settings.test_data
        options = dataclasses.replace(options, split=settings.test_split)
        if not (is_text(raw) or (Path(source).expanduser() / MANIFEST).exists()):
            options = dataclasses.replace(options, classes=raw.classes)
        test = read(source, options)
        if test.fingerprint == raw.fingerprint:
            raise ValueError(f"--test-data {source} is the training data. Check --test-split.")
        return _examples(_in_order_of(raw, test), source, options)
    split = settings.test_split or re.sub("(?i)train", "test", options.split or "train")
    if split.casefold() == (options.split or "train").casefold():
        if settings.test_split is not None:
            raise ValueError(f"--test-split {split} is the training split. Choose another.")
        return None
    options = dataclasses.replace(options, split=split, needs_second_split=True)
    try:
        test = read(settings.data, options)
    except MissingSplit:
        if settings.test_split is not None:
            raise
        return None
    return _examples(_in_order_of(raw, test), settings.data, options)


def _in_order_of(train: FederatedDataset, test: FederatedDataset) -> FederatedDataset:
    """Another file may list the same columns in another order, or another letter case."""
    wanted, columns = list(train._contents.columns), list(test._contents.columns)
    names = {name: match_column(name, test._contents.columns) for name in wanted}
    if None in names.values() or len(columns) != len(wanted):
        raise ValueError(
            f"The training data has the columns {wanted}, but the test data {columns}."
        )
    if columns != wanted:
        test = test.map(lambda rows: {name: rows[str(own)] for name, own in names.items()})
    if test.classes != train.classes:
        raise ValueError(
            f"The classes are {train.classes} in training, but {test.classes} in testing."
        )
    return test


def _held_out(whole: FederatedDataset, settings: argparse.Namespace) -> Pair:
    split = data.split_examples if whole.sizes.max() > 1 else data.split_clients
    return split(whole, settings.test_fraction or _TEST_FRACTION, seed=settings.seed)


def _numbered_from_zero(train: FederatedDataset, test: FederatedDataset) -> Pair:
    """A table's labels may be -1 and 1, or 2 and 4."""
    labels = np.unique(np.concatenate([train.columns["y"], test.columns["y"]]))
    if (
        labels.dtype.kind != "i"
        or labels[0] == 0 == labels[-1] - len(labels) + 1
        or "y" in train.classes
    ):
        return train, test

    def renumber(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return rows | {"y": np.searchsorted(labels, rows["y"]).astype(np.int32)}

    return with_fitted(train.map(renumber), CLASS_LISTS), test.map(renumber)


def partitioned(
    dataset: FederatedDataset, settings: argparse.Namespace, has_clients: bool, label: str = "y"
) -> FederatedDataset:
    asked = [k for k, (name, _) in _PARTITIONS.items() if getattr(settings, name) is not None]
    usual = "natural" if has_clients else "iid" if _is_regression(settings) else "dirichlet"
    kind = settings.partition or next(iter(asked), usual)
    if kind == "natural":
        if settings.clients not in (None, dataset.num_clients):
            raise ValueError(
                f"--clients is {settings.clients}, but the data has {dataset.num_clients} of its "
                "own. To deal its examples out anew, choose a --partition."
            )
    else:
        keywords: dict[str, Any] = {} if kind in ("iid", "lognormal") else {"label": label}
        if kind in _PARTITIONS:
            name, default = _PARTITIONS[kind]
            keywords[name] = default if getattr(settings, name) is None else getattr(settings, name)
            setattr(settings, name, keywords[name])
        partition = getattr(data, f"partition_{kind}")
        dataset = partition(
            dataset, settings.clients or _DEFAULT_CLIENTS, seed=settings.seed, **keywords
        )
    settings.partition, settings.clients = kind, dataset.num_clients
    return dataset


def with_fitted(dataset: FederatedDataset, phrase: str) -> FederatedDataset:
    """Records that something was computed from the examples, for any epsilon to name it."""
    return dataset._with(dataset._contents.with_fitted(phrase))


def row_shape(dataset: FederatedDataset, column: str) -> tuple[int, ...]:
    return dataset._contents.columns[column][:0].shape[1:]


def is_text(dataset: FederatedDataset) -> bool:
    """Whether `x` holds sequences of tokens, and `y` the tokens that follow."""
    return "x" in dataset.classes and len(row_shape(dataset, "x")) == 1


def num_classes(*splits: FederatedDataset) -> int:
    labels = [split.columns["y"] for split in splits]
    if any(y.dtype.kind not in "iu" for y in labels):
        raise ValueError("Labels must be classes, but some are not whole numbers.")
    lowest, highest = min(int(y.min()) for y in labels), max(int(y.max()) for y in labels)
    highest = max(highest, len(splits[0].classes.get("y", ())) - 1)
    if lowest < 0 or not 1 <= highest < _MAX_CLASSES:
        raise ValueError(
            f"Labels must be classes numbered from 0, at least 2 and at most {_MAX_CLASSES} of "
            f"them, but they run from {lowest} to {highest}."
        )
    return highest + 1
