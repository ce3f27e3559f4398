"""Evaluating a model on a data set: pooled, by client, and after fine-tuning."""

from ._by_client import evaluate_clients
from ._client_metrics import ClientMetrics, direction
from ._matching import check_eval_data, check_training_data
from ._personalization import Personalization, evaluate_personalization
from ._pieces import Pieces
from ._pooled import evaluate, evaluator, pool, pooled_evaluation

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
]
