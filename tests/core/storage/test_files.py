import json
import os
import pathlib
import traceback
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_core as fc
from support import assert_matches, plain

VERSION_1 = pathlib.Path(__file__).parent / "version_1"


@pytest.fixture
def path(tmp_path):
    fc.save({"w": np.arange(4, dtype=np.int32)}, tmp_path / "saved")
    return tmp_path / "saved"


def rewrite(path, edit=lambda manifest: None, compression=zipfile.ZIP_STORED, **replaced):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(entries["manifest.json"])
    edit(manifest)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in {**entries, "manifest.json": json.dumps(manifest), **replaced}.items():
            archive.writestr(name, data)


def test_a_file_cut_short_anywhere_is_refused(path):
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated" if size else "it is empty"):
            fc.load(path)


def test_a_changed_byte_is_refused_or_harmless(path):
    whole = path.read_bytes()
    for i in range(len(whole)):
        path.write_bytes(whole[:i] + bytes([whole[i] ^ 0x41]) + whole[i + 1 :])
        try:
            assert plain(fc.load(path)) == {"w": [0, 1, 2, 3]}
        except ValueError as error:
            assert str(error).startswith(f"Cannot load {path}: ")


@pytest.mark.parametrize(
    "write",
    [
        lambda file: file.write(b"round,loss\n1,0.5\n"),
        lambda file: np.save(file, np.ones(3)),
        lambda file: np.savez(file, w=np.ones(3)),
    ],
)
def test_a_foreign_file_is_refused(path, write):
    with path.open("wb") as file:
        write(file)

    with pytest.raises(ValueError, match=r"not written by fc\.save"):
        fc.load(path)


def test_a_newer_file_asks_for_an_upgrade(path):
    rewrite(path, lambda manifest: manifest.update(version=2, content=None))

    with pytest.raises(ValueError, match=r"newer format version 2.*Upgrade"):
        fc.load(path)


def test_a_shape_that_the_file_cannot_fill_takes_no_memory(path):
    rewrite(path, lambda manifest: manifest["content"]["fields"][0].update(shape=[2**50]))

    with pytest.raises(ValueError, match="has 16 bytes"):
        fc.load(path)


def test_an_empty_array_for_a_huge_number_of_clients_is_refused(path):
    fc.save(fc.ClientValues(np.zeros((2, 0))), path)
    rewrite(path, lambda manifest: manifest["content"]["stacked"].update(shape=[2**50, 0]))

    with pytest.raises(ValueError, match="far beyond its own size"):
        fc.load(path)


def test_an_array_that_is_named_many_times_is_refused_unless_it_can_be_shared(path):
    def repeat(manifest):
        manifest["content"]["fields"] *= 5000

    fc.save([jnp.zeros(2**18)], path)
    rewrite(path, repeat)
    assert len(set(map(id, fc.load(path)))) == 1

    fc.save([np.zeros(2**18)], path)
    rewrite(path, repeat)
    with pytest.raises(ValueError, match="arrays expand"):
        fc.load(path)


SCALAR = {"kind": "tensor", "dtype": "float32", "shape": []}


def pairs(depth, **details):
    """A table of types in which each is a pair of the one before it."""
    struct = {"kind": "struct", "container": "tuple", **details}
    return [SCALAR, *({**struct, "fields": [i, i]} for i in range(depth))]


@pytest.mark.parametrize(
    "table",
    [
        pairs(40),
        pairs(14, container="dict", names=["a" * 10_000, "b"]),
        [SCALAR, *({"kind": "function", "parameter": i, "result": i} for i in range(40))],
        pairs(15) + [{"kind": "sequence", "element": 15}] * 1000,
        [SCALAR, *({"kind": "struct", "container": "tuple", "fields": [i]} for i in range(500))],
    ],
    ids=["pairs", "names", "functions", "many", "deep"],
)
def test_types_that_expand_far_beyond_the_file_are_refused(path, table):
    rewrite(path, lambda manifest: manifest.update(kind="type", content=table))

    with pytest.raises(ValueError, match="its types"):
        fc.load(path)


def test_a_graph_with_many_steps_of_a_large_type_is_refused(path):
    step = {"op": "client_ids", "name": "ids", "checks": [], "arguments": [], "type": 12}
    content = {"name": "f", "parameters": [], "functions": [], "types": pairs(12)}
    content["steps"] = [step] * 1000
    rewrite(path, lambda manifest: manifest.update(kind="computation", content=content))

    with pytest.raises(ValueError, match="its types expand"):
        fc.load(path)


