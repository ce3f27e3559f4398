"""The flags that say which data to use, and the way from them to training and test sets."""

import argparse
import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import data
from ..data import FederatedDataset
from ..data._display import LABEL_NAMES
from ..data._folder import MANIFEST
from ..data._load import arranged, read
from ..data._sources import MissingSplit, Options, match_column
from ._data_flags import PARTITION_DEFAULTS, TABLE_FLAGS, add_data_flags

__all__ = ["add_data_flags", "is_text", "load_data", "num_classes"]

_DEFAULT_CLIENTS = 50
_TEST_FRACTION = 0.2
_MAX_CLASSES = 100_000

Pair = tuple[FederatedDataset, FederatedDataset]


def load_data(settings: argparse.Namespace) -> Pair:
    """The training and test sets, with the columns `x` and `y`.

    It fills in `settings.clients`, `settings.partition` and that partition's own setting.
    """
    with in_terms_of_flags():
        options = reading_options(settings)
        raw = read(settings.data, options)
        has_clients = raw.num_clients > 1 or options.client_column is not None
        train, test = _examples(raw, settings.data, options), _test_set(raw, settings, options)
        if test is None:
            train, test = _held_out(train, settings)
        elif settings.test_fraction is not None:
            raise ValueError("--test-fraction does not apply, as there is a test set already.")
        shapes = [split._contents.columns["x"][:0].shape[1:] for split in (train, test)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"The training examples of {settings.data} have shape {shapes[0]}, but its test "
                f"examples have shape {shapes[1]}."
            )
        if train.feature_names:
            train, test = data.standardize(train, test)
            if not _is_regression(settings):
                train, test = _numbered_from_zero(train, test)
        return partitioned(train, settings, has_clients), test


def _is_regression(settings: argparse.Namespace) -> bool:
    return getattr(settings, "model", None) == "linear_regression"


def reading_options(settings: argparse.Namespace) -> Options:
    options = Options(**{name: getattr(settings, name) for name in TABLE_FLAGS})
    options.shapes = {"x": settings.input_shape} if getattr(settings, "input_shape", None) else None
    return options


@contextlib.contextmanager
def in_terms_of_flags() -> Iterator[None]:
    """Errors name the keywords of `load`, but here the user has flags."""
    names = "|".join([*TABLE_FLAGS, *(name for name, _ in PARTITION_DEFAULTS.values())])
    try:
        yield
    except ValueError as error:
        message = re.sub(f"`({names})`", lambda m: f"--{m[1].replace('_', '-')}", str(error))
        raise ValueError(message) from None


def _examples(raw: FederatedDataset, source: str, options: Options) -> FederatedDataset:
    columns = raw._contents.columns
    is_numeric = {name: isinstance(column, np.ndarray) for name, column in columns.items()}
    if options.label_column is None:
        if is_text(raw):
            return raw
        if "snippets" in columns or not is_numeric.get("x", True):
            return data.encode_characters(raw, "snippets" if "snippets" in columns else "x")
        if (label := usual_label(columns)) is None:
            raise ValueError(f"Say with --label-column which of {list(columns)} to predict.")
        options = dataclasses.replace(options, label_column=label)
    return arranged(raw, source, options)


def usual_label(columns: Collection[str]) -> str | None:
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
    labels = np.unique(np.concatenate([s._contents.columns["y"][:] for s in (train, test)]))
    if (
        labels.dtype.kind != "i"
        or labels[0] == 0 == labels[-1] - len(labels) + 1
        or "y" in train.classes
    ):
        return train, test

    def renumber(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return rows | {"y": np.searchsorted(labels, rows["y"]).astype(np.int32)}

    return train.map(renumber), test.map(renumber)


def partitioned(
    dataset: FederatedDataset, settings: argparse.Namespace, has_clients: bool, label: str = "y"
) -> FederatedDataset:
    asked = [
        k for k, (name, _) in PARTITION_DEFAULTS.items() if getattr(settings, name) is not None
    ]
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
        if kind in PARTITION_DEFAULTS:
            name, default = PARTITION_DEFAULTS[kind]
            keywords[name] = default if getattr(settings, name) is None else getattr(settings, name)
            setattr(settings, name, keywords[name])
        partition = getattr(data, f"partition_{kind}")
        dataset = partition(
            dataset, settings.clients or _DEFAULT_CLIENTS, seed=settings.seed, **keywords
        )
    settings.partition, settings.clients = kind, dataset.num_clients
    return dataset


def is_text(dataset: FederatedDataset) -> bool:
    """Whether `x` holds sequences of tokens, and `y` the tokens that follow."""
    return "x" in dataset.classes and dataset._contents.columns["x"][:0].ndim == 2


def num_classes(*splits: FederatedDataset) -> int:
    labels = [split._contents.columns["y"][:] for split in splits]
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
