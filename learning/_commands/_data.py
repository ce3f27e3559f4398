"""The flags that say which data to use, the training and test sets they give, and `inspect`."""

import argparse
import contextlib
import dataclasses
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import data
from .._runs._predictor import PREPROCESSING
from ..data import FederatedDataset, Preprocessing
from ..data._categories import lookalikes
from ..data._contents import CLASS_LISTS
from ..data._display import facts, listing, summary
from ..data._fitted import can_be_fitted
from ..data._folder import MANIFEST
from ..data._load import arranged, read
from ..data._named import is_name
from ..data._preprocessing import as_classes
from ..data._sources import (
    ANY,
    TEXT_FILE_OPTIONS,
    MissingSplit,
    Options,
    find_column,
    match_column,
    warn,
)
from ._flags import count, flag_name, integer, positive, seed, share

Pair = tuple[FederatedDataset, FederatedDataset]
Prepared = tuple[FederatedDataset, FederatedDataset, Preprocessing | None]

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
PARTITION_DEFAULTS = {kind: dict([setting]) for kind, setting in _PARTITIONS.items()}


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _shape(text: str) -> list[int]:
    return list(map(count(), text.split(",")))


def _delimiter(text: str) -> str:
    return "\t" if text in ("tab", r"\t") else text


def _codes(text: str) -> dict[str, list[str]]:
    codes: dict[str, list[str]] = {}
    for entry in _names(text):
        column, _, code = entry.rpartition("=")
        codes.setdefault(column.strip() or ANY, []).append(code.strip())
    return codes


def _label_map(text: str) -> dict[str, str]:
    # A label may hold "=" too, as "<=50K" does. One after < or > is taken to be such.
    pairs = [re.split("(?<![<>])=", entry) for entry in _names(text)]
    if any(len(pair) != 2 or not pair[1] for pair in pairs) or len(dict(pairs)) < len(pairs):
        raise argparse.ArgumentTypeError(f"must be OLD=NEW for each label once, but got {text!r}.")
    return {old.strip(): new.strip() for old, new in pairs}


_ONE, _MANY = {"type": str, "metavar": "NAME"}, {"type": _names, "metavar": "A,B"}
# Each is the keyword of `load` with the same name.
_READING_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "split": ("the split to read (default: train, or the only one)", _ONE),
    "client_column": ("the column that says who owns each row (default: none)", _ONE),
    "label_column": (
        "the column to predict (default: one with a usual name, such as y or label)",
        _ONE,
    ),
    "split_column": ("the column that names each row's split (default: none)", _ONE),
    "drop_columns": ("columns to leave out (default: none)", _MANY),
    "keep_columns": ("the only features to read (default: all)", _MANY),
    "class_columns": ("columns of categories that look like numbers (default: none)", _MANY),
    "text_columns": ("columns to keep as text (default: none)", _MANY),
    "drop_missing": ("leave out rows that lack a value", {"action": "store_true"}),
    "missing_values": (
        "further codes for a missing value, in every column or in one (default: none)",
        {"type": _codes, "metavar": "CODE,COLUMN=CODE"},
    ),
    "not_missing": ("texts such as NA that are names here (default: none)", _MANY),
    "missing_as_class": (
        "columns in which a missing value is a class of its own (default: none)",
        _MANY,
    ),
    "label_map": (
        "new labels for old ones, in class order; * stands for all others (default: as read)",
        {"type": _label_map, "metavar": "OLD=NEW,OLD=NEW"},
    ),
    "column_names": ("the columns of a file without a header (default: from the header)", _MANY),
    "delimiter": (
        "the text between cells (default: whichever of , ; | and tab fits)",
        {"type": _delimiter, "metavar": "C"},
    ),
    "decimal": ("the decimal mark (default: as the numbers show)", {"type": str, "metavar": "C"}),
    "encoding": ("the encoding of a text file (default: utf-8)", _ONE),
    "skip_rows": ("lines above the header (default: a title is recognised)", {"type": integer()}),
    "ignore_quotes": ("read quotes as ordinary characters", {"action": "store_true"}),
}


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    flag, source = parser.add_argument_group("data").add_argument, "NAME_OR_PATH"
    flag(
        "--data",
        default="digits",
        type=str,
        metavar=source,
        help="a built-in name, a file or a folder to train on (default: digits)",
    )
    flag(
        "--test-data",
        type=str,
        metavar=source,
        help="other data to test on (default: a part of --data)",
    )
    flag(
        "--test-split",
        type=str,
        metavar="NAME",
        help=(
            "the split to test on (default: test; with --test-data, its split train or its only "
            "one)"
        ),
    )
    flag(
        "--test-fraction",
        type=share,
        help=(
            "the share of each client's examples to hold out if there is no test split (default: "
            "0.2)"
        ),
    )
    flag(
        "--input-shape",
        type=_shape,
        metavar="H,W",
        help="reshape flat examples, for example to 28,28 (default: as stored)",
    )
    text = "also make features of categories that only test rows have, as sweep and compare do"
    flag("--all-classes", action="store_true", help=text)
    _add_source_flags(parser)


