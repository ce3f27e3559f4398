import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_core as fc
from fedjax_core import learning

Dataset = learning.data.FederatedDataset

# It always answers 1, with a chance of 3/4.
CONSTANT = learning.classifier(lambda key: jnp.zeros(2), lambda w, x: w + 0 * x[:, None])
THREE_TO_ONE = np.log(np.float32([1, 3]))


def distance(w, batch, mask, key):
    errors = batch["y"] - w
    return learning.ModelOutput(errors**2 / 2, {"residual": errors}, predictions=w + 0 * errors)


MEAN = learning.Model(lambda key: jnp.float32(0), distance)


def labelled(**labels):
    return Dataset.from_clients(
        {name: {"x": np.zeros(len(y), "f"), "y": np.int32(y)} for name, y in labels.items()}
    )


def values(**clients):
    return Dataset.from_clients({name: {"y": np.float32(y)} for name, y in clients.items()})


@pytest.mark.slow
def test_metrics_by_client_are_pooled_averaged_and_ranked(executor):
    data = labelled(right=[1], wrong=[0] * 9, empty=[])

    metrics = learning.evaluate_clients(CONSTANT, THREE_TO_ONE, data)

    expected = {"empty": math.nan, "right": 1, "wrong": 0}
    assert metrics.per_client["accuracy"] == pytest.approx(expected, nan_ok=True)
    assert metrics.per_client["num_examples"] == {"empty": 0, "right": 1, "wrong": 9}
    assert metrics.pooled["accuracy"] == pytest.approx(0.1) and metrics.pooled["num_examples"] == 10
    assert metrics.mean_over_clients["accuracy"] == 0.5
    assert metrics.worst_decile == pytest.approx({"loss": math.log(4), "accuracy": 0})
    assert metrics.to_dataframe().loc["wrong", "num_examples"] == 9
    assert "1 of them empty" in repr(metrics)


def test_the_worst_decile_is_rounded_up_and_needs_a_direction():
    data = Dataset.from_arrays({"y": np.arange(11.0)}, 100 + np.arange(11))

    def worst(**directions):
        return learning.evaluate_clients(MEAN, 0.0, data, higher_is_better=directions).worst_decile

    assert worst(residual=True) == {"loss": (81 + 100) / 4, "residual": 0.5}
    assert worst(residual=False)["residual"] == 9.5
    with pytest.raises(KeyError, match="higher_is_better"):
        worst()["residual"]
    with pytest.raises(ValueError, match="residue"):
        worst(residue=True)


def test_a_client_whose_loss_is_nan_is_not_mistaken_for_an_empty_one():
    metrics = learning.evaluate_clients(MEAN, 0.0, values(a=[1], b=[math.nan]))

    assert math.isnan(metrics.mean_over_clients["loss"]) and math.isnan(
        metrics.worst_decile["loss"]
    )


@pytest.mark.slow
def test_a_users_metrics_join_a_built_in_models_in_training_and_evaluation():
    def recall(logits, batch):
        return (logits > 0) & (batch["y"] == 1), batch["y"] == 1

    model = learning.models.logistic_regression(1).with_metrics(recall=recall)
    data = Dataset.from_arrays({"x": [1.0, -1, -1, 1, 1], "y": [1, 1, 1, 0, 0]}, [0, 0, 0, 0, 1])
    weights, process = {"w": jnp.ones(1), "b": 0.0}, learning.fed_avg(model, optax.sgd(0.1))

    state = process.set_model_weights(process.initialize(), weights)
    metrics = learning.evaluate_clients(model, weights, data)

    assert process.next(state, data.cohort([0, 1]))[1]["train"]["recall"] == pytest.approx(1 / 3)
    assert metrics.mean_over_clients["recall"] == pytest.approx(1 / 3)
    assert math.isnan(metrics.per_client["recall"][1])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (learning.Model(MEAN.init, lambda w, batch, *_: batch["y"]), "needs the model's predict"),
        (MEAN, "already has a metric"),
    ],
)
def test_a_metric_that_cannot_be_added_is_refused(model, message):
    with pytest.raises((TypeError, ValueError), match=message):
        learning.evaluate(model.with_metrics(residual=lambda p, batch: p), 0.0, {"y": [1.0]})


def test_a_central_data_set_is_a_mapping_of_columns():
    metrics = learning.evaluate(MEAN, 1.0, {"y": [1.0, 5.0]})

    assert dict(metrics) == {"loss": 4, "residual": 2, "num_examples": 2}


@pytest.mark.parametrize("place", ["device", "host"])
def test_a_huge_client_is_evaluated_whole(place):
    data = values(huge=np.arange(5001), none=[], small=[7]).keep_on(place)

    metrics = learning.evaluate_clients(MEAN, 0.0, data).per_client

    assert metrics["num_examples"] == {"huge": 5001, "none": 0, "small": 1}
    assert (metrics["residual"]["huge"], metrics["residual"]["small"]) == (2500, 7)


