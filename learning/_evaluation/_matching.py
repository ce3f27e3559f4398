"""Whether evaluation data means what the training data means."""

import itertools

from fedjax_core._util._checks import check_instance

from ..data import FederatedDataset


def check_eval_data(train: FederatedDataset, eval_data: FederatedDataset) -> None:
    """Compares the classes and the features that both data sets have names for."""
    check_instance("eval_data", eval_data, FederatedDataset)
    for column, names in train.classes.items():
        if (others := eval_data.classes.get(column, names)) != names:
            raise ValueError(
                f"The classes of `{column}` are {names!r:.200} in `train`, but {others!r:.200} in "
                "`eval_data`, so their numbers mean other things. Load `eval_data` with "
                "classes=train.classes."
            )
    if train.feature_names and eval_data.feature_names:
        pairs = itertools.zip_longest(train.feature_names, eval_data.feature_names)
        for i, (name, other) in enumerate(pairs):
            if name != other:
                raise ValueError(
                    f"Feature {i} is {name!r} in `train`, but {other!r} in `eval_data`. Give both "
                    "tables the same columns in the same order."
                )
