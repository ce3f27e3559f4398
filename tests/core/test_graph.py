import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_core as fc
from support import plain

FLOATS = "{float32}@CLIENTS"


def scale(x, factor):
    return x * factor


@fc.federated_computation("<gain=float32,unused=int32>@SERVER", FLOATS)
def twice_scaled(state, x):
    fc.federated_max(x)
    once = fc.federated_map(scale, (x, fc.federated_broadcast(state.gain)))
    twice = fc.federated_map(scale, (once, fc.federated_broadcast(state.gain)))
    return {"total": fc.federated_sum(twice), "state": state}


@fc.federated_computation(FLOATS)
def variance(x):
    return fc.federated_mean((x - fc.federated_broadcast(fc.federated_mean(x))) ** 2)


def test_a_graph_prints_without_dead_work_or_repeated_broadcasts():
    assert str(twice_scaled.graph).splitlines() == [
        "twice_scaled(state: <gain=float32,unused=int32>@SERVER, x: {float32}@CLIENTS):",
        "  v0: float32@CLIENTS = federated_broadcast(state.gain)",
        "  v1: {float32}@CLIENTS = federated_map(scale, x, v0)",
        "  v2: {float32}@CLIENTS = federated_map(scale, v1, v0)",
        "  v3: float32@SERVER = federated_sum(v2)",
        "  return <state=state,total=v3>",
    ]
    assert twice_scaled((2, 0), [1, 2])["total"] == 12


def test_nested_computations_are_inlined():
    outer = fc.federated_computation(
        lambda s, x: twice_scaled(s, x).total, *twice_scaled.type_signature.parameter
    )
    assert [node.name for node in outer.graph.nodes] == [
        node.name for node in twice_scaled.graph.nodes
    ]
    assert str(outer.graph.nodes[-1].type_signature) == "({float32}@CLIENTS -> float32@SERVER)"


def test_a_graph_turns_back_into_a_computation():
    rebuilt = fc.Computation.from_graph(twice_scaled.graph)
    assert rebuilt.type_signature == twice_scaled.type_signature
    assert rebuilt(x=[1, 2], state=(3, 0))["total"] == 27


def test_a_notebook_shows_the_signature_and_the_stages():
    page = variance._repr_html_()
    assert "({float32}@CLIENTS -&gt; float32@SERVER)" in page
    assert (page.count("Stage "), "federated_broadcast(v0)" in page.split("Stage 2")[1]) == (
        2,
        True,
    )
    named = fc.federated_computation(fc.federated_sum, fc.at_clients({"<script>": float}))
    assert "<script>" not in named._repr_html_()


def test_communication_counts_the_bits_of_each_client():
    @fc.federated_computation("<w=float32[1000],local=int32>@SERVER", "{int32[10]}@CLIENTS")
    def round_(state, counts):
        update = fc.federated_broadcast(state).w + fc.federated_value(1.0, fc.CLIENTS)
        return fc.federated_mean(update), fc.federated_secure_sum_bitwidth(counts, 4)

    assert fc.communication(round_) == (32_000, 32_000 + 40)
    assert fc.communication(variance) == (32, 64)


def test_communication_counts_only_the_rows_that_a_client_reads():
    @fc.federated_computation("float32[500,3]@SERVER", "{int32[2]}@CLIENTS")
    def rows(table, keys):
        selected = fc.federated_select(keys, 499, table, lambda table, key: table[key])
        return fc.federated_scatter(table, fc.federated_gather(table) + fc.sequence_sum(selected))

    assert fc.communication(rows) == (3 * 96, 96)


def test_the_eager_executor_records_each_step_with_its_types():
    with fc.EagerExecutor(trace=True) as eager:
        twice_scaled((2, 0), [1, 2])
    assert [str(step) for step in eager.trace[::3]] == [
        "federated_broadcast: (float32@SERVER -> float32@CLIENTS)",
        "federated_sum: ({float32}@CLIENTS -> float32@SERVER)",
    ]
    assert [plain(step.result) for step in eager.trace] == [2, [2, 4], [4, 8], 12]


