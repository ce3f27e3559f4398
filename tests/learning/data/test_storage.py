import hashlib
import json
import shutil
import threading
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data_support import plain

import fedjax_core as fc
from fedjax_core import learning
from fedjax_core.learning.data import FederatedDataset, load, partition_iid

VERSION_1 = Path(__file__).with_name("version_1")


@pytest.fixture(scope="module")
def population():
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(1.5, 1, 400).astype(int)
    return FederatedDataset.from_clients(
        {
            f"c{i}": {"x": rng.normal(size=(size, 3)), "y": rng.integers(0, 2, size)}
            for i, size in enumerate(sizes)
        }
    )


def test_format_version_1_stays_readable_and_is_what_is_written(tmp_path):
    data = load(VERSION_1)

    assert plain(data) == {
        "007": {"x": [[0.5, 1, 0]], "y": [0], "note": ["é"]},
        "7": {"x": [[1.5, 0, 1], [2.5, 1, 0]], "y": [1, 0], "note": ["a", ""]},
    }
    assert data.classes == {"sex": ("f", "m"), "y": ("ill", "well")}
    assert data.feature_names == ("dose", "sex=f", "sex=m")
    data.select(data.client_ids).save(tmp_path / "again")
    for file in VERSION_1.iterdir():
        assert (tmp_path / "again" / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16, jnp.bfloat16, np.complex64])
def test_a_saved_data_set_comes_back_mapped_and_jax_takes_it_without_a_copy(tmp_path, dtype):
    column = np.arange(6).reshape(3, 2).astype(dtype)
    data = FederatedDataset.from_clients({2**40: {"../a b": column}, -1: []})
    data.save(tmp_path / "a/b")

    saved = load(tmp_path / "a/b")

    np.testing.assert_array_equal(saved.columns["../a b"], column, strict=True)
    assert (saved.client_ids.tolist(), saved.sizes.tolist()) == ([-1, 2**40], [0, 3])
    assert saved.fingerprint == data.fingerprint
    pointers = [
        x.unsafe_buffer_pointer() for x in jax.tree.leaves(saved.cohort([-1])) if x.ndim == 2
    ]
    assert pointers == [saved.columns["../a b"].ctypes.data]


