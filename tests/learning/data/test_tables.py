import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_support import plain

from fedjax_core.learning.data import load, standardize

CLEAN = "site,age,dose,outcome\n7,50,1.5,well\n007,61,-0.25,ill\n7,42,3,ill\n"
EXPECTED = {
    "007": {"x": [[61, -0.25]], "y": [0]},
    "7": {"x": [[50, 1.5], [42, 3]], "y": [1, 0]},
}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture
def read(tmp_path):
    def read(text, name="clinic.csv", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return load(
            tmp_path / name, **{"client_column": "site", "label_column": "outcome"} | options
        )

    return read


@pytest.fixture
def small_blocks(monkeypatch):
    for name, value in {"_BLOCK_CHARACTERS": 16, "_SAMPLE_CHARACTERS": 60}.items():
        monkeypatch.setattr(f"fedjax_core.learning.data._csv.{name}", value)


VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("-0.25", '"-0,25"'),
    "header": " Site , AGE,Dose ,OutCome\n" + BODY,
    "padded cells": CLEAN.replace(",", " , "),
    "padded quotes": CLEAN.replace("well", ' "well" '),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n,,,\n,\n"),
    "title": "Clinic export\n\n" + CLEAN,
    "title with commas": "Made on Monday, 3 May, by Jo\n" + CLEAN,
    "padded title": "sep=;\nStudy 1,5;;;\n;;;\n" + GERMAN,
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "row numbers": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.split())),
    "spelled numbers": CLEAN.replace("1.5", "+15E-1").replace("-0.25", "\u2212.25"),
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_a_table_as_people_save_it_gives_the_clean_result(read, text):
    data = read(text)

    assert plain(data) == EXPECTED and data.classes == {"y": ("ill", "well")}


@pytest.mark.parametrize(
    ("text", "message", "fix"),
    [
        (BODY, "row 1, holds '7'.*`column_names`", {"column_names": HEADER.split(",")}),
        (CLEAN.encode("utf-16"), "not UTF-8.*`encoding`", {"encoding": "utf-16"}),
        (CLEAN.encode("utf-16-le"), "not UTF-8.*`encoding`", {"encoding": "utf-16-le"}),
        (f"Café\n{CLEAN}".encode("cp1252"), "not UTF-8.*`encoding`", {"encoding": "cp1252"}),
        (CLEAN.replace(",", " "), "`client_column` names 'site'.*`delimiter`", {"delimiter": " "}),
        (
            CLEAN + "9,?,1,ill\n",
            r"row 5, column 'age'.*missing.*'\?'.*`drop_missing`",
            {"drop_missing": True},
        ),
    ],
)
def test_a_message_names_the_option_that_then_gives_the_clean_result(read, text, message, fix):
    with pytest.raises(ValueError, match=message):
        read(text)
    assert plain(read(text, **fix)) == EXPECTED


def test_a_mark_that_may_separate_thousands_is_not_guessed(read):
    text = "site;n;outcome\na;1.234;0\na;5;1\n"

    with pytest.raises(ValueError, match=r"row 2, column 'n', holds '1\.234'.*`decimal`"):
        read(text)
    assert read(text, decimal=".").columns["x"][0] == np.float32(1.234)
    with pytest.raises(ValueError, match=r"row 5, column 'dose', holds '1\.234'"):
        read(GERMAN + "7;1;1.234;ill\n")


@pytest.mark.parametrize("blocks", [None, "small_blocks"])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        *((f"7,{cell},1,ill", "column 'age', has a missing value") for cell in ("", "NA", "nan")),
        ("7,1,1,", "column 'outcome', has a missing value"),
        (" ,1,1,ill", "column 'site', has a missing value"),
        *((f"7,{c},1,ill", f"column 'age', holds '{c}'") for c in ("old", "5%", "inf", "0x1F")),
        ('7,"1,234",1,ill', "column 'age', holds '1,234'.*`decimal`"),
        ("7,1,1e39,ill", "column 'dose', is infinite, or too large for float32"),
        ("7,1,1", "has 3 cells, but there are 4"),
        ("7,1,1,5,ill", "has 5 cells"),
        ('7,1,1,"ill', "has a stray or unclosed quote"),
    ],
)
def test_a_bad_cell_names_its_file_row_and_column(read, request, blocks, row, message):
    blocks and request.getfixturevalue(blocks)

    with pytest.raises(ValueError, match=rf"clinic\.csv, row 10, {message}"):
        read(f'Title\n{CLEAN}\n,,,\n7,1,1,"two\nlines"\n{row}\n7,1,1,ill\n')


