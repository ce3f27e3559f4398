"""Tree aggregation (Kairouz et al., 2021), with the estimator of Honaker (2015)."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fedjax_core._util._checks import check_flags, check_integer

from .._factory import call_text
from .._settings import changed
from ._strategy import Strategy, check_rounds, checked_pattern

# The state has a buffer for each level, so a tree must end somewhere.
_LONGEST = 2**20
# The search for the worst participation takes about a second at these limits.
_MOST_WORK = 5 * 10**7
_MOST_TREES = 256


@dataclasses.dataclass(frozen=True, repr=False)
class Tree(Strategy):
    """Releases a noisy sum for each node of a binary tree over the rounds, as DP-FTRL does.

    Attributes:
      use_efficient: Whether a node is estimated from its own sum and from its descendants'. That
        has less error and the same privacy.
      restart_frequency: A new tree starts after so many rounds. The state holds about log2 of this
        many copies of the value, so give the length of the run to save memory.
      restart_warmup: The length of the first tree, if it is shorter than the others.
    """

    use_efficient: bool = True
    restart_frequency: int = _LONGEST
    restart_warmup: int | None = None

    def __post_init__(self) -> None:
        check_flags(use_efficient=self.use_efficient)
        period = check_integer("restart_frequency", self.restart_frequency, 1, 2**30)
        object.__setattr__(self, "restart_frequency", period)
        if self.restart_warmup is not None:
            warmup = check_integer("restart_warmup", self.restart_warmup, 1)
            object.__setattr__(self, "restart_warmup", warmup)
            if warmup > period:
                raise ValueError(
                    f"`restart_warmup` must be at most `restart_frequency` ({period}), but got "
                    f"{warmup}."
                )

    @property
    def buffers(self) -> int:
        # A node that ends a tree is never read again, so it may overwrite the level below.
        return max(1, (self.restart_frequency - 1).bit_length())

    def sensitivity(
        self, rounds: int, min_separation: int = 1, max_participations: int | None = None
    ) -> float:
        """As in `Strategy`. It is exact unless a search would take seconds, and then is a bound.

        It may also be a bound if the run has more than about 256 trees.
        """
        rounds, separation, visits = checked_pattern(rounds, min_separation, max_participations)
        first = min(rounds, self.restart_warmup or self.restart_frequency)
        whole, last = divmod(rounds - first, self.restart_frequency)
        lengths = (first, *[self.restart_frequency] * whole, last)
        return math.sqrt(_squared_sensitivity(lengths, separation, visits))

    def prefix_errors(self, rounds: int) -> np.ndarray:
        """For each round, the variance of the sum of the noise so far, for z of deviation 1."""
        leaves = leaf_number(self, np.arange(check_rounds(rounds) + 1))
        levels = range(self.restart_frequency.bit_length())
        own_tree = sum((leaves[:-1] >> level & 1) * self._weight(level) for level in levels)
        ended = np.where(leaves[1:] == 1, own_tree, 0)
        return own_tree + np.cumsum(ended) - ended

    def _weight(self, level: Any) -> Any:
        """The factor from a node's buffer to its noise, which is also that noise's variance."""
        return 1 / (2 - 0.5**level) if self.use_efficient else 1.0

    def next(self, buffers: Array, normal: Array, round: Array) -> tuple[Array, Array]:
        # The sum so far has the noise of one node for each binary digit of the leaf's number. The
        # highest node that ends at this leaf replaces the latest node of each lower level.
        leaf = leaf_number(self, round)
        height = jax.lax.population_count((leaf & -leaf) - 1)

        def climb(level: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            below, replaced = carry
            weight = jnp.asarray(self._weight(level.astype(normal.dtype)), normal.dtype)
            return (below + buffers[level]) / 2, replaced + weight * buffers[level]

        below, replaced = jax.lax.fori_loop(0, height, climb, (jnp.zeros_like(normal),) * 2)
        node, level = normal, height.astype(normal.dtype)
        if self.use_efficient:
            # A buffer is a node's own noise plus the mean of its children's buffers. The nodes that
            # end here are all new, so one draw stands for the weighted sum of their noise.
            node = below + normal * jnp.sqrt((4 - 0.25**level) / 3)
        kept = jax.lax.dynamic_update_index_in_dim(buffers, node, height, 0)
        return self._weight(level) * node - replaced, kept

    def __repr__(self) -> str:
        settings = {x.name: (getattr(self, x.name), x.default) for x in dataclasses.fields(self)}
        return call_text("privacy.Tree", **changed(**settings))


def leaf_number(tree: Tree, round: Any) -> Any:
    """The place, from 1, that a round has in its tree. Rounds count from 0."""
    warmup = tree.restart_warmup or 0
    return (round - warmup * (round >= warmup)) % tree.restart_frequency + 1


class _Patterns(NamedTuple):
    """The best ways for one client to take part in a stretch of rounds, one in each row.

    Attributes:
      visits: The rounds that it takes.
      squares: The least sum, over the stretch's nodes, of the square of its visits to the node.
      rests: For each number of rounds that it must rest at the start, the fewest that it must rest
        after the end. The separation itself means that there is no such pattern.
    """

    visits: np.ndarray
    squares: np.ndarray
    rests: np.ndarray


class _TooMuchWork(Exception):
    pass


def _squared_sensitivity(lengths: tuple[int, ...], separation: int, visits: int) -> int:
    """The largest sum of squares over the complete nodes of trees with these numbers of leaves."""
    is_bound_exact = visits == 1 or (separation == 1 and not any(lengths[1:]))
    # A run asks again whenever its most visits grow, and then finds the same search in the cache.
    most, is_small = 1 << (visits - 1).bit_length(), len(lengths) <= _MOST_TREES
    if is_small and not is_bound_exact and (found := _search(lengths, separation, most)):
        return int(found.squares[found.visits <= visits].max())
    # On each level, the visits fill as few nodes as the separation lets them.
    total, sizes = 0, np.array(lengths)
    for level in range(max(lengths).bit_length()):
        nodes, room = int((sizes >> level).sum()), -(-(2**level) // separation)
        full, rest = divmod(min(visits, nodes * room), room)
        total += full * room**2 + rest**2
    return total


@functools.lru_cache(maxsize=16)
def _search(lengths: tuple[int, ...], separation: int, most: int) -> _Patterns | None:
    heights = [h for n in lengths for h in reversed(range(n.bit_length())) if n >> h & 1]
    try:
        found = _complete_tree(heights[0], separation, most, True)
        for height in heights[1:]:
            found = _joined(found, _complete_tree(height, separation, most, False), most)
    except _TooMuchWork:
        return None
    return found


@functools.lru_cache(maxsize=64)
def _complete_tree(height: int, separation: int, most: int, is_first: bool) -> _Patterns:
    """The patterns of up to `most` visits. At the start of a run, no client has to rest."""
    if height == 0:
        starts = np.arange(1 if is_first else separation)
        rests = [np.maximum(starts - 1, 0), np.where(starts, separation, separation - 1)]
        return _Patterns(np.arange(2), np.arange(2), np.array(rests, np.int32))
    left, right = (_complete_tree(height - 1, separation, most, x) for x in (is_first, False))
    both = _joined(left, right, most)
    return both._replace(squares=both.squares + both.visits**2)


def _joined(left: _Patterns, right: _Patterns, most: int) -> _Patterns:
    """The patterns of one stretch and then another, without those that a better one outdoes."""
    # Sorting a pair costs about as much as ten of its rests.
    if len(right.visits) * (left.rests.size + 10 * len(left.visits)) > _MOST_WORK:
        raise _TooMuchWork
    never = right.rests.shape[1]
    onwards = np.pad(right.rests, [(0, 0), (0, 1)], constant_values=never)
    i, j = np.nonzero(left.visits[:, None] + right.visits <= most)
    visits, squares = left.visits[i] + right.visits[j], left.squares[i] + right.squares[j]
    order = np.lexsort([-squares, visits])
    kept, rests = [], []
    for start, end in itertools.pairwise([0, *np.cumsum(np.bincount(visits))]):
        pairs = order[start:end]
        best = np.minimum.accumulate(onwards[j[pairs, None], left.rests[i[pairs]]])
        ends = np.flatnonzero(np.diff(squares[pairs], append=-1))
        useful = ends[np.diff(best[ends], axis=0, prepend=never).any(axis=1)]
        kept.append(pairs[useful])
        rests.append(best[useful])
    chosen = np.concatenate(kept)
    return _Patterns(visits[chosen], squares[chosen], np.concatenate(rests))
