"""How a model is scored: on a batch, on a client, and over clients."""
