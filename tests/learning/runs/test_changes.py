"""A resume notices every change, also after an upgrade, and the unchanged call goes on."""

import json
import os
import pathlib
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import released_runs
from run_support import MODEL, TRAIN, assert_same_run, contents, dataset, fed_avg, simulate

import fedjax_core as fc
from fedjax_core import aggregators, learning
from support import assert_matches, plain

pytestmark = pytest.mark.usefixtures("one_device")

UPGRADED = "Resuming the checkpoint. It was written under other versions"
LABELLED = released_runs.TRAIN


def rewritten(folder, copy, change):
    """A copy of the latest checkpoint, in whose identity `change` has edited something."""
    latest = max(folder.glob("checkpoint-*.fc"))
    content = fc.load(latest)
    header = json.loads(content["header"].tobytes())
    change(header["identity"])
    content["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    fc.save(content, copy / latest.name)
    return copy


def as_from_another_release(identity):
    identity["versions"]["fedjax-core"] = "0.0.1"
    identity["round"]["digest"] = "another"


def classifier(rate=0.1, momentum=0.5, boundary=1000, clip=1e3, noise=0.5, model=None, **more):
    """Apart from the rate and the noise, these have no effect on the first round."""
    noisy = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(noise, 4, 1.0)
    server = optax.sgd(optax.piecewise_constant_schedule(1.0, {boundary: 0.5}), momentum)
    return learning.fed_prox(
        model or learning.models.mlp(3, 2, hidden=(4,)),
        optax.chain(optax.clip(more.pop("gradient_clip", 1e3)), optax.sgd(rate)),
        server,
        aggregator=aggregators.zeroing_factory(clip, noisy),
        **{"proximal_strength": 0.25} | more,
    )


def train(rounds, folder=None, **settings):
    shared = {"clients_per_round": 4, "eval_data": released_runs.TEST, "checkpoint_dir": folder}
    return simulate(rounds, classifier(**settings), LABELLED, **shared)


LATE_CHANGES = {
    "momentum": (0.75, "`server_optimizer` has changed.*new: 0.75"),
    "boundary": (1001, "`server_optimizer` has changed"),
    "gradient_clip": (2e3, "`client_optimizer` has changed"),
    "clip": (2e3, r"aggregator was zeroing_factory\(1000.*is now zeroing_factory\(2000"),
    "noise": (0.5000001, "`aggregator` has changed"),
    "proximal_strength": (0.5, "`proximal_strength` was 0.25, and is now 0.5"),
    "shuffle": (False, "`shuffle` was True, and is now False"),
}


def assert_refuses(folder, name):
    before, (value, message) = contents(folder), LATE_CHANGES[name]
    with pytest.raises(ValueError, match=f"(?s){message}.*allow_changes=True"):
        train(4, folder, **{name: value})
    assert contents(folder) == before


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    train(2, folder := tmp_path_factory.mktemp("saved"))
    return folder


@pytest.mark.parametrize("name", LATE_CHANGES)
@pytest.mark.slow
def test_after_an_upgrade_a_change_that_shows_only_later_is_refused(saved, tmp_path, name):
    assert_refuses(rewritten(saved, tmp_path, as_from_another_release), name)


@pytest.mark.slow
def test_the_unchanged_call_resumes_although_our_model_and_aggregator_trace_anew(saved, tmp_path):
    def upgrade(identity):
        as_from_another_release(identity)
        parts, evaluation = identity["parts"], identity["evaluations"][""]
        for part in (parts["model"], parts["aggregator"], evaluation["model"]):
            part["digest"] = "another"

    with pytest.warns(RuntimeWarning, match=UPGRADED):
        run = train(4, rewritten(saved, tmp_path, upgrade))

    assert_same_run(run, train(4))


@pytest.mark.slow
def test_an_upgrade_that_changes_the_results_is_refused(saved, tmp_path):
    def upgrade(identity):
        as_from_another_release(identity)
        identity["first_step"] = [1.005 * x for x in identity["first_step"]]

    with pytest.raises(ValueError, match="the first has another result"):
        train(4, rewritten(saved, tmp_path, upgrade))


def test_a_damaged_identity_is_named(saved, tmp_path):
    with pytest.raises(ValueError, match="description of the run is damaged"):
        train(4, rewritten(saved, tmp_path, lambda identity: identity.update(round=3)))


def capped(cap):
    """It prints as a built-in does, whatever its cap."""

    def step(process, state, value, weight):
        clipped = fc.federated_map(lambda x: jax.tree.map(lambda y: y.clip(max=cap), x), value)
        return process.next(state, clipped, weight)

    return aggregators.wrap(aggregators.MeanFactory(), step, description="MeanFactory()")


def with_rule(limit):
    """A model whose loss is the same for any limit, and whose gradient is cut off there."""

    @jax.custom_vjp
    def identity(x):
        return x

    identity.defvjp(lambda x: (x, None), lambda _, g: (g.clip(max=limit),))
    return learning.Model(MODEL.init, lambda w, *x: MODEL.loss({"w": identity(w["w"])}, *x))


def own_algorithm(rate, **settings):
    work = learning.local_training(MODEL, optax.sgd(0.1), shuffle=False)
    server = learning.optimizer_finalizer(optax.sgd(1.0, rate))
    return learning.compose(
        learning.Broadcaster(), work, aggregators.MeanFactory(), server, **settings
    )


OWN_CODE = {
    "aggregator": lambda x: fed_avg(aggregator=capped(1e3 * x)),
    "derivative": lambda x: fed_avg(with_rule(1e3 * x)),
    "algorithm": lambda x: own_algorithm(x, settings={"algorithm": "mine", "momentum": x}),
}


@pytest.mark.parametrize("name", OWN_CODE)
@pytest.mark.slow
def test_users_own_code_is_compared_across_an_upgrade(name, tmp_path):
    simulate(1, OWN_CODE[name](0.5), checkpoint_dir=tmp_path)
    rewritten(tmp_path, tmp_path, as_from_another_release)

    with pytest.raises(ValueError, match="a round computes something else"):
        simulate(2, OWN_CODE[name](0.75), checkpoint_dir=tmp_path)
    with pytest.warns(RuntimeWarning, match=UPGRADED):
        simulate(2, OWN_CODE[name](0.5), checkpoint_dir=tmp_path)


@pytest.mark.slow
def test_a_process_that_states_no_settings_needs_an_equal_program(tmp_path):
    simulate(1, own_algorithm(0.5), checkpoint_dir=tmp_path)
    rewritten(tmp_path, tmp_path, lambda identity: identity["versions"].update(jax="0.0.1"))
    simulate(2, own_algorithm(0.5), checkpoint_dir=tmp_path)
    rewritten(tmp_path, tmp_path, as_from_another_release)

    with pytest.raises(ValueError, match=r"(?s)states no settings.*allow_changes=True"):
        simulate(3, own_algorithm(0.5), checkpoint_dir=tmp_path)
    run = simulate(3, own_algorithm(0.5), checkpoint_dir=tmp_path, allow_changes=True)
    assert list(run.changes) == [2]


def with_fixed(array):
    def init(key):
        return learning.ModelWeights(MODEL.init(key), jnp.asarray(array))

    return fed_avg(learning.Model(init, lambda w, *x: MODEL.loss(w.trainable, *x)))


@pytest.mark.slow
def test_any_change_of_one_entry_of_the_initial_state_is_refused(tmp_path):
    generator = np.random.default_rng(0)
    fixed = generator.normal(size=3000).astype(np.float32)
    fixed[:3] = 0, np.inf, np.nan
    simulate(1, with_fixed(fixed), checkpoint_dir=tmp_path)
    anywhere = generator.integers(3, 3000)
    last_bit = anywhere, np.nextafter(fixed[anywhere], np.float32(9))

    for index, value in [(0, -np.inf), (0, np.nan), (1, -np.inf), (2, 0), last_bit]:
        changed = fixed.copy()
        changed[index] = value
        with pytest.raises(ValueError, match=r"initial value of `.*non_trainable` differs"):
            simulate(2, with_fixed(changed), checkpoint_dir=tmp_path)
    assert len(simulate(2, with_fixed(fixed), checkpoint_dir=tmp_path).history) == 2


def test_one_initializer_may_round_differently_but_a_given_state_may_not(tmp_path):
    def other_bits(identity):
        identity["initial"]["model_weights/trainable/w"] = "sha256:0"

    process = fed_avg()
    simulate(1, process, checkpoint_dir=tmp_path)
    rewritten(tmp_path, tmp_path, other_bits)

    with pytest.raises(ValueError, match="initial value"):
        simulate(2, process, checkpoint_dir=tmp_path, initial_state=process.initialize())
    assert_same_run(simulate(2, process, checkpoint_dir=tmp_path), simulate(2, process))


def test_a_process_whose_key_is_fresh_entropy_resumes_with_the_saved_key(tmp_path):
    def process():
        noisy = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 2, 1.0)
        mean = noisy.create("float32")

        @fc.federated_computation(mean.state_type, fc.type_of(TRAIN.cohort([0])))
        def step(state, cohort):
            state, result, _ = mean.next(state, fc.federated_value(1.0, fc.CLIENTS))
            return state, result

        return fc.IterativeProcess(mean.initialize, step)

    first = process()
    simulate(1, first, checkpoint_dir=tmp_path)

    assert_same_run(simulate(2, process(), checkpoint_dir=tmp_path), simulate(2, first))


