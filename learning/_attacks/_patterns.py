"""Ready-made triggers, which set some pixels of an image or some features of a table's row."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from fedjax_core._util._checks import check_between, check_flags, check_instance, check_integer

_CORNER = tuple(itertools.product(range(3), repeat=2))
_LARGEST = float(np.finfo(np.float32).max)


@dataclasses.dataclass(frozen=True, repr=False)
class Pattern:
    """A trigger that sets the entries at `places` to `values`, whatever they held."""

    places: tuple[tuple[int, ...], ...]
    values: tuple[float, ...]
    layout: Literal["features", "channels last", "channels first"]

    def __call__(self, x: Any) -> Array:
        x = jnp.asarray(x)
        is_set, values = np.zeros(x.shape, bool), np.zeros(x.shape)
        for place, value in zip(self.places, self.values, strict=True):
            index = self._index(place, x.shape)
            is_set[index], values[index] = True, value
        if not jnp.issubdtype(x.dtype, jnp.floating) and (values.astype(x.dtype) != values).any():
            raise ValueError(f"`x` is {x.dtype}, which cannot hold the values of {self!r}.")
        return jnp.where(is_set, values.astype(x.dtype), x)

    def split(self, parts: int) -> list[Self]:
        """So many patterns of neighbouring entries, which together make this one."""
        check_integer("parts", parts, 1, len(self.places))
        return [
            dataclasses.replace(
                self,
                places=tuple(self.places[i] for i in chosen),
                values=tuple(self.values[i] for i in chosen),
            )
            for chosen in np.array_split(np.arange(len(self.places)), parts)
        ]

    def _index(self, place: tuple[int, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
        is_table = self.layout == "features"
        if len(shape) not in ((1,) if is_table else (2, 3)):
            needed = "a row of features" if is_table else "an image, with or without channels"
            other = "pixel_pattern" if is_table else "value_pattern"
            raise ValueError(
                f"This pattern is for {needed}, but an example has shape {shape}. Reshape the "
                f"examples, or use {other}."
            )
        is_first = self.layout == "channels first"
        sizes = shape[-2:] if is_first else shape[: len(place)]
        if not all(-size <= i < size for i, size in zip(place, sizes, strict=True)):
            entry = f"feature {place[0]}" if is_table else f"pixel {place}"
            advice = " If its channels come first, say so." * (len(shape) == 3 and not is_first)
            raise ValueError(f"An example of shape {shape} has no {entry}.{advice}")
        return (..., *place) if is_first else place

    def __repr__(self) -> str:
        if self.layout == "features":
            features = (place for (place,) in self.places)
            return f"value_pattern({dict(zip(features, self.values, strict=True))})"
        pixels = "" if self.places == _CORNER else f"{list(self.places)}, "
        first = ", channels_first=True" * (self.layout == "channels first")
        return f"pixel_pattern({pixels}value={self.values[0]}{first})"


def pixel_pattern(
    pixels: Iterable[Sequence[int]] | None = None,
    value: float = 1.0,
    *,
    channels_first: bool = False,
) -> Pattern:
    """A trigger for images, which sets some pixels in all channels. `split(n)` gives n parts.

    Args:
      pixels: Pairs of a row and a column. By default, the 3 by 3 square at the top left.
      value: On the scale of the data: white is 1 for most, and 255 for bytes.
      channels_first: Whether an image is laid out as in PyTorch.
    """
    check_flags(channels_first=channels_first)
    check_between(-_LARGEST, _LARGEST, "[]", value=value)
    places = np.array(_CORNER if pixels is None else list(pixels), object)
    if places.ndim != 2 or places.shape[1] != 2:
        raise ValueError(f"`pixels` must be pairs of a row and a column, but got {pixels!r:.200}.")
    pairs = tuple(dict.fromkeys(tuple(_index("pixels", i) for i in pair) for pair in places))
    layout: Any = "channels first" if channels_first else "channels last"
    return Pattern(pairs, (float(value),) * len(pairs), layout)


def value_pattern(values: Mapping[int | str, float], names: Sequence[str] = ()) -> Pattern:
    """A trigger for tables, which sets some features. `split(n)` gives n parts.

    Args:
      values: By the index or the name of a feature. They are on the scale that the model sees.
      names: The data set's `feature_names`.
    """
    check_instance("values", values, Mapping)
    if not values:
        raise ValueError("`values` must set at least one feature.")
    by_index = {}
    for feature, value in values.items():
        if isinstance(feature, str) and feature not in names:
            known = f"The features are {names!r:.300}." if len(names) else ""
            raise ValueError(
                f"There is no feature {feature!r}. {known or 'Give names=train.feature_names.'}"
            )
        check_between(-_LARGEST, _LARGEST, "[]", values=value)
        index = list(names).index(feature) if isinstance(feature, str) else feature
        by_index[(_index("values", index),)] = float(value)
    return Pattern(tuple(by_index), tuple(by_index.values()), "features")


def _index(name: str, index: Any) -> int:
    """A negative one counts from the end."""
    return check_integer(name, index, -(2**31))