def test_an_interrupted_save_leaves_nothing_and_no_save_replaces_anything(tmp_path, monkeypatch):
    def interrupt(*_):
        assert not (tmp_path / "a").exists()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("os.replace", interrupt)
        load(VERSION_1).save(tmp_path / "a")
    assert not list(tmp_path.iterdir())

    (tmp_path / "thesis.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "thesis.txt"):
        with pytest.raises(FileExistsError, match="never replaced"):
            load(VERSION_1).save(path)
    assert (tmp_path / "thesis.txt").read_text() == "mine"


@pytest.mark.parametrize("name", sorted(file.name for file in VERSION_1.iterdir()))
def test_a_damaged_saved_data_set_is_refused(tmp_path, name):
    folder = shutil.copytree(VERSION_1, tmp_path / "a")
    whole = (folder / name).read_bytes()
    for contents in (b"", whole[:20][:-2], whole[:-2], b"[1]", b"foreign"):
        (folder / name).write_bytes(contents)
        with pytest.raises(ValueError, match="a is a damaged data set"):
            load(folder)


def test_a_later_version_asks_for_an_upgrade(tmp_path):
    manifest = shutil.copytree(VERSION_1, tmp_path / "a") / "fedjax-core.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))

    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        load(tmp_path / "a")


def test_the_fingerprint_covers_ids_sizes_names_types_and_values():
    def fingerprint(ids=(1, 1, 2), **columns):
        return FederatedDataset.from_arrays(columns or {"y": [0, 0, 0]}, ids).fingerprint

    described = b'[[1, 2], {"y": "int32"}]' + np.int64([2, 1]).tobytes() + bytes(12)
    assert fingerprint() == hashlib.sha256(described).hexdigest()
    others = [fingerprint((1, 2, 2)), fingerprint(["1", "1", "2"]), fingerprint(z=[0, 0, 0])]
    others += [fingerprint(y=y) for y in ([0.0] * 3, [[0]] * 3, [0, 0, 1])]
    assert len({fingerprint(), *others}) == 7


def test_conversion_holds_a_small_part_of_the_data_in_memory(tmp_path, monkeypatch, container):
    container(16 << 20)
    monkeypatch.setattr("fedjax_core.learning.data._storage.BLOCK_BYTES", 1 << 19)
    monkeypatch.setattr("fedjax_core.learning.data._typed_tables._NPZ_BATCH_BYTES", 1 << 19)
    x, owners = np.arange(6000 * 1000, dtype=np.int32).reshape(6000, 1000), np.arange(6000) % 7
    np.savez(tmp_path / "a.npz", x=x, owner=owners)
    load(tmp_path / "a.npz", drop_columns="x")  # Imports are not counted.

    tracemalloc.start()
    try:
        data = load(tmp_path / "a.npz", client_column="owner")
        partition_iid(data.map(lambda c: {"x": c["x"] + 1}, batch_size=100), 3).save(tmp_path / "b")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < x.nbytes / 5
    np.testing.assert_array_equal(data.client(3)["x"], x[3::7])
    np.testing.assert_array_equal(np.sort(load(tmp_path / "b").columns["x"][:, -1]), x[:, -1] + 1)


def test_a_jax_array_with_grouped_rows_is_shared_and_outlives_donation():
    x = jax.device_put(np.arange(64, dtype=np.float32), may_alias=False) + 0
    data = FederatedDataset.from_arrays({"x": x}, np.arange(64) // 8)

    assert data.columns["x"].ctypes.data == x.unsafe_buffer_pointer()
    jax.jit(lambda x: x + 1, donate_argnums=0)(x)
    x.delete()
    assert data.columns["x"].tolist() == list(range(64))


def test_a_saved_data_set_stays_on_the_host_if_it_does_not_fit(population, tmp_path, container):
    population.save(tmp_path / "a")
    assert load(tmp_path / "a").on_device

    container(1000)

    assert not load(tmp_path / "a").on_device and load(tmp_path / "a").keep_on("device").on_device
    assert not population.keep_on("host").filter(lambda c: c["y"] == 0).on_device


@pytest.mark.slow
def test_training_gives_the_same_bits_from_the_host(population, tmp_path):
    population.save(tmp_path / "a")
    process = learning.fed_avg(
        learning.models.linear(3, 2), optax.sgd(0.1), optax.sgd(1.0), batch_size=4
    )
    draws = np.random.default_rng(1).choice(population.client_ids, (4, 20))

    def train(data):
        with fc.Executor(chunk_size=3, devices=2):
            state = process.initialize(0)
            for cohort in data.cohorts([*map(np.unique, draws), []], capacity=24):
                state, _ = process.next(state, cohort)
        return [np.asarray(x).tobytes() for x in jax.tree.leaves(process.get_model_weights(state))]

    assert train(population) == train(load(tmp_path / "a").keep_on("host"))


def test_packed_cohorts_hold_only_their_rows_in_a_few_shapes(population):
    host, rng, shapes = population.keep_on("host"), np.random.default_rng(0), set()
    for _ in range(100):
        ids = rng.choice(host.client_ids, rng.integers(17, 33))
        (x,) = (leaf for leaf in jax.tree.leaves(host.cohort(ids)) if leaf.ndim == 2)
        rows = np.concatenate([host.client(id)["x"] for id in ids])
        np.testing.assert_array_equal(np.asarray(x)[: len(rows)], rows)
        shapes.add(len(x))

    assert len(shapes) <= 2 and max(shapes) < population.num_examples / 3
    assert host.cohort(["c1"])[0].max_length == population.sizes.max()


def test_cohorts_are_packed_ahead_by_a_thread_that_ends_with_the_loop():
    with jax.enable_x64(True):
        host = FederatedDataset.from_arrays({"n": 2**40 + np.arange(9)}, range(9)).keep_on("host")
        asked, threads = [], threading.active_count()
        cohorts = host.cohorts((asked.append(i) or [i] for i in range(9)), capacity=lambda n: n + 1)

        first = next(cohorts)

        assert asked == [0, 1, 2] and (first.capacity, int(first[0][0]["n"])) == (2, 2**40)
    cohorts.close()
    assert threading.active_count() == threads


@pytest.mark.parametrize("kind", [int, str])
@pytest.mark.parametrize("place", ["device", "host"])
def test_a_cohort_allocates_nothing_in_proportion_to_the_population(kind, place):
    ids = (3 * np.arange(100_000)).astype(kind)
    data = FederatedDataset.from_arrays({"y": np.arange(len(ids))}, ids).keep_on(place)
    FederatedDataset.from_arrays({"y": [0]}, [0]).keep_on(place).cohort([0])

    tracemalloc.start()
    try:
        cohort = data.cohort(ids[[70_000, 5]])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < 50_000 and [int(rows[0]["y"]) for rows in cohort] == [70_000, 5]
