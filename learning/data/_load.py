"""One function that reads every source."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedjax_core._util._text import printable

from ._client_ids import as_id_array
from ._dataset import FederatedDataset, from_contents
from ._named import NAMES, is_name, read_named
from ._paths import read_path, without_dropped_columns
from ._preprocessing import reshaped, with_label
from ._sources import TABLE_OPTIONS, TEXT_FILE_OPTIONS, Options, matching
from ._table import read_table
from ._typed_tables import frame_batch, is_table


def load(
    name_or_path: Any,
    *,
    split: str | None = None,
    client_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    drop_columns: Sequence[str] = (),
    class_columns: Sequence[str] = (),
    text_columns: Sequence[str] = (),
    classes: Mapping[str, Sequence[str]] | None = None,
    drop_missing: bool = False,
    shapes: Mapping[str, Sequence[int]] | None = None,
    column_names: Sequence[str] = (),
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip_rows: int | None = None,
    ignore_quotes: bool = False,
    keep_columns: Sequence[str] = (),
    keep_missing: bool = False,
    missing_values: Sequence[str | float] | Mapping[str, Sequence[str | float]] = (),
    not_missing: Sequence[str] = (),
    missing_as_class: Sequence[str] = (),
    label_map: Mapping[Any, str | float] | None = None,
) -> FederatedDataset:
    """Reads a data set. If the source names no owners, a single client, 0, holds every example.

    >>> load("digits", split="test").num_examples
    355

    A named data set is downloaded into the folder `FEDJAX_CORE_DATA_DIR`, by default the system's
    cache. `FEDJAX_CORE_DATA_MIRROR` may give an HTTP address that serves `NAME/FILE` instead. An
    existing path with the same name comes first, except for "digits". "emnist" also has the splits
    "digits_only_train" and "digits_only_test", and "femnist" has "all".

    In a folder of tables each file is a client, unless there is a `client_column` or the files are
    named as the shards of Spark, Dask, Arrow, Hive, BigQuery or Hugging Face are. Text becomes
    classes in sorted order, over all the splits of the source. A pandas categorical keeps all its
    categories, so its slices are numbered alike.

    Args:
      name_or_path: A name: "digits", "mnist", "fashion_mnist", "cifar10", "cifar100", "emnist",
        "femnist", "shakespeare" or "synthetic(1,1)". The background of "emnist" is 0, and that of
        "femnist" is 1. A file or a folder: TensorFlow Federated's or
        FedJAX's SQLite, HDF5, LEAF's JSON, Parquet, CSV, TSV, NPZ, IDX, a play, or what `save`
        wrote. Or a pandas DataFrame, an Arrow table, or a mapping from client id to columns.
      split: By default "train", or the only split.
      client_column: The column of a table that says who owns each row. In a text file the ids stay
        text, so `007` is not `7`.
      label_column: Gives the columns `y`, which is this one, and `x`, made from the others.
        If one column holds images, or is a vector named `x`, `pixels`, `image`, `images` or `img`,
        it alone is `x`. Without `label_column`, columns keep their names.
      split_column: The column of a table that names each row's split.
      drop_columns: Columns to leave out.
      class_columns: Columns of a table that hold categories, although they look like numbers.
      text_columns: Columns of a table to keep as text. Other text becomes numbered classes.
        With "snippets", a play's speeches stay text, and are not encoded as characters.
      classes: The class names of each column, in order. To number a test file as the training
        file is numbered, pass `train.classes`.
      drop_missing: Leaves out rows of a table that lack a value, which is otherwise an error.
        A warning counts them. With `keep_missing`, only rows that cannot be kept are left out.
        A row that is left out is not checked in any other way, and adds no class.
      shapes: The shape of one example, by column, for formats that store it flat.
      column_names: For a CSV file without a header.
      delimiter: By default a comma, a semicolon, a tab or a bar, whichever fits. It may be longer.
        A space also suits columns that are aligned with several spaces.
      decimal: "." or ",". By default, whichever the numbers show.
      encoding: By default UTF-8.
      skip_rows: The number of lines above the header. By default a title is recognised.
      ignore_quotes: Reads quotes as ordinary characters, which do not enclose cells.
      keep_columns: The only columns of a table to read, beside those that other keywords name.
      keep_missing: Keeps rows that lack a feature, for `Preprocessing` to fill in. Until then a
        missing value is NaN, or -1 in a column of classes. A label or a client is still needed.
      missing_values: Further codes for a missing value, such as `[-9999]`, or `{"chol": [0]}` for
        one column. The usual ones are an empty cell, `?`, `NA`, `NaN`, `NULL` and their like.
      not_missing: Usual codes that are names in this table, such as "NA" for North America.
      missing_as_class: Columns of categories in which a missing value is the class "missing".
      label_map: New labels by old label, such as `{0: "well", "*": "ill"}`, where "*" stands for
        all the others. Labels that it does not name stay. Its order numbers the new classes.

    Raises:
      FileNotFoundError: The path does not exist, or lacks the split.
      ValueError: A file is damaged, foreign or ambiguous, or a cell is missing or is no number.
      ConnectionError: A named data set is not in the cache and cannot be downloaded.
    """
    options = Options(**{name: x for name, x in locals().items() if name != "name_or_path"})
    with printable_errors():
        return arranged(read(name_or_path, options), source_name(name_or_path), options)


def source_name(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the table"


@contextlib.contextmanager
def printable_errors() -> Iterator[None]:
    """A message may quote the names of files, and what other libraries found in them."""
    try:
        yield
    except (ValueError, OSError) as error:
        error.args = tuple(printable(x) if isinstance(x, str) else x for x in error.args)
        raise


def read(source: Any, options: Options) -> FederatedDataset:
    """The source's columns, under their own names."""
    if isinstance(source, str | os.PathLike):
        # Path("") would mean the current folder.
        path = os.path.expanduser(source)
        exists = os.path.exists(path)
        if isinstance(source, str) and is_name(source) and (source == "digits" or not exists):
            return read_named(source, options)
        if not exists:
            raise FileNotFoundError(
                f"{path!r} is neither an existing path nor the name of a data set "
                f"({', '.join(map(repr, NAMES))})."
            )
        return read_path(Path(path), options)
    options.refuse(TEXT_FILE_OPTIONS, "data in memory", "no text file")
    if options.split_column is None:
        options.check_no_split("Data in memory")
    if isinstance(source, Mapping) and options.client_column is None and not options.is_new_rows:
        return _read_clients(source, options)
    if not (is_table(source) or isinstance(source, Mapping)):
        raise TypeError(
            "load needs a name, a path, a DataFrame, an Arrow table or a mapping of clients, "
            f"but got {type(source).__name__}."
        )
    return from_contents(
        read_table([frame_batch(source, "the table", options)], "the table", options)
    )


