"""The example scripts run as they are written, and so do the pages that test_manual.py leaves."""

import runpy

import pytest
from manual_support import ROOT, SECOND_HALF, check_page

import fedjax_core as fc


def last_numbers(script, capsys):
    with fc.Executor(devices=1):
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    return [
        float(line.split()[-1])
        for line in capsys.readouterr().out.splitlines()
        if ": " in line and line[-1].isdigit()
    ]


def test_four_of_six_readings_are_over_the_threshold(capsys):
    assert last_numbers("temperature_sensors.py", capsys) == [0.667]


@pytest.mark.slow
def test_a_learned_server_rate_beats_the_fixed_one(capsys):
    fixed, learned = last_numbers("learn_server_rate.py", capsys)
    assert learned < 0.7 * fixed


@pytest.mark.slow
def test_fed_async_steps_whenever_a_client_of_two_or_three_seconds_arrives(capsys):
    assert last_numbers("fed_async.py", capsys) == [2, 3, 4]


@pytest.mark.parametrize("page", SECOND_HALF)
@pytest.mark.slow
def test_a_pages_code_prints_what_its_comments_say(page, tmp_path):
    check_page(page, tmp_path)
