"""`predict`, against the run's weights applied by hand."""

import json
import pathlib
import shutil

import numpy as np
import pytest
from released_runs import RUNS
from table_support import TABLE, call, predicted, trained, write_clinic

import fedjax_core as fc
from fedjax_core import learning

NEW = "note,sex,site,age\nx,m,c,25\ny,f,a,70\nz,f,c,48\n"
LINEAR = [*TABLE, "--model", "linear", "--rounds", 3, "--out", "run"]
RELEASED = pathlib.Path(__file__).parents[1] / "released"

pytestmark = [
    pytest.mark.usefixtures("one_device"),
    pytest.mark.filterwarnings("default:.*compiled code", "default:Resuming"),
]


@pytest.fixture(autouse=True)
def _in_a_folder_with_the_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clinic()


def scaled(folder):
    """The rows of `NEW`, as age, sex=f and sex=m."""
    kept = json.loads(pathlib.Path(folder, "preprocessing.json").read_text())
    assert 40 < kept["means"][0] < 60
    return (np.array([[25, 0, 1], [70, 1, 0], [48, 1, 0]]) - kept["means"]) / kept["scales"]


def softmax(logits):
    odds = np.exp(np.asarray(logits, float))
    return odds / odds.sum(axis=1, keepdims=True)


def logits_by_hand(folder, clients):
    """Of `NEW` after three rounds of a linear model, whose bias may stay on the clients."""
    saved = fc.load(folder / "checkpoint-00000003.fc")
    state = dict(zip(json.loads(saved["header"].tobytes())["state"], saved["state"], strict=True))
    own = [x[clients] for path, x in state.items() if path.startswith("client_work/clients")]
    (biases,) = own or [state["model_weights/trainable/0/b"]]
    return scaled(folder) @ state["model_weights/trainable/0/w"] + biases


def probabilities(rows):
    return [[float(x) for name, x in row.items() if name != "prediction"] for row in rows]


def test_a_moved_folder_predicts_class_names_that_are_safe_in_a_spreadsheet(capsys):
    write_clinic(["=1+1", "a;@b", "-1"])
    trained(capsys, *LINEAR, "--class-columns", "outcome", "--rounds", 40)
    pathlib.Path("run").rename("moved")
    pathlib.Path("clinic.csv").unlink()
    rows, error = predicted(capsys, "moved", NEW)

    (layer,) = learning.load_weights("moved").trainable
    expected = softmax(scaled("moved") @ layer["w"] + layer["b"])
    assert list(rows[0])[1:] == ["probability_-1", "probability_=1+1", "probability_a;'@b"]
    np.testing.assert_allclose(probabilities(rows), expected, atol=1e-6)
    assert [row["prediction"] for row in rows[:2]] == ["'=1+1", "-1"] and not error
    columns = learning.predict("moved", {"age": [25, 70], "sex": ["m", "f"]})
    assert columns["prediction"].tolist() == ["=1+1", "-1"]

    for text, words in [("age\n3\n", "sex"), ("age,sex\n?,m\n", "--missing impute")]:
        pathlib.Path("new.csv").write_text(text)
        status, out, error = call(capsys, "predict", "moved", "new.csv")
        assert (status, out) == (1, "") and words in error
    assert "no checkpoint" in call(capsys, "predict", "absent", "new.csv")[2]
    assert (
        "one model"
        in call(capsys, "predict", "moved", "new.csv", "--client", "a", "--missing", "impute")[2]
    )


@pytest.mark.parametrize("model", ["logistic_regression", "linear_regression"])
def test_one_output_is_a_logit_or_a_number(model, capsys):
    write_clinic([2, 40])
    trained(capsys, *LINEAR, "--model", model)
    rows, _ = predicted(capsys, "run", NEW)

    weights = learning.load_weights("run").trainable
    outputs = scaled("run") @ weights["w"] + weights["b"]
    if model == "linear_regression":
        assert [list(row) for row in rows] == [["prediction"]] * 3
        np.testing.assert_allclose([float(x["prediction"]) for x in rows], outputs, atol=1e-4)
    else:
        chances = [float(row["probability_40"]) for row in rows]
        np.testing.assert_allclose(chances, 1 / (1 + np.exp(-outputs)), atol=1e-6)
        assert [row["prediction"] for row in rows[:2]] == ["2", "40"]


