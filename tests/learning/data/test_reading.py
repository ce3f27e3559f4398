"""Tables as public data sets and common tools have them. Nothing is lost or made up in silence."""

import csv
import io
import json
import os
import resource
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_support import plain
from PIL import Image

from fedjax_core.learning import data
from fedjax_core.learning.data import FederatedDataset, load

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["one block", "many blocks"])
def read(request, tmp_path, monkeypatch):
    if request.param == "many blocks":
        for name in ("_BLOCK_CHARACTERS", "_SAMPLE_CHARACTERS"):
            monkeypatch.setattr(f"fedjax_core.learning.data._csv.{name}", 8)

    def read(text, name="a.csv", **options):
        (tmp_path / name).write_bytes(text.encode())
        return load(tmp_path / name, **options)

    return read


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("delimiter", ["::", "||", "\t|\t", "§"])
def test_a_delimiter_may_be_long(read, delimiter):
    text = 'user,title,n\n7,Alien: 3,4\n8,"a,b",5\n'.replace(",", delimiter)

    table = read(text, delimiter=delimiter, client_column="user", text_columns="title")

    assert plain(table) == {
        "7": {"title": ["Alien: 3"], "n": [4]},
        "8": {"title": [f"a{delimiter}b"], "n": [5]},
    }


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.test", {}),
        ("a.dat", {}),
        ("ua.base", {}),
        ("a.out", {"delimiter": ","}),
        ("a", {"delimiter": ","}),
    ],
)
def test_a_table_may_have_another_suffix(read, tmp_path, name, options):
    assert plain(read("v\n1\n2\n", name, **options)) == {0: {"v": [1, 2]}}
    assert plain(load(tmp_path, **options)) == {0: {"v": [1, 2]}}


def test_columns_may_be_aligned_with_spaces(read):
    table = read(" 1.5   20\n11.25   3 \n", "a.dat", delimiter=" ", column_names=["p", "q"])

    assert plain(table) == {0: {"p": [1.5, 11.25], "q": [20, 3]}}


def test_a_note_above_a_file_without_a_header_is_skipped_with_a_warning(read):
    with pytest.warns(UserWarning, match="row 1, has a single cell"):
        table = read("|1x3 Cross validator\n1, 2, 3\n", column_names=list("abc"))

    assert plain(table) == {0: {"a": [1], "b": [2], "c": [3]}}


def test_r_writes_no_name_over_its_row_names(read):
    expected = {0: {"p": [30, 40], "q": [0, 1]}}

    assert plain(read('"p" "q"\n"1" 30 0\n"2" 40 1\n', delimiter=" ")) == expected
    for first, second in ((1, 2), ('"4"', '"9"'), ('"Fiat"', '"Saab"')):
        with pytest.warns(UserWarning, match="a name short"):
            assert plain(read(f"p,q\n{first},30,0\n{second},40,1\n")) == expected
    with pytest.raises(ValueError, match=r"row 2, has 3 cells.*`column_names`"):
        read("p,q\n61,30,0\n35,40,1\n")


def test_an_unnamed_column_goes_in_silence_only_if_it_is_empty_or_counts_the_rows(read):
    text = ",v\n61,1\n35,2\n"

    assert plain(read(",v,\n0,1,\n1,2,\n")) == {0: {"v": [1, 2]}}
    assert plain(read(text, drop_columns="column_1")) == {0: {"v": [1, 2]}}
    assert plain(read(text, client_column="column_1")) == {"35": {"v": [2]}, "61": {"v": [1]}}
    with pytest.warns(UserWarning, match="first column .* left out as an index"):
        assert plain(read(text)) == {0: {"v": [1, 2]}}


def test_an_unnamed_column_that_fills_up_later_is_kept_or_refused(read):
    with pytest.raises(ValueError, match=r"column_2"):
        read("v,\n" + "1,\n" * 30 + "2,5\n")


def test_a_header_with_several_blank_cells_is_no_title(read):
    text = "site,,,y\na,p,q,u\nb,r,s,w\n"

    assert read(text, client_column="site").sizes.tolist() == [1, 1]
    with pytest.warns(UserWarning, match="Row 2 .* is taken as the header.*`skip_rows`"):
        read(text)


