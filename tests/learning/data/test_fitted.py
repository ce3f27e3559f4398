from pathlib import Path

import pytest

from fedjax_core.learning import data

CLASSES, SCALING = "the class lists", "the features' means and deviations"
TABLE = {"site": [0, 0, 1, 1], "ward": [5, 6, 5, 6], "dose": [1.0, 2, 4, 8], "y": list("abab")}


def table(**options):
    return data.load(TABLE, client_column="site", **options)


def test_class_lists_are_fitted_unless_they_are_given():
    assert table().fitted == table(label_column="y").fitted == (CLASSES,)
    assert table(classes={"y": ["a", "b"]}).fitted == data.load("digits").fitted == ()


@pytest.mark.parametrize(
    "step",
    [
        lambda d: data.partition_iid(d, 2),
        lambda d: data.partition_dirichlet(d, 2, alpha=1),
        lambda d: data.partition_by_column(d, "ward"),
        lambda d: data.split_clients(d)[0],
        lambda d: data.split_examples(d)[1],
        lambda d: data.standardize(d, d, column="dose")[0],
        lambda d: d.filter(lambda rows: rows["y"] == 0).keep_on("host"),
        lambda d: d.map(lambda rows: {"x": 2 * rows["dose"]}),
        lambda d: data.encode_characters(d.map(lambda rows: {"snippets": list("text")})),
    ],
)
def test_what_was_fitted_survives_each_step_and_saving(step, tmp_path):
    scaled, _ = data.standardize(table(), table(), column="dose")

    step(scaled).save(tmp_path / "a")

    assert data.load(tmp_path / "a").fitted == (CLASSES, SCALING)


def test_the_fingerprint_ignores_what_was_fitted():
    assert table().fingerprint == table(classes={"y": ["a", "b"]}).fingerprint


def test_only_a_folder_that_records_nothing_may_have_had_anything_fitted(tmp_path):
    table(drop_columns="y").save(tmp_path / "a")

    assert data.load(tmp_path / "a").fitted == ()
    (phrase,) = data.load(Path(__file__).with_name("version_1")).fitted
    assert "any scaling or class lists" in phrase
