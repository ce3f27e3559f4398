"""Direct NumPy versions of the rules that ByzFL lacks, as baselines for robust_speed.py.

Each takes a float32 matrix with a row for each client, and uses BLAS wherever it can.
"""

import numpy as np

RNG = np.random.default_rng(0)


def row_norms(rows):
    return np.linalg.norm(rows, axis=1)


def cosines(rows):
    units = rows / row_norms(rows)[:, None]
    return units @ units.T


def fl_trust(updates, root):
    norms, root_norm = row_norms(updates), np.linalg.norm(root)
    trust = np.maximum(updates @ root / (norms * root_norm), 0)
    return (trust * root_norm / norms / trust.sum()) @ updates


def fools_gold(updates, histories):
    histories += updates
    similar = cosines(histories) - np.eye(len(updates), dtype=np.float32)
    highest = similar.max(axis=1)
    similar *= np.minimum(highest[:, None] / highest, 1)
    novelty = np.clip(1 - similar.max(axis=1), 0, 1)
    novelty = np.minimum(novelty / novelty.max(), 0.99)
    weights = np.clip(np.log(novelty / (1 - novelty)) + 0.5, 0, 1)
    return weights @ updates / len(updates)


def dnc(updates, f):
    sample = updates[:, np.sort(RNG.choice(updates.shape[1], 10_000, replace=False))]
    sample -= sample.mean(axis=0)
    direction = np.linalg.svd(sample, full_matrices=False)[2][0]
    return updates[np.argsort(np.square(sample @ direction))[: len(updates) - f]].mean(axis=0)


def flame(updates, model):
    linked = 1 - cosines(model - updates)
    for i in range(len(updates)):
        linked = np.minimum(linked, np.maximum(linked[i], linked[i][:, None]))
    reaches = np.sort(linked, axis=1)[:, len(updates) // 2]
    admitted = linked[reaches.argmin()] <= reaches.min()
    norms = row_norms(updates)
    bound = np.median(norms)
    weights = np.minimum(bound / norms, 1) * admitted / np.float32(admitted.sum())
    return weights @ updates + 0.001 * bound * RNG.standard_normal(len(model), np.float32)
