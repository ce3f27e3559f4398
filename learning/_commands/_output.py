"""What `train` prints."""

import argparse
from typing import Any

import jax

from .._evaluation import ClientMetrics
from .._runs import Run
from .._runs._records import strict_json
from ._by_client import as_json, as_text
from ._out_folder import recorded


def report(
    outcome: Run, by_client: dict[str, ClientMetrics], settings: argparse.Namespace, seconds: float
) -> None:
    last = outcome.history[-1]
    result = {
        "rounds": last["round"],
        "seconds": round(seconds, 3),
        "eval": last["eval"],
        "train": last["train"],
        "devices": jax.device_count(),
        "settings": recorded(settings),
    }
    if outcome.privacy is not None:
        result.update(epsilon=last["epsilon"], delta=settings.delta, privacy=outcome.privacy)
    if settings.json:
        print(strict_json(result | as_json(by_client)))
    else:
        print(_summary(result) + as_text(by_client))


def _summary(result: dict[str, Any]) -> str:
    test = result["eval"]
    accuracy = f"accuracy {test['accuracy']:.2%} and " if "accuracy" in test else ""
    line = (
        f"Test {accuracy}loss {test['loss']:.4f} on {test['num_examples']} examples, after "
        f"{result['rounds']} rounds in {result['seconds']:.1f} s."
    )
    return f"{line}\n{result['privacy']}" if "privacy" in result else line
