import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from data_support import plain, simulated

from fedjax_core.learning import data
from fedjax_core.learning.__main__ import main
from fedjax_core.learning._commands import _data
from fedjax_core.learning.data import Preprocessing

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HERE = Path(__file__).parent
HEART = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"
# At site a, age has mean 20 and deviation 10 once filled in, and f is the most common sex.
CLINIC = """site,age,sex,outcome
a,0,f,ill
a,?,m,well
a,20,,well
a,20,f,ill
a,-9,f,ill
a,20,m,ill
a,40,m,ill
a,20,f,ill
b,1000,x,well
b,?,?,ill
"""
OPTIONS = {"client_column": "site", "label_column": "outcome", "missing_values": [-9]}
FLAGS = ["--client-column", "site", "--label-column", "outcome", "--missing-values", "-9"]
# Five of the eight are f, so that both indicators have the deviation sqrt(5 * 3) / 8.
F, M, NEITHER = (np.array(pair) / 15**0.5 for pair in ([3, -3], [-5, 5], [-5, -3]))


@pytest.fixture
def clinic(tmp_path):
    (tmp_path / "clinic.csv").write_text(CLINIC)
    return tmp_path / "clinic.csv"


@pytest.fixture
def whole(clinic):
    return data.load(clinic, keep_missing=True, **OPTIONS)


@pytest.fixture
def fitted(whole):
    return Preprocessing.fit(whole.select(["a"]))


@pytest.fixture
def new(tmp_path):
    def write(text):
        (tmp_path / "new.csv").write_text(text)
        return tmp_path / "new.csv"

    return write


def settings_of(*flags, add_flags=_data.add_data_flags):
    add_flags(parser := argparse.ArgumentParser())
    return parser.parse_args(list(map(str, flags)), argparse.Namespace(seed=0))


def assert_rows(x, expected):
    np.testing.assert_allclose(x, [[age, *sex] for age, sex in expected], atol=1e-6)


def test_only_the_training_rows_decide_what_is_fitted(fitted):
    assert fitted.columns == ("age", "sex") and fitted.feature_names == ("age", "sex=f", "sex=m")
    assert fitted.classes == {"sex": ("f", "m"), "y": ("ill", "well")}
    assert (fitted.fills, fitted.means) == ((20, 1, 0), (20, 5 / 8, 3 / 8))
    np.testing.assert_allclose(fitted.scales, [10, 15**0.5 / 8, 15**0.5 / 8])


def test_a_held_out_site_is_filled_and_scaled_by_the_others(whole, fitted):
    with pytest.warns(UserWarning, match=r"no training row had.*'sex=x' \(1\)"):
        test = fitted.apply(whole.select(["b"]))

    assert_rows(test.columns["x"], [(98, NEITHER), (0, F)])
    assert test.columns["y"].tolist() == [1, 0] and test.classes == fitted.classes
    assert test.fitted == (
        "the class lists",
        "the means and most common classes that fill in missing values",
        "the features' means and deviations",
    )


def test_a_test_file_is_matched_by_the_names_of_its_columns_and_classes(fitted, new):
    test = data.load(new("outcome,Sex,AGE,site\nwell,m,30,c\n"), **OPTIONS)

    x, y = fitted.apply(test).columns.values()

    assert_rows(x, [(1, M)])
    assert y.tolist() == [1]
    with pytest.raises(ValueError, match=r"label 'new' is not among.*`label_map`"):
        fitted.apply(data.load(new("outcome,sex,age,site\nnew,m,30,c\n"), **OPTIONS))


@pytest.mark.parametrize(
    "text",
    [
        "age,sex\n30,m\n?,f\n-9,NA\n10,f\n",
        "note;Sex;site;AGE;outcome\nq;m;z;30;?\n;f;;;\nr;;a;-9,0;new\n?;f;b;10;\n",
        "Ward 3\n\n,sex,age\n7,m,30\n\n2,f,\n5,,\n1,f,10\n\n",
    ],
)
def test_new_rows_keep_their_order_whatever_else_the_file_holds(fitted, new, text):
    assert_rows(fitted.read(new(text)), [(1, M), (0, F), (0, F), (-1, F)])


