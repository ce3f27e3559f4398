"""A learning process in a notebook. It is described from its types, and nothing is run."""

import html
import math
from typing import Any

import jax

import fedjax_core as fc

from ..models._model import as_weights
from ._round import Parts, upload_type

_MOST_ARRAYS = 40
_LEFT = 'style="text-align:left;vertical-align:top;padding-right:1em"'


def as_html(parts: Parts, initialize: fc.Computation | None) -> str:
    """`initialize` is `None` until the process has its population."""
    weights = as_weights(parts.client_work.model._shapes)
    aggregator, upload = parts.aggregator, upload_type(parts.client_work)
    rows = {"Trainable": _arrays(weights.trainable)}
    if jax.tree.leaves(weights.non_trainable):
        rows["Not trainable"] = _arrays(weights.non_trainable)
    rows["Aggregator"] = aggregator._repr_html_()
    rows["Upload"] = f"{aggregator.upload_bits(upload):,} bits a client, to the aggregator"
    rows["Updates"] = "Folded in as they come" if aggregator.streams(upload) else "All held at once"
    if initialize is None:
        rows["Also keeps"] = "A table by client, which <code>for_population</code> sizes"
    elif kept := _other_state(initialize.type_signature.result):
        rows["Also keeps"] = kept
    cells = (f"<tr><th {_LEFT}>{name}</th><td {_LEFT}>{x}</td></tr>" for name, x in rows.items())
    return f"<div><strong>LearningProcess</strong><table>{''.join(cells)}</table></div>"


def _arrays(tree: Any) -> str:
    leaves = jax.tree.leaves_with_path(tree)
    lines = [
        f"{jax.tree_util.keystr(path, simple=True, separator='/')}  {fc.type_of(leaf)}".strip()
        for path, leaf in leaves[:_MOST_ARRAYS]
    ]
    if len(leaves) > _MOST_ARRAYS:
        lines.append(f"and {len(leaves) - _MOST_ARRAYS:,} more")
    listing = html.escape("\n".join(lines))
    numbers = _counted(sum(math.prod(leaf.shape) for _, leaf in leaves), "number")
    heading = f"{numbers} in {_counted(len(leaves), 'array')}"
    return f"<details><summary>{heading}</summary><pre>{listing}</pre></details>"


def _other_state(state: Any) -> str:
    names = "broadcaster", "client_work", "aggregator", "finalizer"
    sizes = {name: _size(state.member[name]) for name in names}
    return ", ".join(f"{name}: {_counted(n, 'number')}" for name, n in sizes.items() if n)


def _size(type_: Any) -> int:
    """The numbers in its arrays. Scalars, which are mostly counters and keys, are left out."""
    if isinstance(type_, fc.StructType):
        return sum(map(_size, type_))
    shape = type_.shape if isinstance(type_, fc.TensorType) else None
    return math.prod(n or 0 for n in shape) if shape else 0


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
