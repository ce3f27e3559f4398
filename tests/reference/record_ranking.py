"""Writes ranking.json with scikit-learn's answers. Run it where scikit-learn is installed."""

import json
import pathlib

import numpy as np
import sklearn
from sklearn.metrics import average_precision_score, roc_auc_score

random = np.random.RandomState(0)
sites = np.repeat(["few", "ill", "large", "tied", "well"], [2, 5, 150, 40, 3])
labels = (random.rand(len(sites)) < 0.4).astype(int)
labels[:2], labels[sites == "ill"], labels[sites == "well"] = [0, 1], 1, 0
# Whole numbers give ties, and so large a scale rounds most probabilities to 0 or 1.
scores = 40 * np.round(2 * random.randn(len(sites)) + 2 * labels)
scores[sites == "tied"] = 40
answers = {
    name: {
        "auc": roc_auc_score(labels[rows], scores[rows]),
        "average_precision": average_precision_score(labels[rows], scores[rows]),
    }
    for name, rows in [
        ("pooled", sites != ""),
        *((x, sites == x) for x in ("few", "large", "tied")),
    ]
}
columns = {"sites": sites.tolist(), "labels": labels.tolist(), "scores": scores.tolist()}
content = {"scikit-learn": sklearn.__version__, "answers": answers, **columns}
pathlib.Path(__file__).with_name("ranking.json").write_text(json.dumps(content) + "\n")