def test_a_new_row_of_empty_cells_is_a_row_but_an_empty_line_is_not(fitted, new):
    with pytest.warns(UserWarning, match="row 4, is empty"):
        assert_rows(fitted.read(new("age,sex\n30,m\n\n,\n10,f\n")), [(1, M), (0, F), (-1, F)])
    assert_rows(fitted.read(new("age,sex\n30,m\n,\n,\n"), keep_missing=False), [(1, M)])


def test_new_rows_may_be_in_memory_and_a_column_of_them_wholly_missing(fitted):
    columns = {"sex": [None, None], "age": [30, np.nan]}

    for source in (columns, pd.DataFrame(columns)):
        assert_rows(fitted.read(source), [(1, F), (0, F)])


def test_an_unseen_class_in_new_rows_is_none_of_the_classes(fitted, new):
    with pytest.warns(UserWarning, match=r"'sex=a' \(2\)"):
        assert_rows(fitted.read(new("age,sex\n20,a\n20,a\n")), [(0, NEITHER)] * 2)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("age,gender\n1,f\n", {}, "lacks 'sex', which the training data had"),
        ("age,sex\nold,f\n", {}, "row 2, column 'age', holds 'old'"),
        ("age,sex\n1,f\n,\n2,m\n", {"keep_missing": False}, "row 3, .*missing.*`keep_missing`"),
        ("1,f\n", {}, "`column_names`"),
    ],
)
def test_new_rows_that_cannot_be_prepared_are_refused(fitted, new, text, options, message):
    with pytest.raises(ValueError, match=message):
        fitted.read(new(text), **options)


def test_new_rows_may_lack_a_header_as_the_training_file_did(new):
    train = data.load(
        new("1.0,5,0\n2.0,7,1\n"), column_names=list("pqy"), label_column="y", class_columns="p"
    )
    fitted = Preprocessing.fit(train)

    for text in ("2,8,?\n", "q,p\n8,2\n"):
        assert fitted.read(new(text)).tolist() == [[-1, 1, 2]]


def test_missing_as_a_class_and_vectors_and_shapes_hold_for_new_rows():
    table = {"s": [0, 0], "v": [[0, 1], [2, 5]], "k": ["a", None], "y": [0, 1]}
    options = {"missing_as_class": "k", "shapes": {"x": (2, 2)}}
    fitted = Preprocessing.fit(data.load(table, client_column="s", label_column="y", **options))

    assert fitted.read({"k": ["?"], "v": [[3, 3]]}).tolist() == [[[2, 0], [-1, 1]]]


def test_a_column_without_a_training_value_is_left_out():
    table = {"s": [0, 0, 1], "p": [1, 3, 5], "scan": [None, None, 900], "y": [0, 1, 0]}
    whole = data.load(table, client_column="s", label_column="y", keep_missing=True)

    with pytest.warns(UserWarning, match="No training row has a value in 'scan'"):
        fitted = Preprocessing.fit(whole.select([0]))

    assert plain(fitted.apply(whole.select([1]))) == {1: {"x": [[3]], "y": [0]}}
    assert fitted.read({"p": [2]}).tolist() == [[0]]


def test_a_feature_may_be_named_y():
    table = pd.DataFrame({"x": [0, 2], "y": [10, 30], "side": ["left", "right"]})

    fitted = Preprocessing.fit(data.load(table, label_column="side"))

    assert fitted.read({"y": [40], "x": [0]}).tolist() == [[-1, 2]]
    assert fitted.classes == {"y": ("left", "right")}


def test_classes_that_were_given_are_kept_whole(clinic, whole):
    sexes = {"sex": ("x", "m", "f")}
    given = data.load(clinic, keep_missing=True, classes=sexes, **OPTIONS)

    assert Preprocessing.fit(given.select(["a"])).classes["sex"] == sexes["sex"]
    assert Preprocessing.fit(whole.select(["a"]), classes=sexes).fills == (20, 0, 0, 1)


@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_with_pandas_and_without_gaps_has_the_bits_of_standardize(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(50, 9, (60, 3)).astype("float32"), columns=list("pqr"))
    gappy = frame.mask(rng.random(frame.shape) < 0.3)
    filled = gappy.fillna(gappy.mean())
    table = data.load(gappy.assign(y=0), label_column="y", keep_missing=True)
    complete = data.load(frame.assign(k=rng.choice(list("ab"), 60), y=0), label_column="y")

    fitted = Preprocessing.fit(table)

    np.testing.assert_allclose(
        fitted.read(gappy), (filled - filled.mean()) / filled.std(ddof=0), atol=1e-5
    )
    np.testing.assert_array_equal(fitted.read(gappy), fitted.apply(table).columns["x"], strict=True)
    scaled = Preprocessing.fit(complete).apply(complete)
    assert scaled.fingerprint == data.standardize(complete, complete)[0].fingerprint