@pytest.mark.slow
def test_an_evaluation_keeps_its_meaning_but_others_may_come_and_go(tmp_path):
    def norm(power):
        return lambda state: {"w": float(np.linalg.norm(state["model_weights"][0]["w"], power))}

    def resume(rounds, **evaluations):
        return simulate(rounds, eval_data=evaluations, checkpoint_dir=tmp_path)

    resume(1, test=TRAIN, norm=norm(2))
    resume(2, other=dataset(np.zeros(31)))

    with pytest.raises(ValueError, match="gives another `norm/w`"):
        resume(3, norm=norm(1))
    with pytest.raises(ValueError, match="evaluation data set `test` was"):
        resume(3, test=dataset(np.zeros(31)))
    assert list(resume(3, test=TRAIN, norm=norm(2)).history["eval/norm/w"]) == [3]


@pytest.mark.slow
def test_a_write_to_a_reference_counts(tmp_path):
    def process(scale):
        def update(updates, params):
            cell = jax.new_ref(updates["w"])
            cell[...] *= scale
            return {"w": cell[...]}

        return fed_avg(server=optax.stateless(update))

    simulate(1, process(-1.0), checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="a round computes something else"):
        simulate(2, process(-0.5), checkpoint_dir=tmp_path)


def robust(spec="robust", momentum=0.9, rate=0.2):
    """By default, the call whose checkpoint the release stored as `adaptive`."""
    return learning.fed_avg(
        learning.models.mlp(3, 2, hidden=(4,)),
        optax.sgd(rate, momentum=0.5),
        learning.server_momentum(1.0, momentum),
        batch_size=4,
        aggregator=aggregators.from_spec(spec),
    )


