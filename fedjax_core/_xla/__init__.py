"""Every walk over a jaxpr and every backend rewrite. No other package knows JAX's insides."""
