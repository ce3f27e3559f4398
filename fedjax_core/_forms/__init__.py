"""What is read from a graph: its MapReduce form, and the bits that it sends."""
