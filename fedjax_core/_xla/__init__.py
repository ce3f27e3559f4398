"""Every walk over a jaxpr and every backend rewrite. No other package knows JAX's insides.

`_jaxprs` is the walker. `_loops` has the loops of ragged length. `_masking` keeps a batch's padding
out of a model, by the proofs in `_listings` and `_rows`. `_cpu` and `_gpu` list the operations that
`_rewriting` replaces on each backend.
"""
