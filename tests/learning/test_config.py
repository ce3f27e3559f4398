"""`--config`."""

import json
import pathlib
import shutil

import pytest
from released_runs import RUNS
from table_support import TABLE, bits, call, trained, write_clinic

from fedjax_core import learning

TOML = """
data = "clinic.csv"
client-column = "site"
label_column = "outcome"
model = "linear"
rounds = 2
"""
RELEASED = pathlib.Path(__file__).parents[1] / "released/33efbc1"

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(autouse=True)
def _in_a_folder_with_the_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clinic()


def config(text):
    pathlib.Path("study.toml").write_text(text)
    return "--config", "study.toml"


def test_a_toml_file_gives_flags_and_those_beside_it_win(capsys):
    more = """
    seed = 4
    epochs = 3
    missing = "impute"
    missing_values = {"*" = [-9], age = [0, 999]}
    label_map = {ill = "yes", "*" = "no"}
    keep_columns = ["age"]
    eval_clients = true
    """
    found = trained(capsys, "--seed=0", *config(TOML + more), "--local-steps", 2)["settings"]

    assert (found["seed"], found["rounds"], found["local_steps"]) == (0, 2, 2)
    assert found["missing_values"] == {"*": ["-9"], "age": ["0", "999"]}
    assert found["label_map"] == {"ill": "yes", "*": "no"} and found["keep_columns"] == ["age"]
    assert found["eval_clients"] is True and "config" not in found


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ronuds = 3", "`ronuds` is no flag of fedjax-core train. Did you mean `rounds`?"),
        ("rounds = 0", "argument --rounds: must be"),
        ("rounds = 2.5", "argument --rounds: invalid count"),
        ("rounds = true", "`rounds` takes a number or a text"),
        ("rounds = [1, 2]", "`rounds` takes a number or a text"),
        ('algorithm = "fed_average"', "invalid choice"),
        ('tensorboard = "no"', "must be true or false"),
        ('drop_columns = ["a,b"]', "comma"),
        ('local = ["a", "--json"]', "starts with --"),
        ('config = "study.toml"', "`config` is no flag"),
        ("client-lr = 1\nclient_lr = 2", "two spellings"),
        ("rounds 3", "not valid TOML"),
        ('{"rounds": ', "not valid JSON"),
    ],
)
def test_a_mistake_is_named_with_its_file(text, words, capsys):
    status, _, error = call(capsys, "train", *config(text))

    assert status == 2 and words in error and "study.toml" in error


def test_code_that_a_file_names_is_announced(capsys):
    error = call(capsys, "train", *config(TOML + 'aggregator = "clipping(1) | absent.py:rule"'))[2]

    assert error.startswith("fedjax-core: warning: study.toml names `absent.py:rule`")


@pytest.mark.parametrize(
    "flags",
    [
        ["--hidden", 4, 3, "--local-steps", 2, "--missing-values", "age=0,-9", "--seed", 3],
        *(
            pytest.param(flags, marks=pytest.mark.slow)
            for flags in [
                ["--model", "linear_regression", "--label-map", "ill=7,*=2", "--partition", "iid"],
                ["--model", "linear", "--epsilon", 8, "--clients-per-round", 2],
                ["--model", "linear", "--epsilon", 8, "--example-clip", 1, "--local-steps", 2],
                ["--model", "linear", "--algorithm", "fed_sgd", "--system", "log_normal"],
            ]
        ),
    ],
)
def test_a_run_repeated_from_its_settings_has_the_same_bits(flags, capsys):
    first = trained(capsys, *TABLE, *flags, "--rounds", 2, "--out", "first")
    second = trained(capsys, "--config", "first/settings.json", "--out", "second")

    assert bits("first") == bits("second") and first["settings"] == second["settings"]


@pytest.mark.slow
def test_a_repeat_needs_the_secret_key_and_drops_the_defaults_of_a_replaced_choice(capsys):
    pathlib.Path("key").write_bytes(bytes(range(32)))
    key, again = ["--secret-key-file", "key"], ["--config", "first/settings.json"]
    trained(capsys, *TABLE, *key, "--rounds", 1, "--client-lr", 0.3, "--out", "first")
    assert "secret key" in call(capsys, "train", *again)[2]

    found = trained(capsys, *again, *key, "--model", "linear", "--server-optimizer", "adam")
    assert [found["settings"][x] for x in ("hidden", "server_lr", "client_lr")] == [None, 0.01, 0.3]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["train_classifier", "train_regression"])
def test_the_settings_of_the_first_release_repeat_its_run(name, capsys):
    RUNS[name](pathlib.Path("unused").resolve(), is_whole=False)  # It writes the table.
    shutil.copy(RELEASED / name / "settings.json", "old.json")
    trained(capsys, "--config", "old.json", "--out", "again")

    old, new = (learning.load_weights(x).trainable for x in (RELEASED / name, "again"))
    old, new = (x[0] if isinstance(x, list) else x for x in (old, new))
    assert new["w"].ravel().tolist() == pytest.approx(old["w"].ravel().tolist(), abs=1e-5)


@pytest.mark.slow
def test_sweep_and_compare_take_a_file_too(capsys):
    flags = *config(TOML + "seeds = 1\nclient_lr = [0.1, 0.2]"), "--client-lr", 0.5, "--json"
    runs = json.loads(call(capsys, "sweep", *flags)[1])["runs"]
    assert [run["client_lr"] for run in runs] == [0.5]

    trained(capsys, *config(TOML), "--out", "first")
    again = "--config", "first/settings.json", "--seeds", 1, "--json"
    assert json.loads(call(capsys, "sweep", *again)[1])["runs"][0]["eval/auc"] > 0
    out = call(capsys, "compare", *again, "--aggregators", "median", "--attacks", "none")[1]
    assert json.loads(out)["flags"]["rounds"] == 2