def add_inspect_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=str, metavar="PATH", help="a name, a file or a folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--seed", default=0, type=seed, help="the seed of a partition (default: 0)")
    _add_source_flags(parser)


def _add_source_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("clients").add_argument
    text = (
        "how examples are dealt to clients (default: the partition whose flag you give, or "
        "else natural, which keeps the data's own clients). To train on data without clients, "
        "the default is dirichlet, or iid for regression"
    )
    flag("--partition", type=str, choices=["natural", "iid", *_PARTITIONS], help=text)
    flag("--clients", type=count(), help="clients that a partition makes (default: 50)")
    flag("--alpha", type=positive, help="dirichlet: smaller is more skewed (default: 0.5)")
    flag(
        "--shards-per-client",
        type=count(),
        help="shards: a client's shards of examples sorted by label (default: 2)",
    )
    flag("--labels-per-client", type=count(), help="labels: classes of a client (default: 2)")
    flag("--sigma", type=positive, help="lognormal: the spread of the sizes (default: 1)")
    flag = parser.add_argument_group("reading files").add_argument
    text = "for a missing feature: stop, drop its row, or fill it in (default: error)"
    flag("--missing", type=str, choices=["error", "drop", "impute"], help=text)
    for name, (text, options) in _READING_FLAGS.items():
        flag(flag_name(name), help=text, **options)


