import json
import re

import numpy as np
import pytest
from data_support import plain, simulated

from fedjax_core.learning import data
from fedjax_core.learning.__main__ import main

TABLE = ["--client-column", "site", "--label-column", "outcome"]


def loaded(*arguments):
    call = simulated(*arguments)
    return call.args[1], call.kwargs["eval_data"]


def call(capsys, *arguments):
    return main(list(map(str, arguments))), *capsys.readouterr()


@pytest.fixture
def clinic(tmp_path):
    """The outcome follows a feature so large and narrow that only standardising reveals it."""
    rng = np.random.default_rng(0)
    rows = [
        f"{i % 4:03},{10_000 + v:.2f},{'ill' if v > 0 else 'well'}"
        for i, v in enumerate(rng.normal(size=200))
    ]
    (tmp_path / "clinic.csv").write_text("\n".join(["site,count,outcome", *rows]))
    return tmp_path / "clinic.csv"


@pytest.mark.slow
def test_a_table_trains_from_one_command(clinic, capsys):
    quick = ["--model", "linear", "--rounds", 10, "--client-lr", 1, "--json"]

    status, out, _ = call(capsys, "train", "--data", clinic, *TABLE, *quick)

    result = json.loads(out)
    assert status == 0 and result["eval"]["accuracy"] > 0.9 and result["eval"]["num_examples"] == 40


def test_the_default_is_the_dirichlet_partition_of_the_digits():
    train, test = loaded()

    assert (
        train.fingerprint
        == data.partition_dirichlet(data.load("digits"), 50, alpha=0.5).fingerprint
    )
    assert test.num_examples == 355 and train.fitted == ()


def test_a_table_keeps_its_clients_and_is_scaled_by_its_training_part(clinic):
    train, test = loaded("--data", clinic, *TABLE)

    assert train.client_ids.tolist() == ["000", "001", "002", "003"]
    assert (train.sizes.tolist(), test.sizes.tolist()) == ([40] * 4, [10] * 4)
    x = train.columns["x"]
    np.testing.assert_allclose([x.mean(), x.std()], [0, 1], atol=1e-5)


@pytest.mark.parametrize("kind", ["iid", "dirichlet", "shards", "labels", "lognormal"])
def test_a_partition_replaces_the_clients_when_asked_for(clinic, kind):
    train, _ = loaded("--data", clinic, *TABLE, "--partition", kind, "--clients", 7)

    assert (train.num_clients, train.num_examples) == (7, 160)


def test_a_test_file_is_numbered_ordered_and_scaled_as_the_training_file(tmp_path):
    (tmp_path / "a.csv").write_text("site,p,q,outcome\ns,0,0,ill\ns,2,20,well")
    (tmp_path / "b.csv").write_text("Outcome,Q,P,site\nwell,40,2,s")

    _, test = loaded("--data", tmp_path / "a.csv", "--test-data", tmp_path / "b.csv", *TABLE)

    assert plain(test) == {"s": {"x": [[1, 3]], "y": [1]}}


def test_one_play_may_be_the_test_data_of_another(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"A:\n{name}\n\nB:\nho\n\nA:\nhi\n")

    _, test = loaded("--data", tmp_path / "a.txt", "--test-data", tmp_path / "b.txt")

    assert test.fingerprint == data.load(tmp_path / "b.txt").fingerprint


def test_whole_targets_of_a_regression_stay_as_they_are(tmp_path):
    (tmp_path / "a.csv").write_text("v,y\n" + "1,500\n2,900\n" * 5)

    train, _ = loaded("--data", tmp_path / "a.csv", "--clients", 2, "--model", "linear_regression")

    assert set(train.columns["y"]) == {500, 900} and train.sizes.tolist() == [4, 4]


def test_a_file_named_test_is_never_its_own_test_set(clinic):
    train, test = loaded("--data", clinic.rename(clinic.with_name("test.csv")), *TABLE)

    assert (train.num_examples, test.num_examples) == (160, 40)


