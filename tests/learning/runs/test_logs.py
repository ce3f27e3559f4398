import csv
import json
import struct
import sys

import numpy as np
import pytest
from run_support import TRAIN, contents, dataset, simulate
from tensorboardX.proto.event_pb2 import Event

pytestmark = pytest.mark.usefixtures("one_device")

EVERY_FORMAT = "csv", "jsonl", "tensorboard"


def read_csv(folder):
    with open(folder / "history.csv", newline="") as file:
        return list(csv.DictReader(file))


def read_lines(folder):
    def refuse(word):
        raise ValueError(f"{word} is not JSON")

    lines = (folder / "history.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def read_events(folder, tag):
    """A TFRecord is a length of 8 bytes, a checksum, the data, and a checksum."""
    found = []
    for path in sorted(folder.glob("events.out.tfevents.*")):
        data = path.read_bytes()
        while data:
            (size,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            found += [(event.step, x.simple_value) for x in event.summary.value if x.tag == tag]
    return found


def assert_logged_once(folder, history):
    for part in ("train", "eval"):
        losses, rows = list(history[f"{part}/loss"].items()), read_csv(folder)
        name = f"{part}/loss"
        assert [(int(x["round"]), float(x[name])) for x in rows if x[name]] == losses
        assert [(x["round"], x[part]["loss"]) for x in read_lines(folder) if part in x] == losses
        assert read_events(folder, name) == losses


def test_logs_are_written_as_the_run_goes(tmp_path):
    lengths = []

    def count(record, state):
        logs = read_csv(tmp_path), read_lines(tmp_path), read_events(tmp_path, "train/loss")
        lengths.append([len(log) for log in logs])

    settings = {"eval_data": TRAIN, "eval_every": 3, "callbacks": [count], "callback_every": 2}
    run = simulate(7, log_dir=tmp_path, log_formats=EVERY_FORMAT, **settings)

    assert lengths == [[2] * 3, [4] * 3, [6] * 3]
    assert_logged_once(tmp_path, run.history)
    run.history.to_csv(tmp_path / "whole.csv")
    assert contents(tmp_path)["whole.csv"] == contents(tmp_path)["history.csv"]


def test_rounds_that_were_logged_past_the_checkpoint_are_logged_once(tmp_path):
    logs = tmp_path / "logs"
    settings = {"eval_data": TRAIN, "eval_every": 4, "log_formats": EVERY_FORMAT, "log_dir": logs}
    simulate(5, checkpoint_dir=tmp_path, checkpoint_every=3, **settings)
    (tmp_path / "checkpoint-00000005.fc").unlink()
    for path in logs.iterdir():
        path.write_bytes(path.read_bytes()[:-30])

    for rounds in (6, 9):
        assert_logged_once(logs, simulate(rounds, checkpoint_dir=tmp_path, **settings).history)


def test_the_logs_of_a_stopped_run_hold_its_last_evaluation(tmp_path):
    settings = {"eval_data": TRAIN, "callbacks": [lambda record, _: record["round"] == 3]}

    run = simulate(9, log_dir=tmp_path, log_formats=EVERY_FORMAT, **settings)

    assert list(run.history["eval/loss"]) == [3]
    assert_logged_once(tmp_path, run.history)


@pytest.mark.parametrize("name", ["csv", "jsonl"])
def test_another_runs_log_is_never_replaced(tmp_path, name):
    logs, settings = tmp_path / "logs", {"log_dir": tmp_path / "logs", "log_formats": name}
    simulate(3, seed=1, **settings)
    simulate(2, checkpoint_dir=tmp_path)
    before = contents(logs)

    for checkpoint_dir in (None, tmp_path):
        with pytest.raises(FileExistsError, match=f"history.{name} is not a log of this run"):
            simulate(4, checkpoint_dir=checkpoint_dir, **settings)
    assert contents(logs) == before

    (logs / f"history.{name}").write_bytes(b"my notes \xff\n\n1,2,3\n")
    with pytest.raises(FileExistsError):
        simulate(4, checkpoint_dir=tmp_path, **settings)


def test_nan_is_null_in_json_and_survives_a_resume(tmp_path):
    settings = {"eval_data": dataset(np.full(31, np.nan)), "eval_every": 1}

    for rounds in (1, 2):
        run = simulate(rounds, log_dir=tmp_path, checkpoint_dir=tmp_path, **settings)

    assert [line["eval"]["loss"] for line in read_lines(tmp_path)] == [None, None]
    assert [row["eval/loss"] for row in read_csv(tmp_path)] == ["nan", "nan"]
    assert run.history == simulate(2, **settings).history


def test_a_format_that_cannot_be_written_fails_before_training(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX.event_file_writer", None)

    with pytest.raises(ImportError, match=r"pip install .*\[tensorboard\]"):
        simulate(1, log_dir=tmp_path, log_formats=["tensorboard"], callbacks=[lambda *_: 1 / 0])
    with pytest.raises(ValueError, match="`log_formats` must be some of"):
        simulate(1, log_dir=tmp_path, log_formats=["json"])
    with pytest.raises(ValueError, match="`log_formats` needs `log_dir`"):
        simulate(1, log_formats=["tensorboard"])
