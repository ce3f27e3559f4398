"""A small table of three sites, and the command line, for the tests of commands on tables."""

import csv
import io
import json
import pathlib

import jax
import numpy as np

from fedjax_core import learning
from fedjax_core.learning.__main__ import main

TABLE = ["--data", "clinic.csv", "--client-column", "site", "--label-column", "outcome"]


def write_clinic(labels=("ill", "well"), rows=90):
    """Ages are far from mean 0 and deviation 1, so unscaled rows would show."""
    random = np.random.RandomState(0)
    age = random.randint(20, 80, rows)
    kind = np.clip(
        (age + random.randint(-25, 25, rows) - 20) * len(labels) // 60, 0, len(labels) - 1
    )
    with open("clinic.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["site", "age", "sex", "outcome"])
        writer.writerows(["abc"[i % 3], age[i], "fm"[i % 2], labels[kind[i]]] for i in range(rows))


def call(capsys, *arguments):
    try:
        status = main([str(argument) for argument in arguments])
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def trained(capsys, *flags):
    """The JSON result of `train`, which must succeed."""
    status, out, error = call(capsys, "train", "--json", *flags)
    assert status == 0, error
    return json.loads(out)


def predicted(capsys, folder, text, *flags):
    """The rows that `predict` prints for a file with this text, and its standard error."""
    pathlib.Path("new.csv").write_text(text)
    status, out, error = call(capsys, "predict", folder, "new.csv", *flags)
    assert status == 0, error
    return list(csv.DictReader(io.StringIO(out))), error


def bits(folder):
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(learning.load_weights(folder))]