def test_each_row_gets_the_weights_of_its_own_client(capsys):
    trained(capsys, *LINEAR, "--local", "0/b")
    rows, _ = predicted(capsys, "run", NEW)

    own, of_b = (softmax(logits_by_hand(pathlib.Path("run"), x)) for x in ([2, 0, 2], [1, 1, 1]))
    assert np.abs(own - of_b).min() > 1e-4
    np.testing.assert_allclose(probabilities(rows), own, atol=1e-6)
    rows, _ = predicted(capsys, "run", NEW, "--client", "b")
    np.testing.assert_allclose(probabilities(rows), of_b, atol=1e-6)

    for text, words in [("age,sex\n3,m\n", "--client"), ("age,sex,site\n3,m,d\n", "'d' never")]:
        pathlib.Path("new.csv").write_text(text)
        status, out, error = call(capsys, "predict", "run", "new.csv")
        assert (status, out) == (1, "") and words in error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--algorithm", "ditto", "--rounds", 1, "--clients-per-round", 1], "never trained"),
        (["--algorithm", "fed_recon", "--local", "0/b"], "labelled examples"),
    ],
)
def test_a_client_without_weights_of_its_own_is_refused(flags, words, capsys):
    trained(capsys, *LINEAR, *flags)
    pathlib.Path("new.csv").write_text(NEW)
    status, out, error = call(capsys, "predict", "run", "new.csv")

    assert (status, out) == (1, "") and words in error


FLAX = """
from flax import linen, nnx

def make(train):
    return nnx.Linear(len(train.feature_names), len(train.classes["y"]), rngs=nnx.Rngs(0))

one_output = linen.Dense(1)
"""


def test_a_flax_module_predicts_without_its_file_or_its_data(capsys):
    pathlib.Path("net.py").write_text(FLAX)
    assert trained(capsys, *LINEAR, "--model", "net.py:make")["eval"]["auc"] > 0
    pathlib.Path("clinic.csv").unlink()
    pathlib.Path("net.py").write_text("raise SystemExit(9)")
    rows, error = predicted(capsys, "run", NEW + "z,f,c,48\n" * 40)

    weights = learning.load_weights("run").trainable
    expected = softmax(scaled("run") @ weights["kernel"] + weights["bias"])
    np.testing.assert_allclose(probabilities(rows), expected[[0, 1] + [2] * 41], atol=1e-6)
    assert "compiled code" in error


@pytest.mark.slow
def test_whole_numbers_stay_numbers_for_a_regression_of_ones_own(capsys):
    write_clinic([10, 20, 70])
    pathlib.Path("net.py").write_text(FLAX)
    flags = [*LINEAR, "--model", "net.py:one_output"]
    assert "add --regression" in call(capsys, "train", *flags)[2]
    trained(capsys, *flags, "--regression", "--rounds", 20)
    rows, _ = predicted(capsys, "run", NEW)

    assert float(rows[0]["prediction"]) < 25 and float(rows[1]["prediction"]) > 40


@pytest.mark.slow
def test_a_folder_of_the_first_release_is_refused_until_its_command_is_repeated(capsys):
    folder = shutil.copytree(RELEASED / "33efbc1/train_classifier", pathlib.Path("old").resolve())
    pathlib.Path("new.csv").write_text("a,b,c\n0,0,0\n")
    status, out, error = call(capsys, "predict", folder, "new.csv")
    assert (status, out) == (1, "") and "older release" in error

    RUNS["train_classifier"](folder, is_whole=False)
    assert len(predicted(capsys, folder, "a,b,c\n0,0,0\n")[0]) == 1


@pytest.mark.slow
def test_files_that_miss_a_change_of_the_data_are_refused(capsys):
    trained(capsys, *LINEAR)
    before = pathlib.Path("run/predictor.json").read_bytes()
    write_clinic(rows=60)
    trained(capsys, *LINEAR, "--rounds", 5, "--allow-changes")
    assert len(predicted(capsys, "run", NEW)[0]) == 3

    pathlib.Path("run/predictor.json").write_bytes(before)  # As a kill would have left it.
    assert "has not finished" in call(capsys, "predict", "run", "new.csv")[2]


@pytest.mark.parametrize("name", ["built_in", "by_client"])
def test_a_stored_folder_of_version_1_predicts(name, capsys):
    folder = pathlib.Path(__file__).parent / "predictor_1" / name
    rows, _ = predicted(capsys, folder, NEW)

    logits = logits_by_hand(folder, [2, 0, 2])
    np.testing.assert_allclose(probabilities(rows), softmax(logits), atol=1e-6)