def add_new_rows_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that `new_rows_keywords` needs."""
    flag = parser.add_argument_group("reading files").add_argument
    text = "for a missing feature: stop, or fill it in (default: as in training)"
    flag("--missing", type=str, choices=["error", "impute"], help=text)
    for name in TEXT_FILE_OPTIONS:
        flag(flag_name(name), help=_READING_FLAGS[name][0], **_READING_FLAGS[name][1])


def new_rows_keywords(settings: argparse.Namespace) -> dict[str, Any]:
    """Those of `Preprocessing.read`."""
    keywords = {name: getattr(settings, name) for name in TEXT_FILE_OPTIONS}
    keep_missing = None if settings.missing is None else settings.missing == "impute"
    return keywords | {"keep_missing": keep_missing}


def inspect(settings: argparse.Namespace) -> None:
    """Report the clients, columns, sizes and label skew of a data set."""
    with in_terms_of_flags():
        dataset = read(settings.path, options := _reading_options(settings))
        columns = dict(dataset._contents.columns)
        if settings.label_column is not None:
            label = find_column(settings.label_column, columns, "label_column", settings.path)
        else:
            label = options.label_among(columns) or ""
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
    """`load_prepared`, for a command that saves no preprocessing.

    A feature has every class of the table, as it has had in all such runs that may be resumed.
    """
    return load_prepared(settings, has_all_classes=True)[:2]


def load_prepared(settings: argparse.Namespace, has_all_classes: bool = False) -> Prepared:
    """The training and test sets, with the columns `x` and `y`, and a table's preprocessing.

    It fills in `settings.clients`, `settings.partition` and that partition's own setting.
    """
    train, test = read_examples(settings)
    has_clients = train.num_clients > 1 or settings.client_column is not None
    with in_terms_of_flags():
        if test is None:
            train, test = _held_out(train, settings)
        elif settings.test_fraction is not None:
            raise ValueError("--test-fraction does not apply, as there is a test set already.")
        classes = train.classes if has_all_classes else _classes_of_run(train, settings)
        classes = {n: classes[n] for n in train.classes if n in classes and n not in train.columns}
        train, test, preprocessing = prepared(train, test, settings, classes)
        return partitioned(train, settings, has_clients), test, preprocessing


def read_examples(settings: argparse.Namespace) -> tuple[FederatedDataset, FederatedDataset | None]:
    """`--data`, and its test set if it has one, before anything is held out, filled or scaled."""
    with in_terms_of_flags():
        options = _reading_options(settings)
        raw = read(settings.data, options)
        train = _examples(raw, settings.data, options)
        options.allows_new_classes = can_be_fitted(train)
        if (test := _test_set(raw, settings, options)) is not None:
            _check_labels_agree(train, test)
        return train, test


def prepared(
    train: FederatedDataset,
    test: FederatedDataset,
    settings: argparse.Namespace,
    classes: dict[str, Any] | None = None,
) -> Prepared:
    """Prepares both by what `train` holds. They are parts of what `read_examples` gave."""
    is_classifier, preprocessing = not is_regression(settings), None
    counts_classes = is_classifier and not ("y" in train.classes or is_name(settings.data))
    with in_terms_of_flags():
        if train.feature_names and is_classifier:
            train, test = _with_named_labels(train, test)
            if unseen := _unseen_labels(train, test):
                warn(f"No training row has the test labels {listing(list(map(repr, unseen)), 10)}.")
        if can_be_fitted(train) and can_be_fitted(test):
            preprocessing = Preprocessing.fit(train, classes=classes)
            train, test = preprocessing.apply(train), preprocessing.apply(test)
        shapes = [row_shape(split, "x") for split in (train, test)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"The training examples of {settings.data} have shape {shapes[0]}, but its test "
                f"examples have shape {shapes[1]}."
            )
        if train.feature_names and preprocessing is None:  # It was saved after it was scaled.
            train, test = data.standardize(train, test)
    if counts_classes:
        train = with_fitted(train, "the number of classes")  # It decides the model's shape.
    return train, test, preprocessing


def _classes_of_run(train: FederatedDataset, settings: argparse.Namespace) -> dict[str, Any]:
    """A run that resumes keeps its features' classes, which decide the shape of its model."""
    out = Path(settings.out).expanduser() if getattr(settings, "out", None) else None
    if out is None or not any(out.glob("checkpoint-*.fc")):
        return {}
    # A run that saved no preprocessing had the classes of the test rows too.
    is_saved = (out / PREPROCESSING).exists()
    return Preprocessing.load(out / PREPROCESSING).classes if is_saved else train.classes


def _unseen_labels(train: FederatedDataset, test: FederatedDataset) -> list[str]:
    if "y" not in train.classes or "y" not in test.classes or is_text(train):
        return []
    return sorted(_labels(test) - _labels(train))


def _labels(dataset: FederatedDataset) -> set[str]:
    names = dict(enumerate(dataset.classes["y"]))
    return {names.get(i, str(i)) for i in np.unique(dataset.columns["y"]).tolist()}


def _check_labels_agree(train: FederatedDataset, test: FederatedDataset) -> None:
    """A test set that spells its labels in another way would score 0."""
    if unseen := _unseen_labels(train, test):
        seen = sorted(_labels(train))
        misspelled = [name for twin, name in lookalikes(seen + unseen) if name in unseen]
        if misspelled or len(unseen) == len(_labels(test)):
            raise ValueError(
                f"The test data has the labels {listing(list(map(repr, unseen)), 10)}, but the "
                f"training data {listing(list(map(repr, seen)), 10)}. Say which are the same "
                "with --label-map OLD=NEW."
            )


def is_regression(settings: argparse.Namespace) -> bool:
    is_built_in = getattr(settings, "model", None) == "linear_regression"
    return is_built_in or getattr(settings, "regression", False)


