"""Labels outside the classes and non-finite features are reported before the first round."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fedjax_core import learning
from fedjax_core.learning import models

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.usefixtures("one_device"),
]

LINEAR = models.linear(2, 3)


def clients(labels, gaps=None, **columns):
    """Each client has these labels. `gaps` maps rows of the whole table to their features."""
    y = np.concatenate([np.int32(y) for y in labels.values()])
    x = np.ones((len(y), 2), np.float32)
    for row, features in (gaps or {}).items():
        x[row] = features
    owners = [name for name, y in labels.items() for _ in y]
    return learning.data.FederatedDataset.from_arrays({"x": x, "y": y, **columns}, owners)


def simulate(model, train, eval_data=None, **options):
    process = learning.fed_avg(model, optax.sgd(0.1), **options)
    return learning.simulate(
        process, train, rounds=1, clients_per_round=len(train), eval_data=eval_data, progress=False
    )


def report(model, train, eval_data=None, **options):
    """The first warning, which the filter above turns into an error."""
    with pytest.raises(RuntimeWarning) as warning:
        simulate(model, train, eval_data, **options)
    return str(warning.value)


def classifier(features):
    return learning.classifier(lambda key: jnp.zeros((2, 3)), lambda w, x: features(x) @ w)


def linen_classifier():
    from flax import linen

    return models.from_linen(linen.Dense(3), np.zeros((1, 2), "f"))


@pytest.mark.parametrize(
    ("make_model", "labels", "words"),
    [
        (lambda: LINEAR, [1, 2, 3], "0 to 2, such as 3"),
        (lambda: models.logistic_regression(2), [1, -1], "0 to 1, such as -1"),
        (lambda: classifier(jnp.tanh).with_metrics(), [-1, 1], "0 to 2, such as -1"),
        (linen_classifier, [1, 2, 3], "0 to 2, such as 3"),
    ],
    ids=["linear", "logistic", "classifier", "adapter"],
)
@pytest.mark.slow
def test_labels_that_stop_every_client_are_an_error(make_model, labels, words):
    with pytest.raises(ValueError, match=f"No client can train.*'a', 'b'.*`y`.*{words}"):
        simulate(make_model(), clients({"a": labels, "b": labels}))


def test_a_warning_names_the_clients_with_a_bad_label_and_no_others():
    train = clients({"a": [0, 1], "b": [7, 7, 0], "c": [2], "d": [0, -1]})

    assert "3 of the examples, held by 2 of 4 clients ('b', 'd')" in report(LINEAR, train)


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_a_warning_names_the_clients_with_non_finite_features(bad):
    train = clients({"a": [0, 1], "b": [1], "c": [2]}, {2: [1, bad]})

    assert "1 of 3 clients ('b'), have non-finite values (NaN or Inf) in `x`" in report(
        LINEAR, train
    )


def test_two_causes_that_together_stop_every_client_are_an_error():
    train = clients({"a": [3], "b": [1]}, {1: [math.nan, 1]})

    with pytest.raises(ValueError, match=r"\('b'\), have non-finite.*\('a'\), have labels"):
        simulate(LINEAR, train)


@pytest.mark.slow
def test_tokens_outside_the_vocabulary_are_reported():
    train = clients({"a": [1], "b": [1]}, x=np.int32([[1, 2], [1, 4]]))

    assert "('b'), have labels in `x`" in report(models.char_lstm(4, hidden=(2,)), train)


def test_a_users_own_loss_is_tried_on_a_non_finite_target():
    model = learning.Model(lambda key: 0.0, lambda w, batch, *_: (w - batch["price"]) ** 2)
    train = clients({"a": [0], "b": [0]}, {0: [math.nan, 0]}, price=[1, math.inf])

    message = report(model, train)

    assert "('b'), have non-finite values (NaN or Inf) in `price`" in message
    assert "`x`" not in message


@pytest.mark.slow
def test_gaps_that_the_model_fills_and_columns_that_it_never_reads_are_not_reported():
    train = clients({"a": [0], "b": [1]}, {0: [math.nan, 1], 1: [1, math.nan]}, note=[math.nan] * 2)

    run = simulate(classifier(jnp.nan_to_num), train, train)

    assert run.history[0]["train"]["num_examples"] == 2


def test_only_the_gaps_that_the_model_leaves_open_are_reported():
    model = classifier(lambda x: x.at[:, 0].set(jnp.nan_to_num(x[:, 0])))
    train = clients({"a": [0], "b": [1]}, {0: [math.nan, 1], 1: [1, math.nan]})

    assert "1 of 2 clients ('b')" in report(model, train)


def test_a_label_that_the_users_loss_ignores_is_not_reported():
    def loss(weights, batch, mask, key):
        output = LINEAR.loss(weights, batch | {"y": jnp.maximum(batch["y"], 0)}, mask, key)
        return output._replace(losses=output.losses * (batch["y"] != -100))

    run = simulate(dataclasses.replace(LINEAR, loss=loss), clients({"a": [0, -100]}))

    assert run.history[0]["train"]["rejected_clients"] == 0


def test_clients_whose_few_steps_miss_their_bad_example_only_get_a_warning():
    train = clients({"a": [0, 3], "b": [1, 3]})

    message = report(LINEAR, train, batch_size=1, local_steps=1, shuffle=False)

    assert "2 of 2 clients" in message


def test_bad_evaluation_data_gets_a_warning():
    message = report(LINEAR, clients({"a": [0]}), clients({"t": [3]}))

    assert message.startswith("In `eval_data`, 1 of the examples, held by 1 of 1 clients ('t')")


def test_one_bad_example_is_found_among_a_million_clients_on_disk(tmp_path):
    x = np.ones((1_000_000, 4), np.float32)
    x[987_654, 3] = math.nan
    columns = {"x": x, "y": np.zeros(len(x), np.int32)}
    learning.data.FederatedDataset.from_arrays(columns, np.arange(len(x))).save(tmp_path / "data")

    message = report(models.linear(4, 2), learning.data.load(tmp_path / "data"))

    assert "1 of 1,000,000 clients (987654)" in message
