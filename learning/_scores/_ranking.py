"""AUC and average precision. They are no sums, so they need every example's score at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

import fedjax_core as fc

from ..data import FederatedDataset
from ..data._storage import blocks
from ..models._losses import widened
from ..models._model import Model, ModelOutput

RANKING_METRICS = "auc", "average_precision"
OUTPUTS = "<outputs>"  # Their name among a client's sums.
PADDING = -1  # The label of a row that holds no example.
_MOST_ROWS = 1 << 23  # Of one cohort's outputs, in which every client is as long as the largest.


class Outputs(NamedTuple):
    """One or two logits for each row, and its label."""

    logits: Any
    labels: Any


class Scores(NamedTuple):
    """For each example: its score for class 1, its label, and the position of its client."""

    scores: np.ndarray
    labels: np.ndarray
    owners: np.ndarray


def outputs_to_rank(
    model: Model, output: ModelOutput, batch: Any, mask: Array, data: FederatedDataset
) -> Outputs | None:
    """A batch's outputs, if the model gives one or two logits and all labels are 0 or 1."""
    logits = getattr(output.predictions, "logits", output.predictions)
    labels = batch.get("y") if isinstance(batch, Mapping) else None
    column = data._contents.columns.get("y")
    if not (isinstance(logits, Array) and labels is not None and isinstance(column, np.ndarray)):
        return None
    one_a_row = mask.shape, (*mask.shape, 1)
    is_classifier = (
        model._classes != {}
        and logits.shape in (*one_a_row, (*mask.shape, 2))
        and labels.shape in one_a_row
        and jnp.issubdtype(logits.dtype, jnp.floating)
        and all(((block == 0) | (block == 1)).all() for block in blocks(column))
    )
    if not is_classifier or set(RANKING_METRICS) <= set(output.metrics or ()):
        return None
    labels = jnp.where(mask, labels.reshape(mask.shape).astype(jnp.int8), PADDING)
    return Outputs(widened(logits).reshape(*mask.shape, -1), labels)


def cohorts_to_score(
    data: FederatedDataset, is_ranked: Callable[[], bool], largest: int | None = None
) -> Iterator[fc.ClientValues]:
    """Every client once, in order, in cohorts whose outputs take a bounded amount of memory."""
    most = max(_MOST_ROWS // max(largest or int(data.sizes.max()), 1), 1)
    if data.num_clients <= most or not is_ranked():
        yield from data._pieces()
        return
    for cohort in data._pieces():
        clients = np.asarray(cohort.ids)[np.asarray(cohort.mask)]
        for start in range(0, len(clients), most):
            yield data._cohort_at(clients[start : start + most], min(most, cohort.capacity))


def scores_of(outputs: Outputs) -> Scores:
    """Leaves out the padding of outputs whose leading axis runs over clients."""
    labels = np.asarray(outputs.labels)
    is_real = labels != PADDING
    logits = np.asarray(outputs.logits)[is_real].astype(np.float64)
    # The log odds order the examples as the probabilities do, but never round to 0 or 1.
    with np.errstate(invalid="ignore"):
        scores = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
    return Scores(scores, labels[is_real], np.nonzero(is_real)[0])


def joined_scores(parts: Sequence[Scores]) -> Scores:
    return Scores(*map(np.concatenate, zip(*parts, strict=True)))


def by_owner(ranked: Scores, count: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each owner's metrics, and whether it has both classes. They are NaN if it has not.

    Examples with equal scores pass a threshold together, as in scikit-learn.
    """
    order = np.lexsort((-ranked.scores, ranked.owners))
    scores, labels, owners = (x[order] for x in ranked)
    is_first = np.ones(len(order), bool)
    is_first[1:] = (scores[1:] != scores[:-1]) | (owners[1:] != owners[:-1])
    thresholds, owner = np.cumsum(is_first) - 1, owners[is_first]

    def counts(label: int) -> tuple[np.ndarray, ...]:
        """This class's examples at each threshold, at or above it, and of each owner."""
        here = np.bincount(thresholds, labels == label)
        totals = np.bincount(owner, here, count)
        return here, np.cumsum(here) - (np.cumsum(totals) - totals)[owner], totals

    (new_true, true, positives), (new_false, false, negatives) = counts(1), counts(0)
    has_both = (positives > 0) & (negatives > 0)
    has_nan = np.bincount(owners, np.isnan(scores), count) > 0
    divisor = np.where(has_both & ~has_nan, positives, np.nan)
    auc = np.bincount(owner, new_false * (true - new_true / 2), count) / (divisor * negatives)
    precision = np.bincount(owner, new_true * true / (true + false), count) / divisor
    return dict(zip(RANKING_METRICS, (auc, precision), strict=True)), has_both


def pooled_ranking(ranked: Scores) -> dict[str, float]:
    metrics, _ = by_owner(ranked._replace(owners=np.zeros_like(ranked.owners)), 1)
    return {name: float(values[0]) for name, values in metrics.items()}
