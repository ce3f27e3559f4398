"""The data sets that have a name: where their files come from, and their usual preprocessing."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedjax_core._util._checks import check_at_least_zero, check_integer
from fedjax_core._util._optional import require

from ._client_files import ClientRows
from ._columns import Columns, num_rows
from ._dataset import FederatedDataset, assemble, from_contents
from ._folder import read_folder
from ._image_files import read_cifar10
from ._partitions import random_state
from ._paths import read_path, without_dropped_columns
from ._preprocessing import split_examples
from ._sequences import encode_characters
from ._sources import TABLE_OPTIONS, TEXT_FILE_OPTIONS, Options, open_unpacked

_TIMEOUT_SECONDS = 30

_TFF = "https://storage.googleapis.com/tff-datasets-public"
_FEMNIST = "https://huggingface.co/datasets/flwrlabs/femnist/resolve"
_IDX_NAMES = [
    f"{split}-{part}-ubyte.gz"
    for split in ("train", "t10k")
    for part in ("images-idx3", "labels-idx1")
]
_SYNTHETIC = re.compile(r"synthetic\(\s*(\d*\.?\d+)\s*,\s*(\d*\.?\d+)\s*\)")
_MORE_SPLITS = {"emnist": ("digits_only_train", "digits_only_test"), "femnist": ("all",)}
_CONVERTED = "converted-1"  # A new number, whenever the preprocessing changes.
_ROWS_AT_ONCE = 2048

# Credit and licence: digits/NOTICE.md.
_DIGITS = Path(__file__).parent / "digits" / "digits.csv.gz"


@dataclasses.dataclass(frozen=True)
class File:
    url: str
    sha256: str | None
    # Copies of a gzipped file, such as Debian's, differ in everything but their contents.
    is_hashed_unpacked: bool = False

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def _cache_folder(dataset: str) -> Path:
    root = os.environ.get("FEDJAX_CORE_DATA_DIR") or require("pooch", "data").os_cache(
        "fedjax-core"
    )
    return Path(root).expanduser() / dataset


def _fetch(dataset: str, file: File) -> Path:
    """The checked file in the cache, which is downloaded if it is not there."""
    path = _cache_folder(dataset) / file.name
    if path.exists():
        _check(
            path, file, f"{path} is not the published file: {{}}. Remove it, to download it again."
        )
        return path
    pooch, url = require("pooch", "data"), file.url
    if mirror := os.environ.get("FEDJAX_CORE_DATA_MIRROR"):
        url = f"{mirror.rstrip('/')}/{dataset}/{file.name}"
    download = pooch.HTTPDownloader(progressbar=True, timeout=_TIMEOUT_SECONDS)

    def download_and_check(url: str, target: str, _: object) -> None:
        # pooch renames its temporary file only after this, so the cache never holds a bad one.
        download(url, target, None)
        _check(Path(target), file, f"The download of {url} is damaged: {{}}. Try again.")

    try:
        pooch.create(path.parent, "", registry={file.name: None}, urls={file.name: url}).fetch(
            file.name, downloader=download_and_check
        )
    except require("requests", "data").RequestException as error:
        status = getattr(error.response, "status_code", None)
        raise ConnectionError(
            f"Could not download {url} ({f'HTTP {status}' if status else type(error).__name__}). "
            f"Get {file.url} another way, and put it at {path}."
        ) from None
    return path


def _check(path: Path, file: File, message: str) -> None:
    if file.sha256 is None:
        return
    try:
        with open_unpacked(path, ".gz") if file.is_hashed_unpacked else path.open("rb") as contents:
            found = hashlib.file_digest(contents, "sha256").hexdigest()  # type: ignore[call-overload]
    except ValueError:
        raise ValueError(message.replace("{}", "it is no whole gzip file")) from None
    if found != file.sha256:
        raise ValueError(message.replace("{}", f"its SHA-256 is {found}, and not {file.sha256}"))


def _idx_files(site: str, *hashes: str) -> list[File]:
    return [File(f"{site}/{n}", h, True) for n, h in zip(_IDX_NAMES, hashes, strict=True)]


FILES = {
    "cifar10": [
        File(
            "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
            "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        )
    ],
    "cifar100": [
        File(
            f"{_TFF}/cifar100.sqlite.lzma",
            "23d3916c9caa33395737ee560cc7cb77bbd05fc7b73647ee7be3a7e764172939",
        )
    ],
    "emnist": [
        File(
            f"{_TFF}/emnist_all.sqlite.lzma",
            "c3aaf91b4cf4e69d53d81627ad119eccdc878ff906f68e66063ff10f67faad48",
        )
    ],
    "fashion_mnist": _idx_files(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
    "femnist": [
        File(
            f"{_FEMNIST}/df739a2b09df2b5cc1ec93107659b9a9a8566487/data/train-00000-of-00001.parquet",
            "cdb389c8d41d5facab79a4a8d452724c30d9c629a1c1e0b1e9ae9de2c633522b",
        )
    ],
    "mnist": _idx_files(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ),
    "shakespeare": [File(f"{_TFF}/shakespeare.sqlite.lzma", None)],
}
NAMES = ("digits", *FILES, "synthetic(ALPHA,BETA)")


def is_name(name: str) -> bool:
    return name in ("digits", *FILES) or _SYNTHETIC.fullmatch(name) is not None


def read_named(name: str, options: Options) -> FederatedDataset:
    options.refuse(["client_column", *TABLE_OPTIONS, *TEXT_FILE_OPTIONS], name, "a named data set")
    split = options.choose_split(("train", "test", *_MORE_SPLITS.get(name, ())), name)
    if name == "digits":
        columns = _read_digits(split)
        dataset = assemble(columns, np.zeros(1, np.int64), np.array([num_rows(columns)]))
    elif match := _SYNTHETIC.fullmatch(name):
        dataset = _part(synthetic(float(match[1]), float(match[2])), split)
    else:
        dataset = _converted(name, split)
    return (
        from_contents(without_dropped_columns(dataset._contents, options, name))
        if options.drop_columns
        else dataset
    )


def _part(whole: FederatedDataset, split: str) -> FederatedDataset:
    """For data that has no split of its own: a tenth of each client's examples is for testing."""
    return split_examples(whole, 0.1, seed=0)[split == "test"]