def test_a_population_too_large_for_one_cohort_is_pooled_by_example():
    owners = np.concatenate([np.arange(70_000), [69_999] * 30_000])
    data = Dataset.from_arrays({"y": np.float32(owners == 69_999)}, owners).keep_on("host")

    metrics = learning.evaluate(MEAN, 0.0, data)

    assert metrics["num_examples"] == 100_000 and metrics["residual"] == pytest.approx(0.30001)


def test_counts_beyond_the_integers_of_float32_stay_right():
    count = 2**24 + 2**20 + 1
    model = learning.Model(MEAN.init, lambda w, batch, *_: w + batch["y"])
    data = Dataset.from_clients({0: {"y": np.arange(count, dtype=np.int32) % 256 > 0}})

    with fc.Executor(devices=1):
        metrics = learning.evaluate(model, 0.0, data)

    assert metrics["num_examples"] == count
    assert metrics["loss"] == pytest.approx(255 / 256, rel=2e-7)


@pytest.mark.slow
def test_personalization_tests_each_client_before_and_after_its_own_fine_tuning(executor):
    train = values(a=[4, 4], b=[-8], unseen=[], spare=[1])
    test = values(a=[6], b=[-8, -8], unseen=[3])

    result = learning.evaluate_personalization(
        MEAN, 0.0, train, optax.sgd(0.5), test_data=test, batch_size=1
    )

    assert result.before.per_client["residual"] == {"a": 6, "b": -8, "unseen": 3}
    assert result.after.per_client["residual"] == {"a": 6 - 3, "b": -8 + 4, "unseen": 3}


def test_personalization_never_tests_on_what_it_trained_on():
    data = values(a=2.0 ** np.arange(8), lone=[5]).keep_on("host")

    result = learning.evaluate_personalization(MEAN, 0.0, data, optax.sgd(1.0), test_fraction=0.25)

    tested, gap = (side.per_client["residual"]["a"] for side in (result.before, result.after))
    assert result.after.per_client["num_examples"] == {"a": 2, "lone": 0}
    assert 2 * tested + 6 * (tested - gap) == pytest.approx(255)


def test_diverged_fine_tuning_is_reported():
    with pytest.warns(RuntimeWarning, match="1 of 2 clients"):
        learning.evaluate_personalization(MEAN, 0.0, values(a=[9, 9], b=[0, 0]), optax.sgd(1e38))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_data": values(z=[1])}, "client 'z'"),
        ({"test_data": values(a=[1]), "test_fraction": 0.5}, "not both"),
        ({"test_fraction": 1}, "below 1"),
    ],
)
def test_a_bad_split_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        learning.evaluate_personalization(MEAN, 0.0, values(a=[1, 2]), optax.sgd(1), **options)


@pytest.mark.parametrize("batch_size", [None, 3_000_000])
@pytest.mark.parametrize("evaluate", [learning.evaluate, learning.evaluate_clients])
def test_no_batch_is_padded_beyond_the_largest_client(evaluate, batch_size, one_device):
    model, sizes = recording_batch_sizes()

    evaluate(model, 0.0, values(a=[1] * 4, b=[2] * 4), batch_size=batch_size)

    assert max(sizes) <= 4 + 1  # One more row is traced, to see whether the model mixes rows.


def test_personalization_pads_no_batch_beyond_the_largest_client(one_device):
    (model, sizes), data = recording_batch_sizes(), values(a=[1] * 4)

    learning.evaluate_personalization(
        model, 0.0, data, optax.sgd(0.1), test_data=data, batch_size=3_000_000
    )

    assert max(sizes) <= 4 + 1


def recording_batch_sizes():
    def loss(w, batch, mask, key):
        sizes.extend(size for size in mask.shape if isinstance(size, int))
        return distance(w, batch, mask, key)

    sizes = []
    return learning.Model(MEAN.init, loss), sizes


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_metric_that_compares_rows_does_not_see_the_padding(one_device):
    def spread(predictions, batch):
        return (batch["y"] - batch["y"].mean()) ** 2

    data = values(short=[0, 3, 6], full=[1] * 4)

    metrics = learning.evaluate_clients(MEAN.with_metrics(spread=spread), 0.0, data, batch_size=4)

    assert metrics.per_client["spread"] == {"full": 0, "short": (9 + 0 + 9) / 3}


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_loss_that_mixes_rows_gets_a_warning_unless_it_reads_the_mask(one_device):
    def centered(where):
        def loss(w, batch, mask, key):
            return (batch["y"] - batch["y"].mean(where=where(mask)) - w) ** 2

        return learning.Model(MEAN.init, loss)

    data = values(short=[0, 3, 6], full=[1] * 4)

    assert learning.evaluate(centered(lambda mask: mask), 0.0, data)["loss"] == pytest.approx(
        18 / 7
    )
    with pytest.warns(RuntimeWarning, match="never reads its `mask`"):
        learning.evaluate(centered(lambda mask: None), 0.0, data)
    process = learning.fed_avg(centered(lambda mask: None), optax.sgd(0.1))
    with pytest.warns(RuntimeWarning, match="never reads its `mask`"):
        process.next.specialize(process.initialize(), data.cohort(["short"]))
