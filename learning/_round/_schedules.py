from ._optimizers import by_round  # noqa: F401
