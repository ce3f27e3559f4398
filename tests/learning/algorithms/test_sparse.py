"""Sparse updates of an embedding table give the dense result, at the cost of the rows in use."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from personal_support import assert_close

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.learning.data import FederatedDataset

pytestmark = pytest.mark.usefixtures("one_device")

ITEMS, SGD = 12, optax.sgd(0.1)
WATCHED = {0: [3, 3, 11, 0, 7], 1: [7], 2: [], 3: [-1, 2, 0]}
DATA = FederatedDataset.from_clients(
    {i: {"item": np.int32(x), "y": np.float32(x) % 3} for i, x in WATCHED.items()}
)
COHORTS = [[0, 1], [2, 3, 1], [2], [0, 3]]


def recommender(look_up=lambda table, ids, mask, key: table[ids], items=ITEMS):
    def init(key):
        return {"items": jax.random.normal(key, (items, 2)), "user": jnp.array([0.5, -1.0])}

    def loss(w, batch, mask, key):
        return (look_up(w["items"], batch["item"], mask, key) @ w["user"] - batch["y"]) ** 2 / 2

    return learning.Model(init, loss)


def final(process, cohorts=COHORTS):
    process = process.for_population(DATA)
    state = process.initialize()
    for ids in cohorts:
        state, metrics = process.next(state, DATA.cohort(ids))
        assert metrics["train"]["rejected_clients"] == 0
    return process.get_model_weights(state).trainable, metrics


def test_a_recommender_equals_a_plain_loop(executor):
    process = learning.fed_avg(
        recommender(), SGD, batch_size=1, shuffle=False, local="user", sparse={"items": 4}
    )
    first = process.get_model_weights(process.for_population(4).initialize()).trainable
    items, users = np.float64(first["items"]), np.tile(first["user"], (4, 1))
    for ids in COHORTS:
        change, total = 0 * items, sum(len(WATCHED[i]) for i in ids)
        for i in ids:
            own = items.copy()
            for item in WATCHED[i]:
                error = 0.1 * (own[item] @ users[i] - item % 3)
                own[item], users[i] = own[item] - error * users[i], users[i] - error * own[item]
            change += (own - items) * len(WATCHED[i]) / max(total, 1)
        items += change
    weights, metrics = final(process)
    assert_close(weights["items"], items)
    assert metrics["train"]["sparse_rows"] == 4 + 3


def case(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


def private():
    return aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.1, 2, 0.5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("fed_avg", {"aggregator": private()}, id="private"),
        case("fed_avg", {"aggregator": aggregators.MedianFactory()}, id="median"),
        case("fed_avg", {"aggregator": aggregators.UnweightedMeanFactory()}, id="unweighted"),
        case("fed_avg", {"server_optimizer": learning.server_adam(0.1)}, id="adam"),
        case("fed_prox", {"proximal_strength": 1}, id="fed_prox"),
        case("fed_nova", {}, id="fed_nova"),
        case("fed_sgd", {}, id="fed_sgd"),
        case("fed_rep", {"local": "user"}, id="fed_rep"),
        case("fed_recon", {"local": "user", "reconstruction_optimizer": SGD}, id="fed_recon"),
    ],
)
def test_any_aggregator_and_algorithm_gives_its_dense_result(name, settings):
    build, momentum = getattr(learning, name), optax.sgd(0.1, 0.5)
    dense, sparse = (
        final(build(recommender(), momentum, batch_size=2, sparse=limits, **settings))[0]
        for limits in (None, {"items": 6})
    )
    assert_close(sparse, dense)


@pytest.mark.parametrize(
    "look_up",
    [
        pytest.param(lambda t, ids, mask, key: t[jnp.where(mask, ids, 5)], id="masked"),
        case(lambda t, ids, *_: t[ids] - t[(ids * 5 + 1) % ITEMS], id="twice"),
        case(lambda t, ids, *_: jnp.take(t, ids + 3, 0, fill_value=0), id="filled"),
        case(lambda t, ids, *_: jnp.take(t, ids + 3, 0, mode="clip"), id="clipped"),
        case(lambda t, ids, *_: t[ids[:, None] + np.arange(-1, 1)].sum(1), id="bag"),
    ],
)
def test_any_way_of_looking_up_rows_gives_the_dense_result(look_up):
    dense, sparse = (
        final(learning.fed_avg(recommender(look_up), SGD, batch_size=2, sparse=limits))[0]
        for limits in (None, {"items": 9})
    )
    assert_close(sparse, dense)


@pytest.mark.slow
def test_a_flax_embedding_that_checks_its_shape_works():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, ids):
            return nn.Dense(1)(nn.Embed(ITEMS, 3, name="items")(ids))[:, 0]

    def loss(outputs, batch):
        return (outputs - batch["y"]) ** 2

    model = learning.models.from_linen(Net(), np.int32([0, 1]), inputs="item", loss=loss)
    dense, sparse = (
        final(learning.fed_avg(model, SGD, batch_size=2, sparse=limits))[0]
        for limits in (None, {"*items*": 4})
    )
    assert_close(sparse, dense)


def test_the_bits_follow_the_rows_and_not_the_table():
    def bits(items, rows):
        process = learning.fed_avg(recommender(items=items), SGD, sparse={"items": rows})
        typed = process.next.specialize(jax.eval_shape(process.initialize), DATA.cohort([0]))
        return np.array([process.upload_bits, *fc.communication(typed)])

    # Four rows of two floats with their indices, the user's two floats, and the weight twice.
    assert (small := bits(ITEMS, 4))[0] == 32 * (4 * 3 + 2 + 2)
    assert bits(10**6, 4).tolist() == small.tolist()
    assert (bits(ITEMS, 5) - small).tolist() == [32 * 3, 32 * 2, 32 * 3]


@pytest.mark.parametrize(
    ("look_up", "limits", "message"),
    [
        (lambda t, ids, *_: t[ids], {"items": 3}, "touches more than 3 rows of `items`"),
        (lambda t, ids, *_: t[ids] - t.mean(0), {"items": 4}, "whole array to `reduce_sum`"),
        (lambda t, ids, _, key: t[jax.random.permutation(key, ids)], {"items": 4}, "random key"),
        (lambda t, ids, *_: t[t[ids].argmax(1)], {"items": 4}, "depend on its weights"),
        (lambda t, ids, *_: t[ids], {"item": 4}, "'item', which matches no parameter"),
        (lambda t, ids, *_: t[ids], "items", "`sparse` must map"),
        (lambda t, ids, *_: t[ids], {"items": 0}, "sparse\\['items'\\]"),
    ],
)
@pytest.mark.filterwarnings("ignore:The model's loss mixes the rows")
def test_what_would_lose_rows_is_refused(look_up, limits, message):
    with pytest.raises((TypeError, ValueError), match=message):
        final(learning.fed_avg(recommender(look_up), SGD, sparse=limits), [[0]])


def test_parts_that_need_the_whole_table_are_refused():
    model, sparse = recommender(), {"items": 4}
    with pytest.raises(ValueError, match="around the broadcaster"):
        learning.fed_avg(model, SGD, sparse=sparse, broadcaster=learning.quantizing_broadcaster(8))
    with pytest.raises(ValueError, match="only some rows"):
        learning.local_training(model, SGD, sparse=sparse, initialize_client=lambda w: w)

    def step(client):
        return client.train(SGD, gradient=lambda plain, *_: plain)

    work = learning.local_training(model, SGD, sparse=sparse, client_step=step)
    with pytest.raises(ValueError, match="would look up the wrong ones"):
        final(learning.compose(None, work, None, None))
