"""Random rotations, which spread a leaf's norm evenly over its entries before it is quantized."""

import abc
import dataclasses
import functools
import math
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_count

from .._factory import AggregationFactory, Output, factory_class, result_type
from .._settings import server_key, split_key
from .._value_types import size_of, tensors
from ._compressor import CodedLeaf, Compressor, Link
from ._random import coin_flips, uniform

_MAX_FACTOR_BITS = 5


@factory_class
class Rotation(Compressor):
    """Flattens, pads and rotates each leaf. All clients share the round's rotation."""

    inner_agg_factory: AggregationFactory | None = None
    num_repeats: int = 1
    _: dataclasses.KW_ONLY
    seed: int | None = None

    is_lossy = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(num_repeats=self.num_repeats)

    @abc.abstractmethod
    def _padded_size(self, size: int) -> int: ...

    @abc.abstractmethod
    def _diagonal(self, key: Array, size: int, dtype: Any) -> Array:
        """The random part of one rotation."""

    @abc.abstractmethod
    def _rotate(self, x: Array, diagonal: Array) -> Array: ...

    @abc.abstractmethod
    def _unrotate(self, x: Array, diagonal: Array) -> Array: ...

    def _pad(self, value: ArrayTree) -> ArrayTree:
        def pad(x: Array) -> Array:
            return jnp.pad(x.ravel(), (0, self._padded_size(max(x.size, 1)) - x.size))

        return jax.tree.map(pad, value)

    def compress(self, value: ArrayTree, keys: ArrayTree) -> ArrayTree:
        """A rotated leaf is dense and padded. All clients share one key, so `link` rotates it."""
        return jax.tree.map(lambda leaf: CodedLeaf.of(self._pad(leaf.values)), value)

    def link(self, value_type: fc.Type, inner: Link, population: int | None) -> Link:
        (initialize_inner, inner_step), padded_type = inner, result_type(self._pad, value_type)

        def draw_diagonals(key: Array) -> list[list[Array]]:
            padded = tensors(padded_type)
            keys = jax.random.split(key, (len(padded), self.num_repeats))
            return [
                [self._diagonal(key, size_of(tensor), tensor.dtype) for key in row]
                for tensor, row in zip(padded, keys, strict=True)
            ]

        def rotate(value: ArrayTree, diagonals: list[list[Array]]) -> ArrayTree:
            leaves, tree = jax.tree.flatten(self._pad(value))
            pairs = zip(leaves, diagonals, strict=True)
            rotated = [functools.reduce(self._rotate, row, x) for x, row in pairs]
            return jax.tree.unflatten(tree, rotated)

        def rotate_back(value: ArrayTree, diagonals: list[list[Array]]) -> ArrayTree:
            leaves, tree = jax.tree.flatten(value)
            restored = [
                functools.reduce(self._unrotate, row[::-1], x)[: size_of(t)].reshape(t.shape)
                for x, row, t in zip(leaves, diagonals, tensors(value_type), strict=True)
            ]
            return jax.tree.unflatten(tree, restored)

        def initialize() -> Any:
            return initialize_inner(), server_key(self.seed, self.name)

        def step(state: Any, value: Any, kept: Any, *weight: Any) -> tuple[Output, fc.Value]:
            next_key, key = split_key(state[1])
            # Only the key travels. Work on a broadcast value is done once for all clients.
            diagonals = fc.federated_map(draw_diagonals, fc.federated_broadcast(key))
            rotated = fc.federated_map(rotate, (value, diagonals))
            output, decoded = inner_step(state[0], rotated, None, *weight)
            at_server = output.result, fc.federated_map(draw_diagonals, key)
            result = fc.federated_map(rotate_back, at_server)
            measured = OrderedDict({self.name: output.measurements})
            decoded = fc.federated_map(rotate_back, (decoded, diagonals))
            return Output((output.state, next_key), result, measured), decoded

        return initialize, step


@factory_class
class HadamardTransformFactory(Rotation):
    """Flips signs at random, then applies the Walsh-Hadamard transform. The server undoes both.

    Each leaf is flattened and padded with zeros to a power of two. Its L2 norm is unchanged.

    Attributes:
      inner_agg_factory: Aggregates the rotated values. By default, `SumFactory()`.
      num_repeats: How many independent rotations follow one another.
      seed: Fixes the rotations. By default they come from fresh entropy.
    """

    name = "hd"

    def _padded_size(self, size: int) -> int:
        return 1 << (size - 1).bit_length()

    def _diagonal(self, key: Array, size: int, dtype: Any) -> Array:
        return jnp.where(coin_flips(key, (size,)), 1, -1).astype(dtype) / math.sqrt(size)

    def _rotate(self, x: Array, diagonal: Array) -> Array:
        return _hadamard(x * diagonal)

    def _unrotate(self, x: Array, diagonal: Array) -> Array:
        return _hadamard(x) * diagonal


@factory_class
class DiscreteFourierTransformFactory(Rotation):
    """Turns phases at random, then applies the Fourier transform. The server undoes both.

    Each leaf is flattened and padded with at most one zero; its halves are the real and the
    imaginary parts. Its L2 norm is unchanged.

    Attributes:
      inner_agg_factory: Aggregates the rotated values. By default, `SumFactory()`.
      num_repeats: How many independent rotations follow one another.
      seed: Fixes the rotations. By default they come from fresh entropy.
    """

    name = "dft"

    def _padded_size(self, size: int) -> int:
        return size + size % 2

    def _diagonal(self, key: Array, size: int, dtype: Any) -> Array:
        angles = 2 * math.pi * uniform(key, (size // 2,)).astype(dtype)
        return jax.lax.complex(jnp.cos(angles), jnp.sin(angles))

    def _rotate(self, x: Array, diagonal: Array) -> Array:
        return _as_real(jnp.fft.fft(_as_complex(x) * diagonal, norm="ortho"))

    def _unrotate(self, x: Array, diagonal: Array) -> Array:
        return _as_real(jnp.fft.ifft(_as_complex(x), norm="ortho") * jnp.conj(diagonal))


@jax.jit
def _hadamard(x: Array) -> Array:
    """The unscaled transform, as a Kronecker product of small ones: a few matrix products."""
    bits = x.size.bit_length() - 1
    count = -(-bits // _MAX_FACTOR_BITS)
    done = 1
    for i in range(count):
        side = 2 ** ((bits + i) // count)
        parity = np.bitwise_count(np.arange(side)[:, None] & np.arange(side)) % 2
        factor = jnp.asarray(np.where(parity, -1, 1), x.dtype)
        if i == count - 1:
            left, right = x.reshape(done, side), factor
        else:
            left, right = jnp.broadcast_to(factor, (done, side, side)), x.reshape(done, side, -1)
        x, done = jnp.matmul(left, right, precision="highest"), done * side
    return x.ravel()


def _as_complex(x: Array) -> Array:
    return jax.lax.complex(*jnp.split(x, 2))


def _as_real(z: Array) -> Array:
    return jnp.concatenate([z.real, z.imag])
