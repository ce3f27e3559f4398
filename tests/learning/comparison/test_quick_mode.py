import csv
import html
import json
import math
import sys
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.learning.__main__ import main
from support import Compilations

UPDATES = [[1.0, 0.0], [2.0, 0.0], [6.0, 0.0], [7.0, 0.0]]
RULES = """
from fedjax_core import aggregators
from fedjax_core.aggregators import attacks

def rule():
    return aggregators.UnweightedMeanFactory()

class Zero(attacks.Attack):
    def forge(self, own):
        return 0 * own
"""


class Halved(aggregators.attacks.Attack):
    def forge(self, own):
        return own / 2


def quick(rules, attacks, **changes):
    settings = {"updates": UPDATES, "attackers": [3], "seeds": 1, "executor": fc.EagerExecutor()}
    return learning.compare_on_updates(rules, attacks, progress=False, **settings | changes)


def call(capsys, *arguments):
    with fc.Executor(chunk_size=1, devices=1):
        return main(["compare", *map(str, arguments)]), *capsys.readouterr()


@pytest.mark.slow
def test_errors_are_relative_distances_from_the_honest_mean():
    grid = quick(["mean", "median", "krum(3)"], ["none", "sign_flip", "nan"])
    # Without the attacker the mean is 3. With it, the updates are -7, 1, 2 and 6.
    assert grid["mean", "sign_flip"]["error"] == pytest.approx((3 - 0.5) / 3)
    assert grid["median", "sign_flip"]["error"] == pytest.approx((3 - 1.5) / 3)
    assert grid["median", "nan"]["error"] == pytest.approx((3 - 2) / 3)
    assert grid["mean", "none"]["error"] == 0
    assert grid["mean", "nan"]["status"] == "diverged"
    assert grid["krum(3)", "none"]["status"] == "failed"
    assert grid["median", "none"]["upload_bits"] == 64


def test_updates_may_be_pytrees_and_have_weights():
    updates = [{"w": [row], "b": 0.0} for row in UPDATES]
    grid = quick("mean", "sign_flip", updates=updates, weights=[1, 0, 1, 2])
    assert grid.cells[0]["error"] == pytest.approx((3.5 - (1 + 6 - 14) / 4) / 3.5)


def test_seeds_and_fixed_attacks_share_one_program():
    def compilations(attacks, seeds):
        executor = fc.Executor(chunk_size=1, devices=1)
        with Compilations() as counted:
            quick("unweighted_mean", attacks, seeds=seeds, attackers=0.25, executor=executor)
        return counted.count

    compilations("none", 1)
    chosen = ["none", "sign_flip", "ipm", "alie", "mimic", Halved()]
    assert compilations(chosen, 3) == 2  # One is timed.


@pytest.mark.slow
def test_labels_stay_text(tmp_path):
    formulas = ["=1+1", " @SUM(A1)", "-2", "+x", "\t=1", "1e5", "3/4", "TRUE"]
    markup = ['<script>alert("1")</script>&', "a;=1", "4-bit", "\x1b[2J\x00中"]
    grid = quick({markup[0]: "mean"}, dict.fromkeys([*formulas, *markup], "sign_flip"))
    grid.save(tmp_path)

    with open(tmp_path / "results.csv", newline="", encoding="utf-8") as file:
        labels = [row["attack"] for row in csv.DictReader(file)]
    assert labels == [*(f"'{label}" for label in formulas), *markup]
    for page in (grid._repr_html_(), (tmp_path / "report.html").read_text("utf-8")):
        assert "<script" not in page and html.escape(markup[0]) in page
    assert markup[0] in ElementTree.parse(tmp_path / "heat-map.svg").getroot().itertext()
    assert "\x1b" not in str(grid)


@pytest.mark.slow
def test_labels_in_charts_are_neither_formulas_nor_hidden():
    labels = ["$a_b$", r"$\nonsense{$", "_private"]
    grid = quick(dict.fromkeys(labels, "mean"), "sign_flip")

    with matplotlib.rc_context({"text.usetex": True}):
        page = grid._repr_html_()

    # Each is in the heat map and in the legend.
    assert [page.count(f">{label}</text>") for label in labels] == [2, 2, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"updates": [[1.0], [math.nan]]}, "no honest mean"),
        ({"updates": []}, "at least one client"),
        ({"size": 3}, "drawn updates"),
        ({"updates": None, "size": 2 * 10**9, "clients": 10**6}, "`size` 2,000,000,000 take"),
        ({"weights": [1, 1, -1, 1]}, "negative"),
        ({"attacks": "label_flip"}, "acts on the data"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        quick(**{"rules": "mean", "attacks": "none", **changes})


def test_the_command_takes_own_objects_from_the_working_directory(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_rules.py").write_text(RULES)
    np.save(tmp_path / "updates.npy", UPDATES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    status, out, _ = call(
        capsys,
        *("--quick", "--updates", "updates.npy", "--attacker-ids", 3, "--json", "--out", "out"),
        *("--aggregators", "Mine (f=0)=my_rules:rule", "--attacks", "my_rules:Zero"),
    )
    (cell,) = json.loads(out)["cells"]
    assert (status, cell["aggregator"], cell["seeds"]) == (0, "Mine (f=0)", 3)
    assert cell["error"] == pytest.approx((3 - 9 / 4) / 3)
    assert (tmp_path / "out/report.html").exists()


def test_an_equals_sign_before_a_nested_stage_makes_no_label(capsys):
    spec = "mean(weight_sum_factory=sum())"
    flags = f"--json --quick --size 2 --seeds 1 --attack none --aggregator {spec}"
    _, out, error = call(capsys, *flags.split())
    assert not error and json.loads(out)["cells"][0]["aggregator"] == spec


@pytest.mark.slow
def test_the_command_trains_on_the_digits(tmp_path, capsys):
    flags = "--aggregator mean --attack none sign_flip --seeds 1 --rounds 3 --clients 5 --out"
    status, out, _ = call(capsys, *flags.split(), tmp_path)
    with open(tmp_path / "results.csv", newline="") as file:
        clean, _ = csv.DictReader(file)
    assert status == 0 and float(clean["accuracy"]) > 0.7
    assert f"{100 * float(clean['accuracy']):.1f}" in out and "worst case" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--aggregators no_such_module:rule", "No module named"),
        ("--aggregators rules.py:rule", "Cannot load `rules.py:rule`"),
        ("--aggregators math:pi", "gives a float"),
        ("--aggregators math:sqrt", "with no arguments"),
        ("--aggregators mean mean", "LABEL=SPEC"),
        ("--attacker-ids 99", "'99' is not"),
        ("--size 5", "need --quick"),
        ("--quick --client-lr 1", "--client-lr has no effect"),
        (f"--quick --updates {__file__}", "numpy.save"),
        (
            "--quick --size 2 --seeds 1 --attack none --aggregator reservoir_sampling(2)",
            "Every run",
        ),
    ],
)
def test_the_command_names_a_mistake_in_one_line(flags, message, capsys):
    status, _, error = call(capsys, "--json", *flags.split())
    assert status == 1 and message in error and error.count("\n") == 1
