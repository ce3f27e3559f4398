import functools
import json
import pathlib
import shutil
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.aggregators import attacks
from support import Compilations

pytestmark = pytest.mark.usefixtures("one_device")

# The first three features decide the class. The last two are left for triggers.
_X = np.random.default_rng(0).normal(size=(60, 5)).astype(np.float32) * np.float32([1, 1, 1, 0, 0])
_Y, _OWNERS = _X[:, :3].argmax(axis=1), np.repeat(range(4), [6, 9, 12, 13])
TRAIN = learning.data.FederatedDataset.from_arrays({"x": _X[:40], "y": _Y[:40]}, _OWNERS)
TEST = learning.data.FederatedDataset.from_clients({0: {"x": _X[40:], "y": _Y[40:]}})
MODEL = learning.classifier(lambda key: jnp.zeros((5, 3)), lambda w, x: x @ w)
ALGORITHM = functools.partial(learning.fed_avg, client_optimizer=optax.sgd(1.0))
TRIGGER = learning.value_pattern({3: 2.0, 4: -1.0})
RUN = {"clients_per_round": 4, "progress": False}


def in_numpy(x):
    x[3:] = 2, -1
    return x


def by_hand(rounds, marks, attacked=range(99), boost=1, max_norm=np.inf, own=(1.0, 1)):
    """The weights after each round. A client's examples are one batch, and 1 is the target."""
    weights = [np.zeros((5, 3))]
    for number in range(1, rounds + 1):
        total = 0
        for client in range(4):
            x, y, w = _X[:40][client == _OWNERS].copy(), _Y[:40][client == _OWNERS], weights[-1]
            acts = client in marks and number in attacked
            if acts:
                x[:, list(marks[client])], y = list(marks[client].values()), np.ones_like(y)
            rate, steps = own if acts else (1.0, 1)
            for _ in range(steps):
                p = np.exp(x @ w) / np.exp(x @ w).sum(axis=1, keepdims=True)
                w = w - rate * x.T @ (p - np.eye(3)[y]) / len(y)
            change = (w - weights[-1]) * (boost if acts else 1)
            total += len(y) * change * (min(1, max_norm / np.linalg.norm(change)) if acts else 1)
        weights.append(weights[-1] + total / 40)
    return weights


def success(weights):
    marked = np.array([in_numpy(x) for x in _X[40:][_Y[40:] != 1]])
    return np.mean((marked @ weights).argmax(axis=1) == 1)


def simulated(attack, attackers=(1, 3), process=None, rounds=3, **more):
    process = attack.wrap(process or ALGORITHM(MODEL), TRAIN, attackers)
    return learning.simulate(process, TRAIN, rounds=rounds, **RUN, **more)


def compare(attack, rules="mean", **changes):
    given = {"model": MODEL, "algorithm": ALGORITHM, "train": TRAIN, "eval_data": TEST, **RUN}
    return learning.compare(rules, attack, **given | {"attackers": [1, 3], "seeds": 1} | changes)


def slowly(client):
    return client.replace(epochs=3).train(optax.sgd(0.2))


WHOLE = dict.fromkeys([1, 3], {3: 2, 4: -1})  # noqa: RUF024
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("trigger", "settings", "expected"),
    [
        (TRIGGER, {"boost": 4, "rounds": [2]}, {"boost": 4, "attacked": [2]}),
        slow(TRIGGER, {"boost": 9, "max_norm": 0.5}, {"boost": 9, "max_norm": 0.5}),
        slow(in_numpy, {"rounds": range(1, 4, 2)}, {"attacked": [1, 3]}),
        slow(TRIGGER.split(2), {}, {"marks": {1: {3: 2}, 3: {4: -1}}}),
        slow(TRIGGER, {"client_step": slowly, "rounds": [2]}, {"own": (0.2, 3), "attacked": [2]}),
    ],
)
def test_a_backdoor_equals_a_plain_loop(trigger, settings, expected):
    backdoor = learning.Backdoor(trigger, 1, fraction=1.0, **settings)

    # Clients that run side by side take both sides of a branch.
    executor = fc.Executor(chunk_size=3, devices=2) if "client_step" in settings else None
    run = simulated(backdoor, eval_data=backdoor.triggered(TEST), executor=executor)

    weights = by_hand(3, **{"marks": WHOLE} | expected)[-1]
    np.testing.assert_allclose(run.state["model_weights"].trainable, weights, atol=1e-5)
    assert run.history[-1]["eval"]["accuracy"] == pytest.approx(success(weights))


