"""Numbers the client ids and the text labels of a table, over all its batches."""

import itertools
import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from ._cells import (
    MISSING,
    NUMBER_LIKE,
    Batch,
    arrow,
    as_mask,
    is_string,
    not_a_number,
    plain,
    seem_numbers,
)
from ._sources import warn
from ._storage import aligned, frozen

# The distinct names, each row's index into them, and which rows have none.
Coded = tuple[Any, np.ndarray, np.ndarray | None]
_MAX_COMPARED = 10_000
_CODE = r"^-?\d+(\.0)?$"

_LEAST_ROWS, _MAX_WIDTH, _SLOTS_A_ROW = 10_000, 32, 8


def encode(cells: Any, missing: Sequence[str]) -> Coded:
    """Outer spaces, and the way an accent is composed, do not tell names apart."""
    pa, pc = arrow()
    names, codes = distinct(cells)
    lacking = names.is_null()
    if not pa.types.is_integer(names.type):
        names = pc.utf8_trim_whitespace(names.cast(pa.large_string()))
        if not pc.all(pc.string_is_ascii(names), min_count=0).as_py():
            composed = [name and unicodedata.normalize("NFC", name) for name in names.to_pylist()]
            names = pa.array(composed, names.type)
        lacking = pc.or_(lacking, pc.is_in(names, pa.array(missing, names.type)))
    return names, codes, as_mask(lacking)[codes] if pc.any(lacking).as_py() else None


def encode_ids(cells: Any, batch: Batch, column: str, missing: Sequence[str]) -> Coded:
    pa, pc = arrow()
    try:
        if pa.types.is_floating(cells.type):  # pandas makes floats of integers with gaps.
            cells = pc.if_else(pc.is_nan(cells), None, cells).cast(pa.int64())
        elif not (is_string(cells.type) or pa.types.is_integer(cells.type)):
            cells = cells.cast(pa.string())
    except pa.ArrowException:
        raise ValueError(
            f"Column {column!r} of {batch.source} must hold integers or text, not {cells.type}."
        ) from None
    return encode(cells, missing)


