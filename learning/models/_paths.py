"""Parts of a model's weights, chosen by their paths. A part has `None` for the other leaves."""

import fnmatch
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from ._model import ModelWeights

Names = str | Sequence[str]
Paths = Names | Callable[[str], bool]

_MOST_NAMES = 30


def path_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def as_names(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}[/.]*")


def chosen(names: Collection[str], patterns: Paths, argument: str) -> set[str]:
    """The names that a function accepts, or that match a pattern or lie below one that does."""
    if callable(patterns):
        return set(filter(patterns, names))
    found: set[str] = set()
    for pattern in as_names(patterns):
        if not (matches := [name for name in names if _matches(name, pattern)]):
            raise ValueError(
                f"`{argument}` has {pattern!r}, which matches no parameter. {listing(names)}"
            )
        found.update(matches)
    return found


def listing(names: Collection[str]) -> str:
    more = f", and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    return f"They are: {', '.join(itertools.islice(names, _MOST_NAMES))}{more}."


def paths_of(weights: Any) -> list[str]:
    halves = weights if isinstance(weights, ModelWeights) else [weights]
    return [path_name(path) for half in halves for path, _ in jax.tree.leaves_with_path(half)]


def without(weights: Any, paths: Paths | None) -> Any:
    """The weights with `None` at these paths, as the server sees those that stay on the clients.

    >>> without({"body": 1.0, "head": {"b": 2.0, "w": 3.0}}, "head")
    {'body': 1.0, 'head': {'b': None, 'w': None}}

    Args:
      weights: `ModelWeights`, or anything like one half of them, such as a gradient.
      paths: As for an algorithm's `local`. Those that `weights` does not have are ignored.
    """
    if not paths:
        return weights
    if isinstance(weights, ModelWeights):
        return ModelWeights(*(without(half, paths) for half in weights))

    def is_chosen(name: str) -> bool:
        return paths(name) if callable(paths) else any(_matches(name, x) for x in as_names(paths))

    return jax.tree.map_with_path(lambda p, x: None if is_chosen(path_name(p)) else x, weights)


def excluding(weights: Any, names: Collection[str]) -> Any:
    """As `without`, for whole paths that are no patterns."""
    return without(weights, names.__contains__) if names else weights


def including(weights: Any, names: Collection[str]) -> Any:
    return without(weights, lambda name: name not in names)


def completed(part: Any, rest: Any) -> Any:
    """`part`, with what `rest` has in each place where that has `None`."""
    return jax.tree.map(lambda x, y: y if x is None else x, part, rest, is_leaf=lambda x: x is None)