def test_blocks_change_nothing_even_where_later_rows_need_a_wider_type(read, small_blocks):
    rows = [f'{i % 3},{i},{i},"c\n{9 - i}"' for i in range(9)] + ['0,0.5,9007199254740993,"c\n0"']

    data = read("\n".join([HEADER, *rows]), label_column=None)

    assert plain(data)["0"] == {
        "age": [0, 3, 6, 0.5],
        "dose": [0, 3, 6, 2**53 + 1],
        "outcome": [9, 6, 3, 0],
    }


def test_text_features_are_one_hot_and_ids_are_not_features(read):
    data = read("site,sex,zip,outcome\na,m,02,1.0\na,f,10,0.0\n", class_columns=["zip"])

    assert data.feature_names == ("sex=f", "sex=m", "zip=02", "zip=10")
    assert plain(data) == {"a": {"x": [[0, 1, 1, 0], [1, 0, 0, 1]], "y": [1, 0]}}
    assert data.columns["y"].dtype == np.int32
    with pytest.raises(ValueError, match=r"'name' .* has 30 different texts.*`drop_columns`"):
        read("site,name,outcome\n" + "".join(f"a,p{i},0\n" for i in range(30)))


def test_without_a_label_columns_keep_their_names_and_text_can_stay_text(read):
    data = read(
        gzip.compress(CLEAN.encode()), "a.csv.gz", label_column=None, text_columns="outcome"
    )

    assert plain(data)["7"] == {"age": [50, 42], "dose": [1.5, 3], "outcome": ["well", "ill"]}
    assert set(data.cohort(["7"])[0][0]) == {"age", "dose"}


def test_labels_that_differ_only_in_case_get_a_warning(read):
    with pytest.warns(UserWarning, match="'Ill' and 'ill' are different classes"):
        read(CLEAN + "7,1,1,Ill\n")


def test_an_accent_is_the_same_however_it_is_composed(read):
    data = read(f"{HEADER}\nZ\u00fcrich,1,1,gu\u00e9ri\nZu\u0308rich,1,1,gue\u0301ri\n")

    assert data.client_ids.tolist() == ["Zürich"] and data.classes == {"y": ("guéri",)}


def test_text_keeps_its_spaces_and_quotes(read):
    data = read('site,x,y\na, to, \na,"o, ""p",?\n', label_column=None, text_columns=["x", "y"])

    assert plain(data) == {"a": {"x": [" to", 'o, "p'], "y": [" ", "?"]}}


def test_a_label_has_one_number_in_every_split(read, tmp_path):
    only_well = f"{HEADER}\n7,1,1,well\n"
    train = read(CLEAN, "train.csv")
    options = {"client_column": "site", "label_column": "outcome", "split": "test"}

    by_option = read(only_well, "test.csv", classes=train.classes)
    by_folder = load(tmp_path, **options)
    by_column = load(
        pd.DataFrame(
            {"site": [1, 7], "a": 1, "outcome": ["ill", "well"], "part": ["train", "test"]}
        ),
        split_column="part",
        **options,
    )

    for test in by_option, by_folder, by_column:
        assert (len(test), test.columns["y"].tolist(), test.classes) == (1, [1], train.classes)
    with pytest.raises(
        ValueError, match="row 2, column 'outcome', holds 'new', which is not among"
    ):
        read(only_well.replace("well", "new"), classes=train.classes)


def write_splits(folder, **texts):
    for name, text in texts.items():
        (folder / f"{name}.csv").write_text(text)
    return lambda **options: [load(folder, split=split, **options) for split in ("train", "test")]


def test_a_class_seen_only_in_dropped_rows_is_no_class_in_any_split(tmp_path):
    splits = write_splits(tmp_path, train="v,y\n,a\n1,b\n2,c\n3,", test="v,y\n1,b\n2,c")

    with pytest.warns(UserWarning, match="Left out 2 of the 4 rows"):
        both = splits(drop_missing=True)

    for split in both:
        assert (split.classes, split.columns["y"].tolist()) == ({"y": ("b", "c")}, [0, 1])


def test_a_test_split_has_the_features_of_the_training_split_in_their_order(tmp_path):
    rows = "".join(f"1,2,k{i % 25:02},a\n" for i in range(60))
    splits = write_splits(tmp_path, train=f"p,q,c,y\n{rows}", test="y,c,Q,p\na,k01,2,1")

    train, test = splits(label_column="y")

    assert test.feature_names == train.feature_names
    assert test.columns["x"].tolist() == [[1, 2, 0, 1] + [0] * 23]


