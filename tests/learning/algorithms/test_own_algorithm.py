"""Algorithms that users write, on the parts that the built-in ones use."""

import ast
import importlib
import inspect
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from algorithm_support import BOWL, NAN, SLOPE, clients, one_round, trajectory

import fedjax_core as fc
from fedjax_core import aggregators, learning
from support import Compilations, plain

EXAMPLE = str(Path(__file__).parents[3] / "examples" / "own_algorithm.py")
SGD = optax.sgd(1.0)


@pytest.mark.parametrize(
    "path",
    sorted(Path(inspect.getsourcefile(learning.fed_avg)).parent.glob("_[a-z]*.py")),
    ids=lambda path: path.name,
)
def test_a_built_in_algorithm_uses_only_public_names_and_ends_in_compose(path):
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            assert not any("._" in alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "fedjax_core.learning" if node.level else node.module
            assert "._" not in module
            if module.startswith("fedjax_core"):
                public = importlib.import_module(module).__all__
                assert {alias.name for alias in node.names} <= set(public)
        elif isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_") or node.attr == "_replace"
        elif isinstance(node, ast.keyword):
            assert not (node.arg or "").startswith("_")
    (algorithm,) = (x for x in tree.body if getattr(x, "name", None) in learning.__all__)
    assert ast.unparse(algorithm.body[-1]).startswith("return compose(")


def test_the_example_equals_a_plain_loop():
    rows = [[1, 2], [5], [-3, 0, 9], [4], [NAN]]
    cohorts = [[0, 1], [2, 4], [4], [1, 2, 3], [0, 3]]
    w, remembered, expected = 0.0, np.zeros(5), []
    for ids in cohorts:
        updates = {}
        for i in set(ids) - {4}:
            own = w
            for x in rows[i]:
                own -= 0.25 * (own - x)
            updates[i] = w - own
        if updates:
            w -= remembered.mean() + np.mean([u - remembered[i] for i, u in updates.items()])
            remembered[list(updates)] = list(updates.values())
        expected.append(w)

    fed_varp = runpy.run_path(EXAMPLE)["fed_varp"]
    process = fed_varp(BOWL, optax.sgd(0.25), batch_size=1, shuffle=False).for_population(5)
    weights, state = trajectory(process, clients(*rows), cohorts)
    assert weights == pytest.approx(expected, 1e-5)
    assert plain(process.get_client_states(state)) == pytest.approx(remembered, 1e-5)


@pytest.mark.slow
def test_the_example_learns_the_digits():
    run = runpy.run_path(EXAMPLE, run_name="__main__")["run"]
    assert run.history[-1]["eval"]["accuracy"] > 0.85


def algorithm(client_step, model=SLOPE, through=None, **settings):
    work = learning.local_training(model, None, client_step=client_step, **settings)
    return learning.compose(None, work, through, None)


def test_a_custom_gradient_sees_the_weights_and_the_batch():
    def gradient(plain, w, batch, mask, key):
        return plain + w + jnp.sum(batch["x"] ** 2, where=mask)

    process = algorithm(lambda c: c.train(SGD, gradient=gradient), batch_size=2, shuffle=False)
    weights, metrics, _ = one_round(process, clients([1, 3, 2]))
    # Steps of 2 + 0 + 10, and of 2 - 12 + 4. The second batch's loss is -12 * 2.
    assert (weights.trainable, metrics["train"]["loss"]) == (-6, -24 / 3)


@pytest.mark.slow
def test_a_client_can_train_twice_from_other_weights_and_with_other_settings():
    def client_step(client):
        personal = client.replace(weights=client.state, model=BOWL, epochs=2)
        return client.train(SGD).send(state=personal.train(optax.sgd(0.5)).weights)

    process = algorithm(client_step, initialize_client=lambda weights: weights).for_population(3)
    weights, state = trajectory(process, clients([16], [32], [NAN]), [[0, 2], [0, 1]])
    assert weights == [-16, -40]
    assert plain(process.get_client_states(state).trainable) == [15, 24, 0]


def test_a_client_can_choose_its_weight_and_is_rejected_if_that_is_not_finite():
    def client_step(client):
        trained = client.train(SGD)
        return trained.send(weight=1 / trained.update)

    weights, metrics, _ = one_round(algorithm(client_step), clients([1], [4], [0]))
    assert weights.trainable == pytest.approx(-2 / 1.25)
    assert metrics["train"]["rejected_clients"] == 1


def send_twice(client):
    trained = client.train(SGD)
    return trained.send({"a": trained.update, "b": jnp.stack([trained.update] * 2)})


def test_an_upload_of_another_shape_is_clipped_whole_and_the_server_step_reads_it():
    def server_step(server):
        return {}, server.aggregate["a"] + fc.federated_map(jnp.sum, server.aggregate["b"])

    process = algorithm(
        send_twice,
        through=aggregators.clipping_factory(3**0.5, aggregators.MeanFactory()),
        server_step=server_step,
        upload_like=lambda w: {"a": w, "b": jnp.zeros(2)},
    )
    assert one_round(process, clients([7]))[0].trainable == pytest.approx(-3)
    assert process.upload_type == fc.to_type("<a=float32,b=float32[2]>")


def test_direct_values_reach_the_server_step_and_only_shared_state_is_broadcast():
    def client_step(client):
        trained = client.train(SGD)
        return trained.send(trained.update + client.shared, direct=trained.update)

    def server_step(server):
        inputs = server.state, fc.federated_max(server.direct)
        return fc.federated_map(lambda state, x: dict(state, most=x), inputs), server.aggregate

    process = algorithm(
        client_step,
        server_step=server_step,
        initialize=lambda weights, population: {"most": 0.0, "unshared": jnp.zeros(1000)},
        shared=lambda state: state["most"],
    )
    data = clients([1], [5], [NAN])
    weights, state = trajectory(process, data, [[0, 1, 2], [0]])
    assert weights == [-3, -3 - (1 + 5)]
    assert fc.communication(process.next.specialize(state, data.cohort([0]))).broadcast < 1000


def test_a_server_step_that_is_not_finite_skips_the_round():
    work = learning.local_training(SLOPE, SGD, server_step=lambda s: ({}, s.aggregate / 0.0))
    weights, metrics, _ = one_round(learning.compose(None, work, None, None), clients([1]))
    assert (weights.trainable, metrics["skipped"]) == (0, 1)


def test_work_in_the_federated_language_can_have_a_server_step_and_know_the_population():
    def send_ones(state, weights, data):
        one = fc.federated_value(1.0, fc.CLIENTS)
        return fc.MeasuredProcessOutput(state, learning.ClientResult(one, one), ())

    work = learning.ClientWork(
        SLOPE,
        send_ones,
        lambda weights, population: float(population),
        server_step=lambda server: (server.state * 2, server.aggregate * server.state),
        needs_population=True,
    )
    process = learning.compose(None, work, None, None).for_population(3)
    weights, state = trajectory(process, clients([0]), [[0], [0]])
    assert weights == [-3, -9]
    with pytest.raises(ValueError, match="keep no state"):
        process.get_client_states(state)


@pytest.mark.parametrize(
    ("client_step", "settings", "words"),
    [
        (lambda c: c.train(SGD).update, {}, "must return what `client.train` gives"),
        (lambda c: c.train(SGD).send(direct=1.0), {}, "no `server_step`"),
        (lambda c: c.train(SGD).send(state=1.0), {}, "needs `initialize_client`"),
        (lambda c: c.train(0.1), {}, "optax optimizer"),
        (send_twice, {}, "upload_like"),
        (lambda c: c.train(SGD), {"initialize": lambda w, n: {"round": 0}}, "are taken"),
        (lambda c: c.train(SGD), {"server_step": lambda s: ({"new": 1}, s.aggregate)}, "new"),
    ],
)
def test_a_mistake_in_an_algorithm_is_named(client_step, settings, words):
    with pytest.raises(TypeError, match=words):
        one_round(algorithm(client_step, **settings), clients([1]))


def test_a_process_shows_its_aggregator_and_settings_at_any_size():
    median = aggregators.MedianFactory()
    process = learning.scaffold(SLOPE, SGD, epochs=3, aggregator=median).for_population(2)
    assert process.aggregator is median
    assert set(process.settings) == {"algorithm", *inspect.signature(learning.scaffold).parameters}
    assert (process.settings["algorithm"], process.settings["epochs"]) == ("scaffold", 3)
    assert algorithm(lambda client: client.train(SGD)).settings is None


@pytest.mark.slow
def test_a_process_with_tables_compiles_once_and_follows_a_redefined_helper():
    helpers = {"slope": lambda x: x}
    model = learning.Model(SLOPE.init, lambda w, batch, mask, key: w * helpers["slope"](batch["x"]))
    process, data = learning.scaffold(model, SGD), clients([3])
    assert one_round(process.for_population(1), data)[0].trainable == -3
    with Compilations() as compiled:
        one_round(process.for_population(1), data)
    assert compiled.count == 0
    helpers["slope"] = jnp.square
    assert one_round(process.for_population(1), data)[0].trainable == -9


def test_a_client_trains_outside_a_round():
    data = fc.Sequence.from_arrays({"x": np.float32([1, 2, 6])})
    client = learning.Client(SLOPE, learning.ModelWeights(jnp.float32(0)), data, jax.random.key(0))
    trained = client.replace(batch_size=1).train(SGD)
    assert (trained.update, trained.steps, client.gradient().update) == (9, 3, 3)


def hidden(factory):
    """A factory that holds `factory` where no search of attributes finds it."""

    class Hidden(aggregators.AggregationFactory):
        is_weighted = factory.is_weighted

        def create(self, *types, population=None):
            return factory.create(*types)

    return Hidden()


PRIVATE = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1, 2, 1)