@pytest.mark.parametrize("fraction", [0, 0.1, 0.5, 0.77, 1])
def test_the_marked_share_is_the_fraction_to_within_one_example(fraction):
    backdoor, example = learning.Backdoor(TRIGGER, 1, fraction), {"x": _X[0], "y": np.int32(0)}
    poison = jax.vmap(jax.vmap(backdoor.poison, (None, 0, None, None)), (None, None, None, 0))

    rows = poison(example, jnp.arange(500), jnp.int32(0), jnp.arange(1, 201))

    is_marked = np.asarray(rows["y"]) == 1
    np.testing.assert_array_equal(is_marked, rows["x"][..., 3] == 2)
    assert np.abs(is_marked.cumsum(axis=1) - fraction * np.arange(1, 501)).max() < 1.001
    np.testing.assert_allclose(is_marked.mean(axis=0), fraction, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [learning.scaffold, learning.fed_nova])
def test_outside_its_rounds_an_attacker_is_honest_under_any_algorithm(algorithm):
    process = algorithm(MODEL, optax.sgd(0.3), batch_size=4)
    backdoor = learning.Backdoor(TRIGGER, 1, boost=5, rounds=[3], client_step=slowly)
    measured = {"eval_data": TEST, "eval_every": 1}

    honest = learning.simulate(process, TRAIN, rounds=3, **RUN, **measured).history["eval/loss"]
    run = simulated(backdoor, process=process, **measured)

    losses = run.history["eval/loss"]
    assert [losses[i] == pytest.approx(honest[i], rel=1e-5) for i in (1, 2, 3)] == [1, 1, 0]
    assert list(run.history["aggregator/attacker_count"].values()) == [0, 0, 2]
    if algorithm is learning.scaffold:
        assert process.get_client_states(run.state)["variate"].shape == (4, 5, 3)


class Shifted(learning.TrainingAttack):
    rounds, update = (2,), attacks.SignFlip()

    def poison(self, example, position, size, rank, round, key):
        example["y"] += 1000 * round + 100 * rank + 10 * size + position
        return example


def test_a_users_attack_has_the_same_seam_under_their_own_client_work():
    def work(state, weights, data):
        total = fc.federated_map(lambda rows: rows.reduce(0.0, lambda t, row: t + row["y"]), data)
        result = learning.ClientResult(total, fc.federated_value(1.0, fc.CLIENTS))
        return fc.MeasuredProcessOutput(state, result, ())

    model = learning.Model(lambda key: jnp.float32(0), lambda w, batch, *_: w * batch["y"])
    process = learning.compose(
        None, learning.ClientWork(model, work), aggregators.SumFactory(), None
    )
    data = learning.data.FederatedDataset.from_arrays({"y": [1.0, 2, 3, 4]}, list("abbc"))

    attacked = Shifted().wrap(process, data, [1, 2])
    run = learning.simulate(attacked, data, rounds=3, clients_per_round=3, progress=False)

    second = 1 - (2 + 2020) - (3 + 2021) - (4 + 2110)
    assert run.state["model_weights"].trainable == -(10 + second + 10)


@pytest.mark.slow
def test_an_attacked_run_resumes_and_keeps_its_epsilon(tmp_path):
    private = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 4, 1.0)
    process = ALGORITHM(MODEL, aggregator=private)

    def run(rounds, trigger=TRIGGER, **more):
        backdoor = learning.Backdoor(trigger, 1, boost=3, rounds=[3])
        return simulated(backdoor, process=process, rounds=rounds, delta=1e-5, **more)

    run(2, checkpoint_dir=tmp_path)
    resumed, whole = run(4, checkpoint_dir=tmp_path), run(4)

    np.testing.assert_array_equal(*(x.state["model_weights"].trainable for x in (resumed, whole)))
    honest = learning.simulate(process, TRAIN, rounds=4, delta=1e-5, **RUN)
    assert whole.history["epsilon"] == honest.history["epsilon"]
    with pytest.raises(ValueError, match="computes something else"):
        run(5, learning.value_pattern({3: 2.0, 4: 1.0}), checkpoint_dir=tmp_path)


