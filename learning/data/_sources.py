"""What all readers share: the options of `load`, and opening files within a limit of size."""

import bz2
import codecs
import contextlib
import dataclasses
import difflib
import gzip
import io
import lzma
import numbers
import re
import warnings
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from fedjax_core._util._checks import check_integer
from fedjax_core._util._text import printable

from ._display import LABEL_NAMES, listing

TEXT_FILE_OPTIONS = (
    "column_names",
    "delimiter",
    "decimal",
    "encoding",
    "skip_rows",
    "ignore_quotes",
)
# These say what a table's values mean, and so hold for new rows too.
VALUE_OPTIONS = ("keep_missing", "missing_values", "not_missing", "missing_as_class")
# New rows are read with these only if their file has no header.
LAYOUT_OPTIONS = ("column_names", "delimiter", "decimal")
TABLE_OPTIONS = (
    "split_column",
    "class_columns",
    "text_columns",
    "classes",
    "drop_missing",
    "keep_columns",
    "label_map",
    *VALUE_OPTIONS,
)
ANY = "*"  # Every column in `missing_values`, and every other label in `label_map`.

_OPENERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".lzma": lzma.open,
}
LEAST_LIMIT, MAX_RATIO = 4 << 30, 200
_SPLIT = re.compile(r"(?:^|[-_. ])(train|test|validation|valid|val|held_?out)(?=$|[-_. ])", re.I)


class MissingSplit(FileNotFoundError, ValueError):
    """The source is sound, but has no such split."""


@dataclasses.dataclass
class Options:
    """The keywords of `load`."""

    split: str | None = None
    client_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    drop_columns: Sequence[str] = ()
    class_columns: Sequence[str] = ()
    text_columns: Sequence[str] = ()
    classes: Mapping[str, Sequence[str]] | None = None
    drop_missing: bool = False
    shapes: Mapping[str, Sequence[int]] | None = None
    column_names: Sequence[str] = ()
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    ignore_quotes: bool = False
    keep_columns: Sequence[str] = ()
    keep_missing: bool = False
    missing_values: Any = ()  # It becomes texts by column.
    not_missing: Sequence[str] = ()
    missing_as_class: Sequence[str] = ()
    label_map: Any = None  # It becomes a mapping of texts.
    # A test set must not be the source's only split, on which a run would also train.
    needs_second_split: bool = False
    # Without `label_column`, the one column that is named as labels usually are is the label.
    finds_label: bool = False
    # A feature may have other classes than those in `classes`, which are numbered after them.
    allows_new_classes: bool = False
    # Rows to predict for: none may be skipped, and a column without `classes` holds numbers.
    is_new_rows: bool = False

    def __post_init__(self) -> None:
        for name in ("split", "client_column", "label_column", "split_column", "encoding"):
            if not isinstance(getattr(self, name), str | None):
                raise TypeError(f"`{name}` must be a string, but got {getattr(self, name)!r}.")
        lists = "drop_columns", "class_columns", "text_columns", "column_names", "keep_columns"
        for name in (*lists, "not_missing", "missing_as_class"):
            setattr(self, name, _names(name, getattr(self, name)))
        for name in ("classes", "shapes"):
            if not isinstance(given := getattr(self, name), Mapping | None):
                raise TypeError(f"`{name}` must be a mapping by column, but got {given!r}.")
        self.classes = {name: _names("classes", c) for name, c in (self.classes or {}).items()}
        if not isinstance(
            codes := {} if self.missing_values is None else self.missing_values, Mapping
        ):
            codes = {ANY: codes}
        texts = {name: _texts("missing_values", c) for name, c in codes.items()}
        self.missing_values = {name: c for name, c in texts.items() if c}
        if not isinstance(labels := self.label_map or {}, Mapping):
            raise TypeError(f"`label_map` must map old labels to new ones, but got {labels!r}.")
        olds, news = (_texts("label_map", x) for x in (labels, labels.values()))
        self.label_map = dict(zip(olds, news, strict=True))
        if self.delimiter is not None and (not self.delimiter or set(self.delimiter) & {*'\r\n"'}):
            raise ValueError(
                f"`delimiter` must be text without a quote or a line end, not {self.delimiter!r}."
            )
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"`decimal` must be '.' or ',', but got {self.decimal!r}.")
        if self.skip_rows is not None:
            check_integer("skip_rows", self.skip_rows, 0)

    def label_among(self, columns: Collection[str]) -> str | None:
        if self.label_column is not None:
            return match_column(self.label_column, columns)
        found = matching(LABEL_NAMES, columns) if self.finds_label else []
        return found[0] if len(found) == 1 else None

    def named_columns(self) -> list[str]:
        """The columns that a keyword asks for."""
        single = self.client_column, self.label_column, self.split_column
        lists = self.keep_columns, self.class_columns, self.text_columns, self.missing_as_class
        return [name for names in (single, *lists) for name in names if name is not None]

    def columns_to_read(self, columns: Sequence[str]) -> list[str]:
        wanted = [*self.named_columns(), self.label_among(columns)]
        kept = set(matching(wanted, columns) if self.keep_columns else columns)
        kept -= set(matching(self.drop_columns, columns))
        return [name for name in columns if name in kept]

    def given_classes(self, column: str) -> Sequence[str] | None:
        """A loaded data set calls its label `y`, so `classes` may too."""
        if self.classes and column in self.classes and column != "y":
            return self.classes[column]
        for name, classes in (self.classes or {}).items():
            if matching([self.label_column or name if name == "y" else name], [column]):
                return classes
        return None

    def refuse(self, names: Iterable[str], source: object, kind: str) -> None:
        """An option that changed nothing would mislead."""
        for name in names:
            if getattr(self, name) not in (None, (), {}) and getattr(self, name) is not False:
                raise ValueError(f"`{name}` does not apply to {source}, which is {kind}.")

    def choose_split(self, names: Collection[str], source: object) -> str:
        """The wanted one of a source's splits."""
        wanted = self.split or "train"
        if self.needs_second_split and len(names) < 2:
            raise MissingSplit(f"{source} has no second split.")
        if wanted in names:
            return wanted
        matches = [name for name in names if folded(name).split("_")[-1] == folded(wanted)]
        if len(matches) == 1:
            return matches[0]
        is_unnamed = set(names) == {"default_split"} and wanted in ("train", "all")
        if len(names) == 1 and (self.split is None or is_unnamed):
            return next(iter(names))
        choices = " or ".join(map(repr, sorted(matches or names, reverse=True)))
        error = ValueError if matches else MissingSplit
        raise error(f"For {source}, `split` must be {choices}, but got {wanted!r}.")

    def check_no_split(self, source: object, named: str | None = None) -> None:
        """For a source that is all one split, which its file name may have `named`."""
        if self.needs_second_split or self.split not in (None, "all", named or "train"):
            raise MissingSplit(
                f"{source} has no split {self.split!r}: it is all one. "
                "Hold out test data with split_clients or split_examples."
            )


