"""A PyTorch module on the command line, with no script."""

import pathlib

import numpy as np
import pytest
import torch
from table_support import TABLE, bits, predicted, trained, write_clinic

from fedjax_core import learning

NET = """
from torch import nn

def make(train):
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2))

one_logit = nn.Linear(3, 1)
"""


@pytest.mark.usefixtures("one_device")
@pytest.mark.filterwarnings("default:.*compiled code")
@pytest.mark.parametrize("name", ["make", "one_logit"])
def test_a_module_trains_repeats_and_predicts_as_pytorch_does(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_clinic()
    pathlib.Path("net.py").write_text(NET)
    trained(capsys, *TABLE, "--model", f"net.py:{name}", "--rounds", 2, "--out", "run")
    trained(capsys, "--config", "run/settings.json", "--out", "again")
    assert bits("run") == bits("again")
    pathlib.Path("net.py").unlink()
    rows, _ = predicted(capsys, "run", "sex,age\nm,25\nf,70\n")

    nn, weights = torch.nn, learning.load_weights("run")
    module = nn.Linear(3, 1)
    if name == "make":
        module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    arrays = {**weights.trainable, **dict(weights.non_trainable)}
    module.load_state_dict({key: torch.tensor(np.array(x)) for key, x in arrays.items()})
    x = learning.data.Preprocessing.load("run/preprocessing.json").read("new.csv")
    logits = module.eval()(torch.tensor(np.array(x))).detach()
    expected = logits.softmax(1)[:, 1] if name == "make" else logits.sigmoid()[:, 0]
    np.testing.assert_allclose(
        [float(row["probability_well"]) for row in rows], expected, atol=1e-5
    )
