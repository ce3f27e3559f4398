import xml.etree.ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from fedjax_core.learning.data import FederatedDataset, load


@pytest.fixture
def data():
    frame = pd.DataFrame({"who": ["<b>", "c", "c", "c"], "y": ["ill", "ill", "well", "well"]})
    return load(frame, client_column="who")


def test_the_notebook_display_gives_the_facts_and_escapes_ids(data):
    text = " ".join(xml.etree.ElementTree.fromstring(data._repr_html_()).itertext())

    for fact in ("Clients 2", "Examples 4", "1 to 3", "y: int32", "ill (50%)", "'<b>'"):
        assert fact in text


def test_the_label_plot_stacks_each_clients_shares(data):
    ax = data.plot_labels(ax=Figure().subplots())

    shares = [[bar.get_height() for bar in bars] for bars in ax.containers]
    np.testing.assert_allclose(shares, [[1, 1 / 3], [0, 2 / 3]])
    assert [text.get_text() for text in ax.get_legend().texts] == ["well", "ill"]
    with pytest.raises(ValueError, match=r"one of \['y'\]"):
        data.plot_labels("z")


def test_many_classes_make_a_heat_map_of_some_clients():
    data = FederatedDataset.from_arrays({"y": np.arange(100)}, np.arange(100))

    ax = data.plot_labels(max_clients=30, ax=Figure().subplots())

    np.testing.assert_array_equal(ax.images[0].get_array(), np.eye(30))
    assert ax.get_title() == "Label mix of 30 of 100 clients"


def size_bars(sizes):
    data = FederatedDataset.from_clients({i: {"y": np.zeros(n)} for i, n in enumerate(sizes)})
    return [bar.get_height() for bar in data.plot_sizes(ax=Figure().subplots()).patches]


@pytest.mark.parametrize("sizes", [[5] * 4, [0, 3, 3, 99], [1, 2, 2, 5000]])
def test_the_size_plot_shows_each_of_a_few_clients_and_counts_many(sizes):
    assert size_bars(sizes) == sizes[::-1]
    assert sum(size_bars(sizes * 10)) == 40


def test_control_codes_in_files_and_their_names_are_spelled_out(tmp_path):
    path = tmp_path / "\x1b[2J.csv"
    path.write_text("site,a\x1b[31m,y\n\x9bs,1,ill\x07\n\x9bs,2,Ill\x07\n", "utf-8")

    with pytest.warns(UserWarning) as caught:
        data = load(path, client_column="site")
    with pytest.raises(ValueError) as refusal:
        load(path, client_column="ward")

    texts = [repr(data), data._repr_html_(), str(caught[0].message), str(refusal.value)]
    assert all(text.isprintable() and r"\x1b[" in text for text in texts)
