import math
import xml.etree.ElementTree as ET

import matplotlib
import pytest

from fedjax_core.learning import History, Run

matplotlib.use("agg")

HISTORY = History(
    [
        {"round": 1, "train": {"loss": 3.0, "num_examples": 7}, "<b>": (), "epsilon": 0.5},
        {"round": 2, "train": {"loss": math.nan, "num_examples": 8}, "epsilon": 0.75},
        {
            "round": 3,
            "train": {"loss": 1.0, "num_examples": 9},
            "<b>": [4, 5],
            "epsilon": 1.00001,
            "eval": {"loss": 1.5, "accuracy": 0.25},
        },
    ]
)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    import matplotlib.pyplot

    matplotlib.pyplot.close("all")


def test_a_data_frame_has_a_row_a_round_and_gaps_where_nothing_was_measured():
    table = HISTORY.to_dataframe()

    assert list(table.index) == [1, 2, 3] and table.index.name == "round"
    assert list(table["train/num_examples"]) == [7, 8, 9]
    assert table["eval/accuracy"].dropna().to_dict() == {3: 0.25}
    assert History([]).to_dataframe().empty


def test_the_plot_puts_training_beside_evaluation_and_leaves_counts_out():
    panels = {ax.get_ylabel(): ax.get_lines() for ax in HISTORY.plot().axes}

    assert list(panels) == ["loss", "epsilon", "accuracy"]
    assert [line.get_label() for line in panels["loss"]] == ["train/loss", "eval/loss"]
    assert panels["loss"][1].get_xydata().tolist() == [[3, 1.5]]


def test_each_evaluation_set_joins_the_panel_of_its_metric_and_names_stay_text():
    evaluated = {"a": {"loss": 2.0, "num_examples": 3}, "b": {"loss": 3.0, "$^$": 1.0}}
    figure = History([{"round": 1, "train": {"loss": 1.0}, "eval": evaluated}]).plot()

    figure.canvas.draw()  # As a formula, "$^$" would be an error.

    panels = [[line.get_label() for line in ax.get_lines()] for ax in figure.axes]
    assert panels == [["train/loss", "eval/a/loss", "eval/b/loss"], [r"eval/b/\$^\$"]]


def test_a_round_without_examples_is_shown_as_a_gap_and_not_as_a_perfect_loss():
    diverged = {"round": 2, "train": {"loss": 0.0, "num_examples": 0, "rejected_clients": 3}}
    history = History([HISTORY[0], diverged])

    loss, rejected = history.plot("train/loss", "train/rejected_clients").axes
    assert list(loss.get_lines()[0].get_ydata()) == pytest.approx([3, math.nan], nan_ok=True)
    assert list(rejected.get_lines()[0].get_ydata()) == [3]
    assert "<td>3</td><td>nan</td>" in history._repr_html_()
    assert history["train/loss"] == {1: 3, 2: 0}


def test_chosen_columns_can_be_drawn_on_ones_own_axes():
    (ax,) = HISTORY.plot("train/num_examples").axes

    assert HISTORY.plot("epsilon", ax=ax) is ax.figure
    assert [line.get_ydata()[0] for line in ax.get_lines()] == [7, 0.5]
    with pytest.raises(KeyError, match=r"no `loss`\. It has: round, train/loss"):
        HISTORY.plot("loss")


def test_a_notebook_shows_the_first_and_last_values_and_the_guarantee():
    page = ET.fromstring(Run(None, HISTORY, "epsilon < 2")._repr_html_())

    rows = {row[0].text: [cell.text for cell in row[1:3]] for row in page.iter("tr")}
    assert rows["train/loss"] == ["3", "1"]
    assert rows["epsilon"] == ["0.5", "1.001"]
    assert rows["<b>/1"] == ["5", "5"]
    assert [x.text for x in page.iter("p")] == ["epsilon < 2"]
    assert "nan" not in ET.tostring(page, "unicode")
