"""A container whose fields may be named or not."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np

from .._util._text import printable


@jax.tree_util.register_pytree_with_keys_class
class Struct:
    """An immutable, ordered pytree of `(name, value)` pairs. A name may be `None`.

    >>> print(Struct([(None, 10), ("foo", 20), ("bar", 30)]))
    <10,foo=20,bar=30>
    """

    __slots__ = ("_names", "_values")

    def __init__(self, elements: Iterable[tuple[str | None, Any]]) -> None:
        pairs = list(elements)
        for pair in pairs:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"Struct needs (name, value) pairs, but got {pair!r}.")
        self._names = check_names(name for name, _ in pairs)
        self._values = tuple(value for _, value in pairs)

    @classmethod
    def from_container(cls, container: Any, recursive: bool = False) -> Self:
        """Converts a tuple, list, named tuple, mapping or other pytree node."""
        parts = open_container(container)
        if parts is None:
            raise TypeError(f"Struct.from_container needs a container, but got {container!r}.")
        _, names, values = parts
        if recursive:
            values = [cls.from_container(v, True) if _has_fields(v) else v for v in values]
        return cls(zip(names, values, strict=True))

    @staticmethod
    def map_structure(function: Callable[..., Any], *structs: "Struct") -> "Struct":
        """Applies `function` to the matching leaves of structs that have the same fields."""
        trees: list[Any] = [jax.tree.structure(struct) for struct in structs]
        if any(tree != trees[0] for tree in trees):
            raise ValueError(f"The structs differ in their fields: {', '.join(map(str, structs))}.")
        return jax.tree.map(function, *structs)

    def to_elements(self) -> list[tuple[str | None, Any]]:
        """The `(name, value)` pairs, in order."""
        return list(zip(self._names, self._values, strict=True))

    def to_odict(self, recursive: bool = False) -> OrderedDict[str, Any]:
        """The fields by name. With `recursive`, structs inside are converted too."""
        fields: OrderedDict[str, Any] = OrderedDict()
        for name, value in self.to_elements():
            if name is None:
                raise ValueError(f"Cannot make an OrderedDict of {self}: it has unnamed fields.")
            fields[name] = value.to_odict(True) if recursive and type(value) is Struct else value
        return fields

    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            return Struct(self.to_elements()[key])
        return self._values[field_index(self._names, key)]

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__:  # Not yet set, while being copied.
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __dir__(self) -> list[str]:
        return [name for name in self._names if name is not None]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Struct):
            return NotImplemented
        trees: list[Any] = [jax.tree.structure(self), jax.tree.structure(other)]
        leaves = jax.tree.leaves(self), jax.tree.leaves(other)
        return trees[0] == trees[1] and all(map(np.array_equal, *leaves))

    def __hash__(self) -> int:
        return hash((self._names, self._values))

    def __str__(self) -> str:
        fields = (
            f"{v}" if name is None else f"{printable(name)}={v}" for name, v in self.to_elements()
        )
        return f"<{','.join(fields)}>"

    def __repr__(self) -> str:
        return f"Struct({self.to_elements()!r})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str | None, ...]]:
        keys = [
            jax.tree_util.SequenceKey(i) if name is None else jax.tree_util.GetAttrKey(name)
            for i, name in enumerate(self._names)
        ]
        return list(zip(keys, self._values, strict=True)), self._names

    @classmethod
    def tree_unflatten(cls, names: tuple[str | None, ...], values: Iterable[Any]) -> Self:
        return cls(zip(names, values, strict=True))


def check_names(names: Iterable[str | None]) -> tuple[str | None, ...]:
    """Field names are distinct strings, or `None`."""
    names, seen = tuple(names), set()
    for name in names:
        if name is None:
            continue
        if not isinstance(name, str):
            raise TypeError(f"A field name must be a string or None, but got {name!r}.")
        if name in seen:
            raise ValueError(f"The field name {name!r} is used twice.")
        seen.add(name)
    return names


def field_index(names: tuple[str | None, ...], key: int | str) -> int:
    """The position of a field that is given by name or by position."""
    if not isinstance(key, str):
        if not -len(names) <= key < len(names):
            raise IndexError(f"There is no field {key} in a struct of {len(names)}.")
        return key
    if key not in names:
        known = ", ".join(name for name in names if name is not None) or "none"
        raise KeyError(f"There is no field `{key}`. The named fields are: {printable(known)}.")
    return names.index(key)


def open_container(value: Any) -> tuple[Any, tuple[str | None, ...], list[Any]] | None:
    """One level of a pytree: its tree definition, field names and children. `None` for a leaf."""
    keyed, container = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda x: x is not value)
    if keyed and not keyed[0][0]:
        return None
    return container, tuple(_key_name(path[0]) for path, _ in keyed), [child for _, child in keyed]


def _key_name(key: Any) -> str | None:
    if isinstance(key, jax.tree_util.DictKey):
        return str(key.key)
    return key.name if isinstance(key, jax.tree_util.GetAttrKey) else None


def _has_fields(value: Any) -> bool:
    return isinstance(value, Struct | tuple | list | Mapping)
