"""What a release stored goes on to the result that the release itself reached."""

import json
import pathlib
import shutil

import pytest
from released_runs import RUNS

from fedjax_core import learning
from support import assert_matches

HERE = pathlib.Path(__file__).parent
RESULTS = {
    f"{path.parent.name}/{name}": result
    for path in sorted(HERE.glob("*/results.json"))
    for name, result in json.loads(path.read_text()).items()
}

pytestmark = [
    pytest.mark.filterwarnings("ignore:Resuming the checkpoint"),
    pytest.mark.usefixtures("one_device"),
]


def files(folder, pattern):
    return {path.name: path.read_bytes() for path in folder.glob(pattern)}


@pytest.mark.parametrize("stored", RESULTS)
@pytest.mark.slow
def test_a_half_finished_run_reaches_the_result_of_the_release(stored, tmp_path):
    name = (HERE / stored).name
    folder = shutil.copytree(HERE / stored, tmp_path / name)

    assert_matches(RUNS[name](folder, is_whole=True), RESULTS[stored], tolerance=1e-4)

    # A run that had started afresh would have saved its first round, or replaced the old runs.
    assert not files(folder, "**/checkpoint-00000001.fc")
    assert files(HERE / stored, "runs/*").items() <= files(folder, "runs/*").items()


def test_stored_weights_open_without_the_model():
    weights = learning.load_weights(HERE / "33efbc1" / "nnx")
    assert weights.trainable["head/kernel"].shape == (4, 2)