def test_labels_of_minus_one_and_one_become_classes_and_lone_examples_are_held_out(tmp_path):
    rows = [f"{i},{i},{i % 2 * 2 - 1}" for i in range(10)]
    (tmp_path / "a.csv").write_text("\n".join(["site,v,outcome", *rows]))

    train, test = loaded("--data", tmp_path / "a.csv", *TABLE)

    assert (len(train), len(test)) == (8, 2)
    assert all(rows["y"] == [int(id) % 2] for id, rows in (plain(train) | plain(test)).items())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--client-column", "site"], "--label-column which of"),
        ([*TABLE, "--clients", 9], "has 4 of its own.*--partition"),
        ([*TABLE, "--client-column", "sight"], "--client-column names 'sight'.*mean 'site'"),
        ([*TABLE, "--test-split", "test"], "no split 'test'"),
        ([*TABLE, "--test-split", "train"], "is the training split"),
    ],
)
def test_errors_name_flags(clinic, flags, message, capsys):
    assert re.search(message, call(capsys, "train", "--data", clinic, *flags)[2])


@pytest.mark.parametrize(
    ("labels", "flags", "fitted"),
    [
        ("ab", [], ["the class lists"]),
        ("01", [], ["the number of classes"]),
        ("24", [], ["the class lists", "the number of classes"]),
        ("24", ["--model", "linear_regression"], ["the default learning rate"]),
        ("24", ["--model", "linear_regression", "--client-lr", 0.1], []),
    ],
)
def test_the_training_set_knows_all_that_the_command_took_from_it(tmp_path, labels, flags, fitted):
    (tmp_path / "a.csv").write_text("v,y\n" + f"1,{labels[0]}\n2,{labels[1]}\n" * 5)

    train, _ = loaded("--data", tmp_path / "a.csv", "--clients", 2, *flags)

    assert set(train.fitted) == {"the features' means and deviations", *fitted}


@pytest.mark.slow
def test_no_control_code_in_a_file_or_its_name_reaches_the_terminal(tmp_path, capsys):
    path = tmp_path / "\x1b[2J.csv"
    rows = [f"s\x1b[1m{i % 2},{i},{('ill', 'Ill')[i % 2]}\x1b]0;t\x07" for i in range(10)]
    path.write_text("\n".join(["site,a\x9b31m,y", *rows]), "utf-8")
    train = ["train", "--data", path, "--client-column", "site", "--model", "linear", "--rounds", 1]

    for arguments in (
        ["inspect", path],
        ["inspect", path, "--split", "x"],
        [*train, "--eval-clients"],
    ):
        text = "".join(call(capsys, *arguments)[1:])
        assert r"\x1b" in text and re.sub("[\r\n]", "", text).isprintable()
    with pytest.raises(SystemExit):
        main(["inspect", "a.csv", str(path)])
    assert r"\x1b[2J" in capsys.readouterr().err


def test_inspect_reports_counts_columns_sizes_and_skew(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("site,v,outcome\na,1,ill\nb,2,ill\nb,3,well\nb,4.5,well")

    report = json.loads(call(capsys, "inspect", tmp_path / "a.csv", *TABLE, "--json")[1])

    assert (report["num_clients"], report["num_examples"]) == (2, 4)
    assert report["columns"] == {"v": "float32", "outcome": "int32"}
    assert [report["sizes"][name] for name in ("min", "median", "max", "std")] == [1, 2, 3, 1]
    assert report["labels"]["counts"] == {"ill": 2, "well": 2}
    assert report["labels"]["skew"] == pytest.approx((1 / 2 + 1 / 6) / 2)
    assert "Clients     20\n" in call(capsys, "inspect", "digits", "--clients", 20)[1]


def test_inspect_fails_in_one_line(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("v,w\n1,2\n3,\n")

    status, out, error = call(capsys, "inspect", tmp_path / "a.csv")

    assert (status, out, len(error.splitlines())) == (1, "", 1)
    assert "row 3, column 'w'" in error and "--drop-missing" in error