def test_files_that_name_splits_are_not_pooled_with_one_that_names_none(tmp_path):
    write_splits(tmp_path, train="v\n1", test="v\n2", everything="v\n1\n2")

    with pytest.raises(ValueError, match=r"everything\.csv names none"):
        load(tmp_path)


def test_a_split_column_ignores_letter_case():
    table = pa.table({"part": ["train", "Hold Out", "Train"], "v": [1, 2, 3]})

    assert load(table, split_column="part").columns["v"].tolist() == [1, 3]
    assert load(table, split_column="part", split="Hold Out").columns["v"].tolist() == [2]


def test_slices_of_a_categorical_column_are_numbered_alike():
    whole = pd.DataFrame({"v": pd.cut([1, 2, 3], [0, 2, 4]), "y": pd.Categorical(list("abc"))})

    assert plain(load(whole[2:])) == {0: {"v": [1], "y": [2]}}


def test_standardize_refuses_labels_that_are_numbered_differently(read):
    with pytest.raises(ValueError, match=r"classes=train\.classes"):
        standardize(read(CLEAN), read(f"{HEADER}\n7,1,1,well\n"))


def test_a_mark_far_down_a_file_with_semicolons_is_not_guessed_either(read):
    whole_numbers = "site;n;outcome\n" + "a;5;0\n" * 300

    assert read(whole_numbers + "a;1,5;1").columns["x"][-1] == 1.5
    with pytest.raises(ValueError, match=r"row 302, column 'n', holds '1\.234'.*`decimal`"):
        read(whole_numbers + "a;1.234;1")


def test_shards_may_store_their_ids_in_different_widths(tmp_path):
    for id, kind in ((10, "int32"), (2, "int64")):
        pq.write_table(pa.table({"id": pa.array([id], kind), "v": [id]}), tmp_path / f"{kind}.pq")

    assert plain(load(tmp_path, client_column="id")) == {2: {"v": [2]}, 10: {"v": [10]}}


def test_a_row_may_be_very_long(read):
    names, cells = "".join(f"g{i}," for i in range(70)), f"1.{'0' * 2000}," * 70

    assert plain(read(f"site,{names}outcome\na,{cells}0")) == {"a": {"x": [[1] * 70], "y": [0]}}


def test_a_column_of_maps_is_named():
    maps = pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int64()))

    with pytest.raises(ValueError, match=r"'tags' .*`drop_columns`"):
        load(pa.table({"tags": maps}))


