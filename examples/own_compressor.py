"""A compressor of your own, which gets error feedback and bit counts like a built-in one."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from fedjax_core import aggregators, learning


@dataclasses.dataclass(frozen=True)
class PowersOfTwo(aggregators.Compressor):
    """Sends only each entry's sign and exponent, so that 3 arrives as 2, and -7 as -4."""

    inner_agg_factory: aggregators.AggregationFactory

    def compress(self, value, keys):
        def truncate(leaf):
            mantissa, exponent = jnp.frexp(leaf.values)
            rounded = jnp.ldexp(jnp.trunc(2 * mantissa), exponent - 1)
            return leaf.replace(values=rounded, entry_bits=1 + 8, scale_bits=0)

        return jax.tree.map(truncate, value)


def main():
    train = learning.data.partition_iid(learning.data.load("digits"), 10)
    test = learning.data.load("digits", split="test")
    model = learning.models.linear((8, 8), 10)

    # Top-k picks the entries, ours rounds them, and the residuals keep what either one lost.
    compressed = aggregators.TopKFactory(0.1, PowersOfTwo(aggregators.MeanFactory()))
    aggregator = aggregators.ErrorFeedbackFactory(compressed)

    process = learning.fed_avg(model, optax.sgd(0.5), aggregator=aggregator)
    run = learning.simulate(process, train, rounds=20, clients_per_round=5, eval_data=test)

    print("accuracy:", run.history[-1]["eval"]["accuracy"])
    print("bits a client:", aggregator.upload_bits("<float32[64,10],float32[10]>"))


if __name__ == "__main__":
    main()