def lookalikes(names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Such as "Ill" and "ill.". Single letters are classes of their own in character data."""
    seen: dict[str, str] = {}
    for name in names if len(names) <= _MAX_COMPARED else ():
        key = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())
        twin = seen.setdefault(key.removesuffix(".0"), name)
        if twin != name and max(len(twin), len(name)) > 1:
            yield twin, name


def warn_of_lookalikes(names: Collection[str], what: str) -> None:
    for twin, name in itertools.islice(lookalikes(names), 1):
        warn(f"{twin!r} and {name!r} are different {what}.")


def _other_spelling(name: str) -> str:
    """One program writes the code 6 as 6.0, and another does not."""
    if not re.fullmatch(_CODE, name):
        return name
    return name.removesuffix(".0") if "." in name else f"{name}.0"


def _twins(names: set[str]) -> list[str]:
    """Those such as 6.0 whose other spelling is there too."""
    return sorted(name for name in names if "." in name and name != _other_spelling(name) in names)


class Names:
    """Numbers each batch's names on from the last, and sorts them all at the end."""

    def __init__(self) -> None:
        self._parts: list[Any] = []
        self._codes: list[np.ndarray] = []
        self._count = 0

    def add(self, names: Any, codes: np.ndarray) -> None:
        """`codes` are those of the rows that are kept."""
        self._parts.append(names)
        self._codes.append(codes + self._count if self._count else codes)
        self._count += len(names)

    def finish(self) -> tuple[Any, np.ndarray]:
        """The sorted names that occur, and each row's index into them."""
        pa, pc = arrow()
        codes = self._codes[0] if len(self._codes) == 1 else np.concatenate(self._codes)
        kinds = {part.type for part in self._parts}  # Each file has its own.
        common = pa.int64() if all(map(pa.types.is_integer, kinds)) else pa.large_string()
        names = pa.concat_arrays([p.cast(common) if len(kinds) > 1 else p for p in self._parts])
        if len(self._parts) > 1:  # Most names are in every batch, and need sorting only once.
            names, places = distinct(pa.chunked_array([names]))
            codes = places.take(codes)
        is_used = np.zeros(len(names), bool)
        is_used[codes] = True
        if is_used.all() and as_mask(pc.less(names[:-1], names[1:])).all():
            return names, codes
        used = np.flatnonzero(is_used)
        order = used[pc.sort_indices(names.take(used)).to_numpy()]
        names = names.take(order)
        is_new = np.concatenate([[True], as_mask(pc.not_equal(names[1:], names[:-1]))])
        ranks = np.zeros(len(is_used), np.int32)
        ranks[order] = np.cumsum(is_new) - 1
        return names.filter(is_new), ranks.take(codes)


class Classes(Names):
    """One column. Its classes are the `given` ones, or else all that occur.

    Those in `first` come first, and the others are sorted. A missing class has the number -1.
    """

    def __init__(
        self,
        column: str,
        missing: Sequence[str],
        given: Sequence[str] | None,
        first: Sequence[str],
        guessed_from: Batch | None,
    ) -> None:
        super().__init__()
        self._column, self._missing, self.given, self._first = column, missing, given, first
        self._suspect = _first_word(guessed_from, column) if guessed_from else None
        self._elsewhere: set[str] = set()
        self._codes_by_file: dict[object, set[str]] = {}

    def read(self, cells: Any, batch: Batch) -> Coded:
        pa, pc = arrow()
        if pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        if pa.types.is_boolean(cells.type):  # pandas makes these of a file's True or TRUE.
            spelled = {name.lower(): name for name in self.given or self._first}
            cells = pc.if_else(cells, spelled.get("true", "true"), spelled.get("false", "false"))
        if pa.types.is_nested(cells.type):
            raise ValueError(f"Column {self._column!r} of {batch.source} has several values a row.")
        cells = cells if is_string(cells.type) else cells.cast(pa.string())
        names, codes, lacking = encode(cells, self._missing)
        if lacking is not None:
            is_missing = pc.is_in(names, pa.array([*self._missing, None], names.type))
            names = pc.if_else(is_missing, "", names)
        found = names.filter(pc.match_substring_regex(names, _CODE)).to_pylist()
        self._codes_by_file.setdefault(batch.source, set()).update(found)
        if self.given is not None:
            known = [*self.given, *map(_other_spelling, self.given)]
            unknown = ~as_mask(pc.is_in(names, pa.array(known, names.type)))[codes]
            if len(rows := np.flatnonzero(unknown if lacking is None else unknown & ~lacking)):
                name = names[codes[rows[0]]].as_py()
                raise ValueError(
                    f"{batch.where(rows[0], self._column)}, holds {name!r}, "
                    f"which is not among the known classes {list(self.given[:20])}. If it is a "
                    "label in another spelling, rename it with `label_map`."
                )
        return names, codes, lacking

    def note(self, cells: Any, batch: Batch) -> None:
        """Makes room for the classes of another split, so that all splits number them alike."""
        names, codes, lacking = self.read(cells, batch)
        used = np.unique(codes if lacking is None else codes[~lacking])
        self._elsewhere.update(names.take(used).to_pylist())

    def note_categories(self, cells: Any, batch: Batch) -> None:
        """Slices of one categorical column share its categories, whichever they hold."""
        pa = arrow()[0]
        if self.given is None and pa.types.is_dictionary(cells.type):
            for chunk in cells.chunks:
                self.note(plain(pa.chunked_array([chunk.dictionary])), batch)

    def numbered(
        self, order: np.ndarray | None, source: object
    ) -> tuple[np.ndarray, tuple[str, ...]]:
        """The class of each row in `order`, and the name of each class."""
        found, codes = self.finish()
        if self._suspect and seem_numbers(found, np.bincount(codes)):
            raise not_a_number(*self._suspect)
        found = found.to_pylist()
        what = f"in column {self._column!r} of {source}"
        first = list(self.given or self._first)
        others = {*found, *self._elsewhere} - {"", *first, *map(_other_spelling, first)}
        # A file that has both spellings may mean two codes, as the diagnoses 250 and 250.0 are.
        twins = [] if any(map(_twins, self._codes_by_file.values())) else _twins(others)
        if twins:
            warn(f"{twins[0]!r} and {_other_spelling(twins[0])!r} are read as one class {what}.")
        names = (*first, *sorted(others - {*twins}))
        warn_of_lookalikes(names, f"classes {what}")
        number = {"": -1} | {_other_spelling(name): i for i, name in enumerate(names)}
        number |= {name: i for i, name in enumerate(names)}
        codes = codes if order is None else codes.take(order)
        numbers = np.array([number[name] for name in found], np.int32)
        return frozen(numbers.take(codes, out=aligned(codes.shape, np.int32))), names


def _first_word(batch: Batch, column: str) -> tuple[Batch, int, str, str] | None:
    """The cell to blame if a column that starts with text turns out to hold numbers."""
    pa, pc = arrow()
    if not is_string(batch.table[column].type):
        return None
    cells = pc.utf8_trim_whitespace(batch.table[column][:1000].fill_null(""))
    is_missing = pc.is_in(cells, pa.array(MISSING, cells.type))
    row = max(
        pc.index(pc.or_(pc.match_substring_regex(cells, NUMBER_LIKE), is_missing), False).as_py(), 0
    )
    return Batch(None, batch.source, batch.row_number), row, column, cells[row].as_py()


def hugging_face_classes(schema: Any) -> dict[str, tuple[str, ...]]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = features.get("info", {}).get("features", {})
    named = {n: f for n, f in features.items() if isinstance(f, dict) and "names" in f}
    return {name: tuple(map(str, feature["names"])) for name, feature in named.items()}


def distinct(cells: Any) -> tuple[Any, np.ndarray]:
    """The distinct values of an Arrow column, a null included, and each row's index into them.

    Ids such as `site-01234` vary in few places, by few characters. Read as the digits of one
    number, they index a small table, which is several times faster than hashing every row.
    """
    pa, pc = arrow()
    if len(cells) >= _LEAST_ROWS and not cells.null_count:
        array = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
        limit = min(_SLOTS_A_ROW * len(array), 2**31 - 1)
        keys = (_integer_keys if pa.types.is_integer(array.type) else _text_keys)(array, limit)
        if keys is not None:
            table = np.full(keys.max() + 1, -1, np.int32)
            table[keys] = np.arange(len(keys), dtype=np.int32)
            occurs = table >= 0
            return array.take(table[occurs]), (np.cumsum(occurs, dtype=np.int32) - 1)[keys]
    coded = pc.dictionary_encode(cells, null_encoding="encode").combine_chunks()
    return coded.dictionary, coded.indices.to_numpy()


def _integer_keys(array: Any, limit: int) -> np.ndarray | None:
    values = array.to_numpy()
    least, most = int(values.min()), int(values.max())
    return values.astype(np.int64) - least if most - least < limit and most < 2**63 else None


def _text_keys(array: Any, limit: int) -> np.ndarray | None:
    _, offsets, data = array.buffers()
    width = np.int64 if arrow()[0].types.is_large_string(array.type) else np.int32
    offsets = np.frombuffer(offsets, width)[array.offset : array.offset + len(array) + 1]
    lengths = np.diff(offsets)
    shortest, longest = int(lengths.min()), int(lengths.max())
    if not 0 < longest <= _MAX_WIDTH:
        return None
    text = np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]]
    starts = None if shortest == longest else (offsets[:-1] - offsets[0]).astype(np.intp)
    keys, slots = np.zeros(len(array), np.int32), 1
    for place in range(longest):
        digits = (
            text[place::longest].copy()
            if starts is None
            else text[place:].take(starts, mode="clip")
        )
        if place < shortest:
            digits -= digits.min()
        else:  # The end of a text is the lowest digit. UTF-8 has no byte 255 to wrap around.
            goes_on = lengths > place
            digits = (digits - digits[goes_on].min() + 1) * goes_on
        if (base := int(digits.max()) + 1) > 1:
            if (slots := slots * base) > limit:
                return None
            keys *= base
            keys += digits
    return keys