@pytest.mark.parametrize(
    ("process", "message"),
    [
        (lambda: robust(momentum=0.75), "`server_optimizer` has the new constant 0.75"),
        (lambda: robust(rate=1.0), "the first has another result"),
    ],
)
@pytest.mark.slow
def test_a_checkpoint_of_the_release_is_compared_as_far_as_it_allows(process, message, tmp_path):
    stored = pathlib.Path(released_runs.__file__).parent / "released/33efbc1/adaptive"
    folder = shutil.copytree(stored, tmp_path / "run")

    with pytest.raises(ValueError, match=message):
        simulate(3, process(), LABELLED, clients_per_round=4, seed=3, checkpoint_dir=folder)


# Each keeps the results, and changes what is traced: the round, and the built-in model.
EDITS = {
    "_util/_trees.py": """
_select = select
def select(condition, yes, no):
    return _select(~condition, no, yes)
""",
    "learning/models/_losses.py": """
_cross_entropy = cross_entropy
def cross_entropy(logits, labels):
    return _cross_entropy(1.0 * logits, labels)
""",
}


def compare(folder, momentum=0.5):
    def algorithm(model, aggregator):
        server = optax.sgd(1.0, momentum)
        return learning.fed_avg(model, optax.sgd(0.1), server, aggregator=aggregator)

    shared = {"train": LABELLED, "eval_data": released_runs.TEST, "progress": False}
    return learning.compare(
        "median", "ipm", algorithm=algorithm, seeds=1, rounds=2, out=folder, **shared
    )


def sweep(rounds, folder, momentum=0.5):
    return learning.sweep(
        lambda rate: classifier(rate, momentum),
        LABELLED,
        settings={"rate": [0.1, 0.2]},
        rounds=rounds,
        clients_per_round=4,
        checkpoint_dir=folder,
        progress=False,
    )


@pytest.mark.slow
def test_what_a_changed_copy_of_the_library_wrote_resumes_only_unchanged(tmp_path):
    copy = tmp_path / "library/fedjax_core"
    for package, name in ((fc, ""), (aggregators, "aggregators"), (learning, "learning")):
        skipped = shutil.ignore_patterns("aggregators", "learning", "__pycache__")
        shutil.copytree(pathlib.Path(package.__file__).parent, copy / name, ignore=skipped)
    for path, text in EDITS.items():
        (copy / path).write_text((copy / path).read_text("utf-8") + text, "utf-8")
    paths = os.pathsep.join([str(copy.parent), *sys.path])
    command = [sys.executable, __file__, tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, cwd=tmp_path, check=True)

    for name in LATE_CHANGES:
        assert_refuses(tmp_path / "run", name)
    with pytest.warns(RuntimeWarning, match=UPGRADED):
        run = train(4, tmp_path / "run")
    assert_matches(run.state["model_weights"], plain(train(4).state["model_weights"]))

    with pytest.raises(ValueError, match="server_optimizer` has changed"):
        sweep(3, tmp_path / "sweep", momentum=0.75)
    with pytest.warns(RuntimeWarning, match=UPGRADED):
        assert len(sweep(3, tmp_path / "sweep")[1].history) == 3

    assert compare(tmp_path / "comparison", momentum=0.75).settings["reused_runs"] == 0
    assert compare(tmp_path / "comparison").settings["reused_runs"] == 1


if __name__ == "__main__":
    written = pathlib.Path(sys.argv[1])
    train(2, written / "run")
    sweep(2, written / "sweep")
    compare(written / "comparison")