def _names(option: str, names: Any) -> tuple[str, ...]:
    names = (names,) if isinstance(names, str) else () if names is None else tuple(names)
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"`{option}` must hold distinct strings, but got {list(names)}.")
    return names


def _texts(option: str, values: Any) -> list[str]:
    """Values as a table's cells would spell them."""
    values = [values] if isinstance(values, str) or not isinstance(values, Iterable) else [*values]
    if not all(isinstance(value, str | numbers.Real) for value in values):
        raise TypeError(f"`{option}` must hold texts or numbers, but got {values}.")
    return [str(value).strip() for value in values]


def warn(message: str) -> None:
    warnings.warn(printable(message), stacklevel=2)


def folded(name: str) -> str:
    """A name without the differences that people do not mean."""
    return "_".join(name.casefold().split())


def match_column(name: str, columns: Collection[str]) -> str | None:
    if name in columns:
        return name
    wanted = folded(name)
    matches = [column for column in columns if folded(column) == wanted]
    return matches[0] if len(matches) == 1 else None


def matching(names: Iterable[str | None], columns: Collection[str]) -> list[str]:
    """The columns that these names stand for. A name that stands for none is passed over."""
    columns = dict.fromkeys(columns)
    found = (match_column(name, columns) for name in names if name is not None)
    return [column for column in found if column is not None]


def find_column(name: str, columns: Collection[str], option: str, source: object) -> str:
    if (found := match_column(name, columns)) is not None:
        return found
    close = difflib.get_close_matches(name, list(columns), 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    if len(columns) == 1 and folded(name) in folded(*columns):
        hint = " If that is several columns, set `delimiter`."
    raise ValueError(
        f"`{option}` names {name!r}, but the columns of {source} are "
        f"{listing(list(map(repr, columns)), 30)}.{hint}"
    )


def is_packed(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


def unpacked_name(path: Path) -> Path:
    return Path(path.stem if is_packed(path) else path.name)


def split_and_rest(path: Path) -> tuple[str | None, str]:
    """The split that a file's name gives, if any, and the rest of the name."""
    stem = unpacked_name(path).stem
    if not (matches := list(_SPLIT.finditer(stem))):
        return None, stem
    last = matches[-1]
    return last[1].lower(), (stem[: last.start()] + stem[last.end() :]).strip("-_. ")


def check_unpacked(source: object, size: int) -> None:
    """Refuses a file whose values take `size` bytes, if that is far beyond its own size."""
    if size <= LEAST_LIMIT or not (isinstance(source, Path) and source.is_file()):
        return
    if size > MAX_RATIO * source.stat().st_size:
        raise ValueError(
            f"{source} unpacks to {size:,} bytes or more, over the limit of {LEAST_LIMIT >> 30} "
            f"GiB and {MAX_RATIO} times its size. If it is sound, store it uncompressed."
        )


def check_not_empty(path: Path) -> None:
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty.")


@contextlib.contextmanager
def open_unpacked(path: Path, suffix: str | None = None) -> Iterator[IO[bytes]]:
    """Unpacks as `suffix` says, which by default is the file's own."""
    check_not_empty(path)
    opener = _OPENERS.get(suffix or path.suffix.lower())
    with (opener or open)(path, "rb") as file:
        yield io.BufferedReader(_Unpacking(file, path), 1 << 20) if opener else file


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    try:
        name = codecs.lookup(encoding or "utf-8").name
    except LookupError:
        raise ValueError(f"`encoding` {encoding!r} is not known.") from None
    try:
        with open_unpacked(path) as file:
            yield io.TextIOWrapper(file, "utf-8-sig" if name == "utf-8" else name)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {name.upper()} text ({getattr(error, 'reason', error)}). If it is "
            "a table, set `encoding`, for example to cp1252 or utf-16."
        ) from None


class _Unpacking(io.RawIOBase):
    def __init__(self, file: Any, path: Path) -> None:
        self._file, self._path = file, path

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._file.readinto(buffer)
        except EOFError:
            raise ValueError(
                f"{self._path} is truncated: its compressed data ends early."
            ) from None
        except (OSError, zlib.error, lzma.LZMAError) as error:
            kind = type(self._file).__module__  # gzip, bz2 or lzma.
            raise ValueError(f"{self._path} is damaged or is not {kind}: {error}.") from None
        check_unpacked(self._path, self._file.tell())
        return int(count)