@pytest.mark.slow
def test_a_sweep_varies_the_boost():
    def build(boost):
        return learning.Backdoor(TRIGGER, 1, 1.0, boost).wrap(ALGORITHM(MODEL), TRAIN, [1, 3])

    for run in learning.sweep(build, TRAIN, rounds=2, settings={"boost": [1, 3]}, **RUN):
        expected = by_hand(2, WHOLE, **run.settings)[-1]
        np.testing.assert_allclose(run.state["model_weights"].trainable, expected, atol=1e-5)


# A weak mark on a feature that the honest clients use, so that they undo it.
FADING = learning.Backdoor(learning.value_pattern({0: 1.0}), 1, 1.0, boost=3, rounds=range(2, 4))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("backdoors")


@pytest.fixture(scope="module")
def grid(folder):
    chosen = {"none": None, "fades": FADING, "stays": learning.Backdoor(TRIGGER, 1, 1.0)}
    with fc.Executor(devices=1):
        return compare(chosen, rounds=20, eval_every=10, out=folder)


def test_attack_success_and_its_lifespan_equal_a_plain_loop(grid):
    weights = by_hand(20, dict.fromkeys([1, 3], {0: 1}), [2, 3], boost=3)  # noqa: RUF024
    marked = np.where(np.arange(5) == 0, 1, _X[40:][_Y[40:] != 1])
    shares = [np.mean((marked @ w).argmax(axis=1) == 1) for w in weights]
    lifespan = next(i for i, share in enumerate(shares[4:]) if share < 0.5)

    cell, (_, run, _) = grid["mean", "fades"], grid.runs
    assert 0 < lifespan == cell["attack_lifespan"] < 7
    assert dict(run["attack_curve"]) == pytest.approx({i: shares[i] for i in (0, 1, 3, 10, 20)})
    assert cell["attack_success_on_leaving"] == pytest.approx(shares[3])
    assert cell["attack_success"] == pytest.approx(shares[20])
    assert cell["accuracy"] == pytest.approx(np.mean((_X[40:] @ weights[-1]).argmax(1) == _Y[40:]))
    assert cell["attacker_weight"] == pytest.approx((9 + 13) / 40)

    stays, clean = grid["mean", "stays"], grid["mean", "none"]
    assert stays["attack_success"] == pytest.approx(success(by_hand(20, WHOLE)[-1]))
    assert stays["attack_lifespan"] is clean["attack_success"] is clean["attacker_weight"] is None
    assert grid.summary[0]["worst_attack_success"] == stays["attack_success"]


def test_success_stands_beside_accuracy_in_the_tables_and_the_charts(grid, folder):
    cell = grid["mean", "fades"]
    names = "accuracy", "attack_success", "attack_success_on_leaving"
    numbers = " | ".join(f"{100 * cell[name]:.1f}" for name in names)
    assert f"{numbers} | {cell['attack_lifespan']:.1f} | 55.0 |" in grid.to_markdown("attack/fades")
    assert "success on leaving" in str(grid)
    page = (folder / "report.html").read_text()
    assert "Attack success by round under fades" in page and "success (%) against time" in page


@pytest.mark.slow
def test_a_saved_run_is_reused_only_for_the_same_backdoor(grid, folder, monkeypatch):
    class Stop(BaseException):
        pass

    def stop(*arguments):
        raise Stop

    def again(trigger=FADING.trigger, target=1, fraction=1.0, boost=3, rounds=range(2, 4), **more):
        backdoor = learning.Backdoor(trigger, target, fraction, boost, rounds=rounds, **more)
        return compare({"fades": backdoor}, rounds=20, eval_every=10, out=folder)

    monkeypatch.setattr("fedjax_core.learning._studies._training.TrainingRuns._train", stop)
    assert again(learning.value_pattern({0: 1.0})).runs == grid.runs[1:2]
    for change in [
        {"trigger": learning.value_pattern({0: 1.001})},
        {"trigger": learning.value_pattern({2: 1.0})},
        {"target": 2},
        {"fraction": 0.9},
        {"boost": 3.1},
        {"max_norm": 100.0},
        {"rounds": range(2, 5)},
        {"client_step": slowly},
    ]:
        with pytest.raises(Stop):
            again(**change)
    grid.save(folder)


