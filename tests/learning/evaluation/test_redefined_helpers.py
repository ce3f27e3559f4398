"""A notebook cell that defines a helper of the model is edited and run again."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_core as fc
from fedjax_core import learning
from support import Compilations

pytestmark = pytest.mark.usefixtures("one_device")

DATA = learning.data.FederatedDataset.from_clients(
    {name: {"y": np.float32([1, 3])} for name in "ab"}
)


class Notebook:
    """The loss is `(w - target(y))**2 / 2`, so one step of size 1 moves `w` to the mean target."""

    def __init__(self):
        self.target, self.first = (lambda y: y), (lambda: jnp.float32(0))
        self.model = learning.Model(lambda key: self.first(), self.loss)

    def loss(self, w, batch, mask, key):
        return (jnp.sum(w) - self.target(batch["y"])) ** 2 / 2


def personalized(model, w, data):
    result = learning.evaluate_personalization(model, w, data, optax.sgd(0.0), test_data=data)
    return result.after.pooled


@pytest.mark.parametrize(
    "evaluate",
    [learning.evaluate, lambda *inputs: learning.evaluate_clients(*inputs).pooled, personalized],
    ids=["pooled", "by client", "personalized"],
)
def test_evaluation_runs_the_helper_as_it_is_now(evaluate):
    notebook = Notebook()
    before = evaluate(notebook.model, 0.0, DATA)["loss"]

    notebook.target = lambda y: 2 * y

    assert (before, evaluate(notebook.model, 0.0, DATA)["loss"]) == ((1 + 9) / 4, (4 + 36) / 4)


def test_evaluation_sees_an_array_that_was_changed_in_place():
    notebook, table = Notebook(), np.float32([0, 0, 0, 2])
    notebook.target = lambda y: jnp.asarray(table)[y.astype(int)]
    before = learning.evaluate(notebook.model, 0.0, DATA)["loss"].item()

    table[3] = 4

    assert (before, learning.evaluate(notebook.model, 0.0, DATA)["loss"]) == (4 / 4, 16 / 4)


def test_a_new_process_of_an_old_model_has_the_shapes_that_init_now_gives():
    notebook = Notebook()
    learning.fed_avg(notebook.model, optax.sgd(1.0))

    notebook.first = lambda: jnp.zeros(2)
    process = learning.fed_avg(notebook.model, optax.sgd(0.5))
    state, _ = process.next(process.initialize(), DATA.cohort(["a"]))

    np.testing.assert_allclose(process.get_model_weights(state).trainable, [1, 1])


def test_evaluation_follows_a_redefined_broadcaster():
    def send(state, weights):
        shifted = fc.federated_map(lambda w: w._replace(trainable=w.trainable + shift), weights)
        return fc.MeasuredProcessOutput(state, fc.federated_broadcast(shifted), ())

    model, broadcaster, losses = Notebook().model, learning.Broadcaster(send), []
    for shift in (1.0, 2.0):  # noqa: B007
        losses.append(learning.evaluate(model, 0.0, DATA, broadcaster=broadcaster)["loss"])

    assert losses == [(0 + 4) / 4, (1 + 1) / 4]


@pytest.mark.parametrize("broadcaster", [None, learning.quantizing_broadcaster(8)])
def test_an_equal_model_is_not_compiled_again(broadcaster):
    learning.evaluate(Notebook().model, 0.0, DATA, broadcaster=broadcaster)

    with Compilations() as compilations:
        metrics = learning.evaluate(Notebook().model, 2.0, DATA, broadcaster=broadcaster)

    assert compilations.count == 0 and metrics["loss"] == (1 + 1) / 4


def test_models_that_differ_only_in_a_metrics_name_keep_their_own():
    def named(name):
        return learning.Model(
            Notebook().model.init,
            lambda w, batch, *_: learning.ModelOutput(batch["y"], {name: batch["y"]}),
        )

    assert [list(learning.evaluate(named(name), 0.0, DATA))[1] for name in "uv"] == ["u", "v"]


def simulated(process):
    """The weight after a round, and the loss that evaluation reports."""
    run = learning.simulate(
        process, DATA, rounds=1, clients_per_round=2, eval_data=DATA, progress=False
    )
    return process.get_model_weights(run.state).trainable, run.history[0]["eval"]["loss"]


@pytest.mark.parametrize("algorithm", [learning.fed_avg, learning.scaffold])
@pytest.mark.slow
def test_an_old_process_trains_and_evaluates_the_new_helper(algorithm):
    notebook = Notebook()
    process = algorithm(notebook.model, optax.sgd(1.0))
    assert simulated(process) == (2, (1 + 1) / 4)

    notebook.target = lambda y: 2 * y

    assert simulated(process) == (4, (4 + 4) / 4)


@pytest.mark.slow
def test_a_process_that_was_only_stepped_by_hand_follows_the_new_helper():
    notebook = Notebook()
    process = learning.fed_avg(notebook.model, optax.sgd(1.0))
    process.next(process.initialize(), DATA.cohort(["a", "b"]))

    notebook.target = lambda y: 2 * y

    assert simulated(process) == (4, (4 + 4) / 4)


def test_a_second_run_of_an_unchanged_process_compiles_nothing():
    process = learning.fed_avg(Notebook().model, optax.sgd(1.0))
    simulated(process)

    with Compilations() as compilations:
        assert simulated(process) == (2, (1 + 1) / 4)

    assert compilations.count == 0
