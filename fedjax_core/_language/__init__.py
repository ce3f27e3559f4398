"""The federated language: its intrinsics, and the graph that tracing them makes."""
