"""The secure sum that wraps around."""

from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree

import fedjax_core as fc
from fedjax_core._util._checks import check_count, check_flags

from .._checks import named_leaves
from .._factory import AggregationFactory, Output, build_process, factory_class, input_types


@factory_class
class SecureModularSumFactory(AggregationFactory):
    """Sums integers modulo `modulus`, exactly for any number of clients.

    This simulates the arithmetic of secure aggregation, and is not cryptography.

    Attributes:
      modulus: The result is from 0 to `modulus - 1`.
      symmetric_range: Sums modulo `2 * modulus - 1` instead, with a result from `1 - modulus` to
        `modulus - 1`.
    """

    modulus: int
    symmetric_range: bool = False

    def __post_init__(self) -> None:
        check_count(modulus=self.modulus)
        check_flags(symmetric_range=self.symmetric_range)

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        types = input_types(self, value_type, weight_type)
        modulus = int(self.modulus)
        period = 2 * modulus - 1 if self.symmetric_range else modulus
        kind = jnp.signedinteger if self.symmetric_range else jnp.integer
        for path, leaf in named_leaves(types[0]):
            assert isinstance(leaf, fc.TensorType)
            if not jnp.issubdtype(leaf.dtype, kind):
                need = "signed integers" if self.symmetric_range else "integers"
                raise TypeError(f"{self!r} needs {need}, but `{path}` is {leaf}.")
            if period > jnp.iinfo(leaf.dtype).max:
                raise ValueError(
                    f"{self!r} sums modulo {period}, which `{path}`, {leaf}, cannot hold. "
                    "Use a wider integer type."
                )

        def centre(total: ArrayTree) -> ArrayTree:
            return jax.tree.map(
                lambda x: jnp.where(x < modulus, x, x - x.dtype.type(period)), total
            )

        def step(state: fc.Value, value: fc.Value) -> Output:
            total = fc.federated_secure_modular_sum(value, period)
            total = fc.federated_map(centre, total) if self.symmetric_range else total
            return Output(state, total, ())

        return build_process(tuple, step, types)