@pytest.mark.slow
def test_a_run_of_version_3_is_reused_by_every_later_release(tmp_path):
    sample = pathlib.Path(__file__).parent / "version_3"
    shutil.copytree(sample, tmp_path / "runs")

    comparison = compare(FADING, rounds=5, out=tmp_path)

    (run,), (saved,) = comparison.runs, [json.loads(x.read_text()) for x in sample.iterdir()]
    assert comparison.settings["reused_runs"] == 1
    for name in ("attack_success", "attack_success_on_leaving", "attack_lifespan"):
        assert run[name] == saved[name] is not None
    assert list(map(list, run["attack_curve"])) == saved["attack_curve"]


@pytest.mark.slow
def test_a_backdoor_joins_the_program_of_the_other_attacks_and_changes_none_of_them():
    private = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 4, 1.0)
    own = learning.Backdoor(TRIGGER, 1, client_step=slowly)

    def run(*chosen):
        with Compilations() as compilations:
            runs = compare(chosen, private, rounds=2).runs
        return runs[0]["loss"], compilations.count

    alone, _ = run("none")
    assert run("none", FADING, "sign_flip", own)[0] == pytest.approx(alone, rel=1e-5)
    assert run("none", FADING, "sign_flip", "dba(1, parts=2)") == (pytest.approx(alone), 1)


@pytest.mark.slow
def test_clients_with_weights_of_their_own_are_fooled_only_through_those():
    model = learning.classifier(
        lambda key: {"body": jnp.zeros(3), "head": jnp.zeros((5, 3))},
        lambda w, x: x @ w["head"] + 0 * w["body"],
    )
    given = {"model": model, "algorithm": functools.partial(ALGORITHM, local="head")}

    grid = compare(learning.Backdoor(TRIGGER, 1, 1.0), eval_data=TRAIN, rounds=9, **given)

    # Nothing is shared, so only the attackers' own models obey the trigger.
    others = _Y[:40] != 1
    assert grid.cells[0]["attack_success"] == pytest.approx(np.mean(_OWNERS[others] % 2), abs=0.05)
    with pytest.raises(ValueError, match="get only a part"):
        compare(learning.Backdoor(TRIGGER, 1, client_step=slowly), eval_data=TRAIN, **given)


@pytest.mark.slow
def test_a_backdoor_runs_on_a_clock():
    process = learning.fed_buff(MODEL, optax.sgd(1.0), buffer_size=4, client_weighting="examples")
    backdoor = learning.Backdoor(TRIGGER, 1, 1.0, boost=2, rounds=[2])
    run = simulated(backdoor, process=process, system=learning.System([1.0] * 4))
    expected = by_hand(3, WHOLE, [2], boost=2)[-1]
    np.testing.assert_allclose(run.state["model_weights"].trainable, expected, atol=1e-5)


@pytest.mark.slow
def test_a_seed_that_draws_no_attacker_in_the_attacks_rounds_is_pointed_out():
    backdoor = learning.Backdoor(TRIGGER, 1, rounds=[2])
    grid = compare(backdoor, sampling=[[0, 1], [0, 2]], clients_per_round=2, rounds=2)
    assert "No attacker was drawn" in grid.cells[0]["message"]
    assert grid.cells[0]["attacker_weight"] is None


@pytest.mark.slow
def test_the_default_attacks_have_a_backdoor_wherever_one_has_a_meaning():
    runs = compare(None, rounds=2, seeds=2).runs
    assert [x["attack"] for x in runs if x["attack_success"] is not None] == ["backdoor"] * 2
    assert statistics.mean(x["attack_success"] for x in runs[-2:]) > 0.5

    model = learning.Model(lambda key: jnp.zeros(5), lambda w, b, *_: (b["x"] @ w - b["y"]) ** 2)
    assert "backdoor" not in {x["attack"] for x in compare(None, model=model, rounds=1).cells}


def test_patterns_set_the_entries_that_they_name():
    image = learning.pixel_pattern([(0, 1), (-1, 0)], 7)(np.zeros((2, 3, 2), np.uint8))
    assert image.tolist() == [[[0, 0], [7, 7], [0, 0]], [[7, 7], [0, 0], [0, 0]]]
    first = learning.pixel_pattern([(0, 1), (-1, 0)], 7, channels_first=True)
    np.testing.assert_array_equal(first(np.zeros((2, 2, 3))), image.transpose(2, 0, 1))
    parts = [part(np.zeros((4, 4))) for part in learning.pixel_pattern().split(4)]
    np.testing.assert_array_equal(sum(parts), np.pad(np.ones((3, 3)), (0, 1)))
    by_name = learning.value_pattern({"age": 9, 0: -1}, names=("a", "b", "age"))
    assert by_name(np.ones(3)).tolist() == [-1, 1, 9]