@pytest.mark.parametrize("first", ['"great', '"great" film'])
def test_stray_quotes_are_refused_until_they_are_declared_ordinary(read, first):
    text = f'user\ttext\nu1\t{first}\nu2\tfine\nu3\t"awful\nu4\tok\n'

    with pytest.raises(ValueError, match=r"row 2, has a stray.*`ignore_quotes`"):
        read(text, text_columns="text")
    table = read(text, text_columns="text", ignore_quotes=True)
    assert table.columns["text"].tolist() == [first, "fine", '"awful', "ok"]


def test_sound_quotes_that_join_whole_rows_get_a_warning(read):
    with pytest.warns(UserWarning, match="rows 2 to 4, look like rows of their own"):
        read('n,note,m\n1,",2\n3,a,4\n5,",6\n', text_columns="note")


@pytest.mark.parametrize("seed", range(8))
def test_any_text_that_the_csv_module_writes_is_read_back(read, seed):
    warnings.filterwarnings("ignore", ".*look like rows")
    rng, file = np.random.default_rng(seed), io.StringIO()
    texts = ["".join(rng.choice(list('ab ,"\né'), rng.integers(0, 6))) for _ in range(40)]
    writer = csv.writer(file, quoting=seed % 2, lineterminator="\n")
    writer.writerows([("n", "text"), *enumerate(texts)])

    table = read(file.getvalue(), text_columns="text", delimiter=",")

    assert plain(table) == {0: {"n": list(range(40)), "text": texts}}


def test_a_very_long_text_may_have_several_lines(tmp_path):
    text = "word word\n" * 20_000
    write(tmp_path, {"a.csv": f'n,text\n1,"{text}"\n'})

    assert load(tmp_path, text_columns="text").columns["text"].tolist() == [text]


@pytest.mark.parametrize("marker", ["?", "NA", "NaN", "NULL", "", "-9"])
def test_a_missing_client_is_no_client(read, marker):
    text = f"site,v\nPeru,1\n{marker},2\n"
    options = {"client_column": "site", "missing_values": [-9]}

    for more in ({}, {"keep_missing": True}):
        with pytest.raises(ValueError, match="row 3, column 'site', has a missing value"):
            read(text, **options, **more)
    with pytest.warns(UserWarning, match="Left out 1 of the 2 rows"):
        assert plain(read(text, drop_missing=True, **options)) == {"Peru": {"v": [1]}}


def test_a_usual_code_may_be_declared_a_name(read):
    text, options = "site,zone\nNA,NA\nEU,EU\n", {"client_column": "site"}

    with pytest.raises(ValueError, match="`not_missing`"):
        read(text, **options)
    table = read(text, not_missing="NA", **options)
    assert table.client_ids.tolist() == ["EU", "NA"] and table.classes == {"zone": ("EU", "NA")}


def test_dropping_counts_the_rows_and_names_the_clients_that_go(read, tmp_path):
    message = r"Left out 3 of the 4 rows.* clients '[^']*south'\. The gaps are in 'v' \(3\)"
    files = {"north.csv": "v\n1\n?\n", "south.csv": "v\n?\nNA\n"}

    with pytest.warns(UserWarning, match=message):
        read("s,v\nnorth,1\nnorth,\nsouth,\nsouth,?\n", client_column="s", drop_missing=True)
    with pytest.warns(UserWarning, match=message):
        load(write(tmp_path / "sites", files), drop_missing=True)


@pytest.mark.parametrize("row", ["?,oops,a,0", "?,1e99,a,0", "?,1,A.,0", "?,1,a,0.5", "?,1,a,no"])
def test_a_dropped_row_plays_no_part_in_any_check(read, row):
    text = f"gap,v,kind,y\n{row}\n1,2,a,1\n{row}\n"

    with pytest.warns(UserWarning, match="Left out 2 of") as caught:
        table = read(text, drop_missing=True, label_column="y")

    assert plain(table) == {0: {"x": [[1, 2, 1]], "y": [1]}} and len(caught) == 1
    assert table.classes == {"kind": ("a",)} and table.columns["y"].dtype == np.int32


def test_a_bad_cell_keeps_its_row_number_after_dropped_rows(read):
    with pytest.raises(ValueError, match="row 5, column 'v', holds 'oops'"):
        read("v\n?\n1\n?\noops\n2\n", drop_missing=True)


