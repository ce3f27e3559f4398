import functools

import numpy as np
import pytest

from fedjax_core.learning.data import FederatedDataset, partition_dirichlet, partition_iid

BOTH = [partition_iid, functools.partial(partition_dirichlet, alpha=0.5)]


def sorted_by_class(num_classes, per_class):
    rows = np.arange(num_classes * per_class)
    return FederatedDataset.from_clients({"all": {"row": rows, "y": rows // per_class}})


def class_counts(data, num_classes):
    return np.array(
        [np.bincount(data.client(i)["y"], minlength=num_classes) for i in range(len(data))]
    )


def test_iid_mixes_rows_that_were_sorted_by_class():
    counts = class_counts(partition_iid(sorted_by_class(3, 300), 3), 3)

    assert counts.sum(axis=1).tolist() == [300, 300, 300]
    np.testing.assert_allclose(counts, 100, atol=25)  # The standard deviation is 6.7.


def test_iid_pools_owners_and_evens_out_sizes():
    owned = FederatedDataset.from_arrays({"row": np.arange(11)}, list("aaaaaaaaabc"))

    data = partition_iid(owned, 4)

    assert data.client_ids.tolist() == [0, 1, 2, 3]
    assert sorted(data.sizes) == [2, 3, 3, 3]
    assert sorted(data.columns["row"]) == list(range(11))


@pytest.mark.parametrize("partition", BOTH)
def test_the_seed_decides_the_partition(partition):
    def rows(seed):
        return partition(sorted_by_class(3, 20), 4, seed=seed).columns["row"].tolist()

    assert rows(1) == rows(1) != rows(2)


@pytest.mark.parametrize("partition", BOTH)
def test_a_clients_rows_are_in_no_order_of_class_or_position(partition):
    data = partition(sorted_by_class(10, 1000), 4)

    for client in range(4):
        rows = data.client(client)["row"]
        assert abs(np.corrcoef(rows, np.arange(len(rows)))[0, 1]) < 4 / np.sqrt(len(rows))


@pytest.mark.parametrize("alpha", [5e-324, 0.001, 1, 1e6, 1.7e308])
@pytest.mark.parametrize("min_size", [0, 5, 10])
def test_dirichlet_meets_the_minimum_and_uses_each_example_once(alpha, min_size):
    with np.errstate(invalid="raise", over="raise"):
        data = partition_dirichlet(sorted_by_class(10, 100), 100, alpha=alpha, min_size=min_size)

    assert data.client_ids.tolist() == list(range(100))
    assert data.sizes.min() >= min_size
    assert sorted(data.columns["row"]) == list(range(1000))
    np.testing.assert_array_equal(data.columns["y"], data.columns["row"] // 100)


def test_a_huge_alpha_divides_every_class_evenly():
    data = partition_dirichlet(sorted_by_class(3, 20), 5, alpha=1e30)

    assert class_counts(data, 3).tolist() == [[4, 4, 4]] * 5


def test_rounding_favours_no_client():
    # Each client is due half an example of each of 400 classes: 200, with a deviation of 10.
    data = partition_dirichlet(sorted_by_class(400, 2), 4, alpha=1e30)

    np.testing.assert_allclose(data.sizes, 200, atol=40)


def test_a_tiny_alpha_gives_each_class_to_one_client():
    data = partition_dirichlet(sorted_by_class(50, 20), 5, alpha=1e-30, min_size=0)

    assert class_counts(data, 50).max(axis=0).tolist() == [20] * 50
    assert data.sizes.min() > 0


def test_topping_up_keeps_the_skew():
    data = partition_dirichlet(sorted_by_class(10, 100), 100, alpha=1e-30, min_size=5)

    # At most 9 top-ups straddle two classes, and at most 5 clients drew several classes.
    assert np.sum(np.count_nonzero(class_counts(data, 10), axis=1) == 1) >= 86


@pytest.mark.parametrize("alpha", [0.05, 0.5, 5])
def test_shares_have_the_dirichlet_variance(alpha):
    data = partition_dirichlet(sorted_by_class(500, 200), 5, alpha=alpha, min_size=0)

    shares = class_counts(data, 500) / 200
    assert shares.var() == pytest.approx(0.2 * 0.8 / (5 * alpha + 1), rel=0.1)


def test_classes_may_be_any_whole_numbers_in_any_column():
    pooled = FederatedDataset.from_clients({0: {"kind": [-1.0, 1e6] * 2}})

    data = partition_dirichlet(pooled, 2, alpha=1e30, label="kind")

    assert [sorted(data.client(i)["kind"]) for i in (0, 1)] == [[-1, 1e6]] * 2


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"min_size": 11}, ValueError, "need 1100 examples, but the data set has 1000"),
        ({"min_size": -1}, ValueError, "`min_size` must be at least 0"),
        ({"alpha": 0}, ValueError, "`alpha` must be above 0"),
        ({"alpha": np.nan}, ValueError, "`alpha` must be above 0"),
        ({"alpha": np.inf}, ValueError, "`alpha` must be above 0 and finite"),
        ({"alpha": "1"}, TypeError, "`alpha` must be a number"),
        ({"label": "digit"}, ValueError, r"\['row', 'y'\], but got 'digit'"),
    ],
)
def test_bad_dirichlet_settings_are_refused(settings, error, message):
    with pytest.raises(error, match=message):
        partition_dirichlet(sorted_by_class(10, 100), 100, **{"alpha": 0.001} | settings)


@pytest.mark.parametrize(
    ("labels", "message"), [([0.5], "holds 0.5"), ([np.nan], "holds nan"), ([[0, 1]], r"\(2,\)")]
)
def test_labels_that_are_not_classes_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        partition_dirichlet(FederatedDataset.from_clients({0: {"y": labels}}), 1, alpha=1)


@pytest.mark.parametrize("partition", BOTH)
@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"num_clients": 0}, ValueError, "`num_clients` must be at least 1"),
        ({"num_clients": 2.0}, TypeError, "`num_clients` must be an integer"),
        ({"num_clients": 7}, ValueError, "need 7 examples, but the data set has 6"),
        ({"seed": None}, TypeError, "`seed` must be an integer"),
        ({"seed": -1}, ValueError, "`seed` must be at least 0"),
        ({"dataset": {"y": [0]}}, TypeError, "Only a FederatedDataset"),
    ],
)
def test_bad_settings_are_refused(partition, settings, error, message):
    with pytest.raises(error, match=message):
        partition(**{"dataset": sorted_by_class(2, 3), "num_clients": 2} | settings)