def test_the_eager_executor_shows_values_and_names_the_client_that_raised():
    seen = []

    def inspect_row(total, x):
        if not isinstance(x, jax.core.Tracer):
            seen.append(float(x))
            if x < 0:
                raise ArithmeticError("negative reading")
        return total + x

    totals = fc.federated_computation(
        lambda data: fc.federated_map(lambda rows: rows.reduce(0.0, inspect_row), data)
    )
    cohort = fc.ClientValues.from_ragged([1.0, 2.0, -3.0], [0, 2], [2, 1], ids=[17, 42])
    with fc.EagerExecutor(), pytest.raises(ArithmeticError, match=r"negative reading.*client 42"):
        totals(cohort)
    assert seen == [1, 2, -3]


def test_client_work_waits_for_its_stage_so_that_nothing_is_stacked():
    @fc.federated_computation(FLOATS)
    def late(x):
        big = fc.federated_map(lambda x: jnp.full(1000, x), x)
        return fc.federated_sum(big - fc.federated_broadcast(fc.federated_mean(x)))

    @fc.federated_computation(FLOATS)
    def reused(x):
        return variance(x * x)

    assert (late.streams, variance.streams, reused.streams) == (True, True, False)
    assert plain(late([1, 2, 6])) == [0] * 1000


def test_a_broadcast_is_not_copied_for_each_client():
    @fc.federated_computation
    def two_rounds(w, x):
        decoded = fc.federated_broadcast(w) * 2
        first = fc.federated_mean(decoded * x)
        return fc.federated_sum((decoded - fc.federated_broadcast(first)) * x)

    w = jnp.ones(100_000)
    lowered = jax.jit(two_rounds).lower(w, fc.ClientValues(np.ones(1000)))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 10 * w.nbytes


@pytest.mark.parametrize("decorate", [lambda f: f, jax.jit, fc.local_computation])
def test_captured_arrays_are_not_part_of_the_programs_text(decorate, monkeypatch):
    table = np.random.default_rng(0).normal(size=1_000_000).astype(np.float32)
    look_up = decorate(lambda i: jnp.asarray(table)[i])
    total = fc.federated_computation(lambda x: fc.federated_sum(fc.federated_map(look_up, x)))
    sizes, compile_ = [], jax.stages.Lowered.compile

    def measure(lowered):
        sizes.append(len(lowered.as_text()))
        return compile_(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", measure)
    assert total(fc.ClientValues([3, 5])) == pytest.approx(table[3] + table[5])
    assert 0 < max(sizes) < 100_000


def test_a_label_marks_leaves_in_the_graph_and_changes_no_value(executor, tmp_path):
    mark = object()

    @fc.federated_computation("{<int32,int32[?]>}@CLIENTS")
    def marked(x):
        return fc.federated_label(x, mark)

    outer = fc.federated_computation(
        lambda x: fc.federated_sum(marked(x)[0]), "{<int32,int32[?]>}@CLIENTS"
    )
    label, total = outer.graph.nodes
    fc.save(outer, tmp_path / "f")

    assert (label.label, total.label) == (mark, None)
    assert label.inputs == outer.graph.inputs and total.inputs == label.outputs[:1]
    assert total.outputs == outer.graph.outputs and total.inputs[0].node is label
    assert outer([(1, [0]), (2, [0])]) == fc.load(tmp_path / "f")([(1, [0]), (2, [0])]) == 3


def test_an_empty_struct_is_placed_where_it_is_needed():
    @fc.federated_computation("float32@SERVER")
    def empty(x):
        return fc.federated_broadcast(()), fc.federated_sum({}), fc.federated_zip((x, ()))

    assert str(empty.type_signature.result) == "<<>@CLIENTS,<>@SERVER,<float32,<>>@SERVER>"
