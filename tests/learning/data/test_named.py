import dataclasses
import functools
import gzip
import hashlib
import http.server
import io
import lzma
import struct
import tarfile
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_support import image_column, plain, write_tff

from fedjax_core.learning.data import load, synthetic
from fedjax_core.learning.data._named import FILES

IDX = [struct.pack(">4I2B", 0x803, 1, 1, 2, 51, 255), struct.pack(">2IB", 0x801, 1, 7)] * 2


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serves files on loopback in place of a data set's own, with checksums to match."""
    (root := tmp_path / "site").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    server = http.server.HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("FEDJAX_CORE_DATA_MIRROR", f"http://127.0.0.1:{server.server_port}")

    def publish(name, *contents):
        (root / name).mkdir()
        files = []
        for file, data in zip(FILES[name], contents, strict=True):
            (root / name / file.name).write_bytes(
                gzip.compress(data) if "ubyte" in file.name else data
            )
            checksum = file.sha256 and hashlib.sha256(data).hexdigest()
            files.append(dataclasses.replace(file, sha256=checksum))
        monkeypatch.setitem(FILES, name, files)
        return root / name

    yield publish
    server.shutdown()
    server.server_close()


def packed_tff(folder, rows):
    return lzma.compress(write_tff(folder / "a.sqlite", rows).read_bytes(), preset=0)


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist"])
def test_a_data_set_is_fetched_once_with_a_progress_bar(publish, capsys, name):
    site = publish(name, *IDX)
    expected = {0: {"x": [[[np.float32(0.2), 1]]], "y": [7]}}

    assert plain(load(name)) == expected
    assert "100%" in capsys.readouterr().err
    site.rename(site.with_name("gone"))
    assert plain(load(name)) == plain(load(name, split="test")) == expected


def test_a_bad_download_is_refused_and_not_cached(publish, tmp_path):
    site = publish("mnist", *IDX)
    (site / FILES["mnist"][0].name).write_bytes(gzip.compress(IDX[0][:-1] + b"\0"))

    with pytest.raises(ValueError, match=r"download of http://127.* is damaged: its SHA-256"):
        load("mnist")
    assert not list((tmp_path / ".cache/mnist").iterdir())
    with pytest.raises(ConnectionError, match="HTTP 404"):
        load("emnist")


def test_offline_the_error_says_which_file_to_put_where(tmp_path):
    place = tmp_path / ".cache/shakespeare/shakespeare.sqlite.lzma"

    with pytest.raises(ConnectionError, match=f"Get https://storage.*lzma .*put it at {place}"):
        load("shakespeare")

    place.write_bytes(packed_tff(tmp_path, [("train", "LEAR", {"snippets": b"dh"})]))
    assert plain(load("shakespeare")) == {
        "LEAR": {"x": [[1, 3, 4] + [0] * 77], "y": [[3, 4, 2] + [0] * 77]}
    }


def test_a_wrong_file_put_in_the_cache_is_named_and_left_alone(tmp_path):
    (place := tmp_path / ".cache/cifar10/cifar-10-binary.tar.gz").parent.mkdir(parents=True)
    place.write_bytes(b"other")

    with pytest.raises(ValueError, match=f"{place} is not the published file"):
        load("cifar10")
    assert place.read_bytes() == b"other"


def test_emnist_is_inverted_to_a_background_of_0(publish, tmp_path):
    names = ["all_train", "all_test", "digits_only_train"]
    rows = [(s, "f0", {"pixels": [1.0] * 783 + [0.25], "label": i}) for i, s in enumerate(names)]
    publish("emnist", packed_tff(tmp_path, rows))

    for label, split in enumerate([None, "test", "digits_only_train"]):
        x, y = load("emnist", split=split).client("f0").values()
        assert (x.shape, x.sum(), x[0, -1, -1], y.tolist()) == ((1, 28, 28), 0.75, 0.75, [label])


def test_both_cifars_give_the_same_scaled_pixels(publish, tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    publish(
        "cifar100",
        packed_tff(tmp_path, [("test", "0", {"image": image, "label": 4, "coarse_label": 1})]),
    )
    record, packed = b"\4" + b"".join(image[..., c].tobytes() for c in range(3)), io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name in ["test_batch", *(f"data_batch_{i}" for i in range(1, 6))]:
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = len(record)
            archive.addfile(member, io.BytesIO(record))
    publish("cifar10", packed.getvalue())

    for name in ("cifar10", "cifar100"):
        columns = load(name, split="test").columns
        np.testing.assert_array_equal(columns["x"], np.float32([image]) / 255, strict=True)
        assert columns["y"].tolist() == [4]
    assert load("cifar10").num_examples == 5


def test_femnist_holds_out_a_tenth_of_each_writer(publish):
    columns = {"writer_id": ["a", "b"] * 10, "hsf_id": [0] * 20, "character": range(20)}
    file = io.BytesIO()
    pq.write_table(pa.table(columns | {"image": image_column(np.full((20, 2, 2), 255))}), file)
    publish("femnist", file.getvalue())

    train, test = load("femnist"), load("femnist", split="test")

    assert (train.sizes.tolist(), test.sizes.tolist()) == ([9, 9], [1, 1])
    assert sorted([*train.columns["y"], *test.columns["y"]]) == list(range(20))
    assert list(train.columns) == ["x", "y"] and train.columns["x"].max() == 1


def test_a_folder_with_a_data_sets_name_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mnist").mkdir()
    for file, contents in zip(FILES["mnist"], IDX, strict=True):
        (tmp_path / "mnist" / file.name).write_bytes(gzip.compress(contents))

    assert load("mnist").num_examples == 1


@pytest.mark.parametrize("beta", [0, 2])
def test_synthetic_features_have_the_papers_distribution(beta):
    data = synthetic(1, beta, num_clients=200, num_features=20)
    clients = [data.client(id)["x"] for id in range(200)]

    variances = np.mean([x.var(axis=0, ddof=1) for x in clients], axis=0)
    np.testing.assert_allclose(variances, np.arange(1, 21) ** -1.2, rtol=0.05)
    assert np.std([x.mean() for x in clients]) == pytest.approx(np.hypot(beta, 20**-0.5), rel=0.2)
    assert data.sizes.min() >= 50 and 30 < np.median(data.sizes - 50) < 100  # exp(4) is 55.


def test_synthetic_labels_are_linear_in_the_features_and_iid_clients_share_the_rule():
    def switches(columns):
        return np.count_nonzero(np.diff(columns["y"][np.argsort(columns["x"][:, 0])]))

    shared, own = (synthetic(0, 0, num_features=1, num_classes=3, iid=iid) for iid in (True, False))

    assert switches(shared.columns) <= 2 < switches(own.columns)
    assert all(switches(own.client(id)) <= 2 for id in range(30))
    assert load("synthetic(0.5, 1)", split="test").num_clients == 30
