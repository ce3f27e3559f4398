"""optax's transformations that are random, or need more than a mean gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from algorithm_support import BOWL, SLOPE, clients, one_round, trajectory

from fedjax_core import learning

SGD = optax.sgd(1.0)
ALGORITHMS = {
    "fed_avg": learning.fed_avg,
    "fed_prox": functools.partial(learning.fed_prox, proximal_strength=0),
    "scaffold": learning.scaffold,
    "fed_nova": learning.fed_nova,
    "mime_lite": learning.mime_lite,
}
FLAT = learning.Model(lambda key: jnp.zeros(4000), lambda w, b, mask, key: 0 * w.sum() * b["x"])
NOISY = optax.noisy_sgd(1.0, eta=1.0, gamma=0.0, key=0)


def noise_from(first_state, as_key=lambda state: state, as_state=lambda key: key):
    """It steps by standard normal noise."""

    def update(gradient, state, params=None):
        key, rest = jax.random.split(as_key(state))
        return jax.random.normal(key, gradient.shape), as_state(rest)

    return optax.GradientTransformation(lambda params: first_state, update)


def injected_noise(rate, key):
    def update(gradient, count, params=None):
        return rate * jax.random.normal(jax.random.fold_in(key, count), gradient.shape), count + 1

    return optax.GradientTransformation(lambda params: jnp.int32(0), update)


RAW = noise_from(np.uint32([0, 0]))
NESTED = {
    "by_round": learning.by_round(optax.noisy_sgd, lambda round: 1.0, eta=1.0, gamma=0.0, key=0),
    "injected": learning.by_round(
        optax.inject_hyperparams(injected_noise), lambda round: 1.0, key=jax.random.key(0)
    ),
    "partition": optax.apply_if_finite(optax.partition({"all": NOISY}, "all"), 1),
    "raw": optax.apply_if_finite(RAW, 1),
    "key data": noise_from(np.uint32([0, 0]), jax.random.wrap_key_data, jax.random.key_data),
}


def assert_independent(process, deviation):
    """Two rounds of one seed, and one of another, move the weights by unrelated noise."""
    data, moves = clients(*[[0]] * 8), []
    for seed, rounds in ((0, 2), (7, 1)):
        state = process.initialize(seed)
        for _ in range(rounds):
            state = process.set_model_weights(state, np.zeros(4000, np.float32))
            weights, _, state = one_round(process, data, state=state)
            moves.append(weights.trainable)
    assert np.std(moves, axis=1) == pytest.approx(deviation, rel=0.05)
    np.testing.assert_allclose(np.corrcoef(moves), np.eye(3), atol=0.06)


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        *(pytest.param(name, NOISY, id=name) for name in ALGORITHMS),
        *(pytest.param("fed_avg", optimizer, id=name) for name, optimizer in NESTED.items()),
        *(pytest.param(name, RAW, id=f"raw {name}") for name in ("fed_nova", "mime_lite")),
    ],
)
@pytest.mark.slow
def test_a_client_optimizers_noise_differs_by_seed_round_client_and_step(name, optimizer):
    process = ALGORITHMS[name](FLAT, optimizer, local_steps=2).for_population(8)
    assert_independent(process, (2 / 8) ** 0.5)


@pytest.mark.parametrize("optimizer", [NOISY, RAW], ids=["typed", "raw"])
@pytest.mark.slow
def test_the_server_optimizers_noise_differs_by_seed_and_round(optimizer):
    assert_independent(learning.fed_sgd(FLAT, optimizer), 1)


def test_the_noise_of_fine_tuning_differs_by_client():
    model = learning.Model(SLOPE.init, lambda w, b, mask, key: jax.lax.stop_gradient(w) * b["x"])
    tuned = learning.evaluate_personalization(model, 0.0, clients(*[[1, 1]] * 200), NOISY)
    assert np.std(list(tuned.after.per_client["loss"].values())) == pytest.approx(1, rel=0.2)


def test_unsigned_counters_are_not_taken_for_keys():
    counting = optax.GradientTransformation(
        lambda params: jnp.uint32([1, 2]), lambda g, n, params=None: (-g * n.sum(), n + 1)
    )
    process = learning.fed_avg(SLOPE, counting, local_steps=2)
    assert one_round(process, clients([1]))[0].trainable == -(3 + 5)


# On a bowl, Polyak's step is loss / gradient^2 = 1/2, which goes half of the way.
POLYAK = optax.polyak_sgd()


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        *((name, POLYAK) for name in ALGORITHMS if name != "mime_lite"),
        ("fed_avg", learning.by_round(optax.inject_hyperparams(optax.polyak_sgd), lambda r: 1.0)),
    ],
)
@pytest.mark.slow
def test_a_client_optimizer_gets_the_mean_loss_of_the_real_rows(name, optimizer):
    process = ALGORITHMS[name](BOWL, optimizer, batch_size=2, shuffle=False).for_population(1)
    assert one_round(process, clients([8, 8, 16]))[0].trainable == pytest.approx(10)


def test_random_rounds_of_fed_prox_with_polyak_steps_equal_a_plain_loop():
    rng = np.random.default_rng(0)
    rows = [rng.normal(3, 2, size).astype(np.float32) for size in rng.integers(1, 8, 9)]
    cohorts, w, expected = [rng.choice(9, 3, replace=False) for _ in range(6)], 0.0, []
    for ids in cohorts:
        ends = np.full(3, w)
        for i, x in enumerate(rows[i] for i in ids):
            for batch in np.split(x, range(3, len(x), 3)):
                loss = np.mean((ends[i] - batch) ** 2) / 2 + 0.3 * (ends[i] - w) ** 2 / 2
                gradient = ends[i] - batch.mean() + 0.3 * (ends[i] - w)
                ends[i] -= min(loss / gradient**2, 1) * gradient
        w = np.average(ends, weights=[len(rows[i]) for i in ids])
        expected.append(w)
    process = learning.fed_prox(BOWL, POLYAK, proximal_strength=0.3, batch_size=3, shuffle=False)
    assert trajectory(process, clients(*rows), cohorts)[0] == pytest.approx(expected, 1e-4)


def test_the_rate_falls_when_the_loss_stops_falling():
    optimizer = optax.chain(SGD, optax.contrib.reduce_on_plateau(factor=0.5, patience=1))
    process = learning.fed_avg(SLOPE, optimizer, batch_size=1, shuffle=False)
    # The losses are 0, -1 and 2.
    assert one_round(process, clients([1, 1, -1]))[0].trainable == -1 - 1 + 0.5


def test_a_line_search_minimises_the_loss_with_fed_proxs_term():
    search = optax.chain(SGD, optax.scale_by_backtracking_linesearch(9, decrease_factor=0.25))
    process = learning.fed_prox(BOWL, search, proximal_strength=3, local_steps=2)
    # (w - 8)^2 / 2 + 3 w^2 / 2 is least at 2. Without the term, the first trial of 8 would pass.
    assert one_round(process, clients([8]))[0].trainable == pytest.approx(2)


@pytest.mark.slow
def test_lbfgs_finds_each_clients_optimum():
    process = learning.fed_avg(BOWL, optax.lbfgs(), local_steps=2)
    assert one_round(process, clients([3], [1, 11]))[0].trainable == pytest.approx(5)


@pytest.mark.parametrize(("opaque", "steps"), [(True, 1), (False, 2)])
def test_sam_steps_on_the_gradient_further_uphill(opaque, steps):
    sam = optax.contrib.sam(optax.sgd(0.25), optax.sgd(0.5), opaque_mode=opaque)
    process = learning.fed_avg(BOWL, sam, local_steps=steps)
    assert one_round(process, clients([8]))[0].trainable == 0.25 * (8 + 4)


def test_sophia_gets_the_loss_for_its_curvature():
    sophia = optax.contrib.sophia(1.0, b1=0, b2=0, gamma=1, weight_decay=0, clip_threshold=5)
    # The first step knows no curvature, and is clipped. The second is Newton's.
    process = learning.fed_avg(BOWL, sophia, local_steps=2)
    assert one_round(process, clients([8]))[0].trainable == pytest.approx(5 + 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: learning.fed_avg(BOWL, SGD, POLYAK),
        lambda: learning.fed_sgd(BOWL, learning.by_round(optax.lbfgs, lambda round: 1.0)),
        lambda: learning.mime_lite(BOWL, optax.contrib.momo()),
    ],
)
def test_the_server_has_no_loss_to_give(make):
    with pytest.raises(TypeError, match=r"needs the loss .* steps at the server"):
        one_round(make(), clients([1]))


def test_an_argument_that_nobody_can_give_is_named():
    optimizer = optax.GradientTransformationExtraArgs(
        lambda params: (), lambda g, state, params=None, *, hessian, **more: (g, state)
    )
    with pytest.raises(TypeError, match=r"`update` lacks .*'hessian'"):
        one_round(learning.fed_avg(BOWL, optimizer), clients([1]))


MATRIX = learning.Model(lambda key: jnp.zeros((3, 3)), lambda w, b, mask, key: w.sum() * b["x"])
DP_SGD = optax.contrib.dpsgd(0.1, 1.0, 0.0, 0, momentum=0.9)
CLIP_EACH = optax.stateless(lambda g, _: optax.per_example_global_norm_clip([g], 1.0)[0][0])


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.contrib.dpsgd(0.1, 1.0, 0.0, 0),
        DP_SGD,
        optax.chain(CLIP_EACH, optax.adam(0.1)),
        optax.chain(CLIP_EACH, POLYAK),
        optax.masked(optax.chain(CLIP_EACH, optax.adam(0.1)), True),
        optax.apply_if_finite(DP_SGD, 1),
        optax.MultiSteps(DP_SGD, 2),
        learning.by_round(
            optax.contrib.dpsgd, lambda r: 0.1, l2_norm_clip=1, noise_multiplier=0, key=0
        ),
    ],
)
def test_a_transformation_of_per_example_gradients_is_refused(optimizer):
    with pytest.raises(TypeError, match="one gradient for each example"):
        one_round(learning.fed_avg(MATRIX, optimizer), clients([1]))
    with pytest.raises(TypeError, match="one gradient for each example"):
        learning.fed_sgd(MATRIX, optimizer)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_refuses_dp_sgd(name):
    with pytest.raises(TypeError, match="one gradient for each example"):
        one_round(ALGORITHMS[name](MATRIX, DP_SGD).for_population(1), clients([1]))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adafactor(0.1, min_dim_size_to_factor=2),
        optax.sm3(0.1),
        optax.contrib.muon(0.1),
        optax.chain(optax.centralize(), optax.lamb(0.1)),
        optax.flatten(optax.adam(0.1)),
        optax.MultiSteps(optax.adam(0.1), 2),
        optax.stateless(lambda g, w: -w * optax.tree.norm(g)),
    ],
)
def test_a_transformation_that_works_along_axes_is_not_refused(optimizer):
    weights = learning.ModelWeights(jnp.zeros((3, 3)))
    state = jax.eval_shape(learning.optimizer_finalizer(optimizer).initialize, weights)
    assert jax.tree.structure(state) == jax.tree.structure(optimizer.init(weights.trainable))
