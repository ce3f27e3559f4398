"""What a release stored goes on to the result that the release itself reached."""

import json
import pathlib
import shutil

import pytest
from released_runs import RUNS

from fedjax_core import learning
from support import assert_matches

STORED = pathlib.Path(__file__).parent / "33efbc1"
RESULTS = json.loads((STORED / "results.json").read_text())

pytestmark = [
    pytest.mark.filterwarnings("ignore:Resuming the checkpoint"),
    pytest.mark.usefixtures("one_device"),
]


def files(folder, pattern):
    return {path.name: path.read_bytes() for path in folder.glob(pattern)}


@pytest.mark.parametrize("name", RESULTS)
def test_a_half_finished_run_reaches_the_result_of_the_release(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)

    assert_matches(RUNS[name](folder, is_whole=True), RESULTS[name], tolerance=1e-4)

    # A run that had started afresh would have saved its first round, or replaced the old runs.
    assert not files(folder, "**/checkpoint-00000001.fc")
    assert files(STORED / name, "runs/*").items() <= files(folder, "runs/*").items()


def test_stored_weights_open_without_the_model():
    weights = learning.load_weights(STORED / "nnx")
    assert weights.trainable["head/kernel"].shape == (4, 2)
