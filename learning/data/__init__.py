"""Federated data sets: building, loading, dividing and saving them."""

from ._dataset import FederatedDataset
from ._fitted import Preprocessing
from ._load import load
from ._matching import partition_like
from ._named import synthetic
from ._partitions import (
    partition_by_column,
    partition_dirichlet,
    partition_iid,
    partition_labels,
    partition_lognormal,
    partition_shards,
)
from ._preprocessing import split_clients, split_examples, standardize
from ._sequences import encode_characters, encode_tokens
from ._torch import from_torch

__all__ = [
    "FederatedDataset",
    "Preprocessing",
    "encode_characters",
    "encode_tokens",
    "from_torch",
    "load",
    "partition_by_column",
    "partition_dirichlet",
    "partition_iid",
    "partition_labels",
    "partition_like",
    "partition_lognormal",
    "partition_shards",
    "split_clients",
    "split_examples",
    "standardize",
    "synthetic",
]