def _read_clients(source: Mapping[Any, Any], options: Options) -> FederatedDataset:
    if source and all(map(is_table, source.values())):
        ids = as_id_array(list(source)).tolist()
        batches = (
            frame_batch(table, f"the table of client {id!r}", options, id)
            for id, table in zip(ids, source.values(), strict=True)
        )
        return from_contents(read_table(batches, "the tables", options, owners=ids))
    options.refuse(TABLE_OPTIONS, "a mapping of arrays", "no table")
    dataset = FederatedDataset.from_clients(source)
    return from_contents(without_dropped_columns(dataset._contents, options, "the mapping"))


def arranged(dataset: FederatedDataset, source: str, options: Options) -> FederatedDataset:
    """Applies `shapes` and `label_column`."""
    if not options.shapes and options.label_column is None:
        return dataset
    contents, shapes = dataset._contents, dict(options.shapes or {})
    # With a label, `x` means the column that the others become.
    last = {"x": shapes.pop("x")} if options.label_column is not None and "x" in shapes else {}
    contents = reshaped(contents, shapes, source)
    if options.label_column is not None:
        declared = [*options.class_columns, *options.missing_as_class, *(options.classes or {})]
        trusted = matching(declared, contents.columns)
        is_training = options.split is None or "train" in options.split.lower()
        contents = with_label(contents, options.label_column, source, trusted, is_training)
    return dataset._with(reshaped(contents, last, source))