@pytest.mark.parametrize("typed", [False, True])
def test_codes_for_a_missing_value_are_compared_as_numbers(read, typed):
    text = "p,q,kind\n-9999,0,u\n-9.999e3,5,unknown\n0,-99.9,u\n"
    codes = {"*": [-9999, -99.9, "unknown"], "Q": [0]}
    options = {"missing_values": codes, "keep_missing": True}
    frame = pd.read_csv(io.StringIO(text)).astype({"q": "float32", "kind": "category"})

    columns = (load(frame, **options) if typed else read(text, **options)).columns

    np.testing.assert_array_equal(columns["p"], [np.nan, np.nan, 0])
    np.testing.assert_array_equal(columns["q"], [np.nan, 5, np.nan])
    assert columns["kind"].tolist() == [0, -1, 0]


def test_missing_may_be_a_class(read):
    table = read("thal,v\n3,1\n?,2\n,3\n-9,4\n", missing_as_class="thal", missing_values=-9)

    assert table.classes == {"thal": ("3", "missing")}
    assert table.columns["thal"].tolist() == [0, 1, 1, 1]


def test_a_missing_label_is_never_filled_in_or_mapped(read):
    text = "v,y\n?,0\n1,?\n2,3\n"
    options = {"label_column": "y", "keep_missing": True, "label_map": {0: 0, "*": 1}}

    with pytest.raises(ValueError, match=r"row 3, column 'y'.*`drop_missing`"):
        read(text, **options)
    with pytest.warns(UserWarning, match="Left out 1 of the 3 rows"):
        assert read(text, drop_missing=True, **options).columns["y"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("labels", "label_map", "classes", "y"),
    [
        ("0 1.0 4 0.0", {0: "well", "*": "ill"}, ("well", "ill"), [0, 1, 1, 0]),
        ("0 1.0 4 0.0", {4: 1}, None, [0, 1, 1, 0]),
        ("hi lo. hi. lo", {"hi.": "hi", "lo.": "lo"}, ("hi", "lo"), [0, 1, 0, 1]),
        ("a b c a", {"a": "b", "b": "a"}, ("b", "a", "c"), [0, 1, 2, 0]),
        ("yes no ? no", {"yes": 1, "no": 0, "?": 0}, None, [1, 0, 0, 0]),
    ],
)
def test_labels_are_mapped(read, labels, label_map, classes, y):
    text = "v,out\n" + "".join(f"1,{label}\n" for label in labels.split())

    table = read(text, label_column="out", label_map=label_map)

    assert (table.classes.get("y"), table.columns["y"].tolist()) == (classes, y)


def test_only_the_kept_columns_are_looked_at(read):
    text = "id,site,p,note,q,y\nx1,a,1,?,2,0\n"
    options = {"client_column": "site", "label_column": "y"}

    assert plain(read(text, keep_columns=["Q", "p"], **options)) == {"a": {"x": [[1, 2]], "y": [0]}}
    with pytest.raises(ValueError, match="`keep_columns` names 'r'"):
        read(text, keep_columns=["p", "r"], **options)


def test_a_code_that_two_files_spell_differently_is_one_class(tmp_path):
    write(tmp_path, {"a.csv": "thal\n6.0\n", "b.csv": "thal\n6\n7\n"})

    with pytest.warns(UserWarning, match=r"'6\.0' and '6' are read as one class"):
        table = load(tmp_path, class_columns="thal")

    assert table.classes == {"thal": ("6", "7")} and table.columns["thal"].tolist() == [0, 0, 1]


def test_codes_that_one_file_tells_apart_stay_apart(read):
    with pytest.warns(UserWarning, match="are different classes"):
        table = read("icd\n250.0\n250\n", class_columns="icd")

    assert table.classes == {"icd": ("250", "250.0")} and table.columns["icd"].tolist() == [1, 0]


def test_a_label_map_that_names_no_label_gets_a_warning(read):
    with pytest.warns(UserWarning, match="every row gets the label '0'"):
        read("v,y\n1,yes\n2,no\n", label_column="y", label_map={"Yes": 1, "*": 0})


def test_hugging_face_labels_are_mapped_by_their_names_and_minus_one_is_no_class():
    metadata = {"huggingface": json.dumps({"info": {"features": {"y": {"names": ["no", "yes"]}}}})}
    train, test = (pa.table({"v": [1, 2], "y": y}, metadata=metadata) for y in ([0, 1], [-1, -1]))

    flipped = load(train, label_column="y", label_map={"yes": 0, "no": 1})

    assert flipped.columns["y"].tolist() == [1, 0]
    with pytest.raises(ValueError, match="label '-1' is not among"):
        data.Preprocessing.fit(load(train, label_column="y")).apply(load(test, label_column="y"))