def _reading_options(settings: argparse.Namespace) -> Options:
    options = Options(**{name: getattr(settings, name) for name in _READING_FLAGS})
    if settings.missing == "error" and options.drop_missing:
        raise ValueError("--missing error and --drop-missing contradict each other.")
    options.drop_missing |= settings.missing == "drop"
    options.keep_missing, options.finds_label = settings.missing == "impute", True
    options.shapes = {"x": settings.input_shape} if getattr(settings, "input_shape", None) else None
    return options


@contextlib.contextmanager
def in_terms_of_flags() -> Iterator[None]:
    """Errors and warnings name the keywords of `load`, but here the user has flags."""
    names = ["client", *_READING_FLAGS, *(name for name, _ in _PARTITIONS.values())]
    flags = {name: flag_name(name) for name in names} | {"keep_missing": "--missing impute"}
    show = warnings.showwarning

    def reworded(message: object) -> str:
        return re.sub(r"`(\w+)`", lambda match: flags.get(match[1], match[0]), str(message))

    warnings.showwarning = lambda message, *where: show(reworded(message), *where)
    try:
        yield
    except ValueError as error:
        raise ValueError(reworded(error)) from None
    finally:
        warnings.showwarning = show


def _examples(raw: FederatedDataset, source: str, options: Options) -> FederatedDataset:
    columns = raw._contents.columns
    is_numeric = {name: isinstance(column, np.ndarray) for name, column in columns.items()}
    if options.label_column is None:
        if is_text(raw):
            return raw
        if "snippets" in columns or not is_numeric.get("x", True):
            return data.encode_characters(raw, "snippets" if "snippets" in columns else "x")
        if (label := options.label_among(columns)) is None:
            raise ValueError(f"Say with --label-column which of {list(columns)} to predict.")
        options = dataclasses.replace(options, label_column=label)
    return arranged(raw, source, options)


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
        return _examples(_in_order_of(raw, test, options), source, options)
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
    return _examples(_in_order_of(raw, test, options), settings.data, options)


def _in_order_of(
    train: FederatedDataset, test: FederatedDataset, options: Options
) -> FederatedDataset:
    """Another file may list the same columns in another order, or another letter case."""
    wanted, columns = list(train._contents.columns), list(test._contents.columns)
    names = {name: match_column(name, test._contents.columns) for name in wanted}
    if None in names.values() or len(columns) != len(wanted):
        raise ValueError(
            f"The training data has the columns {wanted}, but the test data {columns}."
        )
    if columns != wanted:
        test = test.map(lambda rows: {name: rows[str(own)] for name, own in names.items()})
    if test.classes != train.classes and not options.allows_new_classes:
        raise ValueError(
            f"The classes are {train.classes} in training, but {test.classes} in testing."
        )
    return test


def _held_out(whole: FederatedDataset, settings: argparse.Namespace) -> Pair:
    split = data.split_examples if whole.sizes.max() > 1 else data.split_clients
    return split(whole, settings.test_fraction or _TEST_FRACTION, seed=settings.seed)


def _with_named_labels(train: FederatedDataset, test: FederatedDataset) -> Pair:
    """A table's labels may be -1 and 1, or 2 and 4. They become the names of classes 0 and 1."""
    labels = np.unique(np.concatenate([train.columns["y"], test.columns["y"]]))
    if labels.dtype.kind != "i" or "y" in train.classes:
        return train, test

    def numbered(split: FederatedDataset) -> FederatedDataset:
        split = split.map(lambda r: r | {"y": np.searchsorted(labels, r["y"]).astype(np.int32)})
        classes = split.classes | {"y": tuple(map(str, labels.tolist()))}
        return split._with(dataclasses.replace(split._contents, classes=classes))

    is_from_zero = labels[0] == 0 == labels[-1] - len(labels) + 1
    return numbered(train if is_from_zero else with_fitted(train, CLASS_LISTS)), numbered(test)


def partitioned(
    dataset: FederatedDataset, settings: argparse.Namespace, has_clients: bool, label: str = "y"
) -> FederatedDataset:
    asked = [k for k, (name, _) in _PARTITIONS.items() if getattr(settings, name) is not None]
    usual = "natural" if has_clients else "iid" if is_regression(settings) else "dirichlet"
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