def test_rows_are_never_scaled_twice(whole, fitted):
    scaled = fitted.apply(whole.select(["a"]))

    for dataset in (scaled, data.load("digits")):
        for step in (Preprocessing.fit, fitted.apply):
            with pytest.raises(ValueError, match="not scaled since"):
                step(dataset)


def test_it_is_saved_as_the_sample_of_version_1_is(fitted, tmp_path):
    fitted.save(tmp_path / "a.json")
    sample = Preprocessing.load(HERE / "preprocessing_1.json")

    assert Preprocessing.load(tmp_path / "a.json") == fitted == sample
    assert_rows(sample.read({"age": [-9, 40], "sex": ["m", None]}), [(0, M), (2, F)])


def test_a_saved_table_remembers_how_new_rows_are_read(whole, fitted, tmp_path):
    whole.save(tmp_path / "saved")

    for folder in (tmp_path / "saved", HERE / "version_2"):
        assert Preprocessing.fit(data.load(folder).select(["a"])) == fitted


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2.*Upgrade"),
        ({"format": "other"}, "another format"),
        ({"means": [1]}, "differ in length"),
        ({"scales": [1, 0, 1]}, "out of range"),
        ({"reading": {"shell": 1}}, "damaged"),
    ],
)
def test_a_foreign_or_damaged_file_is_refused(tmp_path, change, message):
    fields = json.loads((HERE / "preprocessing_1.json").read_text())
    (tmp_path / "a.json").write_text(json.dumps(fields | change))

    with pytest.raises(ValueError, match=message):
        Preprocessing.load(tmp_path / "a.json")


def test_the_command_imputes_and_gives_what_new_rows_need(new, tmp_path):
    for split, lines in {"train": slice(1, 9), "test": slice(9, None)}.items():
        (tmp_path / split).mkdir()
        rows = CLINIC.splitlines()
        (tmp_path / split / "a.csv").write_text("\n".join([rows[0], *rows[lines]]))
    sources = ["--data", tmp_path], ["--data", tmp_path / "train", "--test-data", tmp_path / "test"]

    for source in sources:
        with pytest.warns(UserWarning, match="'sex=x'"):
            _, test, fitted = _data.load_prepared(
                settings_of(*source, *FLAGS, "--missing", "impute")
            )
        assert_rows(test.columns["x"], [(98, NEITHER), (0, F)])
    settings = settings_of("--delimiter", " ", add_flags=_data.add_new_rows_flags)
    assert_rows(fitted.read(new("sex age\nm -9\n"), **_data.new_rows_keywords(settings)), [(0, M)])


@pytest.mark.parametrize(
    ("labels", "flags", "names"),
    [
        ("-1 1", [], ("-1", "1")),
        ("0 1", [], ("0", "1")),
        ("0 3", ["--label-map", "0=well,*=ill"], ("well", "ill")),
        ("<=50K. >50K", ["--label-map", "<=50K.=<=50K"], ("<=50K", ">50K")),
    ],
)
def test_the_command_names_the_classes_as_the_table_does(new, labels, flags, names):
    path = new("v,y\n" + "".join(f"{i},{labels.split()[i % 2]}\n" for i in range(10)))

    train, _, fitted = _data.load_prepared(settings_of("--data", path, "--clients", 1, *flags))

    assert fitted.classes == {"y": names} and set(train.columns["y"]) == {0, 1}


@pytest.mark.parametrize("labels", [("hi.", "lo"), ("1", "0")])
def test_test_labels_in_another_spelling_are_refused_until_they_are_mapped(tmp_path, labels):
    (tmp_path / "train.csv").write_text("v,y\n1,hi\n2,lo\n3,hi\n")
    (tmp_path / "test.csv").write_text("v,y\n1,{}\n2,{}\n".format(*labels))
    flags = ["--data", tmp_path, "--clients", 1]

    with (
        pytest.raises(ValueError, match=f"labels .*'{labels[0]}'.*--label-map"),
        warnings.catch_warnings(action="ignore"),
    ):
        _data.load_data(settings_of(*flags))
    _, test = _data.load_data(settings_of(*flags, "--label-map", "{}=hi,{}=lo".format(*labels)))
    assert test.columns["y"].tolist() == [0, 1]


