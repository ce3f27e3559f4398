import contextlib
import json
import os
import runpy
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from fedjax_core.learning.__main__ import main

WORKER = str(Path(__file__).with_name("worker.py"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def two_processes(arguments):
    # gRPC would send the connection to a proxy.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1")
    commands = ([sys.executable, WORKER, *map(str, arguments(index))] for index in range(2))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, env=environment, **pipes) for command in commands]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def finish(processes):
    outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    return [out for out, _ in outputs]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hosts")


@pytest.fixture(scope="module")
def found(folder):
    port = free_port()
    with two_processes(lambda index: [port, 2, index, folder / str(index)]) as processes:
        finish(processes)
    return [json.loads((folder / name).read_text()) for name in "01"]


@pytest.mark.slow
def test_two_processes_give_the_weights_of_one(found, one_device):
    alone = runpy.run_path(WORKER)["trained"]()
    assert found[0]["trained"] == found[1]["trained"]
    assert list(alone) == ["fed_avg", "private", "median", "scaffold", "fed_buff", "sharded"]
    for name, weights in alone.items():
        np.testing.assert_allclose(found[0]["trained"][name], weights, 1e-5, 1e-6, err_msg=name)


@pytest.mark.slow
def test_a_process_reads_only_the_rows_of_its_own_clients(found):
    sums = [4950, 3435, 5980, 3590]  # Of 0 to 99, 100 to 129, 130 to 169, and 170 to 189.
    expected = [*sums, np.polyval(sums, 2)]
    assert [process["divided"] for process in found] == [expected, expected]


@pytest.mark.slow
def test_two_processes_store_a_frozen_base_once_and_resume_from_it(found, folder):
    large = [path.name for path in (folder / "run").iterdir() if path.stat().st_size > 4 * 4096]

    assert [name.partition("-")[0] for name in large] == ["frozen"]
    assert [process["frozen"] for process in found] == pytest.approx([0.875, 0.875])


@pytest.mark.slow
def test_processes_that_pass_different_values_are_refused(found):
    assert all("process 1 differ from those of process 0" in x["error"] for x in found)


@pytest.mark.slow
def test_when_a_process_dies_the_other_exits_and_the_same_commands_resume(tmp_path):
    def train(rounds):
        port = free_port()
        return lambda index: [
            *("train", "--model", "linear", "--rounds", rounds, "--checkpoint-every", 2, "--json"),
            *("--out", tmp_path, "--coordinator", f"127.0.0.1:{port}"),
            *("--num-processes", 2, "--process-id", index),
        ]

    with two_processes(train(100_000)) as (first, second):
        deadline = time.monotonic() + 300
        while not list(tmp_path.rglob("checkpoint-*")):
            assert first.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        second.kill()
        assert first.wait(timeout=120) != 0
    with two_processes(train(200)) as processes:
        printed = finish(processes)
    assert json.loads(printed[0].splitlines()[-1])["rounds"] == 200
    assert "{" not in printed[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-processes 2", "go together"),
        ("--coordinator 127.0.0.1 --num-processes 2 --process-id 0", "must be HOST:PORT"),
        ("--coordinator 127.0.0.1:9 --num-processes 2 --process-id 2", "count from 0"),
    ],
)
def test_bad_coordinator_flags_are_refused_before_anything_connects(flags, message, capsys):
    assert main(["train", *flags.split()]) == 1
    assert message in capsys.readouterr().err
