"""Evaluating a model on a data set: pooled, by client, and after fine-tuning."""

from .._scores._client_metrics import ClientMetrics, direction
from ._data_checks import check_eval_data, check_training_data
from ._evaluate import Pieces, evaluate, evaluate_clients, evaluator, pool, pooled_evaluation
from ._personalization import Personalization, evaluate_personalization
from ._states import state_evaluator

__all__ = [
    "ClientMetrics",
    "Personalization",
    "Pieces",
    "check_eval_data",
    "check_training_data",
    "direction",
    "evaluate",
    "evaluate_clients",
    "evaluate_personalization",
    "evaluator",
    "pool",
    "pooled_evaluation",
    "state_evaluator",
]
