"""Predictions for new rows of a table, from the folder of a run."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_core._util._tracebacks import user_frames

from ..data import Preprocessing
from ..data._display import listing
from ..data._load import printable_errors
from ..data._sources import TEXT_FILE_OPTIONS, Options
from ._checkpoints import Checkpoint, CheckpointFolder
from ._predictor import PREDICTOR, PREPROCESSING, Predictor

_AGAIN = "Repeat its `train` command with the same --out, which trains no finished round again."


@user_frames
def predict(
    folder: str | os.PathLike[str],
    rows: Any,
    *,
    client: int | str | None = None,
    client_column: str | None = None,
    **keywords: Any,
) -> dict[str, np.ndarray]:
    """Predicts for new rows of a table, from the folder that `fedjax-core train --out` wrote.

    It uses the latest weights, and needs neither the training data nor any source file. A user's
    own model, or one with weights by client, is in the folder as compiled code, so that folder
    must be one that you trust.

    Args:
      folder: The run's folder.
      rows: A table as for `Preprocessing.read`. Its columns are found by name.
      client: If the clients keep weights of their own, the one whose weights serve all the rows.
      client_column: Or the column that names each row's client. By default, that of the training.
      **keywords: As for `Preprocessing.read`.

    Returns:
      Columns with an entry for each row, in order. `prediction` has the name of the most likely
      class, and `probability_NAME` the probability of each. A regression has only `prediction`, or
      `prediction_0`, `prediction_1` and so on.
    """
    folder = Path(folder).expanduser()
    with printable_errors():
        predictor, checkpoint = _opened(folder)
        preprocessing = Preprocessing.load(folder / PREPROCESSING)
        x = preprocessing.read(rows, **keywords)
        owners = np.zeros(len(x), int)
        if predictor.by_client:
            if client is not None and client_column is not None:
                raise ValueError("Give `client` or `client_column`, but not both.")
            if client is not None:
                names = np.full(len(x), str(client), object)
            else:
                column = client_column or predictor.client_column
                names = _clients_in(rows, column, checkpoint, preprocessing, keywords)
            owners = _positions(names, checkpoint)
        elif client is not None or client_column is not None:
            raise ValueError(
                "This run has one model for all, so `client` and `client_column` have no effect."
            )
        if len(owners) != len(x):
            raise ValueError(f"There are {len(x):,} rows, but {len(owners):,} name a client.")
        return _columns(predictor.outputs(folder, checkpoint, x, owners), predictor.classes)


def _opened(folder: Path) -> tuple[Predictor, Checkpoint]:
    if (checkpoint := CheckpointFolder(folder).latest()) is None:
        raise FileNotFoundError(f"There is no checkpoint in {folder}. Give the --out of `train`.")
    for name in (PREPROCESSING, PREDICTOR):
        if not (folder / name).exists():
            raise FileNotFoundError(
                f"{folder} has no {name}, so new rows cannot be prepared as its training rows "
                "were. Only `fedjax-core train` on a table that is not yet scaled writes that. If "
                f"an older release made this run: {_AGAIN}"
            )
    predictor = Predictor.load(folder)
    if predictor.refusal is not None:
        raise ValueError(f"The run in {folder} cannot predict. {predictor.refusal}")
    if any(x.is_of_training and x.round >= predictor.round for x in checkpoint.header["changes"]):
        raise ValueError(f"The run in {folder} was changed, and has not finished since. {_AGAIN}")
    return predictor, checkpoint


def _ids(checkpoint: Checkpoint) -> list[str]:
    assert checkpoint.cohorts is not None
    return list(map(str, checkpoint.cohorts.ids.tolist()))


def _clients_in(
    rows: Any,
    column: str | None,
    checkpoint: Checkpoint,
    preprocessing: Preprocessing,
    keywords: dict[str, Any],
) -> np.ndarray:
    """The name of each row's client."""
    advice = (
        "The clients of this run have weights of their own. Name each row's client with "
        f"`client_column`, or that of all the rows with `client`: {listing(_ids(checkpoint), 10)}."
    )
    if column is None:
        raise ValueError(advice)
    given = {x: keywords.get(x) for x in TEXT_FILE_OPTIONS}
    ids = _ids(checkpoint)
    options = Options(keep_columns=[column], classes={column: ids}, not_missing=ids)
    try:
        table = preprocessing._new_rows(rows, options, given)
    except ValueError as error:
        raise ValueError(f"{error} {advice}") from None
    ((name, codes),) = table.columns.items()
    return np.array(table.classes[name], object)[codes]


def _positions(names: np.ndarray, checkpoint: Checkpoint) -> np.ndarray:
    """Each client's row in the run's tables. One that never trained has only initial weights."""
    state = dict(zip(checkpoint.header["state"], checkpoint.state, strict=False))
    pairs = zip(_ids(checkpoint), state["population/has_trained"], strict=True)
    trained = {name: i for i, (name, has_trained) in enumerate(pairs) if has_trained}
    if others := [repr(name) for name in dict.fromkeys(names) if name not in trained]:
        raise ValueError(
            f"Each row needs its own client's weights, but {listing(others, 10)} never trained in "
            f"this run. Those that did are {listing(list(map(repr, trained)), 10)}."
        )
    return np.array([trained[name] for name in names])


def _columns(outputs: np.ndarray, classes: list[str] | None) -> dict[str, np.ndarray]:
    if len(bad := np.flatnonzero(~np.isfinite(outputs).all(axis=1))):
        raise ValueError(
            f"The model's output is NaN or infinite for {len(bad):,} of the rows, first for row "
            f"{bad[0] + 1:,}. The run has diverged, or their values are far too large."
        )
    width = outputs.shape[1]
    if classes is None:
        names = ["prediction"] if width == 1 else [f"prediction_{i}" for i in range(width)]
        return dict(zip(names, outputs.T, strict=True))
    logits = np.pad(outputs, ((0, 0), (1, 0))) if width == 1 else outputs
    if logits.shape[1] != len(classes):
        raise ValueError(f"The model gives {width} outputs a row, for {len(classes)} classes.")
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    chances = zip(classes, (odds / odds.sum(axis=1, keepdims=True)).T, strict=True)
    chosen = np.array(classes, object)[logits.argmax(axis=1)]
    return {"prediction": chosen} | {f"probability_{name}": x for name, x in chances}