def _converted(name: str, split: str) -> FederatedDataset:
    folder = _cache_folder(name) / _CONVERTED / split
    if not folder.exists():
        if name == "femnist" and split != "all":
            dataset = _part(_converted(name, "all"), split)
        else:
            paths = [_fetch(name, file) for file in FILES[name]]
            dataset = _CONVERTERS[name](paths[0], split)
        try:
            dataset.save(folder)
        except OSError:  # The cache is read-only, or another process was quicker.
            return dataset
    contents, fingerprint = read_folder(folder)
    # No conversion fits anything, though a folder that an older release cached does not say so.
    return from_contents(dataclasses.replace(contents, fitted=()), fingerprint=fingerprint)


def _images(
    dataset: FederatedDataset, image: str, label: str, scale: Callable[[np.ndarray], np.ndarray]
) -> FederatedDataset:
    def prepare(rows: Columns) -> Columns:
        return {"x": scale(rows.pop(image)), "y": rows.pop(label).astype(np.int32), **rows}

    return dataset.map(prepare, batch_size=_ROWS_AT_ONCE)


def _from_bytes(pixels: np.ndarray) -> np.ndarray:
    return np.divide(pixels, 255, dtype=np.float32)


def _emnist(path: Path, split: str) -> FederatedDataset:
    raw = read_path(path, Options(split if "_" in split else f"all_{split}"))
    return _images(raw, "pixels", "label", lambda pixels: 1 - pixels)


def _cifar100(path: Path, split: str) -> FederatedDataset:
    return _images(read_path(path, Options(split)), "image", "label", _from_bytes)


def _femnist(path: Path, split: str) -> FederatedDataset:
    """The background stays 1, as published, where that of "emnist" is 0."""
    raw = read_path(path, Options(client_column="writer_id", drop_columns=["hsf_id"]))
    return _images(raw, "image", "character", _from_bytes)


def _idx(path: Path, split: str) -> FederatedDataset:
    return read_path(path.parent, Options(split))


_CONVERTERS: dict[str, Callable[[Path, str], FederatedDataset]] = {
    "cifar10": lambda path, split: from_contents(read_cifar10(path, split)),
    "cifar100": _cifar100,
    "emnist": _emnist,
    "fashion_mnist": _idx,
    "femnist": _femnist,
    "mnist": _idx,
    "shakespeare": lambda path, split: encode_characters(read_path(path, Options(split))),
}


def _read_digits(split: str) -> Columns:
    """Returns one split. Every fifth image of each digit is a test image."""
    table = np.loadtxt(_DIGITS, np.int32, delimiter=",")
    is_test = np.zeros(len(table), bool)
    for digit in range(10):
        is_test[np.flatnonzero(table[:, -1] == digit)[4::5]] = True
    rows = table[is_test if split == "test" else ~is_test]
    return {"x": rows[:, :-1].reshape(-1, 8, 8).astype(np.float32) / 16, "y": rows[:, -1]}


def synthetic(
    alpha: float,
    beta: float,
    *,
    num_clients: int = 30,
    num_features: int = 60,
    num_classes: int = 10,
    iid: bool = False,
    seed: int = 0,
) -> FederatedDataset:
    """Synthetic(alpha, beta) of Li et al., "Federated Optimization in Heterogeneous Networks".

    Client `k` draws `x` from a normal distribution about `v_k`, with variance `j ** -1.2` for
    feature `j`, and labels it `y = argmax(x @ W_k + b_k)`. It has 50 examples plus a
    log-normal(4, 2) number.

    Args:
      alpha: The entries of `W_k` and `b_k` are N(`u_k`, 1), and `u_k` has this deviation. As in
        the authors' code, `u_k` moves all the logits alike, so it changes no label.
      beta: The entries of `v_k` are N(`B_k`, 1), and `B_k` has this deviation.
      num_clients: Clients are numbered from 0.
      num_features: The length of `x`.
      num_classes: The number of logits.
      iid: All clients share one model, and `v_k` is 0. `alpha` and `beta` must be 0.
      seed: The same seed gives the same data.
    """
    check_at_least_zero(alpha=alpha, beta=beta)
    alpha, beta = float(alpha), float(beta)
    if iid and (alpha or beta):
        raise ValueError("IID clients do not differ, so `alpha` and `beta` must be 0.")
    features = check_integer("num_features", num_features, 1)
    shape = features + 1, check_integer("num_classes", num_classes, 2)
    rng, clients = random_state(seed), ClientRows("the synthetic data", Options())
    num_clients = check_integer("num_clients", num_clients, 1, 10**7)
    sizes = rng.lognormal(4, 2, num_clients).astype(int) + 50
    deviations, shared = np.arange(1, features + 1) ** -0.6, rng.standard_normal(shape)
    for client, size in enumerate(sizes):
        model = shared if iid else rng.normal(alpha * rng.standard_normal(), 1, shape)
        centre = 0 if iid else rng.normal(beta * rng.standard_normal(), 1, features)
        x = centre + deviations * rng.standard_normal((size, features))
        y = np.argmax(x @ model[:-1] + model[-1], axis=1)
        clients.add_client(client, {"x": x.astype(np.float32), "y": y.astype(np.int32)})
    return from_contents(clients.finish())
