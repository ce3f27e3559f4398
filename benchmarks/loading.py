"""Times loading tables against pyarrow's own reading, converting TFF's SQLite, and `cohort`.

python benchmarks/loading.py [--rows N] [--images N] [--repeats N] [PART ...]

The parts are `tables`, `growth`, `sqlite` and `cohorts`.
"""

import argparse
import contextlib
import functools
import sqlite3
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from fedjax_core.learning import data

ROWS_A_CLIENT, FEATURES, IMAGES_A_CLIENT, COHORT = 10, 10, 100, 200
FORMATS = {
    "csv": (pyarrow.csv.write_csv, pyarrow.csv.read_csv),
    "parquet": (pyarrow.parquet.write_table, pyarrow.parquet.read_table),
}


def medians(functions, repeats, clock):
    """Seconds for each function, in interleaved runs after one to warm up."""
    times = [[] for _ in functions]
    for _ in range(repeats + 1):
        for function, taken in zip(functions, times, strict=True):
            start = clock()
            function()
            taken.append(clock() - start)
    return [statistics.median(taken[1:]) for taken in times]


def make_table(rows, features=FEATURES, gaps=0.0):
    """Text ids in random order, which is the slowest kind to group."""
    rng = np.random.default_rng(0)
    names = pa.array([f"site-{i:06d}" for i in range(rows // ROWS_A_CLIENT)])
    columns = {"site": names.take(rng.permutation(rows) % len(names))}
    for i in range(features):
        columns[f"f{i}"] = pa.array(
            rng.standard_normal(rows).round(6), mask=rng.random(rows) < gaps
        )
    return pa.table(columns | {"outcome": rng.integers(0, 10, rows)})


def loader(path, **options):
    return functools.partial(data.load, path, client_column="site", **options)


def tables(folder, rows, measure):
    print("| Table | Rows | pyarrow, s | `load`, s | Ratio | With `label_column`, s | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for suffix, (write, read) in FORMATS.items():
        for gaps in (0, 0.1):
            write(make_table(rows, gaps=gaps), path := folder / f"table.{suffix}")
            load = loader(path, keep_missing=gaps > 0)
            labelled = functools.partial(load, label_column="outcome")
            theirs, plain, with_label = measure([functools.partial(read, path), load, labelled])
            print(
                f"| {suffix}{', a tenth missing' * (gaps > 0)} | {rows:,} | {theirs:.3f} "
                f"| {plain:.3f} | {plain / theirs:.1f} | {with_label:.3f} "
                f"| {with_label / theirs:.1f} |"
            )


def growth(folder, rows, measure):
    """What ten times the rows or the columns cost, with `label_column`, beside pyarrow's own."""
    steps = [
        ((rows // 10, FEATURES), (rows, FEATURES)),
        ((rows // 10, FEATURES), (rows // 10, 10 * FEATURES)),
        ((rows // 100, 10 * FEATURES), (rows // 100, 100 * FEATURES)),
        ((rows // 1000, 100 * FEATURES), (rows // 1000, 1000 * FEATURES)),
    ]
    print("| Table | Rows by features | To | `load`, s | To, s | Ratio | pyarrow's ratio |")
    print("|---|---|---|---|---|---|---|")
    for suffix, (write, read) in FORMATS.items():
        for shapes in steps:
            paths = [folder / f"{name}.{suffix}" for name in ("small", "large")]
            for shape, path in zip(shapes, paths, strict=True):
                write(make_table(*shape), path)
            ours = [loader(path, label_column="outcome") for path in paths]
            small, large, *theirs = measure(ours + [functools.partial(read, p) for p in paths])
            sizes = " | ".join(f"{count:,} by {features:,}" for count, features in shapes)
            print(
                f"| {suffix} | {sizes} | {small:.3f} | {large:.3f} | {large / small:.1f} "
                f"| {theirs[1] / theirs[0]:.1f} |"
            )


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def example(name, values):
    """A tf.train.Example with an image and a label."""
    if values.dtype.kind == "f":
        image = field(2, field(1, values.tobytes()))
    else:
        image = field(3, field(1, b"".join(map(varint, values.tolist()))))
    features = {name: image, "label": field(3, field(1, b"\7"))}
    return field(
        1, b"".join(field(1, field(1, k.encode()) + field(2, v)) for k, v in features.items())
    )


def write_sqlite(path, blobs, count, indexed):
    clients = [str(i) for i in range(count // IMAGES_A_CLIENT)]
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE examples (split_name, client_id, serialized_example_proto)")
        database.execute("CREATE TABLE client_metadata (client_id, split_name, num_examples)")
        rows = (("train", client, blob) for client in clients for blob in blobs)
        database.executemany("INSERT INTO examples VALUES (?, ?, ?)", rows)
        sizes = ((client, "train", len(blobs)) for client in clients)
        database.executemany("INSERT INTO client_metadata VALUES (?, ?, ?)", sizes)
        if indexed:
            database.execute("CREATE INDEX by_client ON examples (client_id)")
            database.execute("CREATE INDEX by_split ON examples (split_name, client_id)")


def convert(path):
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        data.load(path).save(Path(folder, "saved"))


def sqlite(folder, images, measure):
    rng = np.random.default_rng(0)
    kinds = {
        "EMNIST's floats": ("pixels", rng.random((IMAGES_A_CLIENT, 784), np.float32)),
        "CIFAR's integers": ("image", rng.integers(0, 256, (IMAGES_A_CLIENT, 3072))),
    }
    print("| TFF's SQLite | Indexes | Images | `load` and `save`, s | Images/s |")
    print("|---|---|---|---|---|")
    for kind, (name, pixels) in kinds.items():
        blobs = [example(name, image) for image in pixels]
        for indexed, count in ((False, images // 10), (False, images), (True, images)):
            path = folder / "images.sqlite"
            write_sqlite(path, blobs, count, indexed)
            (seconds,) = measure([functools.partial(convert, path)])
            path.unlink()
            has = "yes" if indexed else "no"
            print(f"| {kind} | {has} | {count:,} | {seconds:.2f} | {count / seconds:,.0f} |")


def cohorts(rows, measure):
    print(f"| Ids | Clients | `cohort` of {COHORT} on the device, ms | On the host, ms |")
    print("|---|---|---|---|")
    rng = np.random.default_rng(0)
    for kind in (int, str):
        for clients in (1000, rows):
            ids = np.arange(clients) if kind is int else np.arange(clients).astype(str)
            owners = np.repeat(ids, np.arange(clients) % 3 + 1)
            x = np.zeros((len(owners), FEATURES), np.float32)
            population = data.FederatedDataset.from_arrays({"x": x}, owners)
            draws = [population.client_ids[rng.choice(clients, COHORT, False)] for _ in range(200)]
            runs = [
                functools.partial(make_cohorts, population.keep_on(place), draws)
                for place in ("device", "host")
            ]
            device, host = (1000 * seconds / len(draws) for seconds in measure(runs))
            print(f"| {kind.__name__} | {clients:,} | {device:.3f} | {host:.3f} |")


def make_cohorts(population, draws):
    for ids in draws:
        population.cohort(ids)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["tables", "growth", "sqlite", "cohorts"])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    measure = functools.partial(medians, repeats=args.repeats, clock=clock)
    with tempfile.TemporaryDirectory() as folder:
        parts = {
            "tables": lambda: tables(Path(folder), args.rows, measure),
            "growth": lambda: growth(Path(folder), args.rows, measure),
            "sqlite": lambda: sqlite(Path(folder), args.images, measure),
            "cohorts": lambda: cohorts(args.rows, measure),
        }
        for part in args.parts:
            parts[part]()
            print()


if __name__ == "__main__":
    main()
