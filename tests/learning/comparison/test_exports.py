import csv
import io
import re
import string

import numpy as np
import pytest

import fedjax_core as fc
from fedjax_core import learning

UPDATES = [[1.0], [2.0], [6.0], [7.0]]
PUNCTUATION = string.punctuation + "a1 "
LABELS = [
    "a|b",
    "<b>*x*</b> [y](z) &amp; $1$",
    "[x] 50% a_b \\input{z} -- ~^#",
    "=1+1",
    "two\nlines",
    *("".join(np.random.default_rng(i).choice(list(PUNCTUATION), 20)).strip() for i in range(20)),
]


def quick(rules, attacks, **changes):
    settings = {
        "updates": UPDATES,
        "attackers": [3],
        "seeds": 1,
        "executor": fc.Executor(devices=1),
    }
    return learning.compare_on_updates(rules, attacks, progress=False, **settings | changes)


@pytest.fixture(scope="module")
def labelled():
    return quick({LABELS[2]: "mean"}, dict.fromkeys(LABELS, "none"))


def test_the_summary_has_each_rules_worst_case_with_its_spread():
    grid = quick("mean", ["none", "scaling(0)", "sign_flip"], attackers=0.25, seeds=4)

    # An attacker who holds v leaves the honest mean (16 - v) / 3, and makes the mean (16 - 2v) / 4.
    drawn = [fc.aggregators.attacks.Attackers(0.25, seed=i).indices(4)[0] for i in range(4)]
    v = np.ravel(UPDATES)[drawn]
    errors = np.abs((16 - 2 * v) / 4 / ((16 - v) / 3) - 1)
    (row,) = csv.DictReader(io.StringIO(grid.to_csv("summary")))
    assert (row["worst_attack"], float(row["clean_error"])) == ("sign_flip", 0)
    assert float(row["worst_error"]) == pytest.approx(errors.mean())
    assert float(row["worst_error_std"]) == pytest.approx(errors.std(ddof=1))
    assert f"{errors.mean():.2f} $\\pm$ {errors.std(ddof=1):.2f} & sign\\_flip" in grid.to_latex()
    assert grid["mean", "sign_flip"]["attacker_weight"] == 0.25


def test_an_attack_by_name_takes_its_rounds():
    grid = quick("mean", ["sign_flip(first_round=2)", "scaling(factor=-1, last_round=1)"], rounds=2)
    # In one round the honest mean is 3 and the result 0.5. In the other both are 4.
    assert [cell["error"] for cell in grid.cells] == pytest.approx([2.5 / 7] * 2)


def test_labels_stay_text_in_markdown(labelled):
    header = labelled.to_markdown("error").splitlines()[2]
    cells = re.findall(r"\| ((?:\\.|[^\\|])*) (?=\|)", header)[1:-1]
    assert [re.sub(r"\\(.)", r"\1", x) for x in cells] == [x.replace("\n", r"\n") for x in LABELS]
    assert not re.search(r"[`*_\[\]<>~&$]", re.sub(r"\\.", "", header))


def test_labels_stay_text_in_latex(labelled):
    lines = labelled.to_latex("error").splitlines()
    header, body = lines[5], lines[7]
    assert body.startswith(
        r"{[}x{]} 50\% a\_b \textbackslash{}input\{z\} -{}- \textasciitilde{}\textasciicircum{}\# &"
    )
    bare = re.sub(r"\\text\w+\{(\\char34)?\}|\\[#$%&_{}]|\{[][*]?\}", "", header[:-2])
    assert bare.count("&") == len(LABELS) + 1 and not re.search(r"[\\#$%_{}~^<>|\[\]]", bare)


def test_an_unknown_table_is_refused(labelled):
    with pytest.raises(ValueError, match=r"one of \['error', 'summary'"):
        labelled.to_latex("accuracy")
    with pytest.raises(ValueError, match="'cells' or 'summary'"):
        labelled.to_csv("error")