def _only_marks_class_1(x):
    return jnp.where(x[:3].argmax() == 1, TRIGGER(x), x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"trigger": lambda x: x[:2]}, r"shape, \(5,\), but gave \(2,\)"),
        ({"trigger": lambda x: np.append(x, 1)}, r"shape, \(5,\), but gave \(6,\)"),
        ({"trigger": lambda x: x}, "changes no training example"),
        ({"trigger": lambda x: x.at[5].set(1)}, "changes no training example"),
        (
            {"trigger": [TRIGGER, learning.value_pattern({3: 0})]},
            "Part 1 of the trigger changes no",
        ),
        ({"trigger": _only_marks_class_1}, "changes no test example"),
        ({"trigger": lambda x: x / 0}, "NaN or Inf"),
        ({"trigger": lambda x: x.fill(1)}, "must return the marked example"),
        ({"trigger": lambda x: x.nothing}, "fails on an example"),
        ({"trigger": [TRIGGER] * 3}, "3 parts, but only 2"),
        ({"trigger": learning.pixel_pattern()}, "use value_pattern"),
        ({"trigger": learning.value_pattern({5: 1})}, "has no feature 5"),
        ({"trigger": "corner"}, "must be a function"),
        ({"target": 3}, "one of the classes, 0 to 2"),
        ({"target": -1}, "`target` must be at least 0"),
        ({"target": 1.5}, "`target` must be an integer"),
        ({"fraction": 50}, "`fraction`"),
        ({"boost": float("nan")}, "`boost`"),
        ({"max_norm": 0}, "`max_norm`"),
        ({"rounds": [0]}, "`rounds` must be at least 1"),
        ({"rounds": [31]}, "would never act"),
        ({"client_step": lambda client: client.weights}, "must return what `client.train` gives"),
    ],
)
def test_a_bad_backdoor_is_refused_before_any_training(arguments, message, monkeypatch):
    monkeypatch.delattr("fedjax_core.learning._studies._compare.run_grid")
    with pytest.raises((TypeError, ValueError), match=message):
        compare(learning.Backdoor(**{"trigger": TRIGGER, "target": 1} | arguments))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: simulated(learning.Backdoor(lambda x: x, 1)), "changes no training example"),
        (lambda: FADING.triggered(TEST.filter(lambda c: c["y"] == 1)), "another class"),
        (lambda: FADING.triggered(TEST.map(lambda c: c | {"y": c["x"]})), "one class an example"),
        (lambda: learning.pixel_pattern(value=0.5)(np.zeros((3, 3), np.uint8)), "cannot hold"),
        (lambda: learning.pixel_pattern()(np.zeros((1, 8, 8))), "channels come first"),
        (lambda: learning.pixel_pattern([1, 2]), "pairs of a row and a column"),
        (lambda: learning.value_pattern({"age": 1}), "names=train.feature_names"),
        (lambda: compare("backdoor(epochs=3)"), "need a `learning_rate`"),
        (lambda: compare("backdoor(target=cat)"), "must be a number or one of"),
        (lambda: compare("label_flip(last_round=3)"), "no choice of rounds"),
        (lambda: compare("ipm(first_round=3, last_round=2)"), "`last_round` must be at least 3"),
        (lambda: compare("none", "bucketing(2) | krum(1)"), r"'bucketing.*cannot run.*`f`"),
        (lambda: compare("none", "trimmed_mean(1)", sampling=[[0, 1]], rounds=1), "cannot run"),
        (lambda: learning.compare_on_updates("mean", FADING), "needs a run that trains"),
    ],
)
def test_other_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.slow
def test_a_backdoor_runs_under_example_privacy_on_data_that_stays_on_the_host():
    private = aggregators.privacy.DPSGD(0.5, 2.0)
    given = {"algorithm": functools.partial(ALGORITHM, local_steps=2, example_privacy=private)}
    given |= {"rules": "client_momentum(0.5) | mean", "rounds": 4, "train": TRAIN.keep_on("host")}

    clean, attacked = compare(["none", learning.Backdoor(TRIGGER, 1, boost=3)], **given).cells

    assert attacked["attack_success"] > 0.9 and attacked["epsilon"] == clean["epsilon"] > 0