@pytest.mark.parametrize("name", ["None", ".", "#NULL!", "site"])
def test_a_client_that_may_be_no_client_gets_a_warning(read, name):
    with pytest.warns(UserWarning, match="is read as a client.*`missing_values`"):
        assert len(read(f"site,kind\nPeru,u\n{name},w\n", client_column="site")) == 2


@pytest.mark.parametrize(
    "text", ["p,x,s\ne,x,s\np,b,s\n", "site,,,y\na,no,none,u\nb,1,2,w\nb,1,2,w\n"]
)
def test_a_header_that_may_be_a_row_of_data_gets_a_warning(read, text):
    with pytest.warns(UserWarning, match="taken as the header.*`column_names`"):
        read(text)


def test_stray_quotes_around_an_empty_line_get_a_warning(read):
    with pytest.warns(UserWarning, match="rows 2 to 5, look like rows of their own"):
        read('n,note,m\n1,",2\n\n3,a,4\n5,",6\n', text_columns="note")


def test_a_very_long_text_may_be_in_an_untidy_file(read):
    text, limit = "word\n" * 40_000, csv.field_size_limit()

    table = read(f'n,text\n1,"{text}",\n2,5" tall\n', text_columns="text")

    assert table.columns["text"].tolist() == [text, '5" tall']
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("seed", range(12))
def test_untidy_rows_give_the_clean_table_and_keep_their_line_numbers(read, seed):
    rng = np.random.default_rng(seed)
    spellings = {"a": "a", ' "a" ': "a", '5"': '5"', '"b;c"': "b;c", '"d\n""e"': 'd\n"e'}
    cells = rng.choice(list(spellings)[seed % 3 :], 30).tolist()
    ends = rng.choice(["\n", "\n\n", "\n;;\n", ";\n", "\n ;\n"][: seed % 5 + 1], 30)
    text = "kind;n;m\n" + "".join(f"{cell};{i};0{ends[i]}" for i, cell in enumerate(cells))

    table = read(text, delimiter=";")

    assert table.columns["n"].tolist() == list(range(30))
    assert [table.classes["kind"][i] for i in table.columns["kind"]] == [*map(spellings.get, cells)]
    with pytest.raises(ValueError, match=f"row {len(text.splitlines()) + 1}, column 'n'"):
        read(text + "a;?;0", delimiter=";")


def test_spark_may_leave_a_part_empty(tmp_path):
    write(tmp_path, {"part-00000.csv": "", "part-00001.csv": "v\n1\n"})

    assert plain(load(tmp_path)) == {0: {"v": [1]}}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["part-0.csv", "_delta_log/0.json"], "is a Delta table"),
        (["train/a.csv", "more.csv"], r"not read: more\.csv"),
        (["data_0_0_0.csv", "data_0_1_0.csv"], "read as a client"),
        ([f"{digit * 32}.csv" for digit in "ab"], "read as a client"),
    ],
)
def test_a_folder_that_may_mean_other_rows_or_clients_gets_a_warning(tmp_path, files, message):
    with pytest.warns(UserWarning, match=message):
        load(write(tmp_path, dict.fromkeys(files, "v\n1")))


@pytest.mark.parametrize(
    "pattern",
    [
        "part.{}",
        "run-17-part-r-0000{}",
        "part-0000{}-c000.snappy",
        "0123456789abcdef" * 2 + "-{}",
        "00000{}_0",
        "a-00000000000{}",
    ],
)
def test_the_shards_of_one_table_are_not_clients(tmp_path, pattern):
    for i in range(2):
        pq.write_table(pa.table({"v": [i]}), tmp_path / f"{pattern.format(i)}.parquet")

    assert plain(load(tmp_path)) == {0: {"v": [0, 1]}}


def test_files_that_may_be_shards_become_clients_with_a_warning(tmp_path):
    for stem in ("client_", "participant-"):
        assert len(load(write(tmp_path / stem, {f"{stem}{i}.csv": "v\n1" for i in (0, 1)}))) == 2
    with pytest.warns(UserWarning, match="read as a client"):
        assert len(load(write(tmp_path / "a", {f"data_{i}.csv": "v\n1" for i in (0, 1)}))) == 2