def test_a_private_mechanism_in_a_closure_never_skips_a_round():
    process = learning.fed_avg(SLOPE, SGD, aggregator=hidden(PRIVATE))
    weights, metrics, _ = one_round(process, clients([1]), [])
    assert metrics["skipped"] == 0
    assert weights.trainable != 0


def remembering_loss(weights, batch, mask, key):
    total = jnp.sum(batch["x"], where=mask)
    return learning.ModelOutput(weights.trainable * batch["x"], non_trainable=total)


REMEMBERING = learning.Model(lambda key: learning.ModelWeights(0.0, 0.0), remembering_loss)


@pytest.mark.parametrize(
    ("make", "model", "factory", "words"),
    [
        (learning.fed_avg, REMEMBERING, PRIVATE, "non-trainable"),
        (learning.fed_avg, SLOPE, aggregators.MeanFactory(PRIVATE), "cannot be weighted"),
        (learning.scaffold, SLOPE, PRIVATE, "around the private aggregator"),
        (learning.fed_nova, SLOPE, PRIVATE, "around the private aggregator"),
        (learning.mime_lite, SLOPE, PRIVATE, "aggregate_gradients=True"),
    ],
)
def test_nothing_goes_around_a_private_mechanism_in_a_closure(make, model, factory, words):
    with pytest.raises(ValueError, match=words):
        one_round(make(model, SGD, aggregator=hidden(factory)).for_population(1), clients([1]))