def test_the_type_of_a_large_model_with_equal_layers_is_read(path):
    layer = fc.to_type({f"attention/weight_{i}": "float32[768,768]" for i in range(50)})
    model = fc.to_type({f"layer_{i}": layer for i in range(100)})
    fc.save(state := fc.at_server([model] * 4), path)

    assert fc.load(path) == state


ESCAPE = "\x1b]0;title\x07"


def test_a_files_text_is_spelled_out_in_reprs_and_errors(path):
    def checked(x):
        return fc.federated_check(x, x[ESCAPE] > 0, f"one{ESCAPE}\ntwo"), {ESCAPE: x[ESCAPE] + 1}

    def rename(manifest):
        content = manifest["content"]
        for named in (content, *content["steps"], *content["functions"]):
            named["name"] = ESCAPE

    fc.save(fc.federated_computation(checked, fc.at_server({ESCAPE: "int32"})), path)
    rewrite(path, rename)
    loaded = fc.load(path).with_executor(fc.EagerExecutor())
    with pytest.raises(ValueError, match="\ntwo") as failed:
        loaded({ESCAPE: 0})
    with pytest.raises(TypeError) as mistyped:
        loaded({ESCAPE: 0.5})

    for shown in (loaded, loaded.graph, failed.value, mistyped.value, fc.Struct([(ESCAPE, 1)])):
        assert "title" in str(shown) and "\x1b" not in str(shown)


def test_a_damaged_files_text_is_spelled_out(path):
    rewrite(path, lambda manifest: manifest["content"]["fields"][0].update(dtype=f"key<{ESCAPE}"))

    with pytest.raises(ValueError, match="title") as refused:
        fc.load(path)
    assert "\x1b" not in "".join(traceback.format_exception(refused.value))


def test_a_compressed_file_is_not_unpacked(path):
    rewrite(path, compression=zipfile.ZIP_DEFLATED)

    with pytest.raises(ValueError, match="compressed"):
        fc.load(path)


def test_code_that_jax_cannot_read_names_the_version_that_wrote_it(path):
    fc.save(fc.local_computation(jnp.sin, "float32"), path)
    rewrite(path, lambda manifest: manifest.update(jax="9.9"), **{"blobs/0": b"a later form"})

    with pytest.raises(ValueError, match=r"cannot read the code of `sin`, which JAX 9\.9 wrote"):
        fc.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    before = path.read_bytes()
    with pytest.raises(TypeError):
        fc.save([np.ones(3), "text"], path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        fc.save(np.ones(3), path)

    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_saving_again_keeps_permissions_and_links(path):
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)

    fc.save(5, link)

    assert fc.load(path) == 5 and path.stat().st_mode & 0o777 == 0o600


def test_wrong_paths_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        fc.load(tmp_path / "missing")
    with pytest.raises(FileNotFoundError, match="missing does not exist"):
        fc.save(1, tmp_path / "missing" / "f")
    with pytest.raises(TypeError, match="path second"):
        fc.save(tmp_path / "f", {"w": 1})


def test_a_type_of_version_1_is_read():
    expected = "(<a=bfloat16[2,?]@SERVER,b={<x=int32,y=key<fry>>*}@CLIENTS> -> <bool,c=<>>)"

    assert str(fc.load(VERSION_1 / "type.fc")) == expected


def test_a_value_of_version_1_is_read():
    value = fc.load(VERSION_1 / "value.fc")
    state, cohort = value["state"], value["cohort"]

    assert plain(jax.random.key_data(state.key)) == [0, 7]
    assert state.weights.dtype == jnp.bfloat16 and plain(state.weights) == [1.5, -2]
    assert plain(value["others"]) == [None, 3, [2**40], {2: 0.5}, [1, 2], [4, 5]]
    assert (plain(cohort), plain(cohort.ids)) == ([[1, 2], [3]], [2, 9, 0])


def test_a_computation_of_version_1_runs():
    computation, cohort = fc.load(VERSION_1 / "computation.fc"), fc.load(VERSION_1 / "value.fc")

    with fc.Executor(chunk_size=2, devices=1):
        result = computation(cohort["cohort"], [10, 20, 30])

    expected = {  # The clients 2 and 0 hold [1, 2] and [3], whose squares add up to 5 and 9.
        "collected": [5, 9],
        "digits": 59,
        "max": 9,
        "mean": (5 * 5 + 9 * 9) / 14,
        "product": -45,
        "rows": [30 + 14, 10 + 14],
        "sampled": 14,
        "secure": [14, 2],
        "squares": [[1, 4], [9]],
    }
    assert_matches(result, expected)
