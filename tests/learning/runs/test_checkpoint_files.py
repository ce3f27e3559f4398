"""Checkpoints under damage, full disks, interruptions and other releases."""

import collections
import contextlib
import json
import pathlib
import resource
import shutil
import signal
import zipfile
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from run_support import MODEL, TRAIN, assert_same_run, bits, contents, plain, simulate

import fedjax_core as fc
from fedjax_core import aggregators, learning

HERE = pathlib.Path(__file__).parent
SECOND, THIRD, FOURTH = (f"checkpoint-{number:08}.fc" for number in (2, 3, 4))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    simulate(4, checkpoint_dir=folder, checkpoint_every=1)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def rounds_run(rounds, folder):
    """Resumes, checks the outcome, and says which rounds that took."""
    seen = []
    run = simulate(rounds, checkpoint_dir=folder, callbacks=[lambda r, _: seen.append(r["round"])])
    assert_same_run(run, simulate(rounds))
    return seen


def test_the_two_latest_checkpoints_are_kept_and_nothing_else(folder):
    assert list(contents(folder)) == [THIRD, FOURTH]


def flip_a_weight(path):
    data, weight = path.read_bytes(), bits(learning.load_weights(path))[0]
    path.write_bytes(data.replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "flipped": flip_a_weight,
    "foreign": lambda path: fc.save(np.ones(3), path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(folder, damage):
    DAMAGE[damage](folder / FOURTH)

    with pytest.warns(RuntimeWarning, match=f"{FOURTH}.* Falling back to the one before, {THIRD}"):
        assert rounds_run(5, folder) == [4, 5]

    assert list(contents(folder)) == [
        THIRD,
        "checkpoint-00000004.damaged",
        "checkpoint-00000005.fc",
    ]


def test_if_both_are_damaged_nothing_starts_afresh(folder):
    for name in (THIRD, FOURTH):
        DAMAGE["cut"](folder / name)
    before = contents(folder)

    with pytest.raises(ValueError, match=f"(?s)Every checkpoint .* damaged.*{FOURTH}.*{THIRD}"):
        simulate(5, checkpoint_dir=folder)

    assert contents(folder) == before


@pytest.mark.parametrize("layer", ["archive", "checkpoint"])
def test_a_newer_format_is_not_taken_for_damage(folder, layer):
    if layer == "archive":
        with zipfile.ZipFile(folder / FOURTH, "w") as archive:
            archive.writestr("manifest.json", '{"format": "fedjax-core", "version": 99}')
    else:
        header = b'{"format": "fedjax-core checkpoint", "version": 99}'
        fc.save({"header": np.frombuffer(header, np.uint8)}, folder / FOURTH)
    before = contents(folder)

    with pytest.raises(ValueError, match=r"newer .*99.* Upgrade fedjax-core"):
        simulate(5, checkpoint_dir=folder)

    assert contents(folder) == before


def test_a_run_killed_while_it_wrote_checkpoint_4_resumes_from_3(folder):
    half = (folder / FOURTH).read_bytes()[:2000]
    (folder / FOURTH).unlink()
    (folder / ".0123456789abcdef.partial").write_bytes(half)

    assert rounds_run(4, folder) == [4]
    assert list(contents(folder)) == [THIRD, FOURTH]


@contextlib.contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_is_explained_and_leaves_the_last_checkpoint_whole(folder):
    before = contents(folder)

    with pytest.raises(OSError) as caught, files_limited_to(1000):
        simulate(9, checkpoint_dir=folder, checkpoint_every=1)

    caught.match(f"Cannot write the checkpoint of round 5 .* File too large. {FOURTH} is whole")
    assert contents(folder) == before
    assert rounds_run(6, folder) == [5, 6]


def test_a_log_that_fills_the_disk_is_named_and_mended_on_resuming(tmp_path):
    settings = {"checkpoint_dir": tmp_path, "log_dir": tmp_path}
    simulate(2, **settings)

    with pytest.raises(OSError) as caught, files_limited_to(20_000):
        simulate(200, **settings)
    simulate(200, **settings)

    caught.match("Cannot write the log .*history.jsonl: File too large")
    lines = (tmp_path / "history.jsonl").read_text().splitlines()
    assert [json.loads(line)["round"] for line in lines] == list(range(1, 201))


def test_a_folder_takes_one_run_at_a_time(tmp_path):
    def intrude(record, state):
        with pytest.raises(OSError, match="Another run is using"):
            simulate(9, checkpoint_dir=tmp_path)

    simulate(1, checkpoint_dir=tmp_path, callbacks=[intrude])

    assert rounds_run(2, tmp_path) == [2]


@pytest.fixture
def ctrl_c():
    """Python has no handler if the tests were started in the background."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_keeps_the_last_finished_round_unless_it_is_repeated(tmp_path, ctrl_c, presses):
    def press(record, state):
        for _ in range(presses * (record["round"] == 3)):
            ctrl_c()

    with pytest.raises(KeyboardInterrupt):
        simulate(100, checkpoint_dir=tmp_path, checkpoint_every=50, callbacks=[press])

    assert rounds_run(5, tmp_path) == {1: [4, 5], 2: [1, 2, 3, 4, 5]}[presses]


def test_ctrl_c_keeps_the_rounds_that_are_in_flight(tmp_path, ctrl_c):
    asked = []

    def cohort(number, generator):
        asked.append(number)
        if len(asked) == 20:
            ctrl_c()
        return [number % 5]

    with pytest.raises(KeyboardInterrupt):
        simulate(10_000, sampling=cohort, checkpoint_dir=tmp_path, log_dir=tmp_path)

    last = asked[-1]
    assert len((tmp_path / "history.jsonl").read_text().splitlines()) == last < 200
    assert bits(learning.load_weights(tmp_path)) == bits(
        simulate(last, sampling=cohort).state["model_weights"]
    )


def test_an_error_in_a_callback_keeps_the_round_and_the_callback_gets_it_again(tmp_path):
    with pytest.raises(ZeroDivisionError):
        simulate(9, checkpoint_dir=tmp_path, callbacks=[lambda r, _: 1 / (r["round"] - 3)])

    assert rounds_run(4, tmp_path) == [3, 4]


def test_weights_load_alone(folder):
    trained = plain().get_model_weights(simulate(4).state)

    for loaded in (learning.load_weights(folder), learning.load_weights(folder / FOURTH, MODEL)):
        assert jax.tree.structure(loaded) == jax.tree.structure(trained)
        assert bits(loaded) == bits(trained)
    with pytest.raises(ValueError, match=r"another model: `trainable/w` was float32\[2\]"):
        learning.load_weights(folder, learning.Model(lambda key: {"w": jnp.ones(3)}, MODEL.loss))
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        learning.load_weights(folder.parent)


def test_a_users_own_containers_and_metrics_come_back(tmp_path):
    Pair = collections.namedtuple("Pair", "low high")
    model = learning.Model(
        lambda key: Pair(jnp.zeros(2, jnp.bfloat16), jnp.ones(())),
        lambda w, batch, *_: batch["x"] @ w.low + w.high,
    )
    odd = {
        "pair": Pair(1.0, np.float32("inf")),
        "by_number": {1: (), 2: [np.arange(2, dtype="i4")]},
    }

    def finalize(state, trainable, update):
        measured = fc.federated_value(odd, fc.SERVER)
        return fc.MeasuredProcessOutput(state, trainable - update, measured)

    work = learning.local_training(model, optax.sgd(0.1), shuffle=False)
    parts = work, aggregators.MeanFactory(), learning.Finalizer(finalize)
    process = learning.compose(learning.Broadcaster(), *parts)

    simulate(1, process, checkpoint_dir=tmp_path)
    run = simulate(2, process, checkpoint_dir=tmp_path)

    assert_same_run(run, simulate(2, process))
    assert run.history[0]["finalizer"]["pair"].high == np.inf
    assert type(learning.load_weights(tmp_path, model).trainable) is Pair


def stored_run(rounds, folder, rate=0.25, **settings):
    """FedAvg on one client whose loss is `(w - 1) ** 2`. The stored files hold two rounds of it."""
    model = learning.Model(lambda key: jnp.zeros(()), lambda w, batch, *_: (w - batch["y"]) ** 2)
    data = learning.data.FederatedDataset.from_arrays({"y": [1.0]}, [0])
    process = learning.fed_avg(model, optax.sgd(rate), shuffle=False)
    settings = {"sampling": [[0]] * 3, "checkpoint_dir": folder} | settings
    return simulate(rounds, process, data, **settings)


@pytest.mark.filterwarnings("ignore:Resuming the checkpoint")
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_file_of_each_format_loads_and_resumes(tmp_path, version):
    shutil.copy(HERE / f"version_{version}" / SECOND, tmp_path)
    best = {"keep_best": ("train/loss", "max")} if version > 1 else {}

    assert learning.load_weights(tmp_path).trainable == 0.75
    run = stored_run(3, tmp_path, **best)

    assert run.history["train/loss"] == {1: 1, 2: 0.25, 3: 0.0625}
    assert run.state["model_weights"].trainable == 0.875
    assert run.cohorts == [[0]] * 3
    assert list(contents(tmp_path)) == [SECOND, THIRD]
    assert not best or (run.best.round, run.best.weights.trainable) == (1, 0.5)


@pytest.mark.filterwarnings("ignore:Resuming the checkpoint")
def test_a_file_of_version_1_takes_allowed_changes(tmp_path):
    shutil.copy(HERE / "version_1" / SECOND, tmp_path)
    changed = {"rate": 0.5, "sampling": [[0, 0]] * 3}

    stored_run(3, tmp_path, allow_changes=True, **changed)
    run = stored_run(3, tmp_path, **changed)

    assert run.state["model_weights"].trainable == 1
    assert run.cohorts == [None, None, [0, 0]]  # That version has only a digest of its cohorts.


def rewrite(path, header=(), **entries):
    content = fc.load(path)
    text = json.dumps(json.loads(content["header"].tobytes()) | dict(header)).encode()
    fc.save(content | entries | {"header": np.frombuffer(text, np.uint8)}, path)


def packed(text):
    return np.frombuffer(zlib.compress(text), np.uint8)


CRAFTED = {
    "a name that is a path": {"header": {"name": "../../elsewhere"}},
    "too many rounds": {"header": {"round": 10**15}},
    "a version that is text": {"header": {"version": "\x1b[2J"}},
    "changes that are no changes": {"header": {"changes": [7]}},
    "a best round that never ran": {"header": {"best": {"metric": "a", "mode": "min", "round": 9}}},
    "no history": {"history": np.zeros(9, np.uint8)},
    "text in the history": {
        "history": packed(b"".join(b'{"round":%d,"a":"text"}\n' % n for n in range(1, 5)))
    },
    "a client who is not there": {"cohort_members": np.full(8, 99, np.uint32)},
    "too few arrays": {"state": []},
}


@pytest.mark.parametrize("fault", CRAFTED)
def test_a_checkpoint_with_impossible_contents_counts_as_damaged(folder, fault):
    rewrite(folder / FOURTH, **CRAFTED[fault])

    with pytest.raises(ValueError, match="it is not a checkpoint") as caught:
        learning.load_weights(folder / FOURTH)

    assert str(caught.value).isprintable()


@pytest.mark.slow
def test_a_history_that_unpacks_far_beyond_its_size_is_refused(folder):
    packer = zlib.compressobj(strategy=zlib.Z_RLE)
    bomb = b"".join(packer.compress(bytes(2**20)) for _ in range(257)) + packer.flush()
    rewrite(folder / FOURTH, history=np.frombuffer(bomb, np.uint8))

    with pytest.raises(ValueError, match="unpacks to far more than its size"):
        learning.load_weights(folder / FOURTH)


def test_text_in_a_header_reaches_the_terminal_as_text(folder):
    escape = "\x1b[2J"
    identity = json.loads(fc.load(folder / FOURTH)["header"].tobytes())["identity"]
    rewrite(folder / FOURTH, {"weights": {escape: escape}, "changes": [[1, escape, True]]})

    assert simulate(4, checkpoint_dir=folder).changes == {1: [r"\x1b[2J"]}
    with pytest.raises(ValueError, match=r"`\\x1b\[2J` was \\x1b"):
        learning.load_weights(folder, MODEL)
    rewrite(folder / FOURTH, {"identity": identity | {"train": escape}})
    with pytest.raises(ValueError, match=r"data set was \\x1b"):
        simulate(5, checkpoint_dir=folder)


def test_a_bad_folder_is_named_before_training():
    with pytest.raises(NotADirectoryError, match="`checkpoint_dir` must be a folder"):
        simulate(1, checkpoint_dir=__file__)
    with pytest.raises(ValueError, match="local folder"):
        simulate(1, log_dir="gs://bucket/run")
    with pytest.raises(ValueError, match="`checkpoint_every` needs `checkpoint_dir`"):
        simulate(1, train=TRAIN, checkpoint_every=2)
