"""The rules and wrappers against answers recorded from ByzFL."""

import json
import pathlib

import numpy as np
import pytest
from robust_support import run

STAGES = {
    "Median": "median",
    "TrMean": "trimmed_mean({f})",
    "Meamed": "mean_around_median({f})",
    "GeometricMedian": "geometric_median({T}, {nu})",
    "Krum": "krum({f})",
    "MultiKrum": "multi_krum({f})",
    "CenteredClipping": "centered_clipping({tau}, {L})",
    "MDA": "minimum_diameter({f})",
    "MoNNA": "monna({f}, {idx})",
    "SMEA": "smea({f})",
    "CAF": "caf({f})",
    "NNM": "nearest_neighbor_mixing({f})",
    "Clipping": "clipping({c})",
    "ARC": "adaptive_robust_clipping({f})",
}
WRAPPERS = ("NNM", "Clipping", "ARC")
RECORDED = json.loads(
    (pathlib.Path(__file__).parents[2] / "reference/byzfl/cases.json").read_text()
)


def cases(kinds):
    chosen = [case for case in RECORDED["cases"] if case["kind"] in kinds]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["name"])


def spec_of(case):
    return " | ".join(STAGES[step["kind"]].format(**step["args"]) for step in [*case["pre"], case])


def assert_gives(spec, inputs, outputs):
    state = None
    for rows, expected in zip(inputs, outputs, strict=True):
        state, result, _ = run(spec, rows, state=state)
        np.testing.assert_allclose(result[: len(expected)], expected, rtol=1e-5, atol=1e-5)


@cases(STAGES.keys() - WRAPPERS)
@pytest.mark.slow
def test_a_rule_gives_the_recorded_answer_or_the_papers_where_that_differs(case):
    assert_gives(spec_of(case), case["inputs"], case.get("paper_outputs", case["outputs"]))


@cases(["GeometricMedian"])
def test_from_zero_the_geometric_median_is_byzfls(case):
    spec = spec_of(case).removesuffix(")") + ", start_at_zero=true)"

    assert_gives(spec, case["inputs"], case["outputs"])


@cases(WRAPPERS)
@pytest.mark.slow
def test_a_wrapper_passes_on_the_recorded_rows(case):
    assert_gives(f"{spec_of(case)} | by_id", case["inputs"], case["outputs"])