def test_files_and_folders_that_are_passed_over_are_named(tmp_path):
    write(tmp_path, {"a.csv": "v\n1", "b.dat": "v\n2", "more/c.csv": "v\n3", "plots/a.png": ""})

    with pytest.warns(UserWarning, match=r"not read: b\.dat, more\.$"):
        assert load(tmp_path).num_examples == 1


@pytest.mark.parametrize("sites", [["007", "a/b=c", "007"], [10, 2, 10]])
@pytest.mark.parametrize("keys", [["site"], ["year", "site"], ["part", "year"]])
def test_a_partitioned_folder_is_the_table_that_was_written(tmp_path, sites, keys):
    columns = {"site": sites, "year": [2020, 2021, 2021], "part": ["train", "train", "test"]}
    table = pa.table(columns | {"v": [1.5, 2.5, 3.5]})
    pq.write_to_dataset(table, tmp_path, partition_cols=keys)
    options = {"client_column": "site", "split_column": "part"}

    assert plain(load(tmp_path, **options)) == {
        sites[0]: {"v": [1.5], "year": [2020]},
        sites[1]: {"v": [2.5], "year": [2021]},
    }
    assert load(tmp_path, split="test", **options).columns["v"].tolist() == [3.5]
    assert load(tmp_path, class_columns="site").sizes.tolist() == [3]


def test_a_partition_without_a_value_is_a_missing_value(tmp_path):
    pq.write_to_dataset(pa.table({"s": ["a", None], "v": [1, 2]}), tmp_path, partition_cols=["s"])

    with pytest.raises(ValueError, match="column 's', has a missing value"):
        load(tmp_path, client_column="s")


@pytest.mark.parametrize(
    ("orientation", "upright"),
    [(3, [[4, 3], [2, 1]]), (6, [[3, 1], [4, 2]]), (2, [[2, 1], [4, 3]])],
)
def test_an_image_is_turned_as_its_exif_data_says(orientation, upright):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(np.uint8([[1, 2], [3, 4]])).save(file, "PNG", exif=exif)

    table = load(pa.table({"image": [{"bytes": file.getvalue(), "path": None}]}))

    assert table.columns["image"].tolist() == [upright]


def test_leaf_counts_the_windows_that_it_skips_before_a_test_text(tmp_path):
    def shard(declared):
        user = {"x": ["abcd", "bcde"], "y": ["e", "f"]}
        text = json.dumps({"users": ["A"], "num_samples": [declared], "user_data": {"A": user}})
        return write(tmp_path, {"a.json": text})

    assert load(shard(2 + 3)).sizes.tolist() == [2]
    with pytest.raises(ValueError, match="declares 6 examples"):
        load(shard(6))


def test_a_column_of_labels_is_partitioned_and_described_as_a_flat_one():
    y = np.arange(24) % 3
    flat, column = (FederatedDataset.from_clients({0: {"y": v}}) for v in (y, y[:, None]))

    parts = [data.partition_dirichlet(whole, 4, alpha=1.0) for whole in (flat, column)]

    assert parts[0].columns["y"].tolist() == parts[1].columns["y"][:, 0].tolist()
    assert "3 in y" in column._repr_html_()


def test_a_wide_table_beyond_the_memory_keeps_few_files_open(tmp_path, container):
    container(1 << 20)
    values = np.arange(2000 * 150, dtype=np.float32).reshape(150, 2000)
    columns = {f"p{i}": column for i, column in enumerate(values)}
    for i, rows in enumerate((slice(1000), slice(1000, None))):
        table = pa.table({"id": np.arange(2000) % 2, "text": ["t"] * 2000, **columns})
        pq.write_table(table[rows], tmp_path / f"part-{i}.parquet")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)

    resource.setrlimit(
        resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 40, limits[1])
    )
    try:
        load(tmp_path, client_column="id", text_columns="text").save(tmp_path / ".saved")
        odd = load(tmp_path / ".saved").select([1]).columns
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    assert odd.pop("text").tolist() == ["t"] * 1000
    np.testing.assert_array_equal(np.stack(list(odd.values())), values[:, 1::2])


def test_very_many_rows_are_grouped_in_their_order():
    ids = np.random.default_rng(0).integers(0, 70_000, 500_000)

    table = load({"id": ids, "row": np.arange(len(ids))}, client_column="id")

    np.testing.assert_array_equal(table.columns["row"], np.argsort(ids, kind="stable"))
