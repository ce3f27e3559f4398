"""The notebooks run from top to bottom, and what they show is worth reading."""

import ast
import json
import pathlib
import xml.etree.ElementTree as ET

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

import fedjax_core as fc
from fedjax_core import aggregators, learning

EXAMPLES = pathlib.Path(__file__).parent.parent / "examples"


def code_cells(path):
    return [c for c in json.loads(path.read_text("utf-8"))["cells"] if c["cell_type"] == "code"]


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Runs a notebook as a kernel does, and gives its variables and the HTML that it displayed."""

    def execute(name):
        variables, displayed = {"__name__": "__main__"}, ""
        for number, cell in enumerate(code_cells(EXAMPLES / name), 1):
            where, tree = f"{name}, code cell {number}", ast.parse("".join(cell["source"]))
            last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else None
            exec(compile(tree, where, "exec"), variables)
            shown = last and eval(compile(ast.Expression(last), where, "eval"), variables)
            displayed += shown._repr_html_() if hasattr(shown, "_repr_html_") else repr(shown)
        return variables, displayed

    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    with fc.Executor(devices=1):  # As in a new kernel.
        yield execute
    plt.close("all")


def test_the_notebooks_are_stored_without_outputs():
    notebooks = list(EXAMPLES.glob("*.ipynb"))
    assert len(notebooks) == 5
    for cell in (cell for path in notebooks for cell in code_cells(path)):
        assert cell["outputs"] == [] and cell["execution_count"] is None


@pytest.mark.slow
def test_the_first_training_learns_the_digits(execute):
    variables, displayed = execute("1_first_training.ipynb")
    assert variables["run"].history[-1]["eval"]["accuracy"] > 0.85
    assert len(variables["by_client"].per_client["accuracy"]) == 30
    for words in ("FederatedDataset", "650 numbers", "eval/accuracy", "worst_decile"):
        assert words in displayed


@pytest.mark.slow
def test_the_custom_algorithm_learns_the_digits(execute, capsys):
    variables, displayed = execute("2_custom_algorithm.ipynb")
    assert capsys.readouterr().out.startswith("5.0\n")
    assert variables["accuracy"] > 0.85
    assert "federated_broadcast" in displayed


@pytest.mark.slow
def test_the_new_aggregator_withstands_an_attack_that_ruins_the_mean(execute):
    variables, displayed = execute("3_aggregator.ipynb")
    np.testing.assert_allclose(variables["output"].result, [0.1 / 3, 0.1], rtol=1e-6)
    cells = variables["comparison"]
    assert cells["voting", "scaling"]["accuracy"] > 0.6
    assert cells["mean", "scaling"]["accuracy"] < 0.3 < 0.8 < cells["mean", "none"]["accuracy"]
    assert cells["mean", "backdoor"]["attack_success"] > 0.9
    assert "voting_factory(0.1, …)" in displayed and "<svg" in displayed


@pytest.mark.slow
def test_private_training_learns_within_its_budget(execute):
    variables, displayed = execute("4_private_training.ipynb")
    last = variables["run"].history[-1]
    assert 2.99 < last["epsilon"] <= 3 and last["eval"]["accuracy"] > 0.7
    assert "gaussian_fixed" in displayed and "epsilon" in displayed


@pytest.mark.slow
def test_personal_models_help_the_worst_clients_and_asynchrony_saves_time(execute):
    variables, _ = execute("5_clients_that_differ.ipynb")
    worst = {name: x.worst_decile["accuracy"] for name, x in variables["scores"].items()}
    assert worst["FedAvg"] < min(worst["FedPer"], worst["Ditto"])
    times = variables["times"]
    assert times["FedBuff"] < times["Over-selection"] < times["FedAvg"]


def texts(thing):
    return list(ET.fromstring(thing._repr_html_()).itertext())


def test_a_stack_displays_one_line_a_stage():
    assert texts(aggregators.from_spec("clipping(1) | error_feedback | top_k(0.5) | mean")) == [
        "clipping_factory(1, …)",
        "ErrorFeedbackFactory(inner_agg_factory=…)",
        "TopKFactory(fraction=0.5, inner_agg_factory=…)",
        "MeanFactory()",
        "Weighted. Keeps a table by client.",
    ]


def test_a_users_factory_displays_its_name_without_being_created():
    class Mine(aggregators.AggregationFactory):
        def create(self, value_type):
            raise AssertionError

    assert texts(aggregators.as_weighted_aggregator(Mine())) == [
        "as_weighted_aggregator(…)",
        "Mine",
        "Takes weights, and ignores them.",
    ]


def test_a_process_displays_its_sizes():
    model = learning.models.linear(4, 3)
    scaffold = learning.scaffold(model, optax.sgd(0.1))
    median = learning.fed_avg(
        model, optax.sgd(0.1), optax.sgd(1.0, momentum=0.9), aggregator=aggregators.MedianFactory()
    )
    assert {
        "15 numbers in 2 arrays",
        "MedianFactory()",
        f"{15 * 32} bits a client, to the aggregator",
        "All held at once",
        "finalizer: 15 numbers",
    } <= set(texts(median))
    assert {"Folded in as they come", "for_population"} <= set(texts(scaffold))


def test_users_text_stays_text_in_a_display():
    model = learning.Model(lambda key: {"<b>": jnp.zeros(2)}, lambda w, batch, mask, key: mask)
    named = aggregators.wrap(
        aggregators.MeanFactory(), lambda inner, *x: inner.next(*x), description="<i>&"
    )
    shown = texts(learning.fed_avg(model, optax.sgd(0.1), aggregator=named))
    assert {"<b>  float32[2]", "<i>&"} <= set(shown)
