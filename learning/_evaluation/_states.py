"""Evaluation of a process's state during a run."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._round._population import id_words, rows_for
from .._round._scoring import client_scorer
from ..data import FederatedDataset
from ._evaluate import evaluator


def state_evaluator(
    process: Any, data: FederatedDataset, train: FederatedDataset, seed: int, name: str
) -> Callable[[Any], Any]:
    """A function from a state to the pooled metrics.

    If the process is personalized, each client is scored with its own weights. The metrics then
    also have `mean_over_clients` and `worst_decile`, and count any `untrained_clients`.
    """
    if not getattr(process, "is_personalized", False):
        measure = evaluator(process.model, data, None, seed)
        return lambda state: measure(process.get_model_weights(state))
    work = process._parts.client_work
    rows = rows_for(data, id_words(train.client_ids), name) if work.keeps_weights else None
    score = client_scorer(work, data, seed=seed)

    def evaluate(state: Any) -> dict[str, Any]:
        scores = score(state)
        metrics: dict[str, Any] = scores.pooled | {
            "mean_over_clients": scores.mean_over_clients,
            "worst_decile": dict(scores.worst_decile),
        }
        if rows is not None:
            has_trained = jax.device_get(state["population"]["has_trained"])[rows]
            metrics["untrained_clients"] = np.count_nonzero(~has_trained & (data.sizes > 0))
        return metrics

    return evaluate
