"""What makes two calls of `simulate` the same run."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

import fedjax_core as fc
from fedjax_core import aggregators

from .._round._compose import LearningProcess
from ..data import FederatedDataset
from ._leaves import describe_leaves, sketch_leaves
from ._program import trace_program, without_addresses
from ._sampling import Sampler

Identity = dict[str, Any]

_TRACED_LIBRARIES = "jax", "optax", "flax", "equinox"


def identify(
    process: LearningProcess, sampler: Sampler, state: Any, eval_data: FederatedDataset | None
) -> Identity:
    """As JSON. `state` is the initial one. Nothing in it depends on devices or on `rounds`."""
    aggregator, weights = process._parts.aggregator, process.get_model_weights(state)
    cohort = _abstract_cohort(sampler.data, sampler.capacity(len(sampler.draw(1))))
    identity = {
        "settings": {
            "seed": sampler.seed,
            "sampling": "uniform" if sampler.kind == "fixed" else sampler.kind,
            "clients_per_round": sampler.clients_per_round,
            "client_dropout": sampler.dropout,
        },
        "train": _describe_data(sampler.data),
        "state": describe_leaves(state),
        "initial": sketch_leaves(state),
        "initial_weights": sketch_leaves(weights),
        "aggregator": without_addresses(aggregator),
        "is_private": aggregator.is_private,
        "round": trace_program(process.next, state, cohort)._asdict(),
        "versions": _versions(),
    }
    if eval_data is not None:
        evaluate = functools.partial(process.model._apply, training=False)
        key = jax.random.key(0, impl="threefry2x32")
        program = trace_program(
            evaluate, weights, _abstract_rows(eval_data, 2), np.ones(2, bool), key
        )
        identity |= {"eval_data": _describe_data(eval_data), "evaluation": program._asdict()}
    return identity


def name_of(identity: Identity) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def first_step(identity: Identity, weights: Any) -> list[float]:
    """A sketch of how the first round changed the weights, given those after it."""
    before, after = identity["initial_weights"], sketch_leaves(weights)
    return [b - a for path in before for a, b in zip(before[path], after[path], strict=True)]


def _describe_data(data: FederatedDataset) -> str:
    return (
        f"{data.num_examples} examples of {data.num_clients} clients with the fingerprint "
        f"{data.fingerprint[:24]}"
    )


def _abstract_rows(data: FederatedDataset, count: int) -> Any:
    example = data.cohort(data.client_ids[[data.sizes.argmin()]])[0].element_spec
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), example)


def _abstract_cohort(data: FederatedDataset, capacity: int) -> fc.ClientValues:
    """The shapes of a real cohort depend on where the data is kept."""
    largest, zeros = int(data.sizes.max()), np.zeros(capacity, np.int32)
    rows = _abstract_rows(data, max(largest, 1))
    return fc.ClientValues.from_ragged(
        rows, zeros, zeros, max_length=largest, ids=zeros, mask=zeros == 0
    )


@functools.cache
def _versions() -> dict[str, str]:
    """All that may trace the same algorithm to another program."""
    # Releases from a checkout share one number.
    source = hashlib.sha256()
    folders = [Path(module.__file__ or "").parent for module in (fc, aggregators)]
    for folder in (*folders, Path(__file__).parents[1]):
        for path in sorted(folder.rglob("*.py")):
            source.update(path.read_bytes())
    versions = {"fedjax-core": source.hexdigest()[:12], "backend": jax.default_backend()}
    for name in _TRACED_LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
