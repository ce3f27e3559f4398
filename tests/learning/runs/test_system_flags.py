"""The command line's flags for the simulated clock."""

import argparse

import numpy as np
import pytest
from run_support import TRAIN

from fedjax_core.learning import History, System
from fedjax_core.learning._commands import _system


def system_of(flags):
    parser = argparse.ArgumentParser()
    _system.add_flags(parser)
    return _system.build_system(parser.parse_args(flags.split(), argparse.Namespace(seed=3)), TRAIN)


def test_the_flags_describe_the_ready_made_system():
    system = system_of("--system log-normal --median-duration 5 --online 1 --over-selection 1.3")
    expected = System.log_normal(TRAIN, median=5, online=1, seed=3)
    np.testing.assert_array_equal(system.duration, expected.duration)
    assert (system.available, system.deadline, system.over_selection) == (None, None, 1.3)
    assert system_of("") is None


def test_flags_change_the_rules_of_a_system_from_a_file(tmp_path):
    (path := tmp_path / "own.py").write_text(
        "from fedjax_core.learning import System\n"
        "def by_size(train): return System(train.sizes, deadline=4)\n"
    )
    system = system_of(f"--system {path}:by_size --stragglers partial")
    assert list(system.duration) == [1, 2, 4, 8, 16]
    assert (system.deadline, system.stragglers) == (4, "partial")


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (None, "The run took 2,000.0 simulated seconds."),
        (0.5, "seconds. A test first reached 50% accuracy after 1,000.0."),
        (0.995, "seconds. No test reached 99.5% accuracy."),
    ],
)
def test_the_report_has_the_time_to_the_target(target, words):
    history = History({"round": n, "time": 1e3 * n, "eval": {"accuracy": 0.6}} for n in (1, 2))
    settings = argparse.Namespace(system="log_normal", target_accuracy=target)
    assert _system.in_words(_system.times(history, settings), settings).endswith(words)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--deadline 5", "--deadline needs --system"),
        ("--system fast", "must be log_normal or FILE.py:NAME"),
        ("--system math:pi", "must be a learning.System"),
        ("--system math:pi --online 1", "--online has no effect"),
        ("--system log_normal --over-selection 0.3", "give 1.3"),
        ("--system log_normal --stragglers partial", "needs --deadline"),
    ],
)
def test_flags_that_make_no_system_are_refused(flags, message):
    with pytest.raises((ValueError, TypeError), match=message):
        system_of(flags)