def test_errors_and_warnings_name_the_flag_that_imputes(clinic, capsys):
    warnings.simplefilter("default")
    assert main(["inspect", str(clinic), *FLAGS]) == 1
    assert main(["inspect", str(clinic), *FLAGS, "--missing", "drop"]) == 0

    error, warning = capsys.readouterr().err.splitlines()
    assert "--missing impute" in error and "--missing impute" in warning
    assert "Left out 4 of the 10 rows" in warning


def test_a_run_that_resumes_keeps_the_classes_that_shaped_its_model(tmp_path):
    (tmp_path / "train.csv").write_text("k,y\na,0\nb,1\n")
    (tmp_path / "test.csv").write_text("k,y\nc,0\n")
    settings = settings_of("--data", tmp_path, "--clients", 1)
    assert _data.load_data(settings)[0].feature_names == ("k=a", "k=b", "k=c")
    with pytest.warns(UserWarning, match="'k=c'"):
        assert _data.load_prepared(settings)[0].feature_names == ("k=a", "k=b")
    (out := tmp_path / ".run").mkdir()
    (out / "checkpoint-00000001.fc").touch()
    settings.out = out

    for _ in range(2):  # The first release saved no preprocessing.
        train, _, fitted = _data.load_prepared(settings)
        fitted.save(out / _data.PREPROCESSING)
        assert train.feature_names == ("k=a", "k=b", "k=c")


@pytest.mark.parametrize("is_combined", [False, True])
def test_every_row_of_the_heart_disease_table_is_used(shared, tmp_path, is_combined):
    flags = ["--data", shared / "heart-disease", "--column-names", HEART]
    if is_combined:
        files = sorted((shared / "heart-disease").glob("*.data"))
        rows = [f"{file.stem},{row}" for file in files for row in file.read_text().split()]
        (tmp_path / "all.csv").write_text("\n".join([f"site,{HEART}", *rows]))
        flags = ["--data", tmp_path / "all.csv", "--client-column", "site"]

    call = simulated(
        *flags, "--label-column", "num", "--label-map", "0=no,*=yes", "--missing", "impute"
    )

    train, test = call.args[1], call.kwargs["eval_data"]
    assert (train.sizes + test.sizes).tolist() == [303, 294, 123, 200]
    assert train.columns["y"].sum() + test.columns["y"].sum() == 509
    np.testing.assert_allclose(train.columns["x"].std(axis=0), np.ones(13), rtol=1e-4)


def fitted_on(values):
    table = {"site": [0, 0], "v": values, "y": [0, 1]}
    train = data.load(table, client_column="site", label_column="y", keep_missing=True)
    return data.Preprocessing.fit(train)


def test_among_new_rows_of_one_column_an_empty_line_is_a_row(new):
    with pytest.warns(UserWarning, match="row 3, is empty"):
        assert fitted_on([1, 3]).read(new("v\n1\n\n3\n\n")).tolist() == [[-1], [0], [1]]


def test_new_rows_in_numbered_parts_keep_their_order(tmp_path):
    for i in range(11):
        (tmp_path / f"part.{i}.csv").write_text(f"v\n{i}\n")

    assert fitted_on([-1, 1]).read(tmp_path).ravel().tolist() == list(range(11))


@pytest.mark.parametrize("names", [["False", "True"], ["FALSE", "TRUE"]])
def test_the_booleans_of_new_rows_are_the_classes_that_a_file_spelled(names):
    assert fitted_on(names).read({"v": [True, False]}).tolist() == [[-1, 1], [1, -1]]


@pytest.mark.parametrize(
    "change", [{"shape": [1e999]}, {"shape": [-1, -2]}, {"feature_names": ["v=a", "v=a"]}]
)
def test_a_file_with_an_impossible_shape_or_a_repeated_feature_is_damaged(tmp_path, change):
    fitted_on(["a", "b"]).save(path := tmp_path / "p.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))

    with pytest.raises(ValueError, match="is damaged"):
        data.Preprocessing.load(path)
