"""The settings of DP-SGD on the clients (Abadi et al., 2016), and the privacy of its steps."""

import bisect
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from fedjax_core._util._checks import (
    check_above_zero,
    check_at_least_zero,
    check_float32,
    check_integer,
)

from .._events import Sampling
from .._settings import frozen
from ._accountant import calibrate_noise

_MOST_CALIBRATIONS = 24  # Each takes up to a second.


@dataclasses.dataclass(frozen=True)
class DPSGD:
    """Privacy for each example, as an algorithm's `example_privacy`.

    A step takes each of a client's `n` examples with the chance `batch_size / n`, which is at most
    1. It clips each gradient, sums, adds noise and divides by the expected count.

    A batch is never cut short, and an empty one still gets its noise and its step. An example whose
    loss or gradient is not finite adds nothing, and counts in the metric `rejected_examples`.

    Attributes:
      noise_multiplier: The deviation of the noise on the sum, over `clip`. It may be a dict by the
        number of a client's examples. A client then gets the entry for the largest number that it
        reaches, or else the first.
      clip: The largest L2 norm, over all trainable weights, of one example's gradient.
    """

    noise_multiplier: float | Mapping[int, float]
    clip: float

    def __post_init__(self) -> None:
        noise = self.noise_multiplier
        if isinstance(noise, Mapping):
            if not noise:
                raise ValueError("`noise_multiplier` must have an entry, but is an empty dict.")
            sizes = sorted(check_integer("a size in noise_multiplier", n, 1) for n in noise)
            noise = {size: frozen(noise[size]) for size in sizes}
        object.__setattr__(self, "noise_multiplier", frozen(noise))
        object.__setattr__(self, "clip", frozen(self.clip))
        for multiplier in self._by_size.values():
            check_at_least_zero(noise_multiplier=multiplier)
            check_float32(noise_multiplier=multiplier)
        check_above_zero(clip=self.clip)
        check_float32(clip=self.clip)

    @classmethod
    def calibrated(
        cls,
        epsilon: float,
        clip: float,
        *,
        delta: float,
        sizes: ArrayLike,
        batch_size: int,
        steps: int,
    ) -> Self:
        """Gives each client the least noise that keeps its examples within `epsilon`.

        Noise is found for up to 24 sizes. Among more, a client gets that of a somewhat smaller one.

        Args:
          epsilon: The budget of every client.
          clip: As for `DPSGD`.
          delta: At which `epsilon` holds.
          sizes: The clients' numbers of examples, such as `train.sizes`.
          batch_size: The algorithm's.
          steps: The most that one client takes in the run: `local_steps` times its visits.
        """
        cls(0, clip)  # A bad clip fails before the slow part.
        batch_size = check_integer("batch_size", batch_size, 1)
        steps, sizes = check_integer("steps", steps, 1, None), np.asarray(sizes)
        if sizes.dtype.kind not in "iu" or sizes.min(initial=0) < 0 or not sizes.any():
            raise ValueError(
                f"`sizes` must be the clients' numbers of examples, but got {sizes!r:.200}."
            )
        # Clients that are no larger than a batch all take every example in every step.
        distinct = np.unique(np.maximum(sizes[sizes > 0].astype(np.int64), batch_size))
        if len(distinct) > _MOST_CALIBRATIONS:
            marks = np.geomspace(distinct[0], distinct[-1], _MOST_CALIBRATIONS, endpoint=False)
            distinct = np.unique(distinct[np.searchsorted(distinct, marks)])
        budget: dict[str, Any] = {"epsilon": epsilon, "delta": delta, "rounds": steps}
        noise = {n: calibrate_noise(sampling_rate=batch_size / n, **budget) for n in distinct}
        return cls(noise, clip)

    def stddev(self, examples: Array) -> Array:
        """The deviation of the noise on the sum, for a client of so many examples."""
        sizes, multipliers = zip(*self._by_size.items(), strict=True)
        place = jnp.sum(np.int32(sizes[1:]) <= examples)
        return jnp.array(multipliers, float)[place] * self.clip

    def privacy_event(self, steps: int, *, examples: int, batch_size: int) -> Any:
        """The `dp_accounting.DpEvent` of so many steps, for a client of so many examples."""
        examples = check_integer("examples", examples, 1)
        rate = min(1.0, check_integer("batch_size", batch_size, 1) / examples)
        sizes, multipliers = zip(*self._by_size.items(), strict=True)
        multiplier = multipliers[bisect.bisect_right(sizes[1:], examples)]
        return Sampling(rate, "poisson", None).gaussian_event(multiplier, steps)

    @property
    def _by_size(self) -> Mapping[int, Any]:
        noise = self.noise_multiplier
        return noise if isinstance(noise, Mapping) else {1: noise}