@pytest.mark.parametrize("pattern", ["{id}.csv", "train/{id}.tsv", "{id}_train.csv"])
def test_a_folder_may_hold_a_file_for_each_client(tmp_path, pattern):
    files = {
        "007": "age,dose,outcome\n61,-0.25,ill",
        "7": "Outcome;dose;age\nwell;1,5;50\nill;3;42",
    }
    for id, text in (files | {"8": "age,dose,outcome\n"}).items():
        path = tmp_path / pattern.format(id=id)
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    for clutter in ("README.txt", "._7.csv", "notes.json"):
        (path.parent / clutter).write_text("?")

    assert plain(load(tmp_path, label_column="outcome")) == EXPECTED | {"8": {"x": [], "y": []}}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": "n\n1", "b.csv": "m\n1"}, r"Column 'n' is in only one of .*a\.csv and .*b\.csv"),
        ({"a.csv": "n\noops", "b.csv": "n\n1\n2"}, r"a\.csv, row 2, column 'n', holds 'oops'"),
        ({"a.csv": "n\n1", "a.csv.gz": ""}, "look like copies"),
        ({"a.csv": "n\n1", "b.parquet": ""}, "mixes formats"),
        ({"a.csv": ""}, "is empty"),
        ({"a.csv": "n,m\n\n"}, "no rows"),
        ({"a.csv": "n,n\n1,2"}, "two columns are named 'n'"),
        ({"a.csv": "PAR1\0\1\2"}, "not UTF-8 text"),
        ({"a.csv": "<!DOCTYPE html>\n<html>\n<p>Not found</p>\n</html>"}, "web page"),
    ],
)
def test_a_doubtful_folder_is_refused(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def frame():
    columns = {"age": [50, 61, 42], "dose": [1.5, -0.25, 3], "outcome": ["well", "ill", "ill"]}
    return pd.DataFrame({"site": ["7", "007", "7"], **columns}, index=[5, 3, 9])


@pytest.mark.parametrize(
    "convert",
    [
        lambda f: f,
        lambda f: f.set_index("site"),
        lambda f: f.astype({"site": "category", "outcome": "category", "age": "Int16"}),
        lambda f: f.astype(str),
        pa.table,
        dict,
        lambda f: f.to_dict("list"),
        lambda f: pa.table(f).to_reader(1),
    ],
)
def test_tables_in_memory_load_like_files(convert):
    assert plain(load(convert(frame()), client_column="site", label_column="outcome")) == EXPECTED


def test_mappings_load_by_client_or_by_column():
    frames = {id: rows.drop(columns="site") for id, rows in frame().groupby("site")}

    assert plain(load(frames, label_column="outcome")) == EXPECTED
    assert plain(load(EXPECTED)) == EXPECTED
    assert plain(load({"y": [1, 2], "who": [5, 4]}, client_column="who")) == {
        4: {"y": [2]},
        5: {"y": [1]},
    }


@pytest.mark.parametrize("values", [[1, np.nan], np.ma.array([1, 2], mask=[False, True])])
def test_a_mapping_of_columns_is_checked_like_any_table(values):
    with pytest.raises(ValueError, match="row 2, column 'v', has a missing value"):
        load({"who": [1, 2], "v": values}, client_column="who")


def test_a_data_set_does_not_follow_later_changes_to_its_frame():
    values = np.float32([1, 2])
    data = load(pd.DataFrame({"v": values}, copy=False))

    values[0] = 9

    assert data.columns["v"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1.0, np.nan], "missing value"),
        ([1, None], "missing value"),
        ([True, None], "missing value"),
        (["a", None], "missing value"),
        ([[1, 2], [3, None]], "missing value"),
        ([[1, 2], None], "missing value"),
        ([[1, 2], [3]], "a list of 1 items and not 2"),
        ([1.0, -np.inf], "infinite"),
    ],
)
def test_a_bad_value_in_a_typed_table_is_named(tmp_path, values, message):
    pq.write_table(pa.table({"v": values}), tmp_path / "a.parquet")

    with pytest.raises(ValueError, match=rf"a\.parquet, row 2, column 'v', .*{message}"):
        load(tmp_path / "a.parquet")
    if message == "missing value":
        assert load(tmp_path / "a.parquet", drop_missing=True).num_examples == 1


@pytest.mark.parametrize("memory", [1 << 31, 1 << 20])
def test_many_rows_keep_their_own_features_and_label(container, memory):
    container(memory)
    rows = np.arange(70_000)
    table = pa.table({"id": rows % 2, "p": rows, "q": rows + 0.5, "y": rows})

    x, y = load(table, client_column="id", label_column="y").columns.values()

    np.testing.assert_array_equal(y, np.concatenate([rows[::2], rows[1::2]]))
    np.testing.assert_array_equal(x, y[:, None] + [0, 0.5])


def test_a_word_among_a_frames_numbers_is_named():
    with pytest.raises(ValueError, match="row 2, column 'v', holds 'five'"):
        load(pd.DataFrame({"v": [4, "five", 6.5]}))


@pytest.mark.parametrize(
    "name",
    [int, lambda i: i * 10**12, str, "site-{:04d}".format, " é{} ".format, lambda i: f"{i**5:x}"],
)
def test_many_rows_are_grouped_as_a_plain_loop_groups_them(name):
    names = [name(i) for i in range(-20, 700)]
    ids = [names[i] for i in np.random.default_rng(0).integers(0, len(names), 60_001)]
    expected = {}
    for row, id in list(enumerate(ids))[1:]:
        expected.setdefault(id.strip() if isinstance(id, str) else id, []).append(row)

    data = load(pa.table({"id": ids, "row": np.arange(len(ids))})[1:], client_column="id")

    assert data.client_ids.tolist() == sorted(expected)
    assert data.sizes.tolist() == [len(expected[id]) for id in sorted(expected)]
    assert data.columns["row"].tolist() == [row for id in sorted(expected) for row in expected[id]]


def test_a_first_row_that_counts_from_zero_is_not_taken_for_a_header_in_silence(tmp_path):
    (tmp_path / "t.csv").write_text("0,1,2\n5,6,7\n8,9,3\n")
    with pytest.warns(Warning, match="Row 1 of .* is taken as the header"):
        assert load(tmp_path / "t.csv").num_examples == 2
